"""A checkpoint that transformers reads and writes for us. Its own code is never run."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import ValidationError
from torch import Tensor
from transformers.utils import logging as transformers_logging

from temper.errors import InputError
from temper.models.config import Outline
from temper.models.files import ModelFiles, copy_files
from temper.models.hf.structure import Net, is_transposed, linear_maps, map_shape
from temper.models.lora import LoraConfig, Merged, merge
from temper.models.tensors import StoredTensors
from temper.settings import explain

_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions"
_UNSTATED_CONTEXT = 8192
"""For models with no limit of their own, such as Mamba."""
_NAMES_CODE = "auto_map", "attn_implementation", "experts_implementation", "transformers_weights"


class HfCheckpoint(ModelFiles):
    def __init__(self, model: str, companions: Sequence[str] = ()) -> None:
        super().__init__(model, companions)
        kind, source = self.raw_config.get("model_type"), f"config.json of {model}"
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            remedy = "Temper never runs a model's own code" if "auto_map" in self.raw_config else "A newer one may"
            raise InputError(f"{source}: transformers {transformers.__version__} has no model_type {kind!r}. {remedy}")
        if self.raw_config.get("quantization_config"):
            raise InputError(f"{source}: quantized weights do not train through transformers. Use the original model")
        with self._explaining():
            text = self._settings().get_text_config(decoder=True)
        named = self.raw_config.get("architectures") or ["ForCausalLM"]
        generates = any(
            str(name).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in named
        )
        if (
            type(self._settings()) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or not generates
            or text.is_encoder_decoder
        ):
            raise InputError(
                f"{source}: {named[0] if 'architectures' in self.raw_config else kind} is not a causal language model"
            )
        sizes = {key: getattr(text, key, None) for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
        context = next((own for key in _CONTEXT_KEYS if (own := getattr(text, key, None) or 0) > 0), _UNSTATED_CONTEXT)
        try:
            self.config = Outline.model_validate(sizes | {"model_type": kind, "max_position_embeddings": context})
        except ValidationError as error:
            raise InputError(f"{source}: {explain(error)}") from None

    def _settings(self) -> Any:
        """Less the keys that could have transformers fetch a kernel, or unpickle a file."""
        return transformers.CONFIG_MAPPING[self.raw_config["model_type"]].from_dict(_without_code(self.raw_config))

    @cached_property
    def base_tensors(self) -> StoredTensors:
        return StoredTensors(self._weight_files())

    @cached_property
    def parameters(self) -> int:
        """From the config alone."""
        with self._explaining(), torch.device("meta"):
            net = transformers.AutoModelForCausalLM.from_config(self._settings(), trust_remote_code=False)  # type: ignore[no-untyped-call]
        return sum(one.numel() for one in net.parameters())

    def load(self, dtype: torch.dtype) -> Net:
        """On the CPU, with any adapter merged into it."""
        folder = self._weight_files()[0].parent
        with self._explaining():
            safely = {"trust_remote_code": False, "use_safetensors": True, "local_files_only": True}
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=self._settings(), dtype=dtype, output_loading_info=True, **safely
            )
        net, found = loaded
        if missing := sorted(found["missing_keys"]):
            raise InputError(f"{self.name} lacks the tensor {missing[0]}, which its config.json calls for")
        if self.adapter:
            self.adapter.check_fits({f"{name}.weight": map_shape(one) for name, one in linear_maps(net).items()})
            for name, tensor in _merged(net, self.adapter.tensors, self.adapter.config).items():
                net.get_parameter(name).data = tensor.to(dtype)
        return net.eval().requires_grad_(False)

    def merged(self, adapters: Mapping[str, Tensor], config: LoraConfig) -> Merged:
        return _merged(self._template, adapters, config)

    def export(self, changed: Mapping[str, Tensor], folder: Path) -> None:
        """`changed` has the names of the loaded model, which transformers turns back into the checkpoint's."""
        net = self._template
        new = {own: changed[name].to("cpu", own.dtype) for name, own in net.named_parameters() if name in changed}
        state = {name: new.get(own, own).detach() for name, own in net.state_dict(keep_vars=True).items()}
        with _quiet():
            net.save_pretrained(folder, state_dict=state)
        copy_files(self.folder, self._companions, folder)

    @cached_property
    def _template(self) -> Net:
        return self.load(self.dtype)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with _quiet():
                yield
        except Exception as error:  # Each family raises its own.
            raise InputError(f"transformers cannot load {self.name}: {' '.join(str(error).split())[:400]}") from None


def _without_code(table: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in table.items() if not key.lstrip("_").startswith(_NAMES_CODE)}
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _merged(net: Net, adapters: Mapping[str, Tensor], config: LoraConfig) -> Merged:
    def add(name: str, delta: Tensor) -> Tensor:
        module = net.get_submodule(name.removesuffix(".weight"))
        return merge(name, module.weight.detach(), delta.T if is_transposed(module) else delta)

    return Merged(adapters, config.scale, add)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Its progress bars would break up the run's display."""
    was_on = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        if was_on:
            transformers_logging.enable_progress_bar()  # type: ignore[no-untyped-call]
