"""Supervised fine-tuning: the negative log-likelihood of each action token."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from temper.episode import Episode, Traces
from temper.errors import InputError
from temper.kernels import RouterBias
from temper.settings import Settings
from temper.train.actor import Actor, Scores, TokenLoss
from temper.train.packing import Batch
from temper.train.protocol import Metrics


class SftConfig(Settings):
    name: Literal["sft"] = "sft"
    lr: float | None = Field(None, gt=0, le=1)
    """By default 10 times SAO's."""
    min_reward: float = 1.0
    """Which stored episodes count as successful."""
    router_bias_rate: float = Field(0, ge=0, le=1)
    """How far each step moves a GLM router's bias towards an even load. For pre-training; 1e-3 is usual."""


class Sft:
    """It is its own objective."""

    shares: Tensor | None = None
    epochs = 1
    batch: Batch

    def __init__(self, actor: Actor, router_bias_rate: float) -> None:
        self._actor, model = actor, actor.model
        biases = [weight for weight in model.weights() if isinstance(weight, RouterBias)]
        if router_bias_rate and not biases:
            raise InputError("algorithm.router_bias_rate needs routers with a bias, and this model has none")
        self._rate = router_bias_rate
        self._loads = {bias: torch.zeros_like(bias.rounded, dtype=torch.int64) for bias in biases if router_bias_rate}
        for bias, counts in self._loads.items():
            bias.load_counts = counts

    def objective(self, episodes: Sequence[Episode], step: int, lr_share: float) -> "Sft":
        self.batch = self._actor.pack([segment for episode in episodes for segment in episode.segments])
        return self

    @property
    def loss(self) -> TokenLoss:
        return lambda logprobs, _: -logprobs

    def state_losses(self) -> None:
        return None

    def note(self, scores: Scores) -> None:
        pass

    def finish(self) -> Metrics:
        """An expert with more than its share of the tokens becomes less likely, and the reverse."""
        peaks = []
        for bias, counts in self._loads.items():
            self._actor.ranks.add_up(counts)
            peaks.append((counts.max() / counts.float().mean()).item())
            bias.rounded += self._rate * (counts.sum() - counts * len(counts)).sign()
            counts.zero_()
        return {"experts/peak_load": max(peaks)} if peaks else {}

    def traces(self) -> Traces:
        return {}

    def state(self) -> Mapping[str, Tensor]:
        return {f"routers/{name}": rows for bias in self._loads for name, rows in bias.master_parts().items()}

    def refresh(self) -> None:
        pass
