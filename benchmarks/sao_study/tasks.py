"""The two tasks as Temper sees them. They run in the trainer's process, since a worker would cost as much again."""

import asyncio
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sao_study import lake, maze

from temper.envs.protocol import Environment, Score

MEDIAN_DELAY, DELAY_SIGMA, LONGEST_DELAY = 1.0, 1.0, 60
"""A slow tool takes a log-normal number of seconds, rounded up. That is 2.2 on average."""


@dataclass(frozen=True)
class Task:
    name: str
    world: Callable
    """Makes an episode's world from a seed. It has `prompt()`, `act(words)`, `reward`, and `rng` for its luck."""
    words: Sequence[str]
    demonstrations: Callable[[int], Iterator[list[str]]]
    layers: int
    context: int
    sft_steps: int
    steps: int
    ends_turns: bool = False
    """Whether a reply ends with a stop token. Otherwise it is one word."""
    learns_views: bool = False
    """Whether the cold start also learns to predict what it is shown, as a language model's pre-training does."""
    has_slow_tools: bool = False

    @property
    def recipe(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.toml")


LAKE = Task(
    "lake",
    lake.Lake,
    lake.WORDS,
    lake.demonstrations,
    layers=3,
    context=64,
    sft_steps=1500,
    steps=1000,
    ends_turns=True,
)
MAZE = Task(
    "maze",
    maze.Maze,
    maze.WORDS,
    maze.demonstrations,
    layers=2,
    context=128,
    sft_steps=1200,
    steps=100,
    learns_views=True,
    has_slow_tools=True,
)


class WorldEnvironment(Environment):
    def __init__(self, world, delays: random.Random | None = None) -> None:
        self.world, self._delays = world, delays

    async def reset(self):
        return self.world.prompt()

    async def step(self, reply):
        if self._delays:  # Calls end on whole seconds, so that the engine can batch the next turns.
            seconds = min(LONGEST_DELAY, MEDIAN_DELAY * self._delays.lognormvariate(0, DELAY_SIGMA))
            now = asyncio.get_running_loop().time()
            await asyncio.sleep(math.ceil(now + seconds) - now)
        return self.world.act(reply.text.split())

    async def score(self):
        return Score(self.world.reward)


class WorldTasks:
    """A `TaskSet` of 100,000 worlds. A run draws too few of them to see one twice, except in a group."""

    tools = ()

    def __init__(self, task: Task, seed: int) -> None:
        self.name, self._task, self._delays = task.name, task, random.Random(seed)

    def __len__(self) -> int:
        return 100_000

    def label(self, index: int) -> str:
        return f"{self.name} {index}"

    def columns(self, index: int) -> dict[str, str]:
        return {}

    def fingerprint(self) -> str:
        return self.name

    def environment(self, index: int, seed: int) -> WorldEnvironment:
        delays = random.Random(self._delays.random()) if self._task.has_slow_tools else None
        return WorldEnvironment(self._task.world(index), delays)
