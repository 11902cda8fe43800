"""Every kernel compiles for Ampere and Hopper, without a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMALLEST_SHARED_MEMORY = 99 * 1024
"""For a block, on sm_86 and sm_89."""


def test_each_kernel_compiles_and_engine_and_trainer_get_one_binary(tmp_path):
    variables = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "scripts/compile_kernels.py", "80", "90"]
    done = subprocess.run(command, env=variables | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = list(map(json.loads, done.stdout.splitlines()))
    sources = "".join(path.read_text() for path in (ROOT / "src/temper/kernels/gpu").glob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+)", sources))
    assert len(launched) > 15 and {(one["sm"], one["kernel"]) for one in rows} == {
        (sm, name) for sm in (80, 90) for name in launched
    }
    for one in rows:
        assert one["binaries"] == 1 and one["cubin_bytes"] > 0 and one["shared_bytes"] <= SMALLEST_SHARED_MEMORY, one
