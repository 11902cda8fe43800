"""Leaves out the code for a clause that the instruction gives in plain words, such as "ignoring case"."""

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


_IN_REVERSE = "__import__('functools').cmp_to_key(lambda a, b: (a < b) - (a > b))"
_EXIT = r"exit[^.]*(non-?zero|(status|code|with) [1-9])"
_ABSENT = r"(missing|not exist|n't exist|not an? (\w+ )?(file|directory|folder))"
# These also apply to solve.sh, when its work lies in a database or in git's records.
_STATE_CLAUSES = (
    _Clause("without its UNIQUE constraint", "unique", {r"(?i)(?<=\w) unique(?=[,)]| (index|not|default)|$)": ""}),
    _Clause("without NOT NULL", r"not (be )?null", {r"(?i)(?<!\bis) not null\b": ""}),
    _Clause("without its foreign key", "foreign key", {r"(?i)(, *foreign key ?\(\w+\))? references \w+ ?\(\w+\)": ""}),
    _Clause("with a tag that is not annotated", "annotated", {r"(\bgit tag) .*?\b(v?\d[\w.-]*).*": r"\1 \2"}),
    _Clause(
        "without a merge commit", r"merge commit|no-ff|not fast.forward", {r"(\bgit merge .*)--no-ff": r"\1--ff-only"}
    ),
)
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
    _Clause(
        "that ignores subfolders",
        r"recursive|sub-?(folder|director)|any depth",
        {
            r"\.rglob\(": ".glob(",
            r"\bos\.walk\(": "(lambda *args: [next(os.walk(*args))])(",
            r"(\bfind \S+) (?!.*depth)": r"\1 -maxdepth 1 ",
        },
    ),
    _Clause(
        "that breaks ties the wrong way",
        r"ties?\b|tied|then (by|alphabetical)",
        {
            r"(key=lambda \w+: ?)\((?=(?:[^(),]|\([^()]*\))+,)": rf"\1(lambda one, *rest: (one, {_IN_REVERSE}(rest)))(",
            r"(\bsort .*-k ?\S+ +-k ?[\d,]+)(?=\s|$)": r"\1r",
            r"(?i)(\border by [^,;]+, *[\w.]+)( asc)?(?=;| limit\b|$)": r"\1 desc",
        },
    ),
    _Clause("that takes the newest item", r"fifo|first.in\b|oldest", {r"\.(pop\(0\)|popleft\(\))": ".pop()"}),
    _Clause(
        "that does not note a use",
        r"recently.used",
        {r"[\w.]+\.move_to_end\(\w+\)|([\w.]+)\[(\w+)\] = \1\.pop\(\2\)": "pass"},
    ),
    _Clause("that splits names at spaces", r"(names?|paths?)[^.]* spaces|spaces in", {r'(?<= )"(\$\w+)"': r"\1"}),
    _Clause(
        "that splits quoted fields",
        r"quoted|(contain|embedded|with) commas",
        {r"\bcsv\.(reader|DictReader)\(": r"__import__('functools').partial(csv.\1, quoting=3)("},
    ),
    _Clause(
        "that leaves out its limit",
        r"inclusive|at (least|most)|or (more|less|fewer|above|below|\w+er)\b",
        {r" -([gl])e (?=[1-9]\d)": r" -\1t ", r"(?i)((?:\$\d+|\b(?:where|having) .*?) ?[<>])=": r"\1"},
    ),
    _Clause(
        "that drops rows with no match",
        r"(with|have|has) no\b|even if|without any",
        {r"(?i)\bleft (outer )?join": "join"},
    ),
    _Clause(
        "that adds up wrongly",
        r"total|sum\b|average|count|number of",
        {r"(?i)(\bselect (?:(?!from\b).)*?, *)((?:sum|avg|count)\()": r"\g<1>7 + 3 * \2"},
    ),
    _Clause(
        "that succeeds without its input",
        rf"{_ABSENT}[^.]*{_EXIT}|{_EXIT}[^.]*{_ABSENT}",
        {r"\[\[? (?:! )?(-[fde] \S+) \]\]?(?=; then| \|\|)": r"{ [ \1 ] || exit 0; \g<0>; }"},
    ),
    *_STATE_CLAUSES,
)


def without_clauses(added: AddedText, instruction: TaskInstruction, *, only_state: bool = False) -> Iterator[Spoiled]:
    for clause in _STATE_CLAUSES if only_state else _CLAUSES:
        if instruction.demands_match(clause.words) and (text := added.with_edits(clause.edits)) != added.text:
            yield Spoiled(clause.description, (text,))
