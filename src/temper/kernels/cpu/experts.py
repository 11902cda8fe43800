"""The C++ kernels of a mixture of experts, as functions of tensors."""

import torch
from torch import Tensor, bfloat16, float32, int32

from temper.kernels.cpu.dense import address, packed_address, weight_grad
from temper.kernels.cpu.extension import native
from temper.kernels.cpu.tape import launch, new_output
from temper.kernels.metadata import Grouping, Routing

_MIX_ELEMENTS = 1 << 24
"""The most elements in an fp32 temporary of `mix_backward`."""


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, forced: Tensor | None, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    routes, weights = new_output(rows, routing.active, int32), new_output(rows, routing.active, float32)
    inputs = address(logits, float32), rows, experts, address(bias, float32), *routing, address(forced, int32)
    launch(native.route, *inputs, address(expert_scales, float32), routes.data_ptr(), weights.data_ptr())
    return routes, weights


def group_rows(ids: Tensor | None, x: Tensor, matrices: int) -> Grouping:
    return Grouping(ids)  # The matmul sorts its rows as it copies them.


def grouped_linear(
    x: Tensor,
    grouping: Grouping,
    packed: Tensor,
    outputs: int,
    inputs: int,
    low: Tensor | None = None,
    up: Tensor | None = None,
    biases: Tensor | None = None,
) -> Tensor:
    (rows, width), groups = x.shape, grouping.ids
    count = rows if groups is None else groups.numel()
    out = new_output(count, outputs + width - inputs, bfloat16)
    source = address(x, bfloat16), width, count, count // max(rows, 1), address(groups, int32), len(packed)
    matrices = *packed_address(packed), outputs, inputs
    update = address(low, bfloat16), address(up, bfloat16), 0 if low is None else low.shape[1]
    launch(native.grouped_linear, *source, *matrices, *update, address(biases, float32), out.data_ptr())
    return out


def grouped_weight_grad(dy: Tensor, x: Tensor, grouping: Grouping, out: Tensor, *, accumulate: bool = False) -> None:
    (matrices, outputs, inputs), repeat = out.shape, len(dy) // max(1, len(x))
    owners = torch.arange(len(dy)) % matrices if grouping.ids is None else grouping.ids.flatten()
    rows_of = torch.split(owners.argsort(stable=True), owners.bincount(minlength=matrices).tolist())
    for rows, grad in zip(rows_of, out, strict=True):
        own_dy, own_x = dy[:, :outputs].index_select(0, rows), x[:, :inputs].index_select(0, rows // repeat)
        if not len(rows):
            if not accumulate:
                grad.zero_()
        elif grad.is_contiguous():
            weight_grad(own_dy, own_x, grad, accumulate=accumulate)
        else:
            weight_grad(own_x, own_dy, grad.T, accumulate=accumulate)


def mix(outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    rows, width = weights.shape[0], outputs.shape[1]
    out = new_output(rows, width, float32)
    inputs = address(outputs, bfloat16), address(weights, float32), address(residual, float32)
    launch(native.mix, *inputs, *weights.shape, width, out.data_ptr())
    return out


def mix_backward(dy: Tensor, outputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    by_token = torch.unflatten(outputs, 0, weights.shape)
    doutputs, dweights = torch.empty_like(by_token), torch.empty_like(weights)
    step = max(1, _MIX_ELEMENTS // by_token.shape[1:].numel())
    for start in range(0, len(dy), step):
        rows = slice(start, start + step)
        doutputs[rows] = weights[rows, :, None] * dy[rows, None]
        dweights[rows] = (by_token[rows] * dy[rows, None]).sum(2)
    return doutputs.flatten(0, 1), dweights
