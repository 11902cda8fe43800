"""SAO's token-level critic: the policy's first layers, with frozen attention and a value head."""

from collections.abc import Sequence
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn

from temper.episode import Segment
from temper.errors import InputError
from temper.kernels import Role, Weight
from temper.machine import reusing_large_blocks
from temper.models.base import Model, is_indexer, weights_of
from temper.models.config import BaseModelConfig, ModelConfig
from temper.models.decoder import Backbone
from temper.models.lora import LoraConfig, attach, is_adapter
from temper.parallel.mesh import ONE_DEVICE, Mesh
from temper.parallel.ranks import State
from temper.settings import RecipePath, Settings
from temper.train.config import TrainerConfig
from temper.train.optimizer import Optimizer, OptimizerConfig, ParamGroup, param_groups
from temper.train.packing import MicroBatch, PackedBatch, pack
from temper.train.store import TieredStore


class CriticConfig(Settings):
    """The critic of SAO and PPO, which is a copy of the policy's first layers with a value head."""

    layers: int | None = Field(None, ge=1)
    """The critic's depth. The default is a third of the policy's layers, and at least 2."""
    lr: float | None = Field(None, gt=0, le=1)
    """The learning rate of the critic's layers. The default is 5 times the actor's."""
    head_lr: float | None = Field(None, gt=0, le=1)
    """The value head's learning rate. The default is 0.2 / hidden size, so an update moves a value by at most 0.2."""
    updates: int = Field(2, ge=1, le=100)
    """The number of critic updates for each step of the actor, which the SAO paper calls K."""
    freeze_attention: bool = True
    """Whether only the critic's MLPs and value head train. Its embedding never does."""
    warmup_steps: int | None = Field(None, ge=0)
    """The first steps, in which only the critic learns. The default is a twentieth of `steps`, and at most 10."""
    pretrain_on: RecipePath | None = None
    """An earlier run's folder or `episodes.jsonl`, on which the critic learns before step 1."""
    pretrain_steps: int = Field(50, ge=1, le=1_000_000)
    """The number of updates on `pretrain_on`, each on `batch_size` episodes."""

    def depth(self, model: BaseModelConfig) -> int:
        if self.layers and self.layers > model.num_hidden_layers:
            raise InputError(f"critic.layers is {self.layers}, but the model has {model.num_hidden_layers}")
        return self.layers or min(model.num_hidden_layers, max(2, model.num_hidden_layers // 3))

    def warmup(self, steps: int) -> int:
        return min(10, steps // 20) if self.warmup_steps is None else self.warmup_steps


class ValueHead(nn.Module):
    """A backbone with a linear value head on its layer-normed states."""

    def __init__(self, backbone: Model, width: int) -> None:
        super().__init__()
        self.backbone = backbone
        # Zero at first, so that early advantages are the reward and not noise.
        self.head = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))

    def move_head(self, device: torch.device) -> Self:
        self.head, self.bias = (nn.Parameter(weight.detach().to(device)) for weight in (self.head, self.bias))
        return self

    def forward(self, micro: MicroBatch, *, recompute: bool = False) -> Tensor:
        """Returns the value before each action token."""
        states = self.backbone(micro.inputs, recompute=recompute)  # Its routers are its own, so it replays no routes.
        return (nn.functional.layer_norm(states, states.shape[1:]) * self.head).sum(1) + self.bias


class ValueModel(ValueHead):
    backbone: Backbone

    def __init__(self, model: ModelConfig, config: CriticConfig, lora: LoraConfig | None = None) -> None:
        """With `lora`, the weights that would train get adapters instead."""
        super().__init__(Backbone(model, config.depth(model)), model.hidden_size)
        parts = [
            part
            for layer in self.backbone.layers
            for part in ((layer.mlp_residual, layer.mlp) if config.freeze_attention else (layer,))
        ]
        self._trained = {weight for part in parts for weight in weights_of(part) if not is_indexer(weight)}
        if lora:
            attach(self._trained, lora.for_critic(self._trained))
            self._trained = set(filter(is_adapter, self.backbone.weights()))

    def role(self, weight: Weight) -> Role:
        if weight in self._trained:
            return Role.TRAINED
        return Role.FORWARD if weight is self.backbone.embed_tokens or is_indexer(weight) else Role.FROZEN


class Critic:
    def __init__(
        self,
        model: ValueHead,
        config: CriticConfig,
        actor_lr: float,
        optimizer: OptimizerConfig,
        trainer: TrainerConfig,
        store: TieredStore | None = None,
        mesh: Mesh = ONE_DEVICE,
    ) -> None:
        self.model, self._trainer, self._mesh = model, trainer, mesh
        body_lr, head_lr = config.lr or 5 * actor_lr, config.head_lr or 0.2 / len(model.head)
        head = {"head": ParamGroup(model.head, head_lr), "bias": ParamGroup(model.bias, head_lr)}
        groups = head | param_groups(model.backbone, body_lr)
        self._optimizer = Optimizer("critic", groups, optimizer, store, mesh.world)

    @torch.no_grad()
    def values(self, segments: Sequence[Segment]) -> Tensor:
        return self._forward_backward(self._pack(segments), returns=None)

    def fit(self, segments: Sequence[Segment], returns: Tensor, lr_share: float, updates: int) -> tuple[Tensor, float]:
        batch, results = self._pack(segments), []
        for _ in range(updates):
            results.append((self._forward_backward(batch, returns), self._optimizer.step(lr_share)))
        return results[0]

    def state(self) -> State:
        return self._optimizer.state()

    def _pack(self, segments: Sequence[Segment]) -> PackedBatch:
        return pack(segments, self._trainer.token_budget, self.model.backbone.device, mesh=self._mesh)

    @reusing_large_blocks()
    def _forward_backward(self, batch: PackedBatch, returns: Tensor | None) -> Tensor:
        """Returns each action token's value. With `returns`, it also adds the gradient of the mean of (V - R)^2."""
        every = self.model.head.new_zeros(batch.actions)
        for micro in batch.micro_batches:
            values = self.model(micro, recompute=returns is not None and self._trainer.recomputes(micro))
            if returns is not None:
                torch.autograd.backward((values - returns[micro.actions]).square().sum() / batch.actions)
            every[micro.actions] = values.detach()
        self.model.backbone.reshard()
        return self._mesh.world.all_reduce(every)
