"""All that can be checked of a job before its weights are loaded."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from temper.api.loading import open_model
from temper.api.methods import Job, Method, Sampled, Supervised
from temper.api.placement import check_placement
from temper.api.teachers import open_teachers, plan_store
from temper.chat.tokenizer import Tokenizer
from temper.envs.protocol import Progress
from temper.models.checkpoint import Checkpoint
from temper.run.memory import check_fits, training_bytes
from temper.run.recipe import Recipe
from temper.run.sources import Numbered
from temper.train.sft import SftConfig
from temper.train.store import Budgets

_MEMORY_ADVICE = "Take a smaller model, or lower critic.layers or trainer.micro_batch_tokens."


class Checked(NamedTuple):
    """A job, as far as it gets without weights."""

    job: Job
    method: Method
    tasks: Sequence[Numbered]
    teachers: Mapping[str, Checkpoint]
    budgets: Budgets | None
    spare_bytes: int
    needs: Mapping[str, int]
    """The bytes of each part, on the device of this machine."""


@asynccontextmanager
async def checked_job(
    recipe: Recipe, stand_ins: Mapping[str, str], sampled: Callable[[Job], Method] = Sampled
) -> AsyncIterator[Checked]:
    checkpoint, what = open_model(stand_ins.get(recipe.model, recipe.model)), f"training {recipe.model}"
    check_placement(recipe)
    check_fits(what, training_bytes(checkpoint.config, recipe), _MEMORY_ADVICE)
    tokenizer = Tokenizer.load(checkpoint.folder)
    async with AsyncExitStack() as stack:
        tokenizer = tokenizer.with_effort() if recipe.rollout.effort else tokenizer
        job = Job(recipe, checkpoint, tokenizer, Progress(0, recipe.steps), stack)
        method: Method = Supervised(job) if isinstance(recipe.algorithm, SftConfig) else sampled(job)
        tasks, longest = await method.open_tasks(unwritten=[Path(final).parent for final in stand_ins])
        advice = f"That is for sequences of {longest:,} tokens; rollout.context_tokens sets a lower limit."
        spare = check_fits(what, needs := training_bytes(checkpoint.config, recipe, longest), advice)
        names = [stand_ins.get(name, name) for name in recipe.frozen_models]
        teachers = open_teachers(names, checkpoint.name, tokenizer, longest)
        budgets = None if recipe.cluster else plan_store(recipe, checkpoint, teachers.values(), spare)
        spare -= min(spare, budgets.device + budgets.host) if budgets else 0
        yield Checked(job, method, tasks, teachers, budgets, spare, needs)
