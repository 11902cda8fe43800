"""Log-probs, sampling and top-p in Triton against torch in fp64."""

import pytest
import torch

from temper import kernels
from tests.engine.test_sampler import check_packed_sets
from tests.support.gpu_kernels import FP32, assert_close, there
from tests.support.kernels import BF16, exact, rand, weight
from tests.support.models import GPU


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
