"""LoRA: a frozen matrix W counts as W + (alpha / rank) B A, and only A and B train."""

import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Self

import torch
from pydantic import Field, field_validator
from torch import Tensor

from temper.errors import InputError
from temper.kernels import Adapter, Experts, Grouping, Matrix, MatrixStack, PackedForm, Role, Weight
from temper.models.base import Model, is_indexer, is_projection
from temper.models.tensors import round_stochastically
from temper.seeds import derive_seed
from temper.settings import Settings

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
LR_FACTOR = 10
"""The default learning rate is this many times higher for adapters than for a whole model."""
ALL_LINEAR, EXPERTS = "all-linear", "experts"
_ROUTED = re.compile(r"(^|\.)experts(\.gate_up_proj|\.down_proj)?$")
"""A target must say `experts` to choose routed experts. `down_proj` alone means the dense ones."""
_EXPERT = re.compile(r"\.experts\.\d+\.\w+$")


class LoraConfig(Settings):
    """Low-rank adapters, which train in place of the model's own weights."""

    rank: int = Field(16, ge=1, le=1024)
    """The rank of each adapter."""
    alpha: float = Field(32, gt=0, le=1e6)
    """An adapter's update is scaled by `alpha` / `rank`."""
    targets: tuple[str, ...] | None = Field(None, min_length=1)
    """The ends of the names of modules to adapt, such as `q_proj`, or `experts`. The default is `all-linear`."""

    @field_validator("targets", mode="before")
    @classmethod
    def _as_peft_spells_them(cls, targets: object) -> object:
        return None if targets == ALL_LINEAR else [targets] if isinstance(targets, str) else targets

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def adapts_experts(self) -> bool:
        return any(_ROUTED.search(end) for end in self.targets or ())

    def chosen(self, modules: Sequence[str], routed: Sequence[str] = ()) -> set[str]:
        """Chooses among linear layers, and among the `routed` experts' projections, such as `mlp.experts.down_proj`."""

        def matching(end: str) -> set[str]:
            if end == ALL_LINEAR:
                return set(modules)
            names = [*modules, *routed] if _ROUTED.search(end) else modules
            found = {name for name in names if f".{name}".endswith(f".{end}")}
            found |= {name for name in routed if f".{name.rpartition('.')[0]}".endswith(f".{end}")}
            if not found:
                ends = [*dict.fromkeys(module.rpartition(".")[2] for module in modules), *[EXPERTS] * bool(routed)]
                raise InputError(f"lora.targets: {end!r} cannot take an adapter in this model; {', '.join(ends)} can")
            return found

        return set().union(*map(matching, self.targets or [ALL_LINEAR]))

    def for_critic(self, weights: Iterable[Weight]) -> Self:
        """A critic adapts all linear layers among `weights`, and its routed experts if the actor adapts any."""
        with_experts = self.adapts_experts and any(isinstance(weight, Experts) for weight in weights)
        return self.model_copy(update={"targets": (ALL_LINEAR, EXPERTS) if with_experts else None})


class _Up(Matrix):
    """The B matrices of a fused linear layer. They are packed block-diagonally, so that one matmul serves all."""

    packs_own_rows = False

    def __init__(self, stacked: Mapping[str, int], adapted: Sequence[str], config: LoraConfig) -> None:
        super().__init__({module + UP: stacked[module] for module in adapted}, config.rank)
        self.packed_shape, self._scale = (sum(stacked.values()), config.rank * len(adapted)), config.scale
        self._places: list[tuple[slice, slice]] = []
        for (module, rows), end in zip(stacked.items(), accumulate(stacked.values()), strict=True):
            if module in adapted:
                column = config.rank * len(self._places)
                self._places.append((slice(end - rows, end), slice(column, column + config.rank)))

    def _pack(self, parts: Sequence[Tensor], form: PackedForm, out: Tensor) -> None:
        # Rounded before it is scaled, since an engine in another process gets it in bf16.
        scaled = torch.cat(list(parts)).bfloat16().float() * self._scale
        whole = scaled.new_zeros(self.packed_shape)
        for place, part in zip(self._places, torch.split(scaled, list(self.parts.values())), strict=True):
            whole[place] = part
        super()._pack([whole], form, out)

    def weight_grad(self, dy: Tensor, x: Tensor) -> Tensor:
        self._write_grad(dy, x, whole := dy.new_empty(self.packed_shape, dtype=torch.float32))
        return torch.cat([whole[place] for place in self._places]).mul_(self._scale)


class _ExpertsUp(Experts):
    """The B matrices of one projection of the routed experts. Like `_Up`, they are packed with their scale."""

    packs_own_rows = False

    def __init__(self, adapted: Experts, config: LoraConfig) -> None:
        rows = {module + UP: count for module, count in _modules_in(adapted).items()}
        super().__init__(rows, config.rank, adapted.stack.matrices)
        self._scale = config.scale

    def _pack(self, parts: Sequence[Tensor], form: PackedForm, out: Tensor) -> None:
        super()._pack([torch.cat(list(parts)).bfloat16().float() * self._scale], form, out)

    def weight_grad(self, stack: MatrixStack, dy: Tensor, x: Tensor, grouping: Grouping) -> Tensor:
        grad = dy.new_empty(self.local_shape, dtype=torch.float32)
        self.ops.grouped_weight_grad(dy, x, grouping, self.matrices(grad, stack.number))
        return grad.mul_(self._scale)


def attach(weights: Collection[Weight], config: LoraConfig) -> None:
    """Adds adapters before `divide` and `allocate`. kv_b_proj, routers, indexers and embeddings take none."""
    matrices = {
        weight: _modules_in(weight) for weight in weights if isinstance(weight, Matrix) and is_projection(weight)
    }
    routed = {fused_name(weight.name.removesuffix(".weight")): weight for weight in weights if type(weight) is Experts}
    chosen = config.chosen([module for stacked in matrices.values() for module in stacked], list(routed))
    for matrix, stacked in matrices.items():
        if adapted := [module for module in stacked if module in chosen]:
            down = Matrix({module + DOWN: config.rank for module in adapted}, matrix.shape[1])
            matrix.adapter = Adapter[Matrix](down, _Up(stacked, adapted, config))
    for experts in (routed[name] for name in chosen & routed.keys()):
        rows = {shared_down(module): config.rank for module in _modules_in(experts)}
        experts.adapter = Adapter(Experts(rows, experts.shape[1], len(rows)), _ExpertsUp(experts, config))


def _modules_in(weight: Weight) -> dict[str, int]:
    return {name.removesuffix(".weight"): rows for name, rows in weight.parts.items()}


def is_expert(module: str) -> bool:
    return _EXPERT.search(module) is not None


def fused_name(module: str) -> str:
    """transformers holds all experts in one parameter: `experts.3.up_proj` lies in `experts.gate_up_proj`."""
    return re.sub(r"\.\d+(\.\w+)$", r"\1", shared_down(module).removesuffix(DOWN))


def shared_down(module: str) -> str:
    """The name of A for a routed expert's matrix. As in PEFT, `gate_proj` and `up_proj` share one."""
    return re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", module) + DOWN


def down_of(module: str, adapters: Container[str]) -> str:
    """The name of a module's A among `adapters`."""
    return module + DOWN if module + DOWN in adapters else shared_down(module)


def is_adapter(weight: Weight) -> bool:
    return weight.name.endswith((DOWN, UP))


def adapter_role(weight: Weight) -> Role:
    """Returns a weight's role in a policy that trains only its adapters."""
    return Role.TRAINED if is_adapter(weight) else Role.FORWARD if is_indexer(weight) else Role.FROZEN


def initial_adapter(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """Initialises an adapter's matrix as PEFT does. B is zero, so the model starts equal to its base."""
    if name.endswith(UP):
        return torch.zeros(*shape)
    generator, bound = torch.Generator().manual_seed(derive_seed(seed, name)), shape[1] ** -0.5
    return torch.empty(*shape).uniform_(-bound, bound, generator=generator)


def initial_adapters(model: Model, seed: int) -> Mapping[str, Tensor]:
    return _InitialAdapters({name: shape for name, shape in model.shapes().items() if name.endswith((DOWN, UP))}, seed)


class _InitialAdapters(Mapping[str, Tensor]):
    """Each is made when it is asked for, since a rank needs only those of its own experts."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], seed: int) -> None:
        self._shapes, self._seed = shapes, seed

    def __getitem__(self, name: str) -> Tensor:
        return initial_adapter(name, self._shapes[name], self._seed)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def adapted_modules(adapters: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(UP) for name in adapters if name.endswith(UP)]


def merge(name: str, weight: Tensor, delta: Tensor) -> Tensor:
    """Returns weight + delta, rounded stochastically to the weight's own type."""
    return round_stochastically(name, weight.float() + delta, weight.dtype)


class MergedWeights(Mapping[str, Tensor]):
    """The adapted matrices with their adapters merged in. Each is computed when it is asked for."""

    def __init__(self, adapters: Mapping[str, Tensor], scale: float, add: Callable[[str, Tensor], Tensor]) -> None:
        """`add` takes a matrix's name and an update of shape [outputs, inputs], and returns their sum."""
        self._adapters, self._scale, self._add = adapters, scale, add
        self._modules = {f"{module}.weight": module for module in adapted_modules(adapters)}

    def __getitem__(self, name: str) -> Tensor:
        return self._add(name, self.delta(name))

    def delta(self, name: str) -> Tensor:
        module = self._modules[name]
        up, down = (self._adapters[part].cpu().float() for part in (module + UP, down_of(module, self._adapters)))
        return up @ down * self._scale

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)
