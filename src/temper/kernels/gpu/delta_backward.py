"""The gated delta rule's gradient, a wave of spans at a time, from the last wave to the first.

The states of a wave's chunks are computed again from those that the forward pass kept. A scan then carries the state's
gradient backwards, and adds it to the slot from which each span ran. After that, all chunks are independent. No two
programs add to one place, so the result repeats to the bit.
"""

from functools import reduce
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from temper.kernels.delta_table import CHUNK, DeltaInputs, DeltaShape, ScanTable
from temper.kernels.gpu.delta import load_chunk, scan, scanning, state_places, waves
from temper.kernels.gpu.delta_chunk import GATING, gating, halves, head_decays, log_decays, make_chunks
from temper.kernels.gpu.delta_filter import filter_backward, reach
from temper.kernels.gpu.delta_tiles import (
    ROWS,
    WAVE,
    Source,
    Wave,
    block,
    find_chunk,
    fine_product,
    grad_rows,
    load_input,
    places,
    product,
    tile_rows,
)
from temper.kernels.gpu.tiles import cover, launch, load_columns, read_span, store_columns


@triton.jit(do_not_specialize=WAVE)
def _delta_scan_backward(
    filtered: tl.tensor,
    decayed: tl.tensor,
    squares: tl.tensor,
    fades: tl.tensor,
    spans: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    trees: tl.tensor,
    first_span: tl.tensor,
    end_span: tl.tensor,
    first_tile: tl.tensor,
    key_heads: tl.tensor,
    dy: tl.tensor,
    dstates: tl.tensor,
    chunk_grads: tl.tensor,
    dheads: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STATE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Writes the gradient for the state at each chunk's end to `chunk_grads`, and that for the values to `dheads`."""
    tree, head, heads = trees + tl.program_id(0), tl.program_id(1), key_heads * GROUP
    column, places, inside = state_places(KEY_DIM, VALUE_DIM, KEYS, COLUMNS)
    t, chunks, own = tl.arange(0, ROWS), (filtered, decayed, squares, fades), head * VALUE_DIM + column
    for span in range(tl.minimum(tl.load(tree + 1), end_span) - 1, tl.maximum(tl.load(tree), first_span) - 1, -1):
        first_row, count, length, _ = read_span(spans, span)
        first, write = length - count, tl.load(state_writes + first_row + count - 1).to(tl.int64)
        grad = tl.load(dstates + (write * heads + head) * STATE + places, mask=inside & (write >= 0), other=0.0)
        total = tl.cdiv(length, ROWS) - first // ROWS
        for done in tl.range(total, num_stages=AHEAD):
            chunk = total - 1 - done
            tile, new = first_row // ROWS + 2 * span - first_tile + chunk, t - first % ROWS + chunk * ROWS
            queries, readers, writers, dots, solver, faded, to_end, fade = load_chunk(
                chunks, tile, new < count, key_heads, GROUP, KEY_DIM, VALUE_DIM, KEYS, COLUMNS
            )
            is_live = (new < count)[:, None] & (column < VALUE_DIM)
            rows = dy + (first_row + new).to(tl.int64) * heads * VALUE_DIM
            dout = tl.trans(tl.load(rows[:, None] + own, mask=is_live & (new >= 0)[:, None], other=0.0))
            rounded, at = grad.to(tl.bfloat16), (tile.to(tl.int64) * heads + head) * VALUES + tl.program_id(2) * COLUMNS
            dvalues = product(tl.dot(dout, dots, tl.dot(rounded, tl.trans(writers)) * to_end), solver)
            tl.store(block(chunk_grads + at * KEYS, COLUMNS, KEYS), rounded)
            to = tile_rows(dheads, tile, heads * (2 * KEY_DIM + VALUE_DIM)) + 2 * heads * KEY_DIM
            tl.store(to[:, None] + own, tl.trans(dvalues), mask=is_live)
            grad = tl.dot((dout.to(tl.float32) * faded).to(tl.bfloat16), queries, grad * fade)
            grad = tl.dot((-dvalues * faded).to(tl.bfloat16), readers, grad)
        slot = dstates + (tl.load(state_reads + span).to(tl.int64) * heads + head) * STATE + places
        tl.atomic_add(slot, grad, mask=inside & (first >= ROWS), sem="relaxed")
        tl.debug_barrier()


@triton.jit
def _through_head_decays(q: tl.tensor, k: tl.tensor, logs: tl.tensor, square: tl.tensor, grads: tl.tuple) -> Any:
    """The gradients for queries, keys and logs, from those for what a chunk makes of them with one decay for a head."""
    dq, dk, dwriters, dfade, dquery_dots, dkey_dots = grads
    t, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    faded, to_end, between = head_decays(logs)
    dq, dk, dwriters = dq * faded[:, None], dk * faded[:, None], dwriters * to_end[:, None]
    by_pair = tl.where(t > j, dquery_dots * tl.load(square) + dkey_dots * tl.load(square + 2 * ROWS * ROWS), 0.0)
    from_start = tl.sum(dq * q + dk * k, 1) + tl.sum(by_pair, 1) - tl.sum(by_pair, 0)
    dlogs = tl.sum(tl.where(j >= t, from_start[None, :], tl.sum(dwriters * k, 1)[None, :]), 1)[:, None]
    by_query, by_key = dquery_dots * between, tl.where(t > j, dkey_dots * between, 0.0)
    dk += dwriters + product(tl.trans(by_query), q) + product(by_key + tl.trans(by_key), k)
    return dq + product(by_query, k), dk, dlogs + tl.sum(dfade) * tl.exp(tl.sum(logs))


@triton.jit
def _through_channel_decays(q: tl.tensor, k: tl.tensor, logs: tl.tensor, grads: tl.tuple) -> Any:
    """The same, with a decay for each channel."""
    dq, dk, dwriters, dfade, dquery_dots, dkey_dots = grads
    t, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    so_far, later = (j <= t).to(tl.float32), (j > t).to(tl.float32)
    faded = tl.exp(fine_product(so_far, logs))
    dq, dk, dwriters = dq * faded, dk * faded, dwriters * tl.exp(fine_product(later, logs))
    dlogs = product(tl.trans(so_far), dq * q + dk * k) + product(tl.trans(later), dwriters * k)
    dlogs += (tl.sum(dfade, 0) * tl.exp(tl.sum(logs, 0)))[None, :]
    diagonal = tl.where(t == j, dquery_dots, 0.0)
    dq, dk = dq + product(diagonal, k), dk + product(diagonal, q) + dwriters
    for level in range(4):
        pairs, between = halves(1 << level)
        factor = tl.exp(fine_product(between, logs))
        by_query, by_key = tl.where(pairs, dquery_dots, 0.0), tl.where(pairs, dkey_dots, 0.0)
        more_q = product(by_query, k * factor) * factor
        more_k = (product(by_key + tl.trans(by_key), k * factor) + product(tl.trans(by_query), q * factor)) * factor
        dq, dk, dlogs = dq + more_q, dk + more_k, dlogs + product(tl.trans(between), more_q * q + more_k * k)
    return dq, dk, dlogs


@triton.jit(do_not_specialize=[*GATING, *WAVE, "rows"])
def _delta_chunks_backward(
    decays: tl.tensor,
    betas: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    decay_stride: tl.tensor,
    beta_stride: tl.tensor,
    spans: tl.tensor,
    earlier: tl.tensor,
    first_span: tl.tensor,
    end_span: tl.tensor,
    first_tile: tl.tensor,
    key_heads: tl.tensor,
    filtered: tl.tensor,
    squares: tl.tensor,
    updates: tl.tensor,
    chunk_states: tl.tensor,
    chunk_grads: tl.tensor,
    dy: tl.tensor,
    dheads: tl.tensor,
    dweights: tl.tensor,
    grads: tl.tensor,
    grad_stride: tl.tensor,
    rows: tl.tensor,
    REACH: tl.constexpr,
    BOUND: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The gradients for queries and keys go to `dheads`, for decays and betas to `grads`, and for [dt_bias | A_log] to
    this tile's and head's own part of `dweights`."""
    tile, head = tl.program_id(0), tl.program_id(1)
    chunk = find_chunk(spans, first_span, end_span, first_tile + tile)
    _, first_row, first, length, _, start = chunk
    if start >= length:
        return
    heads, channels = key_heads * GROUP, key_heads * (2 * KEY_DIM + GROUP * VALUE_DIM)
    position, at = start + tl.arange(0, ROWS), tile.to(tl.int64) * heads + head
    live, own_dheads = position < length, tile_rows(dheads, tile, heads * (2 * KEY_DIM + VALUE_DIM))

    dq, dfade = tl.zeros((KEYS, ROWS), tl.float32), tl.zeros((COLUMNS, KEYS), tl.float32)
    dk, dwriters = dq, dq
    dquery_dots, dkey_dots = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS, ROWS), tl.float32)
    for part in range(0, VALUES, COLUMNS):
        d = part + tl.arange(0, COLUMNS)[None, :]
        column, is_live = head * VALUE_DIM + d, live[:, None] & (d < VALUE_DIM)
        state = tl.load(block(chunk_states + (at * VALUES + part) * KEYS, COLUMNS, KEYS))
        dstate = tl.load(block(chunk_grads + (at * VALUES + part) * KEYS, COLUMNS, KEYS))
        own_dy = dy + (first_row + position - first).to(tl.int64)[:, None] * heads * VALUE_DIM
        dout = tl.load(own_dy + column, mask=is_live & (position >= first)[:, None], other=0.0)
        dv = tl.load(own_dheads[:, None] + 2 * heads * KEY_DIM + column, mask=is_live, other=0.0)
        written = tl.load(tile_rows(updates, tile, heads * VALUE_DIM)[:, None] + column, mask=is_live, other=0.0)
        dq, dk = tl.dot(tl.trans(state), tl.trans(dout), dq), tl.dot(tl.trans(state), tl.trans(dv), dk)
        dwriters = tl.dot(tl.trans(dstate), tl.trans(written), dwriters)
        dquery_dots, dkey_dots = tl.dot(dout, tl.trans(written), dquery_dots), tl.dot(dv, tl.trans(written), dkey_dots)
        dfade = tl.fma(state.to(tl.float32), dstate.to(tl.float32), dfade)

    own = tile_rows(filtered, tile, channels) + head // GROUP * KEY_DIM
    q = load_columns(own, live, 0, KEY_DIM, KEYS).to(tl.float32)
    k = load_columns(own + key_heads * KEY_DIM, live, 0, KEY_DIM, KEYS).to(tl.float32)
    gates: tl.constexpr = KEY_DIM if PER_CHANNEL else 1
    c, place = tl.arange(0, KEYS if PER_CHANNEL else 1)[None, :], (chunk, earlier, filtered, 0)
    x = load_input(place, Source(decays, decay_stride, 0, 0), 0, head * gates + c, c < gates).to(tl.float32)
    x += tl.load(dt_bias + head * gates + c, mask=c < gates, other=0.0)
    rate = tl.exp(tl.load(a_log + head))
    logs = log_decays(x, rate, BOUND)
    made = tl.trans(dq), -tl.trans(dk), tl.trans(dwriters), dfade, dquery_dots, -dkey_dots
    if PER_CHANNEL:
        dq, dk, dlogs = _through_channel_decays(q, k, logs, made)
    else:
        dq, dk, dlogs = _through_head_decays(q, k, logs, block(squares + at * 3 * ROWS * ROWS, ROWS, ROWS), made)
    store_columns(own_dheads + head * KEY_DIM, live, dq, 0, KEY_DIM, False)
    store_columns(own_dheads + (heads + head) * KEY_DIM, live, dk, 0, KEY_DIM, False)

    # A row's update and the gradient for its value are each beta times the factor of beta's own gradient.
    logit = load_input(place, Source(betas, beta_stride, 0, 0), 0, head, head >= 0).to(tl.float32)
    diagonal = tl.sum(tl.where(position[:, None] == position[None, :], dkey_dots, 0.0), 1)[:, None]
    dx = dlogs * rate * (logs * tl.sigmoid(-rate * x) if BOUND < 0 else -tl.sigmoid(x))
    to = grads + grad_rows(chunk, position, rows, REACH)[:, None] * grad_stride + channels
    tl.store(to + head * gates + c, dx, mask=live[:, None] & (c < gates))
    tl.store(to + heads * gates + head, diagonal * tl.exp(tl.minimum(-logit, 80.0)), mask=live[:, None])
    tl.store(dweights + at * (gates + 1) + c, tl.sum(dx, 0)[None, :], mask=c < gates)
    tl.store(dweights + at * (gates + 1) + gates, tl.sum(dx * x if BOUND < 0 else dlogs * logs))


def _through_rule(
    dy: Tensor,
    inputs: DeltaInputs,
    shape: DeltaShape,
    table: ScanTable,
    wave: Wave,
    states: Tensor,
    dstates: Tensor,
    grads: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients for each value head's [queries | keys | values], and for its [dt_bias | A_log]."""
    assert table.trees is not None
    chunks, heads = make_chunks(inputs, shape, table, None, wave), shape.value_heads
    grid, options = scanning(shape, len(table.trees) - 1)
    chunk_states, chunk_grads = (dy.new_empty(wave.tiles, heads, options["VALUES"], options["KEYS"]) for _ in range(2))
    updates = dy.new_empty(wave.tiles * CHUNK, dy.shape[1])
    scan(chunks, shape, table._replace(trees=None), wave, states, updates, chunk_states)
    dheads = dy.new_empty(len(updates), heads * (2 * shape.key_dim + shape.value_dim))
    tables = table.spans, table.state_reads, table.state_writes, table.trees, *wave[:3], shape.key_heads
    if torch.cuda.get_device_capability(dy.device)[0] == 10:  # Blackwell's form needs more registers.
        options["num_warps"] = 8
    launch(_delta_scan_backward, grid, *chunks, *tables, dy, dstates, chunk_grads, dheads, **options)

    arguments, options = gating(inputs, shape)
    options |= {"COLUMNS": min(32, options["VALUES"]), "num_stages": 3}
    options["num_warps"] = 8 if shape.per_channel else 4
    dweights = states.new_zeros(wave.tiles, heads, shape.decays // heads + 1)
    arguments += [*places(shape, table, wave), chunks.filtered, chunks.squares, updates, chunk_states, chunk_grads]
    arguments += [dy, dheads, dweights, grads, grads.stride(0), len(dy), reach(shape)]
    launch(_delta_chunks_backward, (wave.tiles, heads), *arguments, **options)
    return dheads, dweights.sum(0)


def delta_rule_backward(
    dy: Tensor, inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, states: Tensor
) -> DeltaInputs:
    """Each row's gradient is written by the span in which it is new. What later spans add to it goes to spare rows."""
    if not dy.numel():
        return DeltaInputs(*map(torch.zeros_like, inputs))
    rows, spare, widths = len(dy), len(table.spans) * reach(shape), [part.shape[1] for part in inputs[:3]]
    grads, dstates = dy.new_empty(rows + spare, cover(sum(widths), 16) * 16), torch.zeros_like(states)
    grads[rows:].zero_()
    owners = torch.arange(spare, device=dy.device) % rows  # The zeros of an unused row may be added to any.
    dfilter, dweights = [], []
    for wave in reversed(waves(table, rows)):
        dheads, own = _through_rule(dy, inputs, shape, table, wave, states, dstates, grads)
        dfilter.append(filter_backward(dheads, inputs, shape, table, wave, grads, owners))
        dweights.append(own)
        del dheads  # Before the next wave makes its own.
    grads[:rows].index_put_((owners,), grads[rows:], accumulate=True)  # Unlike index_add_, it keeps an order.
    ddt_bias, da_log = reduce(torch.add, dweights).tensor_split([-1], 1)
    dqkv, ddecays, dbetas = torch.split(grads[:rows, : sum(widths)], widths, 1)
    return DeltaInputs(dqkv, ddecays, dbetas, reduce(torch.add, dfilter), da_log.flatten(), ddt_bias.flatten())
