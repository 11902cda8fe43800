"""Matrix products. An output has one accumulator, and sums over K in blocks of 64 from first to last."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32

from temper.kernels.gpu import quantized
from temper.kernels.gpu.tiles import checked, cover, has_wide_tiles, launch

_DEPTH = tl.constexpr(64)
_BAND = tl.constexpr(8)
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


@triton.jit
def _store_sums(
    sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
) -> None:
    column = first + tl.arange(0, sums.shape[1])
    at, inside = row.to(tl.int64)[:, None] * width + column[None, :], (row < rows)[:, None] & (column < width)[None, :]
    if bias is not None:
        sums += tl.load(bias + column, mask=column < width, other=0.0)[None, :]
    if residual is not None:
        sums += tl.load(residual + at, mask=inside, other=0.0)
    tl.store(out + at, sums, mask=inside)


@triton.jit
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Programs go down a band of row tiles first, so that neighbours find each other's operands in the L2 cache.
    in_band = _BAND * tl.cdiv(width, COLUMNS)
    top, within = tl.program_id(0) // in_band * _BAND, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, _BAND)
    row = (top + within % height) * ROWS + tl.arange(0, ROWS)
    first = within // height * COLUMNS
    column = first + tl.arange(0, COLUMNS)
    left, right = x + row.to(tl.int64) * x_stride, weight + column.to(tl.int64) * weight_stride
    sums = _product(left, row < rows, right, column < width, depth, x_step, weight_step)
    if COLUMNS > 64 and residual is not None:  # The sums and a whole tile of the residual would not fit in registers.
        low, high = tl.split(tl.permute(tl.reshape(sums, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        _store_sums(low, bias, residual, out, rows, width, row, first)
        _store_sums(high, bias, residual, out, rows, width, row, first + COLUMNS // 2)
    else:
        _store_sums(sums, bias, residual, out, rows, width, row, first)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> Tensor:
    """out = x @ weight.T + bias + residual. Either operand may be a transposed view."""
    if x.dtype is not bfloat16 or weight.dtype is not bfloat16:
        raise TypeError(f"expected bf16 operands, not {x.dtype} and {weight.dtype}")
    if x.shape[1] != weight.shape[1]:
        raise ValueError(f"rows of width {x.shape[1]} do not fit this matrix")
    (rows, width), tiling = out.shape, _tiling(out)
    grid = (cover(rows, tiling["ROWS"]) * cover(width, tiling["COLUMNS"]),)
    sizes = rows, width, x.shape[1], *x.stride(), *weight.stride()
    launch(_linear, grid, x, weight, bias, residual, out, *sizes, **tiling)
    return out


def new_packed(rows: int, columns: int, *count: int, device: torch.device, dtype: torch.dtype = bfloat16) -> Tensor:
    if dtype is not bfloat16:
        return quantized.new_packed(rows, columns, *count, device=device, dtype=dtype)
    return torch.empty(*count, rows, columns, dtype=dtype, device=device)


def pack(parts: Sequence[Tensor], packed: Tensor, *, transpose: bool = False) -> None:
    places = torch.split(packed.T if transpose else packed, [len(part) for part in parts])
    for place, part in zip(places, parts, strict=True):
        place.copy_(part)


def pack_new(matrix: Tensor) -> Tensor:
    return matrix.bfloat16().contiguous()


def unpack_rows(packed: Tensor, shape: Sequence[int], ids: Tensor) -> Tensor:
    if packed.itemsize == 1:
        return quantized.dequantize(packed, len(ids), shape[1], ids).float()
    return packed.index_select(0, ids).float()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _multiply(a.bfloat16(), b.bfloat16().T, None, None, a.new_empty(len(a), b.shape[1], dtype=float32))


def linear(
    x: Tensor, packed: Tensor, width: int, bias: Tensor | None, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    residual = None if residual is None else checked(residual, float32)
    out = x.new_empty(len(x), width, dtype=dtype)
    if packed.itemsize == 1:
        return quantized.linear(x, packed, bias, residual, out)
    return _multiply(x, packed[:width], bias, residual, out)


def input_grad(dy: Tensor, transposed: Tensor, width: int) -> Tensor:
    return dy @ transposed.T  # The backward pass need not be invariant, and cuBLAS is faster.


def weight_grad(dy: Tensor, x: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
    if out.dtype is not float32 or not out.is_contiguous():
        raise TypeError("a gradient must be contiguous fp32")
    _multiply(dy.T, x.T, None, out if accumulate else None, out)
