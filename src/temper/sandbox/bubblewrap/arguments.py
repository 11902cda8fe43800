"""The bwrap arguments that give a sandbox its files, variables and caps."""

from collections.abc import Mapping
from pathlib import Path

from temper.sandbox.bubblewrap import fifos, launch, toolbox
from temper.sandbox.protocol import Image, Limits, SandboxError

HOST_PREFIX = "host-"
"""A lowest layer with such a key has the host's system folders mounted over it."""
BASE_ENV = {"PATH": launch.SYSTEM_PATH, "HOME": "/root", "LANG": "C.UTF-8"}

_MOUNT_OPTIONS_BYTES = 3700  # The kernel takes one page, which also names the upper and work folders.


def mounts(image: Image, limits: Limits, upper: Path, work: Path, shared: Path, tools: str) -> list[str]:
    layers = image.layers
    if sum(len(layer) + len("/oldroot:") for layer in layers) > _MOUNT_OPTIONS_BYTES:
        raise SandboxError(f"{len(layers)} layers are more than one mount can name; give `cache` a shorter path")
    return [
        *(word for layer in layers for word in ("--overlay-src", layer)),
        *("--overlay", str(upper), str(work), "/"),
        *(launch.system_mounts() if Path(layers[0]).parent.name.startswith(HOST_PREFIX) else []),
        *("--proc", "/proc", "--dev", "/dev"),
        *("--perms", "1777", "--size", str(limits.memory_mb << 18), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
        *("--ro-bind", str(shared), fifos.MOUNT, "--ro-bind", tools, toolbox.MOUNT),
    ]


def environment(env: Mapping[str, str]) -> list[str]:
    return [
        "--clearenv",
        *(word for name, value in (BASE_ENV | dict(env)).items() for word in ("--setenv", name, value)),
    ]


def first_process(image: Image, limits: Limits, max_processes: int) -> list[str]:
    """It sets the limits inside, where the kernel counts only the processes of this user namespace."""
    caps = {"c": 0, "u": max_processes, "d": limits.memory_mb << 10, "f": limits.disk_mb << 10}
    # One at a time: bash stops at the first that the host already holds lower.
    script = "".join(f"ulimit -{flag} {cap}; " for flag, cap in caps.items())
    script += f'umask 022; echo 1000 >/proc/self/oom_score_adj; [[ -d $1 ]] || {toolbox.command("mkdir")} -p -- "$1"'
    return ["--chdir", "/", *toolbox.command("bash").split(), "-c", script + fifos.SUPERVISOR, "init", image.workdir]
