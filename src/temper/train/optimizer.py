"""AdamW or Muon on fp32 masters, with gradient clipping and a learning-rate schedule."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from temper import kernels
from temper.kernels import Weight
from temper.models.module import Model
from temper.settings import Settings
from temper.train.muon import muon
from temper.train.ranks import ALONE, Piece, Ranks, State
from temper.train.store import Arrangement, TieredStore

Beta = Annotated[float, Field(ge=0, lt=1)]

log = logging.getLogger("temper")


class OptimizerConfig(Settings):
    name: Literal["adamw", "muon"] = "adamw"
    """Muon takes the layers' matrices, and leaves embedding, head, routers and vectors to AdamW."""
    momentum: Beta = 0.95
    """Muon's."""
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    eps: float = Field(1e-8, ge=1e-15, le=1)
    weight_decay: float = Field(0.0, ge=0, le=1)
    """Applies to matrices only."""
    max_grad_norm: float = Field(1.0, gt=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: int = Field(0, ge=0)
    final_lr_share: float = Field(0.1, ge=0, le=1)
    reset_at_push: bool = False
    """Whether the actor's moments start afresh each time that its weights go to the engine."""

    def lr_share(self, step: int, steps: int) -> float:
        """The share of the full rate at `step`, counted from 1, of `steps`."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - self.warmup_steps - 1) / max(1, steps - self.warmup_steps - 1)
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]
        return 1 - (1 - self.final_lr_share) * (1 - left)


class Trained(NamedTuple):
    parameter: Tensor
    lr: float
    maps: Sequence[int] = ()
    """The rows of each linear map in it."""
    total_rows: int | None = None
    """If `parameter` is only this rank's share. Otherwise every rank has all of it, and a part of its gradient."""


def trained_weights(model: Model, lr: float, which: Callable[[Weight], bool] = lambda _: True) -> dict[str, Trained]:
    """Each under the name of its first tensor in a checkpoint, which outlasts changes to the model's code."""
    return {
        next(iter(w.parts)): Trained(w.master, lr, w.maps)
        for w in filter(which, model.weights())
        if w.master is not None
    }


class Optimizer:
    def __init__(
        self,
        owner: str,
        parameters: Mapping[str, Trained],
        config: OptimizerConfig,
        store: TieredStore | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self._owner, self._parameters, self._config, self._ranks = owner, parameters, config, ranks
        shapes = [(1 if self._takes_muon(one) else 2, *one.parameter.shape) for one in parameters.values()]
        self._arrangement = Arrangement([(shape, torch.float32) for shape in shapes])
        self._stored = None
        if store is not None and store.takes_state:
            self._stored = store, store.add(f"the {owner}'s optimizer", self._arrangement.size)
        else:
            self._blob = next(iter(parameters.values())).parameter.new_zeros(self._arrangement.size, dtype=torch.uint8)
        self._updates = torch.zeros((), dtype=torch.int64)

    def prefetch(self) -> None:
        if self._stored:
            self._stored[0].prefetch(self._stored[1])

    def reset(self) -> None:
        self._updates.zero_()
        with self._held() as blob:
            blob.zero_()

    def step(self, lr_share: float) -> float:
        """Apply the gradients and zero them. Returns their norm before clipping; if it is not finite, none apply."""
        config, norm = self._config, self._norm()
        if not math.isfinite(norm):
            log.warning("The %s's gradient is not finite, so this update is skipped.", self._owner)
            for one in self._parameters.values():
                _grad(one.parameter).zero_()
            return norm
        self._updates += 1
        clip = config.max_grad_norm / max(norm, config.max_grad_norm)
        with self._held() as blob:
            for one, moments in zip(self._parameters.values(), self._arrangement.views(blob), strict=True):
                self._update(one, moments, one.lr * lr_share, clip)
        return norm

    def _norm(self) -> float:
        ranks, squares = self._ranks, 0.0
        for one in self._parameters.values():
            grad = _grad(one.parameter) if one.total_rows else ranks.add_up(_grad(one.parameter))
            squares += kernels.on(grad).sum_of_squares(grad) if len(grad) and (one.total_rows or ranks.rank == 0) else 0
        return math.sqrt(ranks.add_up(grad.new_tensor(squares, dtype=torch.float64)))

    def _update(self, one: Trained, moments: Tensor, lr: float, clip: float) -> None:
        config, tensor = self._config, one.parameter
        decay = config.weight_decay if tensor.dim() > 1 else 0.0
        if self._takes_muon(one):
            state = tensor.detach(), _grad(tensor).mul_(clip), moments[0]
            muon(*state, one.maps, lr=lr, momentum=config.momentum, weight_decay=decay, ranks=self._ranks)
        if self._takes_muon(one) or not len(tensor):
            return
        kernels.on(tensor).adamw(
            tensor,
            _grad(tensor),
            moments,
            step=int(self._updates),
            lr=lr,
            betas=config.betas,
            eps=config.eps,
            weight_decay=decay,
            grad_scale=clip,
        )

    def state(self) -> State:
        blob = self._stored[0].in_place(self._stored[1]) if self._stored else self._blob
        state: dict[str, Tensor | Piece] = {"updates": self._updates}
        for (name, one), moments in zip(self._parameters.items(), self._arrangement.views(blob), strict=True):
            for dim, (kind, tensor) in enumerate((("weights", one.parameter.detach()), ("moments", moments))):
                own = Piece(tensor, self._ranks.rows(one.total_rows).start, dim) if one.total_rows else tensor
                state[f"{kind}/{name}"] = own
        return state

    @contextmanager
    def _held(self) -> Iterator[Tensor]:
        with self._stored[0].hold(self._stored[1]) if self._stored else nullcontext(self._blob) as blob:
            yield blob

    def _takes_muon(self, one: Trained) -> bool:
        return self._config.name == "muon" and bool(one.maps)


def _grad(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
