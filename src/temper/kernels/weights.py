"""A parameter in the forms that the kernels need. Both sides compute with its bf16 rounding."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Self

import torch
from torch import Tensor, nn

from temper.kernels.backend import Backend, backend_for
from temper.kernels.cpu.runtime import in_huge_pages


class Role(Enum):
    FORWARD = auto()
    """No gradient reaches it or passes through it."""
    FROZEN = auto()
    """Gradients pass through it."""
    TRAINED = auto()
    """It has an fp32 master, into whose `grad` the backward kernels add."""


class Weight(nn.Module):
    """Empty until loaded. `parts` gives the checkpoint tensors that are stacked in it, and the rows of each."""

    master: nn.Parameter | None
    rounded: Tensor
    ops: Backend

    def __init__(self, parts: Mapping[str, int], *columns: int, maps: Sequence[int] | None = None) -> None:
        """`maps` gives the rows of each linear map in it, such as a head's: by default its parts. A table has none."""
        super().__init__()
        self.parts = dict(parts)
        self.maps = list(parts.values() if maps is None and columns else maps or ())
        self.shape = torch.Size((sum(parts.values()), *columns))
        self.role = Role.FORWARD
        self.master = None
        self.is_borrowed = False

    @property
    def name(self) -> str:
        """That of its first tensor in a checkpoint, which outlasts changes to the model's code."""
        return next(iter(self.parts))

    def allocate(self, role: Role, device: torch.device, memory: torch.device | None = None) -> None:
        """In the layout for `device`. Its tensors are made there, or else on `memory`."""
        self.role, self.ops = role, backend_for(device)
        if role is Role.TRAINED:
            self.master = nn.Parameter(torch.empty(self.shape, device=memory or device))
            self.master.grad = torch.zeros_like(self.master)
        self._make_forms(memory or device)

    def borrow(self, lender: Self) -> None:
        """In place of `allocate`: uses the very tensors of a weight that nothing trains."""
        assert lender.master is None and lender.shape == self.shape
        vars(self).update({key: one for key, one in vars(lender).items() if key[0] != "_" and key != "adapter"})
        self.is_borrowed = True

    def _make_forms(self, device: torch.device) -> None:
        raise NotImplementedError

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        if self.master is None:
            self.round([tensors[name] for name in self.parts])
            return
        for name, rows in self.master_parts().items():
            rows.copy_(tensors[name])
        self.refresh()

    def refresh(self) -> None:
        """Round the master again, after it has changed."""
        if self.master is not None:
            self.round([self.master.detach()])

    def master_parts(self) -> dict[str, Tensor]:
        if self.master is None:
            return {}
        return dict(zip(self.parts, torch.split(self.master.detach(), list(self.parts.values())), strict=True))

    def forward_tensors(self) -> list[Tensor]:
        """All that the forward pass reads."""
        return [self.rounded]

    def packed_tensors(self) -> list[Tensor]:
        """All that `round` writes."""
        return self.forward_tensors()

    @property
    def grad(self) -> Tensor | None:
        return None if self.master is None else self.master.grad

    def round(self, parts: Sequence[Tensor]) -> None:
        """Sets the forms that the kernels read, from the parts or from one tensor of them all."""
        raise NotImplementedError


class Vector(Weight):
    """A gain or a bias."""

    def _make_forms(self, device: torch.device) -> None:
        self.rounded = torch.empty(self.shape, device=device)

    def round(self, parts: Sequence[Tensor]) -> None:
        self.rounded.copy_(torch.cat(list(parts)).bfloat16())


class RouterBias(Vector):
    """Stays fp32: in bf16 close biases become equal, and most tokens get other experts. It has no gradient."""

    load_counts: Tensor | None = None
    """If set, each backward pass adds how many tokens went to each expert."""

    def allocate(self, role: Role, device: torch.device, memory: torch.device | None = None) -> None:
        super().allocate(Role.FORWARD, device, memory)

    def master_parts(self) -> dict[str, Tensor]:
        return {} if self.load_counts is None else dict.fromkeys(self.parts, self.rounded)

    def round(self, parts: Sequence[Tensor]) -> None:
        self.rounded.copy_(parts[0])


class Matrix(Weight):
    """[outputs, inputs]"""

    transposed: Tensor

    def __init__(self, parts: Mapping[str, int], columns: int, *, maps: Sequence[int] | None = None) -> None:
        super().__init__(parts, columns, maps=maps)
        self.adapter: Adapter | None = None
        self.packed_shape = self.shape[0], columns

    def _make_forms(self, device: torch.device) -> None:
        self.rounded = in_huge_pages(self.ops.new_packed(*self.packed_shape, device=device))
        if self._has_copy:
            self.transposed = self.ops.new_packed(*reversed(self.packed_shape), device=device)

    @property
    def _has_copy(self) -> bool:
        return self.role is not Role.FORWARD and self.ops.COPIES_TRANSPOSES

    def packed_tensors(self) -> list[Tensor]:
        return [self.rounded, self.transposed] if self._has_copy else [self.rounded]

    def round(self, parts: Sequence[Tensor]) -> None:
        self.ops.pack(parts, self.rounded)
        if self._has_copy:
            self.ops.pack(parts, self.transposed, transpose=True)

    def backward(self, dy: Tensor, x: Tensor | None) -> Tensor:
        """The gradient for `x`, given that for x @ self.T. Adds this matrix's own to its master's."""
        if self.grad is not None and x is not None:
            self._add_grad(dy, x, self.grad)
        transposed = self.transposed if self.ops.COPIES_TRANSPOSES else self.rounded.T
        return self.ops.input_grad(dy, transposed, self.packed_shape[1])

    def _add_grad(self, dy: Tensor, x: Tensor, grad: Tensor) -> None:
        self.ops.add_weight_grad(dy, x, grad)


class Adapter(nn.Module):
    """LoRA: the matrix counts as itself + up @ down. The two are never merged into it, so models can share it."""

    def __init__(self, down: Matrix, up: Matrix) -> None:
        super().__init__()
        self.down, self.up = down, up
