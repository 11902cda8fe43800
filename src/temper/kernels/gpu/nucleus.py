"""Top-k and top-p without a sort. Both keep the likeliest tokens until their sizes add up to enough.

A token's size is 1 for top-k and its mass for top-p. Tokens fall into bins by their distance from the row's peak.
Passes over the row, a block to a program, narrow down the bins in which the set may end, until one is left. Only that
bin's tokens are gathered and searched. A block whose peak lies beyond the bins in question is not read.

Sums of floats have a fixed order, and the gathered tokens' sizes are integers. So a set depends on its row alone.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32, float64, int32, int64

from temper.kernels.gpu.softmax import block_peak, block_sums, inverse_temperature, load_block, read_sums, row_blocks
from temper.kernels.gpu.tiles import NEVER, checked, launch

_WAYS, _PASSES = 16, 2
_PEAK, _INVERSE, _SCALE, _ENOUGH, _FIRST, _LEFT, _BEFORE, _FIELDS = map(tl.constexpr, range(8))
"""A row's state: its peak, its inverse temperature, the bins to a logit, and the size that the set needs. Then the
first of the bins in question, their number (0 if the row is not cut), and the size of all bins before them."""
_ONE = tl.constexpr(2.0**40)
"""The likeliest token's size as an integer."""
_TOP_K_REACH = tl.constexpr(32.0)
"""How far below the peak top-k's last bin begins."""
_LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _field(states: tl.tensor, FIELD: tl.constexpr) -> Any:
    return states + tl.program_id(0) * _FIELDS + FIELD


@triton.jit
def _read(states: tl.tensor, FIELD: tl.constexpr) -> Any:
    return tl.load(_field(states, FIELD)).to(tl.float32)


@triton.jit
def _bin(logits: tl.tensor, states: tl.tensor, BINS: tl.constexpr) -> Any:
    """The last bin has no end."""
    return tl.floor(tl.minimum((_read(states, _PEAK) - logits) * _read(states, _SCALE), BINS - 1.0))


@triton.jit
def _size(logits: tl.tensor, states: tl.tensor, IS_TOP_K: tl.constexpr) -> Any:
    if IS_TOP_K:
        return tl.where(logits > NEVER, 1.0, 0.0)
    return tl.exp((logits - _read(states, _PEAK)) * _read(states, _INVERSE))


@triton.jit
def _key(logits: tl.tensor, ids: tl.tensor) -> Any:
    """An int64 that is higher for the token that is kept sooner. Both zeros are one logit."""
    bits = logits.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, _LOWEST - bits, bits).to(tl.int64) << 31 | (2**31 - 1 - ids)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "limits"])
def _begin(
    sums: tl.tensor,
    temperatures: tl.tensor,
    limits: tl.tensor,
    states: tl.tensor,
    counts: tl.tensor,
    IS_TOP_K: tl.constexpr,
    BINS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, inverse = tl.program_id(0), inverse_temperature(temperatures)
    peak, _, totals, moments = read_sums(sums, inverse, VOCAB, BLOCK, BLOCKS)
    limit, total = tl.load(limits + row), tl.sum(totals.to(tl.float64), 0)
    if IS_TOP_K:
        is_cut, reach, enough = (limit > 0) & (limit < VOCAB), _TOP_K_REACH, limit.to(tl.float64)
    else:
        is_cut, enough = limit < 1, (limit.to(tl.float64) - tl.full((), 1e-7, tl.float64)) * total
        # At most half of the tail that is cut lies beyond either reach. The second is Markov's inequality.
        mean_distance = 1e-3 - tl.sum(moments, 0) / tl.sum(totals, 0)
        reach = tl.minimum(tl.log(2 * VOCAB / (1 - limit)), 2 * mean_distance / (1 - limit)) / inverse
    tl.store(_field(states, _PEAK), peak)
    tl.store(_field(states, _INVERSE), inverse)
    tl.store(_field(states, _SCALE), BINS / reach)
    tl.store(_field(states, _ENOUGH), enough)
    tl.store(_field(states, _FIRST), 0.0)
    tl.store(_field(states, _LEFT), tl.where(is_cut & (total > 0) & (tl.load(temperatures + row) > 0), BINS, 0))
    tl.store(_field(states, _BEFORE), 0.0)
    tl.store(counts + row, 0)


@triton.jit
def _tally(
    logits: tl.tensor,
    sums: tl.tensor,
    states: tl.tensor,
    tallies: tl.tensor,
    WAYS: tl.constexpr,
    IS_TOP_K: tl.constexpr,
    BINS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Divides the bins in question into `WAYS` parts, and sums a block's sizes up to the end of each but the last."""
    first, part = _read(states, _FIRST), _read(states, _LEFT) * (1 / WAYS)
    own = tallies + tl.program_id(0) * WAYS * BLOCKS + tl.program_id(1)
    if (part > 0) & (_bin(block_peak(sums, BLOCKS), states, BINS) < first + (WAYS - 1) * part):
        block = load_block(logits, tl.program_id(1), VOCAB, BLOCK)[1]
        bins, sizes = _bin(block, states, BINS), _size(block, states, IS_TOP_K)
        for way in tl.static_range(WAYS - 1):  # A clamp and a product take fewer instructions than `tl.where`.
            tl.store(own + way * BLOCKS, tl.sum(tl.clamp(first + (way + 1) * part - bins, 0.0, 1.0) * sizes, 0))
    else:
        tl.store(own + tl.arange(0, WAYS) * BLOCKS, 0.0)


@triton.jit
def _narrow(
    tallies: tl.tensor,
    states: tl.tensor,
    WAYS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Leaves in question the first part up to whose end there is enough."""
    way, block = tl.arange(0, WAYS), tl.arange(0, BLOCKS)[None, :]
    at, exists = (tl.program_id(0) * WAYS + way[:, None]) * BLOCKS + block, block * BLOCK < VOCAB
    sizes = tl.sum(tl.load(tallies + at, mask=exists & (way[:, None] < WAYS - 1), other=0.0).to(tl.float64), 1)
    is_short = (sizes < tl.load(_field(states, _ENOUGH))) & (way < WAYS - 1)
    first, part, before = _read(states, _FIRST), _read(states, _LEFT) * (1 / WAYS), tl.load(_field(states, _BEFORE))
    tl.debug_barrier()
    tl.store(_field(states, _FIRST), first + tl.sum(tl.where(is_short, part, 0.0), 0))
    tl.store(_field(states, _LEFT), part)
    tl.store(_field(states, _BEFORE), tl.max(tl.where(is_short, sizes, before), 0))


@triton.jit
def _gather(
    logits: tl.tensor,
    sums: tl.tensor,
    states: tl.tensor,
    counts: tl.tensor,
    gathered: tl.tensor,
    BINS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Lists the tokens of the bin in which the set ends, in any order."""
    row, last = tl.program_id(0), _read(states, _FIRST)
    if (_read(states, _LEFT) > 0) & (_bin(block_peak(sums, BLOCKS), states, BINS) <= last):
        # A thread holds whole columns, and so needs the other threads only to find where each column begins.
        ids = tl.program_id(1) * BLOCK + tl.arange(0, 8)[:, None] * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[None, :]
        block = tl.load(logits + row.to(tl.int64) * VOCAB + ids, mask=ids < VOCAB, other=NEVER)
        takes = ((_bin(block, states, BINS) == last) & (block > NEVER)).to(tl.int32)
        in_column = tl.sum(takes, 0)
        ends = tl.atomic_add(counts + row, tl.sum(in_column, 0), sem="relaxed") + tl.cumsum(in_column, 0)
        tl.store(gathered + row.to(tl.int64) * VOCAB + (ends[None, :] - tl.cumsum(takes, 0)), ids, mask=takes > 0)


@triton.jit
def _gathered(
    logits: tl.tensor, ids: tl.tensor, states: tl.tensor, place: tl.tensor, count: tl.tensor, IS_TOP_K: tl.constexpr
) -> Any:
    """The keys and sizes of some of a row's gathered tokens. Past their end, keys are below any token's."""
    own = tl.load(ids + place, mask=place < count, other=0)
    values = tl.load(logits + own, mask=place < count, other=NEVER)
    return _key(values, own), (_size(values, states, IS_TOP_K) * _ONE).to(tl.int64)


@triton.jit
def _search(
    logits: tl.tensor,
    states: tl.tensor,
    counts: tl.tensor,
    gathered: tl.tensor,
    bars: tl.tensor,
    IS_TOP_K: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Halves the range of the gathered tokens' keys until it holds one token, which is the set's last."""
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own, ids, count = logits + row * VOCAB, gathered + row * VOCAB, tl.load(counts + row)
    missing = tl.maximum((tl.load(_field(states, _ENOUGH)) - tl.load(_field(states, _BEFORE))) * _ONE, 1.0)
    first_keys, first_sizes = _gathered(own, ids, states, place, count, IS_TOP_K)  # Seldom are there more.
    high = tl.max(first_keys, 0)
    low = tl.min(tl.where(place < count, first_keys, high), 0)
    for start in range(BLOCK, count, BLOCK):
        keys = _gathered(own, ids, states, start + place, count, IS_TOP_K)[0]
        low = tl.minimum(low, tl.min(tl.where(start + place < count, keys, high), 0))
        high = tl.maximum(high, tl.max(keys, 0))
    from_low, above_high = count, 0  # How many keys are at or above `low`, and above `high`.
    while from_low - above_high > 1:
        middle = low + (high - low + 1) // 2
        totals, tokens = tl.where(first_keys >= middle, first_sizes, 0), (first_keys >= middle).to(tl.int32)
        for start in range(BLOCK, count, BLOCK):
            keys, sizes = _gathered(own, ids, states, start + place, count, IS_TOP_K)
            totals += tl.where(keys >= middle, sizes, 0)
            tokens += (keys >= middle).to(tl.int32)
        if tl.sum(totals, 0).to(tl.float64) >= missing:
            low, from_low = middle, tl.sum(tokens, 0)
        else:
            high, above_high = middle - 1, tl.sum(tokens, 0)
    tl.store(bars + row, low)


@triton.jit
def _cut(
    logits: tl.tensor,
    sums: tl.tensor,
    counts: tl.tensor,
    bars: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """With no gathered token, the row is not cut, or all its tokens are not enough."""
    row, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, bar, peak = logits + row.to(tl.int64) * VOCAB + ids, tl.load(bars + row), block_peak(sums, BLOCKS)
    if (tl.load(counts + row) > 0) & (peak > NEVER):
        block = tl.load(own, mask=(ids < VOCAB) & (_key(peak, 0) >= bar), other=NEVER)
        tl.store(own, tl.where(_key(block, ids) >= bar, block, NEVER), mask=ids < VOCAB)


def _keep(logits: Tensor, temperatures: Tensor, limits: Tensor) -> None:
    """The limits are top-k's if they are integers, and otherwise top-p's."""
    grid, blocks = row_blocks(logits)
    rows, bins, is_top_k, vocab = grid[0], _WAYS**_PASSES, limits.dtype is int32, blocks["VOCAB"]
    sums, tallies = block_sums(logits, temperatures), logits.new_empty(rows, _WAYS, blocks["BLOCKS"])
    states, counts = logits.new_empty(rows, _FIELDS.value, dtype=float64), logits.new_empty(rows, dtype=int32)
    launch(_begin, (rows,), sums, temperatures, limits, states, counts, is_top_k, bins, **blocks | {"num_warps": 1})
    for _ in range(_PASSES):  # Its products with 0 and 1 are exact, so fusing them changes no bit.
        launch(_tally, grid, logits, sums, states, tallies, _WAYS, is_top_k, bins, enable_fp_fusion=True, **blocks)
        launch(_narrow, (rows,), tallies, states, _WAYS, **blocks)
    gathered, bars = logits.new_empty(rows, vocab, dtype=int32), logits.new_empty(rows, dtype=int64)
    launch(_gather, grid, logits, sums, states, counts, gathered, bins, **blocks)
    launch(_search, (rows,), logits, states, counts, gathered, bars, is_top_k, vocab, blocks["BLOCK"], num_warps=8)
    launch(_cut, grid, logits, sums, counts, bars, **blocks)


def truncate(logits: Tensor, temperatures: Tensor, top_p: Tensor | None, top_k: Tensor | None) -> None:
    """Top-k, then top-p of what is left. Ties go to the lower id. A NaN stays, for the sampler to report."""
    aligned = checked(logits, float32)
    for limits in (top_k, top_p):
        if limits is not None:
            _keep(aligned, temperatures, limits)
    if aligned is not logits:
        logits.copy_(aligned)
