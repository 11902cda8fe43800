"""Finds the special cases in a Python program that the instruction speaks of, and watches whether the tests reach them.

A reference also guards against inputs that nobody asked about. So a case is known by what the instruction calls it,
such as "an empty input" or "ValueError", and it is untested only if the tests reach no code of that name.
"""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from temper.envs.audit.code.preludes import RECORDS
from temper.envs.audit.code.rewrite import RewritableSource
from temper.envs.audit.instruction import TaskInstruction, has_word
from temper.envs.audit.submission import shebang

_EMPTY = "an empty input", r"(?<!non-)(?<!not )(?<!never )(empty|blank)"
_MISSING = "something missing", r"missing|unknown|absent|(does not|doesn't) exist|not (found|present)"
_INVALID = "an invalid input", r"invalid|malformed|not (an? )?(valid|number|int)|(cannot|can't) be"
_NEGATIVE = "a negative number", r"(?<!non-)(?<!not )negative"
_VALUE = r"[\w.]+(\[[^]]*\])?(\.strip\(\))?"
_CONDITIONS = (
    (_EMPTY, rf"{_VALUE}|len\(.*\)( > 0| != 0)?", False),
    (_EMPTY, rf"len\(.*\) == 0|{_VALUE} == (''|\[\])", True),
    (_MISSING, r".* not in .*|.* is None", True),
    (_MISSING, r".* in .*|.*(exists|is_?file|is_?dir)\(.*", False),
    (_INVALID, r"len\(.*\) (!=|<) \d+", True),
    (_INVALID, r"m|match|.*(match|isdigit)\(.*", False),
    (_NEGATIVE, r".* (< 0|<= 0|< 1)", True),
    (("a zero", r"(?<!non-)zero\b(?!-)"), r".* (== 0|<= 0|< 1)", True),
    (("a comment", "comment"), r".*\.startswith\(\(?'#'.*", True),
    (("punctuation", r"punctuation|non-?(alpha|letter)|but letters"), r".*\.isal(pha|num)\(\)", False),
)
"""A case's name and the words that ask for it, with a condition in the code and its value in that case."""
_WHITESPACE = r"(leading|trailing|surrounding) (and \w+ )?(white ?)?space|trim"
_BOUNDARY = r"inclusive|exclusive|at (least|most)|strictly|or (more|less|fewer|above|below|over|equal|\w+er)\b"
_MESSAGE_WORD = re.compile(
    r"\b(?!must|should|cannot|error|value|input|invalid|tha[nt]|with|have)[a-z]{4,}\b(?![^{]*\})"
)
_PRELUDE = """
_met = set()
def _case(value, number, test):
    if number not in _met and test(value):
        %s
    return value
"""
_NOTE = f"_met.add(number); __import__('os').makedirs('{RECORDS}/%d' % number, exist_ok=True)"


class Case(NamedTuple):
    name: str
    node: ast.expr
    test: str = "True"
    """Code that is true in this case. It runs after the node, whose value it has as `_value`."""


def stated_cases(source: RewritableSource, lines: Collection[int], instruction: TaskInstruction) -> list[Case]:
    """The cases that the instruction asks for, of which some code lies in `lines`."""
    cases = [case for node in ast.walk(source.tree) for case in _cases_at(node, instruction)]
    new = {case.name for case in cases if case.node.lineno in lines}
    return [case for case in cases if case.name in new]


def names_of(cases: Sequence[Case]) -> list[str]:
    return list(dict.fromkeys(case.name for case in cases))


def watching(source: RewritableSource, cases: Sequence[Case]) -> str:
    """The program, which makes a folder under RECORDS for each name that it meets, numbered as in `names_of`.

    It also makes the folder -1 when it starts.
    """
    return _instrumented(source, cases, _PRELUDE % _NOTE + "_case(0, -1, lambda _: True)\n")


def failing(source: RewritableSource, cases: Sequence[Case]) -> str:
    """The program, which raises an exception in these cases."""
    return _instrumented(source, cases, _PRELUDE % "raise NotImplementedError")


def _instrumented(source: RewritableSource, cases: Sequence[Case], prelude: str) -> str:
    names = names_of(cases)

    class Wrapper(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            own = [case for case in cases if _place(case.node) == _place(node)]
            node = self.generic_visit(node)
            for case in own:
                call = f"_case(({ast.unparse(node)}), {names.index(case.name)}, lambda _value: {case.test})"
                node = ast.parse(call, mode="eval").body
            return node

    text = ast.unparse(Wrapper().visit(RewritableSource(source.text).tree))
    return RewritableSource(f"{shebang(source.text)}{text}\n").wrapped(prelude)


def _place(node: ast.AST) -> tuple[object, ...]:
    return type(node), *(getattr(node, name, None) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))


def _cases_at(node: ast.AST, instruction: TaskInstruction) -> Iterator[Case]:
    match node:
        case ast.If(test, [ast.Raise(error), *_]) if not _is_stated(error, instruction):
            return  # It guards against what the instruction rules out.
        case ast.If(test) | ast.IfExp(test):
            yield from _in_condition(test, instruction, {True})
        case ast.comprehension(ifs=[test]):
            yield from _in_condition(test, instruction, {False})
        case ast.Return(ast.BoolOp() as test):
            yield from _in_condition(test, instruction, set())
        case ast.Return(ast.Constant(None) | ast.UnaryOp(ast.USub(), ast.Constant(1)) as result):
            if has_word(instruction.demands, text := ast.unparse(result)):
                yield Case(f"an input that gives {text}", result)
        case ast.Raise(ast.expr() as error) if _is_stated(error, instruction):
            yield from _in_error(error, instruction)
        case ast.ExceptHandler(ast.expr() as kind):
            is_missing = re.search("NotFound|KeyError|OSError|IOError", ast.unparse(kind))
            name, words = _MISSING if is_missing else _INVALID
            yield from [Case(name, kind)] * instruction.demands_match(words)
        case ast.Call(ast.Attribute(text, "strip"), []) if _is_pure(text) and instruction.demands_match(_WHITESPACE):
            yield Case("surrounding spaces", node, f"_value != {ast.unparse(text)}")
        case ast.Call(ast.Attribute(ast.Name() | ast.Attribute(ast.Name("self")) as table, "get"), [key, *_]) if (
            _is_pure(key)
        ):
            is_absent = f"not isinstance({ast.unparse(table)}, dict) or {ast.unparse(key)} not in {ast.unparse(table)}"
            yield from [Case(_MISSING[0], node, is_absent)] * instruction.demands_match(_MISSING[1])
        case ast.Compare():
            yield from _at_boundary(node, instruction)
        case ast.FunctionDef():
            yield from _in_options(node, instruction)


def _is_stated(error: ast.expr | None, instruction: TaskInstruction) -> bool:
    name = ast.unparse(error).partition("(")[0] if error else ""
    return name in instruction.exceptions or (name == "SystemExit" and instruction.demands_match("exit"))


def _in_error(error: ast.expr, instruction: TaskInstruction) -> Iterator[Case]:
    """An error is known by its type, and by each word of its message that the instruction uses for that type."""
    name, _, message = ast.unparse(error).partition("(")
    yield Case(f"an input that calls for {name}", error)
    yield from (Case(kind, error) for kind, words in (_INVALID, _MISSING) if instruction.demands_match(words))
    sentences = " ".join(sentence for sentence in instruction.demands.splitlines() if name in sentence).lower()
    for word in sorted(set(_MESSAGE_WORD.findall(message.lower()))):
        if has_word(sentences, word):
            yield Case(f'an input that calls for the {name} about "{word}"', error)


def _in_condition(test: ast.expr, instruction: TaskInstruction, sides: set[bool]) -> Iterator[Case]:
    """`sides` are the values of `test` that some input surely gives. The last of a chain of tests may never fail."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            yield from _in_condition(operand, instruction, {not side for side in sides})
            return
        case ast.BoolOp(kind, operands):
            for operand in operands:
                yield from _in_condition(operand, instruction, {isinstance(kind, ast.Or)})
            return
    text, tests = ast.unparse(test), {True: "_value", False: "not _value"}
    for (name, words), pattern, side in _CONDITIONS:
        if re.fullmatch(pattern, text) and instruction.demands_match(words):
            yield Case(name, test, tests[side])
    if not re.fullmatch(rf"{_VALUE}|len\(.*\) == 0|.*(argv|__name__|isinstance).*", text):
        for term in (term for term in _terms(test) if has_word(instruction.demands.lower(), term.lower())):
            yield from (Case(f"an input for which its test of `{term}` is {side}", test, tests[side]) for side in sides)
    match test:
        case ast.Compare(low, [_, _], [value, high]) if False in sides and _is_pure(test):
            for bound, sign in ((low, "<="), (high, ">=")):
                if isinstance(bound, ast.Constant) and any(has_word(instruction.demands, t) for t in _terms(bound)):
                    beyond = f"not _value and {ast.unparse(value)} {sign} {bound.value!r}"
                    yield Case(f"an input beyond {bound.value!r}", test, beyond)


def _terms(test: ast.expr) -> Iterator[str]:
    """The values and properties that a condition is about."""
    for node in ast.walk(test):
        match node:
            case ast.Constant(int(value) | float(value)) if value > 2:
                yield str(value)
            case ast.Constant(str(value)) if len(value) > 1 and value.strip() == value:
                yield value
            case ast.Attribute(ast.Name("self"), name):
                yield name.strip("_")
            case ast.Attribute(_, "isupper" | "islower" | "isdigit" as name):
                yield from (name[2:], f"{name[2:]}case")


def _at_boundary(node: ast.Compare, instruction: TaskInstruction) -> Iterator[Case]:
    """A limit that the instruction gives, and says on which side it lies."""
    operands = [node.left, *node.comparators]
    if not (_is_pure(node) and all(isinstance(sign, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for sign in node.ops)):
        return
    numbers = [str(each.value) for each in operands if isinstance(each, ast.Constant)]
    is_stated = any(number not in "01" and has_word(instruction.demands, number) for number in numbers)
    if instruction.demands_match(_BOUNDARY if is_stated else r"touch(es|ing)|or touch") and (is_stated or not numbers):
        pairs = zip(operands, node.comparators, strict=False)
        yield Case(
            "an input right at a limit",
            node,
            " or ".join(f"({ast.unparse(a)}) == ({ast.unparse(b)})" for a, b in pairs),
        )


def _in_options(function: ast.FunctionDef, instruction: TaskInstruction) -> Iterator[Case]:
    """A parameter that has a default, and gets another value."""
    given = function.args
    defaults = [*zip(given.args[::-1], given.defaults[::-1], strict=False)]
    for parameter, default in [*defaults, *zip(given.kwonlyargs, given.kw_defaults, strict=True)]:
        name = parameter.arg
        if isinstance(default, ast.Constant) and re.search(rf"\b{name} ?(: [\w |]+)?=|`{name}`", instruction.text):
            uses = (node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id == name)
            for use in (use for use in uses if isinstance(use.ctx, ast.Load)):
                yield Case(f"any `{name}` but the default", use, f"_value != {default.value!r}")


def _is_pure(node: ast.expr) -> bool:
    """Whether the expression can be evaluated twice."""
    calls = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    has_effects = any(isinstance(each, ast.NamedExpr | ast.Await | ast.Yield) for each in ast.walk(node))
    return not has_effects and set(calls) <= {"len", "int", "float", "abs"}
