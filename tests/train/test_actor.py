import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from temper import kernels
from temper.episode import Segment
from temper.train.loss import sft_loss
from temper.train.trainer import forward_backward
from tests.support.models import (
    CPU,
    VOCAB,
    gradients,
    make_actor,
    random_tokens,
    reference,
    relative_error,
    text_segment,
)


def segments(seed=0):
    """Several turns each, with shared openings."""
    rng, stem, made = random.Random(seed), random_tokens(20, seed), []
    for n in range(6):
        tokens = stem[: rng.randint(1, 20)] + random_tokens(rng.randint(2, 40), seed + n)
        made.append(Segment(tokens, [False, *(rng.random() < 0.4 for _ in tokens[2:]), True]))
    return made


def gradient(folder, batch, **config):
    actor = make_actor(folder, **config)
    forward_backward(actor, actor.pack(batch), sft_loss)
    return gradients(actor.model)


def flat(parts):
    return torch.cat([parts[name].flatten() for name in sorted(parts)])


def test_the_gradient_is_that_of_transformers_token_mean(tiny):
    model, batch = reference(tiny), segments()
    for segment in batch:
        ids = torch.tensor([segment.tokens])
        labels = ids.masked_fill(~torch.tensor([segment.action_mask]), -100)
        model(ids, labels=labels, num_items_in_batch=sum(one.actions for one in batch)).loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert relative_error(flat(gradient(tiny, batch)), flat(expected)) < 0.03


@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from([1, 40, 90]))
def test_the_gradient_does_not_depend_on_the_split(tiny, seed, budget):
    whole, split = gradient(tiny, segments(seed)), gradient(tiny, segments(seed), micro_batch_tokens=budget)
    assert relative_error(flat(split), flat(whole)) < 0.01


@pytest.mark.parametrize("budget", [1, 100])
def test_the_loss_is_a_mean_over_tokens_and_not_over_sequences(tiny, budget):
    actor, sizes = make_actor(tiny, micro_batch_tokens=budget), torch.tensor([1.0, 3, 3, 3], requires_grad=True)
    batch = actor.pack([text_segment([1, 2]), text_segment([3, 4, 5, 6])])
    assert forward_backward(actor, batch, lambda micro, _: sizes[micro.actions]).losses.mean() == 2.5
    assert sizes.grad.tolist() == [0.25] * 4


def test_activation_checkpointing_changes_no_bit(tiny):
    plain, recomputed = (gradient(tiny, segments(), activation_checkpointing=on) for on in (False, True))
    assert flat(plain).equal(flat(recomputed))


def test_rows_without_actions_change_nothing(tiny):
    masked = Segment([5, 6, 7], [False] * 3)
    assert not flat(gradient(tiny, [masked])).any()
    assert flat(gradient(tiny, [masked, *segments()])).equal(flat(gradient(tiny, segments())))


def test_only_the_logits_that_fit_are_kept_for_the_backward_pass_and_no_bit_depends_on_it(tiny, monkeypatch):
    rows, linear = [], kernels.cpu.linear

    def noting(x, packed, width, *rest):
        rows.extend([len(x)] * (width == VOCAB))
        return linear(x, packed, width, *rest)

    monkeypatch.setattr(kernels.cpu, "linear", noting)
    chunk, grads = kernels.backend_for(CPU).HEAD_ROWS, []
    for room, recomputed in [(0, 1000), (2 * chunk + 1, 1000 - 2 * chunk), (1000, 0)]:
        monkeypatch.setattr("temper.kernels.cpu.KEPT_LOGIT_BYTES", 4 * VOCAB * room)
        rows.clear()
        grads.append(flat(gradient(tiny, [text_segment(random_tokens(1001))])))
        assert (max(rows), sum(rows)) == (chunk, 1000 + recomputed) and grads[-1].equal(grads[0])


def test_autograd_delivers_the_gradients_and_torchs_optimizers_move_the_model(tiny):
    actor, batch = make_actor(tiny), segments()
    parameters, (micro,) = list(actor.model.parameters()), actor.pack(batch).micro_batches
    before = actor.forward(micro).logprobs
    grads = torch.autograd.grad(-before.mean(), parameters)
    assert all(one.grad is None for one in parameters)
    forward_backward(actor, actor.pack(batch), sft_loss)
    assert all(one.grad.equal(grad) and grad.any() for one, grad in zip(parameters, grads, strict=True))
    torch.optim.AdamW(parameters, lr=1e-3).step()
    fresh = make_actor(tiny)
    fresh.model.update(actor.model.masters())
    assert actor.logprobs(batch).equal(fresh.logprobs(batch)) and actor.logprobs(batch).mean() > before.mean()
