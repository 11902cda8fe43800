"""The optimizer's passes over the parameters."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from temper.kernels.gpu.tiles import cover, launch

_BLOCK = tl.constexpr(2048)


@triton.jit
def _adamw(
    weight: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    count: tl.tensor,
    keep: tl.tensor,
    rate: tl.tensor,
    unbias: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    grad_scale: tl.tensor,
) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    live = at < count
    g = tl.load(grad + at, mask=live, other=0.0) * grad_scale
    m = tl.load(mean + at, mask=live, other=0.0) * beta1 + g * (1 - beta1)
    v = tl.load(variance + at, mask=live, other=0.0) * beta2 + g * g * (1 - beta2)
    moved = tl.load(weight + at, mask=live, other=0.0) * keep - rate * m / (tl.sqrt(v * unbias) + eps)
    tl.store(weight + at, moved, mask=live)
    tl.store(mean + at, m, mask=live)
    tl.store(variance + at, v, mask=live)


def sum_of_squares(tensors: Sequence[Tensor]) -> float:
    return float(torch.stack(torch._foreach_norm(list(tensors))).double().square().sum()) if tensors else 0.0


def adamw(
    weight: Tensor,
    grad: Tensor,
    moments: Tensor,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: float,
) -> None:
    if not all(tensor.dtype is torch.float32 and tensor.is_contiguous() for tensor in (weight, grad, *moments)):
        raise TypeError("AdamW takes contiguous fp32 tensors")
    scalars = 1 - lr * weight_decay, lr / (1 - betas[0] ** step), 1 / (1 - betas[1] ** step), *betas, eps, grad_scale
    grid = (cover(weight.numel(), _BLOCK.value),)
    launch(_adamw, grid, weight, grad, moments[0], moments[1], weight.numel(), *map(float, scalars))
