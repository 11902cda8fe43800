"""Dense attention and the ops on its heads, on each instruction set, against torch in fp64.

The checks take a device, and tests/gpu runs them on the Triton kernels.
"""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from temper import kernels
from temper.kernels import AttentionMetadata, Heads, QkvLayout, Span
from tests.support.kernels import BF16, exact, quick, rand, spans_for, weight
from tests.support.models import CPU, relative_error

pytestmark = pytest.mark.usefixtures("kernel_path")
LAYOUTS = [
    QkvLayout(3, 2, 21),
    QkvLayout(3, 2, 20, gated=True, value_norm=True),
    QkvLayout(2, 1, 6, k_eq_v=True, value_norm=True),
    QkvLayout(2, 1, 6, k_eq_v=True),
    QkvLayout(2, 0, 6, value_norm=True),
]


def poisoned_cache(heads, spans, device):
    pages = sum(len(span.pages) for span in spans)
    return torch.full((pages, heads.page_size), torch.nan, dtype=torch.bfloat16, device=device)


def attend(qkv, shape, metadata, cache, sinks):
    split = shape.queries * shape.dim
    return kernels.attention(qkv[:, :split], qkv[:, split:], shape, metadata, cache, sinks)


def formula(qkv, shape, sinks):
    q, k, v = qkv.view(len(qkv), -1, shape.dim).transpose(0, 1).split([shape.queries, shape.kv, shape.kv])
    k, v = (part.repeat_interleave(shape.queries // shape.kv, 0) for part in (k, v))
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    hidden = (distance < 0) | (distance >= (shape.window or len(qkv)))
    scores = (q @ k.mT * shape.scale).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(qkv), 1)], 2)
    return (scores.softmax(-1)[..., : len(qkv)] @ v).transpose(0, 1).flatten(1)


def check_gradients(device, heads, window, has_sinks, lengths, shared, branch):
    """One more sequence shares the first `shared` tokens of the last, and adds `branch` of its own."""
    shape, total = heads.shape._replace(scale=1.3 * heads.dim**-0.5, window=window), sum(lengths)
    qkv, dy = rand(total + branch, QkvLayout(*heads).width), rand(total + branch, heads.queries * heads.dim)
    logits, spans, first = 2 * rand(heads.queries), spans_for([*lengths, shared + branch]), total - lengths[-1]
    key_rows = [*range(first, first + shared), *range(total, total + branch)]
    spans[-1] = spans[-1]._replace(queries=branch, key_rows=key_rows)
    (qkv64, logits64), sinks = exact(qkv, logits), weight(logits, device) if has_sinks else None
    qkv, logits64 = qkv.to(device).requires_grad_(), logits64 if has_sinks else None
    out = attend(qkv, shape, AttentionMetadata.of(spans, device), poisoned_cache(heads, spans, device), sinks)
    parts = [formula(part, shape, logits64) for part in qkv64[:total].split(lengths)]
    (expected := torch.cat([*parts, formula(qkv64[key_rows], shape, logits64)[shared:]])).backward(dy.double())
    out.backward(dy.to(device), retain_graph=True)
    assert relative_error(out.cpu(), expected) < BF16
    assert relative_error(qkv.grad.cpu(), qkv64.grad) < BF16
    assert not has_sinks or relative_error(sinks.master.grad.cpu(), logits64.grad) < 2 * BF16
    assert torch.autograd.grad(out, qkv, dy.to(device))[0].equal(qkv.grad)


@torch.no_grad()
def check_chunks(device, heads, window, has_sinks, chunks):
    """Before each chunk, the pages behind its window are filled with NaN and leave the page table."""
    shape, [span] = heads.shape._replace(window=window), spans_for([sum(chunks)])
    qkv, cache = 2 * rand(span.length, QkvLayout(*heads).width).to(device), poisoned_cache(heads, [span], device)
    sinks = weight(3 * rand(heads.queries), device) if has_sinks else None
    whole = attend(qkv, shape, AttentionMetadata.of([span], device), cache.clone(), sinks)
    for done, end in pairwise([0, *accumulate(chunks)]):
        released = max(0, done + 1 - window) // kernels.PAGE_TOKENS if window else 0
        cache[span.pages[:released]] = torch.nan
        metadata = AttentionMetadata.of([Span(end - done, end, span.pages)], device)
        pages = metadata.pages.clone()
        pages[:released] = -(1 << 30)
        assert attend(qkv[done:end], shape, replace(metadata, pages=pages), cache, sinks).equal(whole[done:end])


def check_norms_and_gate(device, layout, rows, normed=True):
    queries, kv, dim = layout[:3]
    sizes, half = [queries * (1 + layout.gated), kv, kv * (1 - layout.k_eq_v)], dim // (2 + 2 * layout.gated)
    projected, gains, dy = rand(rows, sum(sizes) * dim), [rand(dim), rand(dim)] * normed, rand(rows, layout.width)
    (projected64, *gains64), gains = exact(projected, *gains), [weight(gain, device) for gain in gains]
    q, k, v = projected64.view(rows, sum(sizes), dim).split(sizes, 1)
    q, gates, v = *((q[:, ::2], q[:, 1::2]) if layout.gated else (q, None)), k if layout.k_eq_v else v
    if normed:
        q, k = (functional.rms_norm(part, [dim], gain, 1e-2) for part, gain in zip((q, k), gains64, strict=True))
    v = functional.rms_norm(v, [dim], eps=1e-2) if layout.value_norm else v
    angles = torch.randn(rows, half)

    def turned(x):
        pairs = torch.complex(x[..., :half], x[..., half : 2 * half]) * (1j * angles[:, None]).exp()
        return torch.cat([pairs.real, pairs.imag, x[..., 2 * half :]], 2)

    q, k, cos_sin = turned(q), turned(k), torch.cat([angles.cos(), angles.sin()], 1).to(device)
    projected = projected.to(device).requires_grad_()
    out = torch.cat(kernels.prepare_heads(projected, layout, gains or None, 1e-2, cos_sin), 1)
    if layout.gated:
        gated = kernels.gate_heads(out[:, : queries * dim].contiguous(), projected, layout)
        out, q = torch.cat([gated, out[:, queries * dim :]], 1), q * gates.sigmoid()
    (expected := torch.cat([q, k, v], 1).flatten(1)).backward(dy.double())
    out.backward(dy.to(device))
    ours = out, projected.grad, *(gain.master.grad for gain in gains)
    for one, other in zip(ours, (expected, projected64.grad, *(gain.grad for gain in gains64)), strict=True):
        assert one.shape == other.shape and (one.cpu() - other).norm() <= BF16 * other.norm()


@pytest.mark.parametrize(
    ("heads", "window", "has_sinks"),
    [
        (Heads(9, 3, 64), 0, False),
        (Heads(2, 2, 2), 0, True),
        (Heads(56, 1, 8), 5, True),
        (Heads(4, 1, 24), 1, True),
        (Heads(6, 2, 20), 37, False),
        (Heads(2, 1, 512), 150, True),
    ],
)
@pytest.mark.parametrize(("lengths", "shared", "branch"), [([1, 17, 300], 290, 20), ([5, 33] * 13, 20, 3)])
def test_attention_and_its_gradients(heads, window, has_sinks, lengths, shared, branch):
    check_gradients(CPU, heads, window, has_sinks, lengths, shared, branch)


@quick
@given(
    st.lists(st.integers(1, 150), min_size=1, max_size=6),
    st.sampled_from([0, 1, 5, 16, 37, 128, 150]),
    st.booleans(),
    st.integers(1, 4),
)
def test_attention_ignores_chunks_and_pages_behind_the_window(set_threads, chunks, window, has_sinks, threads):
    set_threads(threads)
    check_chunks(CPU, Heads(6, 2, 20), window, has_sinks, chunks)


def test_the_backward_pass_skips_keys_behind_the_window():
    """A key that was only masked would spread its NaN."""
    heads, [span] = Heads(2, 1, 8), spans_for([400])
    qkv = rand(400, 32)
    qkv[:40, 16:] = torch.nan
    shape, metadata = heads.shape._replace(window=20), AttentionMetadata.of([span], CPU)
    out = attend(qkv.requires_grad_(), shape, metadata, poisoned_cache(heads, [span], CPU), None)
    out.backward(rand(400, 16))
    assert qkv.grad[:40].isnan().any() and out[200:].isfinite().all() and qkv.grad[200:].isfinite().all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [0, 9])
def test_the_norms_of_heads_and_the_gate(layout, rows):
    check_norms_and_gate(CPU, layout, rows)
