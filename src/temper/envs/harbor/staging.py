"""Starts the verifier's sandbox, and brings the agent's work into it."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from temper.envs.harbor.autoload import hook_contents
from temper.envs.harbor.config import MAIN
from temper.envs.harbor.confinement.plan import under
from temper.envs.harbor.errors import HarnessError
from temper.envs.harbor.images import BuiltStep
from temper.envs.harbor.services import Services
from temper.envs.harbor.submission import VERIFIER_PATHS, CarriedFiles, links_to_verifier
from temper.envs.harbor.verifier_tools import HARNESS_PATH, VerifierTools
from temper.sandbox import (
    Backend,
    Change,
    File,
    FileError,
    Files,
    HostsServices,
    Image,
    Limits,
    RebasesSnapshots,
    Sandbox,
    SandboxEnded,
)

_QUESTIONS, _ANSWERS = "/tmp/.questions", "/tmp/.answers"
# A question that starts with "!" asks whether the path is missing.
_ANSWER = f"""
while IFS= read -r -d '' asked; do
    if [[ $asked == '!'* ]]; then [[ ! -e ${{asked:1}} && ! -L ${{asked:1}} ]]
    else [[ -e $asked || -L $asked ]] || {{ [[ $asked == *'*'* ]] && compgen -G "$asked" >/dev/null; }}
    fi && printf '%s\\0' "$asked"
done <{_QUESTIONS} >{_ANSWERS}"""
_TEMPER_FOLDERS = ("/logs", "/logs/agent", "/logs/artifacts")


@dataclass
class Staged:
    """A verifier's sandbox, before its tests are in it."""

    sandbox: Sandbox
    files: Files = field(default_factory=dict)
    """Files of the agent's that are still to be uploaded."""
    written: Sequence[str] = ()
    """All the files and links that the agent wrote."""
    is_changed: bool = False
    new_libraries: Sequence[str] = ()
    """Shared libraries that the agent made known to the loader, whose cache is left out."""


@dataclass(frozen=True)
class Stager:
    backend: Backend
    prepared: BuiltStep
    image: Image
    limits: Limits
    hosts: Sequence[str]
    submission: CarriedFiles
    services: Services
    peer: Sandbox | None
    """The sandbox whose network the verifier shares, if it has servers to reach."""

    @contextlib.asynccontextmanager
    async def stage(self, agent: Sandbox | None) -> AsyncIterator[Staged]:
        """Without an `agent`, the sandbox has nobody's work in it."""
        async with contextlib.AsyncExitStack() as stack:
            if agent is None:
                yield Staged(await self._start(stack, self.image))
                return
            if isinstance(self.backend, RebasesSnapshots) and not self.prepared.step.verifier.separate:
                staged = await self._with_all_changes(stack, self.backend, agent)
            else:
                staged = await self._with_listed_paths(stack, agent)
            if sidecar_files := await self._sidecar_files():
                staged.files, staged.is_changed = {**staged.files, **sidecar_files}, True
            yield staged

    async def _start(self, stack: contextlib.AsyncExitStack, image: Image) -> Sandbox:
        if self.peer and isinstance(self.backend, HostsServices):
            sandbox = await self.backend.start_beside(self.peer, image, self.limits)
        else:
            sandbox = await self.backend.start(image, self.limits, self.hosts)
        stack.push_async_callback(sandbox.close)
        return sandbox

    async def _with_all_changes(
        self, stack: contextlib.AsyncExitStack, backend: RebasesSnapshots, agent: Sandbox
    ) -> Staged:
        snapshot = await agent.snapshot()
        stack.push_async_callback(self.backend.discard, snapshot)
        changes = await backend.diff(snapshot)
        tools = VerifierTools(self.submission.autoload, self.submission.instructions, changes)
        present = await self._present(await asyncio.to_thread(lambda: tools.questions))
        left_out, is_own = tools.left_out(present), tools.in_own_venv(present)

        async def start() -> Sandbox:
            image = await backend.rebase(snapshot, self.image, [*VERIFIER_PATHS, "/solution", *left_out])
            stack.push_async_callback(self.backend.discard, image)
            return await self._start(stack, image)

        # What a link or a settings file holds is read from the copy, which the agent can no longer change.
        sandbox, kept = await start(), _without(changes, left_out)
        doubtful = [path for path, kind in kept.items() if kind == "link" or (hook_contents(path) and not is_own(path))]
        if hooks := [path for path, file in (await sandbox.download(doubtful)).items() if self._is_hook(path, file)]:
            await sandbox.close()
            left_out += hooks
            sandbox, kept = await start(), _without(changes, left_out)
        written = [path for path, kind in kept.items() if kind in ("file", "link")]
        libraries = list(filter(_is_shared_library, written))
        return Staged(
            sandbox,
            written=written,
            is_changed=any(path not in _TEMPER_FOLDERS for path in changes),
            new_libraries=libraries if "/etc/ld.so.cache" in changes else (),
        )

    def _is_hook(self, path: str, file: File) -> bool:
        is_read = hook_contents(path) and self.submission.autoload.excludes(path, file, is_new=False)
        return bool(is_read) or links_to_verifier(path, file)

    async def _present(self, questions: Collection[str]) -> set[str]:
        if not questions:
            return set()
        async with contextlib.AsyncExitStack() as stack:
            sandbox = await self._start(stack, self.image)
            try:
                await sandbox.write_file(_QUESTIONS, b"".join(os.fsencode(path) + b"\0" for path in questions))
                await sandbox.run_apart(_ANSWER)
                return set(os.fsdecode(await sandbox.read_file(_ANSWERS)).split("\0"))
            except (SandboxEnded, FileError) as error:
                raise HarnessError(f"the task's files cannot be listed: {error}") from error

    async def _with_listed_paths(self, stack: contextlib.AsyncExitStack, agent: Sandbox) -> Staged:
        sandbox = await self._start(stack, self.image)
        changes = await self.submission.changes(agent, await self._start_stamps(sandbox))
        for start in range(0, len(changes.removed), 10_000):
            paths = shlex.join(changes.removed[start : start + 10_000])
            await run_as_root(sandbox, self.image, f"printf '%s\\0' {paths} | xargs -0 rm -rf")
        written = [path for path, file in changes.files.items() if file.kind != "folder"]
        return Staged(sandbox, changes.files, written, bool(changes))

    async def _start_stamps(self, sandbox: Sandbox) -> Mapping[str, str]:
        try:
            if not (self.prepared.own_image or self.prepared.start_stamps):
                self.prepared.start_stamps.update(await self.submission.stamps(sandbox))
            return self.prepared.start_stamps
        except (SandboxEnded, FileError) as error:
            raise HarnessError(f"the task's files cannot be listed: {error}") from error

    async def _sidecar_files(self) -> Files:
        """The artifacts of other services, at the same paths."""
        files: dict[str, File] = {}
        for artifact in self.prepared.step.artifacts:
            if artifact.service not in (None, MAIN):
                sidecar = self.services[artifact.service]
                skip = [f"*/{pattern.strip('/')}" for pattern in artifact.exclude]
                paths = [
                    path for path in await sidecar.stamps([artifact.source], skip) if not under(path, VERIFIER_PATHS)
                ]
                files |= {path: file for path, file in (await sidecar.download(paths)).items() if file.kind != "link"}
        return files


async def run_as_root(sandbox: Sandbox, image: Image, command: str) -> None:
    """A back end without users need not know the argument `user`."""
    command = f"PATH={HARNESS_PATH}; {command}"
    await (sandbox.run_apart(command, user="root") if image.user else sandbox.run_apart(command))


def _without(changes: Mapping[str, Change], left_out: Sequence[str]) -> dict[str, Change]:
    gone = {*left_out, *VERIFIER_PATHS}
    kept = {}
    for path in sorted(changes, key=len):  # Parents come first.
        if path in gone or path.rpartition("/")[0] in gone:
            gone.add(path)
        else:
            kept[path] = changes[path]
    return kept


def _is_shared_library(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return name.startswith("lib") and ".so" in name and folder.endswith(("/lib", "/lib64")) and folder != "/usr/lib"
