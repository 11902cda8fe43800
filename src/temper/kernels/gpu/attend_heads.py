"""Ops on each head of a token: before attention its norm, RoPE and the write to the cache, and after it the gate."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32

from temper.kernels.gpu.tiles import PAGE, checked, cover, launch, padded, row_tiles, tile
from temper.kernels.metadata import CacheWrite, HeadNorms, QkvLayout

_TILE_PAIRS = 1024
_BACKWARD_TOKENS = 8
_WARPS = 4
_NONE = None, None, None


@triton.jit
def _pairs(DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr) -> Any:
    """The low and high columns [1, PAIRS] of a head's pairs, and which of each exist.

    RoPE turns the first HALF pairs. The columns that it leaves alone are paired too, so that one tile holds them all.
    """
    pair, COUNT = tl.arange(0, PAIRS)[None, :], (DIM + 1) // 2
    low, high = pair + tl.where(pair < HALF, 0, HALF), pair + tl.where(pair < HALF, HALF, COUNT)
    return low, high, pair < COUNT, high < DIM


@triton.jit
def _load_pairs(starts: tl.tensor, live: tl.tensor, pairs: tl.tuple) -> Any:
    low = tl.load(starts + pairs[0], mask=live & pairs[2], other=0.0)
    return low.to(tl.float32), tl.load(starts + pairs[1], mask=live & pairs[3], other=0.0).to(tl.float32)


@triton.jit
def _store_pairs(starts: tl.tensor, live: tl.tensor, pairs: tl.tuple, low: tl.tensor, high: tl.tensor) -> None:
    tl.store(starts + pairs[0], low, mask=live & pairs[2])
    tl.store(starts + pairs[1], high, mask=live & pairs[3])


@triton.jit
def _turn(low: tl.tensor, high: tl.tensor, angles: tl.tensor, turns: tl.tensor, HALF: tl.constexpr) -> Any:
    """With `low` and `high` exchanged, it turns them back."""
    pair = tl.arange(0, low.shape[1])[None, :]
    cos = tl.load(angles + pair, mask=pair < HALF, other=0.0)
    sin, turns = tl.load(angles + HALF + pair, mask=pair < HALF, other=0.0), turns & (pair < HALF)
    return tl.where(turns, low * cos - high * sin, low), tl.where(turns, high * cos + low * sin, high)


@triton.jit
def _gains(
    query_gain: tl.tensor, key_gain: tl.tensor, is_query: tl.tensor, is_value: tl.tensor, pairs: tl.tuple
) -> Any:
    query_low, query_high = _load_pairs(query_gain, True, pairs)
    key_low, key_high = _load_pairs(key_gain, True, pairs)
    low = tl.where(is_query, query_low, tl.where(is_value, 1.0, key_low))
    return low, tl.where(is_query, query_high, tl.where(is_value, 1.0, key_high))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["key_rows", "slots"])
def _prepare_heads(
    projected: tl.tensor,
    cos_sin: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    out: tl.tensor,
    key_rows: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    page_size: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    PROJECTED_KV: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program takes some heads of one token, whose projections have PROJECTED_KV heads after the queries and gates.

    After the `rows` come programs for the slots of the cache, each of which computes its keys and values for itself.
    In training, a row of a shared prefix fills a slot of each sequence that has it.
    """
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS
    target = out + row * ((QUERIES + 2 * KV) * DIM)
    if row >= rows:
        first += QUERIES
        if first >= QUERIES + 2 * KV:
            return
        slot = tl.load(slots + (row - rows)).to(tl.int64)
        target = cache + slot // PAGE * page_size + slot % PAGE * (2 * KV * DIM) - QUERIES * DIM
        row = tl.load(key_rows + (row - rows)).to(tl.int64)
    head, pairs = first + tl.arange(0, HEADS)[:, None], _pairs(DIM, HALF, PAIRS)
    live, is_query, is_value = head < QUERIES + 2 * KV, head < QUERIES, head >= QUERIES + KV
    kv_head = head - QUERIES - tl.where(is_value, 2 * KV - PROJECTED_KV, 0)
    source = tl.where(is_query, head * QUERY_STEP, QUERIES * QUERY_STEP + kv_head)
    low, high = _load_pairs(projected + (row * (QUERIES * QUERY_STEP + PROJECTED_KV) + source) * DIM, live, pairs)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        scale = scale if VALUE_NORM else tl.where(is_value, 1.0, scale)
        low_gain, high_gain = _gains(query_gain, key_gain, is_query, is_value, pairs)
        low, high = low * scale * low_gain, high * scale * high_gain
    low, high = _turn(low, high, cos_sin + row * (2 * HALF), ~is_value, HALF)
    _store_pairs(target + head * DIM, live, pairs, low, high)


@triton.jit(do_not_specialize=["rows"])
def _prepare_heads_backward(
    dqueries: tl.tensor,
    dentries: tl.tensor,
    projected: tl.tensor,
    cos_sin: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    dprojected: tl.tensor,
    gain_grads: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    PROJECTED_KV: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program takes some projected heads of a few tokens, and has its own [2, DIM] of `gain_grads`."""
    head, pairs = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], _pairs(DIM, HALF, PAIRS)
    live, is_query, is_value = head < QUERIES + PROJECTED_KV, head < QUERIES, head >= QUERIES + KV
    source = tl.where(is_query, head * QUERY_STEP, head + QUERIES * (QUERY_STEP - 1))
    if query_gain is not None:
        low_gain, high_gain = _gains(query_gain, key_gain, is_query, is_value, pairs)
        low_sums, high_sums = tl.zeros((HEADS, PAIRS), tl.float32), tl.zeros((HEADS, PAIRS), tl.float32)
    first = tl.program_id(0).to(tl.int64) * TOKENS
    for row in range(first, tl.minimum(rows, first + TOKENS)):
        at = (row * (QUERIES * QUERY_STEP + PROJECTED_KV) + source) * DIM
        entry = dentries + (row * (2 * KV) + head - QUERIES) * DIM
        query_low, query_high = _load_pairs(dqueries + (row * QUERIES + head) * DIM, is_query, pairs)
        dlow, dhigh = _load_pairs(entry, live & ~is_query, pairs)
        dlow, dhigh = dlow + query_low, dhigh + query_high
        dhigh, dlow = _turn(dhigh, dlow, cos_sin + row * (2 * HALF), ~is_value, HALF)
        if query_gain is not None:
            low, high = _load_pairs(projected + at, live, pairs)
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
            low, high = low * scale, high * scale
            low_sums, high_sums = low_sums + dlow * low, high_sums + dhigh * high
            dlow, dhigh = dlow * low_gain, dhigh * high_gain
            if PROJECTED_KV < 2 * KV:  # The keys before their norm are the values too.
                value_low, value_high = _load_pairs(entry + KV * DIM, live & ~is_query, pairs)
                share = 1.0 if VALUE_NORM else 0.0
                dlow, dhigh = dlow + share * value_low, dhigh + share * value_high
            along = tl.sum(dlow * low + dhigh * high, 1)[:, None] / DIM
            is_normed = live if VALUE_NORM else ~is_value
            dlow = tl.where(is_normed, (dlow - low * along) * scale, dlow)
            dhigh = tl.where(is_normed, (dhigh - high * along) * scale, dhigh)
            if PROJECTED_KV < 2 * KV:
                dlow, dhigh = dlow + (1 - share) * value_low, dhigh + (1 - share) * value_high
        _store_pairs(dprojected + at, live, pairs, dlow, dhigh)
    if query_gain is not None:
        own = gain_grads + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * (2 * DIM)
        for part in tl.static_range(2):
            counts = ~(is_query | is_value) if part else is_query
            low, high = tl.where(counts, low_sums, 0.0), tl.where(counts, high_sums, 0.0)
            _store_pairs(own + part * DIM, True, pairs, tl.sum(low, 0)[None, :], tl.sum(high, 0)[None, :])


@triton.jit(do_not_specialize=["rows"])
def _gate_heads(
    x: tl.tensor,
    projected: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    dprojected: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `dy`, its gradients."""
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    at, gate = row * WIDTH + column, row * STRIDE + (column // DIM + 1) * DIM + column
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    opening = tl.sigmoid(tl.load(projected + gate, mask=inside, other=0.0).to(tl.float32))
    if dy is None:
        tl.store(out + at, values * opening, mask=inside)
    else:
        grad = tl.load(dy + at, mask=inside, other=0.0).to(tl.float32) * opening
        tl.store(out + at, grad, mask=inside)
        tl.store(dprojected + gate, grad * values * (1 - opening), mask=inside)


def _form(layout: QkvLayout, cos_sin: Tensor) -> dict[str, int]:
    (queries, kv, dim, gated, k_eq_v, value_norm), pairs = layout, padded(cover(layout.dim, 2))
    heads = {"QUERIES": queries, "KV": kv, "DIM": dim, "QUERY_STEP": 1 + gated, "PROJECTED_KV": kv * (2 - k_eq_v)}
    tile = {"HEADS": max(1, min(_TILE_PAIRS // pairs, padded(queries + 2 * kv))), "PAIRS": pairs, "num_warps": _WARPS}
    return heads | {"VALUE_NORM": value_norm, "HALF": cos_sin.shape[1] // 2} | tile


def prepare_heads(
    projected: Tensor, layout: QkvLayout, norms: HeadNorms | None, cos_sin: Tensor, write: CacheWrite | None
) -> Tensor:
    out, form, (*gains, eps) = projected.new_empty(len(projected), layout.width), _form(layout, cos_sin), norms or _NONE
    if write is None:  # The arguments keep their types, so that it is the same binary.
        key_rows = slots = out.new_empty(0, dtype=torch.int32)
        cache = out.new_empty(0, 2 * PAGE.value * layout.kv * layout.dim)
    else:
        key_rows, slots, cache = write.metadata.key_rows, write.metadata.slot_mapping, checked(write.cache, bfloat16)
    grid = len(out) + len(slots), cover(layout.queries + 2 * layout.kv, form["HEADS"])
    tensors = checked(projected, bfloat16), checked(cos_sin, float32), *gains, out, key_rows, slots, cache
    launch(_prepare_heads, grid, *tensors, cache.shape[1], len(out), eps, **form)
    return out


def prepare_heads_backward(
    dqueries: Tensor,
    dentries: Tensor,
    projected: Tensor | None,
    layout: QkvLayout,
    norms: HeadNorms | None,
    cos_sin: Tensor,
) -> tuple[Tensor, ...]:
    form, rows, (*gains, eps) = _form(layout, cos_sin), len(dqueries), norms or _NONE
    width = (layout.queries * form["QUERY_STEP"] + form["PROJECTED_KV"]) * layout.dim
    dprojected = (dqueries.new_zeros if layout.gated else dqueries.new_empty)(rows, width)
    grid = cover(rows, _BACKWARD_TOKENS), cover(layout.queries + form["PROJECTED_KV"], form["HEADS"])
    gain_grads = None if norms is None else cos_sin.new_empty(grid[0] * grid[1], 2, layout.dim)
    grads = checked(dqueries.contiguous(), bfloat16), checked(dentries.contiguous(), bfloat16)
    tensors = projected, checked(cos_sin, float32), *gains, dprojected, gain_grads
    launch(_prepare_heads_backward, grid, *grads, *tensors, rows, eps, _BACKWARD_TOKENS, **form)
    return dprojected, *(() if gain_grads is None else gain_grads.sum(0))


def gate_heads(x: Tensor, projected: Tensor, layout: QkvLayout) -> Tensor:
    out, (grid, options) = torch.empty_like(x), row_tiles(*x.shape)
    tensors = checked(x, bfloat16), checked(projected, bfloat16), None, out, None
    launch(_gate_heads, grid, *tensors, len(x), projected.shape[1], layout.dim, **options)
    return out


def gate_heads_backward(dy: Tensor, x: Tensor, projected: Tensor, layout: QkvLayout) -> tuple[Tensor, Tensor]:
    dx, dprojected, (grid, options) = torch.empty_like(x), torch.zeros_like(projected), row_tiles(*x.shape)
    tensors = *(checked(tensor, bfloat16) for tensor in (x, projected, dy)), dx, dprojected
    launch(_gate_heads, grid, *tensors, len(x), projected.shape[1], layout.dim, **options)
    return dx, dprojected
