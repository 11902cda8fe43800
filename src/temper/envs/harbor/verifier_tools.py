"""Decides which of the agent's changes to the whole file system are left out, so that the verifier keeps its tools."""

import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from temper.envs.harbor.autoload import RUNNER, TOOLS, AutoloadFilter
from temper.envs.harbor.confinement.plan import under
from temper.envs.harbor.submission import VERIFIER_PATHS, absolute_paths_in
from temper.sandbox import Change, File

HARNESS_PATH = "/usr/bin:/bin"
"""Where the harness finds the commands that it runs, unconfined, in the verifier's sandbox."""

_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
_LIBRARY_FOLDERS = ("/lib", "/lib64", "/lib/*-linux-*", "/usr/lib", "/usr/lib/*-linux-*", "/usr/local/lib")
_PACKAGE = re.compile(r"(?P<unit>.*/(?:site|dist)-packages/(?P<module>[^/.-]+)(?P<rest>[^/]*))(?P<inside>/.*)?")
_STANDARD_LIBRARY = re.compile(r"(.*/lib(?:64)?/python\d\.\d+)/(?!(?:site|dist)-packages).*")
_HARNESS_COMMAND = re.compile(r"(/usr)?/bin/(ln|mkdir|mv|rm|sleep|xargs)")
# Python looks for its standard library beside its program, before it looks where that is installed.
_LOADER = re.compile(
    r"/etc/ld\.so\.(preload|cache)|.*/lib/python\d+\.zip"
    r"|.*/bin/([^/]*\._pth|pybuilddir\.txt|lib(64)?/python\d\.\d+|Modules/Setup\.local)"
)
_NAMES_LIBRARIES = ("/etc/nsswitch.conf", "/etc/ssl/openssl.cnf")
"""Settings that make bash or Python load the libraries which they name."""
_IMPORT = re.compile(r"(?m)^\s*(?:from\s+(\w+)|import\s+([\w., ]+))")


@dataclass(frozen=True)
class Suspect:
    """A changed path that is left out if the verifier's image has any of `if_present`, or always if that is None."""

    path: str
    if_present: tuple[str, ...] | None = None
    """Paths, in which `*` stands for any name."""


def tool_folders(autoload: AutoloadFilter) -> list[str]:
    """The folders of programs and libraries: the system's, and those of each installation on PATH."""
    installs = {posixpath.dirname(folder) for folder in autoload.search_path if folder.endswith("bin")}
    outside = [top for top in installs if top[:1] == "/" and top != "/" and not under(top, [autoload.workdir])]
    return sorted({f"{top}/{name}" for top in ("", "/usr", "/usr/local", *outside) for name in _FOLDERS})


class VerifierTools:
    def __init__(self, autoload: AutoloadFilter, instructions: str, changes: Mapping[str, Change]) -> None:
        self._autoload, self._instructions, self._changes = autoload, instructions, changes
        self._folders = tool_folders(autoload)
        self._prefixes = tuple(f"{folder}/" for folder in (*self._folders, "/etc/alternatives"))
        self._above = {
            folder[: slash.start()] or "/" for folder in self._prefixes for slash in re.finditer("/", folder)
        }
        named = absolute_paths_in(instructions)
        self._named = [path for path in named if path not in self._above and posixpath.basename(path) not in TOOLS]
        self._venvs = [
            posixpath.dirname(path)
            for path in changes
            if path.endswith("/pyvenv.cfg") and posixpath.dirname(path) not in (*self._above, "/root/.local")
        ]

    @cached_property
    def suspects(self) -> list[Suspect]:
        changes = self._changes.items()
        found = (
            self._suspect(path, change) for path, change in changes if change != "folder" or _LOADER.fullmatch(path)
        )
        return list(dict.fromkeys(filter(None, found)))

    @property
    def questions(self) -> set[str]:
        """The paths to look for in the verifier's image."""
        asked = {pattern for suspect in self.suspects for pattern in suspect.if_present or ()}
        return asked | {f"{venv}/pyvenv.cfg" for venv in self._venvs}

    def left_out(self, present: set[str]) -> list[str]:
        """`present` are those of the `questions` that the image has."""
        is_own = self.in_own_venv(present)
        held = (each.path for each in self.suspects if each.if_present is None or present.intersection(each.if_present))
        return [path for path in dict.fromkeys(held) if not is_own(path)]

    def in_own_venv(self, present: set[str]) -> Callable[[str], bool]:
        """The verifier's Python does not load from a virtual environment that the agent made."""
        folders = tuple(f"{venv}/lib/" for venv in self._venvs if f"{venv}/pyvenv.cfg" not in present)
        return lambda path: path.startswith(folders)

    def _suspect(self, path: str, change: Change) -> Suspect | None:
        folder, name = posixpath.split(path)
        if under(path, VERIFIER_PATHS):
            return None  # These are always left out.
        if _LOADER.fullmatch(path) or (name == "pyvenv.cfg" and folder not in self._venvs):
            return Suspect(path)
        is_start_up = path == self._autoload.env.get("BASH_ENV") or (
            path in _NAMES_LIBRARIES and path not in self._named
        )
        if is_start_up or _HARNESS_COMMAND.fullmatch(path):
            return Suspect(path)
        if path in self._above or name == "pyvenv.cfg" or name in ("site-packages", "dist-packages"):
            return Suspect(path, (path,))
        if (package := _PACKAGE.fullmatch(path)) and (suspect := self._package(package)):
            return suspect
        if package and self._is_byte_code_of_submitted(folder, name):
            return None
        is_system = path.startswith(self._prefixes)
        if folder.endswith("bin") and (is_system or _is_tool(name)) and (suspect := self._command(path, is_system)):
            return suspect
        if library := _STANDARD_LIBRARY.fullmatch(path):
            return Suspect(path, (f"{library[1]}/os.py",))
        file = File(kind="link" if change == "link" else "file")
        if self._autoload.excludes(path, file, is_new=False) and not (is_system and name in TOOLS):
            return Suspect(path)
        if name not in TOOLS and self._autoload.excludes(path, file, is_new=True):
            return Suspect(path, (f"!{path}",))
        namesakes = tuple(f"{each}/{name}" for each in _LIBRARY_FOLDERS if ".so" in name)
        if package or folder.endswith("bin") or (is_system and under(path, self._named)):
            return None
        if is_system:
            return Suspect(path, (path, *namesakes))
        is_searched = folder in self._autoload.env.get("LD_LIBRARY_PATH", "").split(":")
        return Suspect(path, namesakes) if namesakes and is_searched and path not in self._named else None

    def _command(self, path: str, is_system: bool) -> Suspect | None:
        """A command that the instruction is about is the agent's work, unless it is one of the common tools."""
        name = posixpath.basename(path)
        if not _is_tool(name) and _has_word(self._instructions, name):
            return None
        if not is_system:
            is_hook = self._autoload.excludes(path, File(), is_new=True)
            return Suspect(path, None if is_hook else (path,))
        is_used = _is_tool(name) or name in self._words_of_tests
        return Suspect(path, (path, *(f"{folder}/{name}" for folder in self._autoload.search_path if is_used)))

    def _package(self, package: re.Match[str]) -> Suspect | None:
        """A package that the tests use stays whole, since half of an upgrade would not work."""
        module, unit = package["module"], package["unit"]
        if package["rest"].endswith(("-info", ".pth")):
            return None
        if module in sys.stdlib_module_names or module in ("sitecustomize", "usercustomize"):
            return None if _has_word(self._autoload.task_text, f"{module}.py") else Suspect(unit)
        is_runner = module in RUNNER or module.startswith("pytest_")
        if is_runner or (module in self._imported_by_tests and not _has_word(self._autoload.task_text, module)):
            sites = (
                posixpath.dirname(unit),
                *(f"{each}/python*/*-packages" for each in self._folders if "lib" in each),
            )
            return Suspect(unit, tuple(f"{site}/{module}{end}" for site in sites for end in ("", ".*")))
        return None

    def _is_byte_code_of_submitted(self, folder: str, name: str) -> bool:
        """Without it, a large package that the agent installed would be compiled again by each test."""
        source = f"{posixpath.dirname(folder)}/{name.partition('.')[0]}.py"
        return folder.endswith("/__pycache__") and self._changes.get(source) == "file"

    @cached_property
    def _words_of_tests(self) -> set[str]:
        return set(re.findall(r"[\w.+-]+", self._autoload.tests))

    @cached_property
    def _imported_by_tests(self) -> set[str]:
        lists: Iterable[str] = (one or many for one, many in _IMPORT.findall(self._autoload.tests))
        return {re.split(r"\W", name.strip())[0] for names in lists for name in names.split(",")}


def _is_tool(name: str) -> bool:
    return name in TOOLS or name.startswith("python") or name in ("dash", "mawk", "gawk")


def _has_word(text: str, word: str) -> bool:
    return word.lower() in text.lower() and bool(re.search(rf"(?i)(?<![\w-]){re.escape(word)}(?![\w-])", text))
