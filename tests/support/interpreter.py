"""Triton's interpreter, with the bf16 arithmetic that it lacks, and with every access checked against its tensor."""

import threading

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

launched = set()
"""The names of the kernels that have run."""
_one_at_a_time = threading.Lock()  # The interpreter's state is global.
_extents, _patched = [], set()
_FLOATS = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def _wide(handle):
    if handle.dtype.scalar == tl.float8e4nv:
        return _FP8_VALUES[handle.data]
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _rounded(values, to):
    dtype, bits = _FLOATS[to]
    return torch.from_numpy(np.array(values, np.float32)).to(dtype).view(bits).numpy()


def _check_inside(pointers, mask):
    used = pointers.data[np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)]
    if not used.size or any(start <= used.min() and used.max() < end for start, end in _extents):
        return
    if not np.any([(start <= used) & (used < end) for start, end in _extents], 0).all():  # It may read two at once.
        raise IndexError("a kernel reached outside its tensors")


def mend(patch):
    """Unmended, the interpreter truncates to bf16, rounds FP8's ties up, and multiplies bf16's bits as integers."""
    cast, patch_language = InterpreterBuilder.cast_impl, interpreter._patch_lang

    def cast_impl(self, source, to):
        if source.dtype.scalar not in _FLOATS and to.scalar not in _FLOATS:
            return cast(self, source, to)
        return TensorHandle(_rounded(_wide(source), to.scalar) if to.scalar in _FLOATS else _wide(source), to.scalar)

    def create_dot(self, a, b, sums, *_):
        assert a.dtype.scalar == b.dtype.scalar and a.dtype.scalar in (*_FLOATS, tl.int8)
        left, right, total = _wide(a).astype(np.float64), _wide(b).astype(np.float64), sums.data
        step = 256 // a.dtype.scalar.primitive_bitwidth  # Tensor cores round after each 16 products, or 32 in 8 bits.
        for k in range(0, left.shape[-1], step):
            total = (left[..., k : k + step] @ right[..., k : k + step, :] + total).astype(sums.data.dtype)
        return TensorHandle(total, sums.dtype.scalar)

    def checked(access, mask_at):
        def call(self, pointers, *rest, **options):
            _check_inside(pointers, rest[mask_at])
            return access(self, pointers, *rest, **options)

        return call

    def patch_once(function):
        """Doing it for each call of a device function takes most of the time."""
        if (module := function.__module__) not in _patched:
            _patched.add(module)
            return patch_language(function)
        return None

    patch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    patch.setattr(InterpreterBuilder, "create_fp_to_fp", lambda self, source, to, _: cast_impl(self, source, to))
    patch.setattr(InterpreterBuilder, "create_dot", create_dot)
    patch.setattr(InterpreterBuilder, "create_masked_load", checked(InterpreterBuilder.create_masked_load, 0))
    patch.setattr(InterpreterBuilder, "create_masked_store", checked(InterpreterBuilder.create_masked_store, 1))
    patch.setattr(interpreter, "_patch_lang", patch_once)


def tensors_among(arguments):
    arguments = [one.base if isinstance(one, TensorDescriptor) else one for one in arguments]
    return [one for one in arguments if isinstance(one, torch.Tensor)]


def interpret(kernel, arguments, options, _run=InterpretedFunction.run):
    with _one_at_a_time, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), np.errstate(all="ignore"):
        storages = [one.untyped_storage() for one in tensors_among(arguments)]
        _extents[:] = [(one.data_ptr(), one.data_ptr() + one.nbytes()) for one in storages]
        _patched.clear()
        launched.add(kernel.fn.__name__)
        _run(kernel, *arguments, **options)
