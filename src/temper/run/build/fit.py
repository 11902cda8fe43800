"""Checks, before any weights load, that a run fits this machine or its cluster's ranks."""

import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

from temper import kernels
from temper.algorithms.base import RlConfig
from temper.engine.cache_layout import CacheLayout
from temper.machine import available_memory, gigabytes
from temper.models.checkpoint import Checkpoint
from temper.models.files import BaseCheckpoint
from temper.parallel.config import Degrees
from temper.recipe.cluster import ClusterConfig
from temper.recipe.schema import Recipe
from temper.run.build.degrees import USABLE, TrainerFit, describe
from temper.run.build.engine_size import EngineFit
from temper.run.build.memory import (
    ENGINE,
    TEACHER,
    EngineRank,
    TrainerMemory,
    check_fits,
    least_cache,
    transformers_bytes,
)
from temper.run.build.teachers import in_store
from temper.train.config import TrainerConfig

log = logging.getLogger("temper")


class MemoryUse(NamedTuple):
    needs: dict[str, int]
    spare_beside_trainer: int
    spare_beside_engine: int | None
    """None unless the engine has a device of its own."""
    trainer: TrainerConfig
    """The recipe's, with the planner's choice of recomputation and of the micro-batches' size."""


def check_memory(checkpoint: BaseCheckpoint, recipe: Recipe, longest: int, advice: str) -> MemoryUse:
    """Whether a run fits this machine. `lay_out_ranks` checks those on other machines, or on GPUs of their own."""
    device = None if recipe.cluster and recipe.cluster.address else kernels.find_device(recipe.device)
    if device is None or (recipe.cluster and device.type == "cuda"):
        return MemoryUse({}, available_memory(), None, recipe.trainer)
    gpu, free, job = device.type == "cuda", kernels.free_memory(device), f"training {recipe.model}"
    job += f" on {device}" if gpu else ""
    engines = _engine_bytes(checkpoint, recipe, longest, gpu=gpu)
    other = kernels.find_device(recipe.engine_device) if _has_engines(recipe) else device
    room, config = free - engines * (other == device), recipe.trainer
    if isinstance(checkpoint, Checkpoint):
        ranks, memory = (
            recipe.cluster.trainers if recipe.cluster else 1,
            TrainerMemory(checkpoint.config, recipe, gpu=gpu),
        )
        fit = TrainerFit(memory, ranks, longest, room // ranks)
        trainer, config = {name: ranks * size for name, size in fit.parts.items()}, fit.trainer
        advice = fit.advice(more_ranks=False) if recipe.cluster and not fit.fits else advice
    else:
        for config in (recipe.trainer, recipe.trainer.saving_memory()):
            changed = recipe.model_copy(update={"trainer": config})
            trainer = transformers_bytes(checkpoint.config, _parameters(checkpoint), changed, longest, 2 if gpu else 4)
            if sum(trainer.values()) <= room:
                break
    needs = trainer | ({ENGINE: engines} if _has_engines(recipe) else {})
    if gpu and engines and isinstance(checkpoint, Checkpoint) and recipe.engine_has_process(gpu=True):
        advice += " With engine.process = false, the engine needs no CUDA context of its own, and no room for a push."
    if other == device:
        return MemoryUse(needs, check_fits(job, needs, advice, free), None, config)
    spare = check_fits(f"the engine on {other}", {ENGINE: engines}, free=kernels.free_memory(other))
    return MemoryUse(needs, check_fits(job, trainer, advice, free), spare, config)


def with_trainer(recipe: Recipe, trainer: TrainerConfig) -> Recipe:
    """The recipe with the planner's `[trainer]` table. A change is logged."""
    if trainer.token_budget != recipe.trainer.token_budget:
        log.info("The GPU has room for trainer.micro_batch_tokens = %d.", trainer.token_budget)
    if trainer.activation_checkpointing != recipe.trainer.activation_checkpointing:
        log.info("The trainer recomputes activations in every backward pass, since it would not fit otherwise.")
    return recipe.model_copy(update={"trainer": trainer})


class RankLayout(NamedTuple):
    degrees: Degrees
    spare_bytes: int
    """What each rank has left for its store."""
    recipe: Recipe
    """With the planner's choices for the trainer, and of the engines' size."""


def lay_out_ranks(
    checkpoint: Checkpoint, recipe: Recipe, teachers: Mapping[str, BaseCheckpoint], longest: int, free: int
) -> RankLayout:
    """Chooses and logs the layout of a cluster, whose poorest trainer rank has `free` bytes to itself."""
    assert recipe.cluster is not None
    cluster, gpu = recipe.cluster, recipe.device == "cuda"
    are_native = all(isinstance(teacher, Checkpoint) for teacher in teachers.values())
    stored = [teacher.config for teacher in in_store(recipe, teachers, cluster.trainers).values()]
    memory, usable = TrainerMemory(checkpoint.config, recipe, stored, gpu=gpu), int(free * (USABLE if gpu else 1))

    def fit_beside(engine: int) -> TrainerFit:
        return TrainerFit(memory, cluster.trainers, longest, usable - engine, divides_tokens=are_native)

    if gpu and _has_engines(recipe):  # Ray may put an engine's rank on any GPU, so it must fit one like the trainer's.
        engine_free = int(free / cluster.trainer_gpus * cluster.engine_gpus)
        cluster = _size_engines(EngineFit(checkpoint.config, recipe, longest, engine_free, fit_beside))
        recipe = recipe.model_copy(update={"cluster": cluster})
    shares_machine, beside = not gpu and cluster.address is None, 0
    if shares_machine:
        beside = _engine_bytes(checkpoint, recipe, longest, gpu=False) // cluster.trainers
    elif recipe.colocates:
        beside = EngineRank.of(checkpoint.config, recipe, cluster.engine_size).weights
    fit = fit_beside(beside)
    needs, layout = fit.parts | ({ENGINE: beside} if beside else {}), describe(fit.degrees)
    job = f"with {layout} and sequences of {longest:,} tokens, each trainer rank"
    spare = check_fits(job, needs, "" if fit.fits else fit.advice(more_ranks=not shares_machine), usable)
    if cluster.trainers > 1:
        sizes = gigabytes(sum(needs.values())), gigabytes(usable)
        log.info("The %d trainer ranks take %s. Each needs about %s of %s.", cluster.trainers, layout, *sizes)
    return RankLayout(fit.degrees, spare + needs.get(TEACHER, 0), with_trainer(recipe, fit.trainer))


def _size_engines(fit: EngineFit) -> ClusterConfig:
    cluster, advice = fit.choose(), "Lower rollout.context_tokens."
    if is_given := cluster == fit.recipe.cluster:
        advice = (
            "Raise cluster.engine_devices, leave it out for the planner to choose, or lower rollout.context_tokens."
        )
    job = f"with cluster.engine_devices = {cluster.engine_size}, each rank of an engine"
    check_fits(job, fit.least(fit.rank(cluster.engine_size)), advice, fit.free)
    if not is_given and cluster.engine_size > 1:
        choice = f"cluster.engine_devices = {cluster.engine_size}, cluster.engines = {cluster.engines}"
        log.info("An engine does not fit one GPU, so the run takes %s.", choice)
    return cluster


def _engine_bytes(checkpoint: BaseCheckpoint, recipe: Recipe, longest: int, *, gpu: bool) -> int:
    """The sum over the engine ranks that share one memory, each with the least cache that will do."""
    if not _has_engines(recipe):
        return 0
    cluster = recipe.cluster
    if isinstance(checkpoint, Checkpoint):
        devices = cluster.engine_size if cluster else recipe.local_engine_devices
        rank = EngineRank.of(checkpoint.config, recipe, devices, math.inf if gpu else None)
        weights = rank.weights + rank.staging + rank.context
    else:
        weights = 0 if recipe.engine_shares_base else (2 if gpu else 4) * _parameters(checkpoint)
    cache = CacheLayout.of(checkpoint.config, recipe.engine).bytes(least_cache(recipe, longest))
    return (1 if gpu else recipe.engine_ranks) * (weights + cache)


def _has_engines(recipe: Recipe) -> bool:
    return isinstance(recipe.algorithm, RlConfig) and recipe.remote is None


def _parameters(checkpoint: BaseCheckpoint) -> int:
    from temper.models.hf.checkpoint import HfCheckpoint  # transformers takes seconds to import.

    assert isinstance(checkpoint, HfCheckpoint)
    return checkpoint.parameters
