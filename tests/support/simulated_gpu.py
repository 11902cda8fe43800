"""Two GPUs made of host memory.

A tensor that is asked for on "cuda" is made on the CPU and marked, and from then on says that it is on the GPU. Mixing
it with a tensor from elsewhere fails as it would there. New memory holds rubbish, kernels run in Triton's interpreter,
and a CUDA graph plays the very calls that it captured. Streams, timing and the compiler are not simulated.
"""

import contextlib
import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns
from triton.runtime.interpreter import InterpretedFunction

from tests.support import interpreter

FREE_BYTES = 256 << 20
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_UNCHECKED = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_WAITS = {"item", "tolist", "__int__", "__float__", "__bool__", "__index__", "nonzero", "bincount", "equal"}
_COPIES = {"tensor", "new_tensor", "as_tensor"}
waits = []
"""Each call that made the host wait for a GPU, by name."""


class _Thread(threading.local):
    current, capture, is_in_call = 0, None, False


_thread = _Thread()


def _gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


def _tensors(*values):
    return [one for one in tree_leaves(values) if isinstance(one, Tensor)]


class _Memory:
    """Counts the bytes of the tensors that are on either GPU, as torch's allocator does."""

    def __init__(self):
        self.allocated = self.peak = 0

    def add(self, storage):
        self.allocated += storage.nbytes()
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._remove, storage.nbytes())

    def _remove(self, size):
        self.allocated -= size

    def reset_peak(self, *_):
        self.peak = self.allocated


_memory = _Memory()


def _mark(values, gpu):
    for tensor in _tensors(values) if gpu is not None else ():
        if _gpu_of(tensor) is None:
            tensor.untyped_storage().gpu = gpu
            _memory.add(tensor.untyped_storage())
    return values


def _number(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return None if device.type != "cuda" else _thread.current if device.index is None else device.index


def _refuse_in_capture(what):
    if _thread.capture is not None:
        raise RuntimeError(f"{what} is not permitted while a stream is capturing")


def _wait(what):
    _refuse_in_capture(what)
    waits.append(what)


def _common_gpu(name, args, kwargs):
    tensors = _tensors(args, kwargs)
    gpus = {_gpu_of(one) for one in tensors}
    if name in _UNCHECKED or gpus <= {None}:
        return _gpu_of(tensors[0]) if tensors else None
    indices = _tensors(args[1]) if name in _INDEXING else []
    is_written = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    strays = [one for one in tensors if _gpu_of(one) is None and not any(one is index for index in indices)]
    if len(gpus - {None}) > 1 or any(one.dim() or (is_written and one is args[0]) for one in strays):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {gpus}")
    return (gpus - {None}).pop()


def _move(tensor, args, kwargs):
    other = next((one for one in args if isinstance(one, Tensor)), None)
    places = [one for one in (*args, kwargs.get("device")) if isinstance(one, str | torch.device)]
    if places and torch.device(places[0]).type == "meta":
        return tensor.to(*args, **kwargs)
    gpu = _gpu_of(other) if other is not None else _number(places[0]) if places else _gpu_of(tensor)
    dtypes = [one for one in (*args, kwargs.get("dtype")) if isinstance(one, torch.dtype)]
    if gpu != _gpu_of(tensor):
        is_queued = kwargs.get("non_blocking") and (gpu is None or hasattr(tensor.untyped_storage(), "is_locked"))
        (_refuse_in_capture if is_queued else _wait)("a copy between devices")
    dtype = other.dtype if other is not None else dtypes[0] if dtypes else tensor.dtype
    return _mark(tensor.to(dtype, copy=kwargs.get("copy", False) or gpu != _gpu_of(tensor)), gpu)


def _copies_from_host(name, args):
    """Also true of an index that is a mask, whose count the host needs."""
    if name == "copy_":
        return isinstance(args[1], Tensor) and _gpu_of(args[0]) != _gpu_of(args[1])
    indices = (args[1] if isinstance(args[1], tuple) else args[1:2]) if name in _INDEXING else ()
    return any(
        isinstance(one, list) or (isinstance(one, Tensor) and (_gpu_of(one) is None or one.dtype is torch.bool))
        for one in indices
    )


class _Devices(TorchFunctionMode):
    def __torch_function__(self, func, _, args=(), kwargs=None):
        before, _thread.is_in_call = _thread.is_in_call, True
        try:
            return self._call(func, getattr(func, "__name__", ""), args, kwargs or {})
        finally:
            _thread.is_in_call = before

    def _call(self, func, name, args, kwargs):
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            if (gpu := _gpu_of(args[0])) is None:
                return func(*args)
            return {"device": torch.device("cuda", gpu), "is_cuda": True, "is_cpu": False}[func.__self__.__name__]
        if name == "get_device" and (gpu := _gpu_of(args[0])) is not None:
            return gpu
        if name in ("__get__", "_parse_to", "device"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return _move(args[0], args[1:] if name == "to" else [name], kwargs)
        if kwargs.get("pin_memory"):
            pinned = func(*args, **kwargs | {"pin_memory": False})
            pinned.untyped_storage().is_locked = True
            return pinned
        gpu = _common_gpu(name, args, kwargs)
        if (device := kwargs.get("device")) is not None and (gpu := _number(device)) is not None:
            kwargs = kwargs | {"device": "cpu"}
        if gpu is None:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if name in _WAITS or name in _COPIES or _copies_from_host(name, args):
            _wait(name)
        if name in ("mm", "addmm") and (dtype := kwargs.pop("out_dtype", None)):  # Only cuBLAS has the option.
            args = [one.to(dtype) for one in args]
        result = _mark(func(*args, **kwargs), gpu)
        if name in ("empty", "new_empty", "empty_like"):
            with torch._C._DisableTorchDispatch():
                result.untyped_storage().fill_(0xFF if result.is_floating_point() else 0x7F)
        return result


class _Backward(TorchDispatchMode):
    """What autograd makes by itself is on the device of what it came from."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = func(*args, **kwargs or {})
            gpus = [_gpu_of(one) for one in _tensors(args, kwargs)] or [self._gpu]
            return result if _thread.is_in_call else _mark(result, max(gpus, key=lambda gpu: gpu is not None))


class _Graph(TorchDispatchMode):
    captures = replays = 0

    def capture_begin(self, pool, capture_error_mode):
        assert not gc.isenabled(), "a graph that is collected during a capture spoils it"
        self.calls, _thread.capture = [], self
        _Graph.captures += 1
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        _thread.capture = None

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        result = func(*args, **kwargs or {})

        def again():
            for old, new in zip(_tensors(result), _tensors(func(*args, **kwargs or {})), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(again)
        return result

    def replay(self):
        _Graph.replays += 1
        with torch._C.DisableTorchFunction():
            for call in self.calls:
                call()


class _Stream:
    def __init__(self, device=None, priority=0):
        pass

    def synchronize(self):
        _wait("a stream")

    def wait_stream(self, other):
        pass

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: _wait("an event"))


def _launch(kernel, *arguments, **options):
    with torch._C.DisableTorchFunction():
        if {_gpu_of(one) for one in interpreter.tensors_among(arguments)} != {_thread.current}:
            raise ValueError(f"{kernel.fn.__name__} got a pointer that the current GPU cannot reach")
    if _thread.capture is not None:
        _thread.capture.calls.append(lambda: interpreter.interpret(kernel, arguments, options))
    else:
        interpreter.interpret(kernel, arguments, options)


@contextlib.contextmanager
def _current(device):
    before, _thread.current = _thread.current, _number(device)
    try:
        yield
    finally:
        _thread.current = before


def _in_simulation(function):
    def run(*args, **kwargs):
        is_active = any(isinstance(mode, _Devices) for mode in _get_current_function_mode_stack())
        with contextlib.nullcontext() if is_active else _Devices():
            return function(*args, **kwargs)

    return run


def _run_backward(outputs, grads, *args, _run=torch.autograd._engine_run_backward, **kwargs):
    before, _thread.is_in_call = _thread.is_in_call, False
    try:
        with _Backward(_gpu_of(outputs[0])):
            return _in_simulation(_run)(outputs, _mark(grads, _gpu_of(outputs[0])), *args, **kwargs)
    finally:
        _thread.is_in_call = before


@contextlib.contextmanager
def simulated_gpu():
    from tests.support.workers import ThreadWorker  # It needs Ray, which the tests on a real GPU do not.

    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: _thread.capture is not None,
        "device_count": lambda: 2,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_name": lambda *_: "a simulated GPU",
        "get_device_properties": lambda device: SimpleNamespace(uuid=_number(device), multi_processor_count=4),
        "mem_get_info": lambda *_: (FREE_BYTES, FREE_BYTES),
        **dict.fromkeys(("memory_reserved", "memory_allocated"), lambda *_: _memory.allocated),
        "max_memory_allocated": lambda *_: _memory.peak,
        "reset_peak_memory_stats": _memory.reset_peak,
        **dict.fromkeys(("empty_cache", "synchronize"), lambda *_: None),
        "device": _current,
        "stream": contextlib.nullcontext,
        "graph_pool_handle": object,
        "CUDAGraph": _Graph,
        **dict.fromkeys(("Stream", "default_stream", "current_stream"), _Stream),
    }
    with pytest.MonkeyPatch.context() as patch, _Devices():
        interpreter.mend(patch)
        for name, stand_in in cuda.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr("temper.engine.processes.ProcessWorker", ThreadWorker)  # No other process sees these GPUs.
        patch.setattr("temper.run.build.memory.CUDA_CONTEXT", 0)
        patch.setattr(InterpretedFunction, "run", _launch)
        patch.setattr(threading.Thread, "run", _in_simulation(threading.Thread.run))
        patch.setattr(torch.autograd, "_engine_run_backward", _run_backward)
        # Recomputation compares a saved tensor's device too, which it reads inside an op, where no mark shows.
        patch.setitem(_allowed_determinism_checks_to_fns, "default", lambda one: {"shape": one.shape})
        _Graph.captures = _Graph.replays = 0
        yield _Graph
