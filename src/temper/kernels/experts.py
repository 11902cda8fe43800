"""The ops of a mixture of experts, with their gradients."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from temper.kernels.backend import on
from temper.kernels.grouped import Experts, MatrixStack
from temper.kernels.layers import add_rows, differentiate, record, wanted_grads
from temper.kernels.metadata import Grouping, Routing
from temper.kernels.weights import Adapter, RouterBias, Vector

_FOREIGN_ROUTES = "the routes to replay are not this model's"


def route(
    logits: Tensor,
    bias: RouterBias | None,
    routing: Routing,
    forced: Tensor | None,
    expert_scales: Vector | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, active]. Ties go to the lower expert.

    With a bias, scores are sigmoids and the bias counts in the choice alone; without, they are a softmax.
    A row of `forced` that is not negative replaces the choice. `expert_scales` multiply the finished weights.
    On a GPU, the caller must `check_routes`, since that waits for the device.
    """
    if forced is not None and forced.shape != (len(logits), routing.active):
        raise ValueError(_FOREIGN_ROUTES)
    if forced is not None and forced.is_cpu:
        check_routes(forced, routing.active, logits.shape[1])
    if not is_grad_enabled():
        return on(logits).route(logits, _packed(bias), routing, forced, _packed(expert_scales))
    routes, weights = record(_Route, logits, _master(expert_scales), _packed(expert_scales), bias, routing, forced)
    return routes, weights


def _packed(vector: Vector | None) -> Tensor | None:
    return None if vector is None else vector.packed()


def _master(vector: Vector | None) -> Tensor | None:
    return None if vector is None else vector.master


def check_routes(routes: Tensor, active: int, experts: int) -> None:
    """`routes` has the choices of any number of layers in a row. Each names experts that exist, or is all negative."""
    choices = routes.reshape(-1, active)
    if not ((choices < experts) & ((choices < 0) == (choices[:, :1] < 0))).all():
        raise ValueError(_FOREIGN_ROUTES)


def group_rows(x: Tensor, stack: MatrixStack, ids: Tensor | None) -> Grouping:
    """Sorts `ids` once, for all the matmuls that take them."""
    return on(x).group_rows(ids, x, stack.matrices)


def grouped_linear(
    x: Tensor,
    stack: MatrixStack,
    groups: Grouping | Tensor | None = None,
    adapter: Adapter[Experts] | None = None,
    bias: Vector | None = None,
) -> Tensor:
    """One row for each of `groups`: a row of `x` times that matrix. With more groups than rows, rows repeat.

    Without `groups`, rows take the matrices in turn. Columns past a matrix's inputs are appended unchanged.
    An adapter's part is added before rounding, and so is `bias`, which holds each matrix's in turn.
    """
    groups = groups if isinstance(groups, Grouping) else group_rows(x, stack, groups)
    low, up = (None, None) if adapter is None else (grouped_linear(x, adapter.down.stack, groups), adapter.up.stack)
    if not is_grad_enabled():
        return _grouped_linear(x, stack, groups, low, up, _packed(bias))
    up_master = None if up is None else up.weight.master
    out: Tensor = record(
        _GroupedLinear, stack, up, groups, x, stack.weight.master, low, up_master, _master(bias), _packed(bias)
    )
    return out


def mix(outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    """Any residual + the sum of each row's `outputs` [rows * active, width] by `weights` [rows, active]."""
    return (
        record(_Mix, outputs, weights, residual) if is_grad_enabled() else on(outputs).mix(outputs, weights, residual)
    )


class _Route(Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        scales_master: Tensor | None,
        scales: Tensor | None,
        bias: RouterBias | None,
        routing: Routing,
        forced: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        routes, weights = on(logits).route(logits, _packed(bias), routing, forced, scales)
        ctx.bias, ctx.routing, ctx.scales = bias, routing, scales
        ctx.save_for_backward(logits, routes)
        ctx.mark_non_differentiable(routes)
        return routes, weights

    @staticmethod
    def backward(ctx: Any, _: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
        (logits, routes), routing = ctx.saved_tensors, ctx.routing
        if ctx.bias is not None and ctx.bias.load_counts is not None:
            # Tokens are counted here because a forward pass may run twice. Unlike bincount, this waits for no GPU.
            counts = ctx.bias.load_counts
            counts.index_add_(0, routes.flatten(), counts.new_ones(routes.numel()))

        def formula(logits: Tensor, scales: Tensor | None = None) -> Tensor:
            logits = logits * float(routing.logit_scale)
            weights = (logits.softmax(1) if ctx.bias is None else logits.sigmoid()).gather(1, routes.long())
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if routing.normalize else weights
            if scales is not None:  # Unlike scales[routes], this sums its gradient in a fixed order.
                weights = weights * scales.expand_as(logits).gather(1, routes.long())
            return weights * float(routing.scale)

        return wanted_grads(ctx, *differentiate(formula, dy, logits, *([] if ctx.scales is None else [ctx.scales])))


class _GroupedLinear(Function):
    """`low` holds the activations between an adapter's two matrices, and `up` is the second of them."""

    @staticmethod
    def forward(
        ctx: Any,
        stack: MatrixStack,
        up: MatrixStack | None,
        groups: Grouping,
        x: Tensor,
        master: Tensor | None,
        low: Tensor | None,
        up_master: Tensor | None,
        bias_master: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.stack, ctx.up, ctx.rows = stack, up, len(x)
        ctx.save_for_backward(x if ctx.needs_input_grad[4] else None, low, *groups)
        return _grouped_linear(x, stack, groups, low, up, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        wants_x, wants_matrices, wants_low, wants_up, wants_bias, _ = ctx.needs_input_grad[3:]
        (x, low, *grouping), stack, up, dy = ctx.saved_tensors, ctx.stack, ctx.up, dy.contiguous()
        groups = Grouping(*grouping)
        dx = stack.input_grad(dy, groups) if wants_x else None
        if dx is not None and len(dx) > ctx.rows:
            dx = dx.view(ctx.rows, -1, dx.shape[1]).sum(1)
        dmatrices = stack.weight.weight_grad(stack, dy, x, groups) if wants_matrices else None
        dlow = up.input_grad(dy, groups) if wants_low else None
        dup = up.weight.weight_grad(up, dy, low, groups) if wants_up else None
        dbias = dy.new_zeros(stack.matrices * stack.outputs, dtype=torch.float32) if wants_bias else None
        if dbias is not None:
            add_rows(dbias.view(stack.matrices, -1), grouping[0].flatten(), dy.float())
        return None, None, None, dx, dmatrices, dlow, dup, dbias, None


def _grouped_linear(
    x: Tensor,
    stack: MatrixStack,
    groups: Grouping,
    low: Tensor | None,
    up: MatrixStack | None,
    bias: Tensor | None,
) -> Tensor:
    packed_up = None if up is None else up.packed()
    return on(x).grouped_linear(x, groups, stack.packed(), stack.outputs, stack.inputs, low, packed_up, bias)


class _Mix(Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        ctx.save_for_backward(outputs, weights)
        return on(outputs).mix(outputs, weights, residual)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return wanted_grads(ctx, *on(dy).mix_backward(dy.contiguous(), *ctx.saved_tensors), dy)
