"""Selects the files that are copied to a verifier: the agent's changes under declared or named paths, and no others.

This serves separate verifiers, and back ends that cannot move a whole file system. What the agent's sandbox reports
is not trusted, since the agent may have replaced the tools that report it.
"""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import PurePosixPath

from temper.envs.harbor.autoload import TOOLS, AutoloadFilter
from temper.envs.harbor.config import Artifact
from temper.envs.harbor.confinement.plan import PRIVATE, under
from temper.envs.harbor.installs import VENV
from temper.sandbox import File, Files, Sandbox

ARTIFACTS = "/logs/artifacts"
VERIFIER_PATHS = (*PRIVATE, VENV, "/opt/temper-agent", "/run/temper", "/proc", "/dev", "/sys")
"""Nothing of the agent's goes here."""
_SYSTEM = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr", "/etc", "/var/lib", "/var/cache", "/solution")
_ABSOLUTE_PATH = re.compile(r"(?<![\w/.:~<>}*$-])(?:/[\w.+@-]*\w)+")
_LOADED_BY_TOOLS = re.compile(
    r"/(s?bin|lib\w*|usr|solution|logs|root/\.local|var/lib/dpkg)(/|$)|/(etc|var|var/lib|root|run)$"
    r"|/etc/(ld\.so|profile|bash|alternatives|python|ssl$)"
)
_MAX_NAMED = 50


@dataclass(frozen=True)
class Changes:
    files: Files
    removed: Sequence[str]
    """The paths to delete before `files` are written."""

    def __bool__(self) -> bool:
        return bool(self.files or self.removed)


class CarriedFiles:
    """The paths whose changes are copied from the agent's sandbox to the verifier's."""

    def __init__(
        self,
        artifacts: Sequence[Artifact],
        workdir: str,
        instructions: str,
        autoload: AutoloadFilter,
        *,
        use_defaults: bool,
    ) -> None:
        """With `use_defaults`, a task with no artifacts submits its working folder and the paths that it names."""
        self.autoload, self.instructions = autoload, instructions
        self._excluded = {_absolute(workdir, artifact.source): artifact.exclude for artifact in artifacts}
        paths = {*(self._excluded or [workdir] * use_defaults), ARTIFACTS}
        self.roots = sorted(path for path in paths if not under(path, paths - {path}))
        # A working folder of / or /root would otherwise bring the verifier's tools and their start-up files along.
        self.skip = [
            *VERIFIER_PATHS,
            *(_SYSTEM if "/" in paths else ()),
            *(["/root/.*"] if paths & {"/", "/root"} else ()),
        ]
        named = _named_paths(instructions, autoload.env.get("PATH", "")) if use_defaults and not artifacts else []
        self.named = [path for path in named if not self._in_roots(path)][:_MAX_NAMED]
        """The paths outside `roots` that the instructions name, where they may ask for work."""

    async def stamps(self, sandbox: Sandbox) -> dict[str, str]:
        named = await sandbox.stamps(self.named, VERIFIER_PATHS) if self.named else {}
        return named | await sandbox.stamps(self.roots, self.skip)

    async def changes(self, sandbox: Sandbox, before: Mapping[str, str]) -> Changes:
        """How the sandbox differs from one with the stamps `before`. Raises FileError and SandboxEnded."""
        now = await self.stamps(sandbox)
        changed = [path for path, stamp in now.items() if before.get(path) != stamp and self._includes(path)]
        downloaded = await sandbox.download(changed)
        files = {path: file for path, file in downloaded.items() if not links_to_verifier(path, file)}
        excludes = self.autoload.excludes
        dropped = {path for path, file in files.items() if excludes(path, file, is_new=path not in before)}
        files = {path: file for path, file in files.items() if path not in dropped}
        kinds = {path: stamp[:1] for path, stamp in before.items() if now.get(path) == stamp or path in dropped}
        kinds |= {path: "d" if file.kind == "folder" else file.kind[0] for path, file in files.items()}
        removed = [path for path, stamp in before.items() if kinds.get(path) != stamp[0] and self._includes(path)]
        # Parents come first. Nothing may be written through a link.
        reachable = {*self.roots, *self.named}
        for path in sorted(kinds, key=len):
            if (parent := posixpath.dirname(path)) in reachable and kinds.get(parent) == "d":
                reachable.add(path)
        return Changes({path: file for path, file in files.items() if path in reachable}, removed)

    def _includes(self, path: str) -> bool:
        if path != _absolute("/", path) or path in ("/", "/logs") or under(path, VERIFIER_PATHS):
            return False
        return under(path, self.named) or self._in_roots(path)

    def _in_roots(self, path: str) -> bool:
        if not under(path, self.roots):
            return False
        if any(fnmatch(path, pattern) or fnmatch(path, f"{pattern}/*") for pattern in self.skip):
            return False
        return not any(
            fnmatch(f"/{posixpath.relpath(path, root)}/", f"*/{pattern.removeprefix('./').strip('/')}/*")
            for root, patterns in self._excluded.items()
            for pattern in patterns
            if under(path, [root])
        )


def absolute_paths_in(text: str) -> list[str]:
    return list(dict.fromkeys(_absolute("/", path) for path in _ABSOLUTE_PATH.findall(text)[:1000]))


def _named_paths(instructions: str, search_path: str) -> list[str]:
    """The outermost absolute paths in a text, except those from which the verifier's tools could load."""
    installs = {posixpath.dirname(folder) for folder in search_path.split(":") if folder.startswith("/")} - {"/"}

    def is_safe(path: str) -> bool:
        folder, name = posixpath.split(path)
        if folder == "/usr/local/bin":
            return name not in TOOLS and not name.startswith(("python", "pip"))
        holds_tools = under(path, installs) or any(under(install, [path]) for install in installs)
        return not (holds_tools or _LOADED_BY_TOOLS.match(path) or under(path, VERIFIER_PATHS))

    paths = set(filter(is_safe, absolute_paths_in(instructions)))
    return sorted(path for path in paths if not any(str(parent) in paths for parent in PurePosixPath(path).parents))


def _absolute(folder: str, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(folder, path)).lstrip("/")


def links_to_verifier(path: str, file: File) -> bool:
    """Whether a link could pass off the verifier's files as the agent's, or the agent's as the verifier's."""
    if file.kind != "link":
        return False
    if any(under(own, [path]) for own in VERIFIER_PATHS):
        return True
    target = file.data.decode(errors="replace")
    place = _absolute(posixpath.dirname(path), target)
    parts = [part for part in target.split("/") if part not in ("", ".")]
    turns_back = ".." in parts[parts.count("..") :]  # Where "link/.." ends depends on the link.
    overlaps = under(place, VERIFIER_PATHS) or any(under(own, [place]) for own in VERIFIER_PATHS)
    return turns_back or (overlaps and place != "/dev/null")
