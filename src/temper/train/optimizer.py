"""AdamW or Muon on fp32 masters, with gradient clipping and a learning-rate schedule."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from temper import kernels
from temper.kernels import Role, Weight
from temper.models.base import Model
from temper.parallel.ranks import ONE_RANK, Ranks, Shard, State, is_sharded, local
from temper.settings import Settings
from temper.train.fsdp import shard_rows
from temper.train.moments import WHOLE, Moments, OffloadedMoments
from temper.train.muon import RowSharding, muon
from temper.train.store import TieredStore

Beta = Annotated[float, Field(ge=0, lt=1)]

log = logging.getLogger("temper")


class OptimizerConfig(Settings):
    """The optimizer of the actor and of the critic. Their learning rates are in `[algorithm]` and `[critic]`."""

    name: Literal["adamw", "muon"] = "adamw"
    """The optimizer. Muon takes the layers' matrices, and leaves embeddings, routers and vectors to AdamW."""
    momentum: Beta = 0.95
    """Muon's momentum."""
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    """AdamW's decay rates for its first and second moments."""
    eps: float = Field(1e-8, ge=1e-15, le=1)
    """The constant that AdamW adds to its denominator."""
    weight_decay: float = Field(0.0, ge=0, le=1)
    """Decoupled weight decay, which applies to matrices only."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is clipped to this global norm."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """The number of first steps over which the learning rate rises linearly."""
    final_lr_share: float = Field(0.1, ge=0, le=1)
    """The share of the full learning rate at which a linear or cosine schedule ends."""
    reset_at_push: bool = False
    """Whether the actor's moments start afresh each time that its weights go to the engine."""

    def lr_share(self, step: int, steps: int) -> float:
        """Returns the share of the full learning rate at `step`, which counts from 1 to `steps`."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - self.warmup_steps - 1) / max(1, steps - self.warmup_steps - 1)
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]
        return 1 - (1 - self.final_lr_share) * (1 - left)


def default_lr(parameters: int) -> float:
    """2e-5 learns at 135M parameters and SAO used 1e-6 at 30B. This is the power law through both.

    It stops at what a tiny model bears for 1,000 steps: see docs/explanation/study.md.
    """
    return min(2e-4, max(1e-6, 2e-5 * float((135e6 / parameters) ** 0.555)))


class ParamGroup(NamedTuple):
    parameter: Tensor
    """A DTensor if FSDP2 shards it. Otherwise every rank has all of it, and a part of its gradient."""
    lr: float
    maps: Sequence[int] = ()
    """The number of rows of each linear map in the parameter, which Muon orthogonalises separately."""
    ranks: Ranks = ONE_RANK
    """The ranks among which expert or tensor parallelism divides the weight. `parameter` is this rank's part."""


def param_groups(model: Model, lr: float, which: Callable[[Weight], bool] = lambda _: True) -> dict[str, ParamGroup]:
    """The model's trained weights, each under its name in a checkpoint."""
    trained = [weight for weight in model.weights() if weight.role is Role.TRAINED and which(weight)]
    return {
        weight.name: ParamGroup(weight.master, lr, weight.maps, weight.ranks)
        for weight in trained
        if weight.master is not None
    }


class Optimizer:
    def __init__(
        self,
        owner: str,
        groups: Mapping[str, ParamGroup],
        config: OptimizerConfig,
        store: TieredStore | None = None,
        ranks: Ranks = ONE_RANK,
    ) -> None:
        self._owner, self._groups, self.config, self._ranks = owner, groups, config, ranks
        shapes = [(1 if self._takes_muon(group) else 2, local(group.parameter).numel()) for group in groups.values()]
        device = next(iter(groups.values())).parameter.device
        self._moments = (
            OffloadedMoments(shapes, device, store, f"the {owner}'s optimizer")
            if store and store.takes_state
            else Moments(shapes, device)
        )
        self._updates = torch.zeros((), dtype=torch.int64)

    def reset(self) -> None:
        self._updates.zero_()
        for index in range(len(self._groups)):
            for piece in self._moments.pieces(index):
                with self._moments.hold(index, piece) as moments:
                    moments.zero_()

    def step(self, lr_share: float) -> float:
        """Applies the gradients, unless their norm is not finite, and frees them. Returns the norm before clipping."""
        grads = [self._take_grad(group.parameter) for group in self._groups.values()]
        norm = self._norm(grads)
        if not math.isfinite(norm):
            log.warning("The %s's gradient is not finite, so this update is skipped.", self._owner)
            return norm
        self._updates += 1
        clip = self.config.max_grad_norm / max(norm, self.config.max_grad_norm)
        for index, (group, grad) in enumerate(zip(self._groups.values(), grads, strict=True)):
            update = self._muon if self._takes_muon(group) else self._adamw
            update(index, group, grad, group.lr * lr_share, clip)
        return norm

    def _take_grad(self, parameter: Tensor) -> Tensor:
        """Returns this rank's rows of the whole batch's gradient. FSDP2 has already reduced a sharded one."""
        grad = torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad)
        parameter.grad = None
        return grad if is_sharded(parameter) else self._ranks.all_reduce(grad)

    def _norm(self, grads: Sequence[Tensor]) -> float:
        pairs, is_first = zip(self._groups.values(), grads, strict=True), self._ranks.rank == 0
        own = [grad for group, grad in pairs if len(grad) and (is_sharded(group.parameter) or is_first)]
        squares = kernels.on(grads[0]).sum_of_squares(own)
        return math.sqrt(self._ranks.all_reduce(grads[0].new_tensor(squares, dtype=torch.float64)))

    def _adamw(self, index: int, group: ParamGroup, grad: Tensor, lr: float, clip: float) -> None:
        config, weight = self.config, local(group.parameter)
        for piece in self._moments.pieces(index) if len(weight) else ():
            with self._moments.hold(index, piece) as moments:
                kernels.on(weight).adamw(
                    weight.view(-1)[piece],
                    grad.view(-1)[piece],
                    moments,
                    step=int(self._updates),
                    lr=lr,
                    betas=config.betas,
                    eps=config.eps,
                    weight_decay=self._decay(weight),
                    grad_scale=clip,
                )
        # Torch cannot see the kernel's write, and a weight's packed copy is renewed by this count.
        torch.autograd.graph.increment_version(weight)

    def _muon(self, index: int, group: ParamGroup, grad: Tensor, lr: float, clip: float) -> None:
        weight, sharding = local(group.parameter), RowSharding(Ranks.sharing(group.parameter), group.ranks)
        momentum, decay = self.config.momentum, self._decay(weight)
        with self._moments.hold(index, WHOLE) as velocity:
            state = weight, grad.mul_(clip), velocity.view(weight.shape)
            muon(*state, group.maps, lr=lr, momentum=momentum, weight_decay=decay, sharding=sharding)

    def state(self) -> State:
        state: dict[str, Tensor | Shard] = {"updates": self._updates}
        for (name, group), flat in zip(self._groups.items(), self._moments.tensors(), strict=True):
            weight, start = local(group.parameter), shard_rows(group.parameter, group.ranks).start
            for dim, (kind, tensor) in enumerate(
                (("weights", weight), ("moments", flat.view(len(flat), *weight.shape)))
            ):
                state[f"{kind}/{name}"] = Shard(tensor, start, dim) if is_sharded(group.parameter) else tensor
        return state

    def _decay(self, weight: Tensor) -> float:
        return self.config.weight_decay if weight.dim() > 1 else 0.0

    def _takes_muon(self, group: ParamGroup) -> bool:
        return self.config.name == "muon" and bool(group.maps)
