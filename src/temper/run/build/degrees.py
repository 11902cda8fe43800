"""Chooses the degrees that `[parallel]` leaves out, recomputation and the micro-batches, or finds what would fit."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

from temper.models.lora import LoraConfig
from temper.parallel.config import Degrees, ParallelConfig
from temper.run.build.memory import TrainerMemory
from temper.train.config import TrainerConfig

USABLE = 0.9
"""The share of a device's memory that a plan fills. The rest is for NCCL's buffers and for fragmentation."""
_MAX_RANKS, _NODE, _LEAST_TOKENS = 4096, 8, 256
_GPU_BUDGETS = 16_384, 8192, 4096
"""Tokens in a micro-batch. With larger ones, a step has fewer launches, and FSDP2 gathers the weights less often."""


@dataclass(frozen=True)
class TrainerFit:
    """Whether and how the trainer fits on so many ranks, each with `room` bytes."""

    memory: TrainerMemory
    ranks: int
    longest: int
    room: int
    divides_tokens: bool = True
    """False if a teacher runs through transformers, which needs whole sequences."""

    @cached_property
    def degrees(self) -> Degrees:
        """The least division that fits: the least `tensor`, with that the least `context`, and then `expert`.

        If none fits, it is the one that comes nearest.
        """
        return self._settled._least_that_fits or min(self._candidates(), key=self._total)

    @property
    def trainer(self) -> TrainerConfig:
        """The recipe's `[trainer]`, with the choices that it leaves open.

        An `activation_checkpointing` of "auto" becomes true if only that makes it fit.
        """
        return self._grown.memory.recipe.trainer

    @property
    def parts(self) -> dict[str, int]:
        return self._grown.memory.of_rank(self.ranks, self.longest, self.degrees)

    @property
    def fits(self) -> bool:
        return self._settled._least_that_fits is not None

    @cached_property
    def _settled(self) -> Self:
        if self._least_that_fits:
            return self
        recomputing = self._with(trainer=self.memory.recipe.trainer.saving_memory())
        return recomputing if recomputing._least_that_fits else self

    @cached_property
    def _grown(self) -> Self:
        """On a GPU, larger micro-batches may take a third of what is spare. The KV cache and teachers need the rest.

        The longest sequence does not count, so that a replay, whose longest is shorter, makes the same choice.
        """
        least, trainer = self._settled, self._settled.memory.recipe.trainer
        if trainer.micro_batch_tokens or not (self.memory.gpu and self.fits):
            return least
        sizes = *_GPU_BUDGETS, trainer.token_budget
        fits = [least._with(trainer=trainer.model_copy(update={"micro_batch_tokens": tokens})) for tokens in sizes]
        needs = [replace(fit, longest=0)._total(self.degrees) for fit in fits]
        most = needs[-1] + (self.room - needs[-1]) // 3
        return next(fit for fit, size in zip(fits, needs, strict=True) if size <= most)

    @cached_property
    def _least_that_fits(self) -> Degrees | None:
        return next((degrees for degrees in self._candidates() if self._total(degrees) <= self.room), None)

    def advice(self, *, more_ranks: bool = True) -> str:
        """Names each single change that would make it fit. Without `more_ranks`, ranks share one machine's memory."""
        changes = list(self._helpful_changes(more_ranks))
        if not changes:
            return "No single change would make it fit: combine more memory, [lora] and a shorter context."
        return f"It would fit with {'any one of these: ' * (len(changes) > 1)}{'; '.join(changes)}."

    def _helpful_changes(self, more_ranks: bool) -> Iterator[str]:
        recipe = self.memory.recipe
        if recipe.parallel != ParallelConfig() and (free := self._with(parallel=ParallelConfig())).fits:
            yield describe(free.degrees)
        if more_ranks and (more := self.with_enough_ranks()):
            yield f"cluster.trainers = {more.ranks}"
        if self._with(trainer=recipe.trainer.model_copy(update={"activation_checkpointing": True})).fits:
            yield "trainer.activation_checkpointing = true"
        for tokens in _halves(recipe.trainer.token_budget):
            if self._with(trainer=recipe.trainer.model_copy(update={"micro_batch_tokens": tokens})).fits:
                yield f"trainer.micro_batch_tokens = {tokens}"
                break
        if tokens := next((tokens for tokens in _halves(self.longest) if replace(self, longest=tokens).fits), 0):
            yield f"rollout.context_tokens = {tokens}"
        if self._with(store=recipe.store.model_copy(update={"offload_optimizers": True})).fits:
            yield "store.offload_optimizers = true"
        with_lora = recipe.model_copy(update={"lora": recipe.lora or LoraConfig()})
        memory = TrainerMemory(self.memory.model, with_lora, self.memory.teachers, gpu=self.memory.gpu)
        if replace(self, memory=memory).fits:
            yield "a [lora] table"

    def _with(self, **tables: Any) -> Self:
        """The same under other tables of the recipe, which must leave the weights as they are."""
        memory = copy(self.memory)
        memory.recipe = memory.recipe.model_copy(update=tables)
        return replace(self, memory=memory)

    def with_enough_ranks(self) -> Self | None:
        """Tries 2 and 4 ranks, and then whole nodes."""
        counts = [count for count in (2, 4, *range(_NODE, _MAX_RANKS + 1, _NODE)) if count > self.ranks]
        if not replace(self, ranks=_MAX_RANKS)._with(parallel=ParallelConfig()).fits:
            return None
        return next((more for count in counts if (more := replace(self, ranks=count)).fits), None)

    def _total(self, degrees: Degrees) -> int:
        return sum(self.memory.of_rank(self.ranks, self.longest, degrees).values())

    def _candidates(self) -> Iterator[Degrees]:
        """Every valid layout with the recipe's own degrees, the least divided first."""
        given, divisors = self.memory.recipe.parallel, [n for n in range(1, self.ranks + 1) if self.ranks % n == 0]
        contexts = divisors if self.divides_tokens else [1]
        tensors = [n for n in contexts if n <= _NODE and self.memory.projection_rows % n == 0]
        experts = [n for n in divisors if self.memory.experts % n == 0]
        choices = zip((given.tensor, given.context, given.expert), (tensors, contexts, experts), strict=True)
        for tensor, context, expert in product(*([own] if own else options for own, options in choices)):
            if self.ranks % (tensor * context) == 0 and self.ranks % expert == 0:
                yield Degrees(expert, context, tensor)


def describe(degrees: Degrees) -> str:
    return ", ".join(f"parallel.{name} = {size}" for name, size in degrees._asdict().items())


def _halves(tokens: int) -> list[int]:
    """The powers of two below it, from the largest."""
    return [1 << power for power in reversed(range((tokens - 1).bit_length())) if 1 << power >= _LEAST_TOKENS]
