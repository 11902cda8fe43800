"""The one trainer. Algorithms differ only in the loss that they give each token."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from temper import kernels
from temper.episode import Episode, Segment, Traces, write_traces
from temper.train.actor import Actor, Scores, StateLoss, TokenLoss
from temper.train.optimizer import Optimizer, OptimizerConfig
from temper.train.packing import Batch
from temper.train.protocol import Metrics
from temper.train.ranks import State
from temper.train.reinforcement import Reinforcement
from temper.train.sao import Sao
from temper.train.saving import restore_state, save_state
from temper.train.store import TieredStore


class Objective(Protocol):
    """What one step minimises. `Actor.score` describes the parts."""

    batch: Batch
    shares: Tensor | None
    epochs: int
    """0 holds the actor still for this step."""

    @property
    def loss(self) -> TokenLoss: ...

    def state_losses(self) -> Iterable[StateLoss | None] | None: ...

    def note(self, scores: Scores) -> None:
        """Called after each pass."""

    def finish(self) -> Metrics:
        """Called once, after the updates."""

    def traces(self) -> Traces: ...


class Criterion(Protocol):
    """Supervision, or reinforcement."""

    def objective(self, episodes: Sequence[Episode], step: int, lr_share: float) -> Objective: ...

    def state(self) -> State: ...

    def refresh(self) -> None:
        """Called after `state` has been written into."""


def default_lr(parameters: int) -> float:
    """2e-5 learns at 135M parameters and SAO used 1e-6 at 30B. This is the power law through both.

    It stops at what a tiny model bears for 1,000 steps: see docs/study.md.
    """
    return min(2e-4, max(1e-6, 2e-5 * float((135e6 / parameters) ** 0.555)))


class Learner:
    def __init__(
        self,
        actor: Actor,
        criterion: Criterion,
        lr: float,
        optimizer: OptimizerConfig,
        steps: int,
        *,
        push_every: int = 1,
        store: TieredStore | None = None,
    ) -> None:
        self.actor, self.criterion = actor, criterion
        self._lr, self._config, self._steps, self._push_every, self._store = lr, optimizer, steps, push_every, store
        self._optimizer = Optimizer("actor", actor.holding.trained(lr), optimizer, store, actor.ranks)
        self.traces: Traces = {}
        """The last step's."""

    @kernels.core()
    def step(self, episodes: Sequence[Episode], step: int) -> Metrics:
        lr_share = self._config.lr_share(step, self._steps)
        objective = self.criterion.objective(episodes, step, lr_share)
        (scores, norm), *_ = [self._pass(objective, lr_share) for _ in range(max(1, objective.epochs))]
        if self._config.reset_at_push and step % self._push_every == 0:
            self._optimizer.reset()
        batch, self.traces = objective.batch, objective.traces()
        write_traces(episodes, self.traces)
        return objective.finish() | {
            "actor/loss": scores.losses.mean().item() if objective.epochs else 0.0,
            "actor/entropy": scores.entropies[batch.covered].mean().item(),
            "actor/grad_norm": norm,
            "actor/lr": self._lr * lr_share if objective.epochs else 0.0,
            "tokens/trained": batch.actions,
            "tokens/computed": batch.computed_tokens,
            **(self._store.metrics() if self._store else {}),
        }

    def _pass(self, objective: Objective, lr_share: float) -> tuple[Scores, float]:
        """Returns the scores from before its update, and the gradient's norm."""
        self._optimizer.prefetch()
        loss = objective.loss if objective.epochs else None
        objective.note(scores := self.actor.score(objective.batch, loss, objective.state_losses(), objective.shares))
        if loss is None:
            return scores, 0.0
        norm = self._optimizer.step(lr_share)
        self.actor.holding.refresh()
        return scores, norm

    def pretrain_critic(self, episodes: Sequence[Episode]) -> float:
        assert isinstance(self.criterion, Reinforcement) and isinstance(self.criterion.algorithm, Sao)
        return self.criterion.algorithm.pretrain(episodes)

    @kernels.core()
    def logprobs(self, segments: Sequence[Segment]) -> list[float]:
        return self.actor.score(self.actor.pack(segments)).logprobs.tolist()

    def weights(self) -> Mapping[str, Tensor]:
        assert self.actor.ranks.size == 1, "a rank has only its holding's pieces"
        return self.actor.model.masters()

    def state(self) -> State:
        return {**{f"actor/{name}": one for name, one in self._optimizer.state().items()}, **self.criterion.state()}

    def save(self, folder: Path) -> None:
        save_state(self.state(), folder, self.actor.ranks)

    def restore(self, folder: Path) -> None:
        restore_state(self.state(), folder)
        self.actor.holding.refresh()
        self.criterion.refresh()
