"""`precision = "8bit"` on a CPU, from a model's layers to a whole run."""

import pickle
import shutil

import pytest
import torch
from typer.testing import CliRunner

from temper import api
from temper.cli.main import app
from temper.engine.base import EngineConfig
from temper.episode import Segment
from temper.errors import InputError
from temper.generation import Request, Sampling
from temper.kernels import Role
from temper.kernels.metadata import FP8
from temper.kernels.quantization import dither, quantize, rounded
from temper.models.lora import DOWN, UP, LoraConfig
from temper.models.precision import AsComputed
from temper.recipe.schema import Recipe
from temper.run.build.memory import model_bytes
from temper.run.build.models import load_engine, load_model, open_any_model, open_model
from temper.serve.config import ServeConfig
from temper.settings import validated
from temper.storage.episodes import episode_of
from temper.storage.identity import differences
from temper.train.actor import Actor, build_policy
from temper.train.config import TrainerConfig
from temper.train.export import _export_alone
from tests.models.families.gemma4 import EVERY_PART
from tests.support.models import (
    CPU,
    VARIANTS,
    add_parts,
    random_tokens,
    reference,
    run,
    save_as_fp8,
    save_divisible,
    save_tiny,
    save_variant,
    score,
    text_segment,
)
from tests.support.projects import Project, numbered_rows, read_jsonl, save_word_model, write_jsonl
from tests.support.serving import real_server
from tests.support.workers import ThreadWorker

MODELS = {
    "glm_moe_dsa": lambda folder: add_parts(save_tiny(folder / "base", "glm_moe_dsa"), folder / "with", mtp=True),
    "gemma4": lambda folder: save_tiny(folder, "gemma4", **EVERY_PART),
    **{name: lambda folder, name=name: save_variant(folder, name) for name in ("gpt_oss", "qwen3_next", "glm5_next")},
}
STAYS_BF16 = (
    ".gate.weight",
    ".indexer.",
    "kv_b_proj",
    ".b_proj",
    "in_proj_ba",
    ".f_a_proj",
    ".hc_",
    "per_layer",
    "conv1d",
)


@pytest.mark.parametrize("family", MODELS)
def test_engine_and_trainer_agree_to_the_bit_and_stay_near_bf16(tmp_path, family):
    wide, narrow = (open_model(folder, one) for folder in [MODELS[family](tmp_path)] for one in ("bf16", "8bit"))
    requests = [Request(random_tokens(length, length), 6, Sampling(top_p=0.9), length) for length in (70, 1, 19)]
    outputs = run(load_engine(narrow, EngineConfig(cache_tokens=1024, step_tokens=29)), requests)
    segments = [Segment.of(request.prompt, output) for request, output in zip(requests, outputs, strict=True)]
    actors = [Actor(load_model(one, Role.TRAINED), TrainerConfig(), 1.0) for one in (wide, narrow)]
    assert actors[1].logprobs(segments).tolist() == [logprob for one in outputs for logprob in one.logprobs]
    before, after = (actor.logprobs([text_segment(random_tokens(60))]) for actor in actors)
    assert 0 < (before - after).abs().median() < 0.1
    assert wide.fingerprint == narrow.fingerprint
    model = actors[1].model
    quantized = [name for weight in model.weights() if weight.is_quantized for name in weight.parts]
    assert model.lm_head.is_quantized and any(".experts." in name for name in quantized)
    assert not [name for name in quantized if any(part in name for part in STAYS_BF16)]


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_is_exact_and_exports_what_it_measured(tmp_path, monkeypatch, lora):
    """The adapters are pushed to an engine on a thread, and whole weights to one that has no files."""
    monkeypatch.setattr("temper.engine.processes.ProcessWorker", ThreadWorker)
    project = Project(tmp_path, save_word_model(tmp_path / "model", tie_word_embeddings=True))
    settings = ["precision=8bit", "parity_every=1", "algorithm.kl_coef=0.1", "critic.warmup_steps=0"]
    settings += ["lora.rank=2" if lora else "engine.process=true"]
    first, second = project.train(*settings, "steps=2")
    assert first["parity/max_abs_diff"] == second["parity/max_abs_diff"] == 0
    assert first["reference/kl"] == 0 < second["reference/kl"]
    final = shutil.copytree(project.out / "final", tmp_path / "final")
    with pytest.raises(InputError, match='precision was "8bit" and is now "bf16"'):
        project.train(*settings[1:], "steps=3")

    project.train(*settings, "steps=3")  # This step samples from the weights that were exported.
    segments = [episode_of(row).segments[0] for row in project.log("episodes")[-4:]]
    rows = [{"prompt_ids": one.tokens[: -one.actions], "output_ids": one.tokens[-one.actions :]} for one in segments]
    scored = tmp_path / "scored.jsonl"
    api.score(
        final / "adapter" if lora else final, write_jsonl(tmp_path / "rows.jsonl", rows), scored, precision="8bit"
    )
    assert [row["logprobs"] for row in read_jsonl(scored)] == [list(one.logprobs) for one in segments]

    saved, base = (reference(folder).state_dict() for folder in (final, project.model))
    table, matrix = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"
    assert saved[table].equal(rounded(base[table] if lora else saved[table], torch.int8).float())
    assert not saved[table].equal(base[table])
    assert saved[matrix].equal(rounded(saved[matrix], torch.int8).float())


def test_an_fp8_checkpoint_is_requantized_on_a_cpu_and_its_scales_can_be_sent(tmp_path):
    stored = save_as_fp8(save_variant(tmp_path, "qwen3_next"), (8, 128))
    checkpoint, name = open_model(tmp_path, "8bit"), "model.layers.0.linear_attn.in_proj_qkvz.weight"
    assert api.parity(tmp_path, precision="8bit", sequences=2, prompt_tokens=9, new_tokens=3).max_abs_diff == 0
    values, config = checkpoint.tensors[name], pickle.loads(pickle.dumps(checkpoint.config))
    (tmp_path / "model.safetensors").unlink()
    scales = config.fp8_scales[name]  # This family stores the matrix's rows in another order.
    codes, _ = quantize(values, FP8, scales.of(range(len(values))))
    assert codes.float().equal(stored[name].float()[scales.order]) and list(scales.order) != sorted(scales.order)


@pytest.mark.parametrize(("dtype", "is_frozen"), [(torch.int8, False), (FP8, False), (FP8, True)])
def test_weights_that_were_stored_in_8_bits_follow_small_updates_from_the_start(dtype, is_frozen):
    fresh = torch.randn(200, 300, generator=torch.Generator().manual_seed(0))
    scales = torch.full((200, 3), 5 / 448) if is_frozen else None
    stored = rounded(fresh, dtype, scales).float()
    dither(master := stored.clone(), 0, 7, dtype, scales)
    assert rounded(master, dtype, scales).float().equal(stored)
    step = 1e-3 * fresh.flip(0).sign()
    followed = [((rounded(start + step, dtype, scales) - stored) / step).mean() for start in (stored, master)]
    assert followed[0] < 0.3 and followed[1] == pytest.approx(1, abs=0.25)

    dither(shard := stored[50:].clone(), 50, 7, dtype, None if scales is None else scales[50:])
    dither(untouched := fresh.clone(), 0, 7, dtype, scales)
    assert shard.equal(master[50:]) and untouched.equal(fresh)


@pytest.mark.parametrize(("dtype", "is_fp8_file"), [(torch.int8, False), (FP8, False), (FP8, True)])
def test_a_merged_model_keeps_a_small_update_when_it_runs_in_8_bits(tmp_path, dtype, is_fp8_file):
    """The next stage of a recipe starts from it."""
    source = save_tiny(tmp_path / "model", num_hidden_layers=1, intermediate_size=4000)
    if is_fp8_file:
        save_as_fp8(source, (8, 128))
    checkpoint, lora, module = open_model(source, "8bit"), LoraConfig(rank=1, alpha=1), "model.layers.0.mlp.up_proj"

    def as_computed(checkpoint):
        weights = build_policy(checkpoint.config, None)[0].weights()
        for weight in weights:
            weight.choose_dtype(dtype, CPU)
        return weights, AsComputed(weights, checkpoint.tensors)[f"{module}.weight"].float()

    def exported(size):
        adapters = {module + UP: signs[:, :1] * size, module + DOWN: signs[:1]}
        (out := tmp_path / f"merged-{size}").mkdir()
        _export_alone(weights, adapters, checkpoint, lora, out)
        merged = open_model(out, "8bit")
        assert ("quantization_config" in merged.raw_config) == is_fp8_file
        return as_computed(merged)[1]

    weights, base = as_computed(checkpoint)
    signs, size = torch.randn(base.shape, generator=torch.Generator().manual_seed(0)).sign(), float(base.std()) / 500
    assert exported(0).equal(base)
    assert ((exported(size) - base) * signs[:, :1] * signs[:1]).mean() == pytest.approx(size, rel=0.15)


@pytest.mark.slow
def test_a_fork_is_refused_a_precision_that_fuses_other_matrices(tmp_path):
    family, sizes = VARIANTS["qwen3_next"]
    project = Project(tmp_path, save_word_model(tmp_path / "model", family=family, **sizes))
    project.train("steps=1", "algorithm.name=grpo", "algorithm.group_size=2")
    with pytest.raises(InputError, match='must keep precision = "bf16"'):
        api.train(project.recipe, tmp_path / "fork", ["precision=8bit"], fork_from=project.out / "final")


def test_the_plan_counts_the_bytes_that_a_frozen_base_takes(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64, "vocab_size": 96}
    model = load_model(open_model(save_tiny(tmp_path, **sizes), "8bit"), Role.FROZEN)
    held = sum(tensor.nbytes for weight in model.weights() for tensor in weight.cached_tensors())
    assert model_bytes(model, Role.FROZEN) == held < 1.2 * model.size()


def test_it_is_refused_where_it_cannot_hold(tmp_path):
    with pytest.raises(InputError, match='must be "bf16" or "8bit", not \'fp8\''):
        open_any_model(tmp_path, precision="fp8")
    with pytest.raises(InputError, match='runs through transformers, so precision must be "bf16"'):
        open_any_model(tmp_path, "transformers", "8bit")
    recipe = {"model": "m", "precision": "8bit", "env": {"data": __file__, "reward": "exact"}}
    with pytest.raises(InputError, match="would not round as the trainer does"):
        validated(Recipe, **recipe, remote={"kind": "vllm", "urls": ["http://127.0.0.1:1"]})
    with pytest.raises(InputError, match="rl_key_env serves a trainer that computes in bf16"):
        validated(ServeConfig, precision="8bit", rl_key_env="KEY")
    before, now = ({"recipe": table, "content": {}} for table in ({}, {"precision": "8bit"}))
    assert differences(before, now) == ['precision was "bf16" and is now "8bit"']


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_commands_take_it(tmp_path, devices):
    def logprobs(command, source, precision, *more):
        out = tmp_path / f"{command}-{precision}.jsonl"
        words = command, model, "--input", source, "--output", out, "--precision", precision, *more
        assert CliRunner().invoke(app, list(map(str, words))).exit_code == 0
        return read_jsonl(out)[0]["logprobs"]

    model = save_divisible(tmp_path / "model", "qwen3_moe")
    prompts, rows = write_jsonl(tmp_path / "in.jsonl", [{"prompt_ids": [5, 6]}]), tmp_path / "generate-8bit.jsonl"
    sampled = logprobs("generate", prompts, "8bit", "--max-new-tokens", 4, "--engine-devices", devices)
    assert sampled == logprobs("score", rows, "8bit", "--tensor-parallel", devices) != logprobs("score", rows, "bf16")


def test_eval_and_serve_sample_with_the_logprobs_of_the_trainer_in_8_bits(project):
    suite, output = (
        {"data": str(project.folder / "train.jsonl"), "reward": f"{project.folder}/reward.py:score"},
        project.out,
    )
    project.rows(numbered_rows(2))
    api.evaluate(project.model, suite, {"max_new_tokens": 4}, output=output, precision="8bit")
    segments, served = [episode_of(row).segments[0] for row in read_jsonl(output)], []
    with real_server(project.model, precision="8bit") as running:
        running.server.observers.append(lambda _, completion: served.append(completion.choices[0]))
        running.chat("go 1", max_tokens=4, seed=0)
    segments.append(Segment.of(served[0].prompt.ids, served[0].generation))

    def scored(segment, precision):
        actor = Actor(load_model(open_model(project.model, precision), Role.TRAINED), TrainerConfig(), 1.0)
        return score(actor, [segment]).tolist()

    assert len(segments) == 3
    assert all(scored(one, "8bit") == list(one.logprobs) != scored(one, "bf16") for one in segments)
