"""One part of `benchmarks/gpu.py`: python -m benchmarks.gpu_check.parts parity|compile|speed NAME"""

import gc
import json
import sys
import traceback

from benchmarks.gpu_check import models, ops, races
from temper import kernels


def measure(measurements):
    """Prints each result as it comes, and goes on after one that fails. Returns the exit status."""
    status = 0
    for name, measurement in measurements:
        gc.collect()
        try:
            result = measurement()
        except Exception as error:
            traceback.print_exc()
            result = {"error": repr(error)[:300]}
        status |= "error" in result or result.get("max_abs_diff", 0) != 0
        print(json.dumps({name: result}), flush=True)
    return status


def main(kind, name):
    device = kernels.find_device("cuda")
    if name == "kernels":
        return measure(ops.speed(device))
    model = models.MODELS[name]
    if kind == "parity":
        return measure([("parity", lambda: models.parity(model.with_layers(4), device))])
    if kind == "compile":  # A small copy of the model fills the compilers' caches, while the other checks run.
        return measure(races.speed(models.for_compiling(model), device, models.FULL._replace(rounds=0)))
    if kernels.free_memory(device) < 60e9:
        model = model.with_layers(max(1, model.shape["num_hidden_layers"] // 4))
    return measure(races.speed(model, device))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
