"""A checkpoint that transformers reads and writes for us. Its own code is never run."""

import contextlib
import copy
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import ValidationError
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging as transformers_logging

from temper.errors import InputError
from temper.models import peft
from temper.models.config import BaseModelConfig
from temper.models.files import BaseCheckpoint, copy_files
from temper.models.hf.adapters import merge_with_peft, merged_pairs, plain_pairs
from temper.models.hf.structure import Net
from temper.models.lora import LoraConfig, MergedWeights
from temper.models.tensors import INDEX, StoredTensors, round_stochastically, write_shards
from temper.settings import explain

_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions"
_UNSTATED_CONTEXT = 8192
"""The context of models that state no limit, such as Mamba."""
_NAMES_CODE = "auto_map", "attn_implementation", "experts_implementation", "transformers_weights"
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float32}


class HfCheckpoint(BaseCheckpoint):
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
                ", which AutoModelForCausalLM would load"
            )
        sizes = {key: getattr(text, key, None) for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
        if self.adapter and self.adapter.vocab_size:
            sizes["vocab_size"] = self.adapter.vocab_size
        context = next(
            (length for key in _CONTEXT_KEYS if (length := getattr(text, key, None) or 0) > 0), _UNSTATED_CONTEXT
        )
        try:
            self.config = BaseModelConfig.model_validate(
                sizes | {"model_type": kind, "max_position_embeddings": context}
            )
        except ValidationError as error:
            raise InputError(f"{source}: {explain(error)}") from None

    def _settings(self) -> Any:
        return safe_settings(self.raw_config)

    @cached_property
    def base_tensors(self) -> StoredTensors:
        return StoredTensors(self._weight_files())

    @property
    def dtype(self) -> torch.dtype:
        """The type of the model's matrices."""
        return torch.float16 if "F16" in self.base_tensors.dtypes.values() else super().dtype

    @cached_property
    def _skeleton(self) -> Net:
        """The model without memory, from the config alone."""
        with self._explaining(), torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(self._settings(), trust_remote_code=False)  # type: ignore[no-untyped-call]

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._skeleton.parameters())

    def stored_dtypes(self, net: Net) -> dict[str, torch.dtype]:
        """The type in which `export` writes each parameter of `net`. Some 16-bit models keep a few in fp32."""
        stored, parameters = self.base_tensors.dtypes, dict(net.named_parameters())
        if {_FLOATS[value] for value in stored.values() if value in _FLOATS} == {self.dtype}:
            return dict.fromkeys(parameters, self.dtype)
        small = {
            name: value.detach() for name, value in parameters.items() if value.dim() < 3
        }  # Spares copying experts.
        known = self._under_stored_names(net, revert_weight_conversion(net, small))
        by_address = {
            value.data_ptr(): _FLOATS[stored[name]] for name, value in known.items() if stored[name] in _FLOATS
        }
        return {
            name: by_address.get(value.data_ptr(), self.dtype if value.dim() > 1 else torch.float32)
            for name, value in parameters.items()
        }

    def load(self, dtype: torch.dtype, *, as_stored: bool = False) -> Net:
        """Loads the model on the CPU with any adapter merged in. `as_stored` rounds the merge as `export` does."""
        adapter = self.adapter
        if adapter is None:
            net = self._load_base(dtype)
        elif (pairs := plain_pairs(adapter, self._skeleton)) is not None:
            net = self._load_base(dtype)
            dtypes = self.stored_dtypes(net) if as_stored and dtype is torch.float32 else None
            for name, tensor in merged_pairs(net, pairs, adapter.config, dtypes).items():
                net.get_parameter(name).data = tensor.to(dtype).contiguous()
        else:
            net = self._load_base(torch.float32)
            with self._explaining("peft"):
                net = merge_with_peft(net, adapter)
            for name, stored in self.stored_dtypes(net).items() if as_stored or dtype is not torch.float32 else ():
                parameter = net.get_parameter(name)
                stays_fp32 = stored is torch.float32 and parameter.dim() < 2
                parameter.data = round_stochastically(name, parameter.data, stored).to(stored if stays_fp32 else dtype)
        return net.eval().requires_grad_(False)

    def _load_base(self, dtype: torch.dtype) -> Net:
        files = self._weight_files()
        with self._explaining(), _alone(files) as folder:
            safely = {"trust_remote_code": False, "use_safetensors": True, "local_files_only": True}
            safely["use_kernels"] = False  # By default transformers may fetch kernels from the hub, and run them.
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=self._settings(), dtype=dtype, output_loading_info=True, **safely
            )
        net, info = loaded
        if missing := sorted(info["missing_keys"]):
            raise InputError(f"{self.name} lacks the tensor {missing[0]}, which its config.json calls for")
        experts = [weight for name, weight in net.named_parameters() if ".experts." in name and weight.dim() == 3]
        if any(
            size % 8 for weight in experts for size in weight.shape[1:]
        ):  # torch's grouped matmul refuses such rows.
            net.set_experts_implementation("eager")
        if self.config.model_type == "glm_moe_dsa":  # The same epsilon as in Temper's own definition.
            for name, module in net.named_modules():
                if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
                    module.variance_epsilon = self.raw_config.get("latent_norm_eps", net.config.rms_norm_eps)
        return net

    def merged(self, adapters: Mapping[str, Tensor], config: LoraConfig) -> MergedWeights:
        return merged_pairs(self._template, adapters, config)

    def export(self, changed: Mapping[str, Tensor], folder: Path) -> None:
        """Writes the model with the checkpoint's names, types and config. `changed` has the loaded model's names.

        It also has what transformers did not load, such as a vision tower or an MTP layer.
        """
        net, stored, dtypes = self._template, self.base_tensors, self.stored_dtypes(self._template)
        new = {
            weight: changed[name].to("cpu", dtypes[name]) for name, weight in net.named_parameters() if name in changed
        }
        state = {name: new.get(weight, weight).detach() for name, weight in net.state_dict(keep_vars=True).items()}
        reverted = revert_weight_conversion(net, state)
        known = self._under_stored_names(net, reverted)
        placed = {tensor.data_ptr() for tensor in known.values()}  # Of tied tensors, one name is enough.
        added = {name: tensor for name, tensor in reverted.items() if tensor.data_ptr() not in placed}
        is_untied = _is_tied(self._skeleton) and not _is_tied(net)

        def get(name: str) -> Tensor:
            return added[name] if name in added else _as_stored(known.get(name), stored[name])

        folder.mkdir(parents=True, exist_ok=True)
        if len(added) <= is_untied:
            shapes = stored.shapes | {name: tuple(tensor.shape) for name, tensor in added.items()}
            write_shards(shapes, get, self.dtype.itemsize, folder)
            self._write_config(folder, is_untied)
        else:  # A layout that transformers reads and does not write.
            net.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]  # It refuses to save many.
            with _quiet():
                net.save_pretrained(folder, state_dict=state)
            (folder / "generation_config.json").unlink(missing_ok=True)  # It names no token that ends a reply.
            for file in folder.glob("*.safetensors"):  # safetensors makes its files private.
                shutil.copymode(folder / "config.json", file)
        copy_files(self._base_folder, ["generation_config.json"], folder)
        copy_files(self.folder, self._companions, folder)

    def prepare_export(self) -> None:
        """While transformers loads a model, it changes torch's defaults for all threads."""
        _ = self._template, self._skeleton

    def _under_stored_names(self, net: Net, reverted: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Matches tensors to stored names, which may lack the body's prefix or have an extra one."""
        prefix = f"{net.base_model_prefix}."
        forms = {key: (key, key.removeprefix(prefix), prefix + key) for key in reverted}
        return {name: reverted[key] for key, names in forms.items() for name in names if name in self.base_tensors}

    def _write_config(self, folder: Path, is_untied: bool) -> None:
        """Writes the checkpoint's own config.json, with any change to its type, tying or vocabulary."""
        raw, dtype = copy.deepcopy(self.raw_config), str(self.dtype).removeprefix("torch.")
        text = raw.get("text_config") or raw
        for table in (raw, text):
            table |= {key: dtype for key in ("dtype", "torch_dtype") if table.get(key)}
            table |= {"tie_word_embeddings": False} if is_untied else {}
        if self.config.vocab_size != self._skeleton.config.get_text_config().vocab_size:
            text["vocab_size"] = self.config.vocab_size
        if raw == self.raw_config:
            copy_files(self._base_folder, ["config.json"], folder)
        else:
            (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n")

    @cached_property
    def _template(self) -> Net:
        return self.load(self.dtype, as_stored=True)

    @contextlib.contextmanager
    def _explaining(self, library: str = "transformers") -> Iterator[None]:
        try:
            with _quiet():
                yield
        except Exception as error:  # Each family raises its own.
            raise InputError(f"{library} cannot load {self.name}: {' '.join(str(error).split())[:400]}") from None


def safe_settings(config: Mapping[str, Any]) -> Any:
    """Returns transformers' config, without the keys that could make it fetch a kernel or unpickle a file."""
    raw = json.loads(json.dumps(config), object_hook=_plain)
    if raw["model_type"] == "rwkv":  # It would divide its weights in place, though models share them.
        raw["rescale_every"] = 0
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(raw)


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
            Path(folder, file.name).symlink_to(file.absolute())
        yield Path(folder)


def _is_tied(net: Net) -> bool:
    head = net.get_output_embeddings()
    return head is not None and head.weight is net.get_input_embeddings().weight


def _as_stored(new: Tensor | None, old: Tensor) -> Tensor:
    """Returns `new` in the stored type, or `old` if `new` is only a rounding of it."""
    if new is None or (new.dtype.itemsize < old.dtype.itemsize and new.equal(old.to(new.dtype))):
        return old
    return new.to(old.dtype)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides transformers' progress bars, which would break up the run's display."""
    was_on = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        if was_on:
            transformers_logging.enable_progress_bar()  # type: ignore[no-untyped-call]
