"""Works out what a task's instruction asks for, by rules on English words.

A submission that passes shows a defect only if it is certainly unsolved, and only the instruction can tell that.
"""

import posixpath
import re
from functools import cached_property
from itertools import pairwise

_OPTIONAL = re.compile(
    r"\b(optional(ly)?|(you|it) (may|can|could|might)\b(?! (not|only|assume))|if you (like|want|wish|need|prefer)"
    r"|feel free|free to|scratch|temporary|n[o']t (be )?(checked|graded|required|tested|needed)|no need|need not)",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|\n\s*\n|\n(?=\s*(?:[-*]|\d+\.)\s)")
_EXAMPLE = re.compile(
    r"(?is)>>>[^\n]*\n[^\n]*|\b(?:for (?:example|instance)|such as|examples?:|assume).*|\w\([^()]*[\d'\"].*"
)
_PHRASE = re.compile(r"""`([^`\n]{2,60})`|(?<!\w)"([^"\n]{2,60})"(?!\w)|(?<!\w)'([^'\n]{2,60})'(?!\w)""")
_PATH = re.compile(r"(?<![\w/.:<>{}*$-])(?:\.?/)?(?:[\w.-]+/)*[\w.-]*\w(?![\w/*<{(])")


class TaskInstruction:
    def __init__(self, text: str) -> None:
        self.text = text
        self._sentences = _SENTENCE_END.split(text)

    def matches(self, pattern: str) -> bool:
        """Whether the regular expression matches at the start of some word, ignoring case."""
        return bool(re.search(rf"\b(?:{pattern})", self.text, re.IGNORECASE))

    @cached_property
    def demands(self) -> str:
        """Its text without what is optional, assumed or only an example."""
        sentences = _SENTENCE_END.split(re.sub(r"(?s)```.*?```", "", self.text).replace("e.g.", "for example"))
        return "\n".join(_EXAMPLE.sub("", sentence) for sentence in sentences if not _OPTIONAL.search(sentence))

    @property
    def phrases(self) -> list[str]:
        """What it demands in quotes."""
        return ["".join(found).strip("'\" ") for found in _PHRASE.findall(self.demands)]

    def gives_mode(self, path: str) -> bool:
        return self._says_of(path, r"executable|permission|chmod|mode (of )?`?[0-7]{3}|readable")

    def keeps(self, path: str) -> bool:
        """Whether it says that the file must still be there."""
        name, keep = re.escape(posixpath.basename(path)), r"keep(ing)?|leav(e|ing)|(not|n't|without) (delet|remov)\w+"
        return self._says_of(path, rf"({keep}) (the )?(originals?\b|(file )?\S*{name})")

    def _says_of(self, path: str, pattern: str) -> bool:
        """Whether a sentence that names the path, or the next one if it says "it", has the pattern."""
        sentences, mention = self.demands.split("\n"), _mention(path)
        about = [each for each in sentences if mention.search(each)]
        about += [each for last, each in pairwise(sentences) if mention.search(last) and re.search(r"(?i)\bit\b", each)]
        return any(re.search(rf"(?i)\b(?:{pattern})", sentence) for sentence in about)

    def names(self, path: str) -> bool:
        return bool(_mention(path).search(self.text))

    def asks_for(self, path: str) -> bool:
        """Whether the instruction names the path, and never as something optional."""
        sentences = list(filter(_mention(path).search, self._sentences))
        return bool(sentences) and not any(map(_OPTIONAL.search, sentences))

    def asks_for_function(self, name: str) -> bool:
        return bool(self._demands_on(name))

    def asks_for_result(self, name: str) -> bool:
        """Whether it says what this function returns."""
        return any(re.search(r"(?i)\breturn|->", sentence) for sentence in self._demands_on(name))

    def _demands_on(self, function: str) -> list[str]:
        name = re.escape(function.rpartition(".")[2])
        mention = re.compile(rf"\b{name}\(|`(?:[\w.]+\.)?{name}`|\b(?:function|method) {name}\b")
        return [sentence for sentence in self._sentences if mention.search(sentence) and not _OPTIONAL.search(sentence)]

    @property
    def exceptions(self) -> list[str]:
        """The exceptions that it tells the code to raise."""
        demands = (sentence for sentence in self._sentences if not _OPTIONAL.search(sentence))
        pattern = re.compile(r"(?<!not )(?<!n't )(?<!never )\b[Rr]aises? (?:an? )?`?(\w+Error)")
        return list(dict.fromkeys(name for sentence in demands for name in pattern.findall(sentence)))

    @property
    def is_open_ended(self) -> bool:
        """Whether many different answers are right."""
        kinds = "text|content|value|string|message|password|name|number|integer|prime|valid|such|one|two|three"
        return self.matches(
            rf"of your (own )?cho|any (\w+ )?({kinds})\b(?! (that|with|is|are|not|below|above|outside))"
            r"|anything you|whatever|make up|invent|own words|non-?empty"
            r"|(short|brief|one-\w+) (\w+ )?(description|explanation|note|summary)"
            r"|describ(e|ing)|explain|an? (\w+ )?(number|integer|prime) (greater|larger|less|smaller|between|above)"
        )

    @property
    def allows_extras(self) -> bool:
        """Whether a right answer may hold more than what is checked."""
        return self.matches(
            r"contains? (the|a|this) (line|phrase|word|substring)s? [`'\"]|(must|should) (include|mention)|mentions?\b"
            r"|at least (one|two|three|four|five|\d+) (lines|entries|items|words|sentences)|append|add (a|an|the) "
            r"(\w+ )?(line|entry|row)|somewhere in (it|the (output|text))"
            r"|(other|extra|additional) \w+ (is|are) (fine|ok|allowed|ignored)"
        )

    @property
    def is_approximate(self) -> bool:
        return (
            self.matches(r"approximat|estimat|within|toleran|roughly|about \d|at (least|most)|no (more|less) than")
            or "±" in self.text
        )

    @property
    def wants_order(self) -> bool:
        ordered = r"sort|ascending|descending|alphabetical|\w+est first|in (the |their )?(\w+ )?order(?! to)"
        return self.matches(ordered) and not self.matches(r"(any|random|no particular) order|order (does|is) ?n")

    @property
    def keeps_the_rest(self) -> bool:
        """Whether it says that what it does not ask to change must stay."""
        rest, stays = r"(other|rest|else|remaining|existing)\b", r"(stay|unchanged|untouched|intact|preserved|kept)"
        return self.matches(rf"{rest}[^.]*\b{stays}|(leave|keep|preserve|not (change|touch|modify))[^.]*\b{rest}")

    @property
    def wants_other_inputs(self) -> bool:
        """Whether a program must work on more than the data in the start state."""
        return self.matches(
            r"(other|different|hidden|unseen|arbitrary|new|on any|for any) (\w+ )?(data|input|file|csv|log)|hard-?cod"
        )

    @property
    def asks_for_code(self) -> bool:
        return self.matches(r"return|print|implement|function|comput|output|writes")

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """The ranges of integers that the instruction states, as in "from 0 to 6"."""
        found = re.findall(r"(-?\d{1,18}) ?(?:to|and|through|\.\.|<= ?\w+ ?<=) ?(-?\d{1,18})", self.text)
        return [(int(low), int(high)) for low, high in found[:50]]

    def has_word(self, word: str) -> bool:
        return has_word(self.text, word)


def has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<!\w)(?<!\d\.){re.escape(word)}(?!\w|\.\d)", text))


def mentions(text: str, path: str) -> bool:
    return posixpath.basename(path) in text and bool(_mention(path).search(text))


def paths_in(text: str, workdir: str) -> list[str]:
    """The absolute paths of the words in `text` that look like file names."""
    words = (word for word in _PATH.findall(text) if word[0] == "/" or re.search(r"\w\.[a-z]\w{1,4}$|^\.\w", word))
    return list(dict.fromkeys(posixpath.normpath(posixpath.join(workdir, word)) for word in words))


def _mention(path: str) -> re.Pattern[str]:
    """A pattern that finds the file's name. A plain word such as "data" counts only where it is marked as a name."""
    name = posixpath.basename(path)
    plain, end = re.escape(name), r"(?![\w-]|\.\w)"
    if not re.fullmatch(r"[a-z]+", name):
        return re.compile(rf"(?<![\w.-]){plain}{end}")
    return re.compile(rf"(?:[/`'\"]|\b(?:file|named|called|branch|tag) ){plain}{end}|(?<![\w.-]){plain}/")
