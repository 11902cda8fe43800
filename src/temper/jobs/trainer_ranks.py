"""The trainer's forward pass, divided over this machine's devices as a cluster would divide it. It needs no Ray."""

import asyncio
import math
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from temper import kernels
from temper.engine.processes import RANK_TIMEOUT
from temper.engine.worker import ProcessWorker, rank_devices
from temper.episode import Segment
from temper.errors import InputError, JobError
from temper.jobs.row_hashes import RowHashes, row_hashes
from temper.kernels import Role
from temper.models.checkpoint import Checkpoint
from temper.models.decoder import Backbone, LanguageModel
from temper.models.files import BaseCheckpoint
from temper.parallel.config import Degrees, ParallelConfig
from temper.parallel.mesh import Mesh, join_ranks
from temper.parallel.rendezvous import Rendezvous
from temper.run.build.memory import check_fits
from temper.run.build.models import MAX_DEVICES, load_model, open_model
from temper.settings import validated
from temper.train.actor import Actor
from temper.train.config import TrainerConfig
from temper.train.data_parallel import split_segments
from temper.train.fsdp import shard_model


class TrainerLayout(NamedTuple):
    ranks: int = 1
    degrees: Degrees = Degrees()

    @classmethod
    def checked(cls, checkpoint: BaseCheckpoint, device: str, trainers: int | None, **degrees: int | None) -> Self:
        """By default there are as few ranks as the degrees need. An impossible layout is refused from the config."""
        wanted = validated(ParallelConfig, **degrees).degrees
        least = math.lcm(wanted.expert, wanted.context * wanted.tensor)
        if not 1 <= (ranks := least if trainers is None else trainers) <= MAX_DEVICES:
            raise InputError(f"trainers must be from 1 to {MAX_DEVICES:,}, not {ranks}")
        if ranks % least:
            raise InputError(f"these degrees need a multiple of {least} trainers, not {ranks}")
        if ranks > 1:
            if not isinstance(checkpoint, Checkpoint):
                raise InputError(f"{checkpoint.name} runs through transformers, so it cannot be divided")
            LanguageModel(checkpoint.config).check_divides(wanted)
        rank_devices(device, ranks)
        return cls(ranks, wanted)


class TrainerRanks:
    def __init__(self, workers: Sequence[ProcessWorker], degrees: Degrees) -> None:
        self._workers, self._group = workers, degrees.context * degrees.tensor

    async def logprobs(self, segments: Sequence[Segment]) -> list[float]:
        return list((await self._call_with_shares("logprobs", segments))[0])

    async def row_hashes(self, segments: Sequence[Segment]) -> list[RowHashes]:
        """Those of each rank."""
        return await self._call_with_shares("row_hashes", segments)

    async def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        calls = (worker.call(method, *own) for worker, own in zip(self._workers, arguments, strict=True))
        try:
            return await asyncio.gather(*calls)
        except JobError:  # A rank's death shows first as a broken connection in the others.
            await asyncio.gather(*(worker.call("ping") for worker in self._workers))
            raise

    async def _call_with_shares(self, method: str, segments: Sequence[Segment]) -> list[Any]:
        shares = split_segments(segments, len(self._workers) // self._group)
        return await self.call_each(method, [(share,) for share in shares for _ in range(self._group)])


@asynccontextmanager
async def open_ranks(
    checkpoint: BaseCheckpoint, layout: TrainerLayout, device: str, temperature: float, *, autograd: bool
) -> AsyncIterator[TrainerRanks]:
    """Starts a process for each rank. With `autograd`, their pass keeps all that a backward pass would need."""
    _ = checkpoint.base_tensors  # They are fetched and checked once, before any rank starts.
    with ExitStack() as stack:
        folder, workers = stack.enter_context(tempfile.TemporaryDirectory(prefix="temper-")), []
        for number in range(layout.ranks):
            workers.append(ProcessWorker(f"trainer rank {number}", max(1, kernels.threads() // layout.ranks)))
            stack.callback(workers[-1].stop)
        hosts = (partial(_Rank, str(one), autograd) for one in rank_devices(device, layout.ranks))
        await asyncio.gather(*(worker.start(host) for worker, host in zip(workers, hosts, strict=True)))
        ranks, rendezvous = TrainerRanks(workers, layout.degrees), Rendezvous.listen(ProcessWorker.address, folder)
        assert isinstance(checkpoint, Checkpoint)
        model = checkpoint.name, checkpoint.config.precision
        await ranks.call_each("load", [(*model, temperature, rendezvous, n, layout) for n in range(layout.ranks)])
        yield ranks


class _Rank:
    """The inside of one process."""

    def __init__(self, device: str, autograd: bool) -> None:
        self._device, self._autograd = kernels.find_device(device), autograd

    async def ping(self) -> None:
        pass

    @kernels.core()
    def load(
        self, name: str, precision: str, temperature: float, rendezvous: Rendezvous, rank: int, layout: TrainerLayout
    ) -> None:
        checkpoint, device, timeout = open_model(name, precision), self._device, timedelta(seconds=RANK_TIMEOUT)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        join_ranks(rendezvous.open_store(rank, layout.ranks, timeout), rank, layout.ranks, device, timeout)
        mesh = Mesh.create(layout.degrees, device, timeout)
        if checkpoint.adapter:  # It stays apart from its base, as in an engine. The model is divided, but not sharded.
            model = load_model(checkpoint, Role.FORWARD, device, mesh=mesh)
        else:
            model, free = LanguageModel(checkpoint.config), kernels.free_memory(device)
            free = free if device.type == "cuda" else mesh.world.share_of_node(free)
            shard = {"shards": (4 if self._autograd else 2) * model.size() // layout.ranks}
            check_fits(f"each rank of {name}", shard, "More trainers need less each.", free)
            shard_model(model, Role.TRAINED if self._autograd else Role.FORWARD, checkpoint.tensors, {}, mesh, device)
        self._actor = Actor(model, TrainerConfig(), temperature, mesh)

    @kernels.core()
    def logprobs(self, segments: Sequence[Segment]) -> list[float]:
        with torch.set_grad_enabled(self._autograd):
            return self._actor.logprobs(segments).tolist()

    def row_hashes(self, segments: Sequence[Segment]) -> RowHashes:
        assert isinstance(self._actor.model, Backbone)
        with row_hashes(self._actor.model) as rows:
            self.logprobs(segments)
        return rows
