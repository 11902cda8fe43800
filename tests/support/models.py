"""Tiny random models, made and saved by transformers."""

import importlib
import json
import pkgutil
import random
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from temper.engine.base import EngineConfig
from temper.episode import Segment
from temper.kernels import Role
from temper.kernels.weights import keeps_fp32
from temper.models.checkpoint import Checkpoint, stored_models
from temper.models.decoder import LanguageModel
from temper.models.initial import missing_tensors
from temper.models.part_configs import IndexerConfig, MtpConfig
from temper.run.build.models import load_engine, open_model
from temper.train.actor import Actor
from temper.train.config import TrainerConfig
from tests.models import families

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
VOCAB = 101
_EXPERTS = {"moe_intermediate_size": 21, "num_experts_per_tok": 2}
_GLM_EXPERTS = _EXPERTS | {"n_routed_experts": 6, "first_k_dense_replace": 1}
FAMILY_SIZES = {
    "qwen3_moe": _EXPERTS | {"num_experts": 6},
    "glm4_moe": _GLM_EXPERTS,
    "glm_moe_dsa": _GLM_EXPERTS
    | {"num_hidden_layers": 4, "num_key_value_heads": 6, "q_lora_rank": 27, "kv_lora_rank": 22, "v_head_dim": 13}
    | {"qk_nope_head_dim": 11, "qk_rope_head_dim": 6, "index_n_heads": 12, "index_head_dim": 14, "index_topk": 20}
    | {"index_topk_pattern": "FSFS"},
}


VARIANTS = {
    f"{module.name} {name}".strip(): (module.name, overrides)
    for module in pkgutil.iter_modules(families.__path__)
    for name, overrides in importlib.import_module(f"{families.__name__}.{module.name}").VARIANTS.items()
}


def save_variant(folder, variant, **more):
    """One of the models in tests/models/families. A padding token would have no gradient in transformers."""
    family, overrides = VARIANTS[variant]
    return save_tiny(folder, family, **{"pad_token_id": None} | overrides | more)


def _auto_class(config):
    is_whole = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM


def new_reference(config, seed=0):
    torch.manual_seed(seed)
    return _auto_class(config).from_config(config)


def save_tiny(folder, family="llama", seed=0, shard="1GB", towers=None, **overrides):
    """Sizes are not multiples of any vector width, and biases and gains are random, so that faults show.

    `towers` is the rest of a multimodal config, such as its `vision_config`. Without it, the model has only text.
    """
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 72,
        "intermediate_size": 107,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 8192,
        "initializer_range": 0.1,
    }
    sizes |= FAMILY_SIZES.get(family, {}) | overrides
    if towers is None:
        kind = f"{family}_text" if f"{family}_text" in transformers.CONFIG_MAPPING else family
        config = transformers.AutoConfig.for_model(kind, **sizes)
    else:
        tying = {key: sizes[key] for key in sizes.keys() & {"tie_word_embeddings"}}
        config = transformers.AutoConfig.for_model(family, text_config=sizes, **tying | towers)
    model = new_reference(config, seed)
    for name, parameter in model.named_parameters():
        is_constant = parameter.dim() == 1 or parameter.min() == parameter.max()
        parameter.data += 0.2 * torch.randn_like(parameter) if is_constant else 0
        parameter.data = parameter.data if keeps_fp32(name) else parameter.data.bfloat16().float()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)
        elif name.endswith("layer_scalar"):
            buffer.copy_(torch.empty_like(buffer).uniform_(0.6, 1.2).bfloat16())
    model.save_pretrained(folder, max_shard_size=shard)
    return str(folder)


def load(folder, role=Role.FORWARD):
    checkpoint = Checkpoint(str(folder))
    return LanguageModel(checkpoint.config).allocate(role, CPU).load(checkpoint.tensors)


def reference(folder, dtype=torch.float32):
    auto = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=dtype, experts_implementation="eager", use_kernels=False)
    for name, module in model.named_modules():  # As in vLLM, SGLang and slime. transformers leaves these at 1e-6.
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = model.config.get_text_config().rms_norm_eps
    return model


def reference_logprobs(model, tokens, temperature=1.0):
    ids = torch.tensor([tokens])
    logprobs = (model(ids).logits[0, :-1].float() / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0]


def make_engine(folder, precision="bf16", **config):
    (checkpoint := Checkpoint(str(folder))).run_in(precision)
    return load_engine(checkpoint, EngineConfig(**{"cache_tokens": 16384} | config))


def add_parts(folder, out, pattern=None, top_k=20, mtp=False):
    """A copy of the model with random indexers, a random MTP layer, or both."""
    checkpoint = open_model(folder)
    config = checkpoint.config
    if pattern:
        sizes = {"index_n_heads": 3, "index_head_dim": 16, "index_topk": top_k, "index_topk_pattern": pattern}
        config = config.with_parts(indexer=IndexerConfig(**sizes))
    config = config.with_parts(mtp=MtpConfig(has_indexer=config.indexer is not None) if mtp else None)
    new = {n: t for part in stored_models(config) for n, t in missing_tensors(part, checkpoint.tensors, 0).items()}
    out.mkdir(exist_ok=True)
    checkpoint.export(
        {name: (t + 0.2 * torch.randn_like(t) * (t.dim() == 1)).bfloat16() for name, t in new.items()}, out, config
    )
    return out


def make_actor(folder, temperature=1.0, **config):
    return Actor(load(folder, Role.TRAINED), TrainerConfig(**config), temperature)


def run(engine, requests):
    sequences = [engine.add(request) for request in requests]
    while engine.busy:
        engine.step()
    return [sequence.output for sequence in sequences]


def text_segment(tokens):
    return Segment(list(tokens), [False] + [True] * (len(tokens) - 1))


def score(actor, segments):
    return actor.logprobs(segments)


def random_tokens(count, seed=0, vocab=VOCAB):
    return random.Random(seed).choices(range(vocab), k=count)


def gradients(model):
    """Of every weight that trains, by checkpoint name. One that the loss did not reach has zeros."""
    parts = {}
    for weight in model.weights():
        if (master := weight.master) is not None:
            grad = torch.zeros_like(master) if master.grad is None else master.grad.clone()
            parts |= zip(weight.parts, grad.split(list(weight.parts.values())), strict=True)
    return parts


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def save_divisible(folder, family, **overrides):
    """A tiny model that 2 and 4 ranks can divide in every way."""
    sizes = {
        "qwen3_moe": {"num_experts": 8},
        "glm_moe_dsa": {"n_routed_experts": 8, "moe_intermediate_size": 22, "q_lora_rank": 28, "qk_nope_head_dim": 10},
    }
    return save_tiny(folder, family, **{"intermediate_size": 106} | sizes.get(family, {}) | overrides)


def save_as_fp8(folder, block):
    """Turns a model's projections into FP8, with a scale for each `block` of rows and columns. Returns its tensors."""
    file, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
    tensors = load_file(file)
    for name in [name for name in tensors if "_proj" in name and "weights_proj" not in name]:
        blocks = [
            [part.abs().max() / 448 for part in rows.split(block[1], 1)] for rows in tensors[name].split(block[0])
        ]
        scales = tensors[f"{name}_scale_inv"] = torch.tensor(blocks)
        rows, columns = tensors[name].shape
        tensors[name] = (tensors[name] / scales.kron(torch.ones(block))[:rows, :columns]).to(torch.float8_e4m3fn)
    save_file(tensors, file)
    scheme = {"quant_method": "fp8", "weight_block_size": list(block)}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": scheme}))
    return tensors
