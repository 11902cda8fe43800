"""Runs the matmul in Triton's interpreter with each of its tiles, while mmasim does the tensor cores' arithmetic.

Each tile gets the instruction that the compiler chose for it.
"""

import re
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from temper.kernels import gpu
from temper.kernels.gpu import products, quantized
from tests.support.simulated_gpu import simulated_gpu

ROWS, OUTPUTS, INPUTS = 70, 40, 200
ARCHITECTURES = {80: "Ampere", 90: "Hopper", 100: "Blackwell"}


def _simulator(sm, instruction, operands):
    from mmasim import nv_ptx

    name, types = ARCHITECTURES[sm], f"f32.{operands}.{operands}"
    if instruction.startswith("tcgen05"):  # Its shape is an operand, and does not change its arithmetic.
        kind = re.search(r"kind::\w+", instruction).group()
        return nv_ptx.TCGen05MMA(name, f"m64n32k{16 if operands == 'bf16' else 32}.{kind}.{types}")
    shape = re.search(r"m\d+n\d+k\d+", instruction).group()
    if instruction.startswith("wgmma"):
        return nv_ptx.WGMMA(name, f"{shape}.{types}")
    return nv_ptx.MMA(name, f"{shape}.{types}.f32")


def _with_simulator(simulator):
    def create_dot(_, a, b, sums, *__):
        """Only the tile's first rows and columns can be real ones. The others are not worth the time."""
        left, right = (torch.from_numpy(np.array(one.data)).view(simulator.a_type) for one in (a, b))
        out = torch.from_numpy(np.array(sums.data))
        left, right = torch.broadcast_tensors(left[:ROWS, None], right.T[None, :OUTPUTS])
        out[:ROWS, :OUTPUTS] = simulator.dpa(left, right, out[:ROWS, :OUTPUTS])
        return TensorHandle(out.numpy(), tl.float32)

    return patch.object(InterpreterBuilder, "create_dot", create_dot)


def _compare(sm, forms, module, dtype):
    """In bf16 it also cuts the inner dimension in two, to show that the simulation does see a change of order."""
    torch.manual_seed(0)
    x, weight = ((torch.randn(rows, INPUTS) * torch.randn(rows, INPUTS).exp()).bfloat16() for rows in (ROWS, OUTPUTS))
    exact, is_bf16 = x.double() @ weight.double().T, dtype is torch.bfloat16
    kernels, operands = (("_linear", "_persistent_linear"), "bf16") if is_bf16 else (("_quantized_linear",), "e4m3")
    tiles = {tuple(one["tile"]): one["instructions"] for one in forms if one["kernel"] in kernels}
    simulators = {tile: _simulator(sm, instruction, operands) for tile, (instruction,) in tiles.items()}
    with simulated_gpu():
        x, weight, results = x.cuda(), weight.cuda(), []

        def product(rows, inputs=slice(None)):
            packed = own = weight[:, inputs].contiguous()
            if not is_bf16:
                gpu.quantize([own], packed := gpu.new_packed(*own.shape, device=own.device, dtype=dtype))
            return gpu.linear(x[rows, inputs], packed, OUTPUTS, None, None, torch.float32).cpu()

        with patch("torch.cuda.get_device_capability", return_value=divmod(sm, 10)):
            tilings = module.usable_tiles(x.device)
        for tiling in tilings:
            if simulator := simulators.get((tiling["ROWS"], tiling["COLUMNS"])):
                with patch.object(module, "_tiling", return_value=tiling), _with_simulator(simulator):
                    results += product(slice(None)), product(slice(ROWS - 5, ROWS))
                    split = product(slice(5), slice(128)) + product(slice(5), slice(128, None))
    assert (results[0] - exact).norm() < (1e-5 if is_bf16 else 0.1) * exact.norm()
    differ = sum(int((one != results[0][-len(one) :]).sum()) for one in results)
    control = {"share_that_split_k_changes": round(float((split != results[0][:5]).float().mean()), 2)}
    return {"tiles": len(results) // 2, "outputs_that_differ": differ} | (control if is_bf16 else {})


def compare_tiles(sm, forms):
    """Before Hopper the 8-bit products are of integers, and so exact."""
    result = {"bf16": _compare(sm, forms, products, torch.bfloat16)}
    if sm >= 90:
        result["fp8"] = _compare(sm, forms, quantized, torch.float8_e4m3fn)
    return result
