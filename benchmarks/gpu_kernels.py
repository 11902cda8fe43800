"""What can be measured of the GPU kernels without a GPU: launches, the compiled code, and tensor cores' rounding.

It ends with a line of JSON. The status is 1 if a kernel lacks its instruction or spills much, or if tiles differ.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MMASIM = "mmasim==2.1.1"
NEWEST = {80: "mma.sync", 90: "wgmma", 100: "tcgen05"}
"""The instruction that every form of a matmul must have. Tiles of attention with under 64 rows may use mma.sync."""
MOST_SPILLED = 256
"""Bytes for a thread. A few kernels spill a little, and the results name them."""
MATMULS = (
    "_linear",
    "_persistent_linear",
    "_grouped_linear",
    "_grouped_weight_grad",
    "_quantized_linear",
    "_quantized_grouped_linear",
)


def compiled(sm, *options):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "scripts/compile_kernels.py", str(sm), *options]
    return list(map(json.loads, subprocess.check_output(command, env=variables, text=True).splitlines()))


def summarize(forms, sm):
    def names(chosen):
        return [f"{one['call']} ({one['kernel']})" for one in chosen]

    def has(one, instruction):
        return any(name.startswith(instruction) for name in one["instructions"])

    wide = [one for one in forms if one["kernel"] in MATMULS or (one["kernel"] == "_attend" and one["tile"][0] >= 64)]
    spills = [one for one in forms if one["spilled_bytes"]]
    return {
        "forms": len(forms),
        "forms_with": {name: sum(has(one, name) for one in forms) for name in NEWEST.values()},
        "most_shared_bytes": max(one["shared_bytes"] for one in forms),
        "spilled_bytes": dict(zip(names(spills), (one["spilled_bytes"] for one in spills), strict=True)),
        "lacking": names(one for one in wide if not has(one, NEWEST[sm])),
    }


def install_mmasim():
    """Into a folder of its own. It needs ninja and a C++ compiler."""
    if not (folder := ROOT / ".peers" / MMASIM).exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, MMASIM]
        subprocess.run(command, stdout=sys.stderr, check=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder / "built")
    sys.path.append(str(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="*", choices=NEWEST, default=list(NEWEST))
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.insert(0, str(ROOT))
    from workloads import launches, tensor_cores

    result = {"launches": launches.by_model()}
    print(result, file=sys.stderr, flush=True)
    for sm in options.sm:
        install_mmasim()
        forms = compiled(sm)
        result[f"sm_{sm}"] = own = summarize(forms, sm) | {"mmasim": tensor_cores.compare_tiles(sm, forms)}
        print(f"sm_{sm}", own, file=sys.stderr, flush=True)
    print(json.dumps(result))
    targets = [result[f"sm_{sm}"] for sm in options.sm]
    differ = any(own["outputs_that_differ"] for one in targets for own in one["mmasim"].values())
    spills = any(size > MOST_SPILLED for one in targets for size in one["spilled_bytes"].values())
    return int(differ or spills or any(one["lacking"] for one in targets))


if __name__ == "__main__":
    sys.exit(main())
