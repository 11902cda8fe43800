"""Builds the images, and reads the files, that a task's agent, oracle and verifiers start from."""

import asyncio
import contextlib
import dataclasses
import posixpath
import re
import shlex
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from temper.envs.harbor.config import MAIN, EnvironmentTable, NetworkPolicy, TaskConfig
from temper.envs.harbor.environment import COMPOSE_FILE, Service, bare_spec, local_hosts
from temper.envs.harbor.folder import read_text, read_unignored
from temper.envs.harbor.installs import Install, Script
from temper.envs.harbor.packages import INLINE_DEPENDENCIES, store_lines, with_installed, with_uv_from_its_image
from temper.envs.harbor.services import BuiltService
from temper.envs.harbor.task import Step, Task
from temper.errors import InputError
from temper.sandbox import Backend, BuildError, File, Files, Image, ImageSpec, Limits, SandboxSettings
from temper.sandbox.files import read_tree
from temper.sandbox.proxy import HostRule
from temper.text import decode_text

TEST_SCRIPT, SOLVE_SCRIPT = "/tests/test.sh", "/solution/solve.sh"
_CURL = re.compile(r"(?m)^[^#\n]*\bcurl\b")
_UV = re.compile(r"""["']uvx?["' ]""")
_APT_LINE = re.compile(r"(?m)^\s*(?:\w+=\w+ )?apt(?:-get)? install .*")


@dataclass(frozen=True)
class BuiltStep:
    step: Step
    workdir: Files
    """The files to copy into the working folder, with paths as if that folder were the root."""
    solution: Files
    tests: Files
    verifier_spec: ImageSpec | None
    """None if the verifier uses the agent's image."""
    own_image: bool
    """The verifier's image is not made from the agent's."""
    start_stamps: dict[str, str] = field(default_factory=dict)
    """The stamps of the submitted paths in the verifier's image, cached by its first run."""
    can_confine: list[bool] = field(default_factory=list)
    """Whether the supervisor starts in the verifier's image, cached once a grade has depended on it."""

    @cached_property
    def tests_text(self) -> str:
        return _joined_text(self.tests)

    @cached_property
    def solution_text(self) -> str:
        return _joined_text(self.solution)


def _joined_text(files: Files) -> str:
    """The start of each text file, scripts first."""
    ordered = sorted(files, key=lambda path: not path.endswith(".sh"))
    starts = (files[path].data[: 1 << 18] for path in ordered if files[path].kind == "file")
    return b"\n".join(data for data in starts if b"\0" not in data)[: 1 << 22].decode(errors="replace")


@dataclass(frozen=True)
class BuiltTask:
    """A task with all its images built."""

    image: Image
    steps: tuple[BuiltStep, ...]
    verifier_images: tuple[Image, ...]
    substitutions: tuple[str, ...]
    services: Mapping[str, BuiltService]


_RECENT_TASKS = 256
_recent: weakref.WeakKeyDictionary[Task, tuple[Backend, BuiltTask]] = weakref.WeakKeyDictionary()


async def prepare(backend: Backend, task: Task) -> BuiltTask:
    """Raises BuildError, FileError or InputError. Every image is built now, so a failed install costs no episode."""
    if task in _recent and _recent[task][0] is backend:
        return _recent[task][1]
    prepared = await _build(backend, task)
    _recent[task] = backend, prepared
    if len(_recent) > _RECENT_TASKS:
        del _recent[next(iter(_recent))]
    return prepared


@dataclass(frozen=True)
class TaskPlan:
    """All that is needed to build a task."""

    specs: Mapping[str, ImageSpec]
    """By service, with the lines that Temper adds."""
    services: Mapping[str, Service]
    """With the installs taken out of their commands."""
    steps: tuple[BuiltStep, ...]
    notes: tuple[str, ...]


async def _build(backend: Backend, task: Task) -> BuiltTask:
    config, at_hand = task.config, []
    for name in task.prebuilt_images:
        with contextlib.suppress(BuildError):
            await backend.build(bare_spec(name, config.environment.build_timeout_sec))
            at_hand.append(name)
    plan = await asyncio.to_thread(plan_task, task, at_hand)
    services = {}
    for name, service in plan.services.items():
        image = service.configure(await _build_extended(backend, service.spec, plan.specs[name]))
        image = _with_environment(image, config.environment) if name == MAIN else image
        services[name] = BuiltService(service, image, await asyncio.to_thread(_mounted_files, service))
    main, images = services[MAIN], []
    for built in plan.steps:
        image, verifier = main.image, built.step.verifier
        if built.verifier_spec and (own := _separate_verifier_spec(task, built.step, at_hand)):
            image = await _build_extended(backend, own, built.verifier_spec)
            image = image if verifier.environment else _with_environment(image, config.environment)
        elif built.verifier_spec:
            image = main.service.configure(await _build_extended(backend, main.service.spec, built.verifier_spec))
            image = _with_environment(image, config.environment)
        images.append(_as_user(_with_environment(image, verifier.environment or EnvironmentTable()), verifier.user))
    all_images = (*(each.image for each in services.values()), *images)
    notes = dict.fromkeys([*(note for image in all_images for note in image.substitutions), *plan.notes])
    agent_user = (config.steps and config.steps[0].agent.user) or config.agent.user
    return BuiltTask(_as_user(main.image, agent_user), plan.steps, tuple(images), tuple(notes), services)


async def _build_extended(backend: Backend, written: ImageSpec, extended: ImageSpec) -> Image:
    """The lines that Temper adds run as root, and the image then gets its own user back."""
    image = await backend.build(extended)
    if extended.dockerfile == written.dockerfile:
        return image
    own = await backend.build(dataclasses.replace(written, needs_apt=extended.needs_apt))
    return dataclasses.replace(image, user=own.user)


def _as_user(image: Image, user: str | None) -> Image:
    return dataclasses.replace(image, user=user) if user else image


def _with_environment(image: Image, environment: EnvironmentTable) -> Image:
    workdir = posixpath.normpath(posixpath.join(image.workdir, environment.workdir or "."))
    return dataclasses.replace(image, workdir=workdir, env={**image.env, **environment.env})


def _mounted_files(service: Service) -> Files:
    files: dict[str, File] = {}
    for target, source in sorted(service.mounts.items()):
        if source:
            files |= {target: File(mode=0o777, kind="folder")} if source.is_dir() else {}
            files |= read_tree(source, target)
    return files


def plan_task(task: Task, at_hand: Collection[str] = ()) -> TaskPlan:
    """Reads the task's scripts and files, and builds nothing. Raises FileError or InputError.

    `at_hand` are those of the task's `prebuilt_images` that can be had.
    """
    environment = task.config.environment
    solutions = [_read_scripts(task, [step.solution] if step.solution else [], SOLVE_SCRIPT) for step in task.steps]
    tests = [_read_scripts(task, step.tests, TEST_SCRIPT) for step in task.steps]
    servers = [server for server in environment.mcp_servers if server.transport == "stdio"]
    stored = [script for _, script in solutions]
    stored += [Script.read(shlex.join([server.command or "", *server.args]) + "\n", hoist=False) for server in servers]
    services, specs, notes = {}, {}, _task_notes(task, at_hand)
    for name, service in task.services.items():
        if name == MAIN and environment.docker_image and environment.docker_image in at_hand:
            spec = bare_spec(environment.docker_image, environment.build_timeout_sec)
            service = dataclasses.replace(service, spec=spec)
        services[name], specs[name], script = _plan_service(service, runs_scripts=name != MAIN or bool(servers))
        notes += [f"{name}: {' '.join(script.packages)} installed at build time"] * bool(script.packages)
        notes += [f"{name}: `{key}` in the Compose file is ignored" for key in service.ignored_keys]
    needs_apt = any(install.tool == "apt" and install.packages for _, script in tests for install in script.installs)
    main = dataclasses.replace(specs[MAIN], needs_apt=needs_apt)
    fill, use = store_lines(main.dockerfile, stored)
    dockerfile = main.dockerfile + fill
    for step, (_, test) in zip(task.steps, tests, strict=True):
        if step.live:  # A live verifier has no other image.
            dockerfile = with_installed(dockerfile, test)
    specs[MAIN] = dataclasses.replace(main, dockerfile=dockerfile + use)
    steps = []
    for step, (solution, solve), (files, test) in zip(task.steps, solutions, tests, strict=True):
        own = None if step.live else _separate_verifier_spec(task, step, at_hand)
        if own:
            verifier = dataclasses.replace(own, dockerfile=with_installed(own.dockerfile, test))
        else:
            text = dockerfile if step.live else with_installed(dockerfile, test)
            verifier = dataclasses.replace(main, dockerfile=text + use)
        workdir = read_tree(step.workdir, "/") if step.workdir else {}
        is_agents = verifier == specs[MAIN] and not own
        steps.append(BuiltStep(step, workdir, solution, files, None if is_agents else verifier, own is not None))
        notes += _substitution_notes(task, step, solve, test)
    return TaskPlan(specs, services, tuple(steps), tuple(notes))


def _plan_service(service: Service, *, runs_scripts: bool) -> tuple[Service, ImageSpec, Script]:
    """Hoists the installs of a command such as `sh -c "pip install flask && python server.py"`."""
    spec = dataclasses.replace(service.spec, dockerfile=with_uv_from_its_image(service.spec.dockerfile))
    service, command, script = dataclasses.replace(service, spec=spec), service.compose.command or (), Script()
    dockerfile = spec.dockerfile + (f"\nFROM {spec.target}" if spec.target else "")
    if runs_scripts and re.search(r"astral|install.*\buv\b", dockerfile):
        dockerfile += INLINE_DEPENDENCIES
    if len(command) == 3 and command[0].endswith("sh") and command[1].endswith("c"):
        script = Script.read(command[2] + "\n")
        compose = service.compose.model_copy(update={"command": (*command[:2], script.text.removesuffix("\n"))})
        service, dockerfile = dataclasses.replace(service, compose=compose), with_installed(dockerfile, script)
    return service, dataclasses.replace(spec, dockerfile=dockerfile, target=None), script


def _read_scripts(task: Task, folders: Sequence[Path], path: str) -> tuple[Files, Script]:
    """The folders' files, with the script at `path` rewritten to run offline and without Windows line ends."""
    target = posixpath.dirname(path)
    files = {name: file for folder in folders for name, file in read_unignored(task.folder, folder, target).items()}
    if path not in files and any((folder / posixpath.basename(path)).exists() for folder in folders):
        raise InputError(f"a .harborignore leaves out {path[1:]}")
    if path not in files or files[path].kind != "file":
        return files, Script()
    if b"\r" in files[path].data:  # Then the scripts that it calls were saved on Windows too.
        called = {name: file for name, file in files.items() if name.endswith(".sh") and file.kind == "file"}
        for name, file in called.items():
            files[name] = dataclasses.replace(file, data=decode_text(file.data, name[1:]).encode())
    script = Script.read(decode_text(files[path].data, path[1:]), hoist=path == TEST_SCRIPT)
    if path == TEST_SCRIPT:  # The tests may install more, from a script of their own.
        others = _joined_text(
            {name: file for name, file in files.items() if name != path and name[-3:] in (".py", ".sh")}
        )
        more = Script.read("\n".join(_APT_LINE.findall(others)) + "\n").installs
        script.installs += [dataclasses.replace(install, optional=True) for install in more]
        if script.uses_uv and not _CURL.search(f"{script.text}\n{others}"):  # It was only there to fetch uv.
            script.drop("curl", "ca-certificates")
        if script.uses_uv and _UV.search(others):  # The tests run uv themselves.
            script.installs.append(Install("uv", ("uv",)))
    return files | {path: File(script.text.encode(), 0o755)}, script


def _separate_verifier_spec(task: Task, step: Step, at_hand: Collection[str]) -> ImageSpec | None:
    timeout_s = (step.verifier.environment or task.config.environment).build_timeout_sec
    if (folder := step.verifier_context) and step.verifier_image not in at_hand:
        return ImageSpec(read_text(task.folder, folder / "Dockerfile"), folder, timeout_s)
    return bare_spec(step.verifier_image, timeout_s) if step.verifier_image else None


def _task_notes(task: Task, at_hand: Collection[str]) -> list[str]:
    notes = [
        f"{name} cannot be had, so its Dockerfile is built" for name in task.prebuilt_images if name not in at_hand
    ]
    if (task.folder / "environment/docker-compose.yml").exists():
        notes.append(f"docker-compose.yml adds no services, since Harbor's name for that file is {COMPOSE_FILE}")
    return notes


def _substitution_notes(task: Task, step: Step, solve: Script, test: Script) -> list[str]:
    hosts = sorted(set(solve.downloads) - local_hosts(task.services))
    pins = [name for each in test.installs if each.tool == "apt" for name in each.packages if "=" in name]
    notes = {
        f"solve.sh: {' '.join(solve.packages)} stored in the task's image, to be installed offline": solve.packages,
        "solve.sh: uv is installed in the task's image": solve.uses_uv,
        f"test.sh: {' '.join(test.packages)} installed at build time": test.packages,
        f"test.sh: the mirror's own version is taken if it lacks {' or '.join(pins)}": pins,
        "test.sh: uv replaced by a virtual environment on the image's Python": test.uses_uv,
        f"solve.sh downloads from {', '.join(hosts)}, which needs allowed_hosts": hosts,
        "the verifier runs in the agent's sandbox, as the task asks": step.live,
    }
    return [note for note, applies in notes.items() if applies]


def limits_for(settings: SandboxSettings, environment: EnvironmentTable) -> Limits:
    """A task can lower the user's caps, and never raise them."""
    asked = {"memory_mb": environment.memory_mb, "disk_mb": environment.storage_mb}
    lowered = {name: min(size, getattr(settings.limits, name)) for name, size in asked.items() if size}
    return settings.limits.model_copy(update=lowered)


def agent_hosts(settings: SandboxSettings, config: TaskConfig) -> tuple[str, ...]:
    """One sandbox lasts through all steps, so it gets the hosts that every step allows."""
    tables = [step.agent for step in config.steps] or [config.agent]
    first, *others = (hosts_for(settings, table, config.agent, config.environment) for table in tables)
    return tuple(host for host in first if all(host in hosts for hosts in others))


def hosts_for(settings: SandboxSettings, *policies: NetworkPolicy | None) -> tuple[str, ...]:
    """The user's allowed hosts, narrowed by the first policy that has a mode."""
    policy = next((policy for policy in policies if policy and policy.network_mode), None)
    if policy is None or policy.network_mode == "public":
        return settings.allowed_hosts
    if policy.network_mode == "no-network":
        return ()
    rules = [HostRule.parse(host) for host in settings.allowed_hosts]
    return tuple(host for asked in policy.allowed_hosts for rule in rules for host in rule.narrowed_to(asked))
