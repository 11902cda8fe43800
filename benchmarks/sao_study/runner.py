"""One run, on Temper's own loop, buffer, agent loop, engine and trainer. The same seed gives the same run."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

from sao_study import true_values
from sao_study.arms import Arm
from sao_study.clock import SkippingLoop
from sao_study.gap import Gap
from sao_study.tasks import Task, WorldTasks

from temper import kernels
from temper.engine.base import BaseEngine
from temper.recipe.load import load_stages
from temper.recipe.schema import Recipe
from temper.rollout.agent_loop import run_episode
from temper.run.build.rl import RlJob
from temper.run.listener import Listener
from temper.run.loop import Loop
from temper.run.pretraining import rewarded_episodes


class InlineEngine:
    """Runs the engine on the event loop. With so small a model, a thread would cost as much as the model does."""

    tolerated_gap = 0.0

    def __init__(self, engine: BaseEngine) -> None:
        self.engine, self.context_length, self.stats, self._replies = engine, engine.context_length, engine.stats, {}

    async def generate(self, request):
        loop = asyncio.get_running_loop()
        if not self._replies:
            loop.call_soon(self._run)
        self._replies[self.engine.add(request)] = reply = loop.create_future()
        return await reply

    async def update_weights(self, weights, version) -> None:
        with kernels.core():
            self.engine.update_weights(weights, version)

    @kernels.core()
    def _run(self) -> None:
        while self.engine.busy:
            for sequence in self.engine.step():
                if not (reply := self._replies.pop(sequence)).cancelled():
                    reply.set_result(sequence.output)


class StudyJob(RlJob):
    def __init__(self, recipe: Recipe, task: Task) -> None:
        super().__init__(recipe)
        self._task = task

    async def open_tasks(self) -> None:
        self.tasks, self._held_out = [WorldTasks(self._task, self.recipe.seed)], []
        self._runners, self.max_sequence_tokens = {self._task.name: run_episode}, self.context_length
        if path := self.recipe.critic.pretrain_on:
            self._pretraining = self.stack.enter_context(rewarded_episodes(path, self.tokenizer.fingerprint))

    async def _start_engine(self, trainer):
        return InlineEngine((await super()._start_engine(trainer)).engine)


def train(arm: Arm, overrides: Sequence[str], out: Path, critic_steps: Sequence[int] = ()) -> list[dict]:
    """Returns each step's metrics. After `critic_steps`, they also compare the critic with the true values."""
    recipe = load_stages(arm.task.recipe, [*arm.overrides, *overrides], out)[""]
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        return runner.run(_train(arm, recipe, out, critic_steps))


async def _train(arm: Arm, recipe: Recipe, out: Path, critic_steps: Sequence[int]) -> list[dict]:
    async with StudyJob(recipe, arm.task).open() as job:
        loop, rows = await job.build_loop(await job.claim_folder(out), Listener()), []
        if arm.switch:
            arm.switch(loop)
        gap = Gap(loop) if arm.has_gap else None
        await loop.start()
        await asyncio.sleep(0.5)  # Tool calls end on whole seconds, so a step never races with one.
        while loop.step < recipe.steps:
            start = time.process_time()
            await (_batch_finished if arm.task.has_slow_tools else _all_finished)(loop)
            row = (gap.measure() if gap else {}) | await loop.advance()
            rows.append(row | {"cpu_s": time.process_time() - start, "clock_s": asyncio.get_running_loop().time()})
            if loop.step in critic_steps:
                policy = job.source(loop.engine, job.tasks[0], recipe.rollout).policy
                rows[-1] |= await true_values.compare(arm.task, policy, loop.trainer.algorithm.critic, recipe.seed)
        return rows


async def _batch_finished(loop: Loop) -> None:
    while loop.buffer.ready < loop.recipe.batch_size // loop.recipe.group_size:
        _raise_any_error(loop)
        await asyncio.sleep(1)


async def _all_finished(loop: Loop) -> None:
    """With every slot full before each step, a batch comes from one version and waits exactly `max_lag` steps."""
    while loop.buffer._running:
        await asyncio.wait(loop.buffer._running.values())


def _raise_any_error(loop: Loop) -> None:
    if loop.buffer._error:
        raise loop.buffer._error
