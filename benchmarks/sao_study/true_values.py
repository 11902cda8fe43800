"""The critic against the true value function, which is found by playing on from a state several times.

A mean of k rewards is off by their variance over k. That noise is known, so it is taken out of every square.
"""

import asyncio
import random
from dataclasses import replace
from itertools import accumulate, count
from statistics import fmean, variance

from sao_study.tasks import Task, WorldEnvironment

from temper import kernels
from temper.algorithms.sao import ValueFunction
from temper.episode import Episode
from temper.generation import Generation
from temper.rollout.agent_loop import agent_loop
from temper.rollout.trajectory import Policy
from temper.seeds import derive_seed

STATES, BRANCHES, AT_ONCE = 192, 4, 32


class Playback:
    """A `TokenGenerator` that repeats some replies, and then gives the world new luck and lets the policy go on."""

    def __init__(self, policy: Policy, world, seed: int, first: list[Generation]) -> None:
        self.context_length, self.replies = policy.context_length, []
        self._engine, self._world, self._seed, self._first = policy.engine, world, seed, first

    async def generate(self, request):
        turn = len(self.replies)
        if turn == len(self._first):
            self._world.rng = random.Random(self._seed)
        self.replies.append(self._first[turn] if turn < len(self._first) else await self._engine.generate(request))
        return self.replies[-1]


async def play(task: Task, policy: Policy, number: int, seed: int, first: list[Generation], luck: int):
    """Returns the episode and its replies. The world has `luck` until the `first` replies are used up."""
    world, episode = task.world(number), Episode(task.name, number)
    world.rng = random.Random(luck)
    engine = Playback(policy, world, seed, first)
    await agent_loop(replace(policy, engine=engine), WorldEnvironment(world), episode, seed, "")
    return replace(episode, reward=world.reward), engine.replies


async def compare(task: Task, policy: Policy, critic: ValueFunction, seed: int) -> dict[str, float]:
    """Takes states from fresh episodes, each before one of the policy's replies."""
    seeds, at_once = (derive_seed(seed, "true values", n) for n in count()), asyncio.Semaphore(AT_ONCE)

    async def limited(*arguments):
        async with at_once:
            return await play(task, policy, *arguments)

    numbers = [next(seeds) for _ in range(STATES)]
    states = []
    for number, (episode, replies) in zip(
        numbers, await asyncio.gather(*(limited(number, number + 1, [], number + 1) for number in numbers)), strict=True
    ):
        with kernels.core():
            values = critic.values(episode.segments).tolist()
        starts = accumulate((len(reply.tokens) for reply in replies[:-1]), initial=0)
        states += [(number, replies[:turn], values[start]) for turn, start in enumerate(starts)]
    states = random.Random(seed).sample(states, STATES)
    branches = await asyncio.gather(
        *(limited(number, next(seeds), first, number + 1) for number, first, _ in states for _ in range(BRANCHES))
    )
    rewards = [episode.reward for episode, _ in branches]
    by_state = [rewards[start : start + BRANCHES] for start in range(0, len(rewards), BRANCHES)]
    return variances([value for *_, value in states], by_state)


def variances(values: list[float], rewards: list[list[float]]) -> dict[str, float]:
    """`rewards` has several for each state, and `values` has the critic's estimate."""
    means, within = list(map(fmean, rewards)), fmean(map(variance, rewards))
    noise, errors = within / len(rewards[0]), [value - mean for value, mean in zip(values, means, strict=True)]
    return {
        "true/reward_variance": variance(means) - noise + within,
        "true/value_variance": variance(means) - noise,
        "true/error_variance": variance(errors) - noise,
        "true/mean_error": fmean(errors),
    }
