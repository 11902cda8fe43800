"""Draws one token for each row of logits, and records the distribution that it came from."""

from collections.abc import Iterable, Sequence
from ctypes import c_char
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from temper import kernels
from temper.errors import JobError
from temper.generation import Sampling
from temper.seeds import derive_seed
from temper.token_sets import TopPSet


class SampledToken(NamedTuple):
    token: int
    logprob: float
    top_p_set: TopPSet | None


def uniform(seed: int, position: int, *purpose: str) -> float:
    """A random number in [0, 1). There is no generator state, so batching and preemption cannot change it."""
    return (derive_seed(seed, position, *purpose) >> 10) / 2**53


def uniforms(seeds_and_positions: Iterable[tuple[int, int]]) -> NDArray[np.float64]:
    """The same numbers as `uniform`, for a whole batch."""
    digests, new_hash = [], blake2b(digest_size=8).copy  # A copy takes half the time of a new one.
    for pair in seeds_and_positions:
        (hashed := new_hash()).update(b"(%d, %d)" % pair)
        digests.append(hashed.digest())
    quantiles: NDArray[np.float64] = (np.frombuffer(b"".join(digests), ">u8") >> 11) / 2**53
    return quantiles


class Draws:
    """A token for each row of `logits` [rows, vocab], at the `quantiles`. Only `read` waits for the device.

    The logits become minus infinity outside each row's top-p set. With `packs`, those sets are recorded.
    """

    def __init__(self, logits: Tensor, samplings: Sequence[Sampling], quantiles: ArrayLike, *, packs: bool) -> None:
        top_p = np.array([sampling.top_p for sampling in samplings], np.float32)
        top_k = np.array([sampling.top_k for sampling in samplings], np.int32)
        temperature = np.array([sampling.temperature for sampling in samplings], np.float32)
        arrays, ops = (temperature, np.asarray(quantiles, np.float64), top_p, top_k), kernels.on(logits)
        temperatures, at, top_ps, top_ks = kernels.upload(arrays, logits.device)
        has_top_p, has_top_k = top_p.min() < 1, top_k.any()
        if has_top_p or has_top_k:
            ops.truncate(logits, temperatures, top_ps if has_top_p else None, top_ks if has_top_k else None)
        results = ops.sample(logits, temperatures, at)
        self.tokens = results[0]
        """On the device. They are valid ids even where the logits were not finite, so the next step can take them."""
        self._download = kernels.Download([*results, ops.pack_sets(logits)] if packs else results, logits.device)

    def read(self) -> tuple[list[int], list[float], Sequence[TopPSet | None]]:
        """The tokens, their log-probs, and their top-p sets."""
        tokens, logprobs, *packed = self._download.wait()
        if np.isnan(logprobs).any():
            raise JobError("the model's logits are not finite: its weights are damaged, or training has diverged")
        return tokens.tolist(), logprobs.tolist(), _streams(packed[0]) if packed else [None] * len(tokens)


def _streams(rows: NDArray[np.int32]) -> list[TopPSet]:
    memory: Any = (c_char * rows.nbytes).from_buffer(rows.data)  # Its slices are bytes, with no view in between.
    starts = range(rows.itemsize, rows.nbytes, rows.strides[0])
    return [memory[start : start + size] for start, size in zip(starts, rows[:, 0].tolist(), strict=True)]


def sample_tokens(
    logits: Tensor, samplings: Sequence[Sampling], quantiles: Sequence[float], *, packs: bool = True
) -> list[SampledToken]:
    """Draws the tokens and waits for them."""
    return list(map(SampledToken, *Draws(logits, samplings, quantiles, packs=packs).read()))


def top_logprobs(logits: Tensor, temperature: float, drawn: SampledToken, count: int) -> list[tuple[int, float]]:
    """The likeliest tokens where `drawn` was sampled. `logits` [vocab] are as `Draws` left them."""
    values, tokens = logits.topk(min(count, len(logits)))
    gaps = ((values - logits[drawn.token]) / (temperature or 1)).tolist()
    return [(token, drawn.logprob + gap) for token, gap in zip(tokens.tolist(), gaps, strict=True) if gap > -torch.inf]
