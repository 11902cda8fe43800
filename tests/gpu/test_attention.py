"""Attention and the indexer in Triton against torch in fp64, and their invariance to the batch."""

import pytest
import torch
from torch.nn import functional

from temper import kernels
from temper.kernels import (
    AttentionMetadata,
    AttentionShape,
    AttentionTarget,
    Heads,
    IndexerOutput,
    Span,
)
from tests.kernels.test_attention import check_chunks, check_gradients
from tests.kernels.test_sparse import (
    allowed,
    attention_weights,
    best_positions,
    index_scores,
    random_selection,
    whole_numbers,
)
from tests.support.gpu_kernels import assert_close, cache_for, cuts, there
from tests.support.kernels import BF16, exact, rand, spans_for
from tests.support.models import GPU

GQA, MLA = AttentionShape(6, 2, 20, 20, False, 0.2), AttentionShape(20, 1, 40, 32, True, 0.1)
QWEN, GLM = AttentionShape(16, 8, 128, 128, False, 0.09), AttentionShape(64, 1, 576, 512, True, 0.06)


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
