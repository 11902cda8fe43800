"""Starts sandboxes and builds cached layers. It owns the layer store and the watchdog, which all sandboxes share."""

import asyncio
import contextlib
import functools
import resource
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from temper.sandbox.bubblewrap import fifos, launch, toolbox
from temper.sandbox.bubblewrap.sandbox import BubblewrapSandbox, Placement, SharedParts
from temper.sandbox.bubblewrap.snapshots import Snapshots
from temper.sandbox.bubblewrap.store import LayerStore, default_cache, layer_key, make_folder
from temper.sandbox.bubblewrap.watchdog import Watchdog
from temper.sandbox.files import FileError
from temper.sandbox.protocol import BuildError, Image, Limits, SandboxEnded, SandboxError
from temper.sandbox.settings import SandboxSettings

BUILD_LIMITS = Limits(
    memory_mb=8192, disk_mb=20480, files=2_000_000, processes=2048, command_s=6 * 3600, output_bytes=4000
)


class Runtime:
    def __init__(self, settings: SandboxSettings) -> None:
        self.settings = settings
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # The usual 1,024 would not last 100 sandboxes.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
        self.ids = launch.subordinate_ids()
        """Part of the key of every lowest layer, since it decides who owns the files."""
        cache = settings.cache or default_cache()
        try:
            self.store = LayerStore(cache, round(settings.cache_gb * 2**30))
        except OSError as error:
            raise SandboxError(f"the cache folder {cache} cannot be used: {error.strerror}") from error
        self.snapshots = Snapshots(self.store)
        self._watchdog = Watchdog(self.store.run)
        # Starting a process blocks until it gets a core. And a sandbox dies with the thread that started it.
        self._launcher = ThreadPoolExecutor(4, "sandbox-launcher")
        self._sandboxes: weakref.WeakSet[BubblewrapSandbox] = weakref.WeakSet()

    @functools.cached_property
    def _parts(self) -> SharedParts:
        return SharedParts(self.store, self.snapshots, self._watchdog, self._launcher, toolbox.layer(self.store))

    def scratch_image(self) -> Image:
        """An image with nothing but mount points."""
        key = layer_key("scratch", self.ids)
        if not (layer := self.store.find(key)):
            draft = make_folder(self.store.scratch(), for_sandbox=True)
            for name in ("dev", "proc", "run", fifos.MOUNT[1:]):
                make_folder(draft / name, for_sandbox=True)
            layer = self.store.publish(draft, key, 0)
        return Image((layer,))

    async def start(
        self, image: Image, limits: Limits, placement: Placement | None = None, *, written: str | None = None
    ) -> BubblewrapSandbox:
        """The sandbox starts as if it had `written` that layer itself."""
        sandbox = BubblewrapSandbox(self._parts, image, limits, placement or Placement())
        self._sandboxes.add(sandbox)
        try:
            if written:
                copy = await asyncio.to_thread(self.snapshots.take, Image(()), Path(written))
                make_folder(sandbox.upper.parent)
                await asyncio.to_thread(Path(copy.layers[0]).rename, sandbox.upper)
            await sandbox.start()
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    async def layer(
        self,
        key: str,
        image: Image,
        fill: Callable[[BubblewrapSandbox], Awaitable[None]],
        *,
        hosts: Sequence[str] = (),
        folder: str = ".",
        written: str | None = None,
    ) -> str:
        """The cached layer `key`. If there is none, it is what `fill` writes under `folder` in a sandbox of `image`."""
        if layer := self.store.find(key):
            return layer
        async with self.store.building(key), contextlib.AsyncExitStack() as stack:
            if layer := self.store.find(key):
                return layer
            sandbox = await self.start(image, BUILD_LIMITS, Placement(hosts), written=written)
            stack.push_async_callback(sandbox.close)
            try:
                await fill(sandbox)
            except (SandboxEnded, FileError) as error:
                raise BuildError(str(error)) from error
            await sandbox.stop()
            return await asyncio.to_thread(self.store.publish, sandbox.upper / folder, key)

    @property
    def build_hosts(self) -> tuple[str, ...]:
        return (*self.settings.build_hosts, *self.settings.allowed_hosts)

    async def close(self) -> None:
        await asyncio.gather(*(sandbox.close() for sandbox in list(self._sandboxes)), return_exceptions=True)
        self._launcher.shutdown(wait=False)
        await asyncio.to_thread(self._watchdog.close)
        await self.store.close()


async def run_step(
    sandbox: BubblewrapSandbox, label: str, command: str, env: Mapping[str, str] = {}, user: str = "root"
) -> None:
    result = await sandbox.run_apart(command, env={"DEBIAN_FRONTEND": "noninteractive", **env}, user=user)
    if result.exit_code:
        refused = sorted(sandbox.proxy.refused) if sandbox.proxy else []
        message = f"{label} failed with status {result.exit_code}:\n{result.output.strip()}"
        if refused:
            message += f"\nIt was kept from {', '.join(refused)}: see build_hosts in docs/reference/sandbox.md."
        raise BuildError(message)
