#!/bin/sh
# Checks the GPU path with the Python that it is given. It installs nothing, builds nothing and needs no network.
set -u
cd "$(dirname "$0")/.."
python=${1:-python3}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1

"$python" - <<'CHECK' || exit 2
import importlib.util, sys

needed = "docstring_parser httpx hypothesis jinja2 msgspec psutil pyarrow pydantic pytest safetensors tomli_w torch transformers triton"
if missing := [name for name in needed.split() if not importlib.util.find_spec(name)]:
    sys.exit(f"error: {sys.executable} lacks {', '.join(missing)}. Install that, or name another: make gpu-check PYTHON=...")
from temper.kernels import gpu_obstacle

sys.exit((obstacle := gpu_obstacle()) and f"error: {obstacle}")
CHECK

# Both always run, since a lent machine's time is short. The benchmark's line of JSON comes last.
"$python" -m pytest -q --gpu tests/gpu --ignore tests/gpu/test_compiling.py
tests=$?
"$python" benchmarks/gpu.py || exit
exit $tests
