"""Eight distinct teachers with memory for two, against one teacher that stays in memory.

Both sides score the same batch, in turns. Only the teachers' scoring is timed: the rollout and the student's update
would hide the store. Ends with one line of JSON whose `ratio` is that of the median throughputs.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import psutil
import torch
from peers import processes
from safetensors.torch import save_file

from temper import kernels
from temper.episode import Segment
from temper.kernels import CPU
from temper.models.checkpoint import Checkpoint
from temper.run.build.models import open_model
from temper.train.config import TrainerConfig
from temper.train.packing import pack
from temper.train.spill import aligned
from temper.train.store import StoreBudgets, TieredStore
from temper.train.teachers import Teachers, teacher_bytes

TEACHERS, IN_MEMORY, MB = 8, 2, 1 << 20


def write_teacher(source: Path, parent: Path, seed: int) -> str:
    model, folder = open_model(source), parent / str(seed)
    folder.mkdir()
    shutil.copy(model.folder / "config.json", folder)
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: (tensor * (1 + 0.02 * torch.randn(tensor.shape[-1], generator=generator))).to(tensor.dtype)
        for name, tensor in model.tensors.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder.name


def peak_memory_since_last_call() -> int:
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    Path("/proc/self/clear_refs").write_text("5")
    return int(line.split()[1]) << 10


class Side:
    """Some teachers, a store, and the batch as the trainer packs it for them."""

    def __init__(self, checkpoints: dict[str, Checkpoint], store: TieredStore, segments: list[Segment]) -> None:
        names = list(checkpoints)
        parts = [names[number % len(names)] for number in range(len(segments))]
        self.teachers, self.store = Teachers(checkpoints, store, CPU), store
        self.batch = pack(segments, TrainerConfig().token_budget, CPU, partitions=parts)

    @kernels.core()
    def score(self) -> dict[str, float]:
        """Each step meets the teachers in the reverse of the last one's order, as in training."""
        self.batch = self.batch.reversed()
        peak_memory_since_last_call()
        read, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
        for output in self.teachers.forward(self.batch):
            output.logprobs(1.0)
        seconds, store = time.perf_counter() - start, self.store.metrics()
        return {
            "tokens_per_s": self.batch.computed_tokens / seconds,
            "wait_s": store["store/wait_s"],
            "fetched": store["store/from_disk"],
            "disk_read_mb": (psutil.Process().io_counters().read_bytes - read) / MB,
            "peak_mb": peak_memory_since_last_call() / MB,
        }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default that for temporary files")
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="in an episode; the last half are scored")
    parser.add_argument("--repetitions", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    args, rng = parse_arguments(), random.Random(0)
    model = open_model(args.model)
    _ = model.tensors  # Fetches them.
    size, mask = aligned(teacher_bytes(model.config)), [at >= args.tokens // 2 for at in range(args.tokens)]
    segments = [Segment(rng.choices(range(model.config.vocab_size), k=args.tokens), mask) for _ in range(args.episodes)]
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        with ProcessPoolExecutor(1, get_context("spawn")) as maker:  # So that its heap does not count.
            names = maker.map(partial(write_teacher, model.folder, folder), range(TEACHERS))
            checkpoints = {name: open_model(folder / name) for name in names}
        with (
            closing(TieredStore(StoreBudgets(size, 0, 0), folder, CPU)) as one,
            closing(TieredStore(StoreBudgets(IN_MEMORY * size, 0, TEACHERS * size), folder, CPU)) as eight,
        ):
            sides = {"resident": Side({"0": checkpoints["0"]}, one, segments)}
            alone = [sides["resident"].score() for _ in range(2)][-1]
            sides["stored"] = Side(checkpoints, eight, segments)
            first_steps = [sides["stored"].score() for _ in range(2)]  # These write the teachers to the disk.
            runs = {side: [] for side in sides}
            for _ in range(args.repetitions):
                for label, side in sides.items():
                    runs[label].append(side.score())
                    print(label, runs[label][-1], file=sys.stderr)
    if any(run["disk_read_mb"] < 0.99 * run["fetched"] * size / MB for run in runs["stored"]):
        sys.exit(
            f"The teachers did not come from a disk, but from the page cache or the memory behind {folder.parent}."
        )
    rates = {label: median(run["tokens_per_s"] for run in own) for label, own in runs.items()}
    memory = {
        "budget_mb": IN_MEMORY * size / MB,
        # Both from before the sides take turns, since the resident one's larger micro-batches then grow the heap.
        "added_peak_while_loading_mb": first_steps[0]["peak_mb"] - alone["peak_mb"],
        "added_peak_mb": first_steps[1]["peak_mb"] - alone["peak_mb"],
    }
    result = {"machine": processes.describe_machine(), "first_steps": first_steps, "runs": runs, "tokens_per_s": rates}
    print(json.dumps(result | memory | {"ratio": rates["stored"] / rates["resident"]}))


if __name__ == "__main__":
    main()
