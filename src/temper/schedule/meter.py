"""Measures one episode, from between it and the engine."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from temper.generation import Generation, Relay, Request, RolloutEngine
from temper.schedule.traces import Trace, Turn


class Call(NamedTuple):
    """One request, as the engine served it."""

    start: float
    end: float
    turn: Turn
    cached: int
    continues: bool
    """Whether its context is the episode's own last turn."""


class Meter(Relay):
    """For one episode. It changes no request and no reply."""

    def __init__(self, engine: RolloutEngine, served: Callable[[Call], None], is_split: Callable[[], bool]) -> None:
        super().__init__(engine)
        self._served, self._is_split = served, is_split
        self._now = asyncio.get_running_loop().time
        self._began, self._calls, self._last_token = self._now(), list[Call](), -1
        self._asked = self._began

    async def generate(self, request: Request) -> Generation:
        prompt, start, was_split = request.prompt, self._now(), self._is_split()
        kept = self._calls[-1].turn.length if self._calls else 0
        continues = 0 < kept <= len(prompt) and prompt[kept - 1] == self._last_token
        self._asked = start
        output = await super().generate(request)
        # Pages from a prefill engine count as cached too, though they were computed for this request.
        context = kept if continues else 0 if was_split else output.cached_tokens
        turn = Turn(context, len(prompt) - context, len(output.tokens))
        self._calls.append(call := Call(start, self._now(), turn, output.cached_tokens, continues))
        self._last_token = (output.tokens or prompt)[-1]
        self._served(call)
        return output

    def trace(self) -> Trace | None:
        """Of the episode until now, if it has made a request."""
        if not (calls := self._calls):
            return None
        starts = [*(call.start for call in calls[1:]), self._asked if self._asked > calls[-1].start else self._now()]
        waits = [round(max(0.0, start - call.end), 4) for call, start in zip(calls, starts, strict=True)]
        turns = [call.turn._replace(wait=wait) for call, wait in zip(calls, waits, strict=True)]
        return Trace(turns, round(calls[0].start - self._began, 4))
