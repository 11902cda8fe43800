"""Hyper-connections: each token's weights for its residual streams, and the sums that they weight."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, float32

from temper.kernels.gpu.tiles import NEVER, checked, cover, launch, padded, row_tiles, tile
from temper.kernels.metadata import Sinkhorn

_GATE_ROWS = tl.constexpr(16)


@triton.jit
def _normalize(comb: tl.tensor, step: tl.tensor, eps: tl.tensor) -> Any:
    """One step of Sinkhorn-Knopp, and its divisors. Even steps normalise columns, and odd steps rows."""
    divisors = _line_sums(comb, step) + eps
    return comb / divisors, divisors


@triton.jit
def _line_sums(cells: tl.tensor, step: tl.tensor) -> Any:
    return tl.where(step % 2 == 0, tl.sum(cells, 1)[:, None, :], tl.sum(cells, 2)[:, :, None])


@triton.jit
def _scaled(logits: tl.tensor, base: tl.tensor, scale: tl.tensor, cell: tl.tensor, live: tl.tensor) -> Any:
    return tl.load(logits + cell, mask=live, other=0.0) * tl.load(scale) + tl.load(base + cell, mask=live, other=0.0)


@triton.jit(do_not_specialize=["rows"])
def _hyper_gates(
    logits: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    grads: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    STEPS: tl.constexpr,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """With `grads`, `read` and `write` hold gradients, and `grads` gets the one for logits * scale + base."""
    row = (tl.program_id(0) * _GATE_ROWS + tl.arange(0, _GATE_ROWS)).to(tl.int64)[:, None, None]
    old, new = tl.arange(0, BLOCK)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    in_line, in_square = (row < rows) & (new < N), (row < rows) & (old < N) & (new < N)
    own, line, square = row * (N * (N + 2)), new + row * 0, (2 + old) * N + new + row * 0
    pre = tl.sigmoid(_scaled(logits + own, base, scale, line, in_line))
    post = tl.sigmoid(_scaled(logits + own, base, scale + 1, N + line, in_line))
    scores = tl.where(new < N, _scaled(logits + own, base, scale + 2, square, in_square), NEVER)
    softmax = tl.exp(scores - tl.max(scores, 2)[:, :, None])
    softmax = softmax / tl.sum(softmax, 2)[:, :, None]
    start = tl.where(in_square, softmax + eps, 0.0)
    to_read, to_write = read + row * N + new, write + (row * N + new) * (N + 1)
    if grads is None:
        for step in range(STEPS):
            start = _normalize(start, step, eps)[0]
        tl.store(to_read, pre + eps, mask=in_line)
        tl.store(to_write + N, 2 * post, mask=in_line)
        tl.store(to_write + old, start, mask=in_square)
    else:
        dcomb = tl.load(to_write + old, mask=in_square, other=0.0)
        for undone in range(STEPS):
            comb, last = start, STEPS - 1 - undone
            for step in range(last):  # A square is so small that it is made again, and not kept for each step.
                comb = _normalize(comb, step, eps)[0]
            comb, divisors = _normalize(comb, last, eps)
            dcomb = tl.where(in_square, (dcomb - _line_sums(dcomb * comb, last)) / divisors, 0.0)
        dpost = 2 * tl.load(to_write + N, mask=in_line, other=0.0)
        tl.store(grads + own + line, tl.load(to_read, mask=in_line, other=0.0) * pre * (1 - pre), mask=in_line)
        tl.store(grads + own + N + line, dpost * post * (1 - post), mask=in_line)
        tl.store(grads + own + square, (dcomb - tl.sum(dcomb * softmax, 2)[:, :, None]) * softmax, mask=in_square)


@triton.jit(do_not_specialize=["rows"])
def _mix_streams(
    x: tl.tensor,
    update: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    count: tl.constexpr = INPUTS + (update is not None)
    for output in range(OUTPUTS):
        total, at = tl.zeros((ROWS, COLUMNS), tl.float32), row * OUTPUTS + output
        for stream in tl.static_range(count):
            if stream < INPUTS:
                values = tl.load(x + (row * INPUTS + stream) * WIDTH + column, mask=inside, other=0.0)
            else:
                values = tl.load(update + row * WIDTH + column, mask=inside, other=0.0)
            if weights is None:
                total += values * (1 / INPUTS)
            else:
                total += values * tl.load(weights + at * count + stream, mask=row < rows, other=0.0)
        tl.store(out + at * WIDTH + column, total, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _mix_streams_backward(
    dy: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    dx: tl.tensor,
    dweights: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The streams of `x` have an output's weights from FIRST on, of COUNT."""
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    for stream in range(INPUTS):
        own = (row * INPUTS + stream) * WIDTH + column
        values, total = tl.load(x + own, mask=inside, other=0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
        for output in range(OUTPUTS):
            grad = tl.load(dy + (row * OUTPUTS + output) * WIDTH + column, mask=inside, other=0.0)
            at = (row * OUTPUTS + output) * COUNT + FIRST + stream
            total += grad * tl.load(weights + at, mask=row < rows, other=0.0)
            tl.store(dweights + at, tl.sum(grad * values, 1)[:, None], mask=row < rows)
        tl.store(dx + own, total, mask=inside)


def _gates(logits: Tensor, *tensors: Tensor | None, sinkhorn: Sinkhorn) -> None:
    grid, sizes = (cover(len(logits), _GATE_ROWS.value),), (len(logits), *sinkhorn, padded(sinkhorn.streams))
    launch(_hyper_gates, grid, checked(logits, float32), *tensors, *sizes, num_warps=1)


def hyper_gates(logits: Tensor, base: Tensor, scale: Tensor, sinkhorn: Sinkhorn) -> tuple[Tensor, Tensor]:
    rows, streams = len(logits), sinkhorn.streams
    read, write = logits.new_empty(rows, streams), logits.new_empty(rows, streams * (streams + 1))
    _gates(logits, base, scale, read, write, None, sinkhorn=sinkhorn)
    return read, write


def hyper_gates_backward(
    dread: Tensor, dwrite: Tensor, logits: Tensor, base: Tensor, scale: Tensor, sinkhorn: Sinkhorn
) -> Tensor:
    grads = torch.empty_like(logits)
    _gates(logits, base, scale, checked(dread, float32), checked(dwrite, float32), grads, sinkhorn=sinkhorn)
    return grads


def mix_streams(x: Tensor, update: Tensor | None, weights: Tensor | None, outputs: int, width: int) -> Tensor:
    out, (grid, options) = x.new_empty(len(x), outputs * width), row_tiles(len(x), width)
    others = (None if one is None else checked(one, float32) for one in (update, weights))
    launch(_mix_streams, grid, checked(x, float32), *others, out, len(x), x.shape[1] // width, outputs, **options)
    return out


def mix_streams_backward(
    dy: Tensor, x: Tensor, update: Tensor | None, weights: Tensor, width: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    dweights, (grid, options) = torch.empty_like(weights), row_tiles(len(x), width, whole_rows=True)
    outputs = dy.shape[1] // width

    def grad_for(source: Tensor, first: int) -> Tensor:
        grad = torch.empty_like(source)
        tensors = checked(dy, float32), checked(source, float32), weights, grad, dweights
        sizes = len(x), source.shape[1] // width, outputs, first, weights.shape[1] // outputs
        launch(_mix_streams_backward, grid, *tensors, *sizes, **options)
        return grad

    return grad_for(x, 0), None if update is None else grad_for(update, x.shape[1] // width), dweights
