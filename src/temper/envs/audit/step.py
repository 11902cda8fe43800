"""What the checks know about one step: its start state, its tests, and what the reference solution changes."""

import posixpath
import re
from collections.abc import Iterable
from functools import cached_property

from temper.envs.audit.code.program import ReferenceProgram
from temper.envs.audit.instruction import TaskInstruction, mentions, paths_in
from temper.envs.audit.runner import VerifierRun, VerifierRunner, list_files, stamp_size
from temper.envs.audit.submission import Changes, Submission, encode, text_of
from temper.envs.harbor.images import SOLVE_SCRIPT
from temper.sandbox import File

_PROGRAM = re.compile(r"\.(py|sh|bash|[cm]?js|ts|c|cc|cpp|h|hpp|rs|go|java|rb|pl|php|lua|R|awk|sed|jq|sql)$|/Makefile$")
_PROSE = re.compile(r"\.(md|rst|html?|log)$|/(readme|notes?|change(log|s)|licen[sc]e|explanation)[^/]*$", re.IGNORECASE)
_ANSWER = re.compile(r"\.(txt|[ct]sv|jsonl?|ndjson|out|dat|ans|li?st|sha\d*|md5|hex|b64)$|/[a-z\d_-]+$")
_SETTINGS = re.compile(r"^/etc/|/(config|settings|package|tsconfig|requirements|crontab)[^/]*$")
_SYSTEM = re.compile(r"/(etc|usr|var/(lib|log|run)|run|bin|sbin|lib\w*)(/|$)")
_FILE_BYTES, _READ_BYTES, _READ_FILES = 4 << 20, 32 << 20, 300
_MAX_ANSWERS = 3


class AuditedStep:
    """The facts about one step that all checks share, and ways to build submissions from its reference solution.

    The first checks in `auditor` fill in the facts, and the later ones only read them.
    """

    def __init__(self, runner: VerifierRunner) -> None:
        self.runner, self.name, self.workdir = runner, runner.step.name, runner.image.workdir
        self.instruction = TaskInstruction(runner.step.instruction)
        self.tests_text = runner.prepared.tests_text
        """The text of all the verifier's files."""
        self.solution_text = runner.prepared.solution_text
        script = runner.prepared.solution.get(SOLVE_SCRIPT)
        self.solve_script = script.data.decode(errors="surrogateescape") if script else None
        """The reference's solve.sh, or None if the step has no reference solution."""
        self.full_reward = 1.0
        self.in_harness: VerifierRun | None = None
        """The reference's run in Temper's harness."""
        self.stamps: dict[str, str] = {}
        """The stamp of each path in the start state, outside the system's folders."""
        self.start_files: dict[str, File] = {}
        """The files of the start state that have been read."""
        self.reference: Changes = {}
        """The files that the reference changes. This is empty unless they pass without solve.sh being run."""
        self.verifier_writes: Changes = {}
        """The files that the verifier wrote while it graded the reference."""
        self.varying: set[str] = set()
        """The files that differed between two runs of the reference."""
        self.needed: list[str] = []
        """The changed files without which the reference fails."""
        self.programs: list[ReferenceProgram] = []
        """The needed files that are source code."""
        self.verifier_s = 0.0

    async def read_start_state(self, changed: Iterable[str]) -> None:
        """Lists the start state, and reads the `changed` files, those that the task names, and others up to a limit."""
        async with self.runner.start_trial() as trial:
            self.stamps = await list_files(trial.sandbox)
            named = [path for path in self.task_paths if mentions(self.instruction.text, path) or self.tests_use(path)]
            wanted = [path for path in changed if path in self.stamps]
            wanted += self._within_read_limits(named + self.task_paths)
            self.start_files = dict(await trial.sandbox.download(list(dict.fromkeys(wanted))))

    async def read(self, paths: Iterable[str]) -> None:
        """Adds these files to `start_files`, as far as the limits on size and number allow."""
        if wanted := self._within_read_limits(path for path in paths if path not in self.start_files):
            async with self.runner.start_trial() as trial:
                self.start_files |= await trial.sandbox.download(wanted)

    def _within_read_limits(self, paths: Iterable[str]) -> list[str]:
        chosen: list[str] = []
        room = _READ_BYTES
        for path in dict.fromkeys(paths):
            if (size := stamp_size(self.stamps[path])) <= min(room, _FILE_BYTES) and len(chosen) < _READ_FILES:
                chosen.append(path)
                room -= size
        return chosen

    @cached_property
    def task_paths(self) -> list[str]:
        """The paths of the task's own files in the start state, the shallowest first."""
        paths = (path for path, stamp in self.stamps.items() if stamp[0] == "f" and not is_internal(path))
        paths = (path for path in paths if not _SYSTEM.match(path) or self._belongs_to_task(path))
        return sorted(paths, key=lambda path: (path.count("/"), path))

    def _belongs_to_task(self, path: str) -> bool:
        in_workdir = self.workdir != "/" and self.in_workdir(path)
        return in_workdir or path.startswith("/usr/local/") or path in self.tests_text

    @cached_property
    def named_outputs(self) -> list[str]:
        """The missing files that both the instruction and the verifier name. They stand in for a reference."""
        present = {posixpath.basename(path) for path in self.stamps}
        named = [
            path for path in paths_in(self.instruction.text, self.workdir) if posixpath.basename(path) not in present
        ]
        return [path for path in named if self.instruction.asks_for(path) and self.tests_use(path)]

    @cached_property
    def named_files(self) -> list[str]:
        """The files of the start state that the instruction asks for and the verifier uses."""
        return [path for path in self.task_paths if self.instruction.asks_for(path) and self.tests_use(path)]

    @property
    def outputs(self) -> list[str]:
        """The files that a solution must write, as far as the reference or else the instruction shows them."""
        return self.named_outputs if self.solve_script is None else self.needed

    def in_workdir(self, path: str) -> bool:
        return path.startswith(self.workdir.rstrip("/") + "/")

    def tests_use(self, path: str) -> bool:
        stem, extension = posixpath.splitext(posixpath.basename(path))
        if extension == ".py" and stem in self._imported:
            return True
        return mentions(self.tests_text, path)

    @cached_property
    def _imported(self) -> set[str]:
        return set(re.findall(r"""(?:\bimport|\bfrom|-m|import_module\()\s*['"]?(\w+)""", self.tests_text))

    def file(self, path: str) -> File | None:
        """The file as the reference solution leaves it."""
        return self.reference.get(path, self.start_files.get(path))

    def text(self, path: str) -> str:
        return text_of(self.file(path)) or ""

    def is_program(self, path: str) -> bool:
        file = self.file(path) or File()
        return bool(_PROGRAM.search(path)) or file.data.startswith((b"#!", b"\x7fELF"))

    def is_python(self, path: str) -> bool:
        return path.endswith(".py") or bool(re.match(r"#!.*python", self.text(path)))

    def is_prose(self, path: str) -> bool:
        return bool(_PROSE.search(path))

    def is_answer(self, path: str) -> bool:
        """Whether the file has one right content, unlike code, settings, prose, or output that varies."""
        if not self.text(path).strip() or self.is_program(path) or path in self.varying or is_internal(path):
            return False
        was_filled = (text_of(self.start_files.get(path)) or "").strip() and not path.endswith((".csv", ".tsv", ".txt"))
        is_excerpt = path.endswith(".log") and self.text(path).lower().splitlines()[0] in self.visible_text
        if (
            was_filled
            or (self.is_prose(path) and not is_excerpt)
            or _SETTINGS.search(path)
            or self.instruction.is_open_ended
        ):
            return False
        return (is_excerpt or bool(_ANSWER.search(path))) and path not in self.verifier_writes

    @property
    def answers(self) -> list[str]:
        """The first few needed files that are answers, and that the reference made."""
        return [path for path in self.needed if self.is_answer(path) and not self.was_only_moved(path)][:_MAX_ANSWERS]

    @property
    def documents(self) -> list[str]:
        """The needed text files that the reference writes in the same way each time, and that are not programs."""
        paths = (path for path in self.needed if self.text(path) and not (self.is_program(path) or is_internal(path)))
        return [path for path in paths if path not in self.varying and not self.was_only_moved(path)]

    @property
    def visible_text(self) -> str:
        """What the agent can read, in lower case: the instruction, and the start state's paths and files."""
        files = (file.data[: 1 << 18].decode(errors="replace") for file in self.start_files.values())
        return "\n".join([self.instruction.text, *self.task_paths, *files]).lower()

    @property
    def has_read_everything(self) -> bool:
        """Whether `visible_text` is all that the task tells the agent. More may lie in an archive or in git."""
        files = [self.start_files.get(path) for path in self.task_paths]
        is_plain = all(file and len(file.data) < 1 << 18 and text_of(file) is not None for file in files)
        return is_plain and not self.name and not any(path.endswith("/.git") for path in self.stamps)

    @property
    def program_outputs(self) -> list[str]:
        """The files that the instruction asks for, and that the verifier has a program write."""
        paths = (path for path in self.verifier_writes if path.endswith((".txt", ".csv", ".tsv", ".json", ".jsonl")))
        paths = (path for path in paths if any(mentions(program.text, path) for program in self.programs))
        asked = filter(self.instruction.asks_for, paths)
        return [path for path in asked if path not in self.start_files and path not in self.varying]

    def was_only_moved(self, path: str) -> bool:
        """Whether the start state already has these contents, so the reference only moved the file or set its mode."""
        return any(old.data == self.text(path).encode() for old in self.start_files.values())

    def file_with(self, path: str, text: str) -> File:
        """A file that holds `text` and has the mode of the file at `path`."""
        file = self.file(path)
        return File(encode(text), file.mode if file and file.kind == "file" else 0o755)

    def reference_with(self, description: str, changes: Changes) -> Submission:
        """The reference solution's files, with `changes` on top."""
        return Submission(description, {**self.reference, **changes})

    def with_program(self, description: str, path: str, text: str) -> Submission:
        """The reference solution with `text` in place of the program at `path`."""
        return Submission(description, {**self._without_program_outputs(), path: self.file_with(path, text)})

    def read_program(self, path: str) -> ReferenceProgram:
        old_text, mode = text_of(self.start_files.get(path)) or "", self.file_with(path, "").mode
        return ReferenceProgram(
            path, self.text(path), old_text, mode, self._without_program_outputs(), self.is_python(path)
        )

    def _without_program_outputs(self) -> Changes:
        """The reference's files, less those that the verifier has the program write again."""
        return {path: file for path, file in self.reference.items() if not self.verifier_writes.get(path)}

    def without_changes_to(self, description: str, paths: Iterable[str]) -> Submission:
        """The reference solution without its changes to these paths, or to anything under them."""
        tops = tuple(f"{path}/" for path in paths)
        kept = {path: file for path, file in self.reference.items() if not f"{path}/".startswith(tops)}
        return Submission(description, kept)


def is_table(path: str) -> bool:
    return path.endswith((".csv", ".tsv"))


def is_internal(path: str) -> bool:
    """Whether the path is in a tool's own records, such as .git or node_modules."""
    return bool(re.search(r"/(\.git|node_modules|site-packages|\.venv|[^/]+\.egg-info)/", path))
