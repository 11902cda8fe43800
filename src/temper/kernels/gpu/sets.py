"""Writes the tokens that top-k and top-p have left as a bitmap, and that in the code of `kernels.deflate`."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32, int32, uint8

from temper.kernels import deflate
from temper.kernels.gpu.tiles import NEVER, checked, cover, launch, padded

_SHORTEST, _LONGEST = tl.constexpr(deflate.SHORTEST_MATCH), tl.constexpr(deflate.LONGEST_MATCH)
_HEADER, _HEADER_BITS, _END_BITS = map(tl.constexpr, (deflate.HEADER, deflate.HEADER_BITS, deflate.END_BITS))
_ADLER = tl.constexpr(65521)
_PACK, _WARPS = 4096, 16


@triton.jit
def _bitmaps(
    logits: tl.tensor, bitmaps: tl.tensor, VOCAB: tl.constexpr, BYTES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, at, bit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 8)
    ids = at[:, None] * 8 + bit[None, :]
    is_kept = tl.load(logits + row * VOCAB + ids, mask=ids < VOCAB, other=NEVER) > NEVER
    tl.store(bitmaps + row * BYTES + at, tl.sum(tl.where(is_kept, 128 >> bit[None, :], 0), 1), mask=at < BYTES)


@triton.jit
def _byte(bitmap: tl.tensor, at: tl.tensor, BYTES: tl.constexpr) -> Any:
    """Is -1 outside the bitmap."""
    inside = (at >= 0) & (at < BYTES)
    return tl.where(inside, tl.load(bitmap + at, mask=inside, other=0).to(tl.int32), -1)


@triton.jit
def _write(words: tl.tensor, at: tl.tensor, bits: tl.tensor) -> None:
    """Puts int64 `bits`, of which there are at most 32, at the bit `at` of a stream that is zero there."""
    low, high = (bits << (at % 32)).to(tl.int32), (bits >> (32 - at % 32)).to(tl.int32)
    tl.atomic_or(words + at // 32, low, mask=low != 0, sem="relaxed")
    tl.atomic_or(words + at // 32 + 1, high, mask=high != 0, sem="relaxed")


@triton.jit
def _later(a: tl.tensor, b: tl.tensor) -> Any:
    return tl.maximum(a, b)


@triton.jit
def _pack_sets(
    bitmaps: tl.tensor,
    codes: tl.tensor,
    streams: tl.tensor,
    BYTES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A run's first byte writes its literal, and the last byte of each match writes that match."""
    row = tl.program_id(0).to(tl.int64)
    own, words = bitmaps + row * BYTES, streams + row * WORDS + 1
    end, run = tl.full((), _HEADER_BITS, tl.int32), tl.zeros((), tl.int32)
    sums, weighted = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, BYTES, BLOCK):
        at = start + tl.arange(0, BLOCK)
        byte = _byte(own, at, BYTES)
        runs = tl.associative_scan(tl.where(byte != _byte(own, at - 1, BYTES), at, run), 0, _later)
        length = tl.where(at == runs, 1, (at - runs - 1) % _LONGEST + 1)
        writes = (at < BYTES) & ((at == runs) | (length == _LONGEST) | (byte != _byte(own, at + 1, BYTES)))
        code = tl.load(codes + tl.where(length < _SHORTEST, byte, 256 + length), mask=writes, other=0)
        bits, size = code & 0xFFFFFF, code >> 24
        bits, size = tl.where(length == 2, bits | bits << size, bits), tl.where(length == 2, 2 * size, size)
        _write(words, end + tl.cumsum(size, 0) - size, bits.to(tl.int64))
        end, run = end + tl.sum(size, 0), tl.max(runs, 0)
        sums += tl.maximum(byte, 0)
        weighted += tl.maximum(byte, 0) * (BYTES - at)
    low, high = (1 + tl.sum(sums, 0)) % _ADLER, (BYTES + tl.sum(weighted, 0)) % _ADLER
    end = (end + _END_BITS + 7) // 8
    _write(words, end * 0, tl.full((), _HEADER, tl.int64))
    _write(words, end * 8, high >> 8 | (high & 255) << 8 | (low >> 8) << 16 | (low & 255) << 24)
    tl.store(words - 1, end + 4)


def pack_sets(logits: Tensor) -> Tensor:
    (rows, vocab), size = logits.shape, cover(logits.shape[1], 8)
    bitmaps, block = logits.new_empty(rows, size, dtype=uint8), min(512, padded(size))
    launch(_bitmaps, (rows, cover(size, block)), checked(logits, float32), bitmaps, vocab, size, block)
    streams = logits.new_zeros(rows, deflate.stream_words(vocab), dtype=int32)
    sizes = size, streams.shape[1], min(_PACK, padded(size))
    launch(_pack_sets, (rows,), bitmaps, deflate.codes(logits.device), streams, *sizes, num_warps=_WARPS)
    return streams
