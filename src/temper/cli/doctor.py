"""`temper doctor`: what works on this machine, and how to mend what does not."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version

from typer import Exit

from temper.cli.options import Json
from temper.cli.output import print_result
from temper.machine import available_memory, gigabytes

_EXTRAS = {
    "mcp": "tools from MCP servers",
    "ray": "a [cluster] table",
    "reasoning-gym": "importing its puzzles",
    "tensorboard": "trackers.tensorboard",
    "wandb": "trackers.wandb",
}
_BUILD = "Reinstall Temper with a C++20 compiler (GCC 12 or Clang 15, or newer) on the PATH."


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    remedy: str = ""
    required: bool = False


def doctor(json: Json = False) -> None:
    """Check kernels, sandbox, devices and extras."""
    checks = [_kernels(), _sandbox(), *_devices(), *_extras()]
    lines = [
        f"{'ok' if check.ok else 'FAILED' if check.required else 'absent':7}{check.name}: {check.detail}"
        + (f"\n{'':7}{check.remedy}" if check.remedy else "")
        for check in checks
    ]
    healthy = all(check.ok for check in checks if check.required)
    print_result({"ok": healthy, "checks": list(map(asdict, checks))}, "\n".join(lines), json)
    raise Exit(0 if healthy else 1)


def _kernels() -> Check:
    try:
        from temper import kernels
    except ImportError as error:
        return Check("kernels", False, str(error), _BUILD, required=True)
    if not kernels.paths():
        return Check("kernels", False, "those for CPUs are not built", _BUILD, required=bool(kernels.gpu_obstacle()))
    detail = f"{kernels.active_path()} on {kernels.threads()} threads; this CPU runs {', '.join(kernels.paths())}"
    slower = kernels.active_path() != kernels.paths()[0]
    return Check("kernels", True, detail, "Unset TEMPER_KERNELS for the fastest." if slower else "", required=True)


def _sandbox() -> Check:
    from temper.sandbox import diagnose

    diagnosis = diagnose()
    return Check("sandbox", diagnosis.works, diagnosis.detail, diagnosis.remedy)


def _devices() -> Iterator[Check]:
    try:
        import torch

        from temper import kernels
    except ImportError as error:
        yield Check("devices", False, str(error), "Install torch: see pytorch.org/get-started.", required=True)
        return
    detail = (
        f'CPU with {gigabytes(available_memory())} free, torch {torch.__version__}; "auto" is {kernels.wanted_device()}'
    )
    yield Check("devices", True, detail.removesuffix('; "auto" is auto'), required=True)
    for index in range(max(1, torch.cuda.device_count())):
        if obstacle := kernels.gpu_obstacle(index):
            yield Check("gpu", False, obstacle, "Temper runs on the CPU instead.")
        else:
            free = kernels.free_memory(gpu := torch.device("cuda", index))
            yield Check(str(gpu), True, f"{kernels.kernels_name(gpu)}, with {gigabytes(free)} free")


def _extras() -> Iterator[Check]:
    for package, use in _EXTRAS.items():
        try:
            yield Check(package, True, f"{version(package)}, for {use}")
        except PackageNotFoundError:
            yield Check(package, False, f"needed for {use}", f"pip install {package}")
