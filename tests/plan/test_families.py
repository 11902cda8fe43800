"""The plan for windows, linear attention, hyper-connections and Gemma's blocks."""

import pytest

from benchmarks.workloads.fake_rank import random_episodes, trace_step
from temper import api
from temper.models.families import parse_config
from temper.parallel.config import Degrees
from temper.plan.flops import ModelFlops
from temper.plan.traffic import token_exchanges
from temper.run.build.layer_memory import EXPERT_IMBALANCE
from temper.run.build.memory import TrainerMemory
from tests.plan.test_memory import RECOMPUTE, recipe_of

SIZES = {"vocab_size": 8192, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 1 << 17}
WINDOWS = SIZES | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}
GPT_OSS = WINDOWS | {"model_type": "gpt_oss", "num_local_experts": 8, "intermediate_size": 1024}
GEMMA = WINDOWS | {"model_type": "gemma4_text", "layer_types": 2 * WINDOWS["layer_types"], "num_hidden_layers": 4}
GEMMA |= {"global_head_dim": 256, "vocab_size_per_layer_input": 8192, "num_kv_shared_layers": 2}
HYBRID = SIZES | {"layer_types": ["linear_attention", "full_attention"]}
QWEN = HYBRID | {"model_type": "qwen3_5_text"}
DEEPER_QWEN = QWEN | {"num_hidden_layers": 3, "layer_types": ["linear_attention", *HYBRID["layer_types"]]}
"""The plan is for a layer with two neighbours, and so is too high for a first layer."""
FLASH = HYBRID | {"model_type": "glm5_next_text", "num_key_value_heads": 16, "linear_num_heads": 16}
FLASH |= {"n_routed_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 512, "first_k_dense_replace": 1}
ONLY_WINDOWS = SIZES | {"model_type": "mistral", "sliding_window": 512}


@pytest.mark.parametrize(
    ("config", "degrees", "overrides"),
    [
        (GPT_OSS, Degrees(expert=8), [RECOMPUTE]),
        (GEMMA, Degrees(), []),
        (DEEPER_QWEN, Degrees(), []),
        (FLASH, Degrees(), [RECOMPUTE]),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_the_plan_is_within_a_tenth_of_a_trace(tmp_path, config, degrees, overrides):
    tokens = 8192 * degrees.context
    recipe = recipe_of(tmp_path, config, "cluster.trainers=32", "trainer.micro_batch_tokens=8192", *overrides)
    trace = trace_step(recipe, degrees, random_episodes(2, 64, tokens - 64, 1000), EXPERT_IMBALANCE)
    planned = TrainerMemory(parse_config(config, ""), recipe, gpu=True).of_rank(32, tokens, degrees)
    assert sum(planned.values()) == pytest.approx(trace.peak, rel=0.1), (planned, trace.at_peak)


def test_work_grows_with_the_context_only_in_full_layers():
    oss, qwen, flash = (ModelFlops(parse_config(config, "")) for config in (GPT_OSS, QWEN, FLASH))
    key, entry = 4 * 16 * 128, 2 * 2 * 4 * 128
    assert (oss.attention_flops(10_000), oss.attention_bytes(10_000)) == (key * 10_512, entry * 10_512)
    assert qwen.attention_flops(10_000) == key * 10_000 + 32 * (3 * 2 * 128 * 128 + 2 * 16 * 256)
    assert qwen.attention_bytes(10_001) - qwen.attention_bytes(10_000) == entry
    assert flash.attention_flops(10_016) - flash.attention_flops(10_000) == 2 * 32 * 128, "one more pool to score"
    to_heads, home = 2 * (2 * 16 * 128 + 32 * 128 + 32 + 32), 2 * 32 * 128
    assert token_exchanges(qwen, Degrees(context=4))[1].size == 3 * entry + (to_heads + home) * 3 / 4


@pytest.mark.parametrize(("config", "token"), [(ONLY_WINDOWS, 0), (GPT_OSS, 2048), (QWEN, 2048), (GEMMA, 4096)])
def test_an_engines_cache_grows_with_the_context_only_in_full_layers(tmp_path, config, token):
    def cache(prompt):
        workload, layout = {"prompt_tokens": prompt, "output_tokens": 16}, {"trainers": 2}
        keys = "batch_size=4", "max_lag=0"
        best = api.plan(tmp_path, keys, hardware="h100", workload=workload, layout=layout, steps=range(1)).best
        assert best.fits and best.tokens_per_s > 0
        return best.engine_memory.parts["cache"]

    recipe_of(tmp_path, config)
    assert cache(8192) - cache(4096) == 2 * 4 * 4096 * token, "twice the episodes in flight"
