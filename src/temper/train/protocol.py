"""All that the loop knows of a trainer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from temper.episode import Episode, Segment
from temper.errors import JobError

Metrics = dict[str, float]


class TrainerLost(JobError):
    """One of its processes has died. The run can go on from its last checkpoint."""


class Trainer(Protocol):
    """Its methods block. The loop calls them one at a time, off the event loop."""

    def step(self, episodes: Sequence[Episode], step: int) -> Metrics:
        """One optimizer step. `step` counts from 1. It writes advantages, values and masks into the segments."""

    def pretrain_critic(self, episodes: Sequence[Episode]) -> float:
        """One update of the critic alone. Returns the variance that it explained beforehand."""

    def logprobs(self, segments: Sequence[Segment]) -> list[float]:
        """The training forward pass over each action token."""

    def weights(self) -> Mapping[str, Tensor]:
        """The policy, under checkpoint names. Each may be made when it is asked for. Valid until the next step."""

    def save(self, folder: Path) -> None:
        """Writes all that a resumed run needs, in a format of the trainer's own, beside the run's `state.json`."""

    def restore(self, folder: Path) -> None: ...
