"""Shuts a traced process, and all that it starts, out of the verifier's files by Landlock."""

from __future__ import annotations

import os
import struct

from .plan import PRIVATE, REWARDS, Plan, under
from .tracee import CLOSE, CURRENT_FOLDER, DUP3, OPENAT, PRCTL, Tracee, libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

# From linux/landlock.h and linux/prctl.h. The calls have the same numbers on x86-64 and AArch64.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_READ, _FOR_FILES = _EXECUTE | _READ_FILE | _READ_FOLDER, _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

_VERSION: int = libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
_ALL = (1 << (15 if _VERSION > 2 else 14)) - 1
AVAILABLE = _VERSION >= 2
"""The first version forbids moving a file to another folder, which right solutions do."""


def confine(tracee: Tracee, plan: Plan, given: Sequence[str]) -> None:
    """The process keeps those of the verifier's files that it was `given`, and stays held. Raises OSError."""
    tracee.take_over()
    _close_rewards(tracee)
    tracee.call(PRCTL, _NO_NEW_PRIVILEGES, 1)
    ruleset = tracee.call(_CREATE_RULESET, struct.pack("Q", _ALL), 8)
    for path, rights in _rules(plan, given):
        try:
            descriptor = tracee.call(OPENAT, CURRENT_FOLDER, os.fsencode(path), os.O_PATH)
        except OSError:  # It is gone, or out of the process's reach anyway.
            continue
        rule = struct.pack("=Qi", rights if os.path.isdir(path) else rights & _FOR_FILES, descriptor)
        tracee.call(_ADD_RULE, ruleset, _PATH_BENEATH, rule)
        tracee.call(CLOSE, descriptor)
    tracee.call(_RESTRICT_SELF, ruleset)
    tracee.call(CLOSE, ruleset)


def _close_rewards(tracee: Tracee) -> None:
    """In `if ./program; then echo 1; fi >reward.txt`, the program would inherit the reward file."""
    for stream in (1, 2):
        if os.path.realpath(f"/proc/{tracee.pid}/fd/{stream}").startswith(f"{REWARDS}/reward."):
            nowhere = tracee.call(OPENAT, CURRENT_FOLDER, b"/dev/null", os.O_WRONLY)
            tracee.call(DUP3, nowhere, stream)
            tracee.call(CLOSE, nowhere)


def _rules(plan: Plan, given: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Landlock only allows. So a folder that holds something forbidden gets a rule for each of its other entries."""
    yield "/", _READ_FOLDER
    yield from _rules_under("/", plan)
    for path in plan.writable:
        place = path if os.path.lexists(path) else os.path.dirname(path)
        if os.path.realpath(place) == place:
            yield place, _ALL
    for path in given:
        if under(path, [REWARDS]):
            _make_output(path)
        yield path, _ALL if under(path, [REWARDS]) else _READ


def _rules_under(folder: str, plan: Plan) -> Iterator[tuple[str, int]]:
    for path in (os.path.join(folder, name) for name in os.listdir(folder)):
        if path in PRIVATE or os.path.islink(path):
            continue
        if path in plan.read_only:
            yield path, _READ
        elif any(inner.startswith(f"{path}/") for inner in (*PRIVATE, *plan.read_only)):
            yield from _rules_under(path, plan) if os.access(path, os.R_OK) and os.path.isdir(path) else ()
        else:
            yield path, _ALL


def _make_output(path: str) -> None:
    """A rule needs something to attach to."""
    if not os.path.lexists(path):
        is_file = bool(os.path.splitext(path)[1])
        os.makedirs(os.path.dirname(path) if is_file else path, exist_ok=True)
        if is_file:
            os.close(os.open(path, os.O_CREAT, 0o666))
