"""Dense matrix products.

In the forward pass an output has one accumulator, to which the tensor cores add 16 products at a time, from the first
to the last. So its bits depend neither on the shape of its tile nor on how deep a block the tile loads at once.
The backward pass need not be invariant, and uses cuBLAS.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32
from triton.tools.tensor_descriptor import TensorDescriptor

from temper.kernels.gpu import quantized
from temper.kernels.gpu.product_tiles import Tiling, choose, corner, count_tiles, halves, is_hopper, store_sums
from temper.kernels.gpu.tiles import checked, has_wide_tiles, launch, row_stride


def _tile(rows: int, columns: int, depth: int, warps: int, stages: int) -> Tiling:
    return {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "num_warps": warps, "num_stages": stages}


_LARGEST = _tile(128, 256, 64, 8, 3)
_HOPPER_TILES = (
    _LARGEST,
    _tile(128, 128, 64, 8, 5),
    _tile(64, 128, 64, 4, 6),
    _tile(64, 64, 128, 4, 5),
    _tile(64, 32, 128, 4, 6),
    _tile(64, 16, 256, 4, 5),
)
"""A few rows take narrow tiles, so that more cores read weights, and deep blocks, to keep many loads under way."""
_OTHER_TILES = (_LARGEST, _tile(128, 128, 64, 8, 3), _tile(64, 128, 64, 4, 4), _tile(64, 32, 64, 4, 6))
"""Every tile has at least 64 rows, below which Hopper and Blackwell would change to another instruction."""
_PART = tl.constexpr(64)


def usable_tiles(device: torch.device) -> Sequence[Tiling]:
    return _HOPPER_TILES if is_hopper(device) else _OTHER_TILES if has_wide_tiles(device) else _OTHER_TILES[1:]


def _tiling(out: Tensor) -> Tiling:
    return choose(usable_tiles(out.device), *out.shape)


@triton.jit(do_not_specialize=["rows"])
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
    weight_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    top, left = corner(tl.program_id(0), rows, width, ROWS, COLUMNS)
    row, column = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[:, None]
    k = tl.arange(0, DEPTH)[None, :]
    x, weight = x + row.to(tl.int64) * x_stride + k, weight + column.to(tl.int64) * weight_stride + k
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        a = tl.load(x + start, mask=(row < rows) & (k < depth - start), other=0.0)
        b = tl.load(weight + start, mask=(column < width) & (k < depth - start), other=0.0)
        sums = tl.dot(a, b.T, sums)
    store_sums(sums, bias, residual, out, rows, width, top, left)


@triton.jit
def _store_parts(
    sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    width: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
) -> None:
    """Each part passes through what the operands leave of shared memory."""
    if sums.shape[1] > _PART:
        low, high = halves(sums)
        _store_parts(low, bias, residual, out, width, top, left)
        _store_parts(high, bias, residual, out, width, top, left + low.shape[1])
    else:
        if bias is not None:
            column = left + tl.arange(0, _PART)[None, :]
            sums += tl.load(bias + column, mask=column < width, other=0.0)
        if residual is not None:
            sums += residual.load([top, left])
        out.store([top, left], sums.to(out.dtype))


@triton.jit(do_not_specialize=["rows"])
def _persistent_linear(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    residual: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program for each core takes tile after tile, and loads the next by TMA while it stores the last."""
    first, step = tl.program_id(0), tl.num_programs(0)
    stored = first - step  # With a counter of their own, the stores do not hold back the next tile's loads.
    for number in tl.range(first, tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), step, flatten=True):
        top, left = corner(number, rows, width, ROWS, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for block in range(tl.cdiv(depth, DEPTH)):
            sums = tl.dot(x.load([top, block * DEPTH]), weight.load([left, block * DEPTH]).T, sums)
        stored += step
        top, left = corner(stored, rows, width, ROWS, COLUMNS)
        _store_parts(sums, bias, residual, out, width, top, left)


def _suits_tma(matrix: Tensor) -> bool:
    is_aligned = matrix.storage_offset() * matrix.itemsize % 16 == matrix.stride(0) * matrix.itemsize % 16 == 0
    return is_aligned and matrix.stride(0) >= matrix.shape[1]


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> Tensor:
    strides = row_stride(x, bfloat16), row_stride(weight, bfloat16)
    if x.shape[1] != weight.shape[1]:
        raise ValueError(f"rows of width {x.shape[1]} do not fit this matrix")
    tiling, sizes = _tiling(out), (*out.shape, x.shape[1])
    tiles = count_tiles(tiling, *out.shape)
    if tiling is _LARGEST and is_hopper(x.device) and all(map(_suits_tma, (x, weight, out))):
        part, describe = [tiling["ROWS"], _PART.value], TensorDescriptor.from_tensor
        operands = (
            describe(x, [tiling["ROWS"], tiling["DEPTH"]]),
            describe(weight, [tiling["COLUMNS"], tiling["DEPTH"]]),
        )
        results = None if residual is None else describe(residual, part), describe(out, part)
        cores = torch.cuda.get_device_properties(x.device).multi_processor_count
        launch(_persistent_linear, (min(tiles, cores),), *operands, bias, *results, *sizes, **tiling)
    else:
        launch(_linear, (tiles,), x, weight, bias, residual, out, *sizes, *strides, **tiling)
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
    return torch.mm(a.bfloat16(), b.bfloat16(), out_dtype=float32)


def linear(
    x: Tensor, packed: Tensor, width: int, bias: Tensor | None, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    residual = None if residual is None else checked(residual, float32)
    out = x.new_empty(len(x), width, dtype=dtype)
    if packed.itemsize == 1:
        return quantized.linear(x, packed, bias, residual, out)
    return _multiply(x, packed[:width], bias, residual, out)


def input_grad(dy: Tensor, transposed: Tensor, width: int) -> Tensor:
    return dy @ transposed.T


def weight_grad(dy: Tensor, x: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
    if out.dtype is not float32 or not out.is_contiguous():
        raise TypeError("a gradient must be contiguous fp32")
    torch.addmm(out, dy.T, x, out_dtype=float32, beta=int(accumulate), out=out)
