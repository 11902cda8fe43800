"""A policy step, from forward pass to updated weights: Temper against transformers, in time and in peak memory.

The peer has fp32 masters, micro-batches sorted by length, `logits_to_keep` and fused AdamW, and counts with the faster
of bf16 autocast and fp32. Each side and case has a process of its own. Ends with one line of JSON whose `ratio` is the
peer's time over Temper's, on batches from the demo.
"""

import argparse
import json
import multiprocessing
import random
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from peers import processes

HERE = Path(__file__).resolve().parent
BATCH, LONG, MICRO_BATCH = 32, 2048, 2048


def demo_batches(model, count):
    """The demo's prompts, with the model's own replies."""
    from temper import api

    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, HERE.parent / "examples/records/make_data.py", scratch], check=True)
        prompts, replies = Path(scratch, "train.jsonl"), Path(scratch, "replies.jsonl")
        prompts.write_text("".join(prompts.read_text().splitlines(True)[: count * BATCH]))
        api.generate(model, prompts, replies, max_new_tokens=16, device="cpu")
        rows = list(map(json.loads, replies.read_text().splitlines()))
    rows = [{"tokens": row["prompt_ids"] + row["output_ids"], "actions": len(row["output_ids"])} for row in rows]
    return [rows[at : at + BATCH] for at in range(0, len(rows), BATCH)]


def long_batches(model, count, sequences):
    """Random tokens, the second half of them actions."""
    from temper.api.loading import open_model

    rng, vocabulary = random.Random(0), range(open_model(model).config.vocab_size)
    return [
        [{"tokens": rng.choices(vocabulary, k=LONG), "actions": LONG // 2} for _ in range(sequences)]
        for _ in range(count)
    ]


def time_temper(name, batches):
    from workloads.matmuls import training_seconds

    from temper import kernels
    from temper.api.loading import load_model, open_model
    from temper.episode import Segment
    from temper.train.actor import Actor
    from temper.train.config import TrainerConfig
    from temper.train.optimizer import Optimizer, OptimizerConfig

    model = load_model(open_model(name), kernels.Role.TRAINED, kernels.CPU)
    actor, seconds = Actor(model, TrainerConfig(micro_batch_tokens=MICRO_BATCH), 1.0), []
    optimizer = Optimizer("actor", actor.holding.trained(1e-6), OptimizerConfig())
    for rows in batches:
        masks = [[False] * (len(row["tokens"]) - row["actions"]) + [True] * row["actions"] for row in rows]
        with kernels.core():
            start = time.perf_counter()
            batch = actor.pack([Segment(row["tokens"], mask) for row, mask in zip(rows, masks, strict=True)])
            actor.score(batch, lambda logprobs, _: -logprobs)
            optimizer.step(1.0)
            actor.holding.refresh()
            seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": seconds,
        "peak_bytes": peak,
        "matmuls_s": training_seconds(model, batch.computed_tokens, batch.actions),
    }


def in_a_process(function, *arguments):
    """So that its threads and its memory are gone before the next side starts."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def time_transformers(model, batches, *, autocast):
    job = {"model": model, "batches": batches, "autocast": autocast, "micro_batch_tokens": MICRO_BATCH}
    command = [sys.executable, HERE / "peers/transformers_train.py"]
    return processes.run_job(f"transformers, autocast {autocast}", command, job, processes.allocator_variables())


def compare(model, batches, precisions):
    sides = {"temper": in_a_process(time_temper, model, batches)}
    sides |= {name: time_transformers(model, batches, autocast=name == "autocast") for name in precisions}
    result = {
        name: {"step_s": round(median(side["seconds"][1:]), 2), "peak_gb": round(side["peak_bytes"] / 1e9, 2)}
        for name, side in sides.items()
    }
    own, best = result["temper"]["step_s"], min(result[name]["step_s"] for name in precisions)
    result |= {"share_of_limit": round(sides["temper"]["matmuls_s"] / own, 2), "ratio": round(best / own, 2)}
    print(result, file=sys.stderr)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repetitions", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--sequences", type=int, default=2, help="in a long batch")
    # Emulated, bf16 is many times slower than fp32.
    worthwhile = ["autocast", "fp32"] if processes.multiplies_bf16() else ["fp32"]
    parser.add_argument("--precisions", nargs="+", choices=["autocast", "fp32"], default=worthwhile)
    options = parser.parse_args()
    model, count = options.model, options.repetitions + 1
    cases = {
        "demo": compare(model, in_a_process(demo_batches, model, count), options.precisions),
        "long": compare(model, in_a_process(long_batches, model, count, options.sequences), options.precisions),
    }
    print(
        json.dumps(
            {"machine": processes.describe_machine(), "model": model, "cases": cases, "ratio": cases["demo"]["ratio"]}
        )
    )


if __name__ == "__main__":
    main()
