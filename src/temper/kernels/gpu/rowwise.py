"""Ops that treat each token's row alone: norms and RoPE. A norm holds its whole row in one tile."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32

from temper.kernels.gpu.tiles import checked, cover, launch, padded, row_tiles, tile
from temper.kernels.metadata import Rotation

_BACKWARD_TILES = 8


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> Any:
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    NORMED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """RMSNorm, or with a bias LayerNorm, of the first NORMED columns. The others are only rounded."""
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    given = tl.load(x + row * WIDTH + column, mask=inside, other=0.0)
    values = tl.where(column < NORMED, given, 0.0)
    if bias is not None:
        values = tl.where(column < NORMED, values - tl.sum(values, 1)[:, None] / NORMED, 0.0)
    normed = values * _inverse_rms(values, eps, NORMED) * tl.load(gain + column, mask=column < NORMED, other=0.0)
    if bias is not None:
        normed += tl.load(bias + column, mask=column < NORMED, other=0.0)
    tl.store(out + row * WIDTH + column, tl.where(column < NORMED, normed, given), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    dy: tl.tensor,
    dstream: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    dx: tl.tensor,
    rounded: tl.tensor,
    gain_grads: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program has its own row of `gain_grads`, so their sum does not depend on the order in which they ran."""
    first, column = tl.program_id(0) * TILES * ROWS, tl.arange(0, COLUMNS)
    gains = tl.load(gain + column, mask=column < WIDTH, other=0.0)[None, :]
    gain_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, tl.minimum(rows, first + TILES * ROWS), ROWS):
        row = (start + tl.arange(0, ROWS))[:, None]
        at, inside = row.to(tl.int64) * WIDTH + column[None, :], (row < rows) & (column < WIDTH)[None, :]
        values, grad = tl.load(x + at, mask=inside, other=0.0), tl.load(dy + at, mask=inside, other=0.0).to(tl.float32)
        total = 0.0 if dstream is None else tl.load(dstream + at, mask=inside, other=0.0)
        scale = _inverse_rms(values, eps, WIDTH)
        through_gain = grad * values * scale
        gain_grad += through_gain
        along_x = tl.sum(through_gain * gains, 1)[:, None] / WIDTH * scale
        total += (grad * gains - values * along_x) * scale
        tl.store(dx + at, total, mask=inside)
        if rounded is not None:
            tl.store(rounded + at, total, mask=inside)
    tl.store(gain_grads + tl.program_id(0) * WIDTH + column, tl.sum(gain_grad, 0), mask=column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    scalar: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + row * WIDTH + column, mask=inside, other=0.0)
    total = values * _inverse_rms(values, eps, WIDTH) * tl.load(gain + column, mask=column < WIDTH, other=0.0)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, mask=inside, other=0.0)
    if scalar is not None:
        total *= tl.load(scalar)
    tl.store(out + row * WIDTH + column, total, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _rope(
    x: tl.tensor,
    cos_sin: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Here a row is one head of one token. Of a token's PER_TOKEN heads, the first HEADS turn."""
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    turns = row % PER_TOKEN < HEADS
    stays = inside & ~(turns & (column >= OFFSET) & (column < OFFSET + 2 * HALF))
    tl.store(out + row * WIDTH + column, tl.load(x + row * WIDTH + column, mask=stays), mask=stays)
    pair = tl.arange(0, PAIRS)[None, :]
    live, angle = (row < rows) & turns & (pair < HALF), cos_sin + row // PER_TOKEN * (2 * HALF) + pair
    cos, sin = tl.load(angle, mask=live, other=0.0), tl.load(angle + HALF, mask=live, other=0.0) * direction
    low_at = row * WIDTH + OFFSET + (2 * pair if INTERLEAVED else pair)
    high_at = low_at + (1 if INTERLEAVED else HALF)
    low = tl.load(x + low_at, mask=live, other=0.0).to(tl.float32)
    high = tl.load(x + high_at, mask=live, other=0.0).to(tl.float32)
    tl.store(out + low_at, low * cos - high * sin, mask=live)
    tl.store(out + high_at, high * cos + low * sin, mask=live)


def _normed(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    out, (grid, options) = x.new_empty(x.shape, dtype=bfloat16), row_tiles(*x.shape, whole_rows=True)
    launch(_norm, grid, checked(x, float32), gain, bias, out, len(x), eps, len(gain), **options)
    return out


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _normed(x, gain, None, eps)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _normed(x.contiguous(), gain, bias, eps)


def _norm_grads(
    dy: Tensor, dstream: Tensor | None, x: Tensor, gain: Tensor, eps: float, rounded: Tensor | None
) -> tuple[Tensor, Tensor]:
    (tiles, _), options = row_tiles(*x.shape, whole_rows=True)
    dx, gain_grads = torch.empty_like(x), x.new_empty(cover(tiles, _BACKWARD_TILES), x.shape[1])
    tensors = checked(dy, bfloat16), dstream, checked(x, float32), gain, dx, rounded, gain_grads
    launch(_rms_norm_backward, (len(gain_grads),), *tensors, len(x), eps, _BACKWARD_TILES, **options)
    return dx, gain_grads.sum(0)


def rms_norm_backward(dy: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _norm_grads(dy, None, x, gain, eps, None)


def branch_off_backward(
    dy: Tensor, dstream: Tensor, x: Tensor, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor | None, Tensor]:
    dx, dgain = _norm_grads(dy, checked(dstream, float32), x, gain, eps, rounded := torch.empty_like(dy))
    return dx, rounded, dgain


def add_rms_norm(x: Tensor, residual: Tensor | None, gain: Tensor, scalar: Tensor | None, eps: float) -> Tensor:
    out, (grid, options) = torch.empty_like(x), row_tiles(*x.shape, whole_rows=True)
    residual = None if residual is None else checked(residual, float32)
    launch(_add_rms_norm, grid, checked(x, float32), residual, gain, scalar, out, len(x), eps, **options)
    return out


def to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16()


def rope(x: Tensor, cos_sin: Tensor, rotation: Rotation, direction: float) -> Tensor:
    (heads, dim, offset, interleaved), half, out = rotation, cos_sin.shape[1] // 2, torch.empty_like(x)
    grid, options = row_tiles(rows := x.numel() // dim, dim, whole_rows=True)
    form = heads, x.shape[1] // dim, offset, interleaved, half, padded(half)
    launch(_rope, grid, checked(x, bfloat16), checked(cos_sin, float32), out, rows, float(direction), *form, **options)
    return out
