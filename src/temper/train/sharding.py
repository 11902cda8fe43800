"""A model sharded over the ranks by FSDP2.

FSDP owns the fp32 masters, and gathers a layer's in bf16 when the layer is reached. The kernels read packed weights and
add into gradient buffers, so each unit packs after a gather, and frees both again when it has been passed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from temper.kernels import Role, RouterBias, Weight
from temper.kernels.layers import record
from temper.models.decoder import Backbone
from temper.models.module import role_of, weights_of
from temper.models.tensors import StoredTensors
from temper.train.holding import Holding, Pass
from temper.train.optimizer import Trained
from temper.train.ranks import Piece, Ranks

_PRECISION = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


class Sharded(Holding):
    def __init__(
        self,
        model: Backbone,
        role: Role | Callable[[Weight], Role],
        tensors: StoredTensors,
        ranks: Ranks,
        device: torch.device,
        adapters: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`model` is unallocated. A rank reads only its own rows of `tensors`."""
        self.model, self.ranks, model.device = model, ranks, device
        for weight in model.weights():
            weight.allocate(role_of(weight, role), device)
            if isinstance(weight, RouterBias):  # It is small, and must stay fp32.
                weight.load(tensors)
            else:
                _free(weight)
        by_layer = [weights_of(layer) for layer in model.layers]
        inside = {weight for weights in by_layer for weight in weights}
        self._layers = [_Unit(weights) for weights in by_layer]
        self._root = _Unit([weight for weight in model.weights() if weight not in inside], self._layers)
        mesh = init_device_mesh(device.type, (ranks.size,))
        for unit in (*self._layers, self._root):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=_PRECISION)
            assert isinstance(unit, FSDPModule)
            unit.set_gradient_divide_factor(1)  # Losses are already shares of the whole batch's mean.
            unit.set_force_sum_reduction_for_comms(True)
        self._root.to_empty(device=device)
        units = (self._root, *self._layers)
        self._own = {w: _local(shard) for unit in units for w, shard in zip(unit.weights, unit.shards, strict=True)}
        for weight in self._own:
            for name, (rows, start, _) in self._pieces(weight):
                end, adapter = start + len(rows), (adapters or {}).get(name)
                rows.copy_(tensors.rows(name, start, end) if adapter is None else adapter[start:end])
        model.around_layers = [partial(_through, unit) for unit in self._layers]

    def run(self, work: Pass) -> tuple[Tensor, Any]:
        return _through(self._root, lambda _: work(), torch.zeros(1, device=self.model.device))

    def idle(self, passes: int, *, backward: bool) -> None:
        def work() -> tuple[Tensor, None]:
            x = torch.zeros(1, device=self.model.device)
            for unit in self._layers:
                x, _ = _through(unit, lambda x: (x + 0, None), x)
            return x, None

        for _ in range(passes):
            x, _ = self.run(work)
            if backward:
                torch.autograd.backward(x)

    def trained(self, lr: float) -> dict[str, Trained]:
        own = [weight for weight in self.model.weights() if weight.role is Role.TRAINED]
        return {w.name: Trained(self._own[w], lr, w.maps, total_rows=w.shape[0]) for w in own}

    def pieces(self) -> dict[str, Piece]:
        pieces = {name: one for w in self._own if w.role is Role.TRAINED for name, one in self._pieces(w)}
        whole = [weight for weight in self.model.weights() if weight not in self._own and self.ranks.rank == 0]
        return pieces | {name: Piece(rows, 0) for weight in whole for name, rows in weight.master_parts().items()}

    def refresh(self) -> None:
        """Each pass rounds the masters afresh."""

    def _pieces(self, weight: Weight) -> Iterator[tuple[str, Piece]]:
        own, end = self.ranks.rows(weight.shape[0]), 0
        for name, count in weight.parts.items():
            begin, end = end, end + count
            if (start := max(begin, own.start)) < (stop := min(end, own.stop)):
                yield name, Piece(self._own[weight][start - own.start : stop - own.start], start - begin)


def _local(shard: Tensor) -> Tensor:
    """The rank's rows as a plain tensor, with a gradient that FSDP adds into."""
    assert isinstance(shard, DTensor)
    with torch.no_grad():
        local = shard.to_local().detach()
        if shard.requires_grad:
            shard.grad = grad = torch.zeros_like(shard)
            assert isinstance(grad, DTensor)
            local.grad = grad.to_local()
    return local


def _through(unit: "_Unit", work: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor) -> tuple[Tensor, Any]:
    # FSDP reduces a unit's gradients when its input gets one. All ranks must reach that in the same order.
    x = x if x.requires_grad or not torch.is_grad_enabled() else x.detach().requires_grad_()
    rest: list[Any] = []
    return unit(x, work, rest.append), rest[0]


class _Unit(nn.Module):
    def __init__(self, weights: Sequence[Weight], inner: Sequence["_Unit"] = ()) -> None:
        super().__init__()
        self.weights = [weight for weight in weights if not isinstance(weight, RouterBias)]
        self.shards = nn.ParameterList(
            nn.Parameter(torch.empty(weight.shape, device="meta"), weight.role is Role.TRAINED)
            for weight in self.weights
        )
        self.inner = nn.ModuleList(inner)

    def forward(self, x: Tensor, work: Callable[[Tensor], tuple[Tensor, Any]], keep: Callable[[Any], None]) -> Tensor:
        gathered = list(self.shards)
        for whole in gathered:
            whole.grad_dtype = torch.float32
        self.pack(gathered, backward=False)
        x = record(_Entry, self, x, *gathered)
        y, rest = work(x)
        keep(rest)
        self.free()
        out: Tensor = record(_Exit, self, gathered, x, y)
        return out

    def pack(self, gathered: Sequence[Tensor], *, backward: bool) -> None:
        for weight, whole in zip(self.weights, gathered, strict=True):
            for tensor in weight.packed_tensors():
                tensor.untyped_storage().resize_(tensor.nbytes)
            weight.round([whole.detach()])
            if backward and weight.grad is not None:
                weight.grad.untyped_storage().resize_(weight.grad.nbytes)
                weight.grad.zero_()

    def free(self) -> None:
        for weight in self.weights:
            _free(weight)


def _free(weight: Weight) -> None:
    """The tensors stay, since the kernels' autograd nodes and an expert bank hold on to them."""
    for tensor in (*weight.packed_tensors(), weight.master, weight.grad):
        if tensor is not None:
            tensor.untyped_storage().resize_(0)


class _Entry(Function):
    """The unit's first node, and so the last of its backward pass: it hands the kernels' gradients to FSDP."""

    @staticmethod
    def forward(ctx: Any, unit: _Unit, x: Tensor, *gathered: Tensor) -> Tensor:
        ctx.unit = unit
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if weight.grad is None else weight.grad.clone() for weight in ctx.unit.weights]
        ctx.unit.free()
        return None, dx, *grads


class _Exit(Function):
    """The unit's last node. It takes `x`, so that the backward pass reaches the entry even if `y` does not."""

    @staticmethod
    def forward(ctx: Any, unit: _Unit, gathered: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
        ctx.unit, ctx.gathered = unit, gathered
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        ctx.unit.pack(ctx.gathered, backward=True)  # FSDP has just gathered into the same tensors again.
        return None, None, None, dy
