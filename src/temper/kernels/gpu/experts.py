"""A mixture of experts: the router, the sort of rows by expert, and the weighted sum of the experts' outputs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32, int32

from temper.kernels.gpu.tiles import NEVER, checked, cover, launch, padded, row_tiles, tile
from temper.kernels.metadata import Grouping, Routing

_WORST = tl.constexpr(-3e38)
"""Stands for a merit that is not a number, so that there is always an expert to take."""


@triton.jit
def _best(merit: tl.tensor, column: tl.tensor) -> Any:
    """Each row's highest, and the first column that has it."""
    highest = tl.max(merit, 1)[:, None]
    return highest, tl.min(tl.where(merit == highest, column, merit.shape[1]), 1)[:, None]


@triton.jit
def _in_best_groups(
    merit: tl.tensor, column: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, ACTIVE_GROUPS: tl.constexpr
) -> Any:
    """A group counts as the sum of its two best."""
    group, sums = column // SIZE, tl.full(merit.shape, NEVER, tl.float32)
    for number in range(GROUPS):
        in_group = tl.where(group == number, merit, NEVER)
        total, first = _best(in_group, column)
        if SIZE > 1:
            total += tl.max(tl.where(column == first, NEVER, in_group), 1)[:, None]
        sums = tl.where(group == number, tl.maximum(total, _WORST), sums)
    for _ in range(ACTIVE_GROUPS):
        sums = tl.where(group == _best(sums, column)[1] // SIZE, NEVER, sums)
    return sums == NEVER


@triton.jit(do_not_specialize=["rows", "replays"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    forced: tl.tensor,
    expert_scales: tl.tensor,
    routes: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    replays: tl.tensor,
    ACTIVE: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    scale: tl.tensor,
    logit_scale: tl.tensor,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    slot = tl.arange(0, SLOTS)[None, :]
    has_slot = (row < rows) & (slot < ACTIVE)
    chosen = tl.load(forced + row * ACTIVE + slot, mask=has_slot & (replays != 0), other=-1)
    merit = tl.where(
        column < WIDTH, tl.load(logits + row * WIDTH + column, mask=inside, other=0.0) * logit_scale, NEVER
    )
    if bias is None:
        scores = tl.exp(merit - tl.max(merit, 1)[:, None])
        divisor = tl.sum(scores, 1)[:, None]
    else:
        scores, divisor = tl.sigmoid(merit), 1.0
        merit = scores + tl.load(bias + column, mask=column < WIDTH, other=0.0)
    merit = tl.where(column < WIDTH, tl.where(merit > _WORST, merit, _WORST), NEVER)
    if ACTIVE_GROUPS < GROUPS:
        merit = tl.where(_in_best_groups(merit, column, WIDTH // GROUPS, GROUPS, ACTIVE_GROUPS), merit, NEVER)
    for number in range(ACTIVE):
        best = _best(merit, column)[1]
        merit, chosen = tl.where(column == best, NEVER, merit), tl.where((slot == number) & (chosen < 0), best, chosen)
    picked = tl.where(has_slot, tl.gather(scores, tl.maximum(chosen, 0), 1), 0.0)
    if NORMALIZE:
        divisor = tl.sum(picked, 1)[:, None] + 1e-20
    if expert_scales is not None:
        picked *= tl.load(expert_scales + chosen, mask=has_slot, other=0.0)
    tl.store(routes + row * ACTIVE + slot, chosen, mask=has_slot)
    tl.store(weights + row * ACTIVE + slot, picked / divisor * scale, mask=has_slot)


@triton.jit(do_not_specialize=["rows"])
def _group_rows(order: tl.tensor, firsts: tl.tensor, ids: tl.tensor, rows: tl.tensor, SCAN: tl.constexpr) -> None:
    """A counting sort. Each group's program counts the rows of lower groups, and then collects its own."""
    group, groups, place = tl.program_id(0), tl.num_programs(0), tl.arange(0, SCAN)
    if ids is None:
        each = rows // groups
        for start in range(0, each, SCAN):
            tl.store(order + group * each + start + place, (start + place) * groups + group, mask=start + place < each)
        end = (group + 1) * each
    else:
        end = rows * 0
        for start in range(0, rows, SCAN):
            end += tl.sum((tl.load(ids + start + place, mask=start + place < rows, other=groups) < group).to(tl.int32))
        for start in range(0, rows, SCAN):
            is_own = (tl.load(ids + start + place, mask=start + place < rows, other=groups) == group).to(tl.int32)
            tl.store(order + end + tl.cumsum(is_own, 0) - 1, start + place, mask=is_own > 0)
            end += tl.sum(is_own)
    tl.store(firsts, 0, mask=group == 0)
    tl.store(firsts + group + 1, end)


@triton.jit(do_not_specialize=["rows"])
def _mix(
    outputs: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(ACTIVE):
        output = tl.load(outputs + (row * ACTIVE + slot) * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        total += tl.load(weights + row * ACTIVE + slot, mask=row < rows, other=0.0) * output
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, mask=inside, other=0.0)
    tl.store(out + row * WIDTH + column, total, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _mix_backward(
    dy: tl.tensor,
    outputs: tl.tensor,
    weights: tl.tensor,
    doutputs: tl.tensor,
    dweights: tl.tensor,
    rows: tl.tensor,
    ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    grad = tl.load(dy + row * WIDTH + column, mask=inside, other=0.0)
    for slot in range(ACTIVE):
        at = row * ACTIVE + slot
        output = tl.load(outputs + at * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        tl.store(doutputs + at * WIDTH + column, tl.load(weights + at, mask=row < rows, other=0.0) * grad, mask=inside)
        tl.store(dweights + at, tl.sum(output * grad, 1)[:, None], mask=row < rows)


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, forced: Tensor | None, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    (rows, count), weights = logits.shape, logits.new_empty(len(logits), routing.active)
    routes = torch.empty_like(weights, dtype=int32)
    given = routes if forced is None else checked(forced, int32)  # One binary for both.
    tensors = checked(logits, float32), bias, given, expert_scales, routes, weights
    sizes = rows, int(forced is not None), *routing[:4], float(routing.scale), float(routing.logit_scale)
    # The choice is a chain of reductions, which are quick within a warp.
    shape = padded(routing.active), count, (height := max(1, 128 // padded(count))), padded(count)
    launch(_route, (cover(rows, height),), *tensors, *sizes, *shape, num_warps=1)
    return routes, weights


def group_rows(ids: Tensor | None, x: Tensor, matrices: int) -> Grouping:
    rows = len(x) if ids is None else ids.numel()
    order, firsts = x.new_empty(rows, dtype=int32), x.new_empty(matrices + 1, dtype=int32)
    scan = {"SCAN": 256, "num_warps": 1} if rows <= 256 else {"SCAN": 4096, "num_warps": 16}
    launch(_group_rows, (matrices,), order, firsts, None if ids is None else checked(ids, int32), rows, **scan)
    return Grouping(ids, order, firsts)


def mix(outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    out = weights.new_empty(len(weights), outputs.shape[1])
    (grid, options), residual = row_tiles(*out.shape), None if residual is None else checked(residual, float32)
    tensors = checked(outputs, bfloat16), checked(weights, float32), residual, out
    launch(_mix, grid, *tensors, *weights.shape, **options)
    return out


def mix_backward(dy: Tensor, outputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    grads = torch.empty_like(outputs), torch.empty_like(weights)
    tensors = checked(dy, float32), checked(outputs, bfloat16), checked(weights, float32)
    grid, options = row_tiles(*dy.shape, whole_rows=True)
    launch(_mix_backward, grid, *tensors, *grads, *weights.shape, **options)
    return grads
