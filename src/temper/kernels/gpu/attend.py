"""Attention over the paged cache: to all earlier tokens or to selected ones, for decoding, prefill and training alike.

A tile holds the queries of some tokens for one key head. Keys come in blocks fixed by position, or by place in the
selection. A block that a query cannot see multiplies its sums by exactly 1 and adds exactly 0, so a token's result does
not depend on its neighbours in the tile. Keys behind the sliding window of a tile's first query are never read.

Each chunk of 8 blocks gets a softmax of its own, and the chunks are folded together from first to last. One program
may take all of a tile's keys, or several may share the chunks and leave the fold to a second kernel, to equal bits.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32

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
    load_entries,
    load_head,
    own_queries,
    query_tile,
    reach,
    tile_for,
    tiling,
)
from temper.kernels.gpu.tiles import (
    NEVER,
    PAGE,
    cached,
    cover,
    launch,
    load_columns,
    ragged_tiles,
    read_span,
    row_stride,
    row_tiles,
    store_columns,
    tile,
)
from temper.kernels.metadata import AttentionMetadata, AttentionShape

_TILES: Tiles = {
    128: (Tile(64, 64, 4, 3), Tile(64, 64, 4, 2)),
    256: (Tile(64, 64, 8, 2), Tile(32, 32, 8, 2)),
    512: (Tile(32, 32, 8, 2), Tile(16, 32, 8, 1)),
    576: (Tile(32, 64, 8, 3), Tile(16, 32, 8, 2)),
}
"""A tile never depends on the batch, so engine and trainer multiply with the same instructions."""
_CHUNK_BLOCKS = 8
_ENOUGH_QUERIES, _MOST_PARTIALS = 1 << 15, 1 << 24
_STATS = tl.constexpr(4)
"""A partial result is its sums of values, then its peak, its total, how many partials its query has, and a gap."""
_FOLDED_AT_ONCE = tl.constexpr(16)


def _split(rows: int, places: int, keys: int, chunk: int, row_size: int) -> tuple[int, int]:
    """How many programs share a tile's keys, and how many partial results a query has room for. Any answer is exact.

    All tiles together have `places` for queries.
    """
    slots = min(cover(keys, chunk), _MOST_PARTIALS // max(1, rows * row_size))
    ways = min(slots, _ENOUGH_QUERIES // max(1, places))
    return (ways, slots) if ways > 1 else (1, 1)


@triton.jit
def _higher(peak: tl.tensor, other: tl.tensor) -> Any:
    """The higher peak, and what to subtract from exponents. A query may have seen no key yet."""
    highest = tl.maximum(peak, other)
    return highest, tl.where(highest == NEVER, 0.0, highest)


@triton.jit
def _fold(earlier: tl.tuple, later: tl.tuple) -> Any:
    """Joins two softmaxes, each (peak, total, sums of values). An empty one changes no bit of the other."""
    peak, shift = _higher(earlier[0], later[0])
    fade, own = tl.exp2(earlier[0] - shift), tl.exp2(later[0] - shift)
    return peak, earlier[1] * fade + later[1] * own, tl.fma(earlier[2], fade[:, None], later[2] * own[:, None])


@triton.jit
def _empty(QUERIES: tl.constexpr, VALUES: tl.constexpr) -> Any:
    total = tl.zeros((QUERIES,), tl.float32)
    return total + NEVER, total, tl.zeros((QUERIES, VALUES), tl.float32)


@triton.jit
def _finish(
    softmax: tl.tuple, out: tl.tensor, log_totals: tl.tensor, at: tl.tensor, live: tl.tensor, VALUE_DIM: tl.constexpr
) -> None:
    peak, total, mixed = softmax
    store_columns(out + at * VALUE_DIM, live, mixed * (1 / total)[:, None], 0, VALUE_DIM, False)
    tl.store(log_totals + at, peak + tl.log2(total), mask=live)


@triton.jit
def _row_sums(x: tl.tensor) -> Any:
    """Adds halves. The order of a longer sum would depend on how the tile lies in the threads."""
    for _ in tl.static_range(8):
        if x.shape[1] > 2:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.sum(x, 1)


@triton.jit
def _add_block(softmax: tl.tuple, dots: tl.tensor, v: tl.tensor, scale: tl.tensor) -> Any:
    peak, shift = _higher(softmax[0], tl.max(dots, 1) * scale)
    fade, weights = tl.exp2(softmax[0] - shift), tl.exp2(tl.fma(dots, scale, -shift[:, None]))
    total = softmax[1] * fade + _row_sums(weights)
    return peak, total, tl.dot(weights.to(tl.bfloat16), v, softmax[2] * fade[:, None])


@triton.jit(do_not_specialize=["spans", "pages", "span_count", "slots"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    pages: tl.tensor,
    selection: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    partials: tl.tensor,
    span_count: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    CHUNK: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY: tl.constexpr,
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
    """Exponents, and so `scale` and `log_totals`, are in base 2.

    With `partials`, the tile's last chunks have a slot each there, and slot 0 has the fold of all before them.
    """
    number, start = own_queries(spans, span_count, KV, PER, QUERIES)
    span = read_span(spans, number)
    oldest, seen, chosen = reach(span, start, selection, TOP_K, PER, WINDOW, QUERIES)
    used = 1 if partials is None else tl.minimum(slots, tl.cdiv(seen, CHUNK) - oldest // CHUNK)
    if (seen == 0) | (tl.program_id(1) >= used):
        return
    place, live = query_tile(span, start, KV, GROUP, PER, QUERIES)
    q, q_rest = load_head(heads_at(queries, place, QUERY_STRIDE, DIM), live, DIM, MAIN, REST)
    first_slot, ways = (0, 1) if partials is None else (tl.program_id(1), tl.num_programs(1))
    # Addresses that were worked out ahead of this loop would spill from the registers.
    for slot in tl.range(first_slot, used, ways, disable_licm=True):
        last = (tl.cdiv(seen, CHUNK) - used + slot) * CHUNK
        begin, end = tl.where(slot == 0, oldest // KEYS * KEYS, last), tl.minimum(seen, last + CHUNK)
        folded, current = _empty(QUERIES, VALUES), _empty(QUERIES, VALUES)
        if sinks is not None:
            sink = tl.load(sinks + place[2], mask=live & (slot == 0), other=NEVER) * JIT_LOG2_E
            folded = sink, tl.where(sink == NEVER, 0.0, 1.0), folded[2]
        # Each turn looks up the next one's pages. Then Triton fetches the keys as far ahead as it would without pages.
        position, has_key = key_block(begin, oldest, end, selection, chosen, KEYS)
        entries = cached(cache, pages + span[3], position, has_key, PAGE_SIZE, ENTRY)
        for first in range(begin, end, KEYS):
            k, k_rest, v = load_entries(entries, has_key, KV, DIM, MAIN, REST, VALUE_DIM, VALUES, VALUES_IN_KEYS)
            dots, opens_chunk = head_dots(q, q_rest, k, k_rest, REST), (first % CHUNK == 0) & (first > begin)
            # The fold shares the mask's branch. Alone it would move before the dots, and wait for the last product.
            if opens_chunk | is_partly_hidden(span, start, first, PER, WINDOW, QUERIES, KEYS):
                dots = hide(dots, spans, number, start, first, PER, WINDOW, False)
                if opens_chunk:
                    folded, current = _fold(folded, current), _empty(QUERIES, VALUES)
            if selection is not None:
                dots = tl.where(has_key[None, :], dots, NEVER)
            current = _add_block(current, dots, v, scale)
            position, has_key = key_block(first + KEYS, oldest, end, selection, chosen, KEYS)
            entries = cached(cache, pages + span[3], position, has_key, PAGE_SIZE, ENTRY)
        folded = _fold(folded, current)
        # The queries' places are worked out again, to leave their registers to the loop above.
        own_place, exists = query_tile(read_span(spans, number), start, KV, GROUP, PER, QUERIES)
        at = heads_at(0, own_place, KV * GROUP, 1)
        if used == 1:
            _finish(folded, out, log_totals, at, exists, VALUE_DIM)
        if partials is not None:
            to = partials + (at * slots + slot) * (VALUES + _STATS)
            tl.store(to + VALUES + 2, tl.cast(used, tl.float32), mask=exists)
            if used > 1:
                store_columns(to, exists, folded[2], 0, VALUES, False)
                tl.store(to + VALUES, folded[0], mask=exists)
                tl.store(to + VALUES + 1, folded[1], mask=exists)


@triton.jit(do_not_specialize=["slots"])
def _fold_partials(
    partials: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    slots: tl.tensor,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A program has one query. If that had one slot, its result is written already."""
    at, one = tl.program_id(0).to(tl.int64), tl.arange(0, 1)
    softmax, own = _empty(1, VALUES), partials + at * slots * (VALUES + _STATS)
    used = tl.minimum(tl.load(own + VALUES + 2).to(tl.int32), slots)
    if used > 1:
        for first in range(0, used, _FOLDED_AT_ONCE):
            for step in tl.static_range(_FOLDED_AT_ONCE):
                part, live = own + (first + step + one) * (VALUES + _STATS), first + step + one < used
                peak = tl.load(part + VALUES, mask=live, other=NEVER)
                total = tl.load(part + VALUES + 1, mask=live, other=0.0)
                softmax = _fold(softmax, (peak, total, load_columns(part, live, 0, VALUES, VALUES)))
        _finish(softmax, out, log_totals, at + one, one == 0, VALUE_DIM)


@triton.jit(do_not_specialize=["count"])
def _store_rows(
    source: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number, column, inside = tile(count, WIDTH, ROWS, COLUMNS)
    row = tl.load(rows + number, mask=number < count, other=0).to(tl.int64)
    slot = tl.load(slots + number, mask=number < count, other=0).to(tl.int64)
    values = tl.load(source + row * STRIDE + column, mask=inside)
    tl.store(cache + slot // PAGE * PAGE_SIZE + slot % PAGE * WIDTH + column, values, mask=inside)


def store_rows(rows: Tensor, metadata: AttentionMetadata, cache: Tensor) -> None:
    grid, options = row_tiles(len(metadata.slot_mapping), rows.shape[1])
    sizes = len(metadata.slot_mapping), row_stride(rows, cache.dtype), cache.shape[1]
    launch(_store_rows, grid, rows, metadata.key_rows, metadata.slot_mapping, cache, *sizes, **options)


def sparse_attention(
    queries: Tensor,
    shape: AttentionShape,
    metadata: AttentionMetadata,
    cache: Tensor,
    selection: Tensor | None,
    log_totals: Tensor | None,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, spans, top_k = len(queries), len(metadata.spans), 0 if selection is None else selection.shape[1]
    out = queries.new_empty(rows, shape.queries * shape.value_dim)
    options = tiling(shape, tile_for(_TILES, shape, queries.device), selects=selection is not None)
    if log_totals is None:
        log_totals = queries.new_empty(rows, shape.queries, dtype=float32)
    programs = ragged_tiles(rows * options["PER"], spans, options["QUERIES"]) * shape.kv
    keys = min(limit for limit in (metadata.max_seq_len, shape.window, top_k) if limit)
    chunk, partial_size = _CHUNK_BLOCKS * options["KEYS"], options["VALUES"] + _STATS.value
    ways, slots = _split(rows, programs * options["QUERIES"], keys, chunk, shape.queries * partial_size)
    partials = log_totals.new_empty(rows * shape.queries, slots, partial_size) if slots > 1 else None
    tensors = queries, cache, metadata.spans, metadata.pages, selection, sinks, out, log_totals, partials
    numbers = spans, slots, shape.scale * LOG2_E, chunk
    sizes = row_stride(queries, bfloat16), cache.shape[1], shape.entry_size, top_k
    launch(_attend, (programs, ways), *tensors, *numbers, *sizes, **options)
    if partials is not None:
        folding = partials, out, log_totals, slots, shape.value_dim, options["VALUES"]
        launch(_fold_partials, (len(partials),), *folding, maxnreg=128)  # Or few loads would be under way at once.
    return out


def store_kv(entries: Tensor, shape: AttentionShape, metadata: AttentionMetadata, cache: Tensor) -> None:
    store_rows(entries, metadata, cache)


def attention(
    queries: Tensor,
    shape: AttentionShape,
    metadata: AttentionMetadata,
    cache: Tensor,
    sinks: Tensor | None,
    log_totals: Tensor | None,
) -> Tensor:
    return sparse_attention(queries, shape, metadata, cache, None, log_totals, sinks)
