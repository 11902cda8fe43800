"""Products of rows with the matrix of their group.

As in `products`, an output has one accumulator, which takes 16 products at a time from first to last in every tile.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16

from temper.kernels.gpu import quantized
from temper.kernels.gpu.product_tiles import add_product, find_rows
from temper.kernels.gpu.tiles import checked, cover, has_wide_tiles, launch, padded, ragged_tiles
from temper.kernels.metadata import Grouping

_TILES = (
    {"ROWS": 128, "COLUMNS": 256, "DEPTH": 64, "num_warps": 8, "num_stages": 4},
    {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3},
    {"ROWS": 64, "COLUMNS": 128, "DEPTH": 64, "num_warps": 4, "num_stages": 4},
    {"ROWS": 64, "COLUMNS": 64, "DEPTH": 64, "num_warps": 4, "num_stages": 6},
)
"""All have at least 64 rows, below which Hopper and Blackwell would change to another instruction."""
_GRAD_TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 32, "num_warps": 8, "num_stages": 4}
_RANKS = tl.constexpr(16)


def usable_tiles(device: torch.device) -> Sequence[dict[str, int]]:
    return _TILES if has_wide_tiles(device) else _TILES[1:]


def _tiling(device: torch.device, rows: int, width: int, matrices: int) -> dict[str, int]:
    """The largest tile that a matrix's mean share of the rows fills more than half, or else the smallest."""
    *larger, smallest = usable_tiles(device)
    fits = (one for one in larger if 2 * rows > one["ROWS"] * matrices and 2 * width > one["COLUMNS"])
    return next(fits, smallest)


@triton.jit(do_not_specialize=["count", "repeat"])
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
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Programs go through one matrix after another, so that its rows and weights are read from memory only once."""
    across = tl.cdiv(width, COLUMNS)
    group, begin, end = find_rows(firsts, count, tl.program_id(0) // across, ROWS, GROUPS)
    if begin >= end:
        return
    has_row, column = begin + tl.arange(0, ROWS) < end, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    row, has_column = tl.load(order + begin + tl.arange(0, ROWS), mask=has_row, other=0), column < width
    inputs = x + (row // repeat).to(tl.int64) * x_stride, has_row, 1
    matrix = weights + group.to(tl.int64) * matrix_stride + column * weight_stride, has_column, weight_step
    sums = add_product(tl.zeros((ROWS, COLUMNS), tl.float32), inputs, matrix, depth, DEPTH)
    if low is not None:
        up = ups + (group.to(tl.int64) * width + column) * rank, has_column, 1
        sums = add_product(sums, (low + row.to(tl.int64) * rank, has_row, 1), up, rank, _RANKS)
    if biases is not None:
        sums += tl.load(biases + group * width + column, mask=has_column, other=0.0)[None, :]
    at = row.to(tl.int64)[:, None] * out_stride + column[None, :]
    tl.store(out + at, sums, mask=has_row[:, None] & has_column[None, :])


@triton.jit
def _grouped_weight_grad(
    dy: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    REPEAT: tl.constexpr,
    outputs: tl.tensor,
    inputs: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    matrix_stride: tl.tensor,
    out_stride: tl.tensor,
    out_step: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program sums one tile of one matrix over that matrix's rows, in their order."""
    output, k = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    column, group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(2)
    sums, begin, end = tl.zeros((ROWS, COLUMNS), tl.float32), tl.load(firsts + group), tl.load(firsts + group + 1)
    row = tl.load(order + begin + k, mask=begin + k < end, other=0)
    for start in range(begin, end, DEPTH):
        dy_rows, x_rows = dy + row.to(tl.int64) * dy_stride, x + (row // REPEAT).to(tl.int64) * x_stride
        has_row = (start + k < end)[:, None]
        grads = tl.load(dy_rows[:, None] + output[None, :], mask=has_row & (output < outputs)[None, :], other=0.0)
        taken = tl.load(x_rows[:, None] + column, mask=has_row & (column < inputs), other=0.0)
        row = tl.load(order + start + DEPTH + k, mask=start + DEPTH + k < end, other=0)
        sums = tl.dot(tl.trans(grads), taken, sums)
    at = out + group.to(tl.int64) * matrix_stride + (output[:, None] * out_stride + column * out_step)
    inside = (output < outputs)[:, None] & (column < inputs)
    if ADD:  # No other program adds here, so the sum repeats. The program need not wait for the old values.
        tl.atomic_add(at, sums, mask=inside & (begin < end), sem="relaxed")
    else:
        tl.store(at, sums, mask=inside)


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
    out, tiling = x.new_empty(len(order), outputs + width - inputs), _tiling(x.device, len(order), outputs, matrices)
    tiles = min(len(order), ragged_tiles(len(order), matrices, tiling["ROWS"])) * cover(outputs, tiling["COLUMNS"])
    sizes = matrices, len(order) // max(rows, 1), outputs, inputs, width, out.shape[1], *packed.stride()
    update = (None, None, 0) if low is None else (checked(low, bfloat16), up, low.shape[1])
    arguments = packed, order, firsts, out, *sizes, *update, biases, padded(matrices, 256)
    launch(_grouped_linear, (tiles,), x, *arguments, **tiling)
    if width > inputs:
        out[:, outputs:] = x[:, inputs:]
    return out


def grouped_weight_grad(dy: Tensor, x: Tensor, grouping: Grouping, out: Tensor, *, accumulate: bool = False) -> None:
    matrices, outputs, inputs = out.shape
    height, columns = min(_GRAD_TILE["ROWS"], padded(outputs, 64)), min(_GRAD_TILE["COLUMNS"], padded(inputs, 16))
    tensors = checked(dy, bfloat16), checked(x, bfloat16), grouping.order, grouping.firsts, out
    sizes = max(1, len(dy) // max(1, len(x))), outputs, inputs, dy.shape[1], x.shape[1], *out.stride()
    options = _GRAD_TILE | {"ROWS": height, "COLUMNS": columns, "num_warps": min(_GRAD_TILE["num_warps"], height // 16)}
    grid = cover(inputs, columns), cover(outputs, height), matrices
    launch(_grouped_weight_grad, grid, *tensors, *sizes, accumulate, **options)
