"""One attempt at a task: sets up the agent's sandbox, and grades each step."""

import contextlib
import math
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Self

from temper.envs.harbor.autoload import AutoloadFilter
from temper.envs.harbor.config import MAIN
from temper.envs.harbor.errors import HarnessError
from temper.envs.harbor.fallback import CheckedGrader
from temper.envs.harbor.grading import StepGrader
from temper.envs.harbor.images import SOLVE_SCRIPT, BuiltTask, agent_hosts, limits_for, prepare
from temper.envs.harbor.packages import APT_SETTINGS, online, reaches
from temper.envs.harbor.rewards import Grade
from temper.envs.harbor.services import Services
from temper.envs.harbor.submission import ARTIFACTS, CarriedFiles
from temper.envs.harbor.task import Step, Task
from temper.errors import InputError
from temper.sandbox import Backend, FileError, Files, Image, Result, SandboxEnded, SandboxSettings

__all__ = ["Grade", "HarnessError", "Trial"]

_ORACLE_S = 3600


class Trial:
    """The agent works in `sandbox`; call `finish_step` each time it says it is done, then `reward` and `close`.

    A failure of the harness or the task raises SandboxError (or its kinds BuildError and HarnessError), and is never
    a reward. An agent that breaks its sandbox, so that `sandbox` raises SandboxEnded, gets 0 for that step and the
    rest: go straight to `reward`. Call one method at a time. `async with await Trial.start(...)` closes it.
    """

    def __init__(
        self, backend: Backend, task: Task, settings: SandboxSettings, prepared: BuiltTask, services: Services
    ) -> None:
        self.task = task
        self.services = services
        """The sandboxes of all the task's services."""
        self.sandbox = services[MAIN]
        """The agent's sandbox. It lasts through all steps, and holds the tests only during an unprotected grading."""
        self.image = prepared.image
        """The task's start state, with its working folder and variables."""
        self.substitutions = prepared.substitutions
        """A note for each way in which this run differs from the task as written."""
        self.grades: list[Grade] = []
        """One for each step graded so far."""
        self._backend, self._settings, self._prepared = backend, settings, prepared
        self._index = 0

    @classmethod
    async def start(
        cls,
        backend: Backend,
        task: Task,
        settings: SandboxSettings | None = None,
        *,
        snapshot: Image | None = None,
        step: int = 0,
        base: Image | None = None,
        extend_image: Callable[[Image], Awaitable[Image]] | None = None,
    ) -> Self:
        """Build the task's images, or find them cached, and set up its first step.

        With a `snapshot` of another trial's sandbox, the agent starts from those files at the `step` of that
        index, and nothing is set up in its sandbox; other services start afresh. A `base` is set up in place of the
        task's image. `extend_image` adds layers that only the agent's sandbox gets.
        """
        settings, config = settings or SandboxSettings(), task.config
        try:
            prepared = await prepare(backend, task)
        except (FileError, InputError) as error:
            raise HarnessError(str(error)) from error
        limits, hosts = limits_for(settings, config.environment), agent_hosts(settings, config)
        image = online(snapshot or base or prepared.image, hosts)
        image = await extend_image(image) if extend_image else image
        services = Services(backend, prepared.services, config.environment.build_timeout_sec)
        try:
            async with _harness_errors("setting up the task"):
                await services.start(image, limits, hosts, boot_agent=not snapshot)
                trial = cls(backend, task, settings, prepared, services)
                trial._index, trial.grades = step, [Grade(0.0)] * step
                if not snapshot:
                    await trial._boot(hosts)
        except BaseException:
            await services.close()
            raise
        return trial

    @property
    def step(self) -> Step:
        """The current step, or the last one reached once the trial is over."""
        return self.task.steps[self._index]

    @property
    def instruction(self) -> str:
        return self.step.instruction

    @property
    def over(self) -> bool:
        return len(self.grades) > self._index

    @property
    def submission(self) -> CarriedFiles:
        """The paths that the current step's verifier gets, if it does not get the whole file system."""
        *_, step = reached = self._prepared.steps[: self._index + 1]
        texts = [text for each in reached for text in (each.step.instruction, each.solution_text, *each.solution)]
        env = {**self._prepared.verifier_images[self._index].env, **self.step.verifier.env}
        autoload = AutoloadFilter(self.image.workdir, env, step.tests_text, "\n".join(texts))
        asked = "\n".join(each.step.instruction for each in reached)
        return CarriedFiles(self.step.artifacts, self.image.workdir, asked, autoload, use_defaults=not step.own_image)

    @property
    def grader(self) -> StepGrader:
        step, image = self._prepared.steps[self._index], self._prepared.verifier_images[self._index]
        return StepGrader(
            self._backend, self._settings, self.task, step, image, self.image, self.submission, self.services
        )

    async def run_oracle(self, replaced: Files | None = None, timeout_s: float | None = None) -> Result:
        """Run the current step's reference solution, with any `replaced` files laid over its own.

        Raises HarnessError if `step.solution` is None.
        """
        if not self.step.solution:
            raise HarnessError("there is no solution/solve.sh")
        async with _harness_errors("the reference solution"):
            await self.sandbox.upload({**self._prepared.steps[self._index].solution, **(replaced or {})})
            timeout_s = timeout_s or self.step.agent_timeout_s or _ORACLE_S
            env = {"DEBIAN_FRONTEND": "noninteractive", **self.task.config.solution.env}
            result = await self.sandbox.run_apart(SOLVE_SCRIPT, timeout_s, env=env)
            await self.services.run(MAIN, "rm -rf /solution", user="root")
        return result

    async def grade(self, *, protected: bool | None = None) -> Grade:
        """What the current step's verifier says of the sandbox as it is now. Nothing is recorded; the trial goes on.

        By default the verifier is `protected` unless the reference solution would then fail.
        """
        grader, has_reference = self.grader, all(step.solution for step in self.task.steps[: self._index + 1])
        try:
            await grader.collect()
            if has_reference:
                return await CheckedGrader(grader, self._solved).grade(False if grader.must_run_live else protected)
            return (await grader.grade(protected=protected is not False)).grade
        except (SandboxEnded, FileError) as error:
            return Grade(0.0, fault=str(error))

    @contextlib.asynccontextmanager
    async def _solved(self) -> AsyncIterator[StepGrader]:
        async with await Trial.start(self._backend, self.task, self._settings) as trial:
            for _ in range(self._index):
                await trial.run_oracle()
                await trial.skip_step()
            await trial.run_oracle()
            yield trial.grader

    async def finish_step(self) -> bool:
        """Grade the current step and set up the next.

        False when the trial is over: that was the last step, it fell short of its `min_reward`, or the sandbox is
        broken. Calling again then changes nothing.
        """
        if self.over:
            return False
        grade = await self.grade()
        self.grades.append(grade)
        rewards = {"reward": grade.reward, **grade.rewards}
        short = any(rewards.get(name, -math.inf) < least for name, least in self.step.min_reward.items())
        if short or len(self.grades) == len(self.task.steps):
            return False
        self._index += 1
        try:
            await self.sandbox.run_apart("true")  # Raises if the sandbox was ended.
            await self._set_up_step()
        except (SandboxEnded, FileError) as error:
            self.grades.append(Grade(0.0, fault=str(error)))
        return not self.over

    async def skip_step(self) -> None:
        """Set up the next step. This one counts as 0, and its verifier does not run."""
        self.grades.append(Grade(0.0))
        self._index += 1
        async with _harness_errors("setting up the next step"):
            await self._set_up_step()

    async def reward(self) -> float:
        """End the trial, grading the current step if it is ungraded. Safe to repeat.

        The mean over all steps, or the last step's, by the task's strategy. A step that was not reached counts as 0.
        """
        if not self.over:
            self.grades.append(await self.grade())
        rewards = [grade.reward for grade in self.grades] + [0.0] * (len(self.task.steps) - len(self.grades))
        return rewards[-1] if self.task.config.multi_step_reward_strategy == "final" else sum(rewards) / len(rewards)

    async def close(self) -> None:
        """Safe to repeat."""
        await self.services.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _boot(self, hosts: Sequence[str]) -> None:
        commands = [f"mkdir -p -m 777 /logs/agent {ARTIFACTS}"]
        if reaches(hosts, "deb.debian.org", "archive.ubuntu.com"):
            commands.append(f"rm -f {APT_SETTINGS}")
        script = "\n".join(commands)
        await (self.services.run(MAIN, script, user="root") if self.image.user else self.sandbox.run(script))
        await self.services.await_health(self.task.config.environment.healthcheck)
        await self._set_up_step()

    async def _set_up_step(self) -> None:
        files, workdir = self._prepared.steps[self._index].workdir, self.image.workdir
        await self.sandbox.upload({posixpath.join(workdir, path[1:]): file for path, file in files.items()})
        if "/setup.sh" in files:
            result = await self.sandbox.run_apart("bash ./setup.sh", self.task.config.environment.build_timeout_sec)
            if result.exit_code:
                status = f"setup.sh of step {self.step.name} ended with status {result.exit_code}"
                raise HarnessError(f"{status}\n{result.output[-2000:]}".strip())
        await self.services.await_health(self.step.healthcheck)


@contextlib.asynccontextmanager
async def _harness_errors(doing: str) -> AsyncIterator[None]:
    """For work in which the agent has no part, so that any failure is the harness's."""
    try:
        yield
    except (SandboxEnded, FileError) as error:
        raise HarnessError(f"{doing} failed: {error}") from error
