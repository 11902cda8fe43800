"""Runs one side of a benchmark in a process of its own, on every core that this process may use."""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes.util import find_library
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]

LOG_TAIL_LINES = 40
GRACE_SECONDS = 30
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
OWN_SIDE = {"PYTHONPATH": str(Path(__file__).resolve().parent.parent)}  # for `workloads`
TCMALLOC = find_library("tcmalloc_minimal")


@contextmanager
def running(
    label: str, command: Command, variables: dict[str, str], **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Stops the process on leaving. If it failed by itself, the benchmark ends with the tail of its output."""
    print(f"{label}: starting", file=sys.stderr)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, env=os.environ | NO_TELEMETRY | variables, stdout=log, stderr=log, **options
        )
        try:
            yield process
        finally:
            status = process.poll()
            stop(process)
            if status:
                log.seek(0)
                sys.exit("".join(log.readlines()[-LOG_TAIL_LINES:]) + f"{label} failed with status {status}.")


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def allocator_variables() -> dict[str, str]:
    """Spares a peer the page faults of glibc's defaults: tcmalloc, as vLLM advises, or a heap that never shrinks."""
    if TCMALLOC:
        return {"LD_PRELOAD": TCMALLOC}
    return {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def describe_machine() -> dict[str, object]:
    """Virtual machines give CPUs of several generations one name, so the family and the model number go with it."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    numbers = [f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields]
    cpu = ", ".join([fields.get("model name", platform.machine()), *numbers])
    return {"cpu": cpu, "cores": len(cores()), "peer_allocator": "tcmalloc" if TCMALLOC else "glibc"}


def multiplies_bf16() -> bool:
    """Without instructions for it, torch emulates bf16, and a peer is faster in fp32."""
    return "bf16" in Path("/proc/cpuinfo").read_text()
