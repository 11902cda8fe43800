"""The C++ kernels of dense attention, and of the ops on its heads, as functions of tensors."""

import torch
from torch import Tensor, bfloat16, float32, int32

from temper.kernels.cpu.dense import address, rms_norm_backward, rope, strided
from temper.kernels.cpu.extension import native
from temper.kernels.cpu.sparse import page_table, writes
from temper.kernels.cpu.tape import launch, new_output
from temper.kernels.metadata import AttentionMetadata, AttentionShape, CacheWrite, HeadNorms, Heads, QkvLayout, Rotation


def prepare_heads(
    projected: Tensor, layout: QkvLayout, norms: HeadNorms | None, cos_sin: Tensor, write: CacheWrite | None
) -> Tensor:
    heads, (queries, kv, dim) = projected, layout[:3]
    if norms is not None:
        heads, gains = new_output(len(projected), layout.width, bfloat16), (address(one, float32) for one in norms[:2])
        launch(native.qk_norm, address(projected, bfloat16), len(heads), *layout, *gains, norms.eps, heads.data_ptr())
    heads = rope(heads, cos_sin, Rotation(queries + kv, dim), 1)
    if write is not None:
        store_kv(heads[:, queries * dim :], Heads(queries, kv, dim).shape, *write)
    return heads


def _by_head(projected: Tensor, layout: QkvLayout) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the projected queries, keys and values, each [rows, heads, dim]."""
    heads, step = torch.unflatten(projected, 1, (projected.shape[1] // layout.dim, layout.dim)), 1 + layout.gated
    kv = heads[:, step * layout.queries :]
    return heads[:, : step * layout.queries : step], kv[:, : layout.kv], kv[:, kv.shape[1] - layout.kv :]


def prepare_heads_backward(
    dqueries: Tensor,
    dentries: Tensor,
    projected: Tensor | None,
    layout: QkvLayout,
    norms: HeadNorms | None,
    cos_sin: Tensor,
) -> tuple[Tensor, ...]:
    dy = rope(torch.cat([dqueries, dentries], 1), cos_sin, Rotation(layout.queries + layout.kv, layout.dim), -1)
    if norms is None or projected is None:
        return (dy,)
    dys = _by_head(dy, layout._replace(gated=False, k_eq_v=False))
    gains = norms.query_gain, norms.key_gain, torch.ones(layout.dim) if layout.value_norm else None
    grads, dgains = list(dys), []
    for part, (x, gain) in enumerate(zip(_by_head(projected, layout), gains, strict=True)):
        if gain is not None:
            dpart, part_x = (tensor.reshape(-1, layout.dim).contiguous() for tensor in (dys[part], x.float()))
            dx, dgain = rms_norm_backward(dpart, part_x, gain, norms.eps)
            grads[part] = dx.view_as(x)
            dgains.append(dgain)
    if layout.k_eq_v:
        grads[1:] = [grads[1] + grads[2]]
    dprojected = torch.zeros_like(projected) if layout.gated else torch.empty_like(projected)
    for view, grad in zip(_by_head(dprojected, layout), grads, strict=False):
        view.copy_(grad)
    return dprojected, *dgains[:2]


def gate_heads(x: Tensor, projected: Tensor, layout: QkvLayout) -> Tensor:
    out, inputs = new_output(len(x), x.shape[1], bfloat16), (address(x, bfloat16), address(projected, bfloat16))
    launch(native.gate_heads, *inputs, projected.shape[1], len(x), layout.queries, layout.dim, out.data_ptr())
    return out


def gate_heads_backward(dy: Tensor, x: Tensor, projected: Tensor, layout: QkvLayout) -> tuple[Tensor, Tensor]:
    dx, dprojected = torch.empty_like(x), torch.zeros_like(projected)
    inputs = *(address(tensor, bfloat16) for tensor in (dy, x, projected)), projected.shape[1], len(x)
    native.gate_heads_backward(*inputs, layout.queries, layout.dim, dx.data_ptr(), dprojected.data_ptr())
    return dx, dprojected


def _sizes(shape: AttentionShape) -> tuple[int, int, int, float, int]:
    return shape.queries, shape.kv, shape.dim, shape.scale, shape.window


def store_kv(entries: Tensor, shape: AttentionShape, metadata: AttentionMetadata, cache: Tensor) -> None:
    source = *strided(entries, bfloat16), shape.kv, shape.dim
    launch(native.store_kv, *source, *writes(metadata), address(cache, bfloat16))


def attention(
    queries: Tensor,
    shape: AttentionShape,
    metadata: AttentionMetadata,
    cache: Tensor,
    sinks: Tensor | None,
    log_totals: Tensor | None,
) -> Tensor:
    out = new_output(len(queries), shape.queries * shape.dim, bfloat16)
    inputs = *strided(queries, bfloat16), *_sizes(shape), address(sinks, float32), address(cache, bfloat16)
    launch(native.attention, *inputs, *page_table(metadata), out.data_ptr(), address(log_totals, float32))
    return out


def attention_backward(
    dy: Tensor,
    queries: Tensor,
    entries: Tensor,
    shape: AttentionShape,
    metadata: AttentionMetadata,
    sinks: Tensor | None,
    out: Tensor,
    log_totals: Tensor,
) -> tuple[Tensor, Tensor, Tensor | None]:
    dqueries, dentries, deltas = (like.new_empty(like.shape) for like in (queries, entries, log_totals))
    inputs = address(dy, bfloat16), *strided(queries, bfloat16), *strided(entries, bfloat16), len(entries)
    outputs = address(out, bfloat16), address(log_totals, float32)
    table = *page_table(metadata)[:2], address(metadata.key_rows, int32)
    results = dqueries.data_ptr(), dentries.data_ptr(), deltas.data_ptr()
    native.attention_backward(*inputs, *_sizes(shape), *outputs, *table, *results)
    return dqueries, dentries, None if sinks is None else -((sinks - log_totals).exp() * deltas).sum(0)
