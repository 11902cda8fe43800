"""Weights that hold one matrix for each expert, or for each head."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from temper.kernels.weights import Role, Weight


class Bank:
    """`count` matrices [outputs, inputs], packed. With `flipped`, the checkpoint stores their transposes."""

    def __init__(
        self, owner: Weight, count: int, outputs: int, inputs: int, device: torch.device, *, flipped: bool = False
    ) -> None:
        self.outputs, self.inputs, self.flipped, self._ops = outputs, inputs, flipped, owner.ops
        self.packed = self._ops.new_packed(outputs, inputs, count, device=device)
        self.tensors = [self.packed]
        if owner.role is not Role.FORWARD and self._ops.COPIES_TRANSPOSES:
            self.tensors.append(self._ops.new_packed(inputs, outputs, count, device=device))
        self.master: Tensor | None = None
        self.grads: Sequence[Tensor] = ()

    @property
    def transposed(self) -> Tensor:
        return self.tensors[1] if self._ops.COPIES_TRANSPOSES else self.packed.mT

    def put(self, index: int, parts: Sequence[Tensor]) -> None:
        for packed, transpose in zip(self.tensors, (self.flipped, not self.flipped), strict=False):
            self._ops.pack(parts, packed[index], transpose=transpose)

    def add_grad(self, index: int, dy: Tensor, x: Tensor) -> None:
        self._ops.add_weight_grad(*((x, dy) if self.flipped else (dy, x)), self.grads[index])


class Experts(Weight):
    """`parts` lists each expert's tensors in turn."""

    def __init__(self, parts: Mapping[str, int], columns: int, count: int) -> None:
        super().__init__(parts, columns)
        self.count = count

    def _make_forms(self, device: torch.device) -> None:
        self.bank = Bank(self, self.count, self.shape[0] // self.count, self.shape[1], device)
        if self.grad is not None:
            self.bank.master, self.bank.grads = self.master, self.grad.chunk(self.count)

    def forward_tensors(self) -> list[Tensor]:
        return [self.bank.packed]

    def packed_tensors(self) -> list[Tensor]:
        return self.bank.tensors

    def round(self, parts: Sequence[Tensor]) -> None:
        parts = parts[0].chunk(self.count) if len(parts) == 1 else parts
        each = len(parts) // self.count
        for index in range(self.count):
            self.bank.put(index, parts[index * each : (index + 1) * each])


class LatentUp(Weight):
    """MLA's kv_b_proj. A head's key rows are absorbed into its query, and its value rows follow attention."""

    def __init__(self, name: str, heads: int, key_dim: int, value_dim: int, latent: int) -> None:
        super().__init__({name: heads * (key_dim + value_dim)}, latent, maps=[key_dim, value_dim] * heads)

    def _make_forms(self, device: torch.device) -> None:
        heads, (key_dim, value_dim), latent = len(self.maps) // 2, self.maps[:2], self.shape[1]
        self.keys = Bank(self, heads, latent, key_dim, device, flipped=True)
        self.values = Bank(self, heads, value_dim, latent, device)
        if self.grad is not None:
            grads = torch.split(self.grad, self.maps)
            self.keys.master = self.values.master = self.master
            self.keys.grads, self.values.grads = grads[::2], grads[1::2]

    def forward_tensors(self) -> list[Tensor]:
        return [self.keys.packed, self.values.packed]

    def packed_tensors(self) -> list[Tensor]:
        return self.keys.tensors + self.values.tensors

    def round(self, parts: Sequence[Tensor]) -> None:
        for index, rows in enumerate(torch.split(parts[0], self.maps)):
            (self.values if index % 2 else self.keys).put(index // 2, [rows])
