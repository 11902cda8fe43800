"""The interface between training and a language model, whether Temper or transformers defines it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

import torch
from torch import Tensor

from temper.kernels import AttentionMetadata, KeyGather, LogitLoss, Span
from temper.kernels.metadata import int32_tensor
from temper.models.base import Model
from temper.models.config import BaseModelConfig
from temper.token_sets import TopPSet


@dataclass(frozen=True)
class TokenBatch:
    """The new tokens of several sequences, packed end to end."""

    tokens: Tensor
    metadata: AttentionMetadata
    outputs: Tensor | None
    """The rows whose final states are wanted. None means all rows."""

    @classmethod
    def of(
        cls,
        tokens: Sequence[int],
        spans: Sequence[Span],
        outputs: Sequence[int] | None,
        device: torch.device,
        key_gather: KeyGather | None = None,
    ) -> Self:
        as_tensor = partial(int32_tensor, device=device)
        metadata = AttentionMetadata.of(spans, device, key_gather)
        return cls(as_tensor(tokens), metadata, None if outputs is None else as_tensor(outputs))


class Predictions(Protocol):
    """A distribution over the next token for each wanted row of a batch. It need not be held whole."""

    def logprobs(
        self, tokens: Tensor, temperature: float, top_p_sets: Sequence[TopPSet | None]
    ) -> tuple[Tensor, Tensor]:
        """Returns each row's log-prob of its token within its top-p set, and its entropy over all tokens."""

    def logits(self, rows: slice) -> Tensor:
        """Returns the logits of some rows, with no gradient."""

    def loss(self, loss: LogitLoss) -> Tensor:
        """Returns a loss for each row that depends on all of its logits, such as a KL."""


class CausalLM(Model):
    config: BaseModelConfig

    def predict(self, batch: TokenBatch, routes: Tensor | None = None, *, recompute: bool = False) -> Predictions:
        """Runs the forward pass. `routes` replays experts, and `recompute` turns on activation checkpointing."""
        raise NotImplementedError
