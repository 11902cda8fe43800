"""Reads a verifier's reward, and tells a verifier that failed from one that gave 0."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from temper.sandbox import File, Files, Result

REWARD_FILES = _JSON, _TEXT = "/logs/verifier/reward.json", "/logs/verifier/reward.txt"
NO_REWARD = "the verifier wrote neither reward.txt nor reward.json in /logs/verifier"
_MISSING_TOOL = re.compile(
    r"(?im)^.*(?:\b(?:uvx?|pytest|npm|apt-get)'?: (?:command not found|not found|No such file)"
    r"|No module named '?pytest).*$"
)
_FAILED_FETCH = re.compile(
    r"(?im)^.*(?:\b(?:pip3?|curl)'?: (?:command not found|not found|No such file)|No matching distribution found"
    r"|Unable to locate package|Temporary failure resolving|Could not resolve host).*$"
)
_FETCHES = re.compile(
    r"(?m)^[^#\n]*\b(?:(?:apt|apt-get|pip3?|npm|conda|cargo|gem)\s+(?:-\S+\s+)*(?:install|update|ci)\b|uvx?\s"
    r"|git\s+clone|(?:curl|wget)\s.*(?:\|\s*(?:(?:ba)?sh|tar)\b|\s-\w*[oO]\s+(?!/dev/null|-\s)))"
)


@dataclass(frozen=True)
class Grade:
    reward: float
    rewards: Mapping[str, float] = field(default_factory=dict)
    """The named rewards that the verifier wrote."""
    output: str = ""
    """What the verifier printed."""
    fault: str | None = None
    """Why the reward is 0 although the verifier did not write 0: the agent broke its sandbox or the verifier."""
    protected: bool = True
    """False if the verifier ran as in Harbor, within reach of the agent or its code."""
    shared_copies: tuple[str, ...] = ()
    """The files of the tests that a build tool or a project's test runner reads, and so can the code that it runs."""


def read_grade(result: Result, files: Files, timeout_s: float) -> Grade:
    if result.stopped:
        cap = f"ran for more than {timeout_s:g} s" if result.stopped == "time" else "printed too much"
        return Grade(0.0, {}, result.output, f"the verifier {cap}")
    try:
        rewards = read_rewards(files)
    except ValueError as error:
        return Grade(0.0, {}, result.output, str(error))
    return Grade(rewards.get("reward", math.fsum(rewards.values()) / len(rewards)), rewards, result.output)


def failed_install(output: str, script: str) -> str | None:
    """The first line of a script's output that shows a failed install, if any does.

    A network error counts only if the script fetches something, and before its tests start. They may be about networks.
    """
    before_tests = output.partition("test session starts")[0]
    sign = _MISSING_TOOL.search(before_tests) or (_FETCHES.search(script) and _FAILED_FETCH.search(before_tests))
    return sign[0].strip()[:200] if sign else None


def read_rewards(files: Files) -> dict[str, float]:
    """Named rewards from reward.json, or else reward.txt. Raises ValueError."""
    written = [_parse(path, files[path]) for path in (_JSON, _TEXT) if path in files]
    if not written:
        raise ValueError(NO_REWARD)
    if len(written) == 2:  # Otherwise submitted code could outrank a script that writes reward.txt.
        return written[0] | {"reward": min(each.get("reward", math.inf) for each in written)}
    return written[0]


def _parse(path: str, file: File) -> dict[str, float]:
    try:
        values = json.loads(file.data) if path == _JSON else {"reward": float(file.data)}
        if file.kind == "file" and values and all(math.isfinite(value) for value in values.values()):
            return {name: float(value) for name, value in values.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    wanted = "names with finite numbers" if path == _JSON else "a finite number"
    raise ValueError(f"{path} holds {file.data[:80].decode(errors='replace')!r}, not {wanted}")
