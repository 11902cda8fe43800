"""Builds a Dockerfile's stages as cached overlay layers."""

import asyncio
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from temper.sandbox.bubblewrap import launch
from temper.sandbox.bubblewrap.bases import choice
from temper.sandbox.bubblewrap.dockerfile import copies
from temper.sandbox.bubblewrap.dockerfile.copy_layer import CopyLayer, NeedsSandbox
from temper.sandbox.bubblewrap.dockerfile.plan import BuildPlan
from temper.sandbox.bubblewrap.dockerfile.stage import Action, Copy, CopyFrom, Folder, Run, Stage
from temper.sandbox.bubblewrap.runtime import BUILD_LIMITS, Runtime, run_step
from temper.sandbox.bubblewrap.sandbox import BubblewrapSandbox
from temper.sandbox.bubblewrap.store import LayerStore, layer_key, make_folder
from temper.sandbox.protocol import BuildError, Image, ImageSpec, SandboxError
from temper.sandbox.settings import SandboxSettings
from temper.sandbox.timeouts import active_timeout

USERS_REMEDY = "Install newuidmap (the package uidmap), and give this user 65,536 ids in /etc/subuid and /etc/subgid."

_Layers = tuple[str, ...]
_MAX_LAYERS = 40
"""One mount can name about 55, and snapshots and agent programs add some."""


def check(spec: ImageSpec, settings: SandboxSettings) -> None:
    """Raises BuildError for what shows without downloading or building anything."""
    plan = BuildPlan(spec)
    for name in plan.bases:
        choice.check(settings, name, host_fits=_host_fits(plan, spec, settings))
    _check_users(plan)


async def build_image(runtime: Runtime, bases: choice.BaseImages, spec: ImageSpec) -> Image:
    plan = await asyncio.to_thread(BuildPlan, spec)
    host_fits = _host_fits(plan, spec, runtime.settings)
    pulled = {name: image for name in plan.bases if (image := await bases.pulled(name, host_fits=host_fits))}
    if pulled:  # Their variables, working folder and user change what later lines mean.
        plan = await asyncio.to_thread(BuildPlan, spec, pulled)
    _check_users(plan)
    images = {name: pulled.get(name) or await bases.stand_in(name, host_fits=host_fits) for name in plan.bases}
    built: dict[Stage, _Layers] = {}
    try:
        async with active_timeout(spec.timeout_s):
            for stage in plan.stages:
                layers = built[stage.base] if isinstance(stage.base, Stage) else images[stage.base].layers
                for group in _layer_groups(stage.actions):
                    layers = await _add_layer(runtime, layers, group, built)
                built[stage] = layers
    except TimeoutError:
        raise BuildError(f"the build took more than {spec.timeout_s:g} s") from None
    except OSError as error:
        raise BuildError(f"a layer cannot be written: {error}") from error
    parts = (*images.values(), *(stage.config for stage in plan.stages))
    notes = [note for part in parts for note in part.substitutions]
    if not runtime.ids:
        notes.append("root is the only user, so changes of owner and of user do nothing")
    return dataclasses.replace(plan.final.config, layers=built[plan.final], substitutions=tuple(dict.fromkeys(notes)))


def _host_fits(plan: BuildPlan, spec: ImageSpec, settings: SandboxSettings) -> bool:
    allowed = spec.any_python if settings.host_system is None else settings.host_system
    return allowed and not spec.needs_apt and plan.fits_host()


def _check_users(plan: BuildPlan) -> None:
    if (users := plan.other_users) and not launch.subordinate_ids():
        raise BuildError(f"USER {users[0]}: sandboxes on this machine have no user but root. {USERS_REMEDY}")


def _layer_groups(actions: Sequence[Action]) -> Iterator[list[Action]]:
    """Each RUN is a layer. The copies and folders between two RUNs share one."""
    for runs, neighbours in itertools.groupby(actions, lambda action: isinstance(action, Run)):
        group = list(neighbours)
        yield from ([action] for action in group) if runs else [group]


async def _add_layer(
    runtime: Runtime, lower: _Layers, group: Sequence[Action], built: Mapping[Stage, _Layers]
) -> _Layers:
    """Past `_MAX_LAYERS`, the new layer starts as a copy of the top one, and takes its place."""
    sources, top = [built[action.source] for action in group if isinstance(action, CopyFrom)], None
    if len(lower) >= _MAX_LAYERS:
        key, lower, top = await asyncio.to_thread(layer_key, "merged", lower, sources, *group), lower[:-1], lower[-1]
    else:
        key, layer = await asyncio.to_thread(_write_copy_layer, runtime.store, lower, group, sources)
        if layer:
            return (*lower, layer)
    image, hosts = Image(lower), tuple[str, ...]()
    if isinstance(run := group[0], Run):
        image, hosts = Image(lower, run.workdir), runtime.build_hosts
    fill = functools.partial(_apply, runtime, group, built)
    return (*lower, await runtime.layer(key, image, fill, hosts=hosts, written=top))


def _write_copy_layer(
    store: LayerStore, lower: _Layers, group: Sequence[Action], sources: Sequence[_Layers]
) -> tuple[str, str | None]:
    """The key of the group's layer, and the layer if it is cached or can be written without a sandbox."""
    key = layer_key(lower, sources, *group)
    if cached := store.find(key):
        return key, cached
    try:
        layer = CopyLayer(lower, group)
    except (NeedsSandbox, PermissionError):
        return key, None
    layer.write(draft := make_folder(store.scratch(), for_sandbox=True))
    return key, store.publish(draft, key, layer.disk_bytes)


async def _apply(
    runtime: Runtime, actions: Sequence[Action], built: Mapping[Stage, _Layers], sandbox: BubblewrapSandbox
) -> None:
    try:
        for action in actions:
            match action:
                case Run():
                    await run_step(sandbox, action.label, action.command, action.env, action.user or "root")
                case Folder():
                    await copies.make_folder(sandbox, action)
                case Copy():
                    await copies.copy(sandbox, action)
                case CopyFrom():
                    source = await runtime.start(Image(built[action.source]), BUILD_LIMITS)
                    try:
                        await copies.copy_from(sandbox, source, action)
                    finally:
                        await source.close()
    except SandboxError as error:  # Such as a user that the image lacks.
        raise BuildError(str(error)) from error
