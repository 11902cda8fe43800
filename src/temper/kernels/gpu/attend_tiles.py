"""What attention's two passes share: the sizes of their tiles, and which queries and keys a tile has."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from temper.kernels.gpu.tiles import NEVER, cover, has_wide_tiles, load_columns, owner, padded, read_span, store_columns
from temper.kernels.metadata import AttentionShape

LOG2_E = math.log2(math.e)
JIT_LOG2_E = tl.constexpr(LOG2_E)
LEAST = 16
"""A side of Triton's smallest matrix product."""


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


Tiles = dict[int, tuple[Tile, Tile]]
"""By the widest head that they serve: a tile for a GPU with much shared memory, and one for any other."""


def tile_for(tiles: Tiles, shape: AttentionShape, device: torch.device) -> Tile:
    large, small = tiles[min((dim for dim in tiles if dim >= shape.dim), default=max(tiles))]
    return large if has_wide_tiles(device) else small


def tiling(shape: AttentionShape, tile: Tile, *, selects: bool) -> dict[str, int]:
    """A kernel's options. A head is two blocks, so MLA's 576 columns are not padded to 1,024."""
    group, main, values = shape.queries // shape.kv, padded(shape.dim + 1) // 2, padded(shape.value_dim, LEAST)
    main = max(main, values if shape.values_in_keys else LEAST)
    queries = min(tile.queries, padded(group, LEAST)) if selects else tile.queries
    return {
        "KV": shape.kv,
        "GROUP": group,
        "PER": cover(group, queries) * queries if selects else group,  # With a selection, a token has its own tiles.
        "DIM": shape.dim,
        "MAIN": main,
        "REST": padded(shape.dim - main, LEAST) if shape.dim > main else 0,
        "VALUE_DIM": shape.value_dim,
        "VALUES": main if shape.values_in_keys else values,
        "VALUES_IN_KEYS": shape.values_in_keys,
        "WINDOW": shape.window,
        "QUERIES": queries,
        "KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


@triton.jit
def key_head(KV: tl.constexpr) -> Any:
    """Neighbouring programs have the same tile of different key heads."""
    return tl.program_id(0) % KV


@triton.jit
def own_queries(
    spans: tl.tensor, span_count: tl.tensor, KV: tl.constexpr, PER: tl.constexpr, QUERIES: tl.constexpr
) -> Any:
    """This program's span, and the first of its items in the tile. Late queries cost most, so they go first."""
    own_tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV
    return owner(spans, span_count, own_tile, STRIDE=4, PER=PER, BLOCK=QUERIES)


@triton.jit
def load_head(starts: tl.tensor, live: tl.tensor, DIM: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr) -> Any:
    """Loads a head's two blocks. If it has only one, that block is returned twice."""
    main = load_columns(starts, live, 0, DIM, MAIN)
    return main, load_columns(starts, live, MAIN, DIM, REST) if REST > 0 else main


@triton.jit
def store_head(
    starts: tl.tensor, live: tl.tensor, main: tl.tensor, rest: tl.tensor, DIM: tl.constexpr, ADD: tl.constexpr
) -> None:
    store_columns(starts, live, main, 0, DIM, ADD)
    if main.shape[1] < DIM:
        store_columns(starts, live, rest, main.shape[1], DIM, ADD)


@triton.jit
def head_dots(
    left: tl.tensor, left_rest: tl.tensor, right: tl.tensor, right_rest: tl.tensor, REST: tl.constexpr
) -> Any:
    dots = tl.dot(left, tl.trans(right))
    if REST > 0:
        dots = tl.dot(left_rest, tl.trans(right_rest), dots)
    return dots


@triton.jit
def load_entries(
    entries: tl.tensor,
    live: tl.tensor,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    VALUES_IN_KEYS: tl.constexpr,
) -> Any:
    """The two blocks of this program's key head, and its values. Values in keys may have columns to spare."""
    k, k_rest = load_head(entries + key_head(KV) * DIM, live, DIM, MAIN, REST)
    values = entries + KV * DIM + key_head(KV) * VALUE_DIM
    return k, k_rest, k if VALUES_IN_KEYS else load_columns(values, live, 0, VALUE_DIM, VALUES)


@triton.jit
def query_tile(
    span: tl.tuple, start: tl.tensor, KV: tl.constexpr, GROUP: tl.constexpr, PER: tl.constexpr, QUERIES: tl.constexpr
) -> Any:
    """From the span's item `start` on: where each query is, for `heads_at`, and whether it exists."""
    item = tl.arange(0, QUERIES) + (0 if QUERIES % PER == 0 else start % PER)
    token, member = item // PER, item % PER
    place = (span[0] + start // PER).to(tl.int64), token, key_head(KV) * GROUP + member
    return place, (token < span[1] - start // PER) & (member < GROUP)


@triton.jit
def heads_at(matrix: tl.tensor, place: tl.tuple, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    """Where a tile's heads begin. Only the first row's address is worked out in 64 bits."""
    first_row, token, head = place
    return matrix + first_row * STRIDE + (token * STRIDE + head * WIDTH)


@triton.jit
def position_of(span: tl.tuple, item: tl.tensor, PER: tl.constexpr) -> Any:
    return span[2] - span[1] + item // PER


@triton.jit
def reach(
    span: tl.tuple,
    start: tl.tensor,
    selection: tl.tensor,
    TOP_K: tl.constexpr,
    PER: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
) -> Any:
    """The first key that the tile sees and the end of its keys, which is 0 for an empty tile.

    Also where its first row's selection begins.
    """
    seen = tl.minimum(span[2], position_of(span, start + QUERIES - 1, PER) + 1)
    if selection is not None:
        seen = tl.minimum(seen, TOP_K)
    oldest = tl.maximum(0, position_of(span, start, PER) + 1 - WINDOW) if WINDOW > 0 else 0
    return oldest, tl.where(start < span[1] * PER, seen, 0), (span[0] + start // PER).to(tl.int64) * TOP_K


@triton.jit
def key_block(
    first: tl.tensor, oldest: tl.tensor, end: tl.tensor, selection: tl.tensor, chosen: tl.tensor, KEYS: tl.constexpr
) -> Any:
    """The positions of a block of keys, and which of them exist."""
    position = first + tl.arange(0, KEYS)
    live = (position >= oldest) & (position < end)
    if selection is not None:
        position = tl.load(selection + chosen + position, mask=live, other=0)
        live &= position >= 0
    return position, live


@triton.jit
def is_partly_hidden(
    span: tl.tuple,
    start: tl.tensor,
    first: tl.tensor,
    PER: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> Any:
    """Whether some query of the tile at `start` cannot see some key of the block at `first`."""
    hidden = position_of(span, start, PER) < first + KEYS - 1
    if WINDOW > 0:
        hidden |= position_of(span, start + QUERIES - 1, PER) - first >= WINDOW
    return hidden


@triton.jit
def hide(
    scores: tl.tensor,
    spans: tl.tensor,
    number: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    PER: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS_FIRST: tl.constexpr,
) -> Any:
    """Masks `scores`, which are [queries, keys] unless KEYS_FIRST.

    It reads the span anew. Without a load in it, the compiler would flatten the branch that skips most blocks.
    """
    down, across = tl.arange(0, scores.shape[0])[:, None], tl.arange(0, scores.shape[1])[None, :]
    query, key = (across, down) if KEYS_FIRST else (down, across)
    newest = position_of(read_span(spans, number), start + query, PER) - first
    return tl.where((key <= newest) & (key > newest - WINDOW) if WINDOW > 0 else key <= newest, scores, NEVER)
