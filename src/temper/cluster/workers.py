"""Placing workers on a Ray cluster, and calling them."""

import asyncio
import logging
import pickle
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from temper.cluster.actor import Actor, Answer
from temper.errors import JobError

_MAX_CALLS = 1 << 20
_FAILURES = RayActorError, RayTaskError, ObjectLostError, OutOfMemoryError, NodeDiedError

log = logging.getLogger("temper")


class WorkerLost(JobError):
    """Its process or its node is gone."""


class ObjectLost(JobError):
    """What a call was to fetch went with the worker that kept it."""


class Worker:
    def __init__(self, name: str, actor: Any, group: PlacementGroup) -> None:
        self.name, self._actor, self._group = name, actor, group
        self.address, self.pid = "", 0
        self.is_heard = True
        """Whether what it logs is logged here."""

    def submit(self, method: str, *arguments: Any) -> "ray.ObjectRef[Answer]":
        reference: ray.ObjectRef[Answer] = self._actor.call.remote(method, *arguments)
        return reference

    async def call(self, method: str, *arguments: Any) -> Any:
        """An argument that is a reference reaches the method as its object."""
        return await self._answered(self.submit(method, *arguments))

    async def call_and_keep(self, method: str, *arguments: Any) -> "ray.ObjectRef[Any]":
        kept: ray.ObjectRef[Any] = await self._answered(self._actor.call_and_keep.remote(method, *arguments))
        return kept

    async def start(self, maker: Callable[[], object]) -> None:
        self.address, self.pid = await self._answered(self._actor.where.remote())
        log.info("Starting %s on %s, in process %d", self.name, self.address, self.pid)
        await self._answered(self._actor.start.remote(pickle.dumps(maker)))

    def result(self, reference: "ray.ObjectRef[Answer]") -> Any:
        try:
            answer = ray.get(reference)
        except _FAILURES as error:
            raise self._explain(error) from None
        return self._opened(answer)

    def stop(self) -> None:
        ray.kill(self._actor)
        remove_placement_group(self._group)

    async def _answered(self, reference: Awaitable[Answer]) -> Any:
        try:
            answer = await reference
        except _FAILURES as error:
            raise self._explain(error) from None
        return self._opened(answer)

    def _opened(self, answer: Answer) -> Any:
        for level, message in answer.logged if self.is_heard else ():
            log.log(level, "%s", message)
        if answer.error:
            raise answer.error
        return answer.value

    def _explain(self, error: Exception) -> JobError:
        if isinstance(error, RayTaskError):
            kind = ObjectLost if isinstance(error.cause, ObjectLostError) else JobError
            return kind(f"{self.name} could not take a call: {error}")
        log.debug("%s", error)
        place = f", in process {self.pid} on {self.address}," if self.pid else ""
        fate = "was ended by Ray, as its node ran out of memory" if isinstance(error, OutOfMemoryError) else "has died"
        return WorkerLost(f"{self.name}{place} {fate}")


class Placer:
    """It stops every worker that it placed when it is closed."""

    def __init__(self, variables: dict[str, str], timeout: float) -> None:
        self._variables, self._timeout, self._workers = variables, timeout, list[Worker]()

    def has_gpus(self) -> bool:
        return bool(ray.cluster_resources().get("GPU"))

    async def place(
        self, names: Sequence[str], cpus: int, can_wait: Callable[[], bool] = bool, gpus: float = 0
    ) -> list[Worker]:
        """All in one placement group, on as few nodes as can be. While `can_wait`, there is no timeout.

        Ray shows each worker only its own GPU.
        """
        each = {"CPU": float(cpus)} | ({"GPU": gpus} if gpus else {})
        group = placement_group([dict(each) for _ in names], strategy="PACK")
        variables, folder = self._variables | {"TEMPER_THREADS": str(cpus)}, str(Path.cwd())
        workers = []
        for bundle, name in enumerate(names):
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            options = {
                "num_cpus": cpus,
                "num_gpus": gpus,
                "max_concurrency": _MAX_CALLS,
                "scheduling_strategy": strategy,
            }
            workers.append(Worker(name, ray.remote(Actor).options(**options).remote(variables, folder), group))
        self._workers += workers
        who = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        ready = asyncio.wrap_future(group.ready().future())
        try:
            while not (await asyncio.wait([ready], timeout=self._timeout))[0] and can_wait():
                log.warning("The cluster has no room yet for %s. The run goes on without it.", who)
            has_room = ready.done()
        finally:
            ready.cancel()
        if not has_room:
            free, total = ray.available_resources(), ray.cluster_resources()
            wants = " and ".join(f"{count:g} {kind}s" for kind, count in each.items())
            has = " and ".join(f"{free.get(kind, 0):g} of its {total.get(kind, 0):g} {kind}s" for kind in each)
            raise JobError(
                f"in {self._timeout:g} s the cluster found no room for {who}, with {wants} each; "
                f"{has} are free. cluster.start_timeout waits longer"
            )
        return workers

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()


async def all_of(*calls: Awaitable[Any]) -> list[Any]:
    """`gather`, but the first failure cancels the others."""
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
