"""On-policy distillation: teachers score what the student sampled."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from temper import kernels
from temper.algorithms.divergence import Divergence, full_kl, lumped, top_k_kl
from temper.models.predictor import Predictions
from temper.settings import Settings
from temper.train.actor import Actor, StateLoss
from temper.train.algorithm import Algorithm, Loss, RlConfig, Tokens
from temper.train.experience import Experience
from temper.train.packing import Batch
from temper.train.protocol import Metrics
from temper.train.teachers import Reading, Teachers


class OpdConfig(RlConfig):
    name: Literal["opd"] = "opd"
    loss: Loss = "icepop"


class Opd(Algorithm):
    """Distillation alone. The teachers' signal is added to any algorithm's advantages, and this one's are zero."""

    def advantages(self, experience: Experience) -> Tensor:
        return torch.zeros_like(experience.behaviour)


class DistillConfig(Settings):
    form: Literal["sampled", "top_k", "full"] = "sampled"
    top_k: int = Field(32, ge=1, le=4096)
    direction: Literal["reverse", "forward"] = "reverse"
    coef: float = Field(1.0, gt=0)


class Distillation:
    """One step's. `by_env` names each environment's teacher."""

    def __init__(
        self, config: DistillConfig, teachers: Teachers, by_env: Mapping[str, str], actor: Actor, experience: Experience
    ) -> None:
        self._config, self._teachers, self._actor, self._experience = config, teachers, actor, experience
        self.of_episodes = [by_env.get(episode.env) for episode in experience.episodes]
        self._taught = experience.per_token(experience.lengths.new_tensor(list(map(bool, self.of_episodes))).bool())
        self._logprobs, self._divergences = experience.behaviour.new_zeros(2, len(self._taught))
        self._vocab = min(actor.model.config.vocab_size, teachers.smallest_vocab)  # Tables differ in their padding.
        k = min(config.top_k, self._vocab - 1) if config.form == "top_k" else 0
        self._top_ids = experience.lengths.new_zeros(len(self._taught), k)
        self._top_logprobs = experience.behaviour.new_zeros(len(self._taught), k + 1)
        if not self.needs_own_parts:
            for reading in teachers.read(self.in_order(experience.batch_in_parts(self.of_episodes))):
                self._note(reading)
            for noted in (self._logprobs, self._top_ids, self._top_logprobs):
                actor.ranks.add_up(noted)

    @property
    def needs_own_parts(self) -> bool:
        """Whole distributions are too large to keep, so the student's pass goes along with its teachers'."""
        return self._config.form == "full"

    def in_order(self, batch: Batch) -> Batch:
        """Odd steps meet the teachers in reverse, and so begin with those that are still in memory."""
        return batch.backwards() if self._experience.step % 2 else batch

    def advantages(self, tokens: Tokens) -> Tensor:
        """A = log teacher - log student, on the sampled token."""
        if self._config.form != "sampled":
            return torch.zeros_like(tokens.old)
        signal = (self._logprobs[tokens.actions] - tokens.old).nan_to_num(0, 0, 0)
        return torch.where(self._taught[tokens.actions], self._config.coef * signal, 0)

    def state_losses(self, batch: Batch) -> Iterator[StateLoss | None]:
        """For each of the student's micro-batches, the divergence that trains it directly."""
        if self._config.form != "full":
            losses = (partial(self._divergence, micro.actions, None) for micro in batch.micro_batches)
            yield from (loss if self._config.form == "top_k" else None for loss in losses)
            return
        readings = self._teachers.read(batch)
        for micro in batch.micro_batches:
            yield partial(self._divergence, micro.actions, self._note(next(readings))) if micro.part else None
        readings.close()

    def metrics(self, old: Tensor) -> Metrics:
        if not self._taught.any():
            return {}
        for noted in (self._divergences, self._logprobs)[: 1 + self.needs_own_parts]:  # From the student's pass.
            self._actor.ranks.add_up(noted)
        gaps, experience = (old - self._logprobs).nan_to_num(0, 0, 0), self._experience
        metrics = {"opd/kl": gaps[self._taught].mean().item()}
        if self._config.form != "sampled":
            metrics["opd/divergence"] = self._divergences[self._taught].mean().item()
        for env in sorted({one.env for one, name in zip(experience.episodes, self.of_episodes, strict=True) if name}):
            own = experience.per_token(self._taught.new_tensor([one.env == env for one in experience.episodes]))
            metrics[f"env/{env}/opd/kl"] = gaps[own].mean().item()
        return metrics

    def _note(self, reading: Reading) -> Reading:
        actions = reading.micro.actions
        self._logprobs[actions] = reading.logprobs(self._actor.temperature)
        for rows in kernels.row_chunks(actions) if self._config.form == "top_k" else ():
            logprobs = self._distribution(reading.predictions.logits(rows))
            self._top_ids[actions[rows]] = ids = logprobs.topk(self._top_ids.shape[1]).indices
            self._top_logprobs[actions[rows]] = lumped(logprobs, ids)[0]
        return reading

    def _distribution(self, logits: Tensor) -> Tensor:
        return (logits[:, : self._vocab] / self._actor.temperature).log_softmax(1)

    def _divergence(self, actions: Tensor, reading: Reading | None, predictions: Predictions) -> Tensor:
        reverse = self._config.direction == "reverse"

        def compare(rows: slice, logits: Tensor) -> Divergence:
            student, at = self._distribution(logits), actions[rows]
            if reading is None:
                values, slopes = top_k_kl(student, self._top_ids[at], self._top_logprobs[at], reverse=reverse)
            else:
                teacher = self._distribution(reading.predictions.logits(rows))
                values, slopes = full_kl(student, teacher, reverse=reverse)
            return Divergence(values, slopes / self._actor.temperature)

        taught = self._taught[actions]
        values = torch.where(taught, predictions.loss(compare), 0)
        self._divergences[actions] = values.detach()
        return self._config.coef * values
