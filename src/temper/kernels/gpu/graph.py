"""The engine's steps as CUDA graphs. Launching a step's kernels from Python takes longer than running them."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from temper.kernels.devices import urgent_stream

_ROOM_TO_CAPTURE = 2 << 30


class GraphRecorder:
    most_rows = 2048
    """A larger step keeps the GPU busy for longer than Python takes to launch the next."""
    least_room = 4096

    def __init__(self, device: torch.device) -> None:
        """All graphs share one memory pool, so the result of one is valid only until any of them is replayed."""
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream = urgent_stream(device)
        self._buffers: dict[int, Tensor] = {}

    def padded(self, rows: int) -> int:
        """A graph takes a fraction of a second to make, and a few more rows cost next to nothing."""
        if rows <= 16:
            return 1 << (rows - 1).bit_length()
        return rows + -rows % (16 if rows <= 256 else 64 if rows <= 1024 else 128)

    def record(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> "Graph":
        inputs, graph = [self._shared(n, part).copy_(part) for n, part in enumerate(inputs)], torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            result = function(*inputs)  # Triton compiles now, which it may not do in a capture.
            output = self._shared(len(inputs), result)
            if torch.cuda.mem_get_info(self._device)[0] < _ROOM_TO_CAPTURE:
                torch.cuda.empty_cache()  # In a capture, torch runs out of memory sooner than give up its cache.
            with torch.cuda.stream(self._stream), _uncollected():
                # The trainer's thread goes on meanwhile. By default, its allocations would break the capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output.copy_(function(*inputs))
                finally:
                    graph.capture_end()
        return Graph(graph, inputs, output.copy_(result))

    def _shared(self, number: int, like: Tensor) -> Tensor:
        """All graphs keep an input or the output in one buffer, or in the few that it has outgrown."""
        buffer = self._buffers.get(number)
        if buffer is None or len(buffer) < like.numel():
            buffer = self._buffers[number] = like.new_empty(2 * like.numel())
        return buffer[: like.numel()].view(like.shape)


@contextmanager
def _uncollected() -> Iterator[None]:
    """Pauses the garbage collector, which could destroy an earlier engine's graph and so break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph, inputs: Sequence[Tensor], output: Tensor) -> None:
        self._graph, self.output = graph, output
        self._by_type: dict[torch.dtype, dict[int, Tensor]] = {}
        """The inputs of one type are copied by one kernel."""
        for number, tensor in enumerate(inputs):
            if tensor.numel():
                self._by_type.setdefault(tensor.dtype, {})[number] = tensor

    def play(self, inputs: Sequence[Tensor]) -> Tensor:
        for recorded in self._by_type.values():
            torch._foreach_copy_(list(recorded.values()), [inputs[number] for number in recorded])
        self._graph.replay()
        return self.output
