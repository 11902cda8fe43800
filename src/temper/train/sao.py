"""SAO and PPO: one rollout for each prompt, and advantages from a token-level critic."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from temper import kernels
from temper.algorithms.gae import adaptive_lambda, cross_segment_gae, explained_variance, lambda_returns
from temper.episode import Episode, Segment
from temper.train.algorithm import Algorithm, Loss, RlConfig
from temper.train.critic import Critic
from temper.train.experience import Experience
from temper.train.packing import Batch
from temper.train.ranks import State


class SaoConfig(RlConfig):
    name: Literal["sao", "ppo"] = "sao"
    gamma: float = Field(1.0, gt=0, le=1)
    alpha: float = Field(1.5, gt=0)
    policy_lambda: float | None = Field(None, ge=0, le=1)
    """A fixed lambda, in place of 1 - 1 / (alpha l)."""
    critic_lambda: float = Field(1.0, ge=0, le=1)
    values: Literal["before", "after"] = "before"
    """Whether advantages use the critic as it was before its K updates on the batch, or after."""
    truncation: Literal["terminal", "bootstrap"] = "terminal"
    """Whether an episode that a budget cut ends there, or is also credited with the value of where it stood."""
    normalize_advantages: bool = False


class PpoConfig(SaoConfig):
    name: Literal["ppo"] = "ppo"
    loss: Loss = "clip"
    policy_lambda: float | None = Field(0.95, ge=0, le=1)
    normalize_advantages: bool = True


class Sao(Algorithm):
    config: SaoConfig

    def __init__(self, config: SaoConfig, critic: Critic, warmup_steps: int) -> None:
        super().__init__(config)
        self.critic = critic
        self._warmup_steps = torch.tensor(warmup_steps)  # Saved, or raising `steps` would bring the warm-up back.

    def trains_actor(self, step: int) -> bool:
        return step > int(self._warmup_steps)

    def advantages(self, experience: Experience) -> Tensor:
        episodes, batch, lr_share = experience.episodes, experience.batch, experience.lr_share
        next_values = self._next_values(episodes)
        returns = self._returns(episodes, batch, next_values)
        (values, grad_norm), *_ = [
            self.critic.update(batch, returns, lr_share) for _ in range(self.critic.config.updates)
        ]
        experience.metrics |= {
            "critic/explained_variance": explained_variance(values, returns),
            "critic/value": values.mean().item(),
            "critic/loss": (values - returns).square().mean().item(),
            "critic/grad_norm": grad_norm,
        }
        if self.config.values == "after":
            values, next_values = self.critic.values(batch), self._next_values(episodes)
        experience.values = values
        return self._advantages(episodes, values, next_values)

    @kernels.core()
    def pretrain(self, episodes: Sequence[Episode]) -> float:
        """One update of the critic alone. Returns the variance that it explained beforehand."""
        batch = self.critic.pack([segment for episode in episodes for segment in episode.segments])
        returns = self._returns(episodes, batch, self._next_values(episodes))
        return explained_variance(self.critic.update(batch, returns, 1.0).values, returns)

    def state(self) -> State:
        state = {**self.critic.optimizer.state(), "warmup_steps": self._warmup_steps}
        return {f"critic/{name}": tensor for name, tensor in state.items()}

    def refresh(self) -> None:
        self.critic.holding.refresh()

    def _returns(self, episodes: Sequence[Episode], batch: Batch, next_values: Sequence[float]) -> Tensor:
        gamma, lam = self.config.gamma, self.config.critic_lambda
        # At lambda = 1 the values cancel out of the returns, which spares a forward pass.
        values = self.critic.model.head.new_zeros(batch.actions) if lam == 1 else self.critic.values(batch)
        parts = zip(episodes, _by_segment(episodes, values), next_values, strict=True)
        return torch.cat([lambda_returns(own, episode.net_reward, gamma, lam, after) for episode, own, after in parts])

    def _advantages(self, episodes: Sequence[Episode], values: Tensor, next_values: Sequence[float]) -> Tensor:
        config, parts = self.config, []
        for episode, own, after in zip(episodes, _by_segment(episodes, values), next_values, strict=True):
            lam = (
                adaptive_lambda(episode.actions, config.alpha) if config.policy_lambda is None else config.policy_lambda
            )
            parts.append(cross_segment_gae(own, episode.net_reward, config.gamma, lam, after))
        advantages = torch.cat(parts)
        if config.normalize_advantages:
            return (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-4)
        return advantages

    def _next_values(self, episodes: Sequence[Episode]) -> list[float]:
        """The value after each episode's last token. The status decides whether there is one."""
        is_cut = [self.config.truncation == "bootstrap" and episode.truncated for episode in episodes]
        contexts = [episode.segments[-1].tokens for episode, cut in zip(episodes, is_cut, strict=True) if cut]
        values = iter(self.critic.values(self.critic.pack(list(map(Segment.asking, contexts)))).tolist())
        return [next(values) if cut else 0.0 for cut in is_cut]


def _by_segment(episodes: Sequence[Episode], values: Tensor) -> list[list[Tensor]]:
    parts = iter(torch.split(values, [segment.actions for episode in episodes for segment in episode.segments]))
    return [[next(parts) for _ in episode.segments] for episode in episodes]
