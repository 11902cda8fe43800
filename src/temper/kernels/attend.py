"""Dense attention and the ops on its heads, with their gradients."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from temper.kernels.backend import on
from temper.kernels.layers import record, wanted_grads
from temper.kernels.metadata import AttentionMetadata, AttentionShape, CacheWrite, HeadNorms, QkvLayout
from temper.kernels.weights import Vector


def prepare_heads(
    projected: Tensor,
    layout: QkvLayout,
    gains: tuple[Vector, Vector] | None,
    eps: float,
    cos_sin: Tensor,
    write: CacheWrite | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the queries and [keys | values], after RoPE. With `gains`, for queries and keys, heads are first normed.

    With `write`, the keys and values go into the cache too. They must then all be this rank's own.
    """
    norms = None if gains is None else HeadNorms(gains[0].packed(), gains[1].packed(), eps)
    if not is_grad_enabled():
        return _prepare_heads(projected, layout, norms, cos_sin, write)
    masters = (None, None) if gains is None else (gain.master for gain in gains)
    queries, entries = record(_PrepareHeads, projected, *masters, layout, norms, cos_sin, write)
    return queries, entries


def gate_heads(x: Tensor, projected: Tensor, layout: QkvLayout) -> Tensor:
    """Multiplies attention's output by the sigmoid of the gates, which lie between the queries in `projected`."""
    return record(_GateHeads, x, projected, layout) if is_grad_enabled() else on(x).gate_heads(x, projected, layout)


def attention(
    queries: Tensor,
    entries: Tensor,
    shape: AttentionShape,
    metadata: AttentionMetadata,
    cache: Tensor,
    sinks: Vector | None = None,
    *,
    stored: bool = False,
) -> Tensor:
    """Attends causally. Unless they are `stored`, it first writes `entries`, [keys | values], into `cache`.

    A head's sink is one more logit in its softmax. It has no value, so it lets the head attend to nothing.
    """
    entries, packed = metadata.all_keys(entries), None if sinks is None else sinks.packed()
    if not stored:
        on(entries).store_kv(entries, shape, metadata, cache)
    if not is_grad_enabled():
        return on(queries).attention(queries, shape, metadata, cache, packed, None)
    master = None if sinks is None else sinks.master
    out: Tensor = record(_Attention, queries, entries, master, packed, shape, metadata, cache)
    return out


def _prepare_heads(
    projected: Tensor, layout: QkvLayout, norms: HeadNorms | None, cos_sin: Tensor, write: CacheWrite | None
) -> tuple[Tensor, Tensor]:
    heads, size = on(projected).prepare_heads(projected, layout, norms, cos_sin, write), layout.queries * layout.dim
    return heads[:, :size], heads[:, size:]


class _PrepareHeads(Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        query_master: Tensor | None,
        key_master: Tensor | None,
        layout: QkvLayout,
        norms: HeadNorms | None,
        cos_sin: Tensor,
        write: CacheWrite | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.form = layout, norms, cos_sin
        ctx.save_for_backward(None if norms is None else projected)
        return _prepare_heads(projected, layout, norms, cos_sin, write)

    @staticmethod
    def backward(ctx: Any, dqueries: Tensor, dentries: Tensor) -> tuple[Tensor | None, ...]:
        grads = on(dqueries).prepare_heads_backward(dqueries, dentries, ctx.saved_tensors[0], *ctx.form)
        return wanted_grads(ctx, *grads)


class _GateHeads(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projected: Tensor, layout: QkvLayout) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(x, projected)
        return on(x).gate_heads(x, projected, layout)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, projected = ctx.saved_tensors
        return *on(dy).gate_heads_backward(dy.contiguous(), x, projected, ctx.layout), None


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        entries: Tensor,
        sink_master: Tensor | None,
        sinks: Tensor | None,
        shape: AttentionShape,
        metadata: AttentionMetadata,
        cache: Tensor,
    ) -> Tensor:
        log_totals = queries.new_empty(len(queries), shape.queries, dtype=torch.float32)
        out = on(queries).attention(queries, shape, metadata, cache, sinks, log_totals)
        ctx.shape, ctx.attn_metadata, ctx.sinks = shape, metadata, sinks
        ctx.save_for_backward(queries, entries, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        queries, entries, out, log_totals = ctx.saved_tensors
        ctx.attn_metadata.check_whole()
        *grads, dsinks = on(dy).attention_backward(
            dy.contiguous(), queries, entries, ctx.shape, ctx.attn_metadata, ctx.sinks, out, log_totals
        )
        return *grads, dsinks if ctx.needs_input_grad[2] else None, None, None, None, None
