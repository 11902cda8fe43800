"""How a trainer holds a model's weights: whole, or as `train.sharding` does."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from temper.models.module import Model
from temper.train.optimizer import Trained, trained_weights
from temper.train.ranks import ALONE, Piece, Ranks

Pass = Callable[[], tuple[Tensor, Any]]
"""A model's work on one micro-batch. Only its first result has a gradient."""


class Holding:
    ranks: Ranks = ALONE

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, work: Pass) -> tuple[Tensor, Any]:
        """The weights can be used inside `work`, and in its backward pass."""
        return work()

    def idle(self, passes: int, *, backward: bool) -> None:
        """Keeps step with ranks that have more micro-batches."""

    def trained(self, lr: float) -> dict[str, Trained]:
        return trained_weights(self.model, lr)

    def pieces(self) -> dict[str, Piece]:
        """This rank's share of the trained weights, under their checkpoint names."""
        return {name: Piece(rows, 0) for name, rows in self.model.masters().items()}

    def refresh(self) -> None:
        """Called after the masters have changed."""
        self.model.refresh()
