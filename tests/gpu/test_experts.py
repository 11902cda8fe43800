"""The router and the grouped products in Triton against torch in fp64."""

import pytest
import torch

from temper import kernels
from temper.kernels import (
    Adapter,
    Experts,
    Role,
    RouterBias,
    Routing,
)
from tests.support.gpu_kernels import FP32, assert_close, there
from tests.support.kernels import BF16, exact, rand
from tests.support.models import GPU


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
