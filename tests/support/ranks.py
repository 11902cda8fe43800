"""Trains a recipe's trainer on given episodes, alone or as one of several processes."""

import math
import os
import pickle
import subprocess
import sys
from datetime import timedelta
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from temper import kernels
from temper.parallel.mesh import Mesh, join_ranks
from temper.parallel.ranks import Shard, is_sharded, local
from temper.run.build.trainers import open_rank
from temper.train.data_parallel import split_episodes
from temper.train.fsdp import shard_rows
from temper.train.optimizer import Optimizer


def train(recipe, episodes, restore=None, save=None, export=None):
    """One step. Gives this rank's pieces of each optimizer's last gradient, and of the state afterwards."""
    gradients, real = {}, Optimizer._take_grad

    def noting(optimizer, parameter):
        [(name, group)] = [(name, group) for name, group in optimizer._groups.items() if group.parameter is parameter]
        start = shard_rows(parameter, group.ranks).start if is_sharded(parameter) else None
        grad = real(optimizer, parameter)
        gradients[f"{optimizer._owner}/{name}"] = start, 0, grad.to("cpu", copy=True)
        return grad

    mesh = _mesh(recipe.parallel.degrees) if dist.is_initialized() else Mesh()
    shares = list(split_episodes(episodes, mesh.world.size // mesh.sequence.size))
    episodes = shares[mesh.world.rank // mesh.sequence.size]
    segments = [segment for episode in episodes for segment in episode.segments]
    with open_rank(recipe, mesh) as trainer:
        if restore:
            trainer.restore(restore)
        result = {"before": _copied(trainer.state()), "logprobs": trainer.logprobs(segments)}
        with patch.object(Optimizer, "_take_grad", noting):
            result["metrics"] = trainer.step(episodes, 1)
        if save:
            assert trainer.snapshot(math.inf)
            trainer.save(save)
        if export:
            result["exported"] = export_in_small_files(trainer, export)
        weights = trainer.actor.model.weights()
        result["later"] = trainer.logprobs(segments)
        result["resident"] = sum(one.nbytes for w in weights for one in w.cached_tensors())
        result["resident"] += sum(one.nbytes for one in trainer.actor.model.parameters() if not is_sharded(one))
        frozen = [w for w in weights if w.master is not None and not w.master.requires_grad]
        result["frozen"] = {w.name: (local(w.master).nbytes, w.shape, w.is_quantized) for w in frozen}
        return result | {"gradients": gradients, "after": _copied(trainer.state())}


@cache
def _mesh(degrees):
    return Mesh.create(degrees, kernels.find_device())


def export_in_small_files(trainer, folder):
    with patch("temper.models.tensors.SHARD_BYTES", 60_000):
        return trainer.export(folder)


def _copied(state):
    shards = {name: one if isinstance(one, Shard) else Shard(one, None) for name, one in state.items()}
    return {name: (start, dim, tensor.to("cpu", copy=True)) for name, (tensor, start, dim) in shards.items()}


def joined(results, key):
    """Whole tensors, from each rank's pieces."""
    whole = {}
    for name, (start, dim, first) in results[0][key].items():
        parts = [part for _, _, part in sorted((result[key][name] for result in results), key=lambda own: own[0] or 0)]
        assert start is not None or all(part.equal(first) for part in parts), name
        whole[name] = first if start is None else torch.cat(parts, dim)
    return whole


def train_on_ranks(jobs, size, folder):
    """`jobs` has `train`'s arguments by name. Gives each one's results, by rank."""
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    command = [sys.executable, "-m", __name__, str(folder), str(size)]
    options = {
        "cwd": Path(__file__).parents[2],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TEMPER_THREADS": "1"},
    }
    processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(size)]
    try:
        assert [process.wait(200) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    results = [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(size)]
    return {name: [own[name] for own in results] for name in jobs}


if __name__ == "__main__":
    folder, size, rank = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    if os.environ.get("TEMPER_DEVICE") == "cuda":  # Each rank sees one GPU, as under Ray.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")[rank]
    join_ranks(dist.FileStore(str(folder / "meeting"), size), rank, size, kernels.find_device(), timedelta(seconds=120))
    jobs = pickle.loads((folder / "jobs").read_bytes())
    results = {name: train(**job) for name, job in jobs.items()}
    (folder / f"rank-{rank}").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()
