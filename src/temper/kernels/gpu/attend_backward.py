"""Attention's gradient, over the packed rows of a batch.

One kernel takes a tile of queries through its keys, and a second takes a block of keys through the queries that see it.
Each gradient is summed by one program, so the result repeats to the bit.

With a selection the first is the only kernel, and adds to the scattered keys' gradients in fp32, which does not repeat.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32, int32

from temper.kernels.gpu.attend_tiles import (
    JIT_LOG2_E,
    LOG2_E,
    Tile,
    Tiles,
    head_dots,
    heads_at,
    hide,
    is_partly_hidden,
    key_block,
    key_head,
    load_entries,
    load_head,
    own_queries,
    position_of,
    query_tile,
    reach,
    store_head,
    tile_for,
    tiling,
)
from temper.kernels.gpu.tiles import (
    NEVER,
    checked,
    cover,
    launch,
    load_columns,
    owner,
    ragged_tiles,
    read_span,
    row_stride,
    store_columns,
)
from temper.kernels.metadata import AttentionMetadata, AttentionShape

_QUERY_TILES: Tiles = {
    128: (Tile(128, 64, 8, 3), Tile(64, 32, 4, 2)),
    256: (Tile(128, 32, 8, 2), Tile(32, 32, 8, 2)),
    512: (Tile(32, 32, 8, 2), Tile(16, 16, 8, 1)),
    576: (Tile(32, 32, 8, 2), Tile(16, 16, 8, 1)),
}
_KEY_TILES: Tiles = {
    128: (Tile(64, 128, 8, 3), Tile(32, 64, 4, 2)),
    256: (Tile(32, 64, 8, 3), Tile(32, 32, 8, 2)),
    512: (Tile(32, 16, 8, 2), Tile(16, 16, 8, 1)),
    576: (Tile(32, 32, 8, 2), Tile(16, 16, 8, 1)),
}
"""None has more queries than its counterpart above, whose statistics it reads."""
_SUM_COLUMNS = 1024


@triton.jit
def _stats_at(
    stats: tl.tensor,
    span: tl.tuple,
    number: tl.tensor,
    KV: tl.constexpr,
    PER: tl.constexpr,
    BLOCK: tl.constexpr,
    start: tl.tensor,
    QUERIES: tl.constexpr,
) -> Any:
    """`stats` is [tiles of the first kernel, key heads, BLOCK, 2]: a query's -log_total and -scale * dy . out."""
    own_tile = span[0] * PER // BLOCK + number + start // BLOCK
    first = tl.multiple_of(((own_tile * KV + key_head(KV)) * BLOCK + start % BLOCK) * 2, 2 * QUERIES)
    return stats + first + tl.arange(0, QUERIES)[:, None] * 2 + tl.arange(0, 2)[None, :]


@triton.jit(do_not_specialize=["span_count"])
def _query_grads(
    dy: tl.tensor,
    queries: tl.tensor,
    entries: tl.tensor,
    spans: tl.tensor,
    firsts: tl.tensor,
    key_rows: tl.tensor,
    stats: tl.tensor,
    dkeys: tl.tensor,
    span_count: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    out: tl.tensor,
    log_totals: tl.tensor,
    deltas: tl.tensor,
    dqueries: tl.tensor,
    selection: tl.tensor,
    TOP_K: tl.constexpr,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    PER: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    VALUES_IN_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    number, start = own_queries(spans, span_count, KV, PER, QUERIES)
    span = read_span(spans, number)
    place, live = query_tile(span, start, KV, GROUP, PER, QUERIES)
    oldest, seen, chosen = reach(span, start, selection, TOP_K, PER, WINDOW, QUERIES)
    at, own_rows = heads_at(0, place, KV * GROUP, 1), key_rows + tl.load(firsts + number)
    q, q_rest = load_head(heads_at(queries, place, QUERY_STRIDE, DIM), live, DIM, MAIN, REST)
    grad = load_columns(dy + at * VALUE_DIM, live, 0, VALUE_DIM, VALUES)
    delta = tl.sum(grad.to(tl.float32) * load_columns(out + at * VALUE_DIM, live, 0, VALUE_DIM, VALUES), 1)
    shift, offset = tl.where(live, -tl.load(log_totals + at, mask=live), NEVER), -scale * delta
    tl.store(deltas + at, delta, mask=live)
    if selection is None:
        tl.store(_stats_at(stats, span, number, KV, PER, QUERIES, start, QUERIES), tl.join(shift, offset))
    if seen == 0:
        return
    dq, dq_rest = tl.zeros(q.shape, tl.float32), tl.zeros(q_rest.shape, tl.float32)
    position, has_key = key_block(oldest, oldest, seen, selection, chosen, KEYS)
    key_row = tl.load(own_rows + position, mask=has_key, other=-1)  # A turn ahead, like the forward pass's pages.
    tl.assume(oldest < seen)
    for first in range(oldest, seen, KEYS):
        kv_rows = entries + key_row.to(tl.int64) * ENTRY_STRIDE
        k, k_rest, v = load_entries(kv_rows, key_row >= 0, KV, DIM, MAIN, REST, VALUE_DIM, VALUES, VALUES_IN_KEYS)
        dots, dweights = head_dots(q, q_rest, k, k_rest, REST), tl.dot(grad, tl.trans(v))
        if selection is not None:
            dots = tl.where(key_row[None, :] >= 0, dots, NEVER)
        elif is_partly_hidden(span, start, first, PER, WINDOW, QUERIES, KEYS):
            dots = hide(dots, spans, number, start, first, PER, WINDOW, False)
        weights = tl.exp2(tl.fma(dots, scale * JIT_LOG2_E, shift[:, None]))
        ddots = (weights * tl.fma(dweights, scale, offset[:, None])).to(tl.bfloat16)
        dq = tl.dot(ddots, k, dq)
        if REST > 0:
            dq_rest = tl.dot(ddots, k_rest, dq_rest)
        if selection is not None:
            dv = tl.dot(tl.trans(weights.to(tl.bfloat16)), grad)
            dk = tl.dot(tl.trans(ddots), q, dv if VALUES_IN_KEYS else None)
            dk_rest = tl.dot(tl.trans(ddots), q_rest) if REST > 0 else dk
            to = dkeys + key_row.to(tl.int64) * ENTRY
            _store_entries(to, key_row >= 0, (dk, dk_rest, dv), KV, DIM, VALUE_DIM, VALUES_IN_KEYS, True)
        position, has_key = key_block(first + KEYS, oldest, seen, selection, chosen, KEYS)
        key_row = tl.load(own_rows + position, mask=has_key, other=-1)
    store_head(dqueries + at * DIM, live, dq, dq_rest, DIM, False)


@triton.jit
def _store_entries(
    to: tl.tensor,
    live: tl.tensor,
    grads: tl.tuple,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES_IN_KEYS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """`grads` are those of what `load_entries` gives."""
    store_head(to + key_head(KV) * DIM, live, grads[0], grads[1], DIM, ADD)
    if not VALUES_IN_KEYS:
        store_columns(to + KV * DIM + key_head(KV) * VALUE_DIM, live, grads[2], 0, VALUE_DIM, ADD)


@triton.jit(do_not_specialize=["span_count"])
def _key_grads(
    dy: tl.tensor,
    queries: tl.tensor,
    entries: tl.tensor,
    spans: tl.tensor,
    firsts: tl.tensor,
    key_rows: tl.tensor,
    stats: tl.tensor,
    dkeys: tl.tensor,
    span_count: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    STATS_BLOCK: tl.constexpr,
    BY_ROW: tl.constexpr,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    PER: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    VALUES_IN_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`dkeys` has a row for each of `entries` if BY_ROW, and else for each of `key_rows`."""
    number, first = owner(firsts, span_count, tl.program_id(0) // KV, 1, 1, KEYS)
    span = read_span(spans, number)
    if first >= span[2]:
        return
    key, has_key = tl.load(firsts + number) + first + tl.arange(0, KEYS), first + tl.arange(0, KEYS) < span[2]
    kv_rows = entries + tl.load(key_rows + key, mask=has_key, other=0).to(tl.int64) * ENTRY_STRIDE
    k, k_rest, v = load_entries(kv_rows, has_key, KV, DIM, MAIN, REST, VALUE_DIM, VALUES, VALUES_IN_KEYS)
    dk, dk_rest, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k_rest.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    first_reader = first - position_of(span, 0, PER)
    readers = tl.minimum(span[1], first_reader + KEYS - 1 + WINDOW) if WINDOW > 0 else span[1]
    begin = tl.maximum(0, first_reader) * PER // QUERIES * QUERIES
    end = tl.maximum(readers * PER, begin + 1)
    tl.assume(begin < end)  # If the loop might not run, Hopper's compiler would wait for each product in it.
    for start in tl.range(begin, end, QUERIES, disable_licm=True):
        place, live = query_tile(span, start, KV, GROUP, PER, QUERIES)
        q, q_rest = load_head(heads_at(queries, place, QUERY_STRIDE, DIM), live, DIM, MAIN, REST)
        grad = load_columns(heads_at(dy, place, KV * GROUP * VALUE_DIM, VALUE_DIM), live, 0, VALUE_DIM, VALUES)
        shift, offset = tl.split(tl.load(_stats_at(stats, span, number, KV, PER, STATS_BLOCK, start, QUERIES)))
        dots = head_dots(k, k_rest, q, q_rest, REST)
        if is_partly_hidden(span, start, first, PER, WINDOW, QUERIES, KEYS):
            dots = hide(dots, spans, number, start, first, PER, WINDOW, True)
        weights = tl.exp2(tl.fma(dots, scale * JIT_LOG2_E, shift[None, :]))
        if VALUES_IN_KEYS:
            dk = tl.dot(weights.to(tl.bfloat16), grad, dk)
        else:
            dv = tl.dot(weights.to(tl.bfloat16), grad, dv)
        ddots = (weights * tl.fma(tl.dot(v, tl.trans(grad)), scale, offset[None, :])).to(tl.bfloat16)
        dk = tl.dot(ddots, q, dk)
        if REST > 0:
            dk_rest = tl.dot(ddots, q_rest, dk_rest)
    if BY_ROW:
        key = tl.load(key_rows + key, mask=has_key, other=0)
    to = dkeys + key.to(tl.int64) * ENTRY
    _store_entries(to, has_key, (dk, dk_rest, dv), KV, DIM, VALUE_DIM, VALUES_IN_KEYS, False)


@triton.jit
def _sum_by_row(
    dkeys: tl.tensor,
    order: tl.tensor,
    firsts: tl.tensor,
    dentries: tl.tensor,
    ENTRY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for place in range(tl.load(firsts + row), tl.load(firsts + row + 1)):
        total += tl.load(dkeys + tl.load(order + place) * ENTRY + column, mask=column < ENTRY, other=0.0)
    tl.store(dentries + row * ENTRY + column, total, mask=column < ENTRY)


def _summed_by_row(dkeys: Tensor, key_rows: Tensor, rows: int) -> Tensor:
    """A row of a shared prefix is a key of several sequences, and has a gradient from each."""
    ascending, order = key_rows.sort(stable=True)
    firsts = torch.searchsorted(ascending, torch.arange(rows + 1, dtype=int32, device=dkeys.device), out_int32=True)
    dentries, width = dkeys.new_empty(rows, dkeys.shape[1], dtype=bfloat16), dkeys.shape[1]
    launch(_sum_by_row, (rows, cover(width, _SUM_COLUMNS)), dkeys, order, firsts, dentries, width, _SUM_COLUMNS)
    return dentries


def _backward(
    dy: Tensor,
    queries: Tensor,
    entries: Tensor,
    shape: AttentionShape,
    metadata: AttentionMetadata,
    selection: Tensor | None,
    out: Tensor,
    log_totals: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns dy . out for each query and head."""
    dy, spans, keys = checked(dy, bfloat16), len(metadata.spans), len(metadata.key_rows)
    options = tiling(shape, tile_for(_QUERY_TILES, shape, dy.device), selects=selection is not None)
    block, lengths = options["QUERIES"], metadata.spans[:, 2]
    programs = ragged_tiles(len(queries) * options["PER"], spans, block) * shape.kv
    by_row = keys == len(entries) == len(queries)  # Each query is a key, so then no row is a key twice.
    if selection is None:
        stats = log_totals.new_empty(programs, block, 2)
        dkeys = dy.new_empty(keys, shape.entry_size, dtype=bfloat16 if by_row else float32)
    else:
        stats, dkeys = None, log_totals.new_zeros(len(entries), shape.entry_size)
    firsts = lengths.cumsum(0, dtype=int32) - lengths
    dqueries, deltas = queries.new_empty(queries.shape), torch.empty_like(log_totals)
    tensors = dy, queries, entries, metadata.spans, firsts, metadata.key_rows, stats, dkeys
    sizes = row_stride(queries, bfloat16), row_stride(entries, bfloat16), shape.entry_size
    common, top_k = (*tensors, spans, shape.scale, *sizes), 0 if selection is None else selection.shape[1]
    launch(_query_grads, (programs,), *common, out, log_totals, deltas, dqueries, selection, top_k, **options)
    if selection is not None:
        return dqueries, dkeys.bfloat16(), deltas
    options = tiling(shape, tile_for(_KEY_TILES, shape, dy.device), selects=False)
    launch(_key_grads, (ragged_tiles(keys, spans, options["KEYS"]) * shape.kv,), *common, block, by_row, **options)
    return dqueries, dkeys if by_row else _summed_by_row(dkeys, metadata.key_rows, len(entries)), deltas


def sparse_attention_backward(
    dy: Tensor,
    queries: Tensor,
    entries: Tensor,
    shape: AttentionShape,
    metadata: AttentionMetadata,
    selection: Tensor | None,
    out: Tensor,
    log_totals: Tensor,
) -> tuple[Tensor, Tensor]:
    return _backward(dy, queries, entries, shape, metadata, selection, out, log_totals)[:2]


def attention_backward(
    dy: Tensor,
    queries: Tensor,
    entries: Tensor,
    shape: AttentionShape,
    metadata: AttentionMetadata,
    sinks: Tensor | None,
    out: Tensor,
    log_totals: Tensor,
) -> tuple[Tensor, Tensor, Tensor | None]:
    dqueries, dentries, deltas = _backward(dy, queries, entries, shape, metadata, None, out, log_totals)
    return dqueries, dentries, None if sinks is None else -((sinks * LOG2_E - log_totals).exp2() * deltas).sum(0)
