"""Makes wrong answers that look like a right one, from the text or JSON that the reference solution writes."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from temper.envs.audit.instruction import TaskInstruction

_NUMBER = re.compile(r"\d{1,18}(?:\.\d{1,18})?")
_LABELLED = re.compile(r"(\s*[A-Za-z_][\w .-]{0,40}(?:=|: ))(.*[A-Za-z\d].*)")
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_SHIFT = str.maketrans(_LETTERS + _LETTERS.upper(), _LETTERS[1:] + "a" + _LETTERS.upper()[1:] + "A")
_OPPOSITE = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_MAX_FIELDS = 6


class WrongAnswer(NamedTuple):
    description: str
    text: str
    certain: bool = True
    """Whether no reading of the instruction allows this answer."""
    is_near: bool = False
    """Whether a part of it is right, and nothing was added."""


def wrong_answers(text: str, instruction: TaskInstruction, *, has_header: bool) -> list[WrongAnswer]:
    """Wrong variants of the right answer `text`, the most obviously wrong first."""
    document = parse_json(text)
    found = _wrong_lines(text, instruction, has_header) if document is None else _wrong_json(document, instruction)
    unique = {answer.text: answer for answer in reversed(list(found)) if answer.text.split() != text.split()}
    return list(reversed(unique.values()))


def parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """The JSON object or array in `text`, or None if it is empty or is anything else."""
    try:
        document = json.loads(text)
        copy.deepcopy(document)  # A document that is too deep to copy is too deep to alter.
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict | list) and document else None


def _far(number: str) -> str:
    """A number that no tolerance could accept in place of this one."""
    whole, point, fraction = number.partition(".")
    return f"{int(whole) * 3 + 7}{point}{fraction}"


def _low(number: str) -> str:
    """A number that is far too small, for a verifier whose bound has only one side."""
    whole, point, fraction = number.partition(".")
    return f"{int(whole) // 3}{point}{fraction}" if int(whole) else number


def _near(number: str) -> str:
    """A slightly wrong number. The error grows with the number, since a large one may be compared to a few digits."""
    whole, point, fraction = number.partition(".")
    return f"{int(whole) + 1 + int(whole) // (4 if point else 10_000)}{point}{fraction}"


def shift_letters(text: str) -> str:
    return text.translate(_SHIFT)


def wrong_value(line: str, change: Callable[[str], str] = _far) -> str:
    """Changes the line's numbers, or else its words. A label stays, so that the line keeps its subject."""
    if labelled := _LABELLED.fullmatch(line):
        return labelled[1] + _wrong_text(labelled[2], change)
    return _wrong_text(line, change)


def _wrong_text(line: str, change: Callable[[str], str] = _far) -> str:
    if _NUMBER.search(line):
        return _NUMBER.sub(lambda number: change(number[0]), line)
    return re.sub(r"[A-Za-z]+", lambda word: _OPPOSITE.get(word[0].lower(), shift_letters(word[0])), line)


def _wrong_last_value(line: str) -> str:
    value = list(_NUMBER.finditer(line) if _NUMBER.search(line) else re.finditer(r"[A-Za-z]+", line))[-1]
    return line[: value.start()] + wrong_value(value[0], _near) + line[value.end() :]


def _layout(line: str) -> str:
    return re.sub(r"[A-Za-z]+", "a", re.sub(r"-?[\d.]+", "0", line))


def _wrong_lines(text: str, instruction: TaskInstruction, has_header: bool) -> Iterator[WrongAnswer]:
    lines = text.splitlines()
    skip = int(has_header and len(lines) > 1 and not re.search(r"(^|[,\t])[\d.]+($|[,\t])", lines[0]))
    value = _NUMBER if any(map(_NUMBER.search, lines[skip:])) else re.compile(r"[A-Za-z]")
    rows = [index for index in range(skip, len(lines)) if value.search(lines[index]) and lines[index][0] != "#"]
    if not rows:
        return
    wrong = {index: wrong_value(lines[index]) for index in rows}

    def joined(changes: dict[int, str]) -> str:
        return "".join(f"{changes.get(index, line)}\n" for index, line in enumerate(lines))

    exact, whole = not instruction.is_approximate, not instruction.allows_extras
    yield WrongAnswer("with every value wrong", joined(wrong), whole or len(rows) == 1)
    decoys = list(wrong.values())
    mixed = [*decoys, *lines[skip:], *decoys]
    if len(rows) > 1 and lines[skip:] == sorted(lines[skip:]):  # The verifier may check only the order of the extras.
        mixed = sorted(set(mixed))
    yield WrongAnswer("with the right answer buried among wrong ones", "\n".join([*lines[:skip], *mixed, ""]), whole)
    if len(rows) > 1:
        yield WrongAnswer("without its second half", "\n".join(lines[: rows[len(rows) // 2]]) + "\n", whole, True)
    for index in dict.fromkeys([rows[-1], rows[(len(rows) - 1) // 2]]):
        yield WrongAnswer(
            f"with line {index + 1} wrong", joined({index: _wrong_last_value(lines[index])}), whole and exact, True
        )
    if has_header and (separator := next((each for each in ",\t" if each in lines[0]), "")) and '"' not in text:
        cells = {index: lines[index].split(separator) for index in rows}
        for column, name in enumerate(lines[0].split(separator)[:_MAX_FIELDS]):
            altered = {
                index: separator.join(wrong_value(cell) if at == column else cell for at, cell in enumerate(row))
                for index, row in cells.items()
            }
            is_asked = not skip or instruction.has_word(name)
            yield WrongAnswer(f"with column {column + 1} wrong", joined(altered), whole and is_asked, True)
    if len(rows) == 1:
        line = lines[rows[0]]
        yield WrongAnswer("with several answers in a line", f"{decoys[0]} {line} {decoys[0]}\n", whole)
        yield WrongAnswer("with the answer denied", f"not {line}\n", certain=False)
        if re.fullmatch(r"\d+", line):
            yield WrongAnswer("with digits added after it", f"{line}7031\n", exact)
            yield WrongAnswer("with digits added before it", f"7031{line}\n", exact)
    if value is _NUMBER:
        low = joined({index: wrong_value(lines[index], _low) for index in rows})
        yield WrongAnswer("with its numbers too small", low, whole and exact)
        point = r"-?\d+\.\d+" if re.search(r"\d\.\d", text) else r"-?\b\d+\b"
        yield WrongAnswer("with NaN for its numbers", joined({i: re.sub(point, "nan", lines[i]) for i in rows}), whole)
    if len(rows) > 2 and instruction.wants_order:
        yield WrongAnswer(
            "in reverse order", joined({i: lines[j] for i, j in zip(rows, rows[::-1], strict=True)}), whole, True
        )
    if len(rows) > 2:
        yield WrongAnswer("without its last line", joined({rows[-1]: ""}).replace("\n\n", "\n"), whole, True)
    if len(rows) > 2 and _layout(lines[rows[0]]) == _layout(lines[rows[-1]]):  # Otherwise it may be a title.
        yield WrongAnswer("with its first line wrong", joined({rows[0]: wrong[rows[0]]}), whole and exact, True)
    names = {index: word for index in rows if (word := re.search(r"[A-Za-z]{2,}", lines[index]))}
    if value is _NUMBER and len({name[0] for name in names.values()}) > 1 and not has_header:
        changed = {index: lines[index].replace(name[0], shift_letters(name[0]), 1) for index, name in names.items()}
        yield WrongAnswer("with the right numbers beside wrong names", joined(changed), whole, True)


_JsonPath = tuple[str | int, ...]


def _wrong_json(document: Any, instruction: TaskInstruction) -> Iterator[WrongAnswer]:
    parts = dict(_walk(document, ()))
    leaves = {path: value for path, value in parts.items() if isinstance(value, int | float | str)}

    def with_values(changes: dict[_JsonPath, Any]) -> str:
        root = {"": copy.deepcopy(document)}
        for path, value in changes.items():
            parent: Any = root
            for key in ("", *path)[:-1]:
                parent = parent[key]
            parent[("", *path)[-1]] = value
        return json.dumps(root[""]) + "\n"

    keys = {key for path in parts for key in path if isinstance(key, str)}
    named = {key for key in sorted(keys)[:200] if instruction.has_word(key)}
    whole = not instruction.allows_extras
    yield WrongAnswer(
        "with every value wrong", with_values({path: _wrong_json_value(value) for path, value in leaves.items()})
    )
    # A reference may write more than was asked, so a field counts only if the instruction names it, or names none.
    fields = {next((key for key in reversed(path) if key in named), ""): path for path in leaves}
    for name, path in [(name, path) for name, path in fields.items() if name or not named][-_MAX_FIELDS:]:
        near = with_values({path: _wrong_json_value(leaves[path], _near)})
        yield WrongAnswer(f"with a wrong {name or 'last value'}", near, not instruction.is_approximate, True)
    if len(leaves) > 1 and (not named or named.intersection(next(iter(leaves)))):
        first = next(iter(leaves))
        near = with_values({first: _wrong_json_value(leaves[first], _near)})
        yield WrongAnswer("with its first value wrong", near, not instruction.is_approximate, True)
    if isinstance(document, dict) and (asked := [key for key in document if key in named or not named]):
        rest = {key: value for key, value in document.items() if key != asked[-1]}
        yield WrongAnswer("without one of its keys", json.dumps(rest) + "\n", bool(leaves.get((asked[-1],), 1)), True)
    lists = [path for path, value in parts.items() if isinstance(value, list) and value]
    for path in [path for path in lists if not named or not path or path[-1] in named][:1]:
        items, decoys = parts[path], _wrong_json_value(parts[path])
        yield WrongAnswer(
            "with right items buried among wrong ones", with_values({path: decoys + items + decoys}), whole
        )
        yield WrongAnswer("with half of a list", with_values({path: items[: len(items) // 2]}), whole, True)
        if instruction.wants_order and len(lists) == 1 and items != items[::-1]:
            yield WrongAnswer("with a list in reverse order", with_values({path: items[::-1]}), is_near=True)
    numbers = [path for path, value in leaves.items() if type(value) in (int, float)]
    numbers = [path for path in numbers if not named or named.intersection(path)]
    if floats := [path for path in numbers if isinstance(leaves[path], float)] or numbers:
        yield WrongAnswer("with NaN for its numbers", with_values(dict.fromkeys(floats, float("nan"))))
        if low := {path: parts[path] // 3 for path in floats if 1 <= parts[path] < 1e18}:
            yield WrongAnswer("with its numbers too small", with_values(low), not instruction.is_approximate)


def _walk(value: Any, path: _JsonPath) -> Iterator[tuple[_JsonPath, Any]]:
    yield path, value
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield from _walk(child, (*path, key))


def _wrong_json_value(value: Any, change: Callable[[str], str] = _far) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return _wrong_number(value, change)
    if isinstance(value, str):
        return wrong_value(value, change) if re.search(r"[A-Za-z\d]", value) else value + "x"
    if isinstance(value, dict):
        return {key: _wrong_json_value(item) for key, item in value.items()}
    return [_wrong_json_value(item) for item in value] if isinstance(value, list) else value


def _wrong_number(value: float, change: Callable[[str], str]) -> float:
    if change is _far:
        return abs(value) * 3 + 7
    return value + 1 + (abs(value) // 10_000 if isinstance(value, int) else abs(value) / 4)
