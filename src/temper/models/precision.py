"""Which of a model's matrices `precision = "8bit"` quantizes, and the values that they then have."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from temper.kernels import Experts, Matrix, Weight
from temper.kernels.metadata import FP8, SCALE_BLOCK
from temper.kernels.quantization import Quantization, rounded, rounded_stochastically
from temper.models.base import is_projection
from temper.models.config import ModelConfig
from temper.models.lora import MergedWeights
from temper.seeds import derive_seed

_SENSITIVE = {
    *("in_proj_a", "in_proj_b", "in_proj_ba", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj"),
    *("eh_proj", "per_layer_model_projection", "per_layer_input_gate", "per_layer_projection"),
}
"""Small projections that stay bf16: linear attention's gates, and those that take in an embedding."""


def set_precision(weights: Iterable[Weight], config: ModelConfig, head: Matrix | None = None) -> None:
    """Call it before adapters are attached. FP8 has too few digits for the `head`, but int8 has enough."""
    if config.precision == "bf16":
        return
    for weight in weights:
        if weight is head:
            weight.quantization = Quantization((torch.int8,))
        elif isinstance(weight, Experts) or (is_projection(weight) and weight.name.split(".")[-2] not in _SENSITIVE):
            weight.quantization = Quantization(stored=config.fp8_scales)


def packed_bytes(weight: Weight, *, gpu: bool) -> float:
    """The bytes for each parameter that the forward pass reads. A GPU is taken to have FP8."""
    dtypes = weight.quantization.dtypes if weight.quantization else ()
    return 1 + 4 / SCALE_BLOCK if (FP8 if gpu else torch.int8) in dtypes else 2


class AsComputed(Mapping[str, Tensor]):
    """The `changed` tensors and all that are quantized, with the values that the forward pass gives them.

    A matrix with an adapter merged into it is rounded at random, since the nearest code would undo a small update.
    """

    def __init__(
        self, weights: Iterable[Weight], stored: Mapping[str, Tensor], changed: Mapping[str, Tensor] | None = None
    ) -> None:
        self._stored, self._changed = stored, changed or {}
        self._quantized = {name: weight for weight in weights if weight.is_quantized for name in weight.parts}
        self._names = dict.fromkeys([*self._changed, *self._quantized])
        self.in_fp8 = {name for name, weight in self._quantized.items() if weight.keeps_scales}
        """The tensors that an FP8 checkpoint's own scales still hold exactly."""

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._changed[name] if name in self._changed else self._stored[name]
        if (weight := self._quantized.get(name)) is None:
            return tensor
        scales = weight.stored_scales(name, range(len(tensor)))
        if isinstance(self._changed, MergedWeights) and name in self._changed:
            return rounded_stochastically(tensor.cpu(), derive_seed(0, "codes", name), weight.packed_dtype, scales)
        return rounded(tensor.cpu(), weight.packed_dtype, scales)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
