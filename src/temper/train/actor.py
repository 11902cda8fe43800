"""The actor: the policy as the trainer holds it, and its forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from temper.episode import Episode, Segment
from temper.kernels import Role
from temper.models.base import Roles
from temper.models.config import ModelConfig
from temper.models.decoder import LanguageModel
from temper.models.interfaces import CausalLM, Predictions
from temper.models.lora import LoraConfig, adapter_role, attach
from temper.parallel.mesh import ONE_DEVICE, Mesh
from temper.train.config import TrainerConfig
from temper.train.packing import MicroBatch, PackedBatch, pack


class ActorOutput(NamedTuple):
    """What the actor computes for a micro-batch's action tokens."""

    logprobs: Tensor
    """[actions], with the gradient."""
    entropies: Tensor
    """[actions], with the gradient."""
    predictions: Predictions
    """The whole distributions, for losses that need more than the sampled token."""


def build_policy(config: ModelConfig, lora: LoraConfig | None) -> tuple[LanguageModel, Roles]:
    """Returns a policy with no memory yet, and the roles that its weights have in training."""
    model = LanguageModel(config)
    if lora is None:
        return model, Role.TRAINED
    attach(model.weights(), lora)
    table = None if model.lm_head is model.embed_tokens else model.embed_tokens
    return model, lambda weight: Role.FORWARD if weight is table else adapter_role(weight)


class Actor:
    def __init__(self, model: CausalLM, config: TrainerConfig, temperature: float, mesh: Mesh = ONE_DEVICE) -> None:
        self.model, self.config, self.temperature, self.mesh = model, config, temperature, mesh

    def pack(self, segments: Sequence[Segment], partitions: Sequence[str | None] | None = None) -> PackedBatch:
        return pack(segments, self.config.token_budget, self.model.device, partitions=partitions, mesh=self.mesh)

    def pack_episodes(self, episodes: Sequence[Episode], partitions: Sequence[str | None] | None = None) -> PackedBatch:
        """Episodes share a micro-batch only if they have the same partition. Those with None are left out."""
        by_segment = partitions and [
            partition for partition, episode in zip(partitions, episodes, strict=True) for _ in episode.segments
        ]
        return self.pack([segment for episode in episodes for segment in episode.segments], by_segment)

    def forward(self, micro: MicroBatch) -> ActorOutput:
        predictions = self.model.predict(micro.inputs, micro.routes, recompute=self.config.recomputes(micro))
        return ActorOutput(*predictions.logprobs(micro.targets, self.temperature, micro.top_p_sets), predictions)

    def logprobs(self, segments: Sequence[Segment]) -> Tensor:
        """Returns each action token's log-prob. Autograd stays on, so parity is measured on the training pass."""
        batch = self.pack(segments)
        logprobs = torch.zeros(batch.actions, device=self.model.device)
        for micro in batch.micro_batches:
            logprobs[micro.actions] = self.forward(micro).logprobs.detach()
        self.model.reshard()
        return self.mesh.world.all_reduce(logprobs)
