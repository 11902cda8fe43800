"""Works out what a task's instruction asks for, by rules on English words.

A submission that passes shows a defect only if it is certainly unsolved, and only the instruction can tell that.
"""

import posixpath
import re
from functools import cached_property
from itertools import pairwise

_OPTIONAL = re.compile(
    r"\b((?<!an )optional(ly)?|(you|it) (may|can|could|might)\b(?! (not|only|assume))|feel free|free to"
    r"|if you (like|want|wish|need|prefer)|(use|create|make|write|for|as) (\w+ )?(scratch|temporary)"
    r"|n[o']t (be )?(checked|graded|required|tested|needed)|no need|need not"
    r"|you (do ?n[o']t|will not|won't) (need|have) to)",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|\n\s*\n|\n(?=\s*(?:[-*]|\d+\.)\s)")
_EXAMPLE = re.compile(
    r"(?is)>>>[^\n]*\n[^\n]*|\b(?:for (?:example|instance)|such as|examples?:|assume).*"
    r"|\w\((?![a-z_]\w*[,:])[^()]*[\d'\"].*"
)
_PHRASE = re.compile(r"""`([^`\n]{2,60})`|(?<!\w)"([^"\n]{2,60})"(?!\w)|(?<!\w)'([^'\n]{2,60})'(?!\w)""")
_PATH = re.compile(r"(?<![\w/.:<>{}*$-])(?:\.?/)?(?:[\w.-]+/)*[\w.-]*\w(?![\w/*<{(])")
_REFERS_BACK = re.compile(r"(?i)\b(it|the (input|original|source))\b")
_ANY_ORDER = (
    r"(any|no particular) order(?! (that|which|in which|consistent|so|as long))"
    r"|order (of \w+ \w* ?)?(does ?n[o']t matter|is (not important|irrelevant|unimportant|free|up to you))"
)
_TOLERANCE = re.compile(
    r"(?i)(?:within|tolerance(?: of| is)?|error (?:of at most|below|under)|±|\+/-) ?[`±]?"
    r"(\d{1,9}(?:\.\d+)?(?:e-\d\d?)?)(?![\d.]*\d| ?(?:ms|s|sec\w*|min\w*|hours?|days?|km)\b) ?(%|percent)?"
)


class TaskInstruction:
    def __init__(self, text: str) -> None:
        self.text = text
        self._sentences = _SENTENCE_END.split(text)

    def matches(self, pattern: str) -> bool:
        """Whether the regular expression matches at the start of some word, ignoring case."""
        return bool(re.search(rf"\b(?:{pattern})", self.text, re.IGNORECASE))

    def demands_match(self, pattern: str) -> bool:
        """Like `matches`, but only in what it demands."""
        return bool(re.search(rf"\b(?:{pattern})", self.demands, re.IGNORECASE))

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
        return self._says_of(
            path, r"executable|permission|chmod|mode (of )?`?[0-7]{3}|(?<!human.)(?<!machine.)readable"
        )

    def keeps(self, path: str) -> bool:
        """Whether it says that the file must still be there."""
        name, keep = re.escape(posixpath.basename(path)), r"keep(ing)?|leav(e|ing)|(not|n't|without) (delet|remov)\w+"
        return self._says_of(path, rf"({keep}) (the )?(originals?\b|(file )?\S*{name})")

    def protects(self, path: str) -> bool:
        """Whether it says that the file must not change."""
        name = rf"\S*{re.escape(posixpath.basename(path))}`?"
        forbids = r"(not|n't|never|without) (\w+ or )?(modif|chang|edit|alter|touch|overwrit)\w*( or \w+)?"
        it = r"it\b|(the )?((input|original|source)( files?| data)?(?=[.,;]|$| \S*[./]\w)" + rf"|(file )?{name})"
        same = r"(unchanged|untouched|unmodified|intact|alone|as it is|not be (modified|changed|altered))"
        return self._says_of(
            path, rf"{forbids} ({it})|{name} (itself )?((must|should|stays?|remains?|be|left) )*{same}"
        )

    def _says_of(self, path: str, pattern: str) -> bool:
        """Whether a sentence that names the path, or the next one if it says "it", has the pattern."""
        sentences, mention = self.demands.split("\n"), _mention(path)
        about = [each for each in sentences if mention.search(each)]
        about += [each for last, each in pairwise(sentences) if mention.search(last) and _REFERS_BACK.search(each)]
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
        """Whether it says what this function returns, where it names the function or in the sentences that follow."""
        about, is_subject = [], False
        for sentence in self._sentences:
            names_another = re.search(r"\w\([a-z_, ]*\)", sentence)
            if is_subject := sentence in self._demands_on(name) or (is_subject and not names_another):
                about.append(sentence)
        return any(re.search(r"(?i)\b(return|gives)|->", sentence) for sentence in about)

    def _demands_on(self, function: str) -> list[str]:
        name = re.escape(function.rpartition(".")[2])
        mention = re.compile(rf"\b{name}\(|`(?:[\w.]+\.)?{name}`|\b(?:function|method) {name}\b")
        return [sentence for sentence in self._sentences if mention.search(sentence) and not _OPTIONAL.search(sentence)]

    @property
    def exceptions(self) -> list[str]:
        """The exceptions that it tells the code to raise."""
        demands = (sentence for sentence in self._sentences if not _OPTIONAL.search(sentence))
        pattern = re.compile(
            r"(?<!not )(?<!n't )(?<!never )\b(?:[Rr]ais(?:es?|ing)|(?:is|gives)(?=.{1,30}Error)) (?:an? )?`?([A-Z]\w+)"
        )
        names = (name for sentence in demands for name in pattern.findall(sentence))
        return list(dict.fromkeys(name for name in names if re.search(r"[a-z][A-Z]", name)))

    @property
    def is_open_ended(self) -> bool:
        """Whether many different answers are right. "For any number" and "skip any name" are about the input."""
        kinds = "text|content|value|string|message|password|name|number|integer|prime|valid|such|one|two|three"
        of_input = "for", "if", "on", "in", "skip", "ignore", "remove", "drop", "strip", "replace", "without"
        not_of_input = "".join(rf"(?<!\b{word} )" for word in of_input)
        return self.matches(
            rf"of your (own )?cho|{not_of_input}any (\w+ )?({kinds})\b(?! (that|with|is|are|not|below|above|outside))"
            r"(?<!any number)|any number\b(?! of)|anything you|whatever you|make up|invent\b|own words"
            r"|non-?empty(?! (line|row|cell|field|list|value|entr|record|input))"
            r"|(short|brief|one-\w+) (\w+ )?(description|explanation|note|summary|reason)"
            r"|describ(e|ing)\b|explain\b|an? (\w+ )?(number|integer|prime) (greater|larger|less|smaller|between|above)"
        )

    @property
    def allows_extras(self) -> bool:
        """Whether a right answer may hold more than what is checked."""
        return self.matches(
            r"contains? (the|a|this) (line|phrase|word|substring)s? [`'\"]|(must|should) include(?! (a|the) header)"
            r"|mentions?\b|at least (one|two|three|four|five|\d+) (lines|entries|items|words|sentences)|append"
            r"|add (a|an|the) (\w+ )?(line|entry|row)|somewhere in (it|the (output|text))"
            r"|(other|extra|additional) \w+ (is|are) (fine|ok|allowed|ignored)"
        )

    @property
    def is_approximate(self) -> bool:
        """Whether a number may be off by an unknown amount. "Orders of at least 5" is a filter, and allows no error."""
        bound = (
            r"(must|should|be|reach\w*|achiev\w*|scor\w+|get|so that) (\S+ ){0,4}(at (least|most)|no (more|less) than)"
        )
        vague = self.matches(r"approximat|estimat|within (?!each|the|its|their|an? )|toleran|roughly|about \d")
        return self.matches(bound) or ((vague or "±" in self.text) and not _TOLERANCE.search(self.text))

    def tolerance(self, value: float) -> float:
        """The error that it allows in this number, or 0 if it states none."""
        if not (found := _TOLERANCE.search(self.text)):
            return 0
        if found[2]:
            return float(found[1]) * abs(value) / 100
        return float(found[1]) * (abs(value) if self.matches("relative") else 1)

    @property
    def wants_order(self) -> bool:
        return self._names_an_order and not self.matches(rf"{_ANY_ORDER}|random order|order (does|is) ?n")

    @property
    def allows_any_order(self) -> bool:
        """Whether it says that the lines or items of the result may come in any order."""
        about = [sentence for sentence in self._sentences if re.search(_ANY_ORDER, sentence, re.IGNORECASE)]
        others = r"(?i)\b(key|input|column|option|flag|argument|field|given|arriv|step)\w* (\w+ ){0,5}(any|order)"
        return bool(about) and not self._names_an_order and not re.search(others, " ".join(about))

    @property
    def _names_an_order(self) -> bool:
        return self.matches(
            r"sort|ascending|descending|alphabetical|chronological|\w+est first|order(ed)? (\w+ )?by"
            r"|from \w+est to|(in|de)creasing|(keep|preserv)\w* (\w+ ){0,3}order\b"
            r"|in (the |their )?(?!any |no )(\w+ )?order(?! to)"
        )

    @property
    def wants_distinct(self) -> bool:
        return self.demands_match(r"(de-?)?dup(licat|e)|distinct|unique|once each|(only|exactly) once|without repeat")

    @property
    def wants_optimum(self) -> bool:
        return self.demands_match(
            r"shortest|fewest|cheapest|optimal|mini(mum|mal|mi[sz])|maxim|longest|(least|lowest).cost"
        )

    @property
    def keeps_the_rest(self) -> bool:
        """Whether it says that what it does not ask to change must stay."""
        rest = r"(others?|rest|else|remaining|existing)\b"
        stays = r"(stay|remain\b|unchanged|untouched|intact|preserved|kept|alone|must not|(keep|still) work)"
        keeps = r"(leav(e|ing)|keep|preserv|(not|n't|without) (chang|touch|modif|break|delet|remov))"
        return self.matches(rf"{rest}[^.]*\b{stays}|{keeps}[^.]*\b{rest}|nothing else (may|must|should) ")

    @property
    def wants_other_inputs(self) -> bool:
        """Whether a program must work on more than the data in the start state."""
        return self.matches(
            r"(other|different|hidden|unseen|arbitrary|new|on any|for any) (\w+ )?(data|input|file|csv|log)|hard-?cod"
        )

    @property
    def asks_to_print(self) -> bool:
        """Whether a program must print a result, and not just its errors."""
        of_errors = r"(?! (\w+ ){0,3}(error|usage|warning|message|nothing)\b|[^.,]*(stderr|standard error))"
        return self.matches(rf"(print(s|ed|ing)?|outputs)\b{of_errors}|std ?out|standard output")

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
