"""Weights for grouped matmuls: one matrix for each expert, or for each attention head."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from temper.kernels.metadata import Grouping
from temper.kernels.weights import Adapter, PackedForm, Weight
from temper.parallel.ranks import Ranks


class MatrixStack(NamedTuple):
    """Some matrices of shape [outputs, inputs], which lie in `weight`."""

    weight: "GroupedWeight"
    number: int
    """Its place among the weight's stacks."""
    matrices: int
    outputs: int
    inputs: int
    flipped: bool = False
    """Whether the checkpoint stores the transposes."""

    def packed(self, *, transposed: bool = False) -> Tensor:
        return self.weight.packed(PackedForm(transposed, self.number))

    def input_grad(self, dy: Tensor, grouping: Grouping) -> Tensor:
        """The gradient for the row of x behind each row of `dy`, which is the gradient for `grouped_linear`."""
        return self.weight.ops.grouped_linear(dy, grouping, self.packed(transposed=True), self.inputs, self.outputs)


class GroupedWeight(Weight):
    is_stack = True
    stacks: tuple[MatrixStack, ...]

    def split(self, parts: Sequence[Tensor], stack: int) -> list[Sequence[Tensor]]:
        """The rows of each matrix of a stack, from the checkpoint's tensors or from one tensor that stacks them all."""
        raise NotImplementedError

    def matrices(self, whole: Tensor, stack: int) -> Tensor:
        """A view [matrices, outputs, inputs] of a stack, in a tensor of the master's shape."""
        raise NotImplementedError

    def weight_grad(self, stack: MatrixStack, dy: Tensor, x: Tensor, grouping: Grouping) -> Tensor | None:
        """What autograd gets for the master, given the gradient `dy` for `grouped_linear(x, stack, grouping)`."""
        out, accumulate, for_autograd = self.gradient()
        if self.stacks[1:] and not accumulate:
            out.zero_()  # For the rows of the other stacks.
        self.ops.grouped_weight_grad(dy, x, grouping, self.matrices(out, stack.number), accumulate=accumulate)
        return for_autograd

    def _forms(self) -> list[PackedForm]:
        return [form._replace(stack=stack.number) for form in super()._forms() for stack in self.stacks]

    def _new_packed(self, form: PackedForm, device: torch.device) -> Tensor:
        stack = self.stacks[form.stack]
        rows, columns = (stack.inputs, stack.outputs) if form.transposed else (stack.outputs, stack.inputs)
        return self.ops.new_packed(rows, columns, stack.matrices, device=device, dtype=self.packed_dtype)

    def _pack(self, parts: Sequence[Tensor], form: PackedForm, out: Tensor) -> None:
        if self.is_quantized:
            self.ops.quantize(parts, out, self._frozen_scales())
        elif len(parts) == 1 and not self.ops.COPIES_TRANSPOSES:
            out.copy_(self.matrices(parts[0], form.stack))  # One launch, and not one for each expert.
        else:
            for rows, packed in zip(self.split(parts, form.stack), out, strict=True):
                self.ops.pack(rows, packed, transpose=form.transposed != self.stacks[form.stack].flipped)


class Experts(GroupedWeight):
    """One projection of every routed expert. `parts` lists each expert's tensors in turn."""

    packs_own_rows = True

    def __init__(self, parts: Mapping[str, int], columns: int, count: int) -> None:
        super().__init__(parts, columns)
        self.stack = MatrixStack(self, 0, count, self.shape[0] // count, columns)
        self.stacks = (self.stack,)
        self.adapter: Adapter[Experts] | None = None

    def divide(self, ranks: Ranks) -> None:
        super().divide(ranks)
        self.stack = self.stack._replace(matrices=self.stack.matrices // ranks.size)
        self.stacks = (self.stack,)

    def split(self, parts: Sequence[Tensor], stack: int) -> list[Sequence[Tensor]]:
        count = self.stack.matrices
        parts = parts[0].chunk(count) if len(parts) == 1 else parts
        each = len(parts) // count
        return [parts[index * each : (index + 1) * each] for index in range(count)]

    def matrices(self, whole: Tensor, stack: int) -> Tensor:
        return torch.unflatten(whole, 0, (self.stack.matrices, -1))


class LatentUp(GroupedWeight):
    """MLA's kv_b_proj. A head's key rows are absorbed into its query, and its value rows follow attention."""

    def __init__(self, name: str, heads: int, key_dim: int, value_dim: int, latent: int) -> None:
        super().__init__({name: heads * (key_dim + value_dim)}, latent, maps=[key_dim, value_dim] * heads)
        self.keys = MatrixStack(self, 0, heads, latent, key_dim, flipped=True)
        self.values = MatrixStack(self, 1, heads, value_dim, latent)
        self.stacks = self.keys, self.values

    def split(self, parts: Sequence[Tensor], stack: int) -> list[Sequence[Tensor]]:
        return [[rows] for rows in torch.split(parts[0], self.maps)[stack::2]]

    def matrices(self, whole: Tensor, stack: int) -> Tensor:
        by_head, key_dim = torch.unflatten(whole, 0, (self.keys.matrices, -1)), self.keys.inputs
        return by_head[:, key_dim:] if stack else by_head[:, :key_dim].mT
