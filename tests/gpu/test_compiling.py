"""Every kernel compiles for real GPUs, without one."""

import re
from pathlib import Path

import pytest

from benchmarks.gpu_kernels import MOST_SPILLED, compiled, summarize

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
"""For a program. Ampere's is that of its smallest GPUs."""


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def test_each_kernel_compiles_and_engine_and_trainer_get_one_binary():
    forms = compiled(90, "--once")
    sources = "".join(path.read_text() for path in (Path(__file__).parents[2] / "src/temper/kernels/gpu").glob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+)", sources))
    assert len(launched) > 15 and {one["kernel"] for one in forms if one.get("cubin_bytes")} == launched
    assert [one for one in forms if one["binaries"] > (2 if one["kernel"] == "_attend" else 1)] == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("sm", SHARED_MEMORY)
def test_every_form_fits_its_gpu_and_has_its_instruction(sm):
    summary = summarize(compiled(sm), sm)
    assert summary["most_shared_bytes"] <= SHARED_MEMORY[sm] and not summary["lacking"]
    assert max(summary["spilled_bytes"].values(), default=0) <= MOST_SPILLED, summary
    assert sm != 90 or all(re.search("_delta_chunks|_attend|_grads", name) for name in summary["spilled_bytes"])
