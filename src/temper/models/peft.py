"""Adapters on disk, in PEFT's format."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor

from temper.errors import InputError
from temper.models.hub import fetch
from temper.models.lora import DOWN, UP, LoraConfig
from temper.models.tensors import StoredTensors, read_json, write_file
from temper.settings import Settings, validated

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_UNIMPLEMENTED = "rank_pattern", "alpha_pattern", "layer_replication", "target_parameters"
_UNIMPLEMENTED_TOO = "modules_to_save", "trainable_token_indices", "lora_bias", "alora_invocation_tokens"
_HARMLESS = (
    "use_rslora",
    *(f"{one}_config" for one in ("eva", "corda", "astra", "loftq", "lora_ga", "velora", "runtime")),
)
_KEEPS_ITS_BASE = "true", "false", "none", "gaussian", "eva", "orthogonal", "mica"


class _Sizes(Settings):
    r: int = Field(ge=1, le=1024)
    lora_alpha: float = Field(gt=0, le=30_000)
    use_rslora: bool | None = None


class StoredAdapter:
    def __init__(self, name: str, folder: Path) -> None:
        self._name, raw = name, read_json(folder / CONFIG)
        # peft gains variants with each release, and names their keys alike.
        variants = [key for key in raw if (key.startswith("use_") or key.endswith("_config")) and key not in _HARMLESS]
        odd = [key for key in (*variants, *_UNIMPLEMENTED, *_UNIMPLEMENTED_TOO) if raw.get(key)]
        odd += ["a revision of the base"] * (raw.get("revision") not in (None, "main"))
        odd += [f"peft_type {raw.get('peft_type')!r}"] * (raw.get("peft_type") != "LORA")
        start = raw.get("init_lora_weights")
        odd += [f"init_lora_weights {start!r:.40}"] * (str(start).lower() not in _KEEPS_ITS_BASE)
        if odd:
            raise InputError(f"{CONFIG} of {name}: not implemented: {', '.join(odd)}. Merge the adapter with peft")
        if not isinstance(base := raw.get("base_model_name_or_path"), str) or not base:
            raise InputError(f"{CONFIG} of {name} has no base_model_name_or_path")
        try:
            given = validated(_Sizes, **{key: raw[key] for key in _Sizes.model_fields if key in raw})
        except InputError as error:
            raise InputError(f"{CONFIG} of {name}: {error}") from None
        self.base, self.rank = base, given.r
        self.alpha = given.lora_alpha * (math.sqrt(given.r) if given.use_rslora else 1)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        if not (file := fetch(self._name, [TENSORS]) / TENSORS).exists():
            raise InputError(f"{self._name} has no {TENSORS}. Pickled weights are not read, since they can run code")
        stored = StoredTensors([file])
        tensors = {name.removeprefix(_PREFIX): stored[name] for name in stored}
        for name, tensor in tensors.items():
            module, rank_at = name.removesuffix(DOWN).removesuffix(UP), int(name.endswith(UP))
            if not {module + DOWN, module + UP} <= tensors.keys() or tensor.dim() != 2 or module == name:
                raise InputError(f"{self._name} has the tensor {name}, which is not one of a pair of LoRA matrices")
            if tensor.shape[rank_at] != self.rank:
                raise InputError(
                    f"{self._name}: {name} has rank {tensor.shape[rank_at]}, and {CONFIG} says {self.rank}"
                )
            if not tensor.is_floating_point() or not tensor.float().isfinite().all():
                raise InputError(f"{self._name}: {name} must hold finite floats")
        if not tensors:
            raise InputError(f"{self._name}: {TENSORS} is empty")
        return tensors

    @property
    def config(self) -> LoraConfig:
        return LoraConfig(rank=self.rank, alpha=self.alpha, targets=tuple(_modules(self.tensors)))

    def check_fits(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` has [outputs, inputs] for each matrix of the base."""
        for module in _modules(self.tensors):
            own = len(self.tensors[module + UP]), self.tensors[module + DOWN].shape[1]
            if shapes.get(f"{module}.weight") != own:
                told = f"{self._name} adapts {module} as a matrix of {own}, and {self.base} has no such matrix"
                raise InputError(f"{told} that can take an adapter. Check the base, or merge the adapter with peft")


def _modules(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(UP) for name in tensors if name.endswith(UP)]


def write_adapter(tensors: Mapping[str, Tensor], config: LoraConfig, base: str, folder: Path) -> None:
    raw = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True}
    raw |= {"r": config.rank, "lora_alpha": config.alpha, "lora_dropout": 0.0, "bias": "none"}
    # Whole names, since an end such as "up_proj" would also name the routed experts.
    (folder / CONFIG).write_text(json.dumps(raw | {"target_modules": _modules(tensors)}, indent=2) + "\n")
    names = [_PREFIX + name for name in tensors]
    write_file(names, lambda name: tensors[name.removeprefix(_PREFIX)], torch.float32, folder / TENSORS)
