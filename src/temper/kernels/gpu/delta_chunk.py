"""The part of the gated delta rule that needs no state, for all chunks at once: it makes the matrices of each."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32

from temper.kernels.delta_table import CHUNK, DeltaInputs, DeltaShape, ScanTable
from temper.kernels.gpu.delta_filter import apply_filter
from temper.kernels.gpu.delta_tiles import (
    ROWS,
    WAVE,
    Source,
    Wave,
    block,
    find_chunk,
    fine_product,
    load_and_keep,
    paging,
    places,
    product,
    sizes,
    tile_rows,
)
from temper.kernels.gpu.tiles import launch, load_columns, row_stride, store_columns

GATING = ["decays", "betas", "a_log", "dt_bias", "decay_stride", "beta_stride"]


class Chunks(NamedTuple):
    """From a state S, a chunk writes U = squares[1] (V - faded K S). Its output is faded Q S + squares[0] U.

    The next state is fade S + (to_end K).T U. `faded` is the decay from the chunk's start to a row, `to_end` that from
    the row to the chunk's end, and `fade` the whole.
    """

    filtered: Tensor
    """[tiles * 16, Q | K | V]"""
    decayed: Tensor | None
    """With a decay for each channel, [tiles * 16, faded Q | faded K | to_end K] for each value head."""
    squares: Tensor
    """[tiles, heads, 3, 16, 16]. The last has the keys' decayed products, for the backward pass."""
    fades: Tensor
    """[tiles, heads, fade] with a decay for each channel, and otherwise [tiles, heads, faded | to_end]."""


def gating(inputs: DeltaInputs, shape: DeltaShape) -> tuple[list[Any], dict[str, Any]]:
    """The first arguments, and the options, of a kernel that reads a chunk's decays and betas."""
    strides = [row_stride(rows, bfloat16) for rows in inputs[1:3]]
    options = sizes(shape) | {"BOUND": shape.lower_bound, "PER_CHANNEL": shape.per_channel}
    return [*inputs[1:3], inputs.a_log.contiguous(), inputs.dt_bias.contiguous(), *strides], options


@triton.jit
def log_decays(x: tl.tensor, rate: tl.tensor, BOUND: tl.constexpr) -> Any:
    if BOUND < 0:
        logs = BOUND * tl.sigmoid(rate * x)
    else:
        small = tl.exp(-tl.abs(x))  # The series takes over where 1 + small loses its digits.
        log1p = tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        logs = -rate * (tl.maximum(x, 0) + log1p)
    return logs


@triton.jit
def halves(half: tl.tensor) -> Any:
    """Splits the chunk into blocks of two halves. Each pair of rows lies in the halves of one block, for one size.

    Returns those pairs [later, earlier], and for each row the decays between it and its block's middle. The decay
    between a pair is the product of two such factors. Neither is above 1, so the strongest decay cannot overflow.
    """
    t, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    is_later = t // half % 2 == 1
    between = (t // half == j // half) & ((j <= t) == is_later)
    return is_later & (j // half == t // half - 1), between.to(tl.float32)


@triton.jit
def head_decays(logs: tl.tensor) -> Any:
    """With one decay for a head: `faded` and `to_end` [16], and the decays between pairs of rows [later, earlier]."""
    t, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    so_far, later = tl.sum(tl.where(t <= j, logs, 0.0), 0), tl.sum(tl.where(t > j, logs, 0.0), 0)
    between = tl.where(t > j, tl.exp(so_far[:, None] - so_far[None, :]), (t == j).to(tl.float32))
    return tl.exp(so_far), tl.exp(later), between


@triton.jit
def _invert(lower: tl.tensor) -> Any:
    """The inverse of 1 + `lower`, in ever larger blocks."""
    t, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    inverse = (t == j).to(tl.float32) - tl.where(halves(1)[0], lower, 0.0)
    for level in tl.static_range(1, 4):
        inverse -= fine_product(inverse, fine_product(tl.where(halves(1 << level)[0], lower, 0.0), inverse))
    return inverse


@triton.jit(do_not_specialize=[*GATING, *WAVE, "entry"])
def _delta_chunks(
    decays: tl.tensor,
    betas: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    decay_stride: tl.tensor,
    beta_stride: tl.tensor,
    cache: tl.tensor,
    entry: tl.tensor,
    spans: tl.tensor,
    earlier: tl.tensor,
    first_span: tl.tensor,
    end_span: tl.tensor,
    first_tile: tl.tensor,
    key_heads: tl.tensor,
    filtered: tl.tensor,
    decayed: tl.tensor,
    squares: tl.tensor,
    fades: tl.tensor,
    BOUND: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    chunk = find_chunk(spans, first_span, end_span, first_tile + tile)
    if chunk.start >= chunk.length:
        return
    heads, channels = key_heads * GROUP, key_heads * (2 * KEY_DIM + GROUP * VALUE_DIM)
    live, at = chunk.start + tl.arange(0, ROWS) < chunk.length, tile.to(tl.int64) * heads + head
    own = tile_rows(filtered, tile, channels) + head // GROUP * KEY_DIM
    q, k = load_columns(own, live, 0, KEY_DIM, KEYS), load_columns(own + key_heads * KEY_DIM, live, 0, KEY_DIM, KEYS)
    gates: tl.constexpr = KEY_DIM if PER_CHANNEL else 1
    c, place = tl.arange(0, KEYS if PER_CHANNEL else 1)[None, :], (chunk, earlier, cache, entry)
    x = load_and_keep(place, Source(decays, decay_stride, heads * gates, channels), head * gates + c, c < gates)
    x += tl.load(dt_bias + head * gates + c, mask=c < gates, other=0.0)
    logs = log_decays(x, tl.exp(tl.load(a_log + head)), BOUND)
    logit = load_and_keep(place, Source(betas, beta_stride, heads, channels + heads * gates), head, head >= 0)
    beta = tl.sigmoid(logit)

    t, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    if PER_CHANNEL:
        q, k = q.to(tl.float32), k.to(tl.float32)
        query_dots, key_dots = tl.where(t == j, tl.sum(q * k, 1)[:, None], 0.0), tl.zeros((ROWS, ROWS), tl.float32)
        for level in range(4):
            pairs, between = halves(1 << level)
            factor = tl.exp(fine_product(between, logs))
            near = (k * factor).to(tl.bfloat16)
            key_dots += tl.where(pairs, product(near, tl.trans(near)), 0.0)
            query_dots += tl.where(pairs, product(q * factor, tl.trans(near)), 0.0)
        faded = tl.exp(fine_product((j <= t).to(tl.float32), logs))
        to_end = tl.exp(fine_product((j > t).to(tl.float32), logs))
        to = tile_rows(decayed, tile, 3 * heads * KEY_DIM) + head * KEY_DIM
        store_columns(to, live, q * faded, 0, KEY_DIM, False)
        store_columns(to + heads * KEY_DIM, live, k * faded, 0, KEY_DIM, False)
        store_columns(to + 2 * heads * KEY_DIM, live, k * to_end, 0, KEY_DIM, False)
        tl.store(fades + at * KEYS + c, tl.exp(tl.sum(logs, 0))[None, :])
    else:
        faded, to_end, between = head_decays(logs)
        query_dots, key_dots = tl.dot(q, tl.trans(k)) * between, tl.where(t > j, tl.dot(k, tl.trans(k)) * between, 0.0)
        tl.store(fades + at * 2 * ROWS + j, faded[None, :])
        tl.store(fades + at * 2 * ROWS + ROWS + j, to_end[None, :])
    square = block(squares + at * 3 * ROWS * ROWS, ROWS, ROWS)
    tl.store(square, query_dots)
    tl.store(square + ROWS * ROWS, _invert(beta * key_dots) * tl.trans(beta))
    tl.store(square + 2 * ROWS * ROWS, key_dots)


def make_chunks(inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, cache: Tensor | None, wave: Wave) -> Chunks:
    filtered, (arguments, options) = apply_filter(inputs, shape, table, cache, wave), gating(inputs, shape)
    grid, new = (wave.tiles, shape.value_heads), filtered.new_empty
    decayed = new(len(filtered), 3 * shape.decays) if shape.per_channel else None
    fades = new(*grid, options["KEYS"] if shape.per_channel else 2 * CHUNK, dtype=float32)
    chunks = Chunks(filtered, decayed, new(*grid, 3, CHUNK, CHUNK), fades)
    arguments += [*paging(cache, filtered), *places(shape, table, wave), *chunks]
    launch(_delta_chunks, grid, *arguments, **options, num_warps=4 if shape.per_channel else 1, num_stages=1)
    return chunks
