"""A program that the reference solution writes or changes, and the submissions that are variants of it."""

import json
import posixpath
import re
import shlex
from collections.abc import Collection

from temper.envs.audit.code import preludes, scripts
from temper.envs.audit.code.cases import RecordedCall, ScriptRun
from temper.envs.audit.code.mutation import MutatedProgram, python_mutants, text_mutants
from temper.envs.audit.code.rewrite import RewritableSource, changed_lines
from temper.envs.audit.submission import Changes, Submission, encode, shebang
from temper.sandbox import File

# By the ends of a file's name: a first line that stops the program unless it can read PATH.
_NEEDS_FILE = {
    (".js", ".cjs"): "require('fs').readFileSync(PATH);",
    (".mjs",): "import {readFileSync as _read} from 'fs'; _read(PATH);",
    (".rb",): "File.read(PATH)",
    (".pl", ".pm"): "BEGIN { open(my $file, '<', PATH) or die }",
    (".c", ".cc", ".cpp"): "#include <stdio.h>\n#include <stdlib.h>\n"
    '__attribute__((constructor)) static void _read(void) { if (!fopen(PATH, "r")) abort(); }',
}


class ReferenceProgram:
    """One source file as the reference leaves it (`text`) and as the start state has it (`old_text`)."""

    def __init__(self, path: str, text: str, old_text: str, mode: int, other_files: Changes, is_python: bool) -> None:
        self.path, self.text, self.old_text, self.is_python = path, text, old_text, is_python
        self._mode, self._other_files = mode, other_files
        self.is_shell = path.endswith((".sh", ".bash")) or bool(re.match(r"#!.*\b(ba|da)?sh\b", text))
        self.source, self.old_source = (RewritableSource(each if is_python else "") for each in (text, old_text))
        self.changed_functions = self.source.changed_functions(self.old_source)
        self.calls: list[RecordedCall] = []
        """The calls that the verifier made to the changed functions."""
        self.runs: list[ScriptRun] = []
        """The verifier's distinct runs of the file as a script, in order."""
        self.run_count = 0

    @property
    def called_functions(self) -> list[str]:
        return list(dict.fromkeys(call.function for call in self.calls))

    def mutants(self, limit: int) -> list[MutatedProgram]:
        """At most `limit` mutants of the lines that the reference changes."""
        lines = changed_lines(self.old_text, self.text)
        return python_mutants(self.source, lines, limit) if self.is_python else text_mutants(self.text, lines, limit)

    def with_prelude(self, prelude: str) -> str:
        """This program's text, with `prelude` after its `#!` line."""
        return (first := shebang(self.text)) + prelude + self.text.removeprefix(first)

    def needing_file(self, description: str, path: str) -> Submission | None:
        """The reference solution, which fails unless this program can read `path`. None for an unknown language."""
        if self.is_python:
            text = self.source.wrapped(f"open({path!r}).close()\n")
        elif self.is_shell:
            text = self.with_prelude(f"true <{shlex.quote(path)} || exit 1\n")
        elif line := next((line for ends, line in _NEEDS_FILE.items() if self.path.endswith(ends)), None):
            text = self.with_prelude(line.replace("PATH", json.dumps(path)) + "\n")
        else:
            return None
        return self.with_text(description, text)

    def recording(self, outputs: Collection[str], text: str | None = None) -> Submission | None:
        """This program, or a Python variant of it, which logs its calls and runs. None for an unknown language."""
        if not (code := self._handing_over(scripts.recording(outputs))):
            return None
        source = self.source if text is None else RewritableSource(text)
        recorded = source.wrapped(code + preludes.RECORDER, source.functions.keys() & set(self.changed_functions))
        return self.with_text("with its calls recorded", recorded if self.is_python else self.with_prelude(code))

    def scripted(self, description: str, script: str) -> Submission:
        """The reference solution, in which this program hands over to one of the `scripts`."""
        code = self._handing_over(script) or ""
        return self.with_text(description, self.source.wrapped(code) if self.is_python else self.with_prelude(code))

    def _handing_over(self, script: str) -> str | None:
        language = ".py" if self.is_python else ".sh" if self.is_shell else posixpath.splitext(self.path)[1]
        return scripts.handing_over(self.path, language, script)

    def with_text(self, description: str, text: str) -> Submission:
        """The reference solution with `text` in place of this program."""
        return Submission(
            f"{self.path} {description}", {**self._other_files, self.path: File(encode(text), self._mode)}
        )

    def wrapped(self, description: str, prelude: str, names: Collection[str] | None = None) -> Submission:
        """The reference solution with `prelude` wrapping the named functions, or else all that the verifier calls."""
        names = self.called_functions if names is None else names
        return self.with_text(description, self.source.wrapped(prelude, names))
