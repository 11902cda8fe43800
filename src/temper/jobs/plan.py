"""`plan`: an estimate of a run, before it is made."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from temper.algorithms.sft import SftConfig
from temper.chat.conversation import Conversation
from temper.chat.tokenizer import Tokenizer
from temper.envs.config import EnvConfig
from temper.envs.load import open_env
from temper.envs.protocol import Progress
from temper.errors import InputError
from temper.files import StrPath
from temper.jobs.model import open_config
from temper.machine import gigabytes
from temper.models.config import ModelConfig
from temper.models.tensors import read_json
from temper.plan.flops import ModelFlops
from temper.plan.hardware import PRESETS, Hardware, read_hardware
from temper.plan.layout import PlannedRun, WorkerLayout
from temper.plan.measure import measure
from temper.plan.planner import LayoutEstimate, Planner
from temper.plan.workload import Workload
from temper.recipe.load import load_recipe, overridden
from temper.recipe.schema import Recipe
from temper.run.build.models import open_model
from temper.run.event_loop import run_to_end
from temper.schedule.traces import FILE_NAME, Sample, Trace, load_samples
from temper.settings import validated

Table = Mapping[str, Any]

ESTIMATE = "This is an estimate, from a simulation of the run on the hardware's figures."
MAX_SIMULATED_EPISODES = 200_000
_STAND_IN_ENV = {"data": "prompts.jsonl", "reward": "exact"}
_FIGURES = {"memory_gb", "tflops", "bandwidth_gb_s"}
_PROMPTS, _MAX_ENGINE_DEVICES = 256, 1024

log = logging.getLogger("temper")


@dataclass(frozen=True)
class PlanResult:
    estimates: list[LayoutEstimate]
    """The estimate for the layout that was asked for, or else for the best few, the best first."""
    own: LayoutEstimate | None
    """After a search, the estimate for the recipe's own layout, if the hardware has the devices for it."""
    hardware: Hardware
    notes: list[str]

    @property
    def best(self) -> LayoutEstimate:
        return self.estimates[0]


def plan(
    source: StrPath,
    overrides: Sequence[str] = (),
    *,
    workload: Table | Sequence[Trace] | None = None,
    hardware: StrPath | Table | Hardware | None = None,
    layout: Table | None = None,
    steps: range | None = None,
) -> PlanResult:
    """`source` is a model or its config, a recipe, or a run's folder. `overrides` are a recipe's.

    `workload` has the keys of `Workload`, or lists episodes. `hardware` is a preset, a file or a table, in which
    "base" names either; by default this machine is measured. Without a `layout`, the best is searched for. `steps`,
    counted from 0, are those to average over in place of the steady state.
    """
    path, notes = Path(source).expanduser(), [ESTIMATE]
    is_run, is_recipe = (path / "run.json").is_file(), path.suffix == ".toml"
    if (path / "stages").is_dir():
        raise InputError(f"{path} is the folder of a recipe with stages. Give one of those in {path / 'stages'}")
    recipe = load_recipe(path, overrides) if is_recipe else _recipe_of(source, is_run, overrides)
    if isinstance(recipe.algorithm, SftConfig):
        raise InputError("sft samples nothing, so there is no rollout to plan")
    if steps is not None and not 0 <= steps.start < steps.stop <= MAX_SIMULATED_EPISODES // recipe.batch_size:
        raise InputError(f"steps must be a range from 0 or later, of {MAX_SIMULATED_EPISODES:,} episodes at most")
    asked = validated(WorkerLayout, **{**layout, "colocate": recipe.colocates}) if layout else None
    model = open_config(recipe.model).config.with_precision(recipe.precision)
    if workload is not None and not isinstance(workload, Mapping):
        samples = [validated(Sample, traces=workload)]
    elif is_run and not workload:
        samples = list(load_samples(path / FILE_NAME).values())
    else:
        samples = _samples(recipe, model, workload or {}, is_recipe, notes)
    longest = max(turn.length for sample in samples for trace in sample.traces for turn in trace.turns)
    run = PlannedRun(model, recipe, _hardware(hardware, model, asked), longest, _teachers(recipe))
    planner, own = Planner(run, samples), _own_layout(run) if is_run or is_recipe else None
    estimates = [planner.estimate(asked, steps)] if asked else planner.search(steps)
    if not estimates:
        raise InputError(_too_small(run))
    has_own = own is not None and not asked and own.devices <= run.hardware.devices
    own_estimate = planner.estimate(own, steps) if own and has_own else None
    notes += _caveats(run, estimates[0])
    if own_estimate and own_estimate.layout != estimates[0].layout:
        notes += [f"In the recipe's own layout: {note}" for note in _misfits(run, own_estimate)]
    return PlanResult(estimates, own_estimate, run.hardware, notes)


def _recipe_of(source: StrPath, is_run: bool, overrides: Sequence[str]) -> Recipe:
    """A run's environments are known by their traces, so their files need not be here."""
    table: dict[str, Any] = {"model": str(source), "env": [dict(_STAND_IN_ENV)]}
    if is_run:
        folder = Path(source).expanduser()
        if not isinstance(stored := read_json(folder / "run.json").get("recipe"), dict):
            raise InputError(f"{folder / 'run.json'} holds no recipe")
        envs = [_STAND_IN_ENV | {key: env.get(key) for key in ("name", "teacher")} for env in stored.get("env", ())]
        table = stored | {"env": envs} | ({"model": str(folder / "final")} if (folder / "final").is_dir() else {})
    return validated(Recipe, **overridden(table, overrides))


def _samples(recipe: Recipe, model: ModelConfig, given: Table, has_envs: bool, notes: list[str]) -> list[Sample]:
    samples, rollout, context = [], recipe.rollout, model.context_within(recipe.rollout.context_tokens)
    for env in recipe.env:
        known: dict[str, Any] = {"output_tokens": rollout.longest_turn} if has_envs else {}
        has_prompts = has_envs and env.is_one_turn
        if has_prompts and "prompt_tokens" not in given:
            known["prompt_tokens"] = run_to_end(_mean_prompt(recipe, env))
        workload = validated(Workload, **known | dict(given))
        if workload.prompt_tokens >= context:
            raise InputError(f"a prompt of {workload.prompt_tokens:,} tokens fills the context of {context:,}")
        samples.append(workload.sample(context, rollout.max_turns, env.weight))
        assumed = ["output_tokens"] if has_prompts else ["prompt_tokens", "output_tokens", "turns", "tool_seconds"]
        guessed = [key for key in assumed if key not in given]
        if guessed:
            figures = ", ".join(f"{key} = {getattr(workload, key):g}" for key in guessed)
            notes.append(f"Assumed{f' for {env.name}' * has_envs}: {figures}. A run's folder has measured figures.")
    return samples


async def _mean_prompt(recipe: Recipe, env: EnvConfig) -> int:
    checkpoint = open_model(recipe.model)
    tokenizer, options = Tokenizer.load(checkpoint.folder), recipe.rollout.template_options
    conversation = partial(Conversation, tokenizer, None, options, checkpoint.config.context_length)
    async with open_env(env, Progress()) as (tasks, _):
        lengths = [len(conversation().open(one)) for _, one in tasks.known_prompts(_PROMPTS)]
    return max(1, round(fmean(lengths or [1])))


def _teachers(recipe: Recipe) -> tuple[ModelFlops, ...]:
    """The frozen models that read one episode: its teacher, taken to be the largest, and any reference model."""
    teachers = [ModelFlops(open_config(name).config) for name in {env.teacher for env in recipe.env if env.teacher}]
    largest = sorted(teachers, key=lambda work: work.parameters)[-1:]
    return (*largest, *([ModelFlops(open_config(recipe.reference).config)] if recipe.reference else []))


def _hardware(given: StrPath | Table | Hardware | None, model: ModelConfig, layout: WorkerLayout | None) -> Hardware:
    if isinstance(given, Hardware):
        return given
    table = dict(given) if isinstance(given, Mapping) else {"base": given}
    base = table.pop("base", None)
    if str(base) in PRESETS:
        table = PRESETS[str(base)].model_dump() | ({"devices": layout.devices} if layout else {}) | table
    elif base is not None:
        return read_hardware(Path(base), table)
    elif not table.keys() >= _FIGURES:
        validated(Hardware, **dict.fromkeys(_FIGURES, 1) | table)
        log.info("Measuring this machine, which should be otherwise idle.")
        table = measure(model).model_dump() | table
    return validated(Hardware, **table)


def _own_layout(run: PlannedRun) -> WorkerLayout | None:
    if run.recipe.remote:
        return None
    if cluster := run.cluster():
        rank, engine_rank = (cluster.trainer_cpus, cluster.engine_cpus) if run.hardware.cpu else (1, 1)
        return WorkerLayout(
            trainers=cluster.trainers,
            trainer_devices=rank,
            engines=cluster.engines,
            engine_devices=cluster.engine_size * (rank if cluster.colocate else engine_rank),
            colocate=cluster.colocate,
        )
    cores_here = min(run.hardware.devices, run.hardware.node_devices)
    if run.hardware.cpu:
        return WorkerLayout(one_process=True, engine_devices=cores_here)
    return WorkerLayout(one_process=run.recipe.engine.device in ("auto", run.recipe.device))


def _too_small(run: PlannedRun) -> str:
    """No layout has room for an engine and one trainer rank."""
    run.check(WorkerLayout(trainers=0, engine_devices=math.lcm(*(size or 1 for _, size in run.recipe.engine.parallel))))
    problem = (
        f"no layout fits on {run.hardware.devices:,} devices with {gigabytes(run.room(run.hardware.devices))} in all"
    )
    if not (sizes := run.engine_sizes(_MAX_ENGINE_DEVICES)):
        return f"{problem}. {_engine_advice(run)}"
    fit = run.trainer_fit(WorkerLayout(engine_devices=sizes[0], colocate=run.recipe.colocates))
    enough = fit if run.takes(1) and fit.fits else fit.with_enough_ranks()
    trainer = f"the trainer {enough.ranks:,}" if enough else "the trainer fits on no number of them"
    together = "" if run.recipe.colocates else ", or set cluster.colocate = true so that the two share them"
    return f"{problem}: an engine needs {sizes[0]:,} devices, and {trainer}. Give more --devices{together}"


def _engine_advice(run: PlannedRun) -> str:
    if sizes := run.engine_sizes(_MAX_ENGINE_DEVICES):
        return f"Without the trainer beside it, an engine fits on {sizes[0]:,} devices or more."
    return f"An engine has no room for a sequence of {run.longest:,} tokens on any number of them."


def _misfits(run: PlannedRun, estimate: LayoutEstimate) -> Iterator[str]:
    if (memory := estimate.trainer_memory) and not memory.fits:
        advice = run.trainer_fit(estimate.layout).advice()
        yield f"The trainer does not fit: it needs {gigabytes(memory.total)} of {gigabytes(memory.available)}. {advice}"
    if not estimate.engine_memory.fits:
        yield f"An engine does not fit in its devices' memory. {_engine_advice(run)}"


def _caveats(run: PlannedRun, best: LayoutEstimate) -> list[str]:
    notes = list(_misfits(run, best))
    if run.trainer_choice(best.layout)[1].activation_checkpointing != run.recipe.trainer.activation_checkpointing:
        notes.append("The trainer fits only by recomputing activations in every pass. A run turns that on by itself.")
    if offloaded := run.offloaded_bytes(best.layout):
        notes.append(f"Each trainer rank keeps {gigabytes(offloaded)} of moments in host memory or on disk.")
    if not run.hardware.cpu:
        notes.append("No run on GPUs has been compared with such an estimate, and the efficiencies are assumptions.")
    return notes
