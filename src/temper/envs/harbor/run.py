"""Runs an agent once on each task in a folder."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from temper.envs.harbor.task import Task, find_tasks
from temper.envs.harbor.trial import Grade, Trial
from temper.errors import InputError
from temper.sandbox import Backend, SandboxError, SandboxSettings, open_backend

Agent = Callable[[Trial], Awaitable[str | None]]
"""Works on the trial's current step. It may return a note for whoever reads the outcome."""


@dataclass
class TaskResult:
    task: str
    reward: float | None = None
    """None where there is an error."""
    error: str | None = None
    steps: list[Grade] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    substitutions: tuple[str, ...] = ()
    do_not_train: bool = False
    seconds: float = 0


async def oracle(trial: Trial) -> str | None:
    result = await trial.run_oracle()
    ending = "was stopped" if result.stopped else f"ended with status {result.exit_code}"
    return f"solve.sh {ending}\n{result.output[-1000:]}".strip() if result.exit_code else None


async def nop(trial: Trial) -> None:
    """Leaves the start state as it is."""


AGENTS: dict[str, Agent] = {"oracle": oracle, "nop": nop}


async def run_tasks(
    path: Path,
    agent: Agent,
    settings: SandboxSettings,
    concurrency: int = 8,
    on_outcome: Callable[[TaskResult], None] = lambda outcome: None,
) -> list[TaskResult]:
    """Returns the results in the order of the tasks' names. A task that cannot load or run affects only its own.

    Raises InputError if there is no task, or the only one does not load, and JobError if there is no sandbox.
    """
    folders = find_tasks(path)
    if folders == [path]:
        Task.load(path)
    slots = asyncio.Semaphore(concurrency)

    async def run(folder: Path) -> TaskResult:
        async with slots:
            outcome = await run_task(backend, folder, agent, settings)
        on_outcome(outcome)
        return outcome

    async with open_backend(settings) as backend:
        return await asyncio.gather(*map(run, folders))


async def run_task(backend: Backend, task: Path | Task, agent: Agent, settings: SandboxSettings) -> TaskResult:
    """Runs of one loaded `Task` share what was learnt about it, such as whether its verifier can be protected."""
    outcome, started = TaskResult(task.name), time.monotonic()
    try:
        task = await asyncio.to_thread(Task.load, task) if isinstance(task, Path) else task
        outcome.task, outcome.do_not_train = task.name, task.do_not_train
        async with await Trial.start(backend, task, settings) as trial:
            outcome.steps, outcome.substitutions = trial.grades, trial.substitutions
            while not trial.over:
                if note := await agent(trial):
                    outcome.notes.append(note)
                await trial.finish_step()
            outcome.reward = await trial.reward()
            if not all(grade.protected for grade in trial.grades):
                outcome.substitutions += ("the verifier ran unprotected, as in Harbor",)
            if agent is oracle and outcome.reward <= 0 and trial.step.verifier.separate:
                paths = " and ".join([*trial.submission.roots, *trial.submission.named])
                outcome.notes.append(f"the verifier got only {paths}; list any other path under `artifacts`")
    except (InputError, SandboxError) as error:
        outcome.error = str(error)
    outcome.seconds = round(time.monotonic() - started, 3)
    return outcome
