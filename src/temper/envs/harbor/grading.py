"""Runs a step's verifier on the agent's work. docs/reference/grading.md gives the rules."""

import contextlib
import dataclasses
import re
import shlex
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from temper.envs.harbor.confinement.plan import LOG, REWARDS
from temper.envs.harbor.errors import HarnessError, NoReward
from temper.envs.harbor.images import TEST_SCRIPT, BuiltStep, hosts_for, limits_for
from temper.envs.harbor.installs import VENV
from temper.envs.harbor.rewards import NO_REWARD, REWARD_FILES, Grade, failed_install, read_grade
from temper.envs.harbor.services import Services
from temper.envs.harbor.staging import Staged, Stager, run_as_root
from temper.envs.harbor.submission import VERIFIER_PATHS, CarriedFiles
from temper.envs.harbor.tampering import (
    CopyRule,
    confinement_files,
    has_started,
    logged_copies,
    logged_fault,
    start_up_command,
    verifier_command,
)
from temper.envs.harbor.task import Task
from temper.sandbox import Backend, File, FileError, Files, HostsServices, Image, Sandbox, SandboxEnded, SandboxSettings

_REWARD_FOLDER = {REWARDS: File(mode=0o777, kind="folder")}


def mentions_loopback(text: str) -> bool:
    return bool(re.search(r"\b(localhost|127\.0\.0\.1|0\.0\.0\.0)\b|\[::1\]", text))


class Graded(NamedTuple):
    grade: Grade
    is_changed: bool = True
    """False if the agent certainly changed no file."""
    copies: Mapping[str, frozenset[str]] = logged_copies(None)


@dataclass(frozen=True)
class StepGrader:
    """Grades one step.

    Its methods raise SandboxEnded or FileError if the agent broke its sandbox, and SandboxError if the harness fails.
    """

    backend: Backend
    settings: SandboxSettings
    task: Task
    prepared: BuiltStep
    image: Image
    """The verifier's."""
    start_image: Image
    """The agent's."""
    submission: CarriedFiles
    services: Services

    @property
    def may_run_live(self) -> bool:
        """Whether the task lets its verifier run in the agent's sandbox, as Harbor's does by default."""
        return not self.prepared.step.verifier.separate and self.task.config.metadata.temper.verifier != "apart"

    @property
    def tests_servers(self) -> bool:
        """Whether the tests seem to talk to servers that run in the trial."""
        return self.may_run_live and (self.services.start_programs or mentions_loopback(self.prepared.tests_text))

    @property
    def must_run_live(self) -> bool:
        return self.prepared.step.live or (self.tests_servers and not isinstance(self.backend, HostsServices))

    async def collect(self) -> None:
        for each in self.prepared.step.verifier.collect:
            await self.services.run(each.service, each.command, each.timeout_sec, user=each.user)

    async def grade(self, *, protected: bool, copies: CopyRule | None = None) -> Graded:
        """Call `collect` first. Unless `protected`, the verifier runs as it would in Harbor."""
        agent, protected = self.services[None], protected and not self.must_run_live
        if self.must_run_live or (self.may_run_live and not protected):
            graded = await self._grade_live(agent)
        else:
            graded = await self._grade_apart(agent, (copies or CopyRule()) if protected else None)
        # The agent's code can break a verifier too. It is to blame only if the verifier works without its work.
        if self._failure(grade := graded.grade):
            needs_control = graded.is_changed or self.tests_servers
            control = (await self._grade_apart(None, None)).grade if needs_control else grade
            if failure := self._failure(control):
                message = f"{failure}\n{control.output.strip()[-2000:]}".strip()
                raise NoReward(message, grade.output) if failure == NO_REWARD else HarnessError(message)
        return graded._replace(grade=dataclasses.replace(grade, protected=protected))

    @contextlib.asynccontextmanager
    async def staged(self) -> AsyncIterator[Sandbox]:
        """A new sandbox with the agent's work and the tests, which have not run."""
        async with self._stager(None).stage(self.services[None]) as staged:
            await staged.sandbox.upload({**staged.files, **self.prepared.tests, **_REWARD_FOLDER})
            yield staged.sandbox

    @property
    def _script(self) -> str:
        return self.prepared.tests.get(TEST_SCRIPT, File()).data.decode(errors="replace")

    def _stager(self, peer: Sandbox | None) -> Stager:
        verifier, environment = self.prepared.step.verifier, self.task.config.environment
        limits = limits_for(self.settings, verifier.environment or environment)
        hosts = hosts_for(self.settings, verifier, verifier.environment, environment)
        return Stager(self.backend, self.prepared, self.image, limits, hosts, self.submission, self.services, peer)

    async def _grade_apart(self, agent: Sandbox | None, copies: CopyRule | None) -> Graded:
        """Without a rule for `copies`, nothing is confined."""
        async with self._stager(agent if self.tests_servers else None).stage(agent) as staged:
            try:
                graded = await self._run_staged(staged, copies if staged.written else None)
            except (SandboxEnded, FileError) as error:
                graded = Graded(Grade(0.0, fault=f"the verifier could not run: {error}"))
            return graded._replace(is_changed=staged.is_changed)

    async def _run_staged(self, staged: Staged, copies: CopyRule | None) -> Graded:
        sandbox, tests, confines = staged.sandbox, self.prepared.tests, copies is not None
        confinement = confinement_files(self.submission, staged.written, copies) if copies else {}
        await sandbox.upload({**staged.files, **tests, **confinement, **_REWARD_FOLDER})
        # The loader looks in /usr/lib last, so a library that is linked there takes no other's place.
        links = f"ln -s {shlex.join(staged.new_libraries)} /usr/lib" if staged.new_libraries else ""
        if set_up := "\n".join(filter(None, [links, start_up_command(self.submission) if confines else ""])):
            await run_as_root(sandbox, self.image, set_up)
        command = verifier_command(self._script, live=False, written=staged.written if confines else None)
        return await self._run(sandbox, command, {}, confines=confines)

    async def _can_confine(self) -> bool:
        """Whether the supervisor starts without the agent's changes."""
        known = self.prepared.can_confine
        if not known:
            async with self._stager(None).stage(None) as staged:
                await staged.sandbox.upload(confinement_files(self.submission, (), CopyRule()))
                await staged.sandbox.run_apart(verifier_command("", live=False, written=()))
                known.append(has_started((await staged.sandbox.download([LOG])).get(LOG)))
        return known[0]

    async def _grade_live(self, agent: Sandbox) -> Graded:
        clear = f"rm -rf /tests {REWARDS} {LOG} && mkdir -p -m 777 {REWARDS}"
        await run_as_root(agent, self.start_image, clear)
        await agent.upload({**await self._verifier_packages(), **self.prepared.tests})
        user = self.image.user or "root"
        other_user = {} if user == (self.start_image.user or "root") else {"user": user}
        try:
            return await self._run(agent, verifier_command(self._script, live=True), other_user)
        finally:
            await run_as_root(agent, self.start_image, clear)

    async def _verifier_packages(self) -> Files:
        """The files that the verifier's image has and the agent's lacks."""
        if self.image.layers == self.start_image.layers:
            return {}
        limits, skip = self.settings.limits, [path for path in VERIFIER_PATHS if path != VENV]
        async with contextlib.AsyncExitStack() as stack:
            sandboxes = []
            for image in (self.image, self.start_image):
                sandboxes.append(sandbox := await self.backend.start(image, limits))
                stack.push_async_callback(sandbox.close)
            try:
                added, known = [await sandbox.stamps(["/"], skip) for sandbox in sandboxes]
            except FileError:  # The host's /usr has closed folders. An image on it can only install into these.
                added, known = [await sandbox.stamps(["/usr/local", "/opt", "/root"], skip) for sandbox in sandboxes]
            return await sandboxes[0].download([path for path in added if path not in known])

    async def _run(
        self, sandbox: Sandbox, command: str, options: Mapping[str, Any], *, confines: bool = False
    ) -> Graded:
        verifier = self.prepared.step.verifier
        env = {"TEST_DIR": "/tests", **verifier.env}
        result = await sandbox.run_apart(command, verifier.timeout_sec, env=env, reap=True, **options)
        files = await sandbox.download([*REWARD_FILES, LOG])
        grade, fault = read_grade(result, files, verifier.timeout_sec), logged_fault(files.get(LOG))
        if result.exit_code and not fault:
            fault = "the reward was locked or rewritten, or the verifier was killed"
        if confines and grade.reward > 0 and not has_started(files.get(LOG)) and await self._can_confine():
            fault = "the agent's changes kept its code from being confined"
        grade = Grade(0.0, {}, result.output, fault) if fault and grade.reward > 0 else grade
        return Graded(grade, copies=logged_copies(files.get(LOG)))

    def _failure(self, grade: Grade) -> str | None:
        """Why the verifier did not work, if it did not. A script whose install fails usually goes on and writes 0."""
        line = failed_install(grade.output, self._script) if grade.reward <= 0 else None
        return f"an install in the verifier failed: {line}" if line else grade.fault
