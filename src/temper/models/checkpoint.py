"""The checkpoint of a model that Temper defines itself."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from temper.errors import InputError
from temper.models import attachments
from temper.models.config import ModelConfig
from temper.models.decoder import LanguageModel
from temper.models.family import family_of, fp8_block, parse_config
from temper.models.files import CONFIGS, ModelFiles, copy_files
from temper.models.lora import LoraConfig, Merged, merge
from temper.models.mtp import Drafter
from temper.models.tensors import StoredTensors, read_json, write_file, write_shards

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def stored_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return LanguageModel(config).shapes() | (Drafter(config).shapes() if config.mtp else {})


class Checkpoint(ModelFiles):
    config: ModelConfig

    def __init__(self, model: str, companions: Sequence[str] = (), config_file: str = "config.json") -> None:
        super().__init__(model, companions, config_file, [attachments.CONFIG])
        self.config = parse_config(self.raw_config, f"{config_file} of {model}")
        self._has_attachments = (self._base_folder / attachments.CONFIG).exists()
        if self._has_attachments:
            self.config = attachments.attach(self.config, read_json(self._base_folder / attachments.CONFIG), model)

    @cached_property
    def base_tensors(self) -> StoredTensors:
        files = self._weight_files([attachments.TENSORS] * self._has_attachments)
        tensors = StoredTensors(files, fp8_block(self.raw_config))
        self._check(tensors)
        if self.adapter:
            self.adapter.check_fits(stored_shapes(self._as_stored(tensors)))
        return tensors

    @cached_property
    def tensors(self) -> StoredTensors:
        """With any adapter merged into them."""
        base, adapter = self.base_tensors, self.adapter
        return base.replacing(_merged(base, adapter.tensors, adapter.config)) if adapter else base

    def merged(self, adapters: Mapping[str, Tensor], config: LoraConfig) -> Merged:
        return _merged(self.tensors, adapters, config)

    @property
    def stored_config(self) -> ModelConfig:
        """`config`, less an MTP layer that it names but that is not there: transformers drops it when it saves."""
        return self._as_stored(self.tensors)

    def _as_stored(self, tensors: StoredTensors) -> ModelConfig:
        has_mtp = any(name.startswith(f"model.layers.{self.config.num_hidden_layers}.") for name in tensors)
        return self.config if has_mtp else self.config.with_parts(mtp=None)

    def _check(self, tensors: StoredTensors) -> None:
        expected = stored_shapes(self._as_stored(tensors))
        if odd := set(tensors.dtypes.values()) - {"F32", "F16", "BF16", "F64"}:
            raise InputError(f"{self.name}: weights of type {', '.join(sorted(odd))} are not implemented")
        for name, shape in expected.items():
            if name not in tensors:
                raise InputError(f"{self.name} lacks the tensor {name}, which its config.json calls for")
            if tensors.shapes[name] != shape:
                raise InputError(f"{self.name}: {name} has shape {tensors.shapes[name]}, but config.json says {shape}")
        for name in tensors.shapes.keys() - expected.keys():
            is_spare = (
                name.endswith("rotary_emb.inv_freq")
                or name in self._mtp_copies()
                or (".indexer." in name and self.config.indexer is not None)  # Of a layer that was made Shared.
                or (name == _HEAD and tensors[name].equal(tensors[_EMBEDDING]))
            )
            if not is_spare:
                raise InputError(f"{self.name} has the tensor {name}, which the model in its config.json does not use")

    def _mtp_copies(self) -> dict[str, str]:
        """GLM-4.5 stores the embedding and the head a second time, in its MTP layer."""
        prefix, head = (
            f"model.layers.{self.config.num_hidden_layers}",
            _EMBEDDING if self.config.tie_word_embeddings else _HEAD,
        )
        return {f"{prefix}.embed_tokens.weight": _EMBEDDING, f"{prefix}.shared_head.head.weight": head}

    def export(self, changed: Mapping[str, Tensor], folder: Path, config: ModelConfig | None = None) -> None:
        """Write this model with some other weights, and other parts."""
        config, stored = config or self.stored_config, self.tensors
        copies = {copy: name for copy, name in self._mtp_copies().items() if copy in stored}

        def get(name: str) -> Tensor:
            name = copies.get(name, name)
            return changed[name] if name in changed else stored[name]

        is_only_added_to = all(attachments.is_attached(name, config) for name in changed)
        dtype = torch.float16 if is_only_added_to and stored.dtypes[_EMBEDDING] == "F16" else self.dtype
        self.write(config, get, dtype, folder, {copy: stored.shapes[copy] for copy in copies})

    def write(
        self,
        config: ModelConfig,
        get: Callable[[str], Tensor],
        dtype: torch.dtype,
        folder: Path,
        more: Mapping[str, tuple[int, ...]] | None = None,
        *,
        companions: bool = True,
    ) -> None:
        """A model with this one's config.json and companions. `get` gives each tensor of `config`, and of `more`."""
        copy_files(self._base_folder, CONFIGS, folder)
        copy_files(self.folder, self._companions if companions else (), folder)
        raw = {
            key: value for key, value in self.raw_config.items() if key not in ("torch_dtype", "quantization_config")
        }
        raw = family_of(config.model_type).written(raw, config) | {"dtype": str(dtype).removeprefix("torch.")}
        (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n")
        shapes = stored_shapes(config) | dict(more or {})
        write_shards(
            {name: shape for name, shape in shapes.items() if not attachments.is_attached(name, config)},
            get,
            dtype,
            folder,
        )
        if attached := [name for name in shapes if attachments.is_attached(name, config)]:
            attachments.write_config(config, folder)
            write_file(attached, get, dtype, folder / attachments.TENSORS)


def _merged(base: StoredTensors, adapters: Mapping[str, Tensor], config: LoraConfig) -> Merged:
    return Merged(adapters, config.scale, lambda name, delta: merge(name, base[name], delta))
