"""The built-in rewards. Each takes its options and returns a grader of one reply against one answer."""

import json
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from temper.errors import InputError


@dataclass(frozen=True)
class Grader:
    grade: Callable[[str, str], bool | None]
    """Whether a reply gives an answer; None if that answer cannot be understood."""
    uses_answer: bool = True
    reads_reasoning: bool = True

    def __call__(self, reply: str, answer: Any) -> float | None:
        """A list holds several right answers."""
        verdicts = [self.grade(reply, _as_text(one)) for one in (answer if isinstance(answer, list) else [answer])]
        return None if all(verdict is None for verdict in verdicts) else float(any(verdicts))


def exact(ignore_case: bool = False) -> Grader:
    _check_flag(ignore_case)
    return Grader(lambda reply, answer: _same(_after_thinking(reply), answer, ignore_case), reads_reasoning=False)


def regex(pattern: str | None = None, ignore_case: bool = False) -> Grader:
    _check_flag(ignore_case)
    flags = re.IGNORECASE if ignore_case else re.NOFLAG
    if pattern is None:
        return Grader(lambda reply, answer: bool(re.search(answer, reply, flags)))
    try:
        compiled = re.compile(pattern, flags)
    except (re.error, TypeError) as error:
        raise InputError(f"reward_options.pattern is not a regular expression: {error}") from None
    if not compiled.groups:
        return Grader(lambda reply, _: bool(compiled.search(reply)), uses_answer=False)

    def last_capture_is_answer(reply: str, answer: str) -> bool:
        captures = [next(filter(None, match.groups()), "") for match in compiled.finditer(reply)]
        return bool(captures) and _same(captures[-1], answer, ignore_case)

    return Grader(last_capture_is_answer)


def math() -> Grader:
    from math_verify import parse, verify  # slow to import, and only workers need it

    def equivalent(reply: str, answer: str) -> bool | None:
        expected = parse(_delimited(_marked_answer(answer) or answer))
        if not expected:
            return None
        reply = _after_thinking(reply)
        if "\\boxed" not in reply:
            reply = _marked_answer(reply) or reply
        return bool(verify(expected, parse(_delimited(reply))))

    equivalent("1", "1")  # The parser builds its tables on first use, which should not count against a deadline.
    return Grader(equivalent, reads_reasoning=False)


BUILTINS: dict[str, Callable[..., Grader]] = {"exact": exact, "regex": regex, "math": math}

_MATH_DELIMITER = re.compile(r"\\boxed|\\\(|\\\[|\$.+\$", re.DOTALL)
_COMMAND = re.compile(r"\\[A-Za-z]+(\{[^{}]*\})?")
_PROSE = re.compile(r"(^|\s)[A-Za-z]{3}|\b(is|or)\b|\n|\d \d")


def _delimited(text: str) -> str:
    """Box a bare formula. Left alone, math-verify would take the 2 out of 2\\sqrt{3}."""
    text = text.strip()
    is_prose = _PROSE.search(_COMMAND.sub("x ", text)) and re.search(r"\d", text)  # or else it may be a name
    if is_prose or _MATH_DELIMITER.search(text):
        return text
    return f"\\boxed{{{text.removeprefix('$').removesuffix('.')}}}"


def _marked_answer(text: str) -> str | None:
    """What follows GSM8K's mark on the last line that has it. A Markdown heading, which starts with a word, is not."""
    marked: list[str] = re.findall(r"####[ \t]*([^\sA-Za-z#*].*)", text)
    return marked[-1] if marked and not re.match(r"\d+\.\s+\S", marked[-1]) else None


def _after_thinking(reply: str) -> str:
    rest = reply.rpartition("</think>")[2]
    return "" if rest.lstrip().startswith("<think>") else rest


def _same(given: str, answer: str, ignore_case: bool) -> bool:
    given, answer = (unicodedata.normalize("NFC", text.strip()) for text in (given, answer))
    return given.casefold() == answer.casefold() if ignore_case else given == answer


def _as_text(answer: Any) -> str:
    if isinstance(answer, float):  # pandas and Parquet turn 18 into 18.0 when another row has a fraction
        return format(Decimal(repr(answer)), "f").removesuffix(".0")
    return json.dumps(answer) if isinstance(answer, bool) else str(answer)


def _check_flag(ignore_case: object) -> None:
    if not isinstance(ignore_case, bool):
        raise InputError(f"reward_options.ignore_case must be true or false, not {ignore_case!r}")
