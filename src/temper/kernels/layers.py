"""The ops of a decoder layer, with their gradients. Activations are bf16 and the residual stream is fp32.

Each op runs the same forward kernel with and without autograd. An op that has weights computes with their packed
copies, and takes their masters as inputs so that autograd delivers the gradients to them.
"""

from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from temper.kernels.backend import on
from temper.kernels.metadata import Rotation
from temper.kernels.weights import Adapter, Matrix, Vector


def record(function: type[Function], *args: object) -> Any:
    return function.apply(*args)  # type: ignore[no-untyped-call]


def differentiate(formula: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The backward pass of a small op, from its formula in torch."""
    leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(formula(*leaves), leaves, dy.float())


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """Adds `rows` to `table` at `ids` in a fixed order, which `index_add_` does not keep on a GPU."""
    if table.is_cuda:
        table.index_put_((ids,), rows, accumulate=True)
    else:
        table.index_add_(0, ids, rows)


def wanted_grads(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """What a backward pass returns, given the gradients for its first inputs. A frozen weight gets none."""
    return tuple(grad if wanted else None for wanted, grad in zip_longest(ctx.needs_input_grad, grads))


def take_rows(x: Tensor, ids: Tensor) -> Tensor:
    """Returns x[ids], with a gradient that is summed in a fixed order."""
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
    if weight.ranks.size > 1:
        return _column_parallel_linear(x, weight, bias, residual, dtype)
    return _local_linear(x, weight, weight.adapter, bias, residual, dtype)


def _column_parallel_linear(
    x: Tensor, weight: Matrix, bias: Vector | None, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Tensor parallelism: each rank computes its output columns for all ranks' tokens, and sends them home.

    One rank makes the whole sum for an output, and the residual is added last as in the kernel, so no bit changes.
    """
    ranks, counts = weight.ranks, weight.ranks.row_counts(len(x))
    if (adapter := weight.adapter) is not None:
        residual = linear(linear(x, adapter.down), adapter.up, residual=residual, fp32=True)
    remake, source = vars(x).get("remake", (lambda x: x, x))
    gathered = remakeable(ranks.all_gather(x, counts), lambda x: ranks.all_gather(remake(x), counts), source)
    columns = _local_linear(gathered, weight, None, bias, None, dtype if residual is None else torch.float32)
    by_rank = ranks.all_to_all(columns, counts, [len(x)] * ranks.size)
    out = torch.unflatten(by_rank, 0, (ranks.size, len(x))).transpose(0, 1).flatten(1)
    return out if residual is None else (out + residual).to(dtype)


def _local_linear(
    x: Tensor,
    weight: Matrix,
    adapter: Adapter[Matrix] | None,
    bias: Vector | None,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if not is_grad_enabled():
        return _linear(x, weight, adapter, bias, residual, dtype)[0]
    masters = weight.master, *(() if adapter is None else (adapter.down.master, adapter.up.master))
    bias_master = None if bias is None else bias.master
    out: Tensor = record(_Linear, weight, adapter, bias, dtype, x, residual, bias_master, *masters)
    return out


def remakeable(out: Tensor, remake: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """Lets the next linear layer save `source`, which is saved anyway, and recompute `out`: a quarter less memory."""
    vars(out)["remake"] = remake, source
    return out


@cache
def _ones(size: int, device: torch.device) -> Tensor:
    return torch.ones(size).to(device)  # The copy is complete when it returns, so any stream may read it.


def rms_norm(x: Tensor, gain: Vector | None, eps: float) -> Tensor:
    """fp32 [rows, width] -> bf16. Columns past the gain's are only rounded."""
    master, packed = (None, _ones(x.shape[1], x.device)) if gain is None else (gain.master, gain.packed())
    if not is_grad_enabled():
        return on(x).rms_norm(x, packed, eps)
    return remakeable(record(_RmsNorm, x, master, packed, eps), lambda x: on(x).rms_norm(x, packed, eps), x)


def branch_off(stream: Tensor, gain: Vector, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm of the residual stream, and the stream to go on with. One kernel sums their gradients."""
    packed = gain.packed()
    if not (is_grad_enabled() and stream.requires_grad):
        return rms_norm(stream, gain, eps), stream
    normed, onward = record(_BranchOff, stream, gain.master, packed, eps)
    return remakeable(normed, lambda x: on(x).rms_norm(x, packed, eps), stream), onward


def _rounded(grad: Tensor) -> Tensor:
    """A gradient in bf16. The kernel that made it may have left that with it, unless autograd has added to it since."""
    rounded, version = vars(grad).pop("rounded", (None, None))
    return rounded if rounded is not None and version == grad._version else grad.bfloat16().contiguous()


def add_rms_norm(x: Tensor, gain: Vector, eps: float, residual: Tensor | None, scalar: Vector | None = None) -> Tensor:
    """(residual + the RMSNorm of x) * scalar, all in fp32. The scalar gets no gradient."""
    packed = gain.packed(), None if scalar is None else scalar.packed()
    if not is_grad_enabled():
        return on(x).add_rms_norm(x, residual, *packed, eps)
    out: Tensor = record(_AddRmsNorm, x, gain.master, residual, packed, eps)
    return out


def to_bf16(x: Tensor) -> Tensor:
    """Rounds fp32 rows. Unlike torch's own conversion, it can be recorded in a graph on a CPU."""
    return record(_ToBf16, x) if is_grad_enabled() else on(x).to_bf16(x)


def layer_norm(x: Tensor, gain: Vector, bias: Vector, eps: float) -> Tensor:
    """fp32 [rows, width] -> bf16"""
    if not is_grad_enabled():
        return on(x).layer_norm(x, gain.packed(), bias.packed(), eps)
    out: Tensor = record(_LayerNorm, x, gain.master, bias.master, (gain.packed(), bias.packed()), eps)
    return out


def rope(x: Tensor, cos_sin: Tensor, rotation: Rotation) -> Tensor:
    """Rotate by each row's [cos | sin]."""
    return record(_Rope, x, cos_sin, rotation) if is_grad_enabled() else on(x).rope(x, cos_sin, rotation, 1)


def _linear(
    x: Tensor,
    weight: Matrix,
    adapter: Adapter[Matrix] | None,
    bias: Vector | None,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the low-rank activations between an adapter's two matrices."""
    low, offset = None, None if bias is None else bias.packed()
    if adapter is not None:
        low = _linear(x, adapter.down, None, None, None, torch.bfloat16)[0]
        residual = _linear(low, adapter.up, None, None, residual, torch.float32)[0]
    return weight.ops.linear(x, weight.packed(), weight.packed_shape[0], offset, residual, dtype), low


class _Embed(Function):
    @staticmethod
    def forward(ctx: Any, master: Tensor | None, tokens: Tensor, table: Matrix) -> Tensor:
        ctx.tokens, ctx.table = tokens, table
        return on(tokens).unpack_rows(table.packed(), table.shape, tokens)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        out, accumulate, for_autograd = ctx.table.gradient()
        add_rows(out if accumulate else out.zero_(), ctx.tokens, dy)
        return for_autograd, None, None


class _Linear(Function):
    """After `residual` come the masters: of the bias, of the matrix, and of any adapter's two matrices."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Matrix,
        adapter: Adapter[Matrix] | None,
        bias: Vector | None,
        dtype: torch.dtype,
        x: Tensor,
        residual: Tensor | None,
        *masters: Tensor | None,
    ) -> Tensor:
        ctx.weight, ctx.adapter = weight, adapter
        ctx.remake, source = vars(x).get("remake", (None, x))
        out, low = _linear(x, weight, adapter, bias, residual, dtype)
        trains_a_matrix = any(master is not None and master.requires_grad for master in masters[1:])
        ctx.save_for_backward(source if trains_a_matrix else None, low)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        wants_x, wants_residual, wants_bias, wants_matrix, *wants_adapter = ctx.needs_input_grad[4:]
        weight, (x, low), rounded = ctx.weight, ctx.saved_tensors, _rounded(dy)
        x = x if x is None or ctx.remake is None else ctx.remake(x)
        grads = [
            dy if wants_residual else None,
            dy.sum(0, dtype=torch.float32) if wants_bias else None,
            weight.weight_grad(rounded, x) if wants_matrix else None,
        ]
        dx = weight.input_grad(rounded) if wants_x else None
        if (adapter := ctx.adapter) is not None:
            dlow = adapter.up.input_grad(rounded)
            grads.append(adapter.down.weight_grad(dlow, x) if wants_adapter[0] else None)
            grads.append(adapter.up.weight_grad(rounded, low) if wants_adapter[1] else None)
            dx = None if dx is None else dx.add_(adapter.down.input_grad(dlow))
        return None, None, None, None, dx, *grads


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        ctx.gain, ctx.eps = gain, eps
        ctx.save_for_backward(x)
        return on(x).rms_norm(x, gain, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, normed = ctx.saved_tensors[0], len(ctx.gain)
        rows = dy[:, :normed].contiguous(), x[:, :normed].contiguous()
        dx, dgain = on(dy).rms_norm_backward(*rows, ctx.gain, ctx.eps)
        return wanted_grads(ctx, dx if normed == x.shape[1] else torch.cat([dx, dy[:, normed:]], 1), dgain)


class _BranchOff(Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, master: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.gain, ctx.eps = gain, eps
        ctx.save_for_backward(stream)
        return on(stream).rms_norm(stream, gain, eps), stream

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = dy.contiguous(), dstream.contiguous()
        dx, rounded, dgain = on(dy).branch_off_backward(*grads, ctx.saved_tensors[0], ctx.gain, ctx.eps)
        vars(dx)["rounded"] = rounded, dx._version
        return wanted_grads(ctx, dx, dgain)


class _AddRmsNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        master: Tensor | None,
        residual: Tensor | None,
        packed: tuple[Tensor, Tensor | None],
        eps: float,
    ) -> Tensor:
        ctx.packed, ctx.eps = packed, eps
        ctx.save_for_backward(x)
        return on(x).add_rms_norm(x, residual, *packed, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gain, scalar = ctx.packed
        dy = dy if scalar is None else dy * scalar
        dx, dgain = on(dy).rms_norm_backward(_rounded(dy), ctx.saved_tensors[0], gain, ctx.eps)
        return wanted_grads(ctx, dx, dgain, dy)


class _ToBf16(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return on(x).to_bf16(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy.float()


class _LayerNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor | None, bias: Tensor | None, packed: tuple[Tensor, Tensor], eps: float
    ) -> Tensor:
        ctx.packed, ctx.eps = packed, eps
        ctx.save_for_backward(x)
        return on(x).layer_norm(x, *packed, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def formula(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
            return torch.nn.functional.layer_norm(x, gain.shape, gain, bias, ctx.eps)

        return wanted_grads(ctx, *differentiate(formula, dy, ctx.saved_tensors[0], *ctx.packed))


class _Rope(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos_sin: Tensor, rotation: Rotation) -> Tensor:
        ctx.cos_sin, ctx.rotation = cos_sin, rotation
        return on(x).rope(x, cos_sin, rotation, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return on(dy).rope(dy.contiguous(), ctx.cos_sin, ctx.rotation, -1), None, None
