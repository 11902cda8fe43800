"""The softmax over the vocabulary: log-probs, their gradient, and sampling.

A program sums one block of a row, so that a single row keeps many multiprocessors busy. The logits are read once, and
all else is found from the blocks' sums. The blocks depend on the vocabulary alone.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32, int32

from temper.kernels.gpu.tiles import NEVER, checked, cover, launch, padded

_BLOCK, _WARPS = 4096, 4
_PER_ROW = ["temperatures", "tokens", "logprobs", "entropies", "normalizers", "uniforms", "dy"]


def row_blocks(logits: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the options of a kernel whose programs take a block each."""
    rows, vocab = logits.shape
    block = min(_BLOCK, padded(vocab, 8))
    blocks = cover(vocab, block)
    return (rows, blocks), {"VOCAB": vocab, "BLOCK": block, "BLOCKS": padded(blocks), "num_warps": _WARPS}


@triton.jit
def load_block(logits: tl.tensor, block: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """The ids and logits in a block of this program's row."""
    ids = block * BLOCK + tl.arange(0, BLOCK)
    return ids, tl.load(logits + tl.program_id(0).to(tl.int64) * VOCAB + ids, mask=ids < VOCAB, other=NEVER)


@triton.jit
def inverse_temperature(temperatures: tl.tensor) -> Any:
    """Greedy sampling has the log-probs of temperature 1."""
    temperature = tl.load(temperatures + tl.program_id(0))
    return 1 / tl.where(temperature > 0, temperature, 1.0)


@triton.jit(do_not_specialize_on_alignment=_PER_ROW)
def _block_sums(
    logits: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A block's peak, and for its exponents x below that peak the sums of exp(x) and of x exp(x)."""
    block = load_block(logits, tl.program_id(1), VOCAB, BLOCK)[1]
    peak = tl.max(block, 0)
    exponents = (block - tl.where(peak == NEVER, 0.0, peak)) * inverse_temperature(temperatures)
    weights, own = tl.exp(exponents), sums + tl.program_id(0) * 3 * BLOCKS + tl.program_id(1)
    tl.store(own, peak)
    tl.store(own + BLOCKS, tl.sum(weights, 0))
    tl.store(own + 2 * BLOCKS, tl.sum(weights * tl.maximum(exponents, -100.0), 0))


@triton.jit
def block_peak(sums: tl.tensor, BLOCKS: tl.constexpr) -> Any:
    """The peak of this program's block."""
    return tl.load(sums + tl.program_id(0) * 3 * BLOCKS + tl.program_id(1))


@triton.jit
def read_sums(
    sums: tl.tensor, inverse: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
) -> Any:
    """The peak of this program's row, each block's peak, and each block's two sums with exponents below the row's."""
    block = tl.arange(0, BLOCKS)
    own, exists = sums + tl.program_id(0) * 3 * BLOCKS + block, block * BLOCK < VOCAB
    peaks, totals = tl.load(own, mask=exists, other=NEVER), tl.load(own + BLOCKS, mask=exists, other=0.0)
    moments, peak = tl.load(own + 2 * BLOCKS, mask=exists, other=0.0), tl.max(peaks, 0)
    shifts = (peaks - peak) * inverse
    return peak, peaks, totals * tl.exp(shifts), (moments + totals * tl.maximum(shifts, -100.0)) * tl.exp(shifts)


@triton.jit(do_not_specialize_on_alignment=_PER_ROW)
def _log_softmax(
    logits: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
    normalizers: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, inverse = tl.program_id(0), inverse_temperature(temperatures)
    peak, _, totals, moments = read_sums(sums, inverse, VOCAB, BLOCK, BLOCKS)
    token, total = tl.load(tokens + row), tl.sum(totals, 0)
    logit = tl.load(logits + row.to(tl.int64) * VOCAB + token, mask=(token >= 0) & (token < VOCAB), other=NEVER)
    tl.store(logprobs + row, (logit - peak) * inverse - tl.log(total))
    tl.store(entropies + row, tl.log(total) - tl.sum(moments, 0) / total)
    tl.store(normalizers + 2 * row, peak)
    tl.store(normalizers + 2 * row + 1, total)


@triton.jit(do_not_specialize_on_alignment=_PER_ROW)
def _log_softmax_backward(
    logits: tl.tensor,
    temperatures: tl.tensor,
    tokens: tl.tensor,
    normalizers: tl.tensor,
    dy: tl.tensor,
    dlogits: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, inverse = tl.program_id(0), inverse_temperature(temperatures)
    ids, block = load_block(logits, tl.program_id(1), VOCAB, BLOCK)
    peak, total = tl.load(normalizers + 2 * row), tl.load(normalizers + 2 * row + 1)
    slopes = tl.where(ids == tl.load(tokens + row), 1.0, 0.0) - tl.exp((block - peak) * inverse) * (1 / total)
    tl.store(dlogits + row.to(tl.int64) * VOCAB + ids, slopes * (tl.load(dy + row) * inverse), mask=ids < VOCAB)


@triton.jit
def _passing(masses: tl.tensor, quantile: tl.tensor) -> Any:
    """Where the running sum of the masses passes the quantile. If rounding leaves it unreached, the last with any."""
    place = tl.arange(0, masses.shape[0])
    passes = (masses > 0) & (tl.cumsum(masses, 0) > quantile)
    return tl.minimum(tl.min(tl.where(passes, place, masses.shape[0]), 0), tl.max(tl.where(masses > 0, place, 0), 0))


@triton.jit(do_not_specialize_on_alignment=_PER_ROW)
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Finds the block, and then the token in it. A greedy row has mass only at its peak, and the quantile 0."""
    row, inverse = tl.program_id(0), inverse_temperature(temperatures)
    peak, peaks, totals, _ = read_sums(sums, inverse, VOCAB, BLOCK, BLOCKS)
    is_greedy = tl.load(temperatures + row) == 0
    floor = tl.where(is_greedy, peak, NEVER)
    masses = tl.where(peaks < floor, 0.0, totals).to(tl.float64)
    quantile = tl.where(is_greedy, 0.0, tl.load(uniforms + row) * tl.sum(masses, 0))
    number = _passing(masses, quantile)
    quantile -= tl.sum(tl.where(tl.arange(0, BLOCKS) < number, masses, 0.0), 0)
    block = load_block(logits, number, VOCAB, BLOCK)[1]
    weights = tl.where(block < floor, 0.0, tl.exp((block - peak) * inverse)).to(tl.float64)
    tl.store(tokens + row, number * BLOCK + _passing(weights, quantile))


def block_sums(logits: Tensor, temperatures: Tensor) -> Tensor:
    """What `read_sums` reads. The logits must be aligned."""
    grid, options = row_blocks(logits)
    sums = logits.new_empty(grid[0], 3, options["BLOCKS"])
    launch(_block_sums, grid, logits, temperatures, sums, **options)
    return sums


def _logprobs(
    logits: Tensor, temperatures: Tensor, sums: Tensor, tokens: Tensor, entropies: Tensor, normalizers: Tensor
) -> Tensor:
    """Engine and trainer get all results, so that they run one binary."""
    (rows, _), options = row_blocks(logits)
    logprobs = logits.new_empty(rows)
    tensors = logits, temperatures, sums, tokens, logprobs, entropies, normalizers
    launch(_log_softmax, (rows,), *tensors, **options | {"num_warps": 1})
    return logprobs


def log_softmax(
    logits: Tensor,
    temperatures: Tensor,
    tokens: Tensor,
    entropies: Tensor | None = None,
    normalizers: Tensor | None = None,
) -> Tensor:
    logits, rows = checked(logits, float32), logits.shape[0]
    entropies = logits.new_empty(rows) if entropies is None else entropies
    normalizers = logits.new_empty(rows, 2) if normalizers is None else normalizers
    return _logprobs(logits, temperatures, block_sums(logits, temperatures), tokens, entropies, normalizers)


def log_softmax_backward(
    dy: Tensor, logits: Tensor, temperatures: Tensor, tokens: Tensor, normalizers: Tensor
) -> Tensor:
    dlogits, (grid, options) = torch.empty_like(logits, dtype=bfloat16), row_blocks(logits)
    tensors = checked(logits, float32), temperatures, tokens, normalizers, dy, dlogits
    launch(_log_softmax_backward, grid, *tensors, **options)
    return dlogits


def sample(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    logits, ((rows, _), options) = checked(logits, float32), row_blocks(logits)
    sums, tokens = block_sums(logits, temperatures), logits.new_empty(rows, dtype=int32)
    launch(_sample, (rows,), logits, temperatures, sums, uniforms, tokens, **options | {"num_warps": 8})
    return tokens, _logprobs(logits, temperatures, sums, tokens, logits.new_empty(rows), logits.new_empty(rows, 2))
