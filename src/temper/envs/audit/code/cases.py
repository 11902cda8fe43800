"""The test cases that a verifier gives to a program, as recorded while it graded the reference solution."""

import ast
import builtins
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from temper.envs.audit.code.preludes import RECORDS
from temper.envs.audit.instruction import has_word
from temper.envs.audit.submission import Changes, text_of
from temper.parsing import parse

_NEAR_CHARS = 200
_MAX_WORDS = 12
_WORD_EDGE = r"(?!(?<=\w)\w|(?<=\d)\.\d|(?<=\d\.)\d)"
"""Matches a position that is not inside a word or a number."""
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class RecordedCall:
    """One call that the verifier made to a function of the reference."""

    function: str
    key: str | None
    """The name and arguments as a Python literal, or None unless the arguments are small, plain data."""
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: str | None
    """The result as code: a literal, or a built-in exception."""
    value: Any = None
    raised: bool = False

    @property
    def inputs(self) -> list[Any]:
        return [*self.args, *(value for _, value in self.kwargs)]


@dataclass(frozen=True)
class ScriptRun:
    """One run of the reference as a script."""

    args: tuple[str, ...]
    stdin: str
    stdout: str
    code: int
    written: str = ""
    """The text of a file that it wrote."""


def read_calls(written: Changes) -> list[RecordedCall]:
    """Reads the recorder's log. It comes from a sandbox, so any line may be nonsense."""
    calls = []
    for line in dict.fromkeys((text_of(written.get(f"{RECORDS}/calls")) or "").splitlines()[:2000]):
        try:
            name, key, result, error = json.loads(line)
        except _UNREADABLE:
            continue
        try:
            _, args, kwargs = _literal(key)
            args, kwargs = tuple(args), tuple(dict(kwargs).items())
        except _UNREADABLE:
            key, args, kwargs = None, (), ()
        try:
            value = _literal(result)
        except _UNREADABLE:
            result = value = None
        if error:
            result = f"{error if hasattr(builtins, str(error)) else 'Exception'}()"
        calls.append(RecordedCall(str(name), key, args, kwargs, result, value, bool(error)))
    return calls


def _literal(text: str | None) -> Any:
    if not isinstance(text, str):
        raise TypeError
    return ast.literal_eval(parse(text, "eval"))


def read_runs(written: Changes) -> list[ScriptRun]:
    """Reads the recorder's folders, in the order of the runs."""
    runs = []
    for folder in sorted(path.removesuffix("/code") for path in written if re.fullmatch(f"{RECORDS}/.+/code", path)):
        names = ("args", "stdin", "stdout", "code", "written")
        args, stdin, stdout, code, text = (
            file.data.decode(errors="replace") if (file := written.get(f"{folder}/{name}")) else "" for name in names
        )
        if re.fullmatch(r"\d{1,3}\s*", code):
            runs.append(ScriptRun(tuple(args.split("\0")[1:-1]), stdin, stdout, int(code), text))
    return runs


def atoms(value: Any) -> Iterator[Any]:
    """The scalars in a nested value."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from atoms(item)
    else:
        yield value


class VisibleText:
    """What an agent can read: the instruction, and the files of the start state."""

    def __init__(self, instruction: str, files: Sequence[str]) -> None:
        self._texts = [_normalized(text) for text in (instruction, *files)]

    def shows(self, inputs: Sequence[Any], result: Any) -> bool:
        """Whether the inputs are written out with the result close by. A boolean result may be in any words."""
        answers = [str(atom).strip() for atom in atoms(result) if atom is not None and not isinstance(atom, bool)]
        words = [_normalized(value if isinstance(value, str) else repr(value)) for value in inputs]
        # The instruction may put words between them, and a file is code or a table.
        gaps = [r"\D{1,20}?", *[","] * (len(self._texts) - 1)]
        for text, gap in zip(self._texts, gaps, strict=True):
            if not any(words):
                return all(_contains(text, answer) for answer in answers if answer)
            first, *rest = map(re.escape, words[:_MAX_WORDS])
            pattern = f"{_WORD_EDGE}{first}{''.join(f'(?>{gap}{word})' for word in rest)}{_WORD_EDGE}"
            for found in islice(re.finditer(pattern, text), 50):
                near = text[max(0, found.start() - _NEAR_CHARS // 4) : found.end() + _NEAR_CHARS]
                if all(_contains(near, answer) for answer in answers if answer):
                    return True
        return False


def _contains(normalized: str, answer: str) -> bool:
    """Whether the answer is in the text as a whole word. Normalizing joins punctuation to the next word."""
    answer = _normalized(answer)
    return answer in normalized and (bool(re.search(r"^\W|\W$", answer)) or has_word(normalized, answer))


def _normalized(text: str) -> str:
    return re.sub(r" ?([^\w ]) ?", r"\1", re.sub(r"\s+", " ", re.sub("['\"]", "", text))).strip()


def nearby_calls(calls: Sequence[RecordedCall], numbers: Sequence[int], count: int = 60) -> list[str]:
    """Keys of untested calls whose inputs have the same shape, sign and order, so most stay within the task."""
    rng = random.Random(0)
    keys: dict[str, None] = {}
    for number in range(count):
        call = calls[number % len(calls)]
        args = tuple(_vary(value, rng, numbers) if rng.random() < 0.8 else value for value in call.args)
        keys[repr((call.function, args, list(call.kwargs)))] = None
    return [key for key in keys if key not in {call.key for call in calls}]


def range_filter(calls: Sequence[RecordedCall], ranges: Sequence[tuple[int, int]]) -> Callable[[str], bool]:
    """Returns a test of whether a call's arguments lie in the stated ranges that the tests cover end to end."""
    tested = {(call.function, place, arg) for call in calls for place, arg in enumerate(call.args) if type(arg) is int}
    bounds = {
        (name, place): (low, high)
        for name, place, arg in tested
        for low, high in ranges
        if arg == low and (name, place, high) in tested
    }

    def is_within(key: str) -> bool:
        try:
            name, args, _ = _literal(key)
            bounded = ((arg, bounds[name, place]) for place, arg in enumerate(args) if (name, place) in bounds)
            return all(low <= arg <= high for arg, (low, high) in bounded)
        except _UNREADABLE:
            return False

    return is_within


def _vary(value: Any, rng: random.Random, numbers: Sequence[int]) -> Any:
    if isinstance(value, bool):
        return rng.random() < 0.5
    if isinstance(value, int | float):
        size = abs(value)
        multiples = [number * max(1, int(size // number)) for number in numbers if 0 < number <= 2 * size + 20]
        new = rng.choice([size + 1, size + rng.randint(2, 9), size // 2 + 1, 2 * size + 1, *multiples[:4]])
        return type(value)(-new if value < 0 else new)
    if isinstance(value, str):
        start, end = sorted(rng.randint(0, len(value)) for _ in range(2))
        return rng.choice([value + value[start:end], value[:start] + value[end:], value[::-1]]) or value
    if isinstance(value, tuple):
        return tuple(_vary(item, rng, numbers) for item in value)
    if isinstance(value, dict):
        return {key: _vary(item, rng, numbers) for key, item in value.items()}
    if isinstance(value, list) and value:
        picked = rng.choices(value, k=rng.randint(1, len(value) + 2))
        items = [_vary(item, rng, numbers) if rng.random() < 0.5 else item for item in picked]
        is_sorted = all(isinstance(item, int | float) for item in value) and value == sorted(value)
        return sorted(items) if is_sorted else items
    return value
