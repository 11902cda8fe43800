"""How kernels are launched, which the interpreter does not show."""

from itertools import product
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from temper.kernels.gpu import tiles
from tests.support.models import GPU


def function(x, other, count, rows, scale, WIDTH: tl.constexpr = 8):
    pass


def test_a_form_that_has_run_is_launched_as_triton_launches_it(monkeypatch):
    kernel, calls, forms = triton.JITFunction(function, do_not_specialize=["rows"]), [], []

    def note(*passed):
        """Leaves out the seventh argument, which is made anew for each launch to name it to a profiler."""
        calls.append([id(one) if torch.is_tensor(one) else one for one in passed[:6] + passed[7:]])

    def build(key, *_):
        """Triton's own class for a loaded binary, with `note` as its launcher."""
        forms.append(key)
        binary = CompiledKernel.__new__(CompiledKernel)
        vars(binary).update(name="", src=None, module=0, function=key, packed_metadata=len(forms), _run=note)
        return kernel.device_caches[0][0].setdefault(key, binary)

    driver = mock.Mock(get_current_device=lambda: 0, get_current_stream=lambda _: 77)
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(kernel, "_do_compile", build)
    monkeypatch.setattr(tiles, "_LOADED", {})
    x, options = torch.zeros(64, device=GPU), [{}, {"WIDTH": 16}, {"num_warps": 8}]
    cases = list(product([x, x[1:], x.int()], [None, x], [1, 16, 17, 18, 2**31], [1, 32], options))
    for number, (*arguments, own) in enumerate(cases):
        tiles.launch(kernel, (number + 1, 2, 3)[: 1 + number % 3], *arguments, 0.5, **own)
    first, calls[:] = calls[:], []
    for number, (*arguments, own) in enumerate(cases):
        kernel[(number + 1, 2, 3)[: 1 + number % 3]](*arguments, 0.5, enable_fp_fusion=False, **own)
    assert first == calls and len(forms) == 3 * 2 * 4 * 3
    monkeypatch.setattr(kernel, "run", None)
    tiles.launch(kernel, (1,), x, None, 1, 5, 0.25)
    assert calls[-1][:6] == [1, 1, 1, 77, forms[0], 1] and calls[-1][8:] == [id(x), None, 1, 5, 0.25, 8]
