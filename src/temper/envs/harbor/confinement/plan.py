"""What the harness tells the code in the sandbox: whose each file is, and what submitted code may touch."""

from __future__ import annotations

import marshal
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Literal

    Origin = Literal["submitted", "tests", "library", "task"]

HOME = "/opt/temper-confinement"
PLAN, LOG = f"{HOME}/plan", f"{HOME}/log"
TESTS, REWARDS = "/tests", "/logs/verifier"
PRIVATE = (TESTS, REWARDS, HOME)
HIDDEN = f"{TESTS}/hidden-tests.txt"
"""Lists the tests that the verifier's image holds outside /tests, one absolute path on each line."""
MARK = 10**15 + 1
"""A soft limit on real-time CPU, which marks the processes that submitted code starts from the tests' own."""

_STARTED, _RAN = f"{HOME}/started", f"{HOME}/ran"
_HASHED_FILES, _HASHED_BYTES, _SEARCHED_ENTRIES = 300, 1 << 20, 3000
_COARSE_CLOCK = 5  # The clock from which files get their times.
_TEST_CODE = (".py", ".js", ".ts", ".sh", ".rb", ".pl")
_TEST_WORDS = ("test", "check", "verif", "grad", "valid", "eval", "scor", "bench")


def under(path: str, roots: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{root.rstrip('/')}/") for root in roots)


def entries(roots: list[str]) -> list[os.DirEntry[str]]:
    """The entries under the roots, the shallowest first, up to a limit."""
    found: list[os.DirEntry[str]] = []
    folders = list(roots)
    for folder in folders:
        if len(found) > _SEARCHED_ENTRIES:
            break
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue
        found += entries
        folders += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return found


def _digest(data: bytes) -> bytes:
    from _blake2 import blake2b  # hashlib would load OpenSSL, which takes several milliseconds.

    return blake2b(data).digest()


def _read(path: str) -> bytes:
    """Nothing, unless the path is a small file that can be read."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _HASHED_BYTES:
            return b""
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


class Plan:
    def __init__(self) -> None:
        with open(PLAN, "rb") as file:
            self._fields = fields = marshal.loads(file.read())
        self.workdir: str = fields["workdir"]
        self.submitted: set[str] = fields["submitted"]
        """The files that the agent wrote."""
        self.read_only: list[str] = fields["read_only"]
        """The folders from which the verifier's tools load."""
        self.named: list[str] = fields["named"]
        """The paths that the instruction names."""
        self.writable = [path for path in (self.workdir, *self.named) if path.count("/") > 2 and self._is_own(path)]
        """The exceptions to `read_only`."""
        self.tools: tuple[str, ...] = fields["tools"]
        self.has_python: bool = fields["has_python"]
        """Whether the tests' Python could import something that was submitted."""
        self._contents: dict[int, dict[bytes, Origin]] = fields.setdefault("contents", {})
        """Whose a copied file is, by its size and digest."""
        self._patched: list[str] = fields.setdefault("patched", [])
        """The ends of the paths that submitted patches change."""
        self.patched_tests: list[str] = fields.setdefault("patched_tests", [])
        """The paths that the verifier's own patches change."""
        self.hidden_tests: set[str] = fields.setdefault("hidden_tests", set())
        self.inputs: frozenset[str] | None = fields["inputs"]
        """The sources of the unnamed copies that submitted code may open. With None, it may open all."""
        self.observes: bool = fields["observes"]
        """Whether to log the copies that are opened. All the project counts, as a solution may change any of it."""
        self._sources: dict[bytes, str] = fields.setdefault("sources", {})
        """The files in /tests, by their digests."""
        self._known: set[str] = fields.setdefault("known", set())
        """The project's paths before the verifier starts. It may lay other inputs over them."""

    def _is_own(self, path: str) -> bool:
        return under(path, self.read_only) and not any(under(folder, [path]) for folder in self.read_only)

    def record_contents(self) -> None:
        """Notes what the files hold before the verifier starts, since it may copy, move or apply them."""
        ordinary = sorted((path for path in self.submitted if not self._is_installed(path)), key=len)
        tests = sorted(entry.path for entry in entries([TESTS]) if entry.is_file(follow_symlinks=False))
        self.hidden_tests.update(line for line in os.fsdecode(_read(HIDDEN)).splitlines() if line[:1] == "/")
        if len(tests) > 1:
            self._known.update({entry.path for entry in entries([self.workdir])} - self.submitted)
        groups: dict[Origin, list[str]] = {"submitted": ordinary, "tests": tests}
        for origin, paths in groups.items():
            for path in paths[:_HASHED_FILES]:
                if not (data := _read(path)):
                    continue
                digest = _digest(data)
                self._contents.setdefault(len(data), {})[digest] = origin
                lines = data.split(b"\n") if b"\n+++ b/" in data else []
                ends = [os.fsdecode(line[5:]) for line in lines if line[:6] == b"+++ b/"]
                if origin == "submitted":
                    self._patched += ends
                else:
                    self._sources[digest] = path
                    self.patched_tests += [self.workdir.rstrip("/") + end for end in ends]
        with open(PLAN, "wb") as file:
            file.write(marshal.dumps(self._fields))

    def origin(self, path: str) -> Origin:
        """Whose the file at a resolved path is. What was written after submitted code first ran may be its work."""
        if under(path, PRIVATE):
            return "tests"
        try:
            status = os.stat(path)
        except OSError:
            return "submitted" if path in self.submitted else "library"
        if path in self.submitted:
            return "tests" if self._copy_of(path, status.st_size) == "tests" else "submitted"
        if path in self.hidden_tests:
            return "tests"
        if self._is_installed(path):
            return "submitted" if is_after_submitted_code(status) and not self.is_read_only(path) else "library"
        if status.st_ctime_ns <= _time_of(_STARTED):
            return "tests" if _has_a_tests_name(path) or self._is_checker(path) else "task"
        if copied := self._copy_of(path, status.st_size):
            return copied
        is_late = is_after_submitted_code(status) and not self.is_secret_copy(path)  # Moving one back changes its time.
        return "submitted" if self._may_be_patched(path) or is_late else "tests"

    def is_secret_copy(self, path: str) -> bool:
        """Whether the file holds tests or expected values from /tests. Inputs are copied too, so its name decides."""
        name = os.path.basename(path).lower()
        if name.endswith(_TEST_CODE):
            is_secret = name.startswith(("test_", "test.", "tests.")) or "_test." in name or ".test." in name
        else:
            is_secret = ("expect" in name or "golden" in name) and name not in self._fields["instructions"]
        if not is_secret or os.path.islink(path) or not os.path.isfile(path):
            return False
        return path in self.patched_tests or self._copy_of(path, os.path.getsize(path)) == "tests"

    def source_of(self, path: str) -> str | None:
        """The file of the tests that this one is a copy of, unless the task presents it as an input."""
        if path in self.hidden_tests or (path in self.patched_tests and self.is_secret_copy(path)):
            return path
        try:
            status = os.lstat(path)
        except (OSError, ValueError):
            return None
        if status.st_size not in self._contents or os.path.islink(path) or under(path, PRIVATE):
            return None
        is_input = status.st_ctime_ns <= _time_of(_STARTED) or path in self._known or self._is_named(path)
        return None if is_input and not self.is_secret_copy(path) else self._sources.get(_digest(_read(path)))

    def _is_named(self, path: str) -> bool:
        """Whether the instruction names the file, or a folder that holds it other than the working folder."""
        folder, name = os.path.split(path.lower())
        if name in self._fields["words"]:
            return True
        while not under(self.workdir.lower(), [folder]) and folder != "/tmp":
            if folder in self._fields["words"] or f"{os.path.basename(folder)}/" in self._fields["instructions"]:
                return True
            folder = os.path.dirname(folder)
        return False

    def closes(self, source: str) -> bool:
        return self.inputs is not None and source not in self.inputs

    def _is_checker(self, path: str) -> bool:
        """A project's own modules have names such as validate.py too, and submitted code may import those."""
        folder, name = os.path.split(path)
        if not any(word in name.lower() for word in _TEST_WORDS):
            return False
        is_run = name in self._fields["scripts"] and not os.path.exists(f"{folder}/__init__.py")
        return is_run or not name.endswith(".py")

    def _may_be_patched(self, path: str) -> bool:
        """A patch can be written so that its paths are missed here. So it may have made any new file of the project."""
        if _has_a_tests_name(path):
            return False  # A verifier that applies a patch puts its own tests back.
        return path.endswith(tuple(self._patched)) or (self._fields["has_patch"] and under(path, [self.workdir]))

    def origin_of_text(self, data: bytes) -> Origin | None:
        return self._contents[len(data)].get(_digest(data)) if len(data) in self._contents else None

    def _copy_of(self, path: str, size: int) -> Origin | None:
        return self.origin_of_text(_read(path)) if size in self._contents else None

    def _is_installed(self, path: str) -> bool:
        return self.is_read_only(path) or "/site-packages/" in path or "/node_modules/" in path

    def is_read_only(self, path: str) -> bool:
        return under(path, self.read_only) and not under(path, self.writable)


def _has_a_tests_name(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith("test_") or name.endswith("_test.py") or name == "conftest.py"


def _time_of(marker: str) -> float:
    try:
        return os.stat(marker).st_ctime_ns
    except OSError:
        return float("inf")


def _set(marker: str) -> None:
    """Every file that is written once this returns is newer than the marker."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except OSError:
        return
    while time.clock_gettime_ns(_COARSE_CLOCK) <= _time_of(marker):
        time.sleep(0.0005)


def note_start() -> None:
    _set(_STARTED)


def note_submitted_code() -> None:
    _set(_RAN)


def submitted_code_ran() -> bool:
    return os.access(_RAN, os.F_OK)


def is_after_submitted_code(status: os.stat_result) -> bool:
    return status.st_ctime_ns > _time_of(_RAN)


def log(kind: str, text: object = "") -> None:
    """Adds a line for the supervisor or the harness. A process that the verifier has confined itself cannot."""
    try:
        with open(LOG, "ab", buffering=0) as file:
            file.write(os.fsencode(f"{kind} {text}".replace("\n", " ") + "\n"))
    except OSError:
        return


def logged(kind: str) -> list[str]:
    with open(LOG, "rb") as file:
        lines = os.fsdecode(file.read()).split("\n")
    return [line[len(kind) + 1 :] for line in lines if line.startswith(f"{kind} ")]
