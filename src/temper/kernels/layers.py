"""The ops of a decoder layer, with their gradients. Activations are bf16 and the residual stream is fp32.

Each op runs the same forward kernel with and without autograd. A weight's gradient is added straight into its master's;
the master is an input of the autograd node only so that the node exists.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from temper.kernels.backend import on
from temper.kernels.layout import Heads, Layout, Rotation
from temper.kernels.weights import Matrix, Vector


def record(function: type[Function], *args: object) -> Any:
    return function.apply(*args)  # type: ignore[no-untyped-call]


def differentiate(formula: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The backward pass of a small op, from its formula in torch."""
    leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(formula(*leaves), leaves, dy.float())


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """In a fixed order, which on a GPU `index_add_` does not keep."""
    table.index_put_((ids,), rows, accumulate=True) if table.is_cuda else table.index_add_(0, ids, rows)


def take_rows(x: Tensor, ids: Tensor) -> Tensor:
    """With a gradient that is summed in a fixed order."""
    return x[ids] if x.is_cuda else x.index_select(0, ids)


def embed(tokens: Tensor, table: Matrix) -> Tensor:
    """[rows] -> fp32 [rows, width]"""
    out: Tensor = record(_Embed, table.master, tokens, table)
    return out


def linear(
    x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None, *, fp32: bool = False
) -> Tensor:
    """x @ weight.T + bias in bf16, or added to `residual` in fp32. An adapter's part is added before rounding."""
    dtype = torch.float32 if fp32 or residual is not None else torch.bfloat16
    if not is_grad_enabled():
        return _linear(x, weight, bias, residual, dtype)[0]
    master = weight.master if weight.adapter is None else weight.adapter.down.master
    out: Tensor = record(_Linear, x, residual, master, weight, bias, dtype)
    return out


def _remakeable(out: Tensor, remake: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """A linear map that reads `out` keeps `source` instead, which is kept anyway: a quarter less memory."""
    vars(out)["remake"] = remake, source
    return out


def rms_norm(x: Tensor, gain: Vector, eps: float) -> Tensor:
    """fp32 [rows, width] -> bf16. Columns past the gain's are only rounded."""
    if not is_grad_enabled():
        return on(x).rms_norm(x, gain.rounded, eps)
    out = record(_RmsNorm, x, gain.master, gain, eps)
    return _remakeable(out, lambda x: on(x).rms_norm(x, gain.rounded, eps), x)


def layer_norm(x: Tensor, gain: Vector, bias: Vector, eps: float) -> Tensor:
    """fp32 [rows, width] -> bf16"""
    if not is_grad_enabled():
        return on(x).layer_norm(x, gain.rounded, bias.rounded, eps)
    out: Tensor = record(_LayerNorm, x, gain, bias, eps)
    return out


def qk_norm(qkv: Tensor, heads: Heads, query_gain: Vector, key_gain: Vector, eps: float) -> Tensor:
    """RMSNorm of each query head and each key head."""
    if not is_grad_enabled():
        return on(qkv).qk_norm(qkv, heads, query_gain.rounded, key_gain.rounded, eps)
    out: Tensor = record(_QkNorm, qkv, heads, query_gain, key_gain, eps)
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, from rows of [gate | up]."""
    if not is_grad_enabled():
        return on(gate_up).swiglu(gate_up)
    return _remakeable(record(_Swiglu, gate_up), on(gate_up).swiglu, gate_up)


def rope(x: Tensor, cos_sin: Tensor, rotation: Rotation) -> Tensor:
    """Rotate by each row's [cos | sin]."""
    return record(_Rope, x, cos_sin, rotation) if is_grad_enabled() else on(x).rope(x, cos_sin, rotation, 1)


def attention(qkv: Tensor, heads: Heads, layout: Layout, cache: Tensor) -> Tensor:
    """Write the batch's keys and values into `cache` [pages, page_size], then attend causally."""
    if not is_grad_enabled():
        return on(qkv).attention(qkv, heads, layout, cache, None)
    out: Tensor = record(_Attention, qkv, heads, layout, cache)
    return out


def _linear(
    x: Tensor, weight: Matrix, bias: Vector | None, residual: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Also gives the rows between an adapter's two matrices."""
    low, offset = None, None if bias is None else bias.rounded
    if (adapter := weight.adapter) is not None:
        low = _linear(x, adapter.down, None, None, torch.bfloat16)[0]
        residual = _linear(low, adapter.up, None, residual, torch.float32)[0]
    return weight.ops.linear(x, weight.rounded, weight.packed_shape[0], offset, residual, dtype), low


class _Embed(Function):
    @staticmethod
    def forward(ctx: Any, master: Tensor | None, tokens: Tensor, table: Matrix) -> Tensor:
        ctx.tokens, ctx.table = tokens, table
        return on(tokens).unpack_rows(table.rounded, table.shape, tokens)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, ...]:
        add_rows(ctx.table.grad, ctx.tokens, dy)
        return None, None, None


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        master: Tensor | None,
        weight: Matrix,
        bias: Vector | None,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.weight, ctx.bias = weight, bias
        ctx.remake, source = vars(x).get("remake", (None, x))
        out, low = _linear(x, weight, bias, residual, dtype)
        ctx.save_for_backward(None if master is None else source, low)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.bias is not None and ctx.bias.grad is not None:
            ctx.bias.grad.add_(dy.sum(0, dtype=torch.float32))
        (x, low), rounded = ctx.saved_tensors, dy.bfloat16().contiguous()
        x = x if x is None or ctx.remake is None else ctx.remake(x)
        dx = ctx.weight.backward(rounded, x)
        if (adapter := ctx.weight.adapter) is not None:
            dx += adapter.down.backward(adapter.up.backward(rounded, low), x)
        return dx, dy if ctx.needs_input_grad[1] else None, None, None, None, None


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor | None, gain: Vector, eps: float) -> Tensor:
        ctx.gain, ctx.eps = gain, eps
        ctx.save_for_backward(x)
        return on(x).rms_norm(x, gain.rounded, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, normed = ctx.saved_tensors[0], ctx.gain.shape[0]
        dx = _norm_backward(dy[:, :normed], x[:, :normed].contiguous(), ctx.gain, ctx.eps)
        return dx if normed == x.shape[1] else torch.cat([dx, dy[:, normed:]], 1), None, None, None


class _LayerNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Vector, bias: Vector, eps: float) -> Tensor:
        ctx.weights, ctx.eps = (gain, bias), eps
        ctx.save_for_backward(x)
        return on(x).layer_norm(x, gain.rounded, bias.rounded, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def formula(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
            return torch.nn.functional.layer_norm(x, gain.shape, gain, bias, ctx.eps)

        dx, *grads = differentiate(formula, dy, ctx.saved_tensors[0], *(weight.rounded for weight in ctx.weights))
        for weight, grad in zip(ctx.weights, grads, strict=True):
            if weight.grad is not None:
                weight.grad.add_(grad)
        return dx, None, None, None


class _QkNorm(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, query_gain: Vector, key_gain: Vector, eps: float) -> Tensor:
        ctx.heads, ctx.gains, ctx.eps = heads, (query_gain, key_gain), eps
        ctx.save_for_backward(qkv)
        return on(qkv).qk_norm(qkv, heads, query_gain.rounded, key_gain.rounded, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        queries, kv, dim = ctx.heads
        dx, parts = dy.clone(), (slice(queries * dim), slice(queries * dim, (queries + kv) * dim))
        for part, gain in zip(parts, ctx.gains, strict=True):
            x = ctx.saved_tensors[0][:, part].float().reshape(-1, dim)
            dx[:, part] = _norm_backward(dy[:, part].reshape(-1, dim), x, gain, ctx.eps).view(len(dy), -1)
        return dx, None, None, None, None


def _norm_backward(dy: Tensor, x: Tensor, gain: Vector, eps: float) -> Tensor:
    dx, gain_grad = on(dy).rms_norm_backward(dy.contiguous(), x, gain.rounded, eps)
    if gain.grad is not None:
        gain.grad.add_(gain_grad)
    return dx


class _Swiglu(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return on(gate_up).swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return on(dy).swiglu_backward(dy.contiguous(), *ctx.saved_tensors)


class _Rope(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos_sin: Tensor, rotation: Rotation) -> Tensor:
        ctx.cos_sin, ctx.rotation = cos_sin, rotation
        return on(x).rope(x, cos_sin, rotation, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return on(dy).rope(dy.contiguous(), ctx.cos_sin, ctx.rotation, -1), None, None


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, layout: Layout, cache: Tensor) -> Tensor:
        log_totals = qkv.new_empty(len(qkv), heads.queries, dtype=torch.float32)
        out = on(qkv).attention(qkv, heads, layout, cache, log_totals)
        ctx.heads, ctx.layout = heads, layout
        ctx.save_for_backward(qkv, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        qkv, out, log_totals = ctx.saved_tensors
        ctx.layout.check_whole()
        return on(dy).attention_backward(dy.contiguous(), qkv, ctx.heads, ctx.layout, out, log_totals), None, None, None
