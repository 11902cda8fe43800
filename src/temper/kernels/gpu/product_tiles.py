"""What the matrix products in bf16 and in 8 bits share: choosing a tile, finding its place, and storing its sums."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from temper.kernels.gpu.tiles import cover

Tiling = dict[str, int]
"""A kernel's options, among them the ROWS and COLUMNS of the output that a program computes."""
_BAND = tl.constexpr(8)
_ENOUGH_TILES = 96


def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


def choose(tilings: Sequence[Tiling], rows: int, width: int, matrices: int = 1) -> Tiling:
    """The first tile that is more than half full, and of which there are enough to keep the GPU busy, or the last."""
    lowest = min(tiling["ROWS"] for tiling in tilings)
    for tiling in tilings:
        height, columns = tiling["ROWS"], tiling["COLUMNS"]
        is_full = 2 * width > columns and (height == lowest or 2 * rows > height * matrices)
        if is_full and max(cover(rows, height), min(rows, matrices)) * cover(width, columns) >= _ENOUGH_TILES:
            return tiling
    return tilings[-1]


def count_tiles(tiling: Tiling, rows: int, width: int) -> int:
    return cover(rows, tiling["ROWS"]) * cover(width, tiling["COLUMNS"])


@triton.jit
def corner(number: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """A tile's first row and column. Tiles go down a band of rows first, so neighbours share operands in the L2."""
    in_band = _BAND * tl.cdiv(width, COLUMNS)
    top, within = number // in_band * _BAND, number % in_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, _BAND)
    return (top + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def find_rows(firsts: tl.tensor, count: tl.tensor, number: tl.tensor, ROWS: tl.constexpr, GROUPS: tl.constexpr) -> Any:
    """Whose tile `number` is, and where in the order it begins and the group ends. An empty group has no tile."""
    each = tl.minimum(tl.arange(0, GROUPS), count)
    tiles = tl.cdiv(tl.load(firsts + tl.minimum(each + 1, count)) - tl.load(firsts + each), ROWS)
    is_before = tl.cumsum(tiles, 0) <= number
    group = tl.minimum(tl.sum(is_before.to(tl.int32)), count - 1)
    begin = tl.load(firsts + group) + (number - tl.sum(tl.where(each < group, tiles, 0))) * ROWS
    return group, begin, tl.load(firsts + group + 1)


@triton.jit
def add_product(sums: tl.tensor, left: tl.tuple, right: tl.tuple, depth: tl.tensor, DEPTH: tl.constexpr) -> Any:
    """Each side is where its vectors begin, which of them exist, and the step along one."""
    k = tl.arange(0, DEPTH)[None, :]
    a, b = left[0][:, None] + k * left[2], right[0][:, None] + k * right[2]
    for start in range(0, depth, DEPTH):
        rows = tl.load(a, mask=left[1][:, None] & (k < depth - start), other=0.0)
        columns = tl.load(b, mask=right[1][:, None] & (k < depth - start), other=0.0)
        sums = tl.dot(rows, tl.trans(columns), sums)
        a += DEPTH * left[2]
        b += DEPTH * right[2]
    return sums


@triton.jit
def halves(sums: tl.tensor) -> Any:
    """The left and the right columns of a tile."""
    return tl.split(tl.permute(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def store_sums(
    sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
) -> None:
    if sums.shape[1] > 64 and residual is not None:  # The sums and a whole tile of it would not fit in registers.
        low, high = halves(sums)
        store_sums(low, bias, residual, out, rows, width, top, left)
        store_sums(high, bias, residual, out, rows, width, top, left + low.shape[1])
    else:
        row, column = top + tl.arange(0, sums.shape[0])[:, None], left + tl.arange(0, sums.shape[1])[None, :]
        at, inside = row.to(tl.int64) * width + column, (row < rows) & (column < width)
        if bias is not None:
            sums += tl.load(bias + column, mask=column < width, other=0.0)
        if residual is not None:
            sums += tl.load(residual + at, mask=inside, other=0.0)
        tl.store(out + at, sums, mask=inside)
