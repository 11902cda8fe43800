"""What the episodes in flight were doing, moment by moment, for the report's timeline."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import numpy as np

from temper.generation import Generation, Relay, Request, RolloutEngine

QUEUED, GENERATING, IN_ENVIRONMENT = STATES = "queued", "generating", "environment"
SLICES = 24


@runtime_checkable
class SeveralEngines(Protocol):
    def loads(self) -> Mapping[str, int]: ...


class Activity:
    def __init__(self, engine: RolloutEngine, now: Callable[[], float] = time.monotonic) -> None:
        self._now, self._loads = now, engine.loads if isinstance(engine, SeveralEngines) else dict[str, int]
        self._counts = Counter[str]()
        self._moments: list[tuple[float, dict[str, int], Mapping[str, int]]] = []
        self._is_noted = True

    @contextmanager
    def doing(self, state: str, instead_of: str | None = None) -> Iterator[None]:
        self.move(state, instead_of, 1)
        try:
            yield
        finally:
            self.move(state, instead_of, -1)

    def lap(self) -> dict[str, Any] | None:
        """Since the last lap, in equal slices of time: the mean count in each state, and on each engine."""
        if not self._moments:
            return None
        self._note()
        times, counts, loads = zip(*self._moments, strict=True)
        self._moments = self._moments[-1:]
        engines = dict.fromkeys(name for load in loads for name in load)
        return {
            "seconds": round(times[-1] - times[0], 4),
            "episodes": {state: _means(times, [count.get(state, 0) for count in counts]) for state in STATES},
            "engines": {name: _means(times, [load.get(name, 0) for load in loads]) for name in engines},
        }

    def move(self, state: str, instead_of: str | None, by: int) -> None:
        self._counts[state] += by
        if instead_of:
            self._counts[instead_of] -= by
        if self._is_noted:  # Once for a burst of changes, and after the router has placed their requests.
            self._is_noted = False
            asyncio.get_running_loop().call_soon(self._note)

    def _note(self) -> None:
        self._is_noted = True
        self._moments.append((self._now(), dict(self._counts), self._loads()))


def _means(times: Sequence[float], counts: Sequence[int]) -> list[float]:
    """Each count holds from its time until the next."""
    area = np.concatenate([[0], np.cumsum(np.diff(times) * counts[:-1])])
    edges, width = np.linspace(times[0], times[-1], SLICES + 1, retstep=True)
    return list((np.diff(np.interp(edges, times, area)) / (width or 1)).round(2).tolist())


class Counted(Relay):
    """For one episode, which is in its environment whenever it has no request."""

    def __init__(self, engine: RolloutEngine, activity: Activity) -> None:
        super().__init__(engine)
        self._activity, self._requests = activity, 0

    async def generate(self, request: Request) -> Generation:
        self._count(1)
        try:
            return await super().generate(request)
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        """An agent program may have several requests at once."""
        was_generating, self._requests = self._requests > 0, self._requests + change
        if was_generating != (self._requests > 0):
            self._activity.move(GENERATING, IN_ENVIRONMENT, change)
