"""The host's part of a decoding step with top-p, without a GPU. `ratio` is the goal of 1 ms over the mean step.

This is the real engine with overlapped steps, on a CPU, and with the device's work taken out. A graph copies its
inputs and runs no layer. The LM head and the sampler's kernels return results that were made beforehand, in which
a top-p set has 20 of Qwen3's 151,936 tokens. The embedding and the last norm run, at a width of 16. So the time leaves
out what CUDA and Triton take to launch a graph, the kernels around it and torch's small operations.

Each sequence that ends is replaced, and the steps that prefill its successor are not timed.
"""

import argparse
import json
import random
import statistics
import time
from contextlib import ExitStack
from functools import cache
from unittest import mock

import torch
from peers import processes

from temper import kernels
from temper.engine.base import EngineConfig
from temper.engine.core import Engine
from temper.generation import Request, Sampling
from temper.kernels import Role, cpu
from temper.models.decoder import LanguageModel
from temper.models.families import parse_config

VOCAB, SET_SIZE, GOAL_MS = 151_936, 20, 1.0
SHAPE = {"model_type": "llama", "vocab_size": VOCAB, "num_hidden_layers": 1, "max_position_embeddings": 1 << 17}
SHAPE |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "tie_word_embeddings": True}


def without_device_work(model, sequences):
    logits = torch.full((sequences, VOCAB), -torch.inf).scatter_(1, torch.randint(VOCAB, (sequences, SET_SIZE)), 0)

    def made(whole):
        first = cache(lambda count: whole[:count])
        return lambda rows, *_: first(rows.shape[0])

    stack, tokens, logprobs = ExitStack(), made(logits.argmax(1).int()), made(-torch.rand(sequences))
    for owner, name, stand_in in [
        (model, "forward_layers", lambda x, *_, **__: x),
        (cpu.GraphRecorder, "most_rows", 1 << 20),
        (kernels, "logits", made(logits)),
        (cpu, "truncate", lambda *_: None),
        (cpu, "sample", lambda rows, *_: (tokens(rows), logprobs(rows))),
        (cpu, "pack_sets", made(cpu.pack_sets(logits))),
    ]:
        stack.enter_context(mock.patch.object(owner, name, stand_in))
    return stack


def step_times(engine, options):
    """Milliseconds of this thread's time. Lengths are spread, so that as many pages fill in each step."""
    draw, sampling, times = random.Random(0), Sampling(top_p=0.95), []

    def add(count):
        for _ in range(count):
            prompt = draw.choices(range(VOCAB), k=options.context + draw.randrange(kernels.PAGE_TOKENS))
            engine.add(Request(prompt, draw.randrange(1, 4096), sampling, draw.getrandbits(63), frozenset({VOCAB})))

    add(options.sequences)
    while len(times) < options.steps:
        running = engine.scheduler.running
        decodes = len(running) == options.sequences and all(sequence.output.tokens for sequence in running)
        start = time.thread_time()
        ended = engine.step()
        times += [1e3 * (time.thread_time() - start)] * decodes
        add(len(ended))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--context", type=int, nargs="+", default=[1024, 8192], help="the prompts' lengths")
    parser.add_argument("--steps", type=int, default=1000)
    options, results = parser.parse_args(), {}
    model = LanguageModel(parse_config(SHAPE, "the benchmark")).allocate(Role.FORWARD, kernels.CPU)
    kernels.set_threads(1)
    with kernels.core(), without_device_work(model, options.sequences):
        for context in options.context:
            room = options.sequences * (context + options.steps + 4096)
            config = EngineConfig(max_sequences=options.sequences, step_tokens=8192, cache_tokens=room)
            case = argparse.Namespace(**vars(options) | {"context": context})
            times = step_times(Engine(model, config, overlapped=True), case)
            deciles = statistics.quantiles(times, n=10)
            figures = {"mean_ms": statistics.mean(times), "p10_ms": deciles[0], "median_ms": deciles[4]}
            results[context] = {key: round(ms, 3) for key, ms in (figures | {"p90_ms": deciles[8]}).items()}
    ratio = GOAL_MS / max(result["mean_ms"] for result in results.values())
    print(json.dumps({"machine": processes.describe_machine(), "contexts": results, "ratio": round(ratio, 2)}))


if __name__ == "__main__":
    main()
