"""Parity, the tests and speed on a GPU, within a time limit. `make gpu-check` runs this.

Each part is a process, so a crash or a hang ends only that part. Results are printed as they come, and then together as
one line of JSON. The status is 1 if engine and trainer differ by a bit, a test fails, or a part does not finish.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PARITY = ["dense", "moe", "linear", "8bit", "sparse"]
SPEED = ["dense", "kernels", "moe", "8bit", "linear"]
SHARDS = 10
CHECKS_SHARE, BYTES_FOR_A_CHECK = 0.5, 5e9


class Parts:
    """Runs commands, and keeps each line of JSON that they print."""

    def __init__(self):
        self.results, self.failed, self._start = {}, [], time.monotonic()
        self._running, self._is_stopped, self._lock = set(), False, threading.Lock()

    @property
    def elapsed(self):
        return time.monotonic() - self._start

    def run(self, name, command, until):
        """At `until` seconds it is interrupted, which lets pytest say what it has found, and soon after killed."""
        with self._lock:
            if self._is_stopped or self.elapsed >= until:
                self._fail(name, "there was no time left to start it")
                return
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
            self._running.add(process := subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes))
        (reader := threading.Thread(target=self._relay, args=(name, process.stdout), daemon=True)).start()
        try:
            if status := process.wait(until - self.elapsed):
                self._fail(name, f"it ended with status {status}")
        except subprocess.TimeoutExpired:
            self._fail(name, "it ran out of time")
            _signal(process, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            _signal(process, signal.SIGKILL)
            self._running.remove(process)
        process.wait()
        reader.join(5)

    def stop(self):
        with self._lock:
            self._is_stopped = True
            for process in list(self._running):
                _signal(process, signal.SIGKILL)

    def _relay(self, name, lines):
        with lines:
            for line in filter(str.strip, lines):
                self._say(name, line.rstrip())
                with contextlib.suppress(ValueError):
                    if line.startswith('{"'):
                        self.results.setdefault(name, {}).update(json.loads(line))

    def _fail(self, name, reason):
        self.failed.append(name)
        self._say(name, f"FAILED: {reason}")

    def _say(self, name, text):
        sys.stdout.write(f"{self.elapsed:4.0f} s  {name}: {text}\n")
        sys.stdout.flush()


def _signal(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def run_all(checks, timings, seconds, workers):
    """Checks run side by side, since they mostly wait for the compiler. Then each timing has the GPU to itself."""
    parts = Parts()
    with ThreadPoolExecutor(workers) as pool:
        try:
            until = seconds * (CHECKS_SHARE if timings else 1)
            list(pool.map(lambda check: parts.run(*check, until), checks.items()))
            for done, (name, command) in enumerate(timings.items()):  # A part may take twice its share of the rest.
                share = min(1, 2 / (len(timings) - done + 1))
                parts.run(name, command, parts.elapsed + (seconds - parts.elapsed) * share)
        finally:
            parts.stop()
    return parts.results | {"failed": parts.failed}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=560, help="The limit for all parts together.")
    parser.add_argument("--only", default="", help='The parts whose names hold this, such as "parity" or "moe".')
    options = parser.parse_args()
    import torch

    from temper.kernels import gpu_obstacle

    if obstacle := gpu_obstacle():
        sys.exit(f"error: {obstacle}")
    os.environ |= {"OMP_NUM_THREADS": "2", "PYTHONUNBUFFERED": "1"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    part = [sys.executable, "-m", "benchmarks.gpu_check.parts"]
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--gpu", "tests/gpu"]
    tests += ["--continue-on-collection-errors", "--ignore", "tests/gpu/test_compiling.py", "--shard"]
    checks = {f"parity {name}": [*part, "parity", name] for name in PARITY}
    checks |= {f"compile {name}": [*part, "compile", name] for name in SPEED if name != "kernels"}
    checks |= {f"tests {number}": [*tests, str(number), str(SHARDS)] for number in range(SHARDS)}
    timings = {f"speed {name}": [*part, "speed", name] for name in SPEED}
    chosen = ({name: one for name, one in group.items() if options.only in name} for group in (checks, timings))
    workers = max(1, min(len(os.sched_getaffinity(0)), int(torch.cuda.mem_get_info()[0] / BYTES_FOR_A_CHECK)))
    results = run_all(*chosen, options.seconds, workers)
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "torch": torch.__version__} | results))
    return int(bool(results["failed"]))


if __name__ == "__main__":
    sys.exit(main())
