"""Copies between the host and a device that do not make the host wait."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16
"""Triton compiles another binary for a pointer that is aligned less."""
_TYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32", "float64")}


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Queues one copy for all the arrays. They may change as soon as this returns."""
    *starts, size = accumulate((array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays), initial=0)
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = pinned.numpy().data  # torch reuses pinned memory only once its copy is done.
    for array, start in zip(arrays, starts, strict=True):
        memory[start : start + array.nbytes] = array.tobytes()
    whole = pinned.to(device, non_blocking=True)
    typed = {dtype: whole.view(_TYPES[dtype]) for dtype in {array.dtype for array in arrays}}
    return [
        typed[array.dtype].as_strided(array.shape, _strides(array.shape), start // array.itemsize)
        for array, start in zip(arrays, starts, strict=True)
    ]


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of a vector or a matrix."""
    return *shape[1:], 1


@lru_cache
def _download_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """One for each thread, so that none waits for another's work."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Download:
    """Tensors on their way to the host, behind the work that this thread has queued so far.

    They travel beside the work that is queued later, which must not change them.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._sources = self._tensors = tensors  # Their memory may not be reused before the copy is done.
        self._done = None
        if device.type == "cuda":
            stream = _download_stream(device, threading.get_ident())
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._done = stream.record_event()

    def wait(self) -> list[NDArray[Any]]:
        """Does not wait for work that was queued later."""
        if self._done is not None:
            self._done.synchronize()
        return [tensor.numpy() for tensor in self._tensors]
