"""Dense products, ops on rows and AdamW in Triton against torch in fp64, and their invariance to the batch."""

import pytest
import torch
from torch.nn import functional

from temper import kernels
from temper.kernels import (
    AttentionMetadata,
    Heads,
    QkvLayout,
    Rotation,
    Routing,
    Span,
)
from tests.kernels import test_blocks
from tests.kernels.test_attention import LAYOUTS, check_norms_and_gate
from tests.support.gpu_kernels import FP32, assert_close, cuts, there
from tests.support.kernels import BF16, exact, rand, weight
from tests.support.models import GPU


@pytest.mark.parametrize(("small", "large"), [((1, 7, 3), (1, 7, 3)), ((70, 37, 130), (1100, 2100, 1030))])
def test_linear_and_its_gradients(sized, small, large):
    m, n, k = sized(small, large)
    x, w, b, residual, dy = rand(m, k), rand(n, k), rand(n), torch.randn(m, n), rand(m, n).float()
    x64, w64, b64 = exact(x, w, b)
    (expected := x64 @ w64.T + b64 + residual).backward(dy.double())
    matrix, bias, (x, residual) = weight(w, GPU), weight(b, GPU), there(x, residual)
    for _ in range(2):
        (out := kernels.linear(x, matrix, bias, residual)).backward(dy.to(GPU))
    assert_close(
        FP32,
        (out, expected),
        (matrix.master.grad, 2 * w64.grad),
        (bias.master.grad, 2 * b64.grad),
        (residual.grad, 2 * dy),
    )
    assert_close(BF16, (x.grad, 2 * x64.grad), (kernels.linear(x, matrix), x64 @ w64.T))
    assert_close(FP32, (kernels.on(x).matmul(x.detach(), w.to(GPU).T), x64 @ w64.T))


@torch.no_grad()
def test_linear_is_the_same_in_every_tile_and_in_any_rows_or_columns(sized, monkeypatch):
    """Tensor parallelism relies on the columns. It also adds the residual outside the kernel."""
    from temper.kernels.gpu import products

    m, n, k = sized((70, 152, 72), (3000, 4104, 2056))
    x, w, b, residual = rand(m, k).to(GPU), rand(n, k), rand(n), torch.randn(m, n).to(GPU)
    matrix, bias, tall = weight(w, GPU), weight(b, GPU), rand(1160, 8)
    whole = kernels.linear(x, matrix, bias, residual)
    assert_close(FP32, (whole, x.cpu().double() @ w.double().T + b + residual.cpu()))
    bands = kernels.linear(tall.to(GPU), weight(tall[:9], GPU), fp32=True)
    assert_close(FP32, (bands, tall.double() @ tall[:9].double().T))
    for rows in (slice(0, 1), slice(7, 57), slice(m - 16, m)):
        assert kernels.linear(x[rows], matrix, bias, residual[rows]).equal(whole[rows])
    for own in (slice(0, n // 2), slice(n - 7, n)):
        part = kernels.linear(x, weight(w[own], GPU), weight(b[own], GPU), fp32=True)
        assert (part + residual[:, own]).equal(whole[:, own])
    for tiling in products.usable_tiles(GPU):
        monkeypatch.setattr(products, "_tiling", lambda _, tiling=tiling: tiling)
        assert kernels.linear(x, matrix, bias, residual).equal(whole), tiling


@pytest.mark.parametrize(("rows", "width", "normed"), [(1, 3, 3), (150, 77, 77), (9, 576, 512), (3, 6144, 6144)])
def test_rms_norm(rows, width, normed):
    x, g, dy = 5 * torch.randn(rows, width), rand(normed), rand(rows, width)
    gain, (x64, g64), [x] = weight(g, GPU), exact(x, g), there(x)
    expected = torch.cat([functional.rms_norm(x64[:, :normed], [normed], g64, 1e-2), x64[:, normed:]], 1)
    (out := kernels.rms_norm(x, gain, 1e-2)).backward(dy.to(GPU))
    expected.backward(dy.double())
    assert_close(BF16, (out, expected))
    assert_close(FP32, (x.grad, x64.grad), (gain.master.grad, g64.grad))


def test_layer_norm_of_some_columns():
    wide, g, b = 3 + torch.randn(9, 30), rand(21), rand(21)
    out = kernels.layer_norm(wide.to(GPU)[:, :21], weight(g, GPU), weight(b, GPU), 1e-2)
    assert_close(BF16, (out, functional.layer_norm(wide[:, :21].double(), [21], g.double(), b.double(), 1e-2)))


def test_the_norms_of_heads_and_the_gate(sized):
    for layout in LAYOUTS:
        check_norms_and_gate(GPU, layout, 9)
    check_norms_and_gate(GPU, LAYOUTS[1], 0)
    check_norms_and_gate(GPU, QkvLayout(9, 3, 64), 9, normed=False)
    check_norms_and_gate(GPU, QkvLayout(16, 8, 128), sized(2, 301))
    check_norms_and_gate(GPU, QkvLayout(8, 2, 256, gated=True), sized(2, 301))


@torch.no_grad()
def test_heads_go_into_the_cache_as_store_kv_puts_them():
    """The second sequence shares the first one's first rows, which so go to two slots."""
    heads, spans = Heads(10, 4, 128), [Span(3, 3, [2], [0, 1, 2]), Span(1, 3, [0], [0, 1, 3])]
    metadata, gain = AttentionMetadata.of(spans, GPU), weight(rand(128), GPU)
    inputs = rand(4, 18 * 128).to(GPU), QkvLayout(*heads), (gain, gain), 1e-6, torch.randn(4, 128).to(GPU)
    fused, apart = torch.zeros(2, 3, heads.page_size, dtype=torch.bfloat16, device=GPU)
    written, plain = kernels.prepare_heads(*inputs, kernels.CacheWrite(metadata, fused)), kernels.prepare_heads(*inputs)
    kernels.on(apart).store_kv(plain[1], heads.shape, metadata, apart)
    assert fused.equal(apart) and apart.any() and torch.cat(written, 1).equal(torch.cat(plain, 1))


@pytest.mark.parametrize("reads_twice", [False, True])
def test_a_branch_sums_the_gradients_of_the_norm_and_of_the_stream(reads_twice):
    """With a second reader, the rounded gradient that the kernel leaves for the matmul is out of date."""
    x, w, g, dy, dstream = rand(19, 5), rand(70, 5), rand(70), rand(19, 70), torch.randn(19, 70)
    (x64, w64, g64), matrix, gain, [x] = exact(x, w, g), weight(w, GPU), weight(g, GPU), there(x)
    stream, stream64 = kernels.linear(x, matrix, fp32=True), x64 @ w64.T
    ours = 3 * reads_twice * stream if reads_twice else None, *kernels.branch_off(stream, gain, 1e-2)
    expected = 3 * stream64, functional.rms_norm(stream64, [70], g64, 1e-2), stream64
    grads, first = (dstream, dy, dstream), not reads_twice
    torch.autograd.backward(ours[first:], [grad.to(GPU) for grad in grads[first:]])
    torch.autograd.backward(expected[first:], [grad.double() for grad in grads[first:]])
    assert_close(BF16, (x.grad, x64.grad), (matrix.master.grad, w64.grad), (gain.master.grad, g64.grad))


def test_backward_sums_into_the_gradient_in_place_and_autograd_grad_leaves_it_alone():
    table, tokens = weight(rand(50, 24), GPU), torch.tensor([3, 7, 3, 49], dtype=torch.int32, device=GPU)

    def loss():
        x = kernels.linear(kernels.to_bf16(kernels.embed(tokens, table)), table)[:, :24].contiguous()
        return kernels.token_logprobs(x, table, tokens, 1.0, [None] * 4)[0].sum()

    [once] = torch.autograd.grad(loss(), table.master)
    assert table.master.grad is None
    loss().backward()
    place = table.master.grad.data_ptr()
    assert torch.autograd.grad(loss(), table.master)[0].equal(once)
    loss().backward()
    assert table.master.grad.data_ptr() == place
    assert_close(FP32, (table.master.grad, 2 * once.cpu()))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_turns_pairs_as_complex_numbers_and_its_gradient_turns_them_back(interleaved):
    x, angles = rand(5, 3, 50), torch.randn(5, 19)
    first, second = (slice(4, 42, 2), slice(5, 42, 2)) if interleaved else (slice(4, 23), slice(23, 42))
    expected, [flat] = x.float(), there(x.flatten(1))
    turned = torch.complex(expected[:, :2, first], expected[:, :2, second]) * (1j * angles[:, None]).exp()
    expected[:, :2, first], expected[:, :2, second] = turned.real, turned.imag
    out = kernels.rope(flat, torch.cat([angles.cos(), angles.sin()], 1).to(GPU), Rotation(2, 50, 4, interleaved))
    out.backward(out.detach())
    assert_close(BF16, (out, expected.flatten(1)), (flat.grad, x.flatten(1)))


@pytest.mark.parametrize("check", [name for name in vars(test_blocks) if name.startswith("test_")])
def test_the_checks_of_the_cpu_kernels(check):
    getattr(test_blocks, check)(GPU)


@torch.no_grad()
@pytest.mark.parametrize("width", [42, 2048])
def test_ops_on_rows_ignore_the_rest_of_the_batch(sized, width):
    count = sized(70 if width < 100 else 6, 700)
    x, gain, heads = torch.randn(count, width).to(GPU), weight(rand(width), GPU), QkvLayout(0, 1, width // 2)
    half, ones = weight(rand(width // 2), GPU), torch.ones(count, device=GPU)
    for op in (
        lambda x: kernels.rms_norm(x, gain, 1e-6),
        lambda x: kernels.layer_norm(x, gain, gain, 1e-6),
        lambda x: kernels.prepare_heads(x.bfloat16(), heads, (half, half), 1e-6, x[:, :16].contiguous())[1],
        lambda x: kernels.glu(x.bfloat16()),
        lambda x: kernels.rope(x.bfloat16(), x, Rotation(1, width)),
        lambda x: kernels.mix(x.bfloat16(), x[:, :1].contiguous(), x),
        lambda x: kernels.route(x, None, Routing(3, 1, 1, False, 1), None)[1],
        lambda x: kernels.log_softmax(x, ones[: len(x)], ones[: len(x)].int()),
    ):
        assert torch.cat([op(x[rows]) for rows in cuts(count)]).equal(op(x))


def test_adamw_is_torchs():
    expected = torch.randn(3, 1001, requires_grad=True)
    ours, moments, ops = expected.detach().to(GPU), torch.zeros(2, 3, 1001, device=GPU), kernels.backend_for(GPU)
    settings = {"lr": 0.1, "betas": (0.9, 0.98), "eps": 1e-8, "weight_decay": 0.1}
    optimizer = torch.optim.AdamW([expected], foreach=False, **settings)
    for step in range(1, 4):
        expected.grad = torch.randn_like(expected)
        grad = 2 * expected.grad.to(GPU)
        assert ops.sum_of_squares([grad, grad / 2]) == pytest.approx(5 * expected.grad.square().sum().item(), rel=1e-5)
        ops.adamw(ours, grad, moments, step=step, grad_scale=0.5, **settings)
        torch.optim.AdamW.step(optimizer)
    assert_close(1e-5, (ours, expected))
