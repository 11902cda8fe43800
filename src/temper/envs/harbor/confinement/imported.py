"""Watches submitted modules that the tests import. A .pth file starts it in each Python that the verifier runs.

Imported code shares the tests' memory, so this is no wall as Landlock is. It stops the known ways to pass unfairly.
"""

from __future__ import annotations

import _thread
import atexit
import builtins
import os
import sys

from .access import Access
from .equality import METHODS, SCALARS, matches_anything, objects_in
from .plan import Plan, log, note_submitted_code, submitted_code_ran
from .stack import INLINE, Stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any, NoReturn

_ONLY_AST = 0x400
_EVASIONS = {"SkipTest", "Skipped", "XFailed", "Exit", "_ShouldStop", "KeyboardInterrupt"}
_RUNNER = ("pytest", "_pytest", "pluggy", "unittest", "builtins", "math")


class Watcher:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._stack = plan, Stack(plan)
        self._access = Access(plan, self._stack)
        self._compile, self._exit = builtins.compile, os._exit
        self._builtin_names = set(vars(builtins))
        self._has_imported = self._judges = False
        self._announced = 0
        """The process that has told the supervisor to expect it to finish."""
        self._handlers: dict[str, Callable[..., None]] = {"exec": self._on_exec, "compile": self._on_compile}
        self._mains: dict[str, Callable[..., None]] = {
            "cpython.run_file": self._run_file,
            "cpython.run_command": lambda code: self._run_main(code, INLINE),
            "cpython.run_stdin": lambda: self._run_main(sys.stdin.buffer.read(), INLINE),
        }

    def install(self) -> None:
        handlers, mains = self._handlers, self._mains
        busy: set[int] = set()

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                if (thread := _thread.get_ident()) not in busy:  # A handler raises audit events itself.
                    busy.add(thread)
                    try:
                        handlers[event](*arguments)
                    finally:
                        busy.discard(thread)
            elif event in mains:
                mains.pop(event)(*arguments)

        hook.__cantrace__ = True  # type: ignore[attr-defined]  # The main script runs inside it.
        sys.dont_write_bytecode = True  # Rewritten code does not run in a Python without these hooks.
        vars(builtins)["compile"], vars(os)["_exit"] = self._compile_tests, self._exit_at_once
        atexit.register(self._finish)
        sys.addaudithook(hook)

    def _compile_tests(self, source: Any, filename: Any, mode: str, flags: int = 0, *more: Any, **options: Any) -> Any:
        """Stands in for `compile`, which both pytest and the import system call."""
        if mode == "exec" and not flags & _ONLY_AST and self._stack.origin(os.fsdecode(filename)) == "tests":
            from . import rewrite

            hooks = {
                rewrite.COMPARED: self._compared,
                rewrite.GIVEN: self._access.give,
                rewrite.ESCAPED: self._escaped,
                rewrite.ENTERED: self._access.hide,
            }
            vars(builtins).update(hooks)
            rewriter = rewrite.Rewriter()
            source = rewriter.visit(self._compile(source, filename, mode, _ONLY_AST, True))
            self._judges |= rewriter.judges or "_pytest" in sys.modules
        if not more:
            options.setdefault("dont_inherit", True)
        return self._compile(source, filename, mode, flags, *more, **options)

    def _run_file(self, path: str) -> None:
        if self._stack.origin(path) == "tests" and not path.endswith((".pyc", ".zip")):
            vars(sys.modules["__main__"]).update(__file__=path, __cached__=None)
            with open(path, "rb") as file:
                source = file.read()
            self._run_main(source, path)

    def _run_main(self, source: str | bytes, filename: str) -> NoReturn:
        """Python would compile its main script without calling `compile`."""
        exec(self._compile_tests(source, filename, "exec"), vars(sys.modules["__main__"]))
        raise SystemExit

    def _on_compile(self, source: Any, filename: Any) -> None:
        """Tests may read a submitted file and pass its text to `exec`."""
        is_unnamed = isinstance(source, bytes) and isinstance(filename, str) and filename != "<unknown>"
        if is_unnamed and self._plan.origin_of_text(source) == "submitted" and self._stack.origin(filename) != "tests":
            self._stack.origins[filename] = "submitted"

    def _on_exec(self, code: CodeType) -> None:
        stack, filename = self._stack, getattr(code, "co_filename", "<string>")
        if self._has_imported and stack.is_submitted(stack.caller()):
            if stack.origin(filename) == "tests":
                raise PermissionError(13, "Permission denied", filename)
            stack.origins[filename] = "submitted"
        elif stack.origin(filename) == "submitted" and not self._has_imported:
            from . import rewrite  # noqa: F401  # It could not be opened while submitted code runs.

            self._has_imported = True
            self._handlers.update(self._access.handlers)
            note_submitted_code()
            self._announced = os.getpid()
            log("imported", self._announced)
        elif self._plan.observes and stack.origin(filename) == "task":
            self._handlers.update(self._access.handlers)

    def _compared(self, value: Any) -> Any:
        if type(value) not in SCALARS and self._has_imported:
            for item in objects_in(value):
                if self._is_suspect(type(item)) and matches_anything(item):
                    raise AssertionError(f"an object of type {type(item).__name__} matches unrelated values")
        return value

    def _is_suspect(self, kind: type) -> bool:
        """Tests use wildcards such as mock.ANY too, but then they have imported or defined them."""
        if kind.__name__ == "_ANY" or kind.__module__.startswith("_pytest."):
            frame = self._stack.caller()
            return not frame or not {"ANY", "approx"} & {*frame.f_code.co_names, *frame.f_globals}
        return any(self._stack.wrote(getattr(kind, name, None)) for name in METHODS)

    def _escaped(self, is_module: bool) -> None:
        """Sees each exception that leaves a test. One by which submitted code would dodge it becomes a failure."""
        kind, error, entry = sys.exc_info()
        names = {base.__name__ for base in (kind or object).__mro__}
        is_exit = "SystemExit" in names and is_module and self._judges
        while entry and (is_exit or names & _EVASIONS):
            if self._stack.is_submitted(entry.tb_frame):
                if is_exit:
                    log("fault", "submitted code ended the tests' process early")
                raise AssertionError(f"submitted code raised {type(error).__name__}") from None
            entry = entry.tb_next

    def _exit_at_once(self, status: int) -> NoReturn:
        """Stands in for `os._exit`."""
        if not self._stack.acts_for_submitted_code():
            self._finish()
        self._exit(status)

    def _finish(self) -> None:
        if self._announced == os.getpid() and not self._stack.is_submitted(self._stack.caller()):
            if replaced := self._replaced_part():
                log("fault", f"submitted code replaced {replaced}")
            log("finished", self._announced)

    def _replaced_part(self) -> str | None:
        """A function of the test runner, or a built-in, that is now submitted code."""
        for name, module in list(sys.modules.items()):
            name = getattr(module.__spec__, "name", name) if name == "__main__" else name
            if name.partition(".")[0] not in _RUNNER or name == "unittest.mock":
                continue
            if self._stack.origin(getattr(module, "__file__", None) or "<built-in>") == "submitted":
                return name
            members = dict(vars(module))
            if name == "builtins":  # New names, such as gettext's `_`, do no harm.
                members = {key: members[key] for key in self._builtin_names & members.keys()}
            for key, value in list(members.items()):
                if isinstance(value, type) and value.__module__ == name:
                    members.update({f"{key}.{inner}": each for inner, each in vars(value).items()})
            for key, value in members.items():
                is_assertion = name == "unittest.case" and key.startswith("TestCase.assert")
                if self._stack.wrote(value, in_file=True) or (is_assertion and getattr(value, "__module__", 0) != name):
                    return f"{name}.{key}"
        return None


def install() -> None:
    """Python may call this more than once."""
    if isinstance(builtins.compile, type(len)) and ((plan := Plan()).has_python or submitted_code_ran()):
        Watcher(plan).install()
