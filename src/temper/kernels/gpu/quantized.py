"""Products in 8 bits: FP8 on Hopper and later, and int8 before. `kernels/quantization.py` states the rule.

The tensor cores sum one block of 128 from zero. That sum is scaled and added in fp32, from the first block to the last,
so an output does not depend on its tile, and Hopper's short FP8 accumulator never holds more than a block.

A packed matrix has its codes as [height, 128 * blocks], and then its fp32 scales as [blocks, height], which fill one
more row for every 32. The height is a multiple of 128, so no weight needs a mask. What the spare rows hold reaches only
outputs that are not stored. A product packs its inputs in the same way.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16

from temper.kernels import quantization
from temper.kernels.gpu.product_tiles import (
    Tiling,
    add_product,
    choose,
    corner,
    count_tiles,
    find_rows,
    is_hopper,
    store_sums,
)
from temper.kernels.gpu.tiles import cover, launch, padded, ragged_tiles
from temper.kernels.metadata import FP8, LARGEST_CODE, SCALE_BLOCK

_BLOCK = tl.constexpr(SCALE_BLOCK)
_ROWS = tl.constexpr(16)
_RANK_STEP = tl.constexpr(16)


def _tile(rows: int, columns: int, blocks: int, warps: int, stages: int) -> Tiling:
    """A program takes `blocks` blocks in each turn of its loop."""
    return {"ROWS": rows, "COLUMNS": columns, "BLOCKS": blocks, "STAGES": stages, "num_warps": warps}


_HOPPER_TILES = (
    _tile(64, 128, 1, 4, 4),
    _tile(64, 64, 1, 4, 5),
    _tile(64, 32, 2, 4, 5),
    _tile(64, 16, 2, 4, 6),
)
_OTHER_TILES = (_tile(128, 128, 1, 8, 3), _tile(64, 32, 1, 4, 5))
"""Every tile has at least 64 rows, below which Hopper and Blackwell would change to another instruction."""


def eight_bit_dtype(device: torch.device) -> torch.dtype:
    return FP8 if torch.cuda.get_device_capability(device) >= (9, 0) else torch.int8


def usable_tiles(device: torch.device) -> Sequence[Tiling]:
    return _HOPPER_TILES if is_hopper(device) else _OTHER_TILES


def _tiling(out: Tensor, matrices: int = 1) -> Tiling:
    return choose(usable_tiles(out.device), len(out), out.shape[1], matrices)


@triton.jit
def _scales_of(packed: tl.tensor, height: tl.tensor, width: tl.tensor) -> Any:
    return (packed + height.to(tl.int64) * width).to(tl.pointer_type(tl.float32))


@triton.jit
def _own_matrix(packed: tl.tensor, number: tl.tensor, height: tl.tensor, width: tl.tensor) -> Any:
    return packed + number.to(tl.int64) * (height + height // 32) * width


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    x: tl.tensor,
    frozen: tl.tensor,
    packed: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LARGEST: tl.constexpr,
) -> None:
    """Each matrix of a stack takes `rows` rows of `x`, and of any `frozen` scales."""
    row, block = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.program_id(1)
    source, live = tl.program_id(2).to(tl.int64) * rows + row, row < rows
    column = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = tl.load(x + source[:, None] * x_stride + column, mask=live[:, None] & (column < depth), other=0.0)
    values = values.to(tl.bfloat16).to(tl.float32)
    if frozen is None:
        peak, limit = tl.max(tl.abs(values), 1), tl.full((_ROWS,), LARGEST, tl.float32)
        scale, inverse = tl.div_rn(peak, limit), tl.where(peak > 1e-30, tl.div_rn(limit, peak), 0.0)
    else:
        scale = tl.load(frozen + source * (width // _BLOCK) + block, mask=live, other=0.0)
        inverse = tl.where(scale > 1e-30, tl.div_rn(tl.full((_ROWS,), 1.0, tl.float32), scale), 0.0)
    codes = tl.minimum(tl.maximum(values * inverse[:, None], -LARGEST), LARGEST)
    if LARGEST == 127:  # Adding 1.5 * 2^23 rounds to the nearest integer.
        codes = (codes + 12582912.0) - 12582912.0
    matrix = _own_matrix(packed, tl.program_id(2), height, width)
    tl.store(matrix + row.to(tl.int64)[:, None] * width + column, codes.to(packed.dtype.element_ty))
    fault = tl.sum(values - values, 1)  # A value that is not finite makes the scale NaN.
    tl.store(_scales_of(matrix, height, width) + block * height + row, scale + fault)


@triton.jit(do_not_specialize=["rows"])
def _dequantize(
    packed: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> None:
    row, block = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.program_id(1)
    source = tl.minimum(row, rows - 1)
    if ids is not None:
        source = tl.load(ids + source)
    column = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    matrix = _own_matrix(packed, tl.program_id(2), height, width)
    codes = tl.load(matrix + source.to(tl.int64)[:, None] * width + column).to(tl.float32)
    values = codes * tl.load(_scales_of(matrix, height, width) + block * height + source)[:, None]
    at = (tl.program_id(2).to(tl.int64) * rows + row)[:, None] * depth + column
    tl.store(out + at, values.to(tl.bfloat16), mask=(row < rows)[:, None] & (column < depth))


@triton.jit
def _block_product(
    x: tl.tensor,
    x_height: tl.tensor,
    row: tl.tensor,
    has_row: tl.tensor,
    weight: tl.tensor,
    weight_height: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> Any:
    """A `column` of the result is a row of `weight`."""
    k = tl.arange(0, _BLOCK)[None, :]
    x_codes, x_scales = x + row.to(tl.int64)[:, None] * width + k, _scales_of(x, x_height, width) + row
    codes, scales = weight + column.to(tl.int64)[:, None] * width + k, _scales_of(weight, weight_height, width) + column
    sums = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    # A loop that names its own stages loads the scales ahead too, and not only the operands of a dot.
    for block in tl.range(width // _BLOCK, num_stages=STAGES, loop_unroll_factor=BLOCKS):
        a, b = tl.load(x_codes + block * _BLOCK, mask=has_row[:, None], other=0.0), tl.load(codes + block * _BLOCK)
        a_scales, b_scales = tl.load(x_scales + block * x_height), tl.load(scales + block * weight_height)
        sums = tl.fma(tl.dot(a, b.T).to(tl.float32), a_scales[:, None] * b_scales[None, :], sums)
    return sums


@triton.jit(do_not_specialize=["rows"])
def _quantized_linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    x_height: tl.tensor,
    weight_height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    top, left = corner(tl.program_id(0), rows, outputs, ROWS, COLUMNS)
    row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    sums = _block_product(x, x_height, row, row < rows, weight, weight_height, column, width, BLOCKS, STAGES)
    store_sums(sums, bias, residual, out, rows, outputs, top, left)


@triton.jit(do_not_specialize=["count", "repeat"])
def _quantized_grouped_linear(
    x: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    repeat: tl.tensor,
    outputs: tl.tensor,
    x_height: tl.tensor,
    weight_height: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    ups: tl.tensor,
    rank: tl.tensor,
    biases: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    across = tl.cdiv(outputs, COLUMNS)
    group, begin, end = find_rows(firsts, count, tl.program_id(0) // across, ROWS, GROUPS)
    if begin >= end:
        return
    has_row, column = begin + tl.arange(0, ROWS) < end, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    row, has_column = tl.load(order + begin + tl.arange(0, ROWS), mask=has_row, other=0), column < outputs
    weight = _own_matrix(weights, group, weight_height, width)
    sums = _block_product(x, x_height, row // repeat, has_row, weight, weight_height, column, width, BLOCKS, STAGES)
    if low is not None:  # An adapter stays bf16.
        inputs = low + row.to(tl.int64) * rank, has_row, 1
        up = ups + (group.to(tl.int64) * outputs + column) * rank, has_column, 1
        sums = add_product(sums, inputs, up, rank, _RANK_STEP)
    if biases is not None:
        sums += tl.load(biases + group * outputs + column, mask=has_column, other=0.0)[None, :]
    at = row.to(tl.int64)[:, None] * outputs + column[None, :]
    tl.store(out + at, sums, mask=has_row[:, None] & has_column[None, :])


def new_packed(rows: int, columns: int, *count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    shape = 132 * cover(rows, 128), SCALE_BLOCK * cover(columns, SCALE_BLOCK)
    return torch.empty(*count, *shape, dtype=dtype, device=device)


def _height(packed: Tensor) -> int:
    return packed.shape[-2] // 33 * 32


def _grid(packed: Tensor, rows: int) -> tuple[int, int, int]:
    return cover(rows, _ROWS.value), packed.shape[-1] // SCALE_BLOCK, packed.shape[:-2].numel()


def quantize(parts: Sequence[Tensor], packed: Tensor, scales: Tensor | None = None) -> None:
    if packed.dim() == 3 and len(parts) > 1:  # One expert at a time, so that no bf16 copy of them all is made.
        each, shares = len(parts) // len(packed), None if scales is None else scales.chunk(len(packed))
        for n, matrix in enumerate(packed):
            quantize(parts[n * each : (n + 1) * each], matrix, None if shares is None else shares[n])
        return
    source = (parts[0] if len(parts) == 1 else torch.cat(list(parts))).to(packed.device)
    if packed.is_cpu:
        _quantize_on_host(source, packed, scales)
        return
    source = source if source.stride(1) == 1 else source.contiguous()
    rows, depth = len(source) // packed.shape[:-2].numel(), source.shape[1]
    if cover(depth, SCALE_BLOCK) * SCALE_BLOCK != packed.shape[-1]:
        raise ValueError(f"rows of width {depth} do not fit this matrix")
    sizes, grid = (rows, depth, source.stride(0), _height(packed), packed.shape[-1]), _grid(packed, rows)
    launch(_quantize, grid, source, scales, packed, *sizes, LARGEST=LARGEST_CODE[packed.dtype])


def _quantize_on_host(source: Tensor, packed: Tensor, scales: Tensor | None) -> None:
    """The store fills a reference model in host memory, where no kernel reaches."""
    codes, scales = quantization.quantize(source, packed.dtype, None if scales is None else scales.cpu())
    matrices, height = packed.view(-1, *packed.shape[-2:]), _height(packed)
    packed.view(torch.uint8).zero_()
    for matrix, own, own_scales in zip(matrices, codes.chunk(len(matrices)), scales.chunk(len(matrices)), strict=True):
        matrix[: len(own), : own.shape[1]] = own
        matrix[height:].view(torch.float32).view(-1, height)[:, : len(own)] = own_scales.T


def dequantize(packed: Tensor, rows: int, columns: int, ids: Tensor | None = None) -> Tensor:
    """The first rows of each matrix in bf16, or the `rows` that `ids` names."""
    out = packed.new_empty(*packed.shape[:-2], rows, columns, dtype=bfloat16)
    launch(_dequantize, _grid(packed, rows), packed, ids, out, rows, columns, _height(packed), packed.shape[-1])
    return out


def dequantized_transpose(packed: Tensor, rows: int, columns: int) -> Tensor:
    return dequantize(packed, rows, columns).mT


def _inputs_for(packed: Tensor, x: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """The rows of `x` as codes, and the sizes that `_block_product` needs."""
    inputs = new_packed(len(x), packed.shape[-1], device=x.device, dtype=packed.dtype)
    quantize([x], inputs)
    return inputs, (_height(inputs), _height(packed), packed.shape[-1])


def linear(x: Tensor, packed: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> Tensor:
    (inputs, sizes), tiling = _inputs_for(packed, x), _tiling(out)
    grid = (count_tiles(tiling, *out.shape),)
    launch(_quantized_linear, grid, inputs, packed, bias, residual, out, *out.shape, *sizes, **tiling)
    return out


def grouped_linear(
    x: Tensor,
    order: Tensor,
    firsts: Tensor,
    packed: Tensor,
    outputs: int,
    low: Tensor | None,
    up: Tensor | None,
    biases: Tensor | None,
) -> Tensor:
    """`order` lists the result's rows by their matrix, and `firsts` says where in it each matrix's rows begin."""
    (inputs, sizes), count = _inputs_for(packed, x), len(packed)
    out = x.new_empty(len(order), outputs)
    tiling = _tiling(out, count)
    tiles = min(len(order), ragged_tiles(len(order), count, tiling["ROWS"])) * cover(outputs, tiling["COLUMNS"])
    counts, update = (count, len(order) // max(len(x), 1), outputs), (low, up, 0 if low is None else low.shape[1])
    arguments = packed, order, firsts, out, *counts, *sizes, *update, biases, padded(count, 256)
    launch(_quantized_grouped_linear, (tiles,), inputs, *arguments, **tiling)
    return out
