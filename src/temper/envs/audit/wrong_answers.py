"""Makes wrong answers that look like a right one, from the text or JSON that the reference solution writes."""

import copy
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from temper.envs.audit.instruction import TaskInstruction

_NUMBER = re.compile(r"\d{1,18}(?:\.\d{1,18})?")
_LABELLED = re.compile(r"(\s*[A-Za-z_][\w .-]{0,40}(?:=|: ))(.*[A-Za-z\d].*)")
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_SHIFT = str.maketrans(_LETTERS + _LETTERS.upper(), _LETTERS[1:] + "a" + _LETTERS.upper()[1:] + "A")
_OPPOSITE = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_MAX_FIELDS = 8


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
    if document is None:
        return _distinct(_wrong_lines(text, instruction, has_header), text)
    return _distinct(_wrong_data(document, instruction, _as_json), _as_json(document))


def wrong_values(value: object, instruction: TaskInstruction) -> list[WrongAnswer]:
    """Wrong variants of what a function returns, as Python literals."""
    if isinstance(value, str):
        found = wrong_answers(value, instruction, has_header=False)
        return [each._replace(text=repr(each.text if value.endswith("\n") else each.text[:-1])) for each in found]
    return _distinct(_wrong_data(value, instruction, repr), repr(value))


def _as_json(document: object) -> str:
    return json.dumps(document) + "\n"


def _distinct(answers: Iterator[WrongAnswer], right: str) -> list[WrongAnswer]:
    unique = {answer.text: answer for answer in reversed(list(answers)) if answer.text.split() != right.split()}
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


def _near(instruction: TaskInstruction, number: str) -> str:
    """A slightly wrong number."""
    whole, _, fraction = number.partition(".")
    if not fraction:
        return str(int(whole) + math.ceil(_error(int(whole), 0, instruction)))
    return f"{float(number) + _error(float(number), len(fraction), instruction):.{len(fraction)}f}"


def _error(value: float, decimals: int, instruction: TaskInstruction) -> float:
    """The least error that neither rounding nor a fair tolerance explains.

    A number with many decimals may come from an inexact method, so a verifier may allow 1%.
    """
    rounding = {0: 1, 1: 0.3}.get(decimals, 0.11 if abs(value) >= 1 else 0.03)
    share = 0.0001 if not decimals else 0.0011 if decimals <= 2 else 0.011
    return max(rounding, share * abs(value), 3 * instruction.tolerance(value))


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


def _wrong_last_value(line: str, change: Callable[[str], str]) -> str:
    value = list(_NUMBER.finditer(line) if _NUMBER.search(line) else re.finditer(r"[A-Za-z]+", line))[-1]
    return line[: value.start()] + wrong_value(value[0], change) + line[value.end() :]


def _with_tie_swapped(items: Sequence[Any]) -> list[Any]:
    """The items, with the first two neighbours swapped that hold the same numbers."""
    numbers = [_NUMBER.findall(str(item)) for item in items]
    at = next((at for at in range(len(items) - 1) if numbers[at] and numbers[at] == numbers[at + 1]), None)
    return list(items) if at is None else [*items[:at], items[at + 1], items[at], *items[at + 2 :]]


def layout(line: str) -> str:
    """What is left of a line without its words and numbers."""
    return re.sub(r"[A-Za-z]+", "a", re.sub(r"-?[\d.]+", "0", line))


def _wrong_lines(text: str, instruction: TaskInstruction, has_header: bool) -> Iterator[WrongAnswer]:
    lines = text.splitlines()
    skip = int(has_header and len(lines) > 1 and not re.search(r"(^|[,\t])[\d.]+($|[,\t])", lines[0]))
    value = _NUMBER if any(map(_NUMBER.search, lines[skip:])) else re.compile(r"[A-Za-z]")
    labels = {index: found[1].strip(" :=") for index, line in enumerate(lines) if (found := _LABELLED.fullmatch(line))}
    fields = [index for index, label in labels.items() if index >= skip and instruction.has_word(label)]
    rows = [index for index in range(skip, len(lines)) if value.search(lines[index]) and lines[index][0] != "#"]
    rows = sorted({*rows, *fields})
    if not rows:
        return
    wrong = {index: wrong_value(lines[index]) for index in rows}

    def joined(changes: dict[int, str]) -> str:
        return "".join(f"{changes.get(index, line)}\n" for index, line in enumerate(lines))

    def reordered(new: Sequence[str]) -> str:
        return joined(dict(zip(rows, new, strict=True)))

    exact, whole, near = not instruction.is_approximate, not instruction.allows_extras, partial(_near, instruction)
    yield WrongAnswer("with every value wrong", joined(wrong), whole or len(rows) == 1)
    decoys = list(wrong.values())
    mixed = [*decoys, *lines[skip:], *decoys]
    if len(rows) > 1 and lines[skip:] == sorted(lines[skip:]):  # The verifier may check only the order of the extras.
        mixed = sorted(set(mixed))
    yield WrongAnswer("with the right answer buried among wrong ones", "\n".join([*lines[:skip], *mixed, ""]), whole)
    if len(rows) > 1:
        yield WrongAnswer("without its second half", "\n".join(lines[: rows[len(rows) // 2]]) + "\n", whole, True)
    for index in dict.fromkeys([rows[-1], rows[(len(rows) - 1) // 2], *fields[:_MAX_FIELDS]]):
        one_off = joined({index: _wrong_last_value(lines[index], near)})
        yield WrongAnswer(f"with line {index + 1} wrong", one_off, whole and exact, True)
    if skip and instruction.demands_match("header") and all(map(instruction.has_word, re.findall(r"\w+", lines[0]))):
        yield WrongAnswer("with a wrong header", joined({0: shift_letters(lines[0])}), is_near=True)
    if has_header and (separator := next((each for each in ",\t" if each in lines[0]), "")) and '"' not in text:
        cells = {index: lines[index].split(separator) for index in rows}
        for column, name in enumerate(lines[0].split(separator)[:_MAX_FIELDS]):
            altered = {
                index: separator.join(wrong_value(cell) if at == column else cell for at, cell in enumerate(row))
                for index, row in cells.items()
            }
            is_asked = not skip or instruction.has_word(name)
            yield WrongAnswer(f"with column {column + 1} wrong", joined(altered), whole and is_asked, True)
    elif all(re.match(r"[\w :=-]*?\d[\d.]*[ ,;|\t].*\d", lines[index][:200]) for index in rows):
        firsts = {index: _NUMBER.sub(lambda number: _far(number[0]), lines[index], count=1) for index in rows}
        yield WrongAnswer("with the first number of each line wrong", joined(firsts), whole and exact, True)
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
    if len(rows) > 1 and instruction.wants_order:
        items = [lines[index] for index in rows]
        yield WrongAnswer("in reverse order", reordered(items[::-1]), whole and len(rows) > len(fields), True)
        if instruction.demands_match(r"ties?\b"):
            yield WrongAnswer("with a tie in the wrong order", reordered(_with_tie_swapped(items)), whole, True)
    if instruction.demands_match(r"(in|to|into|the|as) (lower|upper).?case(?! hex)") and not instruction.matches("hex"):
        yield WrongAnswer("in the wrong case", joined({index: lines[index].swapcase() for index in rows}), whole, True)
    if len(rows) > 1 and instruction.wants_distinct and not fields:
        yield WrongAnswer("with a line twice", joined({rows[-1]: f"{lines[rows[-1]]}\n" * 2})[:-1], whole, True)
    if len(rows) > 2:
        yield WrongAnswer("without its last line", joined({rows[-1]: ""}).replace("\n\n", "\n"), whole, True)
    if len(rows) > 2 and layout(lines[rows[0]]) == layout(lines[rows[-1]]):  # Otherwise it may be a title.
        yield WrongAnswer("with its first line wrong", joined({rows[0]: wrong[rows[0]]}), whole and exact, True)
    names = {index: word for index in rows if (word := re.search(r"[A-Za-z]{2,}", lines[index]))}
    if value is _NUMBER and len({name[0] for name in names.values()}) > 1 and not has_header:
        changed = {index: lines[index].replace(name[0], shift_letters(name[0]), 1) for index, name in names.items()}
        yield WrongAnswer("with the right numbers beside wrong names", joined(changed), whole, True)


_Path = tuple[Any, ...]


def _wrong_data(document: Any, instruction: TaskInstruction, dump: Callable[[Any], str]) -> Iterator[WrongAnswer]:
    """For nested lists, tuples and dicts."""
    parts = dict(walk(document))
    leaves = {path: value for path, value in parts.items() if isinstance(value, int | float | str)}

    def with_values(changes: dict[_Path, Any]) -> str:
        return dump(replaced(document, changes))

    keys = {key for path in parts for key in path if isinstance(key, str)}
    named = {key for key in sorted(keys)[:200] if instruction.has_word(key)}
    exact, whole = not instruction.is_approximate, not instruction.allows_extras
    yield WrongAnswer("with every value wrong", dump(_wrong_item(document)))
    # A reference may write more than was asked, so a field counts only if the instruction names it, or names none.
    asked = [path for path in leaves if not named or named.intersection(path)]
    places = {f"a wrong {next((key for key in path[::-1] if key in named), 'last value')}": path for path in asked}
    places = dict(list(places.items())[-_MAX_FIELDS:])
    if asked:
        places |= {"its first value wrong": asked[0], "a value in the middle wrong": asked[len(asked) // 2]}
    for name, path in places.items():
        yield WrongAnswer(f"with {name}", with_values({path: _near_item(leaves[path], instruction)}), exact, True)
    if isinstance(document, dict) and (asked_keys := [key for key in document if key in named or not named]):
        for name, lost in (("last", asked_keys[-1]), ("first", asked_keys[0])):
            rest = {key: value for key, value in document.items() if key != lost}
            yield WrongAnswer(f"without its {name} key", dump(rest), bool(document[lost]), True)
    outer = outer_lists(document)
    for path in [path for path in outer if not named or not path or path[-1] in named][:2]:
        items, decoys = parts[path], _wrong_item(parts[path])
        buried = with_values({path: decoys + items + decoys})
        yield WrongAnswer("with right items buried among wrong ones", buried, whole)
        yield WrongAnswer("with half of a list", with_values({path: items[: len(items) // 2]}), whole, True)
        if instruction.wants_distinct:
            yield WrongAnswer("with an item twice", with_values({path: items + items[-1:]}), whole, True)
        if instruction.wants_order and len(outer) == 1:
            yield WrongAnswer("with a list in reverse order", with_values({path: items[::-1]}), is_near=True)
            if instruction.demands_match(r"ties?\b"):
                swapped = with_values({path: _with_tie_swapped(items)})
                yield WrongAnswer("with a tie in the wrong order", swapped, is_near=True)
    numbers = [path for path in asked if type(leaves[path]) in (int, float)]
    if floats := [path for path in numbers if isinstance(leaves[path], float)] or numbers:
        yield WrongAnswer("with NaN for its numbers", with_values(dict.fromkeys(floats, float("nan"))))
        if low := {path: parts[path] // 3 for path in floats if 1 <= parts[path] < 1e18}:
            yield WrongAnswer("with its numbers too small", with_values(low), exact)


def walk(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Each part of a nested value, after the keys and indices that lead to it."""
    yield path, value
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, child in children:
        yield from walk(child, (*path, key))


def outer_lists(value: Any, path: _Path = ()) -> list[_Path]:
    """The paths of the lists that hold something, and are in no other list."""
    if isinstance(value, dict):
        return [found for key, item in value.items() for found in outer_lists(item, (*path, key))]
    return [path] if value and isinstance(value, list) else []


def replaced(value: Any, changes: dict[_Path, Any], path: _Path = ()) -> Any:
    """A copy of a nested value, with other parts at the paths in `changes`."""
    if path in changes:
        return changes[path]
    if isinstance(value, dict):
        return {key: replaced(item, changes, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(replaced(item, changes, (*path, index)) for index, item in enumerate(value))
    return value


def _wrong_item(value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return abs(value) * 3 + 7
    if isinstance(value, str):
        return wrong_value(value) if re.search(r"[A-Za-z\d]", value) else value + "x"
    if isinstance(value, dict):
        return {key: _wrong_item(item) for key, item in value.items()}
    return type(value)(map(_wrong_item, value)) if isinstance(value, list | tuple) else value


def _near_item(value: float | str, instruction: TaskInstruction) -> Any:
    if isinstance(value, str) and _NUMBER.search(value):
        return wrong_value(value, partial(_near, instruction))
    if isinstance(value, str | bool) or not abs(value) < 1e18:
        return _wrong_item(value)
    if isinstance(value, int):
        return value + math.ceil(_error(value, 0, instruction))
    return round(value + _error(value, len(f"{value:.9f}".rstrip("0").partition(".")[2]) or 1, instruction), 9)
