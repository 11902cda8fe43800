"""Rollout and a training step against inexact peers. The sides take turns, and a ratio above 1 favours Temper."""

import itertools
import time
from functools import cache, partial

import torch

from benchmarks.gpu_check.compiled_qwen3 import CompiledQwen3
from benchmarks.gpu_check.models import FULL, ours, prompts, theirs
from benchmarks.gpu_check.training import own_step, peers_step
from benchmarks.peers.spread import in_turn, spread
from temper import kernels
from temper.engine.base import EngineConfig
from temper.engine.core import Engine
from temper.generation import Request, Sampling
from temper.kernels import Role


def race(sides, tokens, rounds):
    """Each side's tokens a second. A side takes the round's number. Round 0 compiles, and is not counted."""
    rates = {name: [] for name in sides}
    for number in range(rounds + 1):
        for name in in_turn(sides, number):
            torch.cuda.synchronize()
            start = time.perf_counter()
            sides[name](number)
            torch.cuda.synchronize()
            rates[name] += [tokens / (time.perf_counter() - start)] * (number > 0)
    own, *others = rates.values()
    ratios = {"ratio": spread(a / b for a, b in zip(own, others[0], strict=True))} if rounds and others else {}
    return {name: round(spread(one)["median"]) for name, one in rates.items() if one} | ratios


def own_rollout(model, device, sizes):
    most = max(sizes.sequences)
    room = max(most * (sizes.prompt + sizes.new + 2 * kernels.PAGE_TOKENS), 2 * sum(sizes.contexts))
    config = EngineConfig(max_sequences=most, step_tokens=4096, cache_tokens=room)
    engine, made = Engine(ours(model, device, Role.FORWARD), config), itertools.count()

    def side(count, length, top_p=1.0):
        """Each round has new prompts, but a long one is used again, so that it is not prefilled."""
        seeds = [next(made) if length == sizes.prompt else "long" for _ in range(sizes.rounds + 1)]
        by_round = [prompts(model, count, length, seed) for seed in seeds]

        def work(number):
            for seed, prompt in enumerate(by_round[number]):
                engine.add(Request(prompt, sizes.new, Sampling(top_p=top_p), seed))
            while engine.busy:
                engine.step()

        return work

    return side


def compiled_rollout(model, device, sizes):
    peer = CompiledQwen3.of(model, device, max(sizes.prompt, *sizes.contexts) + sizes.new)

    def side(count, length):
        cached = 0 if length == sizes.prompt else length - 1
        return peer.recorded(torch.tensor(prompts(model, count, length - cached, 0), device=device), cached, sizes.new)

    return side


def transformers_rollout(model, device, sizes):
    peer = theirs(model, device, torch.bfloat16)

    def side(count, length):
        ids = torch.tensor(prompts(model, count, length, 0), device=device)

        def work(number):
            new = sizes.new if number else 2
            settings = {"do_sample": True, "top_k": 0, "min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
            with torch.nn.attention.sdpa_kernel(_WITHOUT_CUDNN):
                peer.generate(ids, attention_mask=torch.ones_like(ids), **settings)

        return work

    return side


_WITHOUT_CUDNN = [
    getattr(torch.nn.attention.SDPBackend, name) for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
]
"""cuDNN would plan anew for each length."""


def rivals(model):
    """The model's rival in rollout and its rival in training, each with its name. Eight bits race Temper's own bf16."""
    if model.precision != "bf16":
        wide = model._replace(precision="bf16")
        return ("bf16", lambda _, *rest: own_rollout(wide, *rest)), ("bf16", lambda _, *rest: own_step(wide, *rest))
    is_qwen3 = model.shape["model_type"] == "qwen3"
    rollout = ("compiled torch", compiled_rollout) if is_qwen3 else ("transformers", transformers_rollout)
    return rollout, ("compiled transformers", peers_step)


def speed(model, device, sizes=FULL):
    """Names and measurements."""
    (roller, rollout), (trainer, step) = rivals(model)
    own, other = (cache(partial(make, model, device, sizes)) for make in (own_rollout, rollout))
    most, rows = max(sizes.sequences), prompts(model, 4, sizes.trained, "training")

    def rollouts(count, length):
        sides = {"temper": own()(count, length)}
        if length == sizes.prompt or rollout is not transformers_rollout:  # It would prefill a long prompt again.
            sides[roller] = other()(count, length)
        return race(sides, count * sizes.new, sizes.rounds)

    def top_p():
        sides = {"top-p": own()(most, sizes.prompt, 0.95), "without": own()(most, sizes.prompt)}
        return race(sides, most * sizes.new, sizes.rounds)

    def training():
        sides = {"temper": own_step(model, device, rows), trainer: step(model, device, rows)}
        return race(sides, len(rows) * sizes.trained, sizes.rounds)

    yield "model", lambda: {"type": model.shape["model_type"], "layers": model.shape["num_hidden_layers"]}
    for count in sizes.sequences:
        yield f"rollout of {count}", partial(rollouts, count, sizes.prompt)
    yield f"rollout of {most} with top-p", top_p
    for length in sizes.contexts:
        yield f"decoding after {length}", partial(rollouts, 1, length)
    own.cache_clear(), other.cache_clear()
    yield "training", training
