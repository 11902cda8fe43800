"""A checkpoint that transformers reads and writes for us. Its own code is never run."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import save_torch_state_dict
from pydantic import ValidationError
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging as transformers_logging

from temper.errors import InputError
from temper.models import peft
from temper.models.config import Outline
from temper.models.files import ModelFiles, copy_files
from temper.models.hf.structure import Net, is_linear, is_transposed, map_shape
from temper.models.lora import DOWN, UP, LoraConfig, Merged, merge
from temper.models.tensors import INDEX, SHARD_BYTES, StoredTensors
from temper.settings import explain

_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions"
_UNSTATED_CONTEXT = 8192
"""For models with no limit of their own, such as Mamba."""
_NAMES_CODE = "auto_map", "attn_implementation", "experts_implementation", "transformers_weights"


class HfCheckpoint(ModelFiles):
    def __init__(self, model: str, companions: Sequence[str] = ()) -> None:
        super().__init__(model, [*companions, "*processor_config.json"])  # A server of a multimodal model wants it.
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
                ", which AutoModelForCausalLM would load"
            )
        sizes = {key: getattr(text, key, None) for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
        context = next((own for key in _CONTEXT_KEYS if (own := getattr(text, key, None) or 0) > 0), _UNSTATED_CONTEXT)
        try:
            self.config = Outline.model_validate(sizes | {"model_type": kind, "max_position_embeddings": context})
        except ValidationError as error:
            raise InputError(f"{source}: {explain(error)}") from None

    def _settings(self) -> Any:
        """Less the keys that could have transformers fetch a kernel, or unpickle a file."""
        raw = json.loads(json.dumps(self.raw_config), object_hook=_plain)
        if raw["model_type"] == "rwkv":  # It would divide its weights in place, though models share them.
            raw["rescale_every"] = 0
        return transformers.CONFIG_MAPPING[self.raw_config["model_type"]].from_dict(raw)

    @cached_property
    def base_tensors(self) -> StoredTensors:
        return StoredTensors(self._weight_files())

    @property
    def dtype(self) -> torch.dtype:
        """That of its matrices."""
        return torch.float16 if "F16" in self.base_tensors.dtypes.values() else super().dtype

    @cached_property
    def parameters(self) -> int:
        """From the config alone."""
        with self._explaining(), torch.device("meta"):
            net = transformers.AutoModelForCausalLM.from_config(self._settings(), trust_remote_code=False)  # type: ignore[no-untyped-call]
        return sum(one.numel() for one in net.parameters())

    def load(self, dtype: torch.dtype) -> Net:
        """On the CPU, with any adapter merged into it."""
        files = self._weight_files()
        with self._explaining(), _alone(files) as folder:
            safely = {"trust_remote_code": False, "use_safetensors": True, "local_files_only": True}
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=self._settings(), dtype=dtype, output_loading_info=True, **safely
            )
        net, found = loaded
        if missing := sorted(found["missing_keys"]):
            raise InputError(f"{self.name} lacks the tensor {missing[0]}, which its config.json calls for")
        if self.adapter:
            for name, tensor in _merged(net, _fitted(self.adapter, net), self.adapter.config).items():
                net.get_parameter(name).data = tensor.to(dtype).contiguous()
        return net.eval().requires_grad_(False)

    def merged(self, adapters: Mapping[str, Tensor], config: LoraConfig) -> Merged:
        return _merged(self._template, adapters, config)

    def export(self, changed: Mapping[str, Tensor], folder: Path) -> None:
        """`changed` has the names of the loaded model. What is written has the checkpoint's names, types and config.

        It also has what transformers did not load, such as a vision tower or an MTP layer.
        """
        net, stored = self._template, self.base_tensors
        # A vector may be stored in fp32 among bf16 matrices.
        new = {
            own: changed[name].to("cpu", own.dtype if own.dim() > 1 else None)
            for name, own in net.named_parameters()
            if name in changed
        }
        state = {name: new.get(own, own).detach() for name, own in net.state_dict(keep_vars=True).items()}
        reverted, prefix = revert_weight_conversion(net, state), f"{net.base_model_prefix}."
        forms = {own: (own, own.removeprefix(prefix), prefix + own) for own in reverted}
        known = {name: reverted[own] for own, names in forms.items() for name in names if name in stored}
        placed = {one.data_ptr() for one in known.values()}  # Of tied tensors, one name is enough.
        folder.mkdir(parents=True, exist_ok=True)
        if all(one.data_ptr() in placed for one in reverted.values()):
            tensors = {name: _as_stored(known.get(name), stored[name]) for name in stored}
            save_torch_state_dict(tensors, folder, max_shard_size=SHARD_BYTES, metadata={"format": "pt"})
            copy_files(self._base_folder, ["config.json"], folder)
        else:  # A layout that transformers reads and does not write.
            net.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]  # It refuses to save many.
            with _quiet():
                net.save_pretrained(folder, state_dict=state)
        copy_files(self._base_folder, ["generation_config.json"], folder)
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


def _plain(table: Mapping[str, Any]) -> Any:
    if table.keys() == {"__float__"}:  # How transformers writes infinity, which each Mamba 2 config has.
        return float(table["__float__"])
    return {key: value for key, value in table.items() if not key.lstrip("_").startswith(_NAMES_CODE)}


@contextlib.contextmanager
def _alone(files: Sequence[Path]) -> Iterator[Path]:
    """A folder with these weights and no adapter, which transformers would add unasked."""
    source = files[0].parent
    if not (source / peft.CONFIG).exists():
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in (*files, *source.glob(INDEX), *source.glob("config.json")):
            Path(folder, file.name).symlink_to(file.resolve())
        yield Path(folder)


def _fitted(adapter: peft.StoredAdapter, net: Net) -> dict[str, Tensor]:
    """Its tensors, under the names of `net`. Those of a multimodal model depend on the class that loaded it."""

    def bare(name: str) -> str:
        return name.replace("language_model.", "")

    embedding = net.get_input_embeddings().weight
    maps = {
        bare(name): (name, one) for name, one in net.named_modules() if is_linear(one) and one.weight is not embedding
    }
    found = {module: maps[bare(module)] for module in adapter.config.targets or () if bare(module) in maps}
    adapter.check_fits({f"{module}.weight": map_shape(one) for module, (_, one) in found.items()})
    return {name + end: adapter.tensors[module + end] for module, (name, _) in found.items() for end in (DOWN, UP)}


def _as_stored(new: Tensor | None, old: Tensor) -> Tensor:
    """`old`, if `new` is only a rounding of it."""
    if new is None or (new.dtype.itemsize < old.dtype.itemsize and new.equal(old.to(new.dtype))):
        return old
    return new.to(old.dtype, copy=True, memory_format=torch.contiguous_format)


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
