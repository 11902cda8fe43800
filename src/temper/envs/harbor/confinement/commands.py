"""Decides whether a command that the verifier starts will run submitted code."""

from __future__ import annotations

import os

from .plan import HOME, TESTS, Plan, under

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .plan import Origin

_SHELLS = ("bash", "dash", "sh", "ash", "zsh", "ksh")
_PYTHONS = ("python", "pypy")
_FILTERS = ("awk", "gawk", "mawk", "sed", "jq")  # These take a program from a file only with -f.
# Other programs that run what they read, or what they find in their folder.
_RUNNERS = (
    *("node", "nodejs", "deno", "bun", "perl", "ruby", "php", "lua", "luajit", "R", "julia", "java", "dotnet"),
    *("tclsh", "expect", "guile", "racket", "sbcl", "ocaml", "ghc", "swipl", "octave", "sqlite", "duckdb", "vim"),
    *("make", "cmake", "ninja", "gcc", "g++", "cc", "c++", "clang", "gfortran", "go", "cargo", "rustc", "javac"),
    *("git", "gdb", "strace", "ltrace"),
)
_CODE = (".js", ".mjs", ".cjs", ".ts", ".pl", ".t", ".rb", ".php", ".lua", ".R", ".jl", ".java", ".tcl", ".exp")
_BUILT_CODE = (".c", ".cc", ".cpp", ".go", ".rs", ".mk", "/Makefile")
_SEPARATORS = str.maketrans(dict.fromkeys("\"'`=:,;()<>|&@", " "))
_NOT_INPUTS = ("_", "PWD", "OLDPWD", "PATH", "PYTHONPATH", "PYTEST_CURRENT_TEST", "TEST_DIR")
_MAX_WORDS = 1000


def program_name(path: str) -> str:
    """The name without a version or a target, such as "gcc" for /usr/bin/x86_64-linux-gnu-gcc-12."""
    name = os.path.basename(path).rpartition("-gnu-")[2]
    return name.partition(".")[0].rstrip("-0123456789")


class Command:
    def __init__(self, plan: Plan, program: str, words: list[str], env: list[str], folder: str, stdin: str) -> None:
        """`program`, `folder` and `stdin` are resolved paths. A script's `program` may be its interpreter."""
        self._plan, self.program, self.words = plan, program, words[:_MAX_WORDS]
        self._env, self.folder, self._stdin = env, folder, stdin
        self.name = program_name(words[0] if words and program.endswith("/busybox") else program)

    def runs_submitted_code(self) -> bool:
        if self._plan.origin(self.program) in ("submitted", "task" if self._plan.observes else None):
            return True
        arguments = self.words[1:]
        if self.name in _SHELLS:
            return self._shell_does(arguments)
        if self.name in _PYTHONS:
            return self._python_does(arguments)
        if self.name in _FILTERS:
            flags = [index for index, word in enumerate(arguments[:-1]) if word[:1] == "-" and word[-1:] == "f"]
            return any(self._origin(arguments[index + 1]) == "submitted" for index in flags)
        if self.name not in _RUNNERS or under(self.folder, [TESTS]):
            return self.name in _RUNNERS and self._first_file(arguments)[1] == "submitted"
        first, origin = self._first_file(arguments)
        return not (origin == "tests" and first.endswith(_CODE + _BUILT_CODE))

    def may_run_tests(self) -> bool:
        """Whether it is a build tool or a project's test runner, which needs the tests that lie in the project."""
        is_tool = self.name in _RUNNERS and self._first_file(self.words[1:])[1] != "submitted"
        return is_tool or any("test" in os.path.basename(word) for word in self.words)

    def given(self) -> list[str]:
        """The paths that the command line or a variable names."""
        values = [pair.partition("=")[2] for pair in self._env if pair.partition("=")[0] not in _NOT_INPUTS]
        parts = [part for word in self.words for part in (word, *word.translate(_SEPARATORS).split())]
        parts += [part[2:] for part in parts if part[:1] == "-" and part[2:3] == "/"]  # As in -I/tests/include.
        paths = {self._resolved(part) for part in parts[:_MAX_WORDS] if 0 < len(part) < 4096}
        paths |= {self._resolved(value) for value in values if value[:1] == "/"} - {TESTS}
        return [path for path in paths if not under(path, [HOME])]

    def _shell_does(self, arguments: list[str]) -> bool:
        for index, word in enumerate(arguments):
            if word[:1] == "-" and word[:2] != "--" and "c" in word:
                code = " ".join(arguments[index + 1 :]).translate(_SEPARATORS).split()
                sourced = [code[at + 1] for at in range(len(code) - 1) if code[at] in ("source", ".")]
                return any(self._origin(path) == "submitted" for path in sourced)
            if origin := self._origin(word):
                return origin == "submitted"
        return self._origin(self._stdin) == "submitted"

    def _python_does(self, arguments: list[str]) -> bool:
        """The task's own program counts too, since it may import what was submitted."""
        words = iter(arguments)
        for word in words:
            if word in ("-W", "-X"):
                next(words, "")
            elif word == "-" or word[:1] != "-":
                return self._is_tested_program(self._stdin if word == "-" else word)
            elif word[:2] not in ("-W", "-X", "--") and (letter := word.lstrip("-bBdEiIOPqsSuvx"))[:1] in ("c", "m"):
                module = (letter[1:] or next(words, "")).replace(".", "/")
                roots = next((pair[11:] for pair in self._env if pair.startswith("PYTHONPATH=")), "").split(":")
                places = [os.path.join(root, module) for root in ("", *roots)] if letter[0] == "m" else []
                return any(self._is_tested_program(path) for place in places for path in (place, f"{place}.py"))
        return self._is_tested_program(self._stdin)

    def _is_tested_program(self, path: str) -> bool:
        origin = self._origin(path) or self._origin(f"{path}/__main__.py")
        return origin == "submitted" or (origin == "task" and self._plan.has_python)

    def _first_file(self, arguments: list[str]) -> tuple[str, Origin | None]:
        for word in arguments:
            if (origin := self._origin(word)) not in (None, "library"):
                return self._resolved(word), origin
        return "", None

    def _origin(self, word: str) -> Origin | None:
        """None unless the word names a file."""
        path = self._resolved(word) if len(word) < 4096 else ""
        origin = self._plan.origin(path) if os.path.isfile(path) else None
        return "submitted" if origin == "task" and self._plan.observes else origin

    def _resolved(self, word: str) -> str:
        return os.path.realpath(os.path.join(self.folder, word))
