"""What the kernels of the gated delta rule share: where a chunk's rows lie, and how its inputs are read.

A row has the same place in its tile however a sequence is cut, and later rows reach it only times an exact zero. Sizes
that differ between engine, trainer and ranks are plain arguments, so all of them run one binary.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16

from temper.kernels.delta_table import CHUNK, DeltaShape, ScanTable
from temper.kernels.gpu.tiles import padded, read_span, row_stride

ROWS = tl.constexpr(CHUNK)
WAVE = ["first_span", "end_span", "first_tile", "key_heads"]
"""The arguments that no kernel may specialise on."""


class Wave(NamedTuple):
    """Some spans that are computed together. Span i has a tile for each chunk, from its first row // 16 + 2 i on."""

    first_span: int
    end_span: int
    first_tile: int
    tiles: int


class Chunk(NamedTuple):
    """Inside a kernel: where a tile lies. It is empty if its `start` is not below the `length`."""

    span: tl.tensor
    first_row: tl.tensor
    first: tl.tensor
    """The span's first new position."""
    length: tl.tensor
    offset: tl.tensor
    """Into `ScanTable.earlier`."""
    start: tl.tensor
    """The position of the tile's first row."""


class Source(NamedTuple):
    """Inside a kernel: one of the three inputs. A page has 16 rows of each in turn."""

    rows: tl.tensor
    stride: tl.tensor
    width: Any
    before: Any
    """The width of the inputs before it."""


def sizes(shape: DeltaShape) -> dict[str, int]:
    return {
        "GROUP": shape.value_heads // shape.key_heads,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
        "KEYS": padded(shape.key_dim, 16),
        "VALUES": padded(shape.value_dim, 16),
    }


def places(shape: DeltaShape, table: ScanTable, wave: Wave) -> tuple[Tensor | int, ...]:
    """The arguments by which a kernel finds its chunk."""
    return table.spans, table.earlier, *wave[:3], shape.key_heads


def in_steps(rows: Tensor, *widths: int) -> tuple[Tensor, int, int]:
    """Aligned rows, and their stride as a count and a step. Only the step shapes the binary, which loads in bulk."""
    step = math.gcd(8, *widths)
    if row_stride(rows, bfloat16) % step or rows.storage_offset() % 8:
        rows = rows.clone(memory_format=torch.contiguous_format)
    return rows, rows.stride(0) // step, step


def paging(cache: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """The cache, and the elements that a page has for each token. Training has no pages, which is said by 0."""
    return (stand_in, 0) if cache is None else (cache, cache.shape[1] // CHUNK)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> Any:
    """A wide product is made transposed, since warps divide its rows, and would all repeat the same 16."""
    a, b = a.to(tl.bfloat16), b.to(tl.bfloat16)
    return tl.trans(tl.dot(tl.trans(b), tl.trans(a))) if b.shape[1] > a.shape[0] else tl.dot(a, b)


@triton.jit
def fine_product(a: tl.tensor, b: tl.tensor) -> Any:
    """a @ b, with 16 bits of each of b's numbers."""
    return product(a, b) + product(a, b - b.to(tl.bfloat16).to(tl.float32))


@triton.jit
def block(starts: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    return starts + tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def tile_rows(buffer: tl.tensor, tile: tl.tensor, width: tl.tensor) -> Any:
    """Where a tile's rows begin, in a matrix that has 16 for each tile."""
    return buffer + tile.to(tl.int64) * ROWS * width + tl.arange(0, ROWS) * width


@triton.jit
def find_chunk(spans: tl.tensor, low: tl.tensor, high: tl.tensor, tile: tl.tensor) -> Any:
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(spans + middle * 4) // ROWS + 2 * middle <= tile
        low = tl.where(is_before, middle, low)
        high = tl.where(is_before, high, middle)
    first_row, count, length, offset = read_span(spans, low)
    start = ((length - count) // ROWS + tile - first_row // ROWS - 2 * low) * ROWS
    return Chunk(low, first_row, length - count, length, offset, tl.where(count > 0, start, length))


@triton.jit
def load_input(place: tl.tuple, source: Source, BACK: tl.constexpr, column: tl.tensor, live: tl.tensor) -> Any:
    """Loads columns of the rows that lie BACK positions before the chunk's, from the batch or from their pages."""
    chunk, earlier, cache, entry = place
    rows, stride, width, before = source
    _, first_row, first, length, offset, start = chunk
    position = start - BACK + tl.arange(0, ROWS)[:, None]
    is_old, is_new = (position >= 0) & (position < first), (position >= first) & (position < length)
    found = tl.load(earlier + offset + tl.where(entry != 0, position // ROWS, position), mask=is_old, other=0)
    row, in_page = tl.where(is_old, found, first_row + position - first).to(tl.int64), is_old & (entry != 0)
    starts = tl.where(in_page, cache + (row * entry + before) * ROWS + position % ROWS * width, rows + row * stride)
    return tl.load(starts + column, mask=(is_old | is_new) & live, other=0.0)


@triton.jit
def load_and_keep(place: tl.tuple, source: Source, column: tl.tensor, live: tl.tensor) -> Any:
    """Loads the chunk's own rows in fp32. In the engine, the new ones also go to their page, unless that is -1."""
    chunk, earlier, cache, entry = place
    _, _, first, length, offset, start = chunk
    x, t = load_input(place, source, 0, column, live), tl.arange(0, ROWS)[:, None]
    page = tl.load(earlier + offset + start // ROWS, mask=entry != 0, other=-1).to(tl.int64)
    is_kept = (page >= 0) & (start + t >= first) & (start + t < length) & live
    tl.store(cache + (page * entry + source.before) * ROWS + t * source.width + column, x, mask=is_kept)
    return x.to(tl.float32)


@triton.jit
def grad_rows(chunk: Chunk, position: tl.tensor, rows: tl.tensor, REACH: tl.constexpr) -> Any:
    """The rows that take the gradients for some positions. After the batch's, each span has REACH for its old ones."""
    new = position - chunk.first
    return tl.where(new >= 0, chunk.first_row + new, rows + chunk.span * REACH - 1 - new).to(tl.int64)
