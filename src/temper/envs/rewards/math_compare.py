"""Whether two answers in LaTeX are the same. Import this late: SymPy is slow to load.

math-verify parses and compares. This module corrects the cases that it gets wrong.
"""

import logging
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy  # type: ignore[import-untyped]
from math_verify import LatexExtractionConfig, verify
from math_verify.grader import should_treat_as_complex

from temper.envs.rewards.math_answer import SCALES

# Its defaults would take the t off 2t as a unit, and make R - r zero.
_NORMALIZATION = replace(LatexExtractionConfig().normalization_config, units=False)
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"
_SPACE = r"(?:\s|~|\\[,;:! ]|\\q?quad)"
_POWER = r"(?:\^\{?[23]\}?)?"
_SHORT_UNITS = "[ckm]m|[km]g|m[lL]|lbs?|oz|ft|mi|mph|hrs?|min|sec|[ap]m|[KMGT][Bb](?:ps)?|[kMG]?Hz|kWh?"
_PLAIN_UNIT = rf"(?<=[\d}}])(?:{_SPACE}+[A-Za-z]{{3,}}|{_SPACE}*(?:{_SHORT_UNITS}))(?:[ /][A-Za-z]+)*{_POWER}"
_UNIT = re.compile(rf"(?<=[\d}})a-z%])(?:{_SPACE}*(?:{_TEXT}{_POWER}/?)+|{_PLAIN_UNIT})$")
_LETTER_UNIT = re.compile(rf"([-\d.,/]+)(?:{_SPACE}+[mgshlA-Z]|[mgL])(?:/[a-z]+)?{_POWER}")
_TIME = re.compile(r"0?(\d+:\d\d)([ap]m)?")
_BASE = re.compile(r"(\w+?)_\{?(\d+)\}?")
_PLAIN_NUMBER = re.compile(r"-?(?:[\d,.]+(?:/\d+|\\?%)?|\d*\\[dt]?frac\{\d+\}\{\d+\})")
_OPERATION = re.compile(r"[\d)}%!](?:[-+]|(?:\*|\\times|\\cdot)(?!10\^))(?:[-\d(.]|\\[dt]?frac|\\sqrt)")
_QUOTIENT = re.compile(r"([\d.)]+)(?:/|\\div)-?([\d.(]+)|frac\{-?([\d.]+)\}\{-?([\d.]+)\}")
_DECIMALS = 6

logging.getLogger("math_verify.grader").setLevel(logging.ERROR)  # It warns that its wall-clock limit is off.


@dataclass(frozen=True)
class _Answer:
    text: str
    """Without spacing and styles, for what is no formula."""
    value: Any
    """A SymPy object, or None."""
    bare: Any = None
    """A second reading: the number before a percent sign, "million" or what may be a unit, or before rounding."""


def same(expected: str, given: str) -> bool:
    first = given
    if "=" not in expected and not re.search(r",\D|[<>;]|\\[lgn]e|\b(and|or)\b|\\q?quad", given):
        first, given = given.partition("=")[0], given.rpartition("=")[2]  # A calculation stands for its result.
    try:
        ours, theirs = _read(expected), _read(given)
        if not _same(ours, theirs):
            return False
        return not _is_left_undone(ours, theirs) or (first != given and same(expected, first))  # 38 = 65 - 27
    except Exception:  # SymPy raises all kinds on odd formulas, and an error would let a reply escape its 0.
        return False


def _read(latex: str) -> _Answer:
    latex = re.sub(rf"{_SPACE}+$|\\?\$|\\displaystyle|\*\*", "", latex).strip().removesuffix(".")
    latex = re.sub(r"\\(?:mathrm|text)\s*\{([ei])\}", r" \1 ", latex).strip()
    text = re.sub(rf"{_SPACE}|\\left|\\right|\.(?!\d)", "", re.sub(_TEXT, r"\1", latex))
    if whole := re.fullmatch(_TEXT, latex):
        latex = whole[1].strip() if re.match(r"\s*-?\d", whole[1]) else latex
    latex = re.sub(r"\^\s*\{?\\circ\s*\}?(?:\s*[CF]\b)?|\\degree", "", latex).strip()
    exact, is_rounded, rounded = latex.partition(r"\approx")
    if is_rounded:
        answer, value = _read(rounded), _read(exact).value
        is_near = _is_number(value) and _is_number(answer.value) and abs(value - answer.value) < abs(value) / 20
        return replace(answer, bare=value) if is_near and not value.is_Integer else answer
    plain = re.sub(_TEXT, r" \1", latex).strip()
    if scaled := re.fullmatch(rf"([-\d.,]+){_SPACE}*({'|'.join(SCALES)})[ A-Za-z]*", plain):
        return _Answer(text, _parse(rf"{_parse(scaled[1])} \times 10^{{{SCALES[scaled[2]]}}}"), _parse(scaled[1]))
    if share := re.fullmatch(rf"([^%]+?){_SPACE}*(?:\\?%|percent)", plain):
        number = _parse(share[1])
        return _Answer(text, number / 100 if _is_number(number) else None, number)
    if (unit := _UNIT.search(latex)) and not re.search(r"\bor\b|\bnot\b|\d(?<!\^\d)(?<!\^\{\d)", unit[0]):
        latex = latex[: unit.start()]
    measure = _LETTER_UNIT.fullmatch(latex)
    return _Answer(text, _parse(latex), _parse(measure[1]) if measure else None)


def _same(expected: _Answer, given: _Answer) -> bool:
    if expected.text == given.text or _word(expected.text) == _word(given.text) != "":
        return bool(given.text)
    if re.fullmatch(r"\(?[A-E]\)?", expected.text) and (choice := re.match(r"\(([A-E])\)|([A-E])\)", given.text)):
        return (choice[1] or choice[2]) == expected.text.strip("()") and not re.search(r"[A-E]\)", given.text[3:])
    for pattern in (_TIME, _BASE):  # math-verify takes a time for a ratio, and drops a base.
        if (ours := pattern.fullmatch(expected.text.lower())) and (theirs := pattern.fullmatch(given.text.lower())):
            return ours[1] == theirs[1] and (ours[2] == theirs[2] or not (ours[2] and theirs[2]))
    if expected.value is None or given.value is None or _has_ellipsis(expected.text) != _has_ellipsis(given.text):
        return False
    # 25% is 25 where the question asks for a percentage, and 0.25 where it asks for a share.
    pairs = [(expected.value, given.value)]
    if expected.bare is None and given.bare is not None:
        pairs.append((expected.value, given.bare))
    elif given.bare is None and expected.bare is not None and not re.search(r"\d[a-zL](\^.*)?$", expected.text):
        pairs.append((expected.bare, given.value))
    return any(_equal(*pair) for pair in pairs)


def _is_left_undone(expected: _Answer, given: _Answer) -> bool:
    """Whether arithmetic is given for a number. If that counted, a reply could repeat "65 - 27" from its question."""
    text = re.split(r"=|\\approx", given.text)[-1]
    if text == expected.text or not _PLAIN_NUMBER.fullmatch(expected.text):
        return False
    quotients = [[part for part in match if part] for match in _QUOTIENT.findall(text)]
    is_undone = bool(_OPERATION.search(text)) or not all(_is_lowest_terms(*parts) for parts in quotients)
    return is_undone and not (_is_number(given.value) and given.value.doit().is_irrational)


def _is_lowest_terms(above: str, below: str) -> bool:
    return (above + below).isdecimal() and math.gcd(int(above), int(below)) == 1


def _parse(latex: str) -> Any:
    """A SymPy object, or None unless all of `latex` is one formula."""
    latex = re.sub(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d,])", _number_or_list(latex), latex)
    latex = re.sub(r"(\d*)\.(\d*)\\overline\{(\d+)\}", _repeating, latex)
    if latex.count(r"\pm") == 1 and "," not in latex:
        latex = ", ".join(latex.replace(r"\pm", sign) for sign in "+-")
    try:
        return latex2sympy(
            latex,
            is_real=not should_treat_as_complex(latex),
            normalization_config=_NORMALIZATION,
            conversion_config=_CONVERSION,
        )
    except Exception:  # The parser raises nothing more specific.
        return None


def _number_or_list(latex: str) -> Any:
    """1,234 is a number, except as all that stands between brackets."""
    return lambda match: (
        match[0] if re.search(rf"[(\[{{]{match[0]}(?:[)\]]|\\}})", latex) else match[0].replace(",", "")
    )


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    start = int(whole + fixed or 0)
    return rf"\frac{{{int(whole + fixed + period) - start}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _equal(expected: Any, given: Any) -> bool:
    if isinstance(given, sympy.Eq) and _is_number(expected):
        given = given.rhs
    if (
        all(isinstance(side, sympy.Eq) and side.lhs.is_Symbol for side in (expected, given))
        and expected.lhs == given.lhs
    ):
        return _equal(expected.rhs, given.rhs)
    if _is_number(expected) and _is_number(given):
        return _equal_numbers(expected, given)
    if not verify(expected, given, float_rounding=_DECIMALS, timeout_seconds=0):
        return False
    # It takes any two tiny numbers for equal.
    ours, theirs = _numbers(expected), _numbers(given)
    return len(ours) != len(theirs) or all(any(_equal_numbers(left, right) for right in theirs) for left in ours)


def _equal_numbers(expected: Any, given: Any) -> bool:
    """Compares exactly or, if either has a decimal point, to six decimals and five significant digits."""
    decimals = expected.atoms(sympy.Float) | given.atoms(sympy.Float)
    fractions = {decimal: sympy.Rational(str(decimal)) for decimal in decimals}
    ours, theirs = (side.xreplace(fractions).doit() for side in (expected, given))
    if ours == theirs:
        return ours not in (sympy.nan, sympy.zoo)
    if not decimals and (ours - theirs).is_Rational:
        return bool(ours - theirs == 0)
    gap, size = abs((ours - theirs).evalf(60)), abs(ours.evalf(60))
    if not gap.is_finite:
        return False
    if decimals:
        return bool(gap <= 0.5 * 10**-_DECIMALS and gap <= size / 20_000)
    return bool(gap <= (size or sympy.Integer(1)) / 10**50)


def _numbers(value: Any) -> list[Any]:
    """The numbers in an assignment, a set, a tuple, an interval or a matrix."""
    if _is_number(value):
        return [value]
    if isinstance(value, sympy.Eq):
        return _numbers(value.rhs) if value.lhs.is_Symbol else []
    if isinstance(value, sympy.Interval):
        return [value.start, value.end]
    is_list = isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase)
    return [number for item in value for number in _numbers(item)] if is_list else []


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not isinstance(value, sympy.MatrixBase) and bool(value.is_number)


def _word(text: str) -> str:
    return text.casefold() if text.isalpha() else ""


def _has_ellipsis(text: str) -> bool:
    return bool(re.search(r"dots|\.\.\.", text))
