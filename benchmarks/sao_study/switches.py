"""What the study changes in a run that no recipe can: each is wrong on purpose, so the product has no key for it."""

from itertools import accumulate

from temper.algorithms.base import Algorithm
from temper.algorithms.grpo import Grpo
from temper.algorithms.losses import clip_weights
from temper.algorithms.sao import Sao
from temper.run.loop import Loop


class BatchMean(Algorithm):
    """One rollout for each task, with the batch's mean reward in place of a critic."""

    def advantages(self, experience):
        return experience.rewards - experience.rewards.mean()


class SaoWithoutSummaries(Sao):
    """A summary gets no advantage. On the maze, it is the last token of each segment but an episode's last."""

    def advantages(self, experience):
        advantages, ends = super().advantages(experience), accumulate(one.actions for one in experience.segments)
        advantages[[end - 1 for end in set(ends) - set(experience.lengths.cumsum(0).tolist())]] = 0
        return advantages


class GrpoBlindToLag(Grpo):
    """Clips against the trainer's own log-probs from before the step, and never reads the engine's."""

    def window(self, tokens):
        limits = self.config.clip_low, self.config.clip_high, self.config.dual_clip
        return clip_weights(tokens._replace(behaviour=tokens.old), *limits)


def leave_summaries_untrained(loop: Loop) -> None:
    sao, critic = loop.trainer.algorithm, loop.recipe.critic
    warmup = critic.warmup(loop.recipe.steps)
    loop.trainer.algorithm = SaoWithoutSummaries(sao.config, sao.critic, critic.updates, warmup)


def ignore_lag(loop: Loop) -> None:
    loop.trainer.algorithm = GrpoBlindToLag(loop.recipe.algorithm)
