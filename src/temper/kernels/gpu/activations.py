"""Activation functions. They all come down to a sigmoid."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor, bfloat16, float32

from temper.kernels.gpu.tiles import checked, launch, row_stride, row_tiles, tile
from temper.kernels.metadata import Activation


@triton.jit(do_not_specialize=["rows"])
def _glu(
    gates: tl.tensor,
    ups: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    ALPHA: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_BIAS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `dy`, its gradient for [gate | up]."""
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    given_gate = tl.load(gates + row * GATE_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    given_up = tl.load(ups + row * UP_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    gate, up = given_gate, given_up
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    up += UP_BIAS
    bend = CUBIC * gate * gate
    opening = tl.sigmoid(gate * (ALPHA + bend))
    if dy is None:
        tl.store(out + row * WIDTH + column, gate * opening * up, mask=inside)
    else:
        grad = tl.load(dy + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32) * opening
        dgate, dup = grad * up * (1 + gate * (1 - opening) * (ALPHA + 3 * bend)), grad * gate
        if LIMIT is not None:
            dgate, dup = tl.where(given_gate > LIMIT, 0.0, dgate), tl.where(tl.abs(given_up) > LIMIT, 0.0, dup)
        tl.store(out + row * (2 * WIDTH) + column, dgate, mask=inside)
        tl.store(out + row * (2 * WIDTH) + WIDTH + column, dup, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _logistic(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    STEEPNESS: tl.constexpr,
    HEIGHT: tl.constexpr,
    FLOOR: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + row * WIDTH + column, mask=inside, other=0.0)
    tl.store(out + row * WIDTH + column, tl.sigmoid(values * STEEPNESS) * HEIGHT + FLOOR, mask=inside)


def _run_glu(gate: Tensor, up: Tensor | None, activation: Activation, dy: Tensor | None, out: Tensor) -> Tensor:
    gate, up = gate.tensor_split(2, 1) if up is None else (gate, up)
    (grid, options), (alpha, cubic, limit, up_bias) = row_tiles(*gate.shape), activation
    strides = row_stride(gate, bfloat16), row_stride(up, bfloat16)
    form = alpha, cubic, None if math.isinf(limit) else limit, up_bias
    launch(_glu, grid, gate, up, dy, out, len(out), *strides, *form, **options)
    return out


def glu(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    out = gate.new_empty(len(gate), gate.shape[1] // 2 if up is None else gate.shape[1])
    return _run_glu(gate, up, activation, None, out)


def glu_backward(dy: Tensor, gate_up: Tensor, activation: Activation) -> Tensor:
    return _run_glu(gate_up, None, activation, checked(dy, bfloat16), torch.empty_like(gate_up))


def logistic(x: Tensor, steepness: float, height: float, floor: float, *, in_place: bool = False) -> Tensor:
    out, (grid, options) = x if in_place else torch.empty_like(x), row_tiles(*x.shape)
    launch(_logistic, grid, checked(x, float32), out, len(x), steepness, height, floor, **options)
    return out
