"""Each Triton kernel against torch in fp64, and its invariance to the batch."""

import random

import pytest
import torch
from torch.nn import functional

from temper import kernels
from temper.kernels import (
    Adapter,
    AttentionMetadata,
    AttentionShape,
    AttentionTarget,
    Experts,
    Heads,
    IndexerOutput,
    QkvLayout,
    Role,
    Rotation,
    RouterBias,
    Routing,
    Span,
)
from tests.engine.test_sampler import check_packed_sets
from tests.kernels import test_blocks
from tests.kernels.test_attention import LAYOUTS, check_chunks, check_gradients, check_norms_and_gate
from tests.kernels.test_sparse import (
    allowed,
    attention_weights,
    best_positions,
    index_scores,
    random_selection,
    whole_numbers,
)
from tests.support.kernels import BF16, exact, rand, spans_for, weight
from tests.support.models import GPU, relative_error

FP32 = 1e-4
"""Tensor cores truncate as they add."""
GQA, MLA = AttentionShape(6, 2, 20, 20, False, 0.2), AttentionShape(20, 1, 40, 32, True, 0.1)
QWEN, GLM = AttentionShape(16, 8, 128, 128, False, 0.09), AttentionShape(64, 1, 576, 512, True, 0.06)


def there(*tensors):
    return [None if one is None else one.detach().to(GPU).requires_grad_(one.is_floating_point()) for one in tensors]


def assert_close(tolerance, *pairs):
    errors = [relative_error(ours.cpu(), expected) for ours, expected in pairs]
    assert all(error < tolerance for error in errors), errors  # max() would pass over a NaN.


def cache_for(spans, page_size):
    pages = sum(len(span.pages) for span in spans)
    return torch.full((pages, page_size), torch.nan, dtype=torch.bfloat16, device=GPU)


def cuts(total, seed=0):
    """Slices that cover it, among them single rows and ones that start at odd places."""
    ends = sorted({1, 2, total, *random.Random(seed).sample(range(1, total), 3)})
    return list(map(slice, [0, *ends], ends))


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


@pytest.mark.parametrize(
    ("small", "large", "window", "has_sinks"),
    [
        (Heads(6, 2, 20), Heads(16, 8, 128), 0, False),
        (Heads(2, 2, 2), Heads(64, 8, 64), 5, True),
        (Heads(2, 1, 8), Heads(8, 4, 256), 37, False),
        (Heads(1, 1, 8), Heads(8, 1, 512), 66, True),
    ],
)
def test_attention_and_its_gradient_with_a_shared_prefix(sized, small, large, window, has_sinks):
    check_gradients(GPU, sized(small, large), window, has_sinks, *sized(([3, 75], 70, 9), ([17, 700], 333, 90)))


@pytest.mark.parametrize(("window", "has_sinks"), [(5, False), (37, True), (70, False)])
def test_attention_ignores_pages_behind_the_window(sized, window, has_sinks):
    check_chunks(GPU, sized(Heads(1, 1, 8), Heads(8, 4, 256)), window, has_sinks, [1, 62, 1, 70, 1, 15])


@pytest.mark.parametrize(("small", "large"), [(GQA, QWEN), (MLA, GLM)])
@pytest.mark.parametrize("selects", [False, True])
def test_sparse_attention_and_its_gradients(sized, small, large, selects):
    shape, lengths = sized(small, large), sized([1, 13], [1, 17, 190])
    split, spans = shape.queries * shape.dim, spans_for(lengths)
    both, dy = rand(sum(lengths), split + shape.entry_size), rand(sum(lengths), shape.queries * shape.value_dim)
    selection = random_selection(lengths, sized(7, 150)) if selects else None
    [both64], (both, chosen), cache = exact(both), there(both, selection), cache_for(spans, 16 * shape.entry_size)
    out = kernels.sparse_attention(
        both[:, :split], both[:, split:], shape, AttentionMetadata.of(spans, GPU), cache, chosen
    )
    pairs = zip(both64.split(lengths), selection.split(lengths) if selects else [None] * len(lengths), strict=True)
    mixed = [torch.matmul(*attention_weights(own[:, :split], own[:, split:], shape, chosen)) for own, chosen in pairs]
    (expected := torch.cat(mixed, 1).transpose(0, 1).flatten(1)).backward(dy.double())
    out.backward(dy.to(GPU))
    assert_close(BF16, (out, expected), (both.grad[:, split:], both64.grad[:, split:]))
    assert_close(2 * BF16, (both.grad[:, :split], both64.grad[:, :split]))


@torch.no_grad()
@pytest.mark.parametrize(("small", "large", "selects"), [(GQA, QWEN, False), (MLA._replace(queries=4), GLM, True)])
def test_attention_ignores_how_a_sequence_is_chunked_and_batched(sized, small, large, selects):
    shape, length = sized(small, large), sized(30 if selects else 150, 900)
    other, span = spans_for([5, length])
    queries, entries = (2 * rand(length, width).to(GPU) for width in (shape.queries * shape.dim, shape.entry_size))
    selection = random_selection([length], sized(9, 300)).to(GPU) if selects else None

    def attend(rows, spans, cache):
        chosen = selection[rows] if selects else None
        return kernels.sparse_attention(
            queries[rows], entries[rows], shape, AttentionMetadata.of(spans, GPU), cache, chosen
        )

    cache, size = cache_for([other, span], 16 * shape.entry_size), 16 * shape.entry_size
    whole = attend([*range(5), *range(length)], [other, span], cache_for([other, span], size))[5:]
    chunks = [attend(rows, [Span(rows.stop - rows.start, rows.stop, span.pages)], cache) for rows in cuts(length)]
    assert torch.cat(chunks).equal(whole)


@torch.no_grad()
@pytest.mark.parametrize(
    ("small", "large", "window", "top_k"),
    [(Heads(2, 1, 20).shape, QWEN, 0, 0), (Heads(2, 1, 8).shape, QWEN, 0.6, 0), (MLA._replace(queries=2), GLM, 0, 0.7)],
)
def test_attention_is_the_same_however_its_keys_are_split(sized, monkeypatch, small, large, window, top_k):
    """The last tokens lie on both sides of a chunk's end. Dense heads have sinks."""
    from temper.kernels.gpu import attend

    monkeypatch.setattr(attend, "_CHUNK_BLOCKS", sized(1, attend._CHUNK_BLOCKS))
    length, shape = sized(257, 8193), sized(small, large)
    shape, (other, span) = shape._replace(window=int(window * length)), spans_for([5, length])
    queries, entries = 2 * rand(4, shape.queries * shape.dim), 2 * rand(5 + length, shape.entry_size)
    cache, sinks = cache_for([other, span], 16 * shape.entry_size), None if top_k else 3 * rand(shape.queries).float()
    kernels.store_rows(entries.to(GPU), AttentionMetadata.of([other, span], GPU), cache)
    seen = torch.arange(length) <= torch.arange(length - 3, length)[:, None]
    seen &= torch.arange(length) > torch.arange(length - 3, length)[:, None] - (shape.window or length)
    selection = None
    if top_k:
        chosen = torch.randperm(length - 3)[: int(top_k * length)].sort().values
        seen, selection = torch.isin(torch.arange(length), chosen), chosen.int().repeat(4, 1)
        selection[0] = torch.arange(len(chosen)).where(torch.arange(len(chosen)) < 5, -1)

    def last_rows(count):
        spans = [other._replace(queries=1), span._replace(queries=3)] if count > 1 else [span._replace(queries=1)]
        own, chosen = (None if one is None else one[-count:].to(GPU) for one in (queries, selection))
        totals, inputs = (
            torch.empty(count, shape.queries, device=GPU),
            (AttentionMetadata.of(spans, GPU), cache, chosen),
        )
        out = attend.sparse_attention(own, shape, *inputs, totals, *there(sinks))
        return torch.cat([out.float(), totals], 1).cpu()

    whole, keys = last_rows(4), entries[5:, : shape.kv * shape.dim].double().unflatten(1, (shape.kv, -1))
    values = keys[:, :, : shape.value_dim] if top_k else entries[5:, shape.kv * shape.dim :].double().view_as(keys)
    scores = torch.einsum("thgd,jhd->hgtj", queries[1:].double().view(3, shape.kv, -1, shape.dim), keys) * shape.scale
    weights = scores.masked_fill(~seen, -torch.inf).exp()
    totals = weights.sum(3, keepdim=True) + (0 if top_k else sinks.exp().view(shape.kv, -1, 1, 1))
    assert_close(
        BF16, (whole[1:, : -shape.queries], torch.einsum("hgtj,jhd->thgd", weights / totals, values).flatten(1))
    )
    assert last_rows(1).equal(whole[-1:])
    for ways_and_slots in ((1, 1), (2, 3)):
        monkeypatch.setattr(attend, "_split", lambda *_, split=ways_and_slots: split)
        assert last_rows(4).equal(whole)


@pytest.mark.parametrize(
    ("heads", "dim", "small", "large"), [(3, 10, (12, 5), (300, 40)), (40, 4, (6, 1), (1300, 1024))]
)
def test_top_k_is_a_stable_sort_however_a_sequence_is_chunked(sized, monkeypatch, heads, dim, small, large):
    from temper.kernels.gpu import indexer

    length, top_k = sized(small, large)
    monkeypatch.setattr(indexer, "_MOST_SCORES", length * sized(4, 200))
    [span], parts = spans_for([length]), whole_numbers(length, heads, dim)
    expected = [best_positions(row[: at + 1], top_k) for at, row in enumerate(index_scores(*parts))]
    cache, found = cache_for([span], 16 * dim), []
    for rows in cuts(length):
        metadata = AttentionMetadata.of([Span(rows.stop - rows.start, rows.stop, span.pages)], GPU)
        found += kernels.select_top_k(*(part[rows].to(GPU) for part in parts), metadata, cache, top_k).tolist()
    assert found == expected


@pytest.mark.parametrize("levels", [2, 250])
def test_top_k_of_a_long_row_with_more_finalists_than_a_block_or_few(sized, levels):
    length, top_k = sized((150, 5), (40_000, 2048))
    keys = (torch.randint(levels, (length, 1)) * torch.eye(16)[0]).bfloat16()
    cache = functional.pad(keys, (0, 0, 0, -length % 16)).view(-1, 256)
    metadata = AttentionMetadata.of([Span(1, length, range(len(cache)))], GPU)
    parts = there(torch.ones(1, 16).bfloat16(), keys[-1:], torch.ones(1, 1))
    [found] = kernels.select_top_k(*parts, metadata, cache.to(GPU), top_k).tolist()
    assert found == best_positions(keys[:, 0].double(), top_k)


@pytest.mark.parametrize(
    ("small", "large", "selects", "later_rows"), [(GQA, QWEN, False, 0), (MLA._replace(queries=4), GLM, True, 5)]
)
def test_some_queries_attend_to_keys_that_were_gathered_in_any_order(sized, small, large, selects, later_rows):
    """As under context parallelism. The entries also hold `later_rows` rows of other ranks, which no query sees."""
    shape, (length, first), top_k = sized(small, large), sized((8, 5), (300, 170)), sized(4, 60)
    rows, [span] = torch.randperm(length + later_rows), spans_for([length])
    whole, part = (
        AttentionMetadata.of([one], GPU)
        for one in (span, span._replace(queries=length - first, key_rows=rows[:length].tolist()))
    )
    queries, dy = rand(length, shape.queries * shape.dim), rand(length, shape.queries * shape.value_dim)
    entries, index = rand(length + later_rows, shape.entry_size), whole_numbers(length + later_rows, 3, 10)
    dy[:first] = 0

    def attend(metadata, own, keys):
        parts = index.queries[own], index.keys[keys], index.weights[own]
        index_cache, cache = cache_for([span], 160), cache_for([span], 16 * shape.entry_size)
        chosen = kernels.select_top_k(*there(*parts), metadata, index_cache, top_k) if selects else None
        inputs = there(queries[own], entries[keys])
        (out := kernels.sparse_attention(*inputs, shape, metadata, cache, chosen)).backward(dy[own].to(GPU))
        return out.cpu(), *(one.grad.cpu() for one in inputs)

    out, dqueries, dentries = attend(whole, slice(length), slice(length))
    own_out, own_dqueries, own_dentries = attend(part, slice(first, length), rows.argsort())
    assert own_out.equal(out[first:]) and not own_dentries[rows[length:]].any()
    assert_close(BF16, (own_dqueries, dqueries[first:]), (own_dentries[rows[:length]], dentries))


def test_a_rank_without_queries_gives_the_gathered_keys_no_gradient():
    queries, entries = there(rand(0, GQA.queries * GQA.dim), rand(5, GQA.entry_size))
    out = kernels.sparse_attention(queries, entries, GQA, AttentionMetadata.of([], GPU), cache_for([], 80), None)
    out.backward(torch.empty_like(out))
    assert queries.grad.shape == queries.shape and entries.grad.cpu().equal(torch.zeros(5, 80))


@pytest.mark.parametrize("is_broken", [False, True])
def test_decoded_tokens_select_among_many_keys_even_if_scores_are_not_numbers(sized, is_broken):
    lengths = sized([1100, 3], [70_000, 3])
    spans, parts, lasts = spans_for(lengths), whole_numbers(sum(lengths), 2, 4), [lengths[0] - 1, sum(lengths) - 1]
    if is_broken:
        parts.keys[::3] = torch.inf
    cache, metadata = cache_for(spans, 64), AttentionMetadata.of([span._replace(queries=1) for span in spans], GPU)
    kernels.store_rows(parts.keys.to(GPU), AttentionMetadata.of(spans, GPU), cache)
    found = kernels.select_top_k(*(part[lasts].to(GPU) for part in parts), metadata, cache, 70).cpu()
    assert found[1].tolist() == [0, 1, 2] + [-1] * 67
    if is_broken:
        assert found[0, 0] >= 0 and (found[0].diff() > 0).all() and found[0, -1] < lengths[0]
    else:
        scores = index_scores(parts.queries[lasts], parts.keys[: lengths[0]], parts.weights[lasts])
        assert found[0].tolist() == best_positions(scores[0], 70)


@pytest.mark.parametrize("top_k", [None, 6])
def test_the_index_loss_is_a_kl(top_k):
    selection, parts = (
        top_k and random_selection([20], top_k),
        IndexerOutput(rand(20, 30), rand(20, 10), torch.randn(20, 3)),
    )
    queries, entries, parts64, ours = rand(20, 120), rand(20, 80), exact(*parts), IndexerOutput(*there(*parts))
    layers, metadata = (
        [AttentionTarget(queries.to(GPU), entries.to(GPU), GQA)],
        AttentionMetadata.of(spans_for([20]), GPU),
    )
    (loss := kernels.index_loss(ours, layers, metadata, *there(selection))).backward()
    log_q = (index_scores(*parts64) / 30**0.5).masked_fill(~allowed(20, selection), -1e9).log_softmax(-1)
    p = attention_weights(queries.double(), entries.double(), GQA, selection)[0].mean(0)
    (expected := (p.xlogy(p) - p * log_q).sum()).backward()
    assert_close(BF16, (loss, expected), *((own.grad, theirs.grad) for own, theirs in zip(ours, parts64, strict=True)))


def routed(scores, bias, routing, forced=None):
    held = None if bias is None else RouterBias({"b": len(bias)})
    if held:
        held.allocate(Role.FORWARD, GPU)
        held.load({"b": torch.tensor(bias)})
    routes, weights = kernels.route(torch.tensor(scores).logit().to(GPU), held, routing, *there(forced))
    return routes.tolist(), pytest.approx(weights.flatten().tolist(), rel=1e-5)


def test_the_router_on_paper():
    assert routed([[0.8, 0.2, 0.6, 0.5]], [0, 0.7, 0, 0], Routing(2, 1, 1, True, 2.5)) == ([[1, 0]], [0.5, 2.0])
    assert routed([[0.9, 0.1, 0.1, 0.6, 0.2, 0.5]], [0.0] * 6, Routing(2, 2, 1, False, 1)) == ([[3, 5]], [0.6, 0.5])
    forced = torch.tensor([[-1, -1], [19, 3]], dtype=torch.int32)
    assert routed([[0.5] * 20] * 2, None, Routing(2, 1, 1, False, 1), forced) == ([[0, 1], [19, 3]], [0.05] * 4)
    assert routed([[torch.nan] * 6], [0.0] * 6, Routing(3, 3, 2, True, 1))[0] == [[0, 1, 2]]


def experts_of(values):
    experts = Experts({"w": values.shape[:2].numel()}, values.shape[2], len(values))
    experts.allocate(Role.TRAINED, GPU)
    experts.load({"w": values.flatten(0, 1)})
    return experts


@pytest.mark.parametrize(
    ("small", "large"), [((1, 5, 7, 3), (3, 256, 64, 48)), ((110, 3, 40, 70), (2500, 8, 768, 200))]
)
def test_grouped_linear_and_mix_and_their_gradients_and_a_token_alone(sized, small, large):
    rows, count, n, k = sized(small, large)
    x, w, weights, groups = rand(rows, k), rand(count, n, k), torch.rand(rows, 2), torch.randint(count, (rows, 2))
    residual, dy, (x64, w64, weights64) = torch.randn(rows, n), torch.randn(rows, n), exact(x, w, weights)
    each = torch.einsum("rk,enk->ren", x64, w64).gather(1, groups[:, :, None].expand(-1, -1, n))
    (expected := residual + (each * weights64[:, :, None]).sum(1)).backward(dy.double())
    experts, (x, weights, groups) = experts_of(w), there(x, weights, groups.int())
    outputs = kernels.grouped_linear(x, experts.stack, groups)
    (out := kernels.mix(outputs, weights, residual.to(GPU))).backward(dy.to(GPU))
    assert_close(
        BF16,
        (out, expected),
        (x.grad, x64.grad),
        (experts.master.grad.view_as(w), w64.grad),
        (weights.grad, weights64.grad),
    )
    once, last = experts.master.grad.clone(), kernels.grouped_linear(x[-1:], experts.stack, groups[-1:])
    assert last.equal(outputs[-2:])
    last.backward(torch.ones_like(last))
    added = groups[-1].cpu().bincount(minlength=count)[:, None, None] * x64[-1].detach().expand_as(w)
    assert_close(FP32, (experts.master.grad.view_as(w), once.cpu().view_as(w) + added))


def test_every_tile_of_the_grouped_product_gives_the_same_bits(sized, monkeypatch):
    from temper.kernels.gpu import grouped

    rows, n, k = sized((70, 70, 40), (900, 520, 1008))
    x, w, low, up = there(rand(rows, k), rand(5, n, k), rand(2 * rows, 24), rand(5, n, 24))
    grouping = kernels.on(x).group_rows(torch.tensor([1, 1, 1, 3]).int()[torch.randint(4, (rows, 2))].to(GPU), x, 5)
    found = []
    for tiling in grouped.usable_tiles(GPU):
        monkeypatch.setattr(grouped, "_tiling", lambda *_, tiling=tiling: tiling)
        found.append(grouped.grouped_linear(x, grouping, w, n, k, low, up))
    assert all(one.equal(found[0]) for one in found)


def test_rows_are_grouped_by_a_stable_sort(sized):
    ids, ops = torch.randint(1, sized(3, 255), (sized(1100, 40_000), 2), dtype=torch.int32), kernels.backend_for(GPU)
    matrices, x = int(ids.max()) + 2, rand(4 * len(ids), 1).to(GPU)
    for given, count, owners in ((ids.to(GPU), matrices, ids.flatten()), (None, 2, torch.arange(len(x)) % 2)):
        _, order, firsts = ops.group_rows(given, x, count)
        assert order.tolist() == owners.argsort(stable=True).tolist()
        assert firsts.tolist() == [0, *owners.bincount(minlength=count).cumsum(0).tolist()]


def test_an_adapter_on_experts_is_added_before_rounding_and_has_gradients(sized):
    rows, n, k, rank = sized((40, 37, 20, 3), (2500, 768, 200, 16))
    x, groups, dy = rand(rows, k), torch.randint(3, (rows, 2)), rand(2 * rows, n)
    matrices = rand(3, n, k), rand(3, rank, k), 2e-4 * rand(3, n, rank)
    (w64, down64, up64), (base, down, up) = exact(*matrices), map(experts_of, matrices)
    plain, expected = (
        torch.einsum("rk,enk->ren", x.double(), w)[torch.arange(rows)[:, None], groups].flatten(0, 1)
        for w in (w64, w64 + up64 @ down64)
    )
    expected.backward(dy.double())
    (out := kernels.grouped_linear(x.to(GPU), base.stack, groups.int().to(GPU), Adapter(down, up))).backward(dy.to(GPU))
    assert 10 * (out.cpu() != expected.bfloat16()).sum() < (plain.bfloat16() != expected.bfloat16()).sum()
    assert_close(BF16, (down.master.grad, down64.grad.flatten(0, 1)), (up.master.grad, up64.grad.flatten(0, 1)))


def test_a_weight_that_fsdp_has_gathered_is_read_where_it_lies():
    experts, values = Experts({"w": 12}, 5, 3), rand(12, 5).to(GPU)
    experts.allocate_for_sharding(Role.FROZEN, GPU)
    experts.master = torch.nn.Parameter(values)
    assert experts.packed().data_ptr() == values.data_ptr() and experts.packed().equal(values.view(3, 4, 5))


def test_log_probs_entropies_and_their_gradient(sized):
    rows, vocab = sized((3, 1001), (1100, 50_257))
    x, w, tokens, dy = rand(rows, 16), rand(vocab, 16), torch.randint(vocab, (rows,)), torch.randn(rows)
    head, (x64, w64), [x] = weight(w, GPU), exact(x, w), there(x)
    logprobs, entropies = kernels.token_logprobs(x, head, tokens.int().to(GPU), 0.7, [None] * rows)
    logprobs.backward(dy.to(GPU))
    every = (x64 @ w64.T / 0.7).log_softmax(1)
    (expected := every.gather(1, tokens[:, None])[:, 0]).backward(dy.double())
    assert_close(FP32, (logprobs, expected), (entropies, -(every.exp() * every).sum(1)))
    assert_close(BF16, (x.grad, x64.grad), (head.master.grad, w64.grad))


def test_sampling_inverts_the_distribution_across_blocks():
    logits = torch.full((7, 20_000), -torch.inf)
    logits[:, [5, 9000, 9001, 17_000]] = torch.tensor([0.2, 0.3, 0.3, 0.2]).log()
    logits[6, 12_000] = torch.nan
    temperatures, uniforms = torch.tensor([1.0] * 5 + [0, 1]), torch.tensor([0, 0.21, 0.6, 0.81, 1, 0.9, 0.5]).double()
    tokens, logprobs = kernels.backend_for(GPU).sample(logits.to(GPU), temperatures.to(GPU), uniforms.to(GPU))
    assert tokens.tolist()[:6] == [5, 9000, 9001, 17_000, 17_000, 9000] and 0 <= tokens[6] < 20_000
    assert_close(FP32, (logprobs[:6].exp(), torch.tensor([0.2, 0.3, 0.3, 0.2, 0.2, 0.3])))
    assert logprobs[6].isnan()


def test_a_softmax_over_several_blocks_is_torchs_and_the_sampler_gets_the_trainers_bits(sized):
    (rows, vocab), ops = sized((3, 8301), (40, 151_936)), kernels.backend_for(GPU)
    logits, temperatures, uniforms, dy = 4 * torch.randn(rows, vocab), 0.5 + torch.rand(rows), *torch.rand(2, rows)
    logits[1, :5000] = -torch.inf
    inputs, entropies, normalizers = there(logits, temperatures), *there(torch.empty(rows), torch.empty(rows, 2))
    with torch.no_grad():
        alone = [ops.sample(*(one[n : n + 1] for one in (*inputs, uniforms.double().to(GPU)))) for n in range(rows)]
        tokens, logprobs = map(torch.cat, zip(*alone, strict=True))
        assert ops.log_softmax(*inputs, tokens, entropies, normalizers).equal(logprobs)
        dlogits = ops.log_softmax_backward(dy.to(GPU), *inputs, tokens, normalizers)
    (exact_logits,) = exact(logits)
    every = (exact_logits / temperatures[:, None]).log_softmax(1)
    (expected := every[range(rows), tokens.cpu()]).backward(dy.double())
    assert tokens.tolist() == (every.exp().cumsum(1) <= uniforms[:, None]).sum(1).tolist()
    assert_close(1e-5, (logprobs, expected), (entropies, torch.special.entr(every.exp()).sum(1)))
    assert_close(BF16, (dlogits, exact_logits.grad))


def test_truncation_is_top_k_and_then_top_p_and_ties_go_to_the_lower_id():
    logits = torch.tensor([[0.15, 0.5, 0.05, 0.3]] * 4 + [[0.25] * 4, [torch.nan, 0.5, 0.25, 0.25]]).log().to(GPU)
    temperatures, top_p = torch.tensor([1.0, 1, 1, 0, 1, 1]), torch.tensor([0.75, 1, 0.6, 0.1, 0.5, 0.1])
    kernels.on(logits).truncate(
        logits, *(one.to(GPU) for one in (temperatures, top_p, torch.tensor([0, 3, 2, 0, 0, 0]).int()))
    )
    kept = [[0, 1, 0, 1], [1, 1, 0, 1], [0, 1, 0, 0], [1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1]]
    assert (logits != -torch.inf).int().tolist() == kept


@pytest.mark.parametrize("vocab", [50, 4500])
def test_truncation_keeps_the_set_that_a_stable_sort_gives(sized, vocab):
    vocab = sized(vocab, 34 * vocab)
    cases = [(1, 0.9, 0), (0.3, 0.999, 0), (2, 0.2, 0), (1, 1, 7), (1.5, 0.8, 40), (1, 0.95, vocab - 1), (1, 1e-9, 0)]
    cases += [(1, 0.9501, 0), (1, 1, vocab - 3), (0.1, 0.99, 0)]
    logits = 5 * torch.randn(len(cases), vocab)
    logits[7], logits[8, 3:] = 0, logits[8, 3:] - 99  # Nearly all tokens are in one bin.
    logits[2:5], logits[5, 20:] = logits[2:5].round() - 9, -torch.inf  # Ties, and fewer tokens than k.
    temperatures, top_p, top_k = (torch.tensor(column) for column in zip(*cases, strict=True))
    ordered, ids = (logits.double() / temperatures[:, None]).sort(descending=True, stable=True)
    p = ordered.masked_fill(torch.arange(vocab) >= top_k.where(top_k > 0, vocab)[:, None], -torch.inf).softmax(1)
    is_kept = (p > 0) & ((p.cumsum(1) - p < top_p[:, None]) | (top_p == 1)[:, None])
    expected = logits.where(torch.empty_like(is_kept).scatter_(1, ids, is_kept), -torch.inf)
    kernels.backend_for(GPU).truncate(cut := logits.to(GPU), temperatures.to(GPU), top_p.to(GPU), top_k.int().to(GPU))
    assert cut.cpu().equal(expected)


def test_zlib_reads_the_sets_that_the_kernel_packs(sized):
    check_packed_sets(GPU, sized(5001, 151_936))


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
