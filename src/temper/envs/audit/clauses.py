"""Leaves out the code for a clause that the instruction gives in plain words, such as "ignoring case".

A step is dropped. A branch is made to fail when it is taken, since the code may be right without it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from temper.envs.audit.instruction import TaskInstruction
from temper.envs.audit.terms import AddedText, Spoiled


class _Clause(NamedTuple):
    description: str
    words: str
    """How an instruction says it."""
    edits: dict[str, str]
    """How code does it, and what takes that code's place."""


def _branch(condition: str) -> dict[str, str]:
    """Makes a Python `if` with this condition raise when it holds."""
    return {rf"\b((?:el)?if) ({condition})(?=:| else\b| or\b)": r"\1 (\2) and 1 // 0"}


_VALUE = r"[\w.]+(?:\(\))?"
_NO_INPUT = rf"not {_VALUE}|len\({_VALUE}\) == 0|{_VALUE} == (?:''|\"\"|\[\])"
_CLAUSES = (
    _Clause(
        "that minds upper and lower case",
        r"case.?insensitiv|(ignor|regardless|irrespective)\w* (\w+ ){0,3}case|(lower|upper).?case",
        {
            r"\.(lower|upper|casefold|toLowerCase|toUpperCase)\(\)": "",
            r"\bre\.I(GNORECASE)?\b": "0",
            r"\btr +\S*(A-Z|upper)\S* +\S*(a-z|lower)[\]:'\"]*": "cat",
            r"\b(grep +-\w*)i": r"\1s",
        },
    ),
    _Clause(
        "that does not sort",
        r"sort(ed)?\b|ascending|descending|alphabetical",
        {
            r"\bsorted\((?!.*(listdir|glob|iterdir|walk|set\(|[|&]|\{))": "(lambda items, **_: list(items))(",
            r"(?i)\border by [\w ,.]+?(?=;| limit\b|$)": "",
        },
    ),
    _Clause(
        "that keeps duplicates",
        r"duplicat|distinct|unique|once each|only once",
        {r"\bsorted\(set\(": "sorted(list(", r"\bsort -u\b": "sort", r"(?i)\bselect distinct\b": "select"},
    ),
    _Clause("that ignores subfolders", r"recursive|sub-?(folder|director)", {r"\.rglob\(": ".glob("}),
    _Clause(
        "that fails on an empty input",
        r"(?<!non-)(?<!not )(?<!never )(empty|blank)",
        _branch(_NO_INPUT)
        | {
            rf"(?<=\S )if ({_VALUE}) else\b": r"if \1 or 1 // 0 else",
            r"\bif (\w+\.strip\(\))(?=[:\])])": r"if \1 or 1 // 0",
        },
    ),
    _Clause("that fails on a negative number", r"(?<!non-)(?<!not )negative", _branch(rf"{_VALUE} < 0")),
    _Clause("that fails on a zero", r"(?<!non-)zero\b", _branch(rf"{_VALUE} == 0")),
    _Clause("that fails on a comment", r"comment", _branch(r"[\w.()]+\.startswith\(.#.\)")),
    _Clause(
        "that fails on something missing",
        r"missing|unknown|absent|(does not|doesn't) exist|not (found|present)",
        _branch(rf"{_VALUE} not in {_VALUE}|not [\w.]*(?:exists|isfile|is_file)\([^()]*\)"),
    ),
    _Clause(
        "that handles no error",
        r"invalid|malformed|not (a )?(valid|number)|(cannot|can't) be|(does not|doesn't) exist",
        {r"^(\s*except) [\w., ()]+?( as \w+)?:": r"\1 MemoryError\2:"},
    ),
)


def without_clauses(added: AddedText, instruction: TaskInstruction) -> Iterator[Spoiled]:
    for clause in (clause for clause in _CLAUSES if TaskInstruction(instruction.demands).matches(clause.words)):
        if (text := added.with_edits(clause.edits)) != added.text:
            yield Spoiled(clause.description, (text,))
