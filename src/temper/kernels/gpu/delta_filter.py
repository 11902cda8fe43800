"""The short convolution before the gated delta rule, with its SiLU and L2 norm, and their gradient.

A program has 16 rows of one head of the queries, the keys or the values.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32

from temper.kernels.delta_table import CHUNK, DeltaInputs, DeltaShape, ScanTable
from temper.kernels.gpu.delta_tiles import (
    ROWS,
    WAVE,
    Wave,
    find_chunk,
    grad_rows,
    load_and_keep,
    load_input,
    paging,
    places,
    sizes,
    tile_rows,
)
from temper.kernels.gpu.tiles import checked, cover, launch, row_stride

_WARPS = 4
_COLUMNS = tl.constexpr(128)


@triton.jit(do_not_specialize=[*WAVE, "steps", "entry"])
def _delta_filter(
    qkv: tl.tensor,
    steps: tl.tensor,
    filters: tl.tensor,
    cache: tl.tensor,
    entry: tl.tensor,
    spans: tl.tensor,
    earlier: tl.tensor,
    first_span: tl.tensor,
    end_span: tl.tensor,
    first_tile: tl.tensor,
    key_heads: tl.tensor,
    out: tl.tensor,
    dheads: tl.tensor,
    dfilters: tl.tensor,
    STEP: tl.constexpr,
    TAPS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Rows of `qkv` are `steps` * STEP apart. With `dheads`, `out` takes the gradient for the convolution's sums."""
    tile, head = tl.program_id(1), tl.program_id(0)
    chunk = find_chunk(spans, first_span, end_span, first_tile + tile)
    if chunk[4] >= chunk[2]:
        return
    channels, is_normed = key_heads * (2 * KEY_DIM + GROUP * VALUE_DIM), head < 2 * key_heads
    c, of_values = tl.arange(0, max(KEYS, VALUES))[None, :], (head - 2 * key_heads) * VALUE_DIM
    column = tl.where(is_normed, head * KEY_DIM, 2 * key_heads * KEY_DIM + of_values) + c
    live = c < (KEY_DIM if KEY_DIM == VALUE_DIM else tl.where(is_normed, KEY_DIM, VALUE_DIM))
    inside = live & (chunk[4] + tl.arange(0, ROWS)[:, None] < chunk[2])
    place, source = (chunk, earlier, cache, entry if dheads is None else 0), (qkv, steps * STEP, channels, 0)

    total = tl.zeros(inside.shape, tl.float32)
    filters += tl.broadcast_to(column, inside.shape)  # Each thread loads its own, and so waits for no other.
    for back in tl.static_range(TAPS - 1, 0, -1):
        weight = tl.load(filters + (TAPS - 1 - back) * channels, mask=live, other=0.0)
        total = tl.fma(load_input(place, source, back, column, live).to(tl.float32), weight, total)
    weight = tl.load(filters + (TAPS - 1) * channels, mask=live, other=0.0)
    total = tl.fma(load_and_keep(place, source, column, live), weight, total)
    opening = tl.sigmoid(total)
    x, scale = total * opening, tl.where(head < key_heads, KEY_DIM**-0.5, 1.0)
    inverse = tl.where(is_normed, tl.rsqrt(tl.sum(x * x, 1) + 1e-6), 1.0)[:, None]

    if dheads is None:
        result = x * (inverse * scale)
    else:
        width = key_heads * GROUP * (2 * KEY_DIM + VALUE_DIM)
        first = tl.where(is_normed, head * KEY_DIM * GROUP, 2 * key_heads * GROUP * KEY_DIM + of_values)
        own = tile_rows(dheads, tile, width)[:, None] + first + c
        grad = tl.load(own, mask=inside, other=0.0).to(tl.float32)
        for member in tl.static_range(1, GROUP):
            grad += tl.load(own + member * KEY_DIM, mask=inside & is_normed, other=0.0).to(tl.float32)
        along = tl.where(is_normed, tl.sum(grad * x, 1), 0.0)[:, None] * inverse * inverse
        result = (grad - x * along) * (inverse * scale) * (opening + x * (1 - opening))
        for back in tl.static_range(TAPS):
            dweight = tl.sum(result * load_input(place, source, back, column, live).to(tl.float32), 0)[None, :]
            tl.store(dfilters + (tile.to(tl.int64) * TAPS + TAPS - 1 - back) * channels + column, dweight, mask=live)
    tl.store(tile_rows(out, tile, channels)[:, None] + column, result, mask=inside)


@triton.jit(do_not_specialize=[*WAVE, "rows"])
def _delta_unfilter(
    dsums: tl.tensor,
    filters: tl.tensor,
    spans: tl.tensor,
    earlier: tl.tensor,
    first_span: tl.tensor,
    end_span: tl.tensor,
    first_tile: tl.tensor,
    key_heads: tl.tensor,
    grads: tl.tensor,
    grad_stride: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    REACH: tl.constexpr,
    TAPS: tl.constexpr,
    PER_KEY_HEAD: tl.constexpr,
) -> None:
    """The gradient for the chunk's rows and, if it is a span's first, for those that the convolution read before it."""
    tile, channels = tl.program_id(1), key_heads * PER_KEY_HEAD
    chunk = find_chunk(spans, first_span, end_span, first_tile + tile)
    _, first, length, offset, start, _ = chunk
    column, boundary = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :], first // ROWS * ROWS
    filters += tl.broadcast_to(column, (ROWS, _COLUMNS))
    for back in range(0, tl.where(start < length, tl.where(start == boundary, 2, 1), 0) * ROWS, ROWS):
        position, dx = start - back + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, _COLUMNS), tl.float32)
        for ahead in tl.static_range(TAPS):
            is_own = (position + ahead >= boundary) & (position + ahead < length) & (column < channels)
            at = tile_rows(dsums, tile, channels)[:, None] + (ahead - back) * channels + column
            weight = tl.load(filters + (TAPS - 1 - ahead) * channels, mask=is_own, other=0.0)
            dx = tl.fma(tl.load(at, mask=is_own, other=0.0).to(tl.float32), weight, dx)
        row = grad_rows(chunk, position, rows, REACH)
        is_read = (position >= tl.maximum(boundary + 1 - TAPS, 0)) & (position < length)
        tl.store(grads + row * grad_stride + column, dx, mask=is_read & (column < channels))
        is_old = is_read & (position < first) & (tl.program_id(0) == 0)
        tl.store(owners + row - rows, tl.load(earlier + offset + position, mask=is_old), mask=is_old)


def reach(shape: DeltaShape) -> int:
    """The most rows before its own that a span reads."""
    return CHUNK + shape.taps - 2


def _run(
    inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, cache: Tensor | None, wave: Wave, *results: Any
) -> None:
    qkv, step = inputs.qkv, math.gcd(8, shape.key_dim, shape.value_dim)
    if row_stride(qkv, bfloat16) % step or qkv.storage_offset() % 8:  # The kernel loads 16 bytes at a time.
        qkv = qkv.clone(memory_format=torch.contiguous_format)
    arguments = qkv.stride(0) // step, checked(inputs.filter, float32), *paging(cache, qkv)
    grid, options = (2 * shape.key_heads + shape.value_heads, wave.tiles), sizes(shape) | {"num_warps": _WARPS}
    launch(_delta_filter, grid, qkv, *arguments, *places(shape, table, wave), *results, step, shape.taps, **options)


def apply_filter(inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, cache: Tensor | None, wave: Wave) -> Tensor:
    """Returns [queries | keys | values], in 16 rows for each tile. Those past a span's end are left unwritten."""
    out = inputs.qkv.new_empty(wave.tiles * CHUNK, sum(shape.channels))
    _run(inputs, shape, table, cache, wave, out, None, None)
    return out


def filter_backward(
    dheads: Tensor, inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, wave: Wave, grads: Tensor, owners: Tensor
) -> Tensor:
    """Returns the filter's gradient, and writes that of the inputs to `grads`, and whose each spare row is to `owners`.

    `dheads` is the gradient for `apply_filter`, but with a query and a key for each value head.
    """
    channels = sum(shape.channels)
    dsums, dfilters = dheads.new_empty(len(dheads), channels), inputs.filter.new_zeros(wave.tiles, shape.taps, channels)
    _run(inputs, shape, table, None, wave, dsums, dheads, dfilters)
    arguments = inputs.filter, *places(shape, table, wave), grads, grads.stride(0), len(inputs.qkv), owners
    grid = cover(channels, _COLUMNS.value), wave.tiles
    constants = reach(shape), shape.taps, channels // shape.key_heads
    launch(_delta_unfilter, grid, dsums, *arguments, *constants, num_warps=_WARPS, num_stages=1)
    return dfilters.sum(0)
