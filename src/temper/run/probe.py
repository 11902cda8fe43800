"""A run's own check that engine and trainer agree."""

import asyncio
import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol, runtime_checkable

from temper.episode import Episode, Segment
from temper.generation import Request, RolloutEngine, Sampling
from temper.train.protocol import Metrics, Trainer

SEQUENCES = 4
TOKENS = 8

log = logging.getLogger("temper")


@runtime_checkable
class Inexact(Protocol):
    """With a gap above 0, an engine that does not promise the trainer's bits."""

    tolerated_gap: float


async def probe_parity(
    engine: RolloutEngine, trainer: Trainer, sampling: Sampling, episodes: Sequence[Episode], seed: int
) -> Metrics:
    """Call it right after a push. The engine samples from a few of the batch's prompts, and the trainer scores that."""
    firsts = [episode.segments[0] for episode in episodes[:SEQUENCES]]
    prompts = [segment.tokens[: segment.action_mask.index(True)] for segment in firsts]
    requests = [Request(prompt, TOKENS, sampling, seed + n, urgent=True) for n, prompt in enumerate(prompts)]
    generations = await asyncio.gather(*map(engine.generate, requests))
    segments = list(map(Segment.of, prompts, generations))
    sampled = [logprob for segment in segments for logprob in segment.logprobs]
    scored = await asyncio.to_thread(trainer.logprobs, segments)
    gaps = [abs(a - b) for a, b in zip(sampled, scored, strict=True)]
    most, mean = max(gaps), fmean(gaps)
    if not isinstance(engine, Inexact) or not engine.tolerated_gap:
        if most:
            log.warning(
                "Engine and trainer disagree: a log-prob differs by %.3g. `temper parity` finds the layer.", most
            )
    elif mean > engine.tolerated_gap:
        log.warning(
            "The engine's log-probs differ from the trainer's by %.3g on average, over %g.", mean, engine.tolerated_gap
        )
    return {"parity/max_abs_diff": most, "parity/mean_abs_diff": mean, "parity/tokens": len(gaps)}
