"""A training job. It first checks all that needs no weights, and then builds the loop."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self

from temper import kernels
from temper.chat.tokenizer import Tokenizer
from temper.envs.protocol import Progress
from temper.errors import InputError
from temper.files import Checksums
from temper.generation import RolloutEngine
from temper.inputs import check_links
from temper.models.checkpoint import Checkpoint
from temper.models.config import ModelConfig
from temper.models.decoder import LanguageModel
from temper.models.files import BaseCheckpoint
from temper.models.run_copy import owning_models
from temper.recipe.schema import Recipe
from temper.rollout.prompt_checks import TokenLimits
from temper.rollout.sources import Source, TaskList
from temper.run.buffer import BatchSource, Buffer
from temper.run.build.cluster import ClusterWorkers
from temper.run.build.exports import finish_export, model_folder, with_model_folders
from temper.run.build.fit import check_memory, with_trainer
from temper.run.build.models import open_any_model
from temper.run.build.monitors import watching
from temper.run.build.teachers import open_teachers, plan_store
from temper.run.build.trainers import open_trainer
from temper.run.evaluator import Evaluator, HeldOut
from temper.run.listener import Listener
from temper.run.loop import Loop
from temper.run.saver import Saver
from temper.run.schedule_logs import ScheduleLogs
from temper.schedule.scheduler import RolloutScheduler
from temper.settings import Precision
from temper.storage.folder import RunFolder
from temper.storage.fork import Fork
from temper.storage.identity import content_hashes, identity, task_hashes
from temper.storage.record import carried_by
from temper.train.export import export_saved
from temper.train.protocol import Trainer, Turn

_MEMORY_ADVICE = "Add a [lora] table, take a smaller model, or lower critic.layers or trainer.micro_batch_tokens."

log = logging.getLogger("temper")


class TrainingJob:
    """What every kind of training shares. A subclass, such as `RlJob`, fills in `open_tasks` and `start`."""

    def __init__(self, recipe: Recipe, stand_ins: Mapping[str, str] | None = None) -> None:
        """`stand_ins` names an existing model for each one that an earlier stage has yet to write."""
        self.recipe = recipe = with_model_folders(recipe, open_any_model)
        self.stand_ins = {
            name: model_folder(one, open_any_model, merges=True) for name, one in (stand_ins or {}).items()
        }
        self.progress, self.stack = Progress(0, recipe.steps), AsyncExitStack()
        with owning_models():
            name = self.stand_ins.get(recipe.model, recipe.model)
            self.checkpoint = open_any_model(name, recipe.backend, recipe.precision)
        self.checkpoint.trains = True
        _check_backend(self.checkpoint, recipe)
        self.cluster = ClusterWorkers(recipe, recipe.cluster, self.stack) if recipe.cluster else None
        check_memory(self.checkpoint, recipe, 0, _MEMORY_ADVICE)
        tokenizer = Tokenizer.load(self.checkpoint.folder)
        self.tokenizer = tokenizer.with_effort() if recipe.rollout.effort else tokenizer
        self.context_length = self.checkpoint.config.context_within(recipe.rollout.context_tokens)
        self.limits = TokenLimits(self.context_length, self.checkpoint.config.vocab_size)

        self.tasks: Sequence[TaskList] = ()
        self._held_out: Sequence[TaskList] = ()
        self.skipped: dict[str, set[int]] = {}
        """For each environment, the tasks that are known to have too long a prompt."""
        self.max_sequence_tokens = 0
        self.sources: Sequence[Source] = ()
        self.engine: RolloutEngine | None = None
        self.scheduler: RolloutScheduler | None = None
        self.held_out: HeldOut | None = None
        self.trainer_turn: Turn = nullcontext

    async def open_tasks(self) -> None:
        """Open and check the data, and set `tasks` and `max_sequence_tokens`. No weights are loaded yet."""

    async def start(self, trainer: Trainer, *, resumes: bool) -> None:
        """Set those of `sources`, `engine`, `scheduler` and `held_out` that this kind of job has.

        If it `resumes`, the critic will come from a checkpoint.
        """

    def plan_evaluation(self, spare_bytes: int) -> int:
        """Return how many of these bytes, which are beside the engine, are to be kept for evaluations."""
        return 0

    @asynccontextmanager
    async def open(self, out: Path | None = None, fork: Fork | None = None) -> AsyncIterator[Self]:
        """Check the tasks, the teachers and the memory. Leaving the context closes all that the job has opened.

        If the run in `out` is a fork or is to be `fork`, its `epochs` count what its parent has trained on.
        """
        async with self.stack:
            if fork and isinstance(self.checkpoint, Checkpoint):
                _check_fork_precision(self.checkpoint.config, fork.parent.record["recipe"].get("precision", "bf16"))
            await self.open_tasks()
            recipe, longest = self.recipe, self.max_sequence_tokens
            advice = f"That is for sequences of {longest:,} tokens; rollout.context_tokens sets a lower limit."
            use = check_memory(self.checkpoint, recipe, longest, advice)
            self.memory_needs, spare, beside_engine, trainer = use
            if not recipe.cluster:  # run.json then records the choice, for a replay.
                self.recipe = recipe = with_trainer(recipe, trainer)
            with owning_models():
                names = {name: self.stand_ins.get(name, name) for name in recipe.frozen_models}
                self.teachers = open_teachers(names, recipe, self.tokenizer, longest)
            if recipe.epochs:
                self._count_steps(fork.carried(self.identity()) if fork else carried_by(out) if out else {})
            self.budgets = None if recipe.cluster else plan_store(recipe, self.teachers, spare)
            if self.budgets:
                on_cpu = kernels.find_device(recipe.device).type == "cpu"
                spare = max(0, spare - self.budgets.device - self.budgets.host * on_cpu)
            reserved = self.plan_evaluation((spare if beside_engine is None else beside_engine) // 3)
            self.kv_cache_bytes = spare // 3 if beside_engine is None else (beside_engine - reserved) * 4 // 5
            is_on_this_host = self.memory_needs and kernels.find_device(recipe.device).type == "cpu"
            self.spare_host_bytes = spare - self.kv_cache_bytes - reserved if is_on_this_host else math.inf
            yield self

    @property
    def epoch_sizes(self) -> list[int]:
        """How many tasks a pass over each environment trains on."""
        return [len(tasks) - len(self.skipped.get(tasks.name, ())) for tasks in self.tasks]

    def held_out_hashes(self) -> dict[str, str]:
        return task_hashes(self._held_out)

    def _count_steps(self, carried: Mapping[str, Any]) -> None:
        done = carried.get("step", 0), carried.get("tasks_done", 0)
        self.recipe = recipe = self.recipe.with_steps_for(sum(self.epoch_sizes), *done)
        self.progress.steps = recipe.steps
        self.cluster = ClusterWorkers(recipe, recipe.cluster, self.stack) if recipe.cluster else None

    def identity(self) -> dict[str, Any]:
        """What run.json records of this job."""
        content = content_hashes(self.recipe, self.checkpoint, self.tokenizer, self.tasks, self.teachers)
        return identity(self.recipe, content)

    async def claim_folder(self, out: Path, fork: Fork | None = None) -> RunFolder:
        """Lock the run's folder, and check that any run in it is this one. A `fork` first fills it."""
        run_identity = self.identity()
        folder = self.stack.enter_context(RunFolder(out, self.recipe, self.tokenizer.fingerprint))
        if fork:
            fork.begin(folder, run_identity)
        if self.cluster and folder.saved_step and folder.final_step < self.recipe.steps:
            folder.check(run_identity)
            folder.read_checksums = await self.cluster.start_ranks()
        folder.claim(run_identity)
        return folder

    async def build_loop(self, folder: RunFolder, listener: Listener, batches: BatchSource | None = None) -> Loop:
        """Load the weights. Without `batches`, the episodes come from the recipe's environments."""
        if self.cluster:
            trainer = await self.cluster.start_trainer(
                self.checkpoint, self.teachers, self.max_sequence_tokens, folder.path.resolve()
            )
        else:
            trainer = self.stack.enter_context(open_trainer(self.recipe, self.budgets))
        await self.start(trainer, resumes=folder.saved_step > 0 and not folder.carried.get("new_critic"))
        schedule = None
        if batches is None:
            batches = await self.stack.enter_async_context(Buffer(self.sources, self.recipe))
            schedule = ScheduleLogs(self.scheduler, folder.path, self.progress) if self.scheduler else None
        listener = self.stack.enter_context(watching(self.recipe, folder.path, listener))
        saver = await self.stack.enter_async_context(Saver(folder, trainer, self.spare_host_bytes))
        return Loop(
            self.recipe,
            batches,
            trainer,
            self.engine,
            await self._start_evaluator(folder, trainer, listener),
            folder,
            saver,
            listener,
            self.progress,
            schedule,
            self.trainer_turn,
        )

    async def _start_evaluator(self, folder: RunFolder, trainer: Trainer, listener: Listener) -> Evaluator | None:
        if self.held_out is None:
            folder.candidate.remove()
            return None
        if folder.keeps_best:
            self.checkpoint.prepare_export()
        evaluator = Evaluator(self.recipe, self.held_out, folder, trainer, listener, partial(self._export, trainer))
        return await self.stack.enter_async_context(evaluator)

    async def save_final(self, loop: Loop) -> None:
        check_links()
        await asyncio.to_thread(loop.folder.save_final, partial(self._export, loop.trainer, None), loop.step)

    def _export(self, trainer: Trainer, saved: Path | None, folder: Path) -> Checksums:
        """Write the trainer's policy, or one that it has `saved`, as a model. Any adapters are also written apart."""
        if saved:
            export_saved(saved, self.checkpoint, self.recipe.lora, folder)
        checksums = {} if saved else trainer.export(folder)
        finish_export(self.tokenizer, folder, has_effort=bool(self.recipe.rollout.effort))
        return checksums


def _check_fork_precision(config: ModelConfig, before: Precision) -> None:
    """A checkpoint holds each fused matrix whole, and 8 bits take some gates out of theirs."""
    if config.precision == before:
        return
    old, new = (
        [weight.parts for weight in LanguageModel(one).weights()] for one in (config.with_precision(before), config)
    )
    if old != new:
        remedy = "To go on from the weights alone, give the checkpoint as `model`, without --from"
        raise InputError(f'this recipe cannot be a fork: this model must keep precision = "{before}". {remedy}')


def _check_backend(checkpoint: BaseCheckpoint, recipe: Recipe) -> None:
    if recipe.lora and checkpoint.adapter:
        raise InputError(
            f"{checkpoint.name} is an adapter, and [lora] needs a whole model. `temper model merge` makes one"
        )
    if isinstance(checkpoint, Checkpoint):
        if recipe.cluster:
            LanguageModel(checkpoint.config).check_divides(recipe.parallel.degrees)
        return
    native_only = {
        "[cluster]": recipe.cluster,
        "store.offload_optimizers": recipe.store.offload_optimizers,
        "engine.routing_replay": recipe.engine.routing_replay,
        'a remote.weights other than "disk"': recipe.remote and recipe.remote.weights != "disk",
    }
    if wanted := [name for name, is_wanted in native_only.items() if is_wanted]:
        raise InputError(f"{checkpoint.name} runs through transformers, and that back end does not have {wanted[0]}")
    log.warning("%s", checkpoint.inexact)
