"""The lightning indexer: each token's scores for all earlier ones, the top k of them, and the parts of its loss."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32, int32

from temper.kernels.gpu.attend import store_rows
from temper.kernels.gpu.tiles import (
    NEVER,
    PAGE,
    cached,
    checked,
    cover,
    launch,
    load_columns,
    owner,
    padded,
    ragged_tiles,
    read_span,
    row_stride,
    row_tiles,
    tile,
)
from temper.kernels.metadata import AttentionMetadata, KeyPooling

_MOST_SCORES = 1 << 25
_KEYS, _SLOTS = tl.constexpr(64), 128
"""The keys in one product, and the heads, of as many tokens as fit."""
_PROGRAMS = 2048
_LOWEST = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["count"])
def _pool_keys(
    cache: tl.tensor,
    slots: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    POOL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Makes the key of each pool whose last token was just written."""
    number, column, inside = tile(count, WIDTH, ROWS, COLUMNS)
    slot = tl.load(slots + number, mask=number < count, other=0).to(tl.int64)
    page, closes = cache + slot // PAGE * PAGE_SIZE + column, inside & ((slot + 1) % POOL == 0)
    total, key = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    largest = total + NEVER
    for member in range(POOL):
        token = page + (slot % PAGE + 1 - POOL + member) * (2 * WIDTH)
        gate = tl.load(token + WIDTH, mask=closes, other=0.0).to(tl.float32)
        gate += tl.load(bias + member * WIDTH + column, mask=column < WIDTH, other=0.0)
        before, largest = largest, tl.maximum(largest, gate)
        kept, weight = tl.exp(before - largest), tl.exp(gate - largest)
        total = total * kept + weight
        key = key * kept + weight * tl.load(token, mask=closes, other=0.0).to(tl.float32)
    tl.store(page + (2 * PAGE + slot % PAGE // POOL) * WIDTH, key / total, mask=closes)


@triton.jit(do_not_specialize=["span_count", "first_tile", "blocks", "run"])
def _score(
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    pages: tl.tensor,
    ranks: tl.tensor,
    span_count: tl.tensor,
    first_tile: tl.tensor,
    blocks: tl.tensor,
    TOP_K: tl.constexpr,
    POOL: tl.constexpr,
    TOKENS: tl.constexpr,
    run: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`ranks` [tiles * TOKENS, blocks * 64] gets integers that are ordered as the scores are.

    A program multiplies `run` blocks of keys with all heads of a tile's tokens, each of which has SLOTS columns.
    """
    span, token = owner(spans, span_count, first_tile + tl.program_id(0), 4, 1, TOKENS)
    first_row, count, length, first_page = read_span(spans, span)
    begin, seen = tl.program_id(1) * run * _KEYS, (length - count + tl.minimum(token + TOKENS, count)) // POOL
    if (token >= count) | (seen <= TOP_K) | (seen <= begin):
        return
    own, head = token + tl.arange(0, TOKENS * SLOTS) // SLOTS, tl.arange(0, TOKENS * SLOTS) % SLOTS
    row, has_head = (first_row + own).to(tl.int64), (own < count) & (head < HEADS)
    end, has_token = tl.minimum(seen, begin + run * _KEYS), token + tl.arange(0, TOKENS)[None, :] < count
    q = load_columns(queries + (row * HEADS + head) * DIM, has_head, 0, DIM, COLUMNS)
    weight = tl.load(weights + row * WEIGHT_STRIDE + head, mask=has_head, other=0.0)[None, :]
    to = ranks + (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]).to(tl.int64) * blocks * _KEYS
    for first in range(begin, end, _KEYS):
        position = first + tl.arange(0, _KEYS)
        starts = cached(cache, pages + first_page, position * POOL, position < end, PAGE_SIZE, 0)
        starts += (position % (PAGE // POOL) + (POOL > 1) * 2 * PAGE) * DIM
        dots = tl.dot(load_columns(starts, position < end, 0, DIM, COLUMNS), tl.trans(q))
        scores = tl.sum(tl.reshape(tl.maximum(dots, 0.0) * weight, (_KEYS, TOKENS, SLOTS)), 2)
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
        tl.store(to + position[:, None], bits ^ (bits >> 31 & 0x7FFFFFFF), mask=has_token)


@triton.jit
def _ranks_at(ranks: tl.tensor, positions: tl.tensor, place: tl.tensor, count: tl.tensor) -> Any:
    position = tl.load(positions + place, mask=place < count, other=0)
    return tl.load(ranks + position, mask=place < count, other=_LOWEST), position


@triton.jit
def _find_bar(held: tl.tensor, ranks: tl.tensor, positions: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr) -> Any:
    """A bar that the k best reach, and how many are above it if they are not just k. It is found a bit at a time.

    Of the ranks at `count` positions, the first block is `held`.
    """
    bar, above, bit = tl.full((), _LOWEST, tl.int32), count * 0, count * 0 + 31
    while bit >= 0:
        higher = bar + ((bit * 0 + 1) << bit)
        reach = tl.sum((held >= higher).to(tl.int32))
        for first in range(held.shape[0], count, held.shape[0]):
            rank = _ranks_at(ranks, positions, first + tl.arange(0, held.shape[0]), count)[0]
            reach += tl.sum((rank >= higher).to(tl.int32))
        bar, above = tl.where(reach >= TOP_K, higher, bar), tl.where(reach > TOP_K, above, reach % TOP_K)
        bit = tl.where(reach == TOP_K, -1, bit - 1)
    return bar, above


@triton.jit(do_not_specialize=["span_count", "first_tile", "blocks"])
def _select(
    ranks: tl.tensor,
    finalists: tl.tensor,
    spans: tl.tensor,
    selection: tl.tensor,
    span_count: tl.tensor,
    first_tile: tl.tensor,
    blocks: tl.tensor,
    TOP_K: tl.constexpr,
    POOL: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes all ranks above the k-th best, and the earliest of those that tie with it.

    A row is read only twice. Laid out in BLOCK columns, the k-th best of their maxima is a floor for the k best ranks,
    and few others reach it. The search is among those finalists.
    """
    span, token = owner(spans, span_count, first_tile + tl.program_id(0) // TOKENS, 4, 1, TOKENS)
    first_row, count, length, _ = read_span(spans, span)
    token, own = token + tl.program_id(0) % TOKENS, tl.program_id(0).to(tl.int64) * blocks * _KEYS
    to = selection + (first_row + token).to(tl.int64) * ((TOP_K + 1) * POOL - 1)
    ranks, finalists = ranks + own, finalists + own
    tokens, place = tl.where(token < count, length - count + token + 1, 0), tl.arange(0, BLOCK)
    seen = tokens // POOL
    if seen <= TOP_K:
        for first in range(0, tokens, BLOCK):
            tl.store(to + first + place, first + place, mask=first + place < tokens)
        return
    maxima, whole = tl.full((BLOCK,), _LOWEST, tl.int32), tl.cdiv(seen, _KEYS) * _KEYS
    for first in tl.range(0, seen, BLOCK, num_stages=3):
        rank = tl.load(ranks + first + place, mask=first + place < whole)
        maxima = tl.maximum(maxima, tl.where(first + place < seen, rank, _LOWEST))
    floor, found = _find_bar(maxima, ranks, finalists, seen * 0, TOP_K)[0], seen * 0
    for first in tl.range(0, seen, BLOCK, num_stages=3):
        is_in = (tl.load(ranks + first + place, mask=first + place < whole) >= floor) & (first + place < seen)
        tl.store(finalists + found + tl.cumsum(is_in.to(tl.int32), 0) - 1, first + place, mask=is_in)
        found += tl.sum(is_in.to(tl.int32))
    tl.debug_barrier()
    bar, above = _find_bar(_ranks_at(ranks, finalists, place, found)[0], ranks, finalists, found, TOP_K)
    ties_left, taken = TOP_K - above, seen * 0
    for first in range(0, found, BLOCK):
        rank, position = _ranks_at(ranks, finalists, first + place, found)
        ties = ((first + place < found) & (rank == bar)).to(tl.int32)
        takes = (rank > bar) | ((ties > 0) & (tl.cumsum(ties, 0) <= ties_left))
        at = (taken + tl.cumsum(takes.to(tl.int32), 0) - 1) * POOL
        for member in tl.static_range(POOL):
            tl.store(to + at + member, position * POOL + member, mask=takes)
        ties_left -= tl.sum(ties, 0)
        taken += tl.sum(takes.to(tl.int32), 0)
    tl.store(to + TOP_K * POOL + place, seen * POOL + place, mask=place < tokens % POOL)


def select_top_k(
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    metadata: AttentionMetadata,
    cache: Tensor,
    top_k: int,
    pooling: KeyPooling | None,
) -> Tensor:
    heads, dim, spans, pool = weights.shape[1], keys.shape[1], len(metadata.spans), len(pooling.bias) if pooling else 1
    store_rows(torch.cat([keys, pooling.gates], 1) if pooling else keys, metadata, cache)
    if pooling:
        slots, (grid, options) = metadata.slot_mapping, row_tiles(len(metadata.slot_mapping), dim)
        launch(_pool_keys, grid, cache, slots, pooling.bias, len(slots), pool, cache.shape[1], **options)
    selection, slots_each = queries.new_full((len(queries), top_k + pool - 1), -1, dtype=int32), padded(heads, 16)
    blocks, tokens = cover(metadata.max_seq_len, pool * _KEYS.value), max(1, _SLOTS // slots_each)
    tiles, most = ragged_tiles(len(queries), spans, tokens), max(1, _MOST_SCORES // (tokens * blocks * _KEYS.value))
    ranks, finalists = selection.new_empty(2, min(tiles, most) * tokens, blocks * _KEYS.value)
    tensors = checked(queries, bfloat16), weights, cache, metadata.spans, metadata.pages, ranks
    sizes = row_stride(weights, float32), cache.shape[1], heads, dim, slots_each, padded(dim, 16)
    for first in range(0, tiles, most):
        count, place = min(most, tiles - first), (spans, first, blocks, top_k // pool, pool, tokens)
        run = min(max(count * blocks // _PROGRAMS, 4), 32)
        launch(_score, (count, cover(blocks, run)), *tensors, *place, run, *sizes, num_stages=5)
        block = padded(2 * (top_k // pool), PAGE.value)
        launch(_select, (count * tokens,), ranks, finalists, metadata.spans, selection, *place, block, num_warps=8)
    return selection


def add_attention_mass(scores: Tensor, mask: Tensor, scale: float, share: float, mass: Tensor) -> None:
    by_head = scores.view(len(mask), -1, mask.shape[1]).mul_(scale).add_(mask[:, None])
    mass.add_(by_head.softmax(2).sum(1), alpha=share)


def index_loss(dots: Tensor, weights: Tensor, mask: Tensor, target: Tensor, scale: float) -> tuple[Tensor, ...]:
    by_head = dots.view(*weights.shape, -1).relu()
    scores = (by_head * weights[:, :, None]).sum(1) * scale
    losses = torch.logsumexp(scores + mask, 1) - (scores * target).sum(1)
    dscores = (((scores + mask).softmax(1) - target) * scale)[:, None]
    ddots = torch.where(by_head > 0, dscores * weights[:, :, None], 0)
    return losses, ddots.bfloat16().view_as(dots), (by_head * dscores).sum(2)
