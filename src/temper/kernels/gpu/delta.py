"""The gated delta rule's scan from chunk to chunk, which is a few matrix products for each, and its gated norm."""

from bisect import bisect_left
from itertools import pairwise
from typing import Any

import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32

from temper.kernels.delta_table import CHUNK, DeltaInputs, DeltaShape, ScanTable
from temper.kernels.gpu.delta_chunk import Chunks, make_chunks
from temper.kernels.gpu.delta_tiles import ROWS, WAVE, Wave, block, in_steps, sizes, tile_rows
from temper.kernels.gpu.tiles import checked, launch, load_columns, read_span, row_tiles, tile

_SCAN_OPTIONS = {"COLUMNS": 64, "AHEAD": 3, "num_warps": 4}
WAVE_ROWS = 4096
"""Training takes about this many rows at a time, so the memory for their chunks does not grow with the sequence."""


def waves(table: ScanTable, rows: int) -> list[Wave]:
    firsts = [*(table.first_rows or [0] * len(table.spans)), rows]
    cuts = sorted({0, len(table.spans), *(bisect_left(table.first_rows, row) for row in range(0, rows, WAVE_ROWS))})
    tiles = {span: firsts[span] // CHUNK + 2 * span for span in cuts}
    return [Wave(first, end, tiles[first], tiles[end] - tiles[first]) for first, end in pairwise(cuts)]


def scanning(shape: DeltaShape, trees: int) -> tuple[tuple[int, int, int], dict[str, int]]:
    """The grid and the options of a scan. A state's columns do not meet, so each program has only some of them."""
    options = sizes(shape) | {"STATE": shape.state_size // shape.value_heads} | _SCAN_OPTIONS
    options["COLUMNS"] = min(options["COLUMNS"], options["VALUES"])
    return (trees, shape.value_heads, options["VALUES"] // options["COLUMNS"]), options


@triton.jit
def state_places(KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """This program's columns of the values, their places in a head's transposed state, and which of those exist."""
    column, key = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, KEYS)[None, :]
    return column[None, :], column[:, None] * KEY_DIM + key, (column[:, None] < VALUE_DIM) & (key < KEY_DIM)


@triton.jit
def load_chunk(
    chunks: tl.tuple,
    tile: tl.tensor,
    live: tl.tensor,
    key_heads: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Any:
    """Returns the queries, the keys as they read and as they write, two squares, and any decays that those lack."""
    filtered, decayed, squares, fades = chunks
    head, heads = tl.program_id(1), key_heads * GROUP
    at, j = tile.to(tl.int64) * heads + head, tl.arange(0, ROWS)[None, :]
    if decayed is None:
        own = tile_rows(filtered, tile, key_heads * (2 * KEY_DIM + GROUP * VALUE_DIM)) + head // GROUP * KEY_DIM
        readers = load_columns(own + key_heads * KEY_DIM, live, 0, KEY_DIM, KEYS)
        writers, fades = readers, fades + at * 2 * ROWS
        faded, to_end = tl.load(fades + j), tl.load(fades + ROWS + j)
        fade = tl.load(fades + ROWS - 1 + tl.zeros((COLUMNS, 1), tl.int32))  # Unlike a scalar, it is loaded ahead.
    else:
        own = tile_rows(decayed, tile, 3 * heads * KEY_DIM) + head * KEY_DIM
        readers = load_columns(own + heads * KEY_DIM, live, 0, KEY_DIM, KEYS)
        writers = load_columns(own + 2 * heads * KEY_DIM, live, 0, KEY_DIM, KEYS)
        faded, to_end, fade = 1.0, 1.0, tl.load(fades + at * KEYS + tl.arange(0, KEYS)[None, :])
    queries, square = load_columns(own, live, 0, KEY_DIM, KEYS), block(squares + at * 3 * ROWS * ROWS, ROWS, ROWS)
    return queries, readers, writers, tl.load(square), tl.load(square + ROWS * ROWS), faded, to_end, fade


@triton.jit(do_not_specialize=[*WAVE, "has_trees"])
def _delta_scan(
    filtered: tl.tensor,
    decayed: tl.tensor,
    squares: tl.tensor,
    fades: tl.tensor,
    spans: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    trees: tl.tensor,
    has_trees: tl.tensor,
    first_span: tl.tensor,
    end_span: tl.tensor,
    first_tile: tl.tensor,
    key_heads: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    chunk_states: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STATE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """For the backward pass, `chunk_states` takes the state at each chunk's start, and `out` each tile's updates.

    Everything is transposed. What one product gives is then the left side of the next, and stays in registers.
    """
    tree, head, heads = tl.program_id(0), tl.program_id(1), key_heads * GROUP
    begin = tl.load(trees + tree, mask=has_trees != 0, other=first_span + tree)
    end = tl.load(trees + tree + 1, mask=has_trees != 0, other=first_span + tree + 1)
    column, places, inside = state_places(KEY_DIM, VALUE_DIM, KEYS, COLUMNS)
    t, chunks = tl.arange(0, ROWS), (filtered, decayed, squares, fades)
    channels = 2 * key_heads * KEY_DIM + heads * VALUE_DIM
    for span in range(tl.maximum(begin, first_span), tl.minimum(end, end_span)):
        first_row, count, length, _ = read_span(spans, span)
        first, read = length - count, tl.load(state_reads + span).to(tl.int64)
        is_read = inside & (first >= ROWS) & (count > 0)
        state = tl.load(states + (read * heads + head) * STATE + places, mask=is_read, other=0.0)
        for chunk in tl.range(tl.where(count > 0, tl.cdiv(length, ROWS) - first // ROWS, 0), num_stages=AHEAD):
            tile, new = first_row // ROWS + 2 * span - first_tile + chunk, t - first % ROWS + chunk * ROWS
            last = -(first % ROWS) + chunk * ROWS + ROWS - 1
            write = tl.load(state_writes + first_row + last, mask=last < count, other=-1).to(tl.int64)
            queries, readers, writers, dots, solver, faded, to_end, fade = load_chunk(
                chunks, tile, new < count, key_heads, GROUP, KEY_DIM, VALUE_DIM, KEYS, COLUMNS
            )
            own, is_live = head * VALUE_DIM + column, (new < count)[:, None] & (column < VALUE_DIM)
            values = tile_rows(filtered, tile, channels)[:, None] + 2 * key_heads * KEY_DIM + own
            rounded = state.to(tl.bfloat16)
            updates = tl.dot(tl.trans(tl.load(values, mask=is_live, other=0.0)), tl.trans(solver))
            known = tl.dot(rounded, tl.trans(readers)) * faded
            updates = tl.dot((-known).to(tl.bfloat16), tl.trans(solver), updates)
            if chunk_states is None:
                result = tl.dot(updates.to(tl.bfloat16), tl.trans(dots), tl.dot(rounded, tl.trans(queries)) * faded)
                rows = out + (first_row + new).to(tl.int64) * heads * VALUE_DIM
                tl.store(rows[:, None] + own, tl.trans(result), mask=is_live & (new >= 0)[:, None])
            else:
                at = (tile.to(tl.int64) * heads + head) * VALUES + tl.program_id(2) * COLUMNS
                tl.store(block(chunk_states + at * KEYS, COLUMNS, KEYS), rounded)
                tl.store(tile_rows(out, tile, heads * VALUE_DIM)[:, None] + own, tl.trans(updates), mask=is_live)
            state = tl.dot((updates * to_end).to(tl.bfloat16), writers, state * fade)
            if chunk_states is None and write >= 0:
                tl.store(states + (write * heads + head) * STATE + places, state, mask=inside)
        tl.debug_barrier()  # The next span may read the state that other threads have just written.


def scan(
    chunks: Chunks, shape: DeltaShape, table: ScanTable, wave: Wave, states: Tensor, out: Tensor, kept: Tensor | None
) -> None:
    has_trees = table.trees is not None
    trees = table.spans if table.trees is None else table.trees
    grid, options = scanning(shape, len(trees) - 1 if has_trees else wave.end_span - wave.first_span)
    tables = table.spans, table.state_reads, table.state_writes, trees, int(has_trees)
    launch(_delta_scan, grid, *chunks, *tables, *wave[:3], shape.key_heads, states, out, kept, **options)


def delta_rule(
    inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, states: Tensor, cache: Tensor | None
) -> Tensor:
    out = inputs.qkv.new_empty(len(inputs.qkv), shape.channels[2])
    for wave in waves(table, len(out)) if out.numel() else ():
        scan(make_chunks(inputs, shape, table, cache, wave), shape, table, wave, states, out, None)
    return out


@triton.jit(do_not_specialize=["count", "steps"])
def _gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    dy: tl.tensor,
    dgates: tl.tensor,
    gain_grads: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    STEP: tl.constexpr,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each head of a token is a row. With `dy` this is the backward pass, and `out` takes the gradient for `x`."""
    row, column, inside = tile(count, WIDTH, ROWS, COLUMNS)
    at, weight = row * WIDTH + column, tl.load(gain + column, mask=column < WIDTH, other=0.0)
    own = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    gates += row // HEADS * (steps * STEP) + row % HEADS * WIDTH
    gate = tl.load(gates + column, mask=inside, other=0.0).to(tl.float32)
    scale, opening = tl.rsqrt(tl.sum(own * own, 1) / WIDTH + eps)[:, None], tl.sigmoid(gate)
    normed, factor = own * scale, gate * opening if SILU else opening
    if dy is None:
        tl.store(out + at, normed * weight * factor, mask=inside)
    else:
        grad = tl.load(dy + at, mask=inside, other=0.0).to(tl.float32)
        slope = opening * (1 + gate * (1 - opening) if SILU else 1 - opening)
        tl.store(dgates + at, grad * normed * weight * slope, mask=inside)
        sums = tl.sum(grad * factor * normed, 0)[None, :]
        tl.store(gain_grads + tl.program_id(0) * WIDTH + column, sums, mask=column < WIDTH)
        dnormed = grad * factor * weight
        tl.store(out + at, (dnormed - normed * tl.sum(dnormed * normed, 1)[:, None] / WIDTH) * scale, mask=inside)


def _norm(x: Tensor, gates: Tensor, gain: Tensor, eps: float, silu: bool, dy: Tensor | None) -> tuple[Any, ...]:
    count, out = x.numel() // len(gain), x.new_empty(x.shape)
    grid, options = row_tiles(count, len(gain), whole_rows=True)
    grads = (None, None) if dy is None else (x.new_empty(x.shape), x.new_empty(grid[0], len(gain), dtype=float32))
    gates, *stride = in_steps(gates, len(gain))
    numbers = count, *stride, eps, x.shape[1] // len(gain), silu
    launch(_gated_norm, grid, checked(x, bfloat16), gates, gain, out, dy, *grads, *numbers, **options)
    return out, *grads


def gated_norm(x: Tensor, gates: Tensor, gain: Tensor, eps: float, silu: bool) -> Tensor:
    out: Tensor = _norm(x, gates, gain, eps, silu, None)[0]
    return out


def gated_norm_backward(
    dy: Tensor, x: Tensor, gates: Tensor, gain: Tensor, eps: float, silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dgates, gain_grads = _norm(x, gates, gain, eps, silu, checked(dy, bfloat16))
    return dx, dgates, gain_grads.sum(0)
