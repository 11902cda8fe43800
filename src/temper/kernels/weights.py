"""A model's weights: an ordinary torch parameter, and a cache of its rounding in the layout that the kernels read.

Engine and trainer both compute with the packed copy, which is why they agree. Autograd, optimizers and FSDP2 see only
the parameter, `master`. The packed copy is made again whenever the master has changed in place. Torch does not count
a write through `.data` or by a kernel, so such a write must be followed by `torch.autograd.graph.increment_version`.

A weight that does not train has only its packed copy. Under FSDP2 every weight has only its master. If such a weight
does not train, that master is bf16, or in 8 bits it is the bytes of the packed copy.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from temper.kernels.backend import KernelBackend, backend_for
from temper.kernels.cpu.runtime import in_huge_pages
from temper.kernels.metadata import FP8
from temper.kernels.quantization import Quantization
from temper.parallel.ranks import ONE_RANK, Ranks


class Role(Enum):
    FORWARD = auto()
    """No gradient reaches the weight or passes through it."""
    FROZEN = auto()
    """Gradients pass through the weight, but it does not train."""
    TRAINED = auto()
    """The weight has an fp32 master, which gets gradients."""


class PackedForm(NamedTuple):
    """Names one packed copy of a weight."""

    transposed: bool = False
    """The backward pass multiplies by the transpose."""
    stack: int = 0
    """Which stack of matrices, in a weight that holds more than one."""


class Gradient(NamedTuple):
    """Where a backward pass puts a weight's gradient."""

    out: Tensor
    accumulate: bool
    """Whether it adds to `out`. Otherwise it must write all of it."""
    for_autograd: Tensor | None
    """What it returns. That is None if `out` is the master's `.grad`."""


PLAIN = PackedForm()
_META = torch.device("meta")
_FP32_VECTORS = (
    *("e_score_correction_bias", "A_log", "dt_bias"),
    *("hc_attn_base", "hc_attn_scale", "hc_ffn_base", "hc_ffn_scale"),
)


def keeps_fp32(name: str) -> bool:
    """Whether a vector is too sensitive for bf16. It then stays fp32 in kernels, in pushes and on disk."""
    return name.endswith(_FP32_VECTORS)


class Weight(nn.Module):
    """One parameter, in which several checkpoint tensors may be fused. `parts` gives the rows of each."""

    master: nn.Parameter | None
    ops: KernelBackend
    is_stack: ClassVar[bool] = False
    """Whether a packed copy holds several matrices."""
    packs_own_rows: ClassVar[bool] = False
    """Whether its packed copy is just its rows in bf16, on a back end that has no layout of its own."""

    def __init__(self, parts: Mapping[str, int], *columns: int, maps: Sequence[int] | None = None) -> None:
        """`maps` gives the rows of each linear map in the weight, for Muon. By default each part is one map."""
        super().__init__()
        self.parts = dict(parts)
        self.maps = list(parts.values() if maps is None and columns else maps or ())
        self.shape = torch.Size((sum(parts.values()), *columns))
        self.ranks = ONE_RANK
        """The ranks among which expert or tensor parallelism divides its rows."""
        self.quantization: Quantization | None = None
        self.packed_dtype = torch.bfloat16
        """The type of a matrix in the forward pass, once it is allocated. The backward pass is always bf16."""
        self._frozen: tuple[Tensor, Tensor] | None = None
        """The scales of an FP8 checkpoint, and the row of them that each of this rank's rows takes."""
        self.role = Role.FORWARD
        self.master = None
        self.is_borrowed = False
        self._cache: dict[PackedForm, Tensor] = {}
        self._cached_version = -1

    @property
    def name(self) -> str:
        """The name of its first tensor in a checkpoint, which outlasts changes to the model's code."""
        return next(iter(self.parts))

    @property
    def is_quantized(self) -> bool:
        return self.packed_dtype.itemsize == 1

    @property
    def is_master_packed(self) -> bool:
        return self.master is not None and self.master.dtype is torch.uint8

    @property
    def keeps_scales(self) -> bool:
        return self._frozen is not None

    def stored_scales(self, name: str, rows: range) -> Tensor | None:
        """The scales of some rows of one of its tensors, if it keeps those of an FP8 checkpoint."""
        stored = self.quantization.stored if self.quantization and self.keeps_scales else None
        return None if stored is None else stored[name].of(rows)

    @property
    def local_shape(self) -> torch.Size:
        """The shape of the part that this rank computes with."""
        return torch.Size((self.shape[0] // self.ranks.size, *self.shape[1:]))

    def divide(self, ranks: Ranks) -> None:
        """Keeps only this rank's equal share of the rows. Call it before `allocate`."""
        assert self.shape[0] % ranks.size == 0
        self.ranks = ranks

    def slices(self, rows: range | None = None) -> dict[str, range]:
        """Where some of the whole weight's rows lie in the checkpoint's tensors. By default, this rank's rows."""
        rows, slices, end = self.ranks.rows(self.shape[0]) if rows is None else rows, {}, 0
        for name, count in self.parts.items():
            begin, end = end, end + count
            if overlap := range(max(begin, rows.start) - begin, min(end, rows.stop) - begin):
                slices[name] = overlap
        return slices

    def allocate(self, role: Role, device: torch.device, memory: torch.device | None = None) -> None:
        """The layout is that of `device`. The tensors are made there too, unless `memory` names another place."""
        self._prepare(role, device)
        if role is Role.TRAINED:
            self.master = nn.Parameter(torch.empty(self.local_shape, device=memory or device))
        self._cache = {form: self._new_packed(form, memory or device) for form in self._forms()}
        in_huge_pages(self._cache[PLAIN])

    def allocate_for_sharding(self, role: Role, device: torch.device) -> None:
        """Makes a master on the meta device and no cache, so that each op packs what FSDP2 has just gathered."""
        self._prepare(role, device)
        master = torch.empty(self.local_shape, device=_META)
        if role is not Role.TRAINED:
            master = (
                self._new_packed(PLAIN, _META).view(torch.uint8).flatten() if self.is_quantized else master.bfloat16()
            )
        self.master = nn.Parameter(master, requires_grad=role is Role.TRAINED)

    def borrow(self, lender: Self) -> None:
        """In place of `allocate`: shares the packed copies of a weight that does not train."""
        assert lender.master is None and lender.shape == self.shape
        self.role, self.ops, self._cache, self.is_borrowed = lender.role, lender.ops, lender._cache, True
        self.packed_dtype, self._frozen = lender.packed_dtype, lender._frozen

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes this rank's rows from whole tensors, and asks for none that it has no rows of."""
        self.load_slices([tensors[name][rows.start : rows.stop] for name, rows in self.slices().items()])

    def load_slices(self, slices: Sequence[Tensor]) -> None:
        """Takes the rows that `slices` names, in that order."""
        if self.master is None:
            self._fill_cache(slices)
        else:
            for rows, source in zip(self.master_parts().values(), slices, strict=True):
                rows.copy_(source)

    def master_parts(self) -> dict[str, Tensor]:
        """Views of the master, under their checkpoint names."""
        if self.master is None:
            return {}
        slices = self.slices()
        return dict(zip(slices, torch.split(self.master.detach(), list(map(len, slices.values()))), strict=True))

    def packed(self, form: PackedForm = PLAIN) -> Tensor:
        """Returns the packed copy that the kernels read, and first renews it if the master has changed."""
        if form.transposed and self.is_quantized:  # It is made for each use, so that the weight stays in 8 bits.
            rows = self.local_shape[0] // (packed := self.packed()).shape[: self.is_stack].numel()
            return self.ops.dequantized_transpose(packed, rows, self.shape[1])
        if form.transposed and not self.ops.COPIES_TRANSPOSES:
            return self.packed(form._replace(transposed=False)).mT
        if (master := self.master) is not None:
            if not self._cache:  # FSDP2 holds the master, and frees it after this layer.
                is_plain = self.packs_own_rows and not self.ops.COPIES_TRANSPOSES and master.dtype is self.packed_dtype
                if is_plain or self.is_master_packed:
                    layout = self._new_packed(form, _META)
                    return master.detach().view(layout.dtype).view(layout.shape)
                return self.pack(master.detach(), form)
            if master._version != self._cached_version:  # Torch counts every change that is made in place.
                self._fill_cache([master.detach()])
                self._cached_version = master._version
        return self._cache[form]

    def pack(self, rows: Tensor, form: PackedForm = PLAIN) -> Tensor:
        """A new packed copy, from all of the rows that this rank computes with."""
        self._pack([rows], form, out := self._new_packed(form, rows.device))
        return out

    def gradient(self) -> Gradient:
        """Where a backward pass is to put the master's gradient: in `.grad`, which this may make, or in a new tensor.

        `torch.autograd.grad` must leave `.grad` alone. It is told from `backward` as torch's checkpoints do it.
        """
        master = self.master
        assert master is not None
        in_place = self.ops.SUMS_IN_PLACE and torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]
        if in_place and master.grad is not None:
            return Gradient(master.grad, True, None)
        new = master.new_empty(master.shape, dtype=torch.float32)
        if in_place:
            master.grad = new
        return Gradient(new, False, None if in_place else new)

    def cached_tensors(self) -> list[Tensor]:
        return list(self._cache.values())

    def packed_from(self, slices: Sequence[Tensor]) -> list[Tensor]:
        """What `cached_tensors` would hold after `load_slices`. The weight itself stays as it is."""
        copies = {form: torch.empty_like(cached) for form, cached in self._cache.items()}
        for form, out in copies.items():
            self._pack(slices, form, out)
        return list(copies.values())

    def choose_dtype(self, eight_bits: torch.dtype, device: torch.device) -> None:
        """Sets `packed_dtype` for a device whose 8-bit type is `eight_bits`. Allocating does this."""
        self.packed_dtype, self._frozen = torch.bfloat16, None
        if self.quantization and eight_bits in self.quantization.dtypes:
            if eight_bits is not FP8 or self.quantization.stored is None:
                self.packed_dtype = eight_bits
            elif all(name in self.quantization.stored for name in self.parts):
                self.packed_dtype, self._frozen = eight_bits, self.quantization.joined_scales(self.slices(), device)

    def _prepare(self, role: Role, device: torch.device) -> None:
        self.role, self.ops = role, backend_for(device)
        self.choose_dtype(self.ops.eight_bit_dtype(device) if self.quantization else torch.bfloat16, device)

    def _frozen_scales(self) -> Tensor | None:
        return None if self._frozen is None else self._frozen[0].index_select(0, self._frozen[1])

    def _fill_cache(self, parts: Sequence[Tensor]) -> None:
        for form, out in self._cache.items():
            self._pack(parts, form, out)

    def _forms(self) -> list[PackedForm]:
        """The packed copies that its role needs."""
        keeps_transpose = self.role is not Role.FORWARD and self.ops.COPIES_TRANSPOSES and not self.is_quantized
        return [PLAIN, PackedForm(transposed=True)] if keeps_transpose else [PLAIN]

    def _new_packed(self, form: PackedForm, device: torch.device) -> Tensor:
        raise NotImplementedError

    def _pack(self, parts: Sequence[Tensor], form: PackedForm, out: Tensor) -> None:
        """`parts` are the checkpoint's tensors, or one tensor that stacks them all."""
        raise NotImplementedError


class Vector(Weight):
    """A norm's gain, or a bias. The kernels read its bf16 rounding as fp32, unless it `keeps_fp32`."""

    def allocate_for_sharding(self, role: Role, device: torch.device) -> None:
        """FSDP2 gathers in bf16, so every rank keeps all of an fp32 vector."""
        if keeps_fp32(self.name):
            self.allocate(role, device)
        else:
            super().allocate_for_sharding(role, device)

    def _forms(self) -> list[PackedForm]:
        return [PLAIN]

    def _new_packed(self, form: PackedForm, device: torch.device) -> Tensor:
        return torch.empty(self.local_shape, device=device)

    def _pack(self, parts: Sequence[Tensor], form: PackedForm, out: Tensor) -> None:
        whole = torch.cat(list(parts))
        out.copy_(whole if keeps_fp32(self.name) else whole.bfloat16())


class Buffer(Vector):
    """A vector that gets no gradient, whatever role it is given."""

    def allocate(self, role: Role, device: torch.device, memory: torch.device | None = None) -> None:
        super().allocate(Role.FORWARD, device, memory)

    def allocate_for_sharding(self, role: Role, device: torch.device) -> None:
        """It is not sharded: every rank keeps all of it."""
        self.allocate(role, device)


class RouterBias(Buffer):
    """A router's bias stays fp32. In bf16 close biases become equal, and most routes change."""

    load_counts: Tensor | None = None
    """If this is set, each backward pass adds how many tokens went to each expert."""

    def master_parts(self) -> dict[str, Tensor]:
        return {} if self.load_counts is None else dict.fromkeys(self.parts, self.packed())


class Matrix(Weight):
    """A linear map or an embedding table, of shape [outputs, inputs]."""

    packs_own_rows = True
    soft_cap: float | None = None
    """If an LM head has one, its logits are soft_cap * tanh(x @ self.T / soft_cap)."""

    def __init__(self, parts: Mapping[str, int], columns: int, *, maps: Sequence[int] | None = None) -> None:
        super().__init__(parts, columns, maps=maps)
        self.adapter: Adapter[Matrix] | None = None
        self.packed_shape = self.shape[0], columns

    def divide(self, ranks: Ranks) -> None:
        super().divide(ranks)
        self.packed_shape = self.local_shape[0], self.shape[1]

    def input_grad(self, dy: Tensor) -> Tensor:
        """The gradient for x, given the gradient `dy` for x @ self.T."""
        return self.ops.input_grad(dy, self.packed(PackedForm(transposed=True)), self.packed_shape[1])

    def weight_grad(self, dy: Tensor, x: Tensor) -> Tensor | None:
        """What autograd gets for the master, given the gradient `dy` for x @ self.T."""
        out, accumulate, for_autograd = self.gradient()
        self._write_grad(dy, x, out, accumulate=accumulate)
        return for_autograd

    def _write_grad(self, dy: Tensor, x: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
        if len(x):
            self.ops.weight_grad(dy, x, out, accumulate=accumulate)
        elif not accumulate:
            out.zero_()

    def _new_packed(self, form: PackedForm, device: torch.device) -> Tensor:
        shape = self.packed_shape[:: -1 if form.transposed else 1]
        return self.ops.new_packed(*shape, device=device, dtype=self.packed_dtype)

    def _pack(self, parts: Sequence[Tensor], form: PackedForm, out: Tensor) -> None:
        if self.is_quantized:
            self.ops.quantize(parts, out, self._frozen_scales())
        else:
            self.ops.pack(parts, out, transpose=form.transposed)


W = TypeVar("W", bound=Weight)


class Adapter(nn.Module, Generic[W]):
    """LoRA: a matrix counts as itself + up @ down. The two are never merged into it, so that models can share it."""

    def __init__(self, down: W, up: W) -> None:
        super().__init__()
        self.down, self.up = down, up
