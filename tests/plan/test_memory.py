"""The memory model against traces of the real step, and the choice of degrees."""

import json
import logging
import re

import pytest

from benchmarks.workloads.fake_rank import random_episodes, trace_step
from benchmarks.workloads.published import GLM_5_2, QWEN3_30B_A3B
from temper.errors import InputError
from temper.kernels.gpu import HEAD_ROWS, KEPT_LOGIT_BYTES
from temper.models.families import parse_config
from temper.parallel.config import Degrees
from temper.plan.flops import ModelFlops
from temper.plan.hardware import PRESETS
from temper.plan.layout import PlannedRun
from temper.plan.traffic import sharding_bytes, token_exchanges
from temper.recipe.load import load_recipe, overridden
from temper.recipe.schema import Recipe
from temper.run.build.activations import layer_bytes
from temper.run.build.degrees import TrainerFit
from temper.run.build.fit import lay_out_ranks
from temper.run.build.layer_memory import EXPERT_IMBALANCE
from temper.run.build.memory import _GPU_HEAD_ROWS, _GPU_KEPT_LOGIT_BYTES, TEACHER, EngineRank, TrainerMemory
from temper.run.build.models import open_model
from temper.train.config import TrainerConfig

QWEN3 = QWEN3_30B_A3B | {"num_hidden_layers": 3, "vocab_size": 8192}
GLM = GLM_5_2 | {"num_hidden_layers": 2, "first_k_dense_replace": 0, "vocab_size": 8192, "num_attention_heads": 8}
GLM |= {"num_key_value_heads": 8}
DENSE = QWEN3 | {"model_type": "qwen3", "num_attention_heads": 16, "num_key_value_heads": 8, "num_hidden_layers": 8}
SHALLOW = DENSE | {"num_hidden_layers": 3}
TIED = SHALLOW | {"tie_word_embeddings": True, "vocab_size": 151_936}
RECOMPUTE = "trainer.activation_checkpointing=true"


def recipe_of(folder, config, *overrides):
    (folder / "config.json").write_text(json.dumps(config))
    table = {"model": str(folder), "device": "cuda", "env": {"data": __file__, "reward": "exact"}}
    return Recipe.model_validate(overridden(table | {"algorithm": {"name": "grpo"}}, overrides))


def fit_of(recipe, longest, room):
    memory = TrainerMemory(open_model(recipe.model).config, recipe, gpu=True)
    return TrainerFit(memory, recipe.cluster.trainers, longest, int(room))


@pytest.mark.parametrize(
    ("config", "ranks", "degrees", "tokens", "overrides"),
    [
        (QWEN3, 64, Degrees(expert=32), 8192, []),
        (QWEN3, 32, Degrees(32, 2, 2), 16384, [RECOMPUTE, "store.offload_optimizers=true"]),
        (GLM, 128, Degrees(64, 4), 16384, [RECOMPUTE]),
        (TIED, 8, Degrees(), 2048, []),
        (SHALLOW, 8, Degrees(tensor=8), 8192, ["lora.rank=16", RECOMPUTE]),
        (DENSE, 4, Degrees(), 4096, ["algorithm.name=sao", "critic.updates=1"]),
    ],
)
def test_the_plan_is_within_a_tenth_of_a_trace(tmp_path, config, ranks, degrees, tokens, overrides):
    own = tokens // degrees.context // degrees.tensor
    recipe = recipe_of(tmp_path, config, f"cluster.trainers={ranks}", f"trainer.micro_batch_tokens={own}", *overrides)
    trace = trace_step(recipe, degrees, random_episodes(2, 64, tokens - 64, 1000), EXPERT_IMBALANCE)
    model = open_model(tmp_path).config
    planned = TrainerMemory(model, recipe, gpu=True).of_rank(ranks, tokens, degrees)
    assert sum(planned.values()) == pytest.approx(trace.peak, rel=0.1)
    if config["model_type"] != "qwen3":
        work, passes = ModelFlops(model), 2 + (RECOMPUTE in overrides)
        sharding, exchanged = (
            sharding_bytes(work, ranks, degrees),
            sum(size for size, _ in token_exchanges(work, degrees)),
        )
        assert 2 * sharding == pytest.approx(trace.sent["allgather"] + trace.sent["reduce_scatter"], rel=0.25)
        assert 1 <= trace.sent["alltoall"] / (2 * passes * own * exchanged) * 1.1 <= EXPERT_IMBALANCE


def test_the_plan_has_the_gpu_back_ends_sizes_of_the_head():
    """It repeats them, so that it needs no Triton."""
    assert (_GPU_HEAD_ROWS, _GPU_KEPT_LOGIT_BYTES) == (HEAD_ROWS, KEPT_LOGIT_BYTES)


def test_a_layer_of_qwen3_keeps_what_paper_gives():
    residuals, qkv, output, totals, gate_up = 2 * 4 * 2048, 2 * 32 * 128, 2 * 16 * 128, 4 * 16, 4 * 6144
    assert layer_bytes(parse_config(DENSE, "")) == residuals + 2 * qkv + output + totals + gate_up == 61_504


def test_teachers_and_engines_hold_their_share_of_the_experts(tmp_path):
    recipe = recipe_of(tmp_path, QWEN3_30B_A3B, "cluster.trainers=8")
    model, experts = open_model(tmp_path).config, 48 * 128 * 3 * 2048 * 768
    share = 2 * (30_532_122_624 - experts + experts // 8)
    assert TrainerMemory(model, recipe, [model]).of_rank(8, 0, Degrees(expert=8))[TEACHER] == share
    engine = EngineRank.of(model, recipe, 8, 80e9)
    assert (engine.weights, engine.cache.token_bytes) == (share, 48 * 2 * 4 * 128 * 2)
    buckets, embedding = 2 * (32 << 20), 2 * 151_936 * 2048
    assert engine.staging == EngineRank.of(model, recipe, 8).staging == share + buckets + share // 64
    assert EngineRank.of(model, recipe, 8, 40e9).staging == 2 * embedding + buckets + share // 64
    alone = [recipe_of(tmp_path, QWEN3_30B_A3B, *keys) for keys in ([], ["engine.process=false"], ["lora.rank=8"])]
    own, thread, shared = (EngineRank.of(model, one, 1, 80e9) for one in alone)
    assert own.context > 0 and own.staging == 2 * experts // 48 * 2 // 3 + 3 * (256 << 20)
    assert thread.context == thread.staging == shared.context == EngineRank.of(model, alone[0]).staging == 0


def test_the_least_division_that_fits_is_chosen(tmp_path):
    recipe = recipe_of(tmp_path, GLM_5_2, "cluster.trainers=256", RECOMPUTE)
    fit = fit_of(recipe, 32_768, 1e15)
    assert fit.degrees == Degrees()
    for room in (200e9, 120e9, 90e9):
        chosen = TrainerFit(fit.memory, 256, 32_768, room).degrees

        def needs(degrees):
            return sum(fit.memory.of_rank(256, 32_768, degrees).values())

        assert chosen.tensor == 1 and needs(chosen) <= room < needs(chosen._replace(expert=chosen.expert // 2))
        assert chosen.context == 1 or needs(Degrees(256, chosen.context // 2)) > room
    assert chosen.context > 1


def test_a_gpu_gets_the_largest_micro_batch_that_takes_a_third_of_its_spare_memory(tmp_path, caplog):
    def fit(room, *keys, longest=4000, gpu=True):
        recipe = recipe_of(tmp_path, DENSE, *keys)
        return TrainerFit(TrainerMemory(open_model(tmp_path).config, recipe, gpu=gpu), 1, longest, room)

    given = (fit(1 << 50, f"trainer.micro_batch_tokens={tokens}", longest=0) for tokens in (2048, 8192))
    least, large = (sum(one.parts.values()) for one in given)
    enough = least + 3 * (large - least)
    chosen = [fit(room).trainer.micro_batch_tokens for room in (least + 100, enough - 3, enough, 1 << 50)]
    assert chosen == [2048, 4096, 8192, 16_384] and sum(fit(enough).parts.values()) == large
    assert fit(enough, longest=30_000).trainer == fit(enough).trainer == TrainerConfig(micro_batch_tokens=8192)
    assert fit(1 << 50, "trainer.micro_batch_tokens=100").trainer.token_budget == 100
    assert fit(1 << 50, gpu=False).trainer.token_budget == 2048
    with caplog.at_level(logging.INFO, "temper"):
        recipe = recipe_of(tmp_path, DENSE, "cluster.trainers=2")
        assert lay_out_ranks(open_model(tmp_path), recipe, {}, 4000, int(140e9)).recipe.trainer.token_budget == 16_384
    assert "trainer.micro_batch_tokens = 16384" in caplog.text and "recomputes" not in caplog.text


def test_a_run_logs_its_choice_and_keeps_the_degrees_that_it_is_given(tmp_path, caplog):
    recipe = recipe_of(
        tmp_path, QWEN3_30B_A3B, "cluster.trainers=16", "cluster.engine_devices=4", "parallel.tensor=2", RECOMPUTE
    )
    with caplog.at_level(logging.INFO, "temper"):
        degrees, spare, _ = lay_out_ranks(open_model(tmp_path), recipe, {}, 8192, int(47e9))
    assert degrees.tensor == 2 and degrees.expert > 1 and spare > 0
    assert f"parallel.expert = {degrees.expert}, parallel.context = 1, parallel.tensor = 2" in caplog.text


def test_an_engine_that_cannot_fit_a_gpu_is_refused_before_the_trainer_loads(tmp_path):
    def lay_out(devices):
        keys = "device='cuda'", "cluster.trainers=16", f"cluster.engine_devices={devices}", RECOMPUTE
        recipe = recipe_of(tmp_path, QWEN3_30B_A3B, *keys)
        return lay_out_ranks(open_model(tmp_path), recipe, {}, 8192, int(60e9))

    with pytest.raises(InputError, match=r"each rank of an engine needs .* Raise cluster.engine_devices"):
        lay_out(1)
    assert lay_out(2).spare_bytes > 0


@pytest.mark.parametrize(
    ("config", "keys", "free", "engines", "size"),
    [
        (DENSE, "cluster.trainers=2 cluster.engines=3", 80e9, 3, 1),
        (QWEN3_30B_A3B, "cluster.trainers=16 cluster.engines=3", 80e9, 3, 1),  # Its weights take 61 GB.
        (QWEN3_30B_A3B, "cluster.trainers=16 cluster.engines=3", 60e9, 3, 2),
        (QWEN3_30B_A3B, "cluster.trainers=8 cluster.colocate=true", 80e9, 4, 2),  # Whole, it crowds the trainer out.
        (QWEN3_30B_A3B, "cluster.trainers=32", 36e9, 1, 4),  # On 2 devices it would run, with hardly any cache.
    ],
)
def test_a_run_and_its_plan_choose_the_size_of_an_engine(tmp_path, config, keys, free, engines, size):
    recipe, checkpoint = recipe_of(tmp_path, config, *keys.split()), open_model(tmp_path)
    cluster = lay_out_ranks(checkpoint, recipe, {}, 8192, int(free)).recipe.cluster
    assert (cluster.engines, cluster.engine_devices) == (engines, size)
    hardware = PRESETS["h100"].model_copy(update={"memory_gb": free / 1e9})
    assert PlannedRun(checkpoint.config, recipe, hardware, 8192).cluster() == cluster


def test_recomputation_is_turned_on_only_where_nothing_else_fits(project, tmp_path, monkeypatch, caplog):
    def fit(room, *overrides):
        return fit_of(
            recipe_of(tmp_path, DENSE, "cluster.trainers=1", "trainer.micro_batch_tokens=32768", *overrides), 512, room
        )

    kept = sum(fit(1e15).parts.values())
    assert fit(kept).trainer.activation_checkpointing == "auto"
    assert fit(kept - 1).trainer.activation_checkpointing is True and fit(kept - 1).parts == fit(kept, RECOMPUTE).parts
    refused = fit(kept - 1, "trainer.activation_checkpointing=false")
    assert not refused.fits and "trainer.activation_checkpointing = true" in refused.advice()

    keys, recomputed, forward = ("steps=1", "trainer.micro_batch_tokens=1000000"), [], TrainerConfig.recomputes
    recipe = load_recipe(project.recipe, keys)
    kept = sum(TrainerMemory(open_model(recipe.model).config, recipe).of_rank(1).values())
    monkeypatch.setattr("temper.kernels.free_memory", lambda _: kept)
    monkeypatch.setattr(TrainerConfig, "recomputes", lambda *args: recomputed.append(forward(*args)) or recomputed[-1])
    with caplog.at_level(logging.INFO, "temper"):
        project.train(*keys)
    assert recomputed and all(recomputed) and "recomputes activations" in caplog.text


def test_each_change_that_a_refusal_names_makes_the_run_fit(tmp_path):
    given = ["cluster.trainers=8", "parallel.expert=8", "parallel.context=1", "parallel.tensor=1"]
    recipe = recipe_of(tmp_path, QWEN3_30B_A3B, *given, RECOMPUTE)
    with pytest.raises(InputError, match="sequences of 32,768 tokens, each trainer rank needs") as refusal:
        lay_out_ranks(open_model(tmp_path), recipe, {}, 32_768, int(80e9))
    changes = str(refusal.value).partition("any one of these: ")[2].removesuffix(".").split("; ")
    keys = [re.search(r"\w+\.\w+|lora", change)[0] for change in changes]
    assert keys == ["parallel.expert", "cluster.trainers", "rollout.context_tokens", "store.offload_optimizers", "lora"]
    for change in changes:
        overrides = ["lora.rank=16"] if "lora" in change else change.replace(" ", "").split(",")
        changed = recipe_of(tmp_path, QWEN3_30B_A3B, *given, RECOMPUTE, *overrides)
        assert fit_of(changed, changed.rollout.context_tokens or 32_768, 72e9).fits, change
