"""Reading each family's config.json. What the definition cannot honour is refused by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from temper.errors import InputError
from temper.models.config import ModelConfig
from temper.models.parts import FULL, SHARED, ExpertConfig, IndexerConfig, LatentConfig
from temper.settings import explain

Raw = Mapping[str, Any]

MAX_LAYERS = 1000
GLM = ("glm4_moe", "glm_moe_dsa")
"""Their checkpoints have a place for an MTP layer."""

_GLM_ROUTER = {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 8, "norm_topk_prob": True}
# transformers' defaults for each family, where they differ.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    "glm4_moe": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "intermediate_size": 10944,
        "partial_rotary_factor": 0.5,
        "moe_intermediate_size": 1408,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.0,
        **_GLM_ROUTER,
    },
    "glm_moe_dsa": {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "intermediate_size": 12288,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        **_GLM_ROUTER,
    },
}
_EXPERT_COUNTS = {"qwen3_moe": 128, "glm4_moe": 128, "glm_moe_dsa": 256}


class Unimplemented(InputError):
    """The model may be sound, and transformers may have it."""


def parse_config(config: Raw, source: str) -> ModelConfig:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise Unimplemented(f"{source}: model_type {family!r} is not implemented; Temper has {', '.join(_DEFAULTS)}")
    config = {**_DEFAULTS[family], **config}
    layers = config.get("num_hidden_layers")
    if type(layers) is not int or not 1 <= layers <= MAX_LAYERS:
        raise InputError(f"{source}: num_hidden_layers must be from 1 to the limit of {MAX_LAYERS:,}, not {layers!r}")
    try:
        if features := list(_unimplemented(config)):
            raise Unimplemented(f"{source}: not implemented: {'; '.join(features)}")
        return ModelConfig.model_validate({**config, **_family_parts(config), "rope": _rope_parameters(config)})
    except ValidationError as error:
        is_new_scaling = any(fault["loc"] == ("rope", "rope_type") for fault in error.errors())
        raise (Unimplemented if is_new_scaling else InputError)(f"{source}: {explain(error)}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{source}: a value has the wrong type: {error}") from None


def with_native_parts(raw: Raw, config: ModelConfig) -> dict[str, Any]:
    """`raw`, with the pattern and MTP layer of `config` in the keys that its family has for them."""
    written = dict(raw)
    if config.latent and config.pattern:
        written = {key: value for key, value in raw.items() if key not in ("index_topk_freq", "index_skip_topk_offset")}
        written["indexer_types"] = ["full" if role == FULL else "shared" for role in config.pattern]
        written["index_topk_pattern"] = config.pattern
    if config.model_type in GLM:
        written.pop("num_mtp_layers", None)
        written["num_nextn_predict_layers"] = int(config.mtp is not None)
    return written


def _family_parts(config: Raw) -> dict[str, Any]:
    family, biased = config["model_type"], bool(config.get("attention_bias"))
    is_latent = family == "glm_moe_dsa"
    return {
        "qkv_bias": family == "qwen2" or biased,
        "output_bias": family not in ("qwen2", "glm4_moe") and biased,
        "mlp_bias": family == "llama" and bool(config.get("mlp_bias")),
        "qk_norm": family in ("qwen3", "qwen3_moe") or (family == "glm4_moe" and bool(config.get("use_qk_norm"))),
        "latent": _keys_of(LatentConfig, config) if is_latent else None,
        "indexer": _keys_of(IndexerConfig, config) | {"index_topk_pattern": _pattern(config)} if is_latent else None,
        "experts": _experts(config) if family in _EXPERT_COUNTS else None,
        "mtp": {"has_indexer": is_latent} if family in GLM and _mtp_layers(config) else None,
    }


def _keys_of(part: type[BaseModel], config: Raw) -> dict[str, Any]:
    return {key: config[key] for key in part.model_fields if key in config}


def _mtp_layers(config: Raw) -> int:
    return int(config.get("num_nextn_predict_layers", config.get("num_mtp_layers")) or 0)


def _pattern(config: Raw) -> str:
    """The spellings in transformers' order of priority, and with its default offset."""
    if given := config.get("indexer_types") or config.get("index_topk_pattern"):
        return "".join({"full": FULL, "shared": SHARED}.get(role, role) for role in given)
    every, offset = max(config.get("index_topk_freq") or 1, 1), config.get("index_skip_topk_offset")
    skipped = (max(layer - (2 if offset is None else offset) + 1, 0) for layer in range(config["num_hidden_layers"]))
    return "".join(SHARED if count % every else FULL for count in skipped)


def _experts(config: Raw) -> dict[str, Any] | None:
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    counts = [config.get(key) for key in ("num_experts", "n_routed_experts", "num_local_experts")]
    count = next((count for count in counts if count is not None), _EXPERT_COUNTS[family])
    given = _keys_of(ExpertConfig, config) | {"n_routed_experts": count, "sigmoid": family in GLM}
    if family not in GLM:
        step, listed = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
        plain = {"n_shared_experts": 0, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1}
        return given | plain | {"dense_layers": [n for n in layers if n in listed or (n + 1) % step]} if count else None
    if family == "glm_moe_dsa" and (kinds := config.get("mlp_layer_types")):
        if len(kinds) != len(layers) or set(kinds) - {"dense", "sparse"}:
            raise ValueError('mlp_layer_types must give "dense" or "sparse" for each layer')
        return given | {"dense_layers": [n for n in layers if kinds[n] == "dense"]}
    return given | {"dense_layers": list(layers[: config["first_k_dense_replace"]])}


def _rope_parameters(config: Raw) -> dict[str, Any]:
    """Joins the spellings of transformers 4 and 5."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    given.setdefault("rope_type", given.pop("type", "default"))
    given.pop("type", None)
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    given = outer | {key: value for key, value in given.items() if value is not None}
    if given.get("partial_rotary_factor", 1) != 1 and config["model_type"] != "glm4_moe":
        raise Unimplemented(f"partial_rotary_factor is not implemented for {config['model_type']}")
    length = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings", length)
    return {"factor": length / original} | given | {"original_max_position_embeddings": original}


def _unimplemented(config: Raw) -> Iterator[str]:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        yield f"hidden_act {config['hidden_act']!r}"
    for key in ("attention_dropout", "rope_interleaved", "per_layer_config"):
        if config.get(key):
            yield key
    if (scheme := config.get("quantization_config")) and not fp8_block(config):
        yield f"quantization_config {scheme.get('quant_method')!r}, other than fp8 with a weight_block_size"
    if config.get("is_causal") is False:
        yield "is_causal false"
    for name in config.get("architectures") or ():
        if not str(name).endswith("ForCausalLM"):
            yield f"the architecture {name}, which is not a causal language model"
    indexed = {"indexed_attention", "deepseek_sparse_attention"} if config["model_type"] == "glm_moe_dsa" else set()
    if kinds := set(config.get("layer_types") or ()) - {"full_attention"} - indexed:
        yield f"layer_types {', '.join(sorted(kinds))} (sliding_window)"
    elif not config.get("layer_types") and _slides(config):
        yield "sliding_window attention (use_sliding_window)"
    if config["model_type"] in GLM:
        yield from _unimplemented_in_glm(config)


def _unimplemented_in_glm(config: Raw) -> Iterator[str]:
    only = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    if config["model_type"] == "glm_moe_dsa":
        only |= {"rope_interleave": True, "indexer_rope_interleave": True}
        only |= {"num_key_value_heads": config.get("num_attention_heads")}
    for key, value in only.items():
        if config.get(key) not in (None, value):
            yield f"{key} {config[key]!r}"
    if _mtp_layers(config) > 1:
        yield "num_nextn_predict_layers above 1"


def fp8_block(config: Raw) -> tuple[int, int] | None:
    """The rows and columns that share a scale."""
    match config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if rows > 0 and columns > 0:
            return rows, columns
    return None


def _slides(config: Raw) -> bool:
    if config["model_type"] not in ("qwen2", "qwen3", "qwen3_moe"):
        return bool(config.get("sliding_window"))
    first = 0 if config["model_type"] == "qwen3_moe" else config.get("max_window_layers", 28)
    return bool(
        config.get("use_sliding_window") and config.get("sliding_window", True) and first < config["num_hidden_layers"]
    )
