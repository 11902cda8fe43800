"""The short convolution before the gated delta rule, with its SiLU and L2 norm, and their gradient.

A program has 16 rows of one head of the queries, the keys or the values.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32

from temper.kernels.delta_table import CHUNK, DeltaInputs, DeltaShape, ScanTable
from temper.kernels.gpu.delta_tiles import (
    ROWS,
    WAVE,
    Source,
    Wave,
    find_chunk,
    grad_rows,
    in_steps,
    load_and_keep,
    load_input,
    paging,
    places,
    sizes,
    tile_rows,
)
from temper.kernels.gpu.tiles import checked, cover, launch

_WARPS = 4
_COLUMNS = tl.constexpr(128)


@triton.jit
def _head_columns(key_heads: tl.tensor, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """This program's columns of [queries | keys | values], which of them exist, and whether they are normed."""
    head, c = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    is_normed = head < 2 * key_heads
    first = tl.where(is_normed, head * KEY_DIM, 2 * key_heads * KEY_DIM + (head - 2 * key_heads) * VALUE_DIM)
    return first + c, c < (KEY_DIM if KEY_DIM == VALUE_DIM else tl.where(is_normed, KEY_DIM, VALUE_DIM)), is_normed


@triton.jit
def _activate(place: tl.tuple, source: Source, filters: tl.tensor, columns: tl.tuple, TAPS: tl.constexpr) -> Any:
    """Returns the convolution's SiLU, the sigmoid in that, and what the norm multiplies each row by."""
    column, live, is_normed = columns
    total = tl.zeros((ROWS, column.shape[1]), tl.float32)
    filters += tl.broadcast_to(column, total.shape)  # Each thread loads its own, and so waits for no other.
    for tap in tl.static_range(TAPS - 1):
        weight = tl.load(filters + tap * source.width, mask=live, other=0.0)
        total = tl.fma(load_input(place, source, TAPS - 1 - tap, column, live).to(tl.float32), weight, total)
    weight = tl.load(filters + (TAPS - 1) * source.width, mask=live, other=0.0)
    total = tl.fma(load_and_keep(place, source, column, live), weight, total)
    opening = tl.sigmoid(total)
    x = total * opening
    return x, opening, tl.where(is_normed, tl.rsqrt(tl.sum(x * x, 1) + 1e-6), 1.0)[:, None]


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
    STEP: tl.constexpr,
    TAPS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Rows of `qkv` are `steps` * STEP apart."""
    tile, channels = tl.program_id(1), key_heads * (2 * KEY_DIM + GROUP * VALUE_DIM)
    chunk = find_chunk(spans, first_span, end_span, first_tile + tile)
    if chunk.start >= chunk.length:
        return
    column, live, is_normed = _head_columns(key_heads, KEY_DIM, VALUE_DIM, max(KEYS, VALUES))
    place, source = (chunk, earlier, cache, entry), Source(qkv, steps * STEP, channels, 0)
    x, _, inverse = _activate(place, source, filters, (column, live, is_normed), TAPS)
    inverse *= tl.where(tl.program_id(0) < key_heads, KEY_DIM**-0.5, 1.0)
    inside = live & (chunk.start + tl.arange(0, ROWS)[:, None] < chunk.length)
    tl.store(tile_rows(out, tile, channels)[:, None] + column, x * inverse, mask=inside)


@triton.jit(do_not_specialize=[*WAVE, "steps"])
def _delta_filter_backward(
    qkv: tl.tensor,
    steps: tl.tensor,
    filters: tl.tensor,
    spans: tl.tensor,
    earlier: tl.tensor,
    first_span: tl.tensor,
    end_span: tl.tensor,
    first_tile: tl.tensor,
    key_heads: tl.tensor,
    dheads: tl.tensor,
    dsums: tl.tensor,
    dfilters: tl.tensor,
    STEP: tl.constexpr,
    TAPS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Back to the convolution's sums and to this tile's part of the filter's gradient."""
    head, tile, channels = tl.program_id(0), tl.program_id(1), key_heads * (2 * KEY_DIM + GROUP * VALUE_DIM)
    chunk = find_chunk(spans, first_span, end_span, first_tile + tile)
    if chunk.start >= chunk.length:
        return
    column, live, is_normed = _head_columns(key_heads, KEY_DIM, VALUE_DIM, max(KEYS, VALUES))
    place, source = (chunk, earlier, qkv, 0), Source(qkv, steps * STEP, channels, 0)
    x, opening, inverse = _activate(place, source, filters, (column, live, is_normed), TAPS)
    inside = live & (chunk.start + tl.arange(0, ROWS)[:, None] < chunk.length)
    own = tile_rows(dheads, tile, key_heads * GROUP * (2 * KEY_DIM + VALUE_DIM))[:, None] + column
    own += tl.minimum(head, 2 * key_heads) * (GROUP - 1) * KEY_DIM
    grad = tl.load(own, mask=inside, other=0.0).to(tl.float32)
    for member in tl.static_range(1, GROUP):
        grad += tl.load(own + member * KEY_DIM, mask=inside & is_normed, other=0.0).to(tl.float32)
    along = tl.where(is_normed, tl.sum(grad * x, 1), 0.0)[:, None] * inverse * inverse
    inverse *= tl.where(head < key_heads, KEY_DIM**-0.5, 1.0)
    grad = (grad - x * along) * inverse * (opening + x * (1 - opening))
    tl.store(tile_rows(dsums, tile, channels)[:, None] + column, grad, mask=inside)
    for tap in tl.static_range(TAPS):
        dweight = tl.sum(grad * load_input(place, source, TAPS - 1 - tap, column, live).to(tl.float32), 0)[None, :]
        tl.store(dfilters + (tile.to(tl.int64) * TAPS + tap) * channels + column, dweight, mask=live)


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
    _, _, first, length, offset, start = chunk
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


def _filtering(inputs: DeltaInputs, shape: DeltaShape, wave: Wave) -> tuple[tuple[int, int], list[Any], dict[str, int]]:
    """The grid, the first arguments and the options of a kernel that convolves."""
    *arguments, step = in_steps(inputs.qkv, shape.key_dim, shape.value_dim)
    grid = 2 * shape.key_heads + shape.value_heads, wave.tiles
    options = sizes(shape) | {"STEP": step, "TAPS": shape.taps, "num_warps": _WARPS}
    return grid, [*arguments, checked(inputs.filter, float32)], options


def apply_filter(inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, cache: Tensor | None, wave: Wave) -> Tensor:
    """Returns [queries | keys | values], in 16 rows for each tile. Those past a span's end are left unwritten."""
    out = inputs.qkv.new_empty(wave.tiles * CHUNK, sum(shape.channels))
    grid, arguments, options = _filtering(inputs, shape, wave)
    launch(_delta_filter, grid, *arguments, *paging(cache, out), *places(shape, table, wave), out, **options)
    return out


def filter_backward(
    dheads: Tensor, inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, wave: Wave, grads: Tensor, owners: Tensor
) -> Tensor:
    """Returns the filter's gradient, and writes that of the inputs to `grads`, and whose each spare row is to `owners`.

    `dheads` is the gradient for `apply_filter`, but with a query and a key for each value head.
    """
    channels = sum(shape.channels)
    dsums, dfilters = dheads.new_empty(len(dheads), channels), inputs.filter.new_zeros(wave.tiles, shape.taps, channels)
    grid, arguments, options = _filtering(inputs, shape, wave)
    launch(_delta_filter_backward, grid, *arguments, *places(shape, table, wave), dheads, dsums, dfilters, **options)
    arguments = [inputs.filter, *places(shape, table, wave), grads, grads.stride(0), len(inputs.qkv), owners]
    grid = cover(channels, _COLUMNS.value), wave.tiles
    constants = reach(shape), shape.taps, channels // shape.key_heads
    launch(_delta_unfilter, grid, dsums, *arguments, *constants, num_warps=_WARPS, num_stages=1)
    return dfilters.sum(0)
