"""One step's episodes, as the arrays that an algorithm works on."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from temper.episode import Episode
from temper.train.actor import Actor
from temper.train.packing import Batch
from temper.train.protocol import Metrics


class Experience:
    """Arrays over `actions` hold the sampled tokens of each episode in turn, over all its segments."""

    def __init__(self, episodes: Sequence[Episode], actor: Actor, step: int, lr_share: float = 1.0) -> None:
        self.episodes, self.step, self.lr_share, self._actor = episodes, step, lr_share, actor
        self.metrics: Metrics = {}
        """What is put here is logged with the step."""
        self.values: Tensor | None = None
        """[actions]. A critic's values that are put here are stored with the episodes."""
        self.lengths = torch.tensor([episode.actions for episode in episodes], device=actor.model.device)
        """[episodes]"""
        self._segments = [segment for episode in episodes for segment in episode.segments]
        self.behaviour = self._floats([logprob for segment in self._segments for logprob in segment.logprobs])
        """[actions]: each token's log-prob when it was sampled."""

    @cached_property
    def rewards(self) -> Tensor:
        """[episodes], less their length costs."""
        return self._floats([episode.net_reward for episode in self.episodes])

    @cached_property
    def groups(self) -> list[list[int]]:
        """The numbers of the episodes that share each task."""
        members: dict[object, list[int]] = defaultdict(list)
        for number, episode in enumerate(self.episodes):
            members[(number,) if episode.group is None else episode.group].append(number)
        return list(members.values())

    @cached_property
    def batch(self) -> Batch:
        return self._actor.pack(self._segments)

    def batch_in_parts(self, parts: Sequence[str | None]) -> Batch:
        """Episodes share a micro-batch only with others of their part. Those of the part None are left out."""
        by_segment = [part for part, episode in zip(parts, self.episodes, strict=True) for _ in episode.segments]
        return self.batch if set(parts) == {""} else self._actor.pack(self._segments, by_segment)

    def per_token(self, values: Tensor) -> Tensor:
        """[episodes] -> [actions]"""
        return values.repeat_interleave(self.lengths)

    def _floats(self, values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.lengths.device)
