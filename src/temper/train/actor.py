"""The policy's forward and backward passes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from temper.episode import Segment
from temper.kernels import Role
from temper.models.config import ModelConfig
from temper.models.decoder import LanguageModel
from temper.models.lora import LoraConfig, adapter_role, attach
from temper.models.module import Roles
from temper.models.predictor import Predictions, Predictor
from temper.train.config import TrainerConfig
from temper.train.holding import Holding
from temper.train.packing import Batch, MicroBatch, pack

TokenLoss = Callable[[Tensor, Tensor], Tensor]
"""From the log-probs of some action tokens, and their numbers in the batch, to a loss for each."""
StateLoss = Callable[[Predictions], Tensor]
"""From the predictions for a micro-batch's actions, to a loss for each."""


class Scores(NamedTuple):
    """Each [actions]."""

    logprobs: Tensor
    entropies: Tensor
    losses: Tensor


def trained_model(config: ModelConfig, lora: LoraConfig | None) -> tuple[LanguageModel, Roles]:
    """Unallocated, and the roles that its weights have in training."""
    model = LanguageModel(config)
    if lora is None:
        return model, Role.TRAINED
    attach(model.weights(), lora)
    table = None if model.head is model.embedding else model.embedding
    return model, lambda weight: Role.FORWARD if weight is table else adapter_role(weight)


class Actor:
    def __init__(
        self, model: Predictor, config: TrainerConfig, temperature: float, holding: Holding | None = None
    ) -> None:
        self.model, self.config, self.temperature = model, config, temperature
        self.holding = holding or Holding(model)
        self.ranks = self.holding.ranks

    def pack(self, segments: Sequence[Segment], parts: Sequence[str | None] | None = None) -> Batch:
        return pack(segments, self.config.micro_batch_tokens, self.model.device, parts=parts, ranks=self.ranks)

    def score(
        self,
        batch: Batch,
        loss: TokenLoss | None = None,
        state_losses: Iterable[StateLoss | None] | None = None,
        shares: Tensor | None = None,
    ) -> Scores:
        """The training forward pass. With `loss`, also adds the gradient of its mean over all the batch's actions.

        `state_losses` adds one to each micro-batch. `shares` [actions] weights the mean.
        """
        scores = torch.zeros(3, batch.actions, device=self.model.device)
        for micro, more in zip(batch.micro_batches, state_losses or [None] * len(batch.micro_batches), strict=True):
            losses, (logprobs, entropies) = self.holding.run(partial(self._forward, micro, loss, more))
            if loss is not None:
                losses = losses if shares is None else losses * shares[micro.actions]
                torch.autograd.backward(losses.sum() / batch.actions)
            scores[:, micro.actions] = torch.stack([logprobs, entropies, losses]).detach()
            del losses  # Its graph holds this micro-batch's activations.
        self.holding.idle(batch.idle_passes, backward=loss is not None)
        return Scores(*self.ranks.add_up(scores))

    def _forward(
        self, micro: MicroBatch, loss: TokenLoss | None, more: StateLoss | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        predictions = self.model.predict(micro.inputs, micro.routes, recompute=self.config.recomputes(micro))
        logprobs, entropies = predictions.logprobs(micro.targets, self.temperature, micro.nuclei)
        losses = torch.zeros_like(entropies) if more is None else more(predictions)
        return losses if loss is None else losses + loss(logprobs, micro.actions), (logprobs.detach(), entropies)
