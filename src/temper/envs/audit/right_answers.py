"""Makes answers that differ from the reference's only in what the instruction leaves free."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from temper.envs.audit.instruction import TaskInstruction
from temper.envs.audit.wrong_answers import outer_lists, parse_json, replaced, walk

_ABOUT_LAYOUT = (
    r"indent|compact|pretty|(white)?space|byte|(one|single) line|jq\b|dump|canonical|formatt|exact(ly)? (\w+ )?"
    r"(this|as|like|format|form\b)|cop(y|ies)|verbatim|unchanged"
)
_ABOUT_BYTES = r"line|exact|byte|content|dec(ode|rypt|ompress)|encode|recover|restor|cop(y|ies)|whitespace|checksum"
_IMPLIES_ORDER = (
    r"order|sort|first|last|top\b|\w+est\b|most|rank|sequence|chronolog|alphab|path|route|step|merg|scending|creasing"
)
_SORTS = re.compile(r"(?i)\bsort\b|\bsorted\(|order by")
_FIELD = re.compile(r'(?<=")[a-z]+(_[a-z]+)+(?=" ?:)|(?<![^,\t])[a-z]+(_[a-z]+)+(?![^,\t\r])')
_DECIMAL = re.compile(r"(?<![\w.])-?\d{1,15}\.\d+(?![\w.])")


class RightAnswer(NamedTuple):
    description: str
    texts: tuple[str, ...]
    """At least one of these is right, so the verifier is at fault only if it fails them all."""
    certain: bool = True


def right_answers(text: str, instruction: TaskInstruction, code: str, *, has_header: bool) -> list[RightAnswer]:
    """Other forms of the right answer `text`, which the program `code` made."""
    document = parse_json(text)
    found = list(_other_json(document, instruction) if document else _other_lines(text, instruction, code, has_header))
    # The reference may itself be off, but not in both directions.
    shifted = tuple(_shifted(text, instruction, share) for share in (0.4, -0.4))
    found.append(RightAnswer("within the stated tolerance", shifted, len(_DECIMAL.findall(text)) == 1))
    return [answer for answer in found if text not in answer.texts]


def other_field_names(text: str, is_free: Callable[[str], bool]) -> RightAnswer:
    """The answer with other names in its keys or its header, where those are free."""
    head, *rest = [text] if parse_json(text) else text.partition("\n")
    renamed = _FIELD.sub(lambda name: f"{name[0]}_x" if is_free(name[0]) else name[0], head)
    return RightAnswer("with other names for the fields that the task does not name", (renamed + "".join(rest),))


def _shifted(text: str, instruction: TaskInstruction, share: float) -> str:
    def shift(number: re.Match[str]) -> str:
        decimals = len(number[0].partition(".")[2])
        return f"{float(number[0]) + share * instruction.tolerance(float(number[0])):.{decimals}f}"

    return _DECIMAL.sub(shift, text) if instruction.tolerance(1) else text


def _other_json(document: Any, instruction: TaskInstruction) -> Iterator[RightAnswer]:
    keys_are_free = not instruction.matches(r"order|sort|\w+est first|rank")
    text = json.dumps(_reversed_keys(document) if keys_are_free else document, indent=3, ensure_ascii=False) + "\n"
    yield RightAnswer("with the same JSON in another layout", (text,), not instruction.matches(_ABOUT_LAYOUT))
    if instruction.allows_any_order and len(lists := outer_lists(document)) == 1:
        items = dict(walk(document))[lists[0]]
        yield RightAnswer("with its list in reverse order", (json.dumps(replaced(document, {lists[0]: items[::-1]})),))


def _reversed_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _reversed_keys(value[key]) for key in reversed(value)}
    return list(map(_reversed_keys, value)) if isinstance(value, list) else value


def _other_lines(text: str, instruction: TaskInstruction, code: str, has_header: bool) -> Iterator[RightAnswer]:
    lines = text.splitlines()
    if re.fullmatch(r"[\w.@:-]+\n?", text):
        other = text.strip() if text.endswith("\n") else text + "\n"
        description = f"{'without' if text.endswith(chr(10)) else 'with'} a final newline"
        yield RightAnswer(description, (other,), not instruction.matches(_ABOUT_BYTES))
    if len(lines) > 1 and all(map(parse_json, lines)):
        spaced = "".join(json.dumps(json.loads(line), separators=(" , ", " : ")) + "\n" for line in lines)
        is_free = instruction.matches("convert") and not instruction.matches(_ABOUT_LAYOUT)
        yield RightAnswer("with the same JSON in another layout", (spaced,), is_free)
    is_sorted_unasked = _SORTS.search(code) and not instruction.matches(_IMPLIES_ORDER) and text[:1].isalpha()
    is_sorted_unasked = is_sorted_unasked and lines[has_header:] == sorted(lines[has_header:])
    is_a_list = len(lines) > 1 and not instruction.matches(r"followed by|then|(final|last|first) line|at the end|title")
    if is_a_list and (instruction.allows_any_order or is_sorted_unasked):
        # The first line stays where it is if it may be a header.
        head = int(has_header or instruction.matches("header|column"))
        yield RightAnswer("with its lines in reverse order", ("\n".join([*lines[:head], *lines[head:][::-1], ""]),))
