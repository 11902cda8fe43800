"""The models that the check measures, with random weights, and their parity."""

import random
from dataclasses import asdict
from typing import NamedTuple

import torch

from benchmarks.workloads.published import GLM_5_2, QWEN3_1_7B, QWEN3_30B_A3B
from temper import kernels
from temper.engine.base import EngineConfig
from temper.generation import Request, Sampling
from temper.jobs.parity import compare
from temper.kernels import Role
from temper.models.decoder import LanguageModel
from temper.models.families import parse_config
from temper.train.actor import Actor
from temper.train.config import TrainerConfig


class Sizes(NamedTuple):
    prompt: int = 128
    new: int = 64
    sequences: tuple[int, ...] = (1, 32, 256)
    contexts: tuple[int, ...] = (8192, 32_768)
    parity_prompts: tuple[int, ...] = (5000, 2040, 1015, *range(1, 700, 31))
    trained: int = 2048
    """The length of each of four sequences, of which half are actions."""
    rounds: int = 3


FULL = Sizes()


class Model(NamedTuple):
    shape: dict
    precision: str = "bf16"

    def with_layers(self, most):
        return self._replace(shape=self.shape | {"num_hidden_layers": min(most, self.shape["num_hidden_layers"])})


_FEW_LAYERS = {"vocab_size": 32_768, "max_position_embeddings": 40_960}
"""With its own vocabulary, the head would outweigh a few layers."""
_LINEAR = {"model_type": "qwen3_5_text", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 8}
_LINEAR |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
_LINEAR |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
MODELS = {
    "dense": Model(QWEN3_1_7B),
    "8bit": Model(QWEN3_1_7B, "8bit"),
    "moe": Model(QWEN3_30B_A3B | _FEW_LAYERS).with_layers(3),
    "linear": Model(_LINEAR | _FEW_LAYERS),
    "sparse": Model(GLM_5_2 | _FEW_LAYERS | {"first_k_dense_replace": 1, "n_routed_experts": 16}).with_layers(2),
}


def for_compiling(model):
    """The fewest layers that have each kind of kernel."""
    return model.with_layers(4 if "linear_num_key_heads" in model.shape else 1)


def prompts(model, count, length, seed):
    rng = random.Random(f"{seed} {count} {length}")
    return [rng.choices(range(model.shape["vocab_size"]), k=length) for _ in range(count)]


def ours(model, device, role):
    torch.manual_seed(0)
    made = LanguageModel(parse_config(model.shape, "the benchmark").with_precision(model.precision))
    for weight in made.allocate(role, device).weights():
        whole = 0.02 * torch.randn(weight.shape, device=device) + (weight.shape[1:] == ())
        weight.load(dict(zip(weight.parts, whole.bfloat16().split(list(weight.parts.values())), strict=True)))
    return made


def theirs(model, device, dtype):
    import transformers

    config = transformers.AutoConfig.for_model(**model.shape)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()


def parity(model, device, sizes=FULL):
    """Prompts are cut inside pages, replies cross the ends of chunks of keys, and half of them use top-p."""
    requests = [
        Request(prompts(model, 1, length, n)[0], sizes.new - n, Sampling(top_p=0.95 if n % 2 else 1.0), n)
        for n, length in enumerate(sizes.parity_prompts)
    ]
    room = sum(len(request.prompt) + sizes.new + kernels.PAGE_TOKENS for request in requests)
    config = EngineConfig(step_tokens=509, max_sequences=len(requests), cache_tokens=2 * room)
    actor = Actor(ours(model, device, Role.FROZEN), TrainerConfig(), 1.0)
    return asdict(compare(ours(model, device, Role.FORWARD), actor, requests, config=config))
