"""A gap between the engine's log-probs and the trainer's at equal weights, such as other engines have."""

import math
from statistics import fmean

import torch

from temper.run.loop import Loop
from temper.seeds import derive_seed

EVERY = 10
TARGET = 0.05
"""The mean gap of bf16 engines on SmolLM2-135M."""
_FIRST_DEVIATION, _MOST_DEVIATION, _NOISE_ROWS = 0.125, 2.0, 1 << 14


class Gap:
    """As a bf16 engine does, this samples from logits that are off, and records the log-probs of those.

    A fixed noise would fade from the log-probs as the policy grows sure, so each measurement steers its deviation.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self._deviation, engine = loop, _FIRST_DEVIATION, loop.engine.engine
        draw, shape = engine._draw, (_NOISE_ROWS, engine.model.config.vocab_size)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))

        def noisy(due, logits):
            rows = [derive_seed(one.request.seed, len(one.tokens), "gap") % _NOISE_ROWS for one in due]
            return draw(due, logits + self._deviation * noise[rows])

        engine._draw, loop.engine.tolerated_gap = noisy, math.inf

    def measure(self) -> dict[str, float]:
        """On the batch that was just generated. The loop's own probe takes too few tokens for a mean."""
        loop = self._loop
        waiting = [episode for _, group in sorted(loop.buffer._finished.items()) for episode in group]
        segments = [one for episode in waiting if episode.lag(loop.step) == 0 for one in episode.segments]
        if loop.step % EVERY or not segments:
            return {}
        sampled = [logprob for segment in segments for logprob in segment.logprobs]
        gap = fmean(abs(a - b) for a, b in zip(sampled, loop.trainer.logprobs(segments), strict=True))
        self._deviation = min(_MOST_DEVIATION, self._deviation * math.sqrt(TARGET / max(gap, TARGET / 4)))
        return {"gap": gap}
