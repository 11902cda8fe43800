"""Products of rows with the matrix of their group. An output has one accumulator, and sums over K in order."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16

from temper.kernels.gpu import quantized
from temper.kernels.gpu.tiles import checked, cover, has_wide_tiles, launch, owner, padded, ragged_tiles
from temper.kernels.metadata import Grouping

_DEPTH = tl.constexpr(64)
TILES = (
    {"ROWS": 128, "COLUMNS": 256, "num_warps": 8, "num_stages": 3},
    {"ROWS": 128, "COLUMNS": 128, "num_warps": 8, "num_stages": 3},
    {"ROWS": 64, "COLUMNS": 128, "num_warps": 4, "num_stages": 4},
    {"ROWS": 64, "COLUMNS": 32, "num_warps": 4, "num_stages": 6},
)
"""All have at least 64 rows, below which Hopper would change to another instruction."""
_ENOUGH_TILES = 96


def usable_tiles(device: torch.device) -> Sequence[dict[str, int]]:
    return TILES if has_wide_tiles(device) else TILES[1:]


def _tiling(out: Tensor, matrices: int = 1) -> dict[str, int]:
    """The largest tile that is more than half full, and of which there are enough to keep the GPU busy."""
    rows, width = out.shape
    for tiling in usable_tiles(out.device):
        height, columns = tiling["ROWS"], tiling["COLUMNS"]
        is_full = 2 * width > columns and (height == 64 or 2 * rows > height * matrices)
        if is_full and max(cover(rows, height), min(rows, matrices)) * cover(width, columns) >= _ENOUGH_TILES:
            return tiling
    return TILES[-1]


@triton.jit
def _product(
    left: tl.tensor,
    has_row: tl.tensor,
    right: tl.tensor,
    has_column: tl.tensor,
    depth: tl.tensor,
    left_step: tl.tensor,
    right_step: tl.tensor,
) -> Any:
    """`left` [rows] and `right` [columns] point to where the vectors to multiply begin."""
    sums = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    k = tl.arange(0, _DEPTH)
    a, b = left[:, None] + k[None, :] * left_step, right[None, :] + k[:, None] * right_step
    for start in range(0, depth, _DEPTH):
        x = tl.load(a, mask=has_row[:, None] & (k[None, :] < depth - start), other=0.0)
        w = tl.load(b, mask=has_column[None, :] & (k[:, None] < depth - start), other=0.0)
        sums = tl.dot(x, w, sums)
        a += _DEPTH * left_step
        b += _DEPTH * right_step
    return sums


@triton.jit(do_not_specialize=["count"])
def _grouped_linear(
    x: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    repeat: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    matrix_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    low: tl.tensor,
    ups: tl.tensor,
    rank: tl.tensor,
    biases: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, start = owner(firsts, count, tl.program_id(0), 1, 1, ROWS)
    begin, end = tl.load(firsts + group) + start, tl.load(firsts + group + 1)
    if begin < end:
        has_row = begin + tl.arange(0, ROWS) < end
        row = tl.load(order + begin + tl.arange(0, ROWS), mask=has_row, other=0).to(tl.int64)
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        right = weights + group.to(tl.int64) * matrix_stride + column * weight_stride
        sums = _product(x + row // repeat * x_stride, has_row, right, column < width, depth, 1, weight_step)
        if low is not None:
            up = ups + (group.to(tl.int64) * width + column) * rank
            sums += _product(low + row * rank, has_row, up, column < width, rank, 1, 1)
        if biases is not None:
            sums += tl.load(biases + group * width + column, mask=column < width, other=0.0)[None, :]
        inside = has_row[:, None] & (column < width)[None, :]
        tl.store(out + row[:, None] * out_stride + column[None, :], sums, mask=inside)


@triton.jit
def _grouped_weight_grad(
    dy: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    repeat: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    matrix_stride: tl.tensor,
    out_stride: tl.tensor,
    out_step: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums one tile of one matrix over that matrix's rows, in their order."""
    output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column, group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(2)
    sums, end = tl.zeros((ROWS, COLUMNS), tl.float32), tl.load(firsts + group + 1)
    for start in range(tl.load(firsts + group), end, _DEPTH):
        place = start + tl.arange(0, _DEPTH)
        row, has_row = tl.load(order + place, mask=place < end, other=0), (place < end)[:, None]
        dy_rows, x_rows = dy + row.to(tl.int64) * dy_stride, x + (row // repeat).to(tl.int64) * x_stride
        grads = tl.load(dy_rows[:, None] + output[None, :], mask=has_row & (output < outputs)[None, :], other=0.0)
        taken = tl.load(x_rows[:, None] + column, mask=has_row & (column < inputs), other=0.0)
        sums = tl.dot(tl.trans(grads), taken, sums)
    at = group.to(tl.int64) * matrix_stride + output[:, None] * out_stride + column * out_step
    tl.store(out + at, sums, mask=(output < outputs)[:, None] & (column < inputs))


def grouped_linear(
    x: Tensor,
    grouping: Grouping,
    packed: Tensor,
    outputs: int,
    inputs: int,
    low: Tensor | None = None,
    up: Tensor | None = None,
    biases: Tensor | None = None,
) -> Tensor:
    (rows, width), matrices, (_, order, firsts) = checked(x, bfloat16).shape, len(packed), grouping
    assert order is not None and firsts is not None
    if packed.itemsize == 1:
        return quantized.grouped_linear(x, order, firsts, packed, outputs, low, up, biases)
    out = x.new_empty(len(order), outputs + width - inputs)
    tiling = _tiling(out[:, :outputs], matrices)
    if low is not None and tiling is TILES[0]:  # An adapter's product needs as many registers again.
        tiling = TILES[1]
    grid = ragged_tiles(len(order), matrices, tiling["ROWS"]), cover(outputs, tiling["COLUMNS"])
    sizes = matrices, len(order) // max(rows, 1), outputs, inputs, width, out.shape[1], *packed.stride()
    update = (None, None, 0) if low is None else (checked(low, bfloat16), up, low.shape[1])
    launch(_grouped_linear, grid if rows else (0,), x, packed, order, firsts, out, *sizes, *update, biases, **tiling)
    if width > inputs:
        out[:, outputs:] = x[:, inputs:]
    return out


def grouped_weight_grad(dy: Tensor, x: Tensor, grouping: Grouping, out: Tensor) -> None:
    matrices, outputs, inputs = out.shape
    height, columns = min(128, padded(outputs, 64)), min(128, padded(inputs, 16))
    tensors = checked(dy, bfloat16), checked(x, bfloat16), grouping.order, grouping.firsts, out
    sizes = max(1, len(dy) // max(1, len(x))), outputs, inputs, dy.shape[1], x.shape[1], *out.stride()
    options = {"ROWS": height, "COLUMNS": columns, "num_warps": height // 16, "num_stages": 5}
    grid = cover(inputs, columns), cover(outputs, height), matrices
    launch(_grouped_weight_grad, grid, *tensors, *sizes, **options)
