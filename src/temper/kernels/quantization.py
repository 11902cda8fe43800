"""The rule by which a matrix becomes 8-bit codes, in torch. The kernels of both back ends follow it to the bit.

A row is rounded to bf16 and cut into blocks of 128. Each block has a scale, which makes its peak the largest code. So
a row needs no other row, however ranks divide the matrix, and quantizing what the codes stand for gives them again.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from temper.kernels.metadata import FP8, LARGEST_CODE, SCALE_BLOCK

_GOLDEN = 2_654_435_769
"""2^32 over the golden ratio, whose multiples spread evenly."""


class BlockScales(NamedTuple):
    """The scales that an FP8 checkpoint has for one matrix. `height` rows share each row of `table`."""

    table: Tensor
    height: int
    order: Sequence[int] | None = None
    """The stored row of each of the matrix's rows, if the two orders differ."""

    def places(self, rows: range) -> Tensor:
        """Where some rows find their scales in `table`."""
        stored = torch.arange(rows.start, rows.stop)
        return (stored if self.order is None else torch.tensor(self.order)[stored]) // self.height

    def of(self, rows: range) -> Tensor:
        return self.table[self.places(rows)]


class Quantization(NamedTuple):
    """Marks a matrix whose forward pass is in 8 bits, on a device whose 8-bit type is among `dtypes`."""

    dtypes: tuple[torch.dtype, ...] = (torch.int8, FP8)
    stored: Mapping[str, BlockScales] | None = None
    """An FP8 checkpoint's scales, by tensor. In FP8 they never change, and a matrix that has none stays bf16."""

    def joined_scales(self, slices: Mapping[str, range], device: torch.device) -> tuple[Tensor, Tensor]:
        """One table of the stored scales of some tensors' rows, and each row's place in it."""
        assert self.stored is not None
        tables, places, first = [], [], 0
        for name, rows in slices.items():
            tables.append(self.stored[name].table)
            places.append(self.stored[name].places(rows) + first)
            first += len(tables[-1])
        return torch.cat(tables).to(device), torch.cat(places).int().to(device)


def quantize(rows: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the codes [rows, columns] and the scales [rows, blocks]. With given `scales`, a code may saturate."""
    blocks, largest = _blocks(rows.bfloat16()), LARGEST_CODE[dtype]
    if scales is None:  # Torch would turn a division that has a plain number into a product, which rounds twice.
        peaks = blocks.abs().amax(2)
        limits = torch.full_like(peaks, largest)
        scales, inverses = peaks / limits, (limits / peaks).where(peaks > 1e-30, 0)
    else:
        inverses = (torch.ones_like(scales) / scales).where(scales > 1e-30, 0)
    codes = (blocks * inverses[..., None]).clamp_(-largest, largest).flatten(1)[:, : rows.shape[1]]
    return (codes if dtype is FP8 else codes.round_()).to(dtype), scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The bf16 values that the codes stand for."""
    return (codes.float() * _by_column(scales, codes)).bfloat16()


def rounded(rows: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    return dequantize(*quantize(rows, dtype, scales))


def rounded_stochastically(rows: Tensor, seed: int, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    """Like `rounded`, but a value between two codes takes one at random, so that it stays the same on average."""
    codes, scales = quantize(rows, dtype, scales)
    near, largest = dequantize(codes, scales), LARGEST_CODE[dtype]
    left = rows.bfloat16().float() - near
    far = dequantize((codes.float() + _step(codes, left.sign())).clamp_(-largest, largest), scales)
    draws = torch.rand(rows.shape, generator=torch.Generator().manual_seed(seed))
    return far.where(draws * (far.float() - near).abs() < left.abs(), near)


def dither(master: Tensor, first_row: int, seed: int, dtype: torch.dtype, scales: Tensor | None = None) -> None:
    """Spreads the values of rows that were stored in 8 bits evenly over the intervals that round to their codes.

    No code changes. From the middle of its interval, a weight would take hundreds of RL's small steps to reach another
    code, and until then nothing would be learned. Once spread, the codes follow the updates on average from the start.
    """
    start, scales = master[:, :SCALE_BLOCK], None if scales is None else scales.to(master.device)
    chosen = (rounded(start, dtype, None if scales is None else scales[:, :1]) == start).all(1).nonzero()[:, 0]
    for ids in torch.split(chosen, max(1, (1 << 22) // master.shape[1])):
        values, own = master[ids], None if scales is None else scales[ids]
        codes, found = quantize(values, dtype, own)
        low, high = (_edge(codes, _by_column(found, codes), side) for side in (-1, 1))
        places = (ids[:, None] + first_row) * values.shape[1] + torch.arange(values.shape[1], device=ids.device)
        shares = ((places % 2**31 * _GOLDEN + seed % 2**32) % 2**32).float() / 2**32
        is_peak = codes.float().abs() == LARGEST_CODE[dtype]  # It sets its block's scale.
        moved = values.where(is_peak, low + shares * (high - low))
        master[ids] = moved.where(rounded(moved, dtype, own) == dequantize(codes, found), values)


def _edge(codes: Tensor, scales: Tensor, side: int) -> Tensor:
    """Where the next code below or above begins. A value is first rounded to bf16, so that is between two of those."""
    middle = (codes.float() + _step(codes, side) / 2) * scales
    return (middle.view(torch.int32) & -0x10000 | 0x8000).view(torch.float32)


def _step(codes: Tensor, side: Tensor | int) -> Tensor | int:
    """The way from a code to the next one below or above. FP8 has eight for each power of two, down to 2^-6."""
    if codes.dtype is not FP8:
        return side
    beside = codes.float() + side * codes.float().abs() / 64
    return side * torch.exp2(beside.abs().clamp(min=2**-6).frexp()[1] - 4)


def _blocks(rows: Tensor) -> Tensor:
    return torch.unflatten(pad(rows.float(), (0, -rows.shape[1] % SCALE_BLOCK)), 1, (-1, SCALE_BLOCK))


def _by_column(scales: Tensor, codes: Tensor) -> Tensor:
    return scales.repeat_interleave(SCALE_BLOCK, 1)[:, : codes.shape[1]]
