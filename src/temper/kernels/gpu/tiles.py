"""What the Triton kernels share: how they are launched, and how a program finds its tile.

Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16, or a pointer loses its alignment, and the
new code may sum a row in another order. So kernels that reduce are told not to specialise on what varies with the
batch, and engine and trainer call them with the same options. Then both run one binary.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from temper.kernels.metadata import PAGE_TOKENS

_TILE_ELEMENTS = 2048
PAGE = tl.constexpr(PAGE_TOKENS)
NEVER = tl.constexpr(float("-inf"))
_LOCKS: dict[int, threading.Lock] = {}
"""One for each kernel. Triton marks a kernel as loaded before it is, so a second thread could launch a null handle."""
_LOADED: dict[tuple[int, int], tuple[Any, dict[tuple[Any, ...], CompiledKernel]]] = {}
"""For a kernel on a GPU: Triton's function that tells which form some arguments need, and the forms that have run."""


def launch(kernel: Any, grid: Sequence[int], first: Any, /, *arguments: object, **options: object) -> None:
    """Launches on the GPU that holds `first`. As on the CPU, the compiler may not fuse operations by itself.

    Only a form's first launch takes the lock and goes through Triton's dispatch. Later ones call its binary.
    """
    if not all(grid):
        return
    gpu = (first if isinstance(first, Tensor) else first.base).get_device()  # It may be a TMA descriptor.
    if (loaded := _LOADED.get((id(kernel), gpu))) and gpu == torch.cuda.current_device():
        values, form, settings = loaded[0](first, *arguments, **options)
        if binary := loaded[1].get((*form, *settings.items())):
            binary[(*grid, 1, 1)[:3]](*values.values())
            return
    with torch.cuda.device(gpu), _LOCKS.setdefault(id(kernel), threading.Lock()):
        binary = kernel[tuple(grid)](first, *arguments, **{"enable_fp_fusion": False} | options)
    if isinstance(binary, CompiledKernel):  # The interpreter has none.
        bind, binaries = _LOADED.setdefault((id(kernel), gpu), (kernel.device_caches[gpu][-1], {}))
        _, form, settings = bind(first, *arguments, **options)
        binaries[*form, *settings.items()] = binary


def has_wide_tiles(device: torch.device) -> bool:
    """Hopper and the large Blackwells give a program 227 KB of shared memory. Other GPUs may have only 99."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def cover(count: int, block: int) -> int:
    return -(-count // block)


def padded(size: int, least: int = 1) -> int:
    """Triton's blocks are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def checked(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tensor contiguous and aligned. Only rows from the middle of a matrix of odd width need a copy."""
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"expected a contiguous {dtype} tensor, not {tensor.dtype} with strides {tensor.stride()}")
    return tensor.clone() if tensor.storage_offset() * tensor.itemsize % 16 else tensor


def row_stride(rows: Tensor, dtype: torch.dtype) -> int:
    """Returns the row stride of a matrix that may be some columns of a wider one."""
    if rows.dtype is not dtype or not rows[:1].is_contiguous():
        raise TypeError(f"expected dense rows of {dtype}, not {rows.dtype} with strides {rows.stride()}")
    return rows.stride(0)


def row_tiles(rows: int, width: int, *, whole_rows: bool = False) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the options of a kernel that calls `tile`. Its shape depends on the width alone."""
    columns = padded(width) if whole_rows else min(padded(width), _TILE_ELEMENTS // 2)
    height = max(1, _TILE_ELEMENTS // columns)
    options = {"WIDTH": width, "ROWS": height, "COLUMNS": columns, "num_warps": 4 if columns <= _TILE_ELEMENTS else 8}
    return (cover(rows, height), cover(width, columns)), options


@triton.jit
def tile(rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], and which of its places exist."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row.to(tl.int64), column, (row < rows) & (column < WIDTH)


def ragged_tiles(items: int, owners: int, block: int) -> int:
    """Returns enough tiles for any split of the items. It reads no table, so a CUDA graph can hold it."""
    return items // block + owners


@triton.jit
def owner(
    firsts: tl.tensor, count: tl.tensor, number: tl.tensor, STRIDE: tl.constexpr, PER: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    """Whose tile `number` is, and the first of that owner's items in it. It may lie past the owner's last.

    Owner i's items begin at firsts[i * STRIDE] * PER, and its tiles at that // BLOCK + i.
    """
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(firsts + middle * STRIDE) * PER // BLOCK + middle <= number
        low = tl.where(is_before, middle, low)
        high = tl.where(is_before, high, middle)
    return low, (number - low - tl.load(firsts + low * STRIDE) * PER // BLOCK) * BLOCK


@triton.jit
def read_span(spans: tl.tensor, span: tl.tensor) -> Any:
    """Returns a sequence's first row, query count and length, and where its pages begin."""
    at = spans + span * 4
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def cached(
    cache: tl.tensor,
    pages: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    ENTRY: tl.constexpr,
) -> Any:
    """Where the entries of some positions begin. `pages` are their sequence's."""
    page = tl.load(pages + position // PAGE, mask=live, other=0)
    return cache + page.to(tl.int64) * PAGE_SIZE + position % PAGE * ENTRY


@triton.jit
def load_columns(
    starts: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    """[rows, BLOCK] from column FIRST of the rows that begin at `starts`. Zeros from END on, and where not `live`."""
    column = FIRST + tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + column, mask=live[:, None] & (column < END), other=0.0)


@triton.jit
def store_columns(
    starts: tl.tensor, live: tl.tensor, values: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, ADD: tl.constexpr
) -> None:
    column = FIRST + tl.arange(0, values.shape[1])[None, :]
    if ADD:
        tl.atomic_add(starts[:, None] + column, values, mask=live[:, None] & (column < END), sem="relaxed")
    else:
        tl.store(starts[:, None] + column, values, mask=live[:, None] & (column < END))
