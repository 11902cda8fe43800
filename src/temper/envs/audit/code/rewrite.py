"""Rewrites a reference solution's Python file into the variants that the checks submit."""

import ast
import builtins
import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

from temper.envs.audit.code.source import Edit, PythonSource, apply_edits

_MAX_CHARS = 1 << 19
_ERROR = re.compile(r"^(\w+Error|Exception|SystemExit|sys\.exit|sys\.stderr\.write)\(|^print\(.*file=sys\.stderr")
_WORD = re.compile(r"(?<![\w\\%])[A-Za-z]{3,}\b(?![^{]*\})")
"""A word in a string, outside its placeholders."""


class RewritableSource(PythonSource):
    """A Python file with the rewrites that the audit needs. A file that does not parse has no functions."""

    def __init__(self, text: str) -> None:
        self.text = text.removeprefix("\ufeff")
        super().__init__(self.text.encode())
        self.functions = dict(_wrappable_functions(self.tree))
        """The module's plain functions by name, and its classes' methods as "Class.name"."""

    @cached_property
    def tree(self) -> ast.Module:
        """The syntax tree, which is empty for a file that is too long or does not parse."""
        return (len(self.text) <= _MAX_CHARS and super().tree) or ast.Module([], [])

    def changed_functions(self, before: "RewritableSource") -> list[str]:
        old = {name: ast.dump(node) for name, node in before.functions.items()}
        return [name for name, node in self.functions.items() if old.get(name) != ast.dump(node)]

    def wrapped(self, prelude: str, names: Collection[str] = ()) -> str:
        """The file with `prelude` ahead of its code, and the prelude's `_instead` decorating each named function."""
        edits = []
        for name in names:
            node = self.functions[name]
            indent = self.data[(start := self.line_starts[node.lineno]) : self.start(node)]
            edits.append(Edit(start, start, indent + f"@_instead({name!r})\n".encode()))
        lines = [line.decode() for line in apply_edits(self.data, *edits).splitlines(keepends=True)]
        head = "".join(lines[: (header := self._header_lines())])
        return head + "\n" * (head[-1:] not in ("", "\n")) + prelude + "".join(lines[header:])

    def _header_lines(self) -> int:
        """How many lines must stay first: the `#!` line, the docstring and `__future__` imports."""
        last = int(self.text.startswith("#!"))
        for index, node in enumerate(self.tree.body):
            is_docstring = index == 0 and ast.get_docstring(self.tree) is not None
            if is_docstring or (isinstance(node, ast.ImportFrom) and node.module == "__future__"):
                last = node.end_lineno or last
        return last

    def reworded(self, names: Collection[str]) -> str:
        """The same program, with other local names, and brackets around what is returned."""
        edits = []
        for function in map(self.functions.__getitem__, names):
            nodes = list(ast.walk(function))
            scopes = (ast.Global, ast.Nonlocal, ast.JoinedStr, ast.ClassDef, ast.ExceptHandler, ast.alias, ast.Match)
            if not any(isinstance(node, scopes) for node in nodes) and not re.search("locals|eval|vars", self.text):
                renamed = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
                renamed -= {node.arg for node in nodes if isinstance(node, ast.arg)}
                renamed -= {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | set(dir(builtins))
                inside = (node for statement in function.body for node in ast.walk(statement))
                uses = (node for node in inside if isinstance(node, ast.Name) and node.id in renamed)
                edits += [self.replace(use, f"{use.id}_too".encode()) for use in uses]
            for value in (node.value for node in nodes if isinstance(node, ast.Return) and node.value):
                start, end = self.start(value), self.end(value)
                edits += [Edit(start, start, b"("), Edit(end, end, b")")]
        return self._edited(edits)

    def without_checks(self) -> str:
        """The file with the body of every test function replaced by `pass`."""
        tests = [node for name, node in self.functions.items() if name.rpartition(".")[2].startswith("test")]
        return self._edited(Edit(self.start(test.body[0]), self.end(test.body[-1]), b"pass") for test in tests)

    def with_other_words(self, is_free: Callable[[str], bool]) -> str:
        """The same program, with other words in its errors and other names for its helpers, where these are free."""
        nodes, edits = list(ast.walk(self.tree)), []
        for error in (node for node in nodes if isinstance(node, ast.Call) and _ERROR.search(ast.unparse(node))):
            for message in (each for each in error.args if isinstance(each, ast.Constant | ast.JoinedStr)):
                text = _WORD.sub(lambda word: word[0][::-1] if is_free(word[0]) else word[0], ast.unparse(message))
                edits.append(self.replace(message, text.encode()))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        own -= {node.attr for node in attributes if ast.unparse(node.value) != "self"}
        if any(isinstance(node, ast.ClassDef) and node.bases for node in nodes):
            own = set()  # A base class may know the attribute.
        text = self._edited(edits)
        for name in filter(is_free, sorted(own | {name for name in self.functions if "." not in name} - {"main"})):
            text = re.sub(rf"\b{name}\b", f"{name}_too", text) if _is_only_ours(name, nodes) else text
        return text

    def _edited(self, edits: Iterable[Edit]) -> str:
        return apply_edits(self.data, *edits).decode()


def _is_only_ours(name: str, nodes: Iterable[ast.AST]) -> bool:
    """Whether the name can be replaced all through the text, because no string, import or other code shares it."""
    for node in nodes:
        match node:
            case ast.FunctionDef(decorator_list=[_, *_]) if node.name == name:
                return False
            case ast.Attribute(value, attribute) if attribute == name and ast.unparse(value) != "self":
                return False
            case ast.Constant(str(text)) | ast.keyword(str(text)) | ast.arg(text) | ast.alias(text) if name in text:
                return False
    return not (hasattr(builtins, name) or name.startswith("__"))


def changed_lines(before: str, after: str) -> set[int]:
    """The numbers, from 1, of the lines in `after` that differ from `before`."""
    old, new = before.splitlines(), after.splitlines()
    same = next((index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    codes = difflib.SequenceMatcher(None, old[same:], new[same:]).get_opcodes()
    return {same + line + 1 for kind, _, _, first, last in codes if kind != "equal" for line in range(first, last)}


def line_edits(old: list[str], new: list[str]) -> list[tuple[int, int, list[str]]]:
    """Each edit, as a slice of `new` and the lines that were in its place. Lines that change one for one are apart."""
    edits = []
    for kind, start, end, first, last in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "replace" and end - start == last - first:
            edits += [(first + shift, first + shift + 1, [old[start + shift]]) for shift in range(end - start)]
        elif kind != "equal":
            edits.append((first, last, old[start:end]))
    return edits


def _wrappable_functions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.ClassDef):
            methods = (method for method in node.body if isinstance(method, ast.FunctionDef))
            yield from ((f"{node.name}.{method.name}", method) for method in methods if method.name[:2] != "__")
