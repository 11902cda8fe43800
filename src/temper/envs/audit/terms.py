"""Finds where a solution carries out a term of the instruction, such as a value, a flag or a name, and spoils it there.

A solution in which one such term is wrong does all of the task but one part. Only the lines that the reference adds
are changed. The rules need no parser, so they serve any language or format.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, pairwise, product
from typing import NamedTuple

from temper.envs.audit.code.mutation import spread
from temper.envs.audit.code.rewrite import changed_lines, line_edits
from temper.envs.audit.instruction import TaskInstruction, has_word
from temper.envs.audit.wrong_answers import shift_letters

_MAX_CHARS, _MAX_TERMS, _DATA_PLACES = 1 << 16, 200, 3
_TOKEN = re.compile(r"(?<![\w.])(?:--?|\*?\.|/)?\w(?:[\w./:@-]*\w)?")
_LITERAL = re.compile(r"[\d/_.@:]|^-|[a-z][A-Z]")
"""Tells a value or a name from an English word."""
_BEFORE_NUMBER, _AFTER_NUMBER = r"(?<![\w.&${\[])", r"(?![\w>]|\.\d)"
_NUMBER = re.compile(rf"{_BEFORE_NUMBER}(?:\d{{1,9}}\.\d{{1,9}}|[1-9]\d{{1,8}}|[2-9]){_AFTER_NUMBER}")
_STRING = re.compile(r"""(?<!["'\\])(["'])((?:(?!\1)[^\\\n]|\\.){1,200})\1(?!["'])""")
_CASE_LABEL = re.compile(r"(?:^|\bin |;;)\s*((?:-{0,2}[A-Za-z][\w-]*\|)*-{0,2}[A-Za-z][\w-]*)\)")
_MESSAGE = re.compile(r"Error\(|Exception\(|exit\(|stderr|>&2|\b(help|prog|metavar|description)=|[Ll]ogg(er|ing)")
_DEFINES = r"\b(?:def|function|func|fn|sub) +|^ *(?=\w+ *\(\) *\{)"
_TARGET = re.compile(r"(?m)^([\w$][^\s:=]*) *:(?!=)")
_VALUE = re.compile(r"""\s*(?:-|["']?[\w.-]+["']? ?[=: ])? ?["']?([A-Za-z][\w-]+)["']?[;,]?\s*""")
CRON_LINE = re.compile(r"(?m)^(?=[^\n]*\*)(?:[\d*/,-]+ +){5}\S")
_COUNTS = {"two": 2, "2": 2, "three": 3, "3": 3, "four": 4, "4": 4, "five": 5, "several": 3, "multiple": 3, "few": 3}
_COMMENT = re.compile(r"\s*(#|//|;|--\s|/?\*\s|\"\"\")")


class Spoiled(NamedTuple):
    description: str
    texts: tuple[str, ...]
    """Ways to get one part wrong. One may happen to be harmless, so the part is unchecked only if all of them pass."""
    term: str = ""


class AddedText:
    """A file that the reference writes, of which only the new lines may change."""

    def __init__(self, old: str, new: str, *, has_comments: bool = True) -> None:
        self.text, self._lines = new, new.splitlines(keepends=True)
        numbers = changed_lines(old, new) if max(len(old), len(new)) <= _MAX_CHARS else ()
        added = sorted(number - 1 for number in numbers)
        self._added = [index for index in added if not (has_comments and _COMMENT.match(self._lines[index]))]
        self.lines = [self._lines[index] for index in self._added]

    def replaced(self, pattern: str, new: str, count: int = 0) -> str:
        """The file with the first `count` matches in its new lines replaced, or all of them."""
        lines = list(self._lines)
        for index in self._added:
            lines[index], done = re.subn(pattern, new, lines[index], count=count)
            if count and not (count := count - done):
                break
        return "".join(lines)

    def with_edits(self, edits: Mapping[str, str]) -> str:
        """The file with every match of each pattern in its new lines replaced."""
        lines = list(self._lines)
        for index, (pattern, new) in product(self._added, edits.items()):
            lines[index] = re.sub(pattern, new, lines[index]) if len(lines[index]) < 2000 else lines[index]
        return "".join(lines)

    def spoiled(self, term: str, before: str = r"(?<!\w)", after: str = r"(?!\w)") -> Spoiled:
        """Code may use a term as a name of its own, so it is changed everywhere, and then only in its first place."""
        pattern, wrong = f"{before}{re.escape(term)}{after}", _wrong(term)
        texts = (self.replaced(pattern, wrong.replace("\\", r"\\"), count) for count in (0, 1))
        return Spoiled(f"with `{wrong}` for `{term}`", tuple(dict.fromkeys(texts)), term)


def in_document(added: AddedText, instruction: TaskInstruction) -> Iterator[Spoiled]:
    """For settings and prose: each value or phrase that the instruction spells out."""
    text = "".join(added.lines)
    phrases = _distinct(phrase for phrase in instruction.phrases if has_word(text, phrase))
    values = (value[1] for line in added.lines if (value := _VALUE.fullmatch(line[:200])))
    words = _distinct([*filter(_LITERAL.search, _TOKEN.findall(text)), *values])
    told = (word for word in words if any(has_word(instruction.demands, word + end) for end in ("", "ed", "ion")))
    stated = (word for word in told if not any(word in phrase for phrase in phrases))
    for term in (*phrases, *stated):
        if not (instruction.is_approximate and _NUMBER.fullmatch(term)):
            yield added.spoiled(term)
    for field in range(5) if CRON_LINE.search(text) else ():
        anytime = added.replaced(rf"^((?:[\d*/,-]+ +){{{field}}})[*/]*\d[\d/,-]*(?= )", r"\1*")
        yield Spoiled(f"with `*` in field {field + 1} of its schedule", (anytime,))


def in_commands(added: AddedText, instruction: TaskInstruction, program: str) -> Iterator[Spoiled]:
    """For a script: each name or message that the instruction spells out, and that it gives to `program`."""
    text = "".join(line for line in added.lines if has_word(line, program))
    tokens = (token for token in _TOKEN.findall(text) if _LITERAL.search(token) and token[0] not in "-/")
    stated = (token for token in tokens if has_word(instruction.demands, token))
    for term in _distinct([*(phrase for phrase in instruction.phrases if has_word(text, phrase)), *stated]):
        yield added.spoiled(term)


def in_program(added: AddedText, instruction: TaskInstruction, *, is_makefile: bool = False) -> Iterator[Spoiled]:
    """Each function, command, option, message and number that the instruction asks for."""
    demands, text = instruction.demands, "".join(added.lines)
    for name in _distinct(_defined(added.lines)):
        if name != "main" and has_word(demands, name.removeprefix("do_").strip("_")):
            renamed = added.replaced(rf"({_DEFINES}){name}\b", rf"\1{shift_letters(name)}", 1)
            yield Spoiled(f"without its `{name}`", (renamed,))
    yield from _in_makefile(added, instruction) if is_makefile else ()
    strings = [(found[2], line) for line in added.lines for found in _STRING.finditer(line[:2000])]
    words = _distinct(string for string, line in strings if _TOKEN.fullmatch(string) and not _MESSAGE.search(line))
    words = [word for word in words if len(word) > 1 and not word.isdigit() and has_word(demands, word)]
    yield from (added.spoiled(word, "(?<=[\"'])", "(?=[\"'])") for word in words)
    cases = added.lines if "esac" in added.text else []
    for labels in _distinct(label for line in cases for label in _CASE_LABEL.findall(line[:2000])):
        if any(has_word(demands, label) for label in labels.split("|")):
            renamed = added.replaced(rf"(?<![\w-]){re.escape(labels)}\)", f"{shift_letters(labels)})")
            yield Spoiled(f"without its `{labels}`", (renamed,))
    printed = [string for string, _ in strings] + re.findall(r"\b(?:echo|printf) ([^;|&\n]*)", text)
    for phrase in _distinct(instruction.phrases):
        if phrase not in words and any(has_word(string, phrase) for string in printed):
            yield added.spoiled(phrase)
    bounds = {str(bound) for pair in instruction.ranges for bound in pair}  # No test need go past these.
    for number in _distinct(_NUMBER.findall(_STRING.sub("", text))):
        if has_word(demands, number) and number not in bounds:
            pattern, others = _BEFORE_NUMBER + re.escape(number) + _AFTER_NUMBER, (_larger(number), _smaller(number))
            texts = tuple(added.replaced(pattern, other) for other in others)
            yield Spoiled(f"with {' or '.join(others)} for {number}", texts)


def _in_makefile(added: AddedText, instruction: TaskInstruction) -> Iterator[Spoiled]:
    for name in _distinct(_TARGET.findall("".join(added.lines))):
        if has_word(instruction.demands, name):
            rule = rf"(?m)^({re.escape(name)} *:.*\n)((?:\t.*\n?)+)"
            idle = re.sub(rule, lambda found: found[1] + re.sub(r"\t.*", "\t@true", found[2]), added.text)
            yield Spoiled(f"whose target `{name}` does nothing", (idle,))
    if instruction.demands_match(r"rebuil|re-?compil|out of date|(if|when)[^.]* chang"):
        yield Spoiled("that never rebuilds", (re.sub(r"(?m)^([\w%.-]+ *:)(?!=) *(?=\S.*\n\t)", r"\1 | ", added.text),))


def in_repair(old: str, new: str, instruction: TaskInstruction) -> Iterator[Spoiled]:
    """For a program with several bugs: each fix undone, if there are no more changes than bugs."""
    told = re.search(rf"(?i)\b({'|'.join(_COUNTS)}) (\w+ )?(bug|problem|mistake|fault|defect|issue)s", instruction.text)
    if not told or not old or max(len(old), len(new)) > _MAX_CHARS:
        return
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    edits = [each for each in line_edits(before, after) if _code(each[2]) != _code(after[each[0] : each[1]])]
    for first, last, lines in edits if 1 < len(edits) <= _COUNTS[told[1].lower()] else ():
        yield Spoiled(f"without its fix in line {first + 1}", ("".join(after[:first] + lines + after[last:]),))


def _code(lines: list[str]) -> list[str]:
    return [code for line in lines if not _COMMENT.match(line) and (code := re.sub(r"\s+#.*", "", line).rstrip())]


def commented_out(added: AddedText) -> Spoiled:
    """For a file in which `#` starts a comment. The heads of sections stay."""
    return Spoiled("with its new settings commented out", (added.replaced(r"^(?=\s*[^\s\[}])", "# "),))


def in_data(added: AddedText, inputs: str, own_words: str) -> Iterator[Spoiled]:
    """For a result in any format: numbers, and values from the `inputs`, but none of the solution's `own_words`."""
    given, own = ({*re.findall(r"\w+", text)} for text in (inputs, own_words))
    values = _distinct(filter((given - own).__contains__, re.findall(r"\w{2,}", "".join(added.lines))))
    computed = _distinct(number for number in _NUMBER.findall("".join(added.lines)) if number not in own_words)
    for value in dict.fromkeys(spread(values[:-1], _DATA_PLACES - 1) + values[-1:] + computed[:1] + computed[-1:]):
        yield added.spoiled(value)


def _defined(lines: list[str]) -> Iterator[str]:
    """A function that a decorator registers is not called by its name."""
    for above, line in pairwise(["", *lines]):
        if not re.match(r"\s*@(?!property|staticmethod|classmethod)", above):
            yield from re.findall(rf"(?:{_DEFINES})(\w+)", line)


def _distinct(terms: Iterable[str]) -> list[str]:
    return list(islice((term for term in dict.fromkeys(terms) if re.search(r"[A-Za-z0-9]", term)), _MAX_TERMS))


def _wrong(term: str) -> str:
    """Only its last number or word changes, so a path stays in its folder."""
    *_, last = re.finditer(r"[0-9]{1,9}|[A-Za-z]+", term)
    new = _larger(last[0]) if last[0].isdigit() else shift_letters(last[0])
    return term[: last.start()] + new + term[last.end() :]


def _larger(number: str) -> str:
    """A port's number stays that of a port."""
    value = float(number) if "." in number else int(number)
    return str(value * 3 + 7 if value < 1000 else value + value // 8)


def _smaller(number: str) -> str:
    return str(float(number) / 3 if "." in number else int(number) // 3)
