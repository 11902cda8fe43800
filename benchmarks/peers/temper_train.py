"""Temper's side of the training benchmark, with the time of its matmuls alone right after each step."""

import resource
import time

from serving_turns import serve
from workloads.matmuls import training_seconds

from temper import kernels
from temper.api.loading import load_model, open_model
from temper.episode import Segment
from temper.train.actor import Actor
from temper.train.config import TrainerConfig
from temper.train.optimizer import Optimizer, OptimizerConfig


def load(model, micro_batch_tokens):
    model = load_model(open_model(model), kernels.Role.TRAINED, kernels.CPU)
    actor = Actor(model, TrainerConfig(micro_batch_tokens=micro_batch_tokens), 1.0)
    optimizer = Optimizer("actor", actor.holding.trained(1e-6), OptimizerConfig())

    def time_step(rows):
        masks = [[False] * (len(row["tokens"]) - row["actions"]) + [True] * row["actions"] for row in rows]
        with kernels.core():
            start = time.perf_counter()
            batch = actor.pack([Segment(row["tokens"], mask) for row, mask in zip(rows, masks, strict=True)])
            actor.score(batch, lambda logprobs, _: -logprobs)
            optimizer.step(1.0)
            actor.holding.refresh()
            seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        least = training_seconds(model, batch.computed_tokens, batch.actions)
        return {"seconds": seconds, "peak_bytes": peak, "matmuls_s": least}

    return time_step


if __name__ == "__main__":
    serve(load)
