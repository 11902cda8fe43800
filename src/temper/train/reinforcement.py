"""The RL loss: an algorithm's own, plus a KL to a reference, plus what teachers add."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from temper.algorithms.divergence import kl_estimate
from temper.episode import Episode, Traces
from temper.errors import JobError
from temper.train.actor import Actor, Scores, StateLoss, TokenLoss
from temper.train.algorithm import Algorithm, Tokens
from temper.train.experience import Experience
from temper.train.opd import Distillation
from temper.train.packing import Batch
from temper.train.protocol import Metrics
from temper.train.ranks import State
from temper.train.teachers import Teachers


@dataclass(frozen=True)
class Reference:
    teachers: Teachers
    name: str

    def logprobs(self, experience: Experience, actor: Actor) -> Tensor:
        logprobs = torch.zeros_like(experience.behaviour)
        for reading in self.teachers.read(experience.batch_in_parts([self.name] * len(experience.episodes))):
            logprobs[reading.micro.actions] = reading.logprobs(actor.temperature)
        return actor.ranks.add_up(logprobs)


@dataclass(frozen=True)
class Reinforcement:
    actor: Actor
    algorithm: Algorithm
    reference: Reference | None = None
    distil: Callable[[Experience], Distillation] | None = None

    def objective(self, episodes: Sequence[Episode], step: int, lr_share: float) -> "RlObjective":
        experience = Experience(episodes, self.actor, step, lr_share)
        advantages = _per_token(self.algorithm.advantages(experience), experience)
        reference = self.reference.logprobs(experience, self.actor) if self.reference else None
        return RlObjective(self.algorithm, experience, advantages, reference, self.distil and self.distil(experience))

    def state(self) -> State:
        return self.algorithm.state()

    def refresh(self) -> None:
        self.algorithm.refresh()


class RlObjective:
    def __init__(
        self,
        algorithm: Algorithm,
        experience: Experience,
        advantages: Tensor,
        reference: Tensor | None,
        distillation: Distillation | None,
    ) -> None:
        self._algorithm, self._experience, self._advantages = algorithm, experience, advantages
        self._reference, self._distillation = reference, distillation
        self.epochs = algorithm.config.epochs if algorithm.trains_actor(experience.step) else 0
        self.batch = self._pack()
        lengths = experience.lengths
        self.shares = (
            experience.per_token(lengths.float().mean() / lengths) if algorithm.config.averages_episodes else None
        )
        self._old: Tensor | None = None
        self._metrics: Metrics = {}
        self._traces = {} if experience.values is None else {"values": experience.values}

    def _pack(self) -> Batch:
        experience, distillation = self._experience, self._distillation
        teachers = distillation.of_episodes if distillation else [None] * len(experience.episodes)
        may_skip = self._reference is None and self.epochs > 0 and type(self._algorithm).loss is Algorithm.loss
        # With no advantage, as in a group of equal rewards, an episode has no gradient, and needs no pass.
        moves = [bool(own.any()) for own in torch.split(self._advantages, experience.lengths.tolist())]
        wanted = [own or bool(teacher) or not may_skip for own, teacher in zip(moves, teachers, strict=True)]
        wanted[0] |= not any(wanted)  # For the metrics.
        if distillation and distillation.needs_own_parts:
            parts = [(teacher or "") if own else None for own, teacher in zip(wanted, teachers, strict=True)]
            return distillation.in_order(experience.batch_in_parts(parts))
        return experience.batch_in_parts(["" if own else None for own in wanted])

    @property
    def loss(self) -> TokenLoss:
        return self._token_loss

    def state_losses(self) -> Iterable[StateLoss | None] | None:
        return self._distillation.state_losses(self.batch) if self._distillation else None

    def _tokens(self, logprobs: Tensor, actions: Tensor) -> Tokens:
        old = logprobs.detach() if self._old is None else self._old[actions]
        tokens = Tokens(logprobs, old, self._experience.behaviour[actions], self._advantages[actions], actions)
        if self._distillation is None:
            return tokens
        return tokens._replace(advantages=tokens.advantages + self._distillation.advantages(tokens))

    def _token_loss(self, logprobs: Tensor, actions: Tensor) -> Tensor:
        losses = self._algorithm.loss(self._tokens(logprobs, actions))
        if not isinstance(losses, Tensor) or losses.shape != logprobs.shape or not losses.requires_grad:
            raise JobError("the algorithm's loss() must give one loss for each token, made from tokens.logprobs")
        if self._reference is not None:
            losses = losses + self._algorithm.config.kl_coef * kl_estimate(logprobs, self._reference[actions])
        return losses

    def note(self, scores: Scores) -> None:
        """Masks are those of the last pass, where clipping has had time to act. All else is from before any update."""
        at = self.batch.covered
        if self._old is None:
            self._old = scores.logprobs
            self._metrics = self._first_metrics(scores.logprobs, at)
        _, below, above = self._algorithm.window(self._tokens(scores.logprobs[at], at))
        shares = {"share": below | above, "low": below, "high": above}
        self._metrics |= {f"masked/{name}": mask.float().mean().item() for name, mask in shares.items()}
        self._traces["masked"] = torch.zeros_like(scores.logprobs, dtype=torch.bool).index_put((at,), below | above)

    def _first_metrics(self, old: Tensor, at: Tensor) -> Metrics:
        advantages = self._advantages.index_put((at,), self._tokens(old[at], at).advantages)
        self._traces["advantages"] = advantages
        metrics = {
            "lag/logprob_gap": (old - self._experience.behaviour)[at].abs().nan_to_num(0, 0, 0).mean().item(),
            "advantage/mean": advantages.mean().item(),
            "advantage/std": advantages.std(correction=0).item(),
        }
        if self._reference is not None:
            metrics["reference/kl"] = kl_estimate(old, self._reference).mean().item()
        return metrics | (self._distillation.metrics(old) if self._distillation else {})

    def finish(self) -> Metrics:
        return {name: float(value) for name, value in self._experience.metrics.items()} | self._metrics

    def traces(self) -> Traces:
        return {name: tensor.tolist() for name, tensor in self._traces.items()}


def _per_token(advantages: Tensor, experience: Experience) -> Tensor:
    episodes, actions = len(experience.episodes), len(experience.behaviour)
    if not isinstance(advantages, Tensor) or advantages.shape not in ((episodes,), (actions,)):
        given = list(advantages.shape) if isinstance(advantages, Tensor) else type(advantages).__name__
        raise JobError(f"the algorithm's advantages() must give a tensor of [{episodes}] or [{actions}], not {given}")
    if not advantages.isfinite().all():
        raise JobError("the algorithm's advantages() are not all finite")
    advantages = advantages.detach().to(experience.behaviour)
    return advantages if len(advantages) == actions else experience.per_token(advantages)
