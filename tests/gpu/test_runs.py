"""Whole jobs on the GPU. On the simulated one, a tensor that is made on the wrong device ends them."""

import gc
import json

import pytest
import torch

from temper import api, kernels
from temper.engine.base import EngineConfig
from temper.episode import Episode, Segment
from temper.generation import Request, Sampling
from temper.kernels import Role
from temper.models.interfaces import TokenBatch
from temper.models.lora import LoraConfig, initial_adapters
from temper.parallel.mesh import Mesh
from temper.parallel.ranks import ONE_RANK
from temper.recipe.schema import Recipe
from temper.run.build.memory import TrainerMemory
from temper.run.build.models import load_model, open_model
from temper.run.build.trainers import open_trainer
from temper.train.actor import Actor, build_policy
from temper.train.config import TrainerConfig
from temper.train.critic import Critic, CriticConfig, ValueModel
from temper.train.loss import sft_loss
from temper.train.optimizer import OptimizerConfig
from temper.train.trainer import forward_backward
from tests.models.families.gemma4 import EVERY_PART
from tests.models.families.qwen3_5 import LINEAR
from tests.support.models import (
    GPU,
    add_parts,
    gradients,
    make_engine,
    random_tokens,
    reference,
    reference_logprobs,
    relative_error,
    run,
    save_tiny,
    score,
    text_segment,
)
from tests.support.other_models import save_other
from tests.support.projects import Project, save_word_model
from tests.support.thread_ranks import on_thread_ranks

SMALL = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
"""Few tiles, for the interpreter."""
SMALL_GLM = SMALL | {
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "index_topk_pattern": "FS",
    "index_topk": 4,
    "n_routed_experts": 3,
    "moe_intermediate_size": 16,
}
EVERY_ADAPTER = LoraConfig(rank=2, targets=("all-linear", "experts"))


def actor_on_gpu(folder, temperature=1.0):
    return Actor(load_model(open_model(folder), Role.TRAINED, GPU), TrainerConfig(), temperature)


@pytest.fixture
def small(tmp_path):
    return Project(tmp_path, save_word_model(tmp_path / "model", **SMALL))


def test_a_cpu_tensor_that_reaches_a_kernel_ends_the_pass(small, monkeypatch):
    actor = actor_on_gpu(small.model)
    monkeypatch.setattr(actor.model, "rotary_emb", lambda positions, _: torch.ones(len(positions), 8))
    with pytest.raises(ValueError, match=r"(?i)pointer"):
        score(actor, [text_segment([3, 4, 5])])


def test_a_value_head_that_is_left_on_the_cpu_ends_the_critics_pass(small):
    checkpoint, config = open_model(small.model), CriticConfig(layers=1)
    model = ValueModel(checkpoint.config, config)
    model.backbone.allocate(model.role, GPU).load(checkpoint.tensors)
    critic, segments = Critic(model, config, 1e-3, OptimizerConfig(), TrainerConfig()), [text_segment([3, 4, 5])]
    with pytest.raises(RuntimeError, match="same device"):
        critic.values(segments)
    model.move_head(GPU)
    assert critic.values(segments).is_cuda


@pytest.mark.parametrize("family", ["qwen3", "glm_moe_dsa"])
def test_log_probs_and_gradients_are_those_of_transformers(tmp_path, sized, family):
    # With every expert and position chosen, rounding cannot turn a choice.
    sizes = SMALL_GLM | {"index_topk": 200, "num_experts_per_tok": 3} if family == "glm_moe_dsa" else SMALL
    folder, tokens = save_tiny(tmp_path, family, **sizes), random_tokens(sized(7, 150))
    actor, theirs = actor_on_gpu(folder), reference(folder)
    ours = forward_backward(actor, actor.pack([text_segment(tokens)]), sft_loss).logprobs
    (expected := reference_logprobs(theirs, tokens)).mean().neg().backward()
    assert (ours.cpu() - expected).abs().mean() < 0.02
    grads = {name: one.cpu() for name, one in gradients(actor.model).items()}
    pairs = [(grads[name].flatten(), one.grad.flatten()) for name, one in theirs.named_parameters() if name in grads]
    assert len(pairs) > 20 and relative_error(*map(torch.cat, zip(*pairs, strict=True))) < 0.03


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_5", marks=pytest.mark.slow), "glm_moe_dsa"])
def test_parity_through_graphs_chunks_and_drafts(tmp_path, sized, simulation, family):
    is_glm, sampling = family == "glm_moe_dsa", Sampling(temperature=0.8, top_p=0.9)
    linear = LINEAR | {"linear_num_key_heads": 1, "linear_num_value_heads": 1} if family == "qwen3_5" else {}
    folder = save_tiny(tmp_path / "base", family, **SMALL_GLM if is_glm else linear | SMALL)
    folder = add_parts(folder, tmp_path / "with", mtp=True) if is_glm else folder
    settings = {"draft_steps": 1, "routing_replay": True} if is_glm else {}
    engine = make_engine(folder, device="cuda", cache_tokens=None, step_tokens=sized(20, 97), **settings)
    lengths = sized(
        [(5, 3)] if is_glm else [(19, 3), (14 if linear else 3, 5), (2, 4)],
        [(n * 37 % 400 + 1, n + 3) for n in range(40)],
    )
    requests = [Request(random_tokens(prompt, new), new, sampling, new) for prompt, new in lengths]
    outputs = run(engine, requests)
    segments = [Segment.of(request.prompt, output) for request, output in zip(requests, outputs, strict=True)]
    assert score(actor_on_gpu(folder, 0.8), segments).tolist() == [own for one in outputs for own in one.logprobs]
    assert all(part.is_cuda for part in engine.cache_tensors)
    assert sum(part.nbytes for part in engine.cache_tensors) < 0.81 * torch.cuda.mem_get_info(GPU)[1]
    assert simulation is None or (simulation.captures > 0 and (is_glm or simulation.replays > 0))


@pytest.mark.parametrize("lora", [None, EVERY_ADAPTER])
@pytest.mark.parametrize("family", ["qwen3_moe", "glm_moe_dsa", "gemma4"])
def test_a_rank_without_tokens_runs_every_op_and_gets_gradients_of_zero(tmp_path, family, lora):
    """An expert rank that receives no rows is in the same place. New memory holds NaN in the simulation."""
    sizes = {"glm_moe_dsa": SMALL_GLM, "gemma4": EVERY_PART | SMALL}.get(family, SMALL)
    checkpoint = open_model(save_tiny(tmp_path, family, **sizes))
    model, role = build_policy(checkpoint.config, lora)
    model.allocate(role, GPU).load(checkpoint.tensors, initial_adapters(model, 0))
    batch = TokenBatch.of([], [], [], GPU)
    with torch.no_grad():
        assert model(batch).shape == (0, 32)
    for recompute in (False, True):
        model.predict(batch, recompute=recompute).logprobs(batch.tokens, 1.0, [])[0].sum().backward()
    grads = [weight.master.grad for weight in model.weights() if weight.role is Role.TRAINED]
    assert len(grads) > 15 and all(grad is not None and not grad.any() for grad in grads)


@pytest.mark.parametrize(("family", "tensor", "lora"), [("qwen3_moe", 1, EVERY_ADAPTER), ("glm_moe_dsa", 2, None)])
def test_a_divided_model_has_the_bits_of_a_whole_one_though_a_rank_gets_no_rows(tmp_path, sized, family, tensor, lora):
    """Two ranks divide the experts, a sequence's tokens, and with `tensor` the projections. Rank 1 gets no rows."""
    sizes = SMALL_GLM | {"q_lora_rank": 28} if tensor > 1 else SMALL | {"num_hidden_layers": 1}
    checkpoint = open_model(save_tiny(tmp_path, family, **sizes | {"n_routed_experts": 4, "num_experts": 4}))
    routers = {name: 0 * one for name, one in checkpoint.tensors.items() if ".mlp.gate." in name}  # Ties go low.
    segments = [text_segment(random_tokens(sized(8, 300)))]
    starts = initial_adapters(build_policy(checkpoint.config, lora)[0], 0)
    adapters = {name: 0.02 * torch.randn_like(one) for name, one in starts.items()}

    def train(ranks):
        mesh = Mesh(ranks, ranks, ranks if tensor > 1 else ONE_RANK, ranks)
        model, role = build_policy(checkpoint.config, lora)
        model.divide(mesh).allocate(role, GPU).load(routers, adapters, checkpoint.tensors)
        actor = Actor(model, TrainerConfig(), 1.0, mesh)
        logprobs = forward_backward(actor, actor.pack(segments), sft_loss).logprobs
        trained = [weight for weight in model.weights() if weight.role is Role.TRAINED]
        return logprobs.tolist(), {weight.name: weight.master.grad.cpu() for weight in trained}

    (expected, grads), by_rank = train(ONE_RANK), on_thread_ranks(train, 2)
    assert [logprobs for logprobs, _ in by_rank] == [expected] * 2
    for name, grad in grads.items():
        parts = [own[name] for _, own in by_rank]
        assert ".experts." not in name or (parts[0].any() and not parts[1].any())
        assert relative_error(sum(parts) if parts[0].shape == grad.shape else torch.cat(parts), grad) < 0.03, name


RUNS = {
    "sao": ["rollout.top_k=9", "max_lag=1", "critic.layers=1", "critic.updates=1"],
    "lora on two gpus": [
        "lora.rank=2",
        "algorithm.kl_coef=0.1",
        "engine.device=cuda:1",
        "algorithm.name=grpo",
        "algorithm.group_size=2",
    ],
    "adapters on experts": ["lora.rank=2", "lora.targets=experts", "algorithm.name=grpo", "algorithm.group_size=2"],
    "teacher": ["algorithm.name=opd", "distill.form=top_k", "optimizer.name=muon", "store.offload_optimizers=true"],
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_takes_steps_with_parity_0_and_resumes(small, tmp_path, sized, monkeypatch, name):
    if "two gpus" in name and torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    if "experts" in name:
        save_word_model(small.model, family="qwen3_moe", **SMALL | {"num_hidden_layers": 1, "num_experts": 3})
    monkeypatch.setattr("temper.run.probe.TOKENS", sized(1, 8))
    monkeypatch.setattr("temper.train.muon._ITERATIONS", sized(1, 5))
    small.write("reward.py", "def score(completion_ids, **_): return [float(sum(ids)) for ids in completion_ids]")
    settings = [
        *RUNS[name],
        f"batch_size={sized(2, 16)}",
        f"rollout.max_new_tokens={sized(2, 12)}",
    ]
    if name == "teacher":
        settings.append(
            f"env.teacher={save_word_model(tmp_path / 'teacher', seed=1, **SMALL | {'num_hidden_layers': 1})}"
        )
    rows = small.train(*settings, "steps=1")
    rows = small.train(*settings, "steps=2") if name == "sao" else rows
    assert all(row["parity/max_abs_diff"] == 0 and row["actor/grad_norm"] > 0 for row in rows)
    started = json.loads((small.out / "run.json").read_text())["starts"][-1]
    assert started["recipe"]["trainer"]["micro_batch_tokens"] >= sized(2048, 16_384)  # A replay takes it from there.
    assert (
        not reference(small.out / "final").lm_head.weight.isnan().any()
        and api.model_diff(small.model, small.out / "final").changed
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_peak_memory_of_a_step_is_what_the_plan_says(tmp_path, sized, family):
    large = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 6, "vocab_size": 32_000}
    large |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "initializer_range": 0.02}
    large |= {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 384}
    small = SMALL | {"intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 2, "head_dim": 2}
    small |= {"num_experts": 2, "moe_intermediate_size": 32}
    model = save_tiny(tmp_path, family, **sized(small, large))
    tokens, env = sized(3, 4096), {"name": "e", "data": __file__}
    tables = {"env": env, "algorithm": {"name": "sft"}, "trainer": {"micro_batch_tokens": tokens}}
    recipe = Recipe.model_validate({"model": model, **tables})
    planned = sum(TrainerMemory(open_model(model).config, recipe, gpu=True).of_rank(1, tokens).values())
    # Two micro-batches, so that the second runs beside the first one's gradient.
    segments = [text_segment([first, *random_tokens(tokens - 1, vocab=2)]) for first in range(2)]
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with open_trainer(recipe, None) as trainer:
        trainer.step([Episode("e", n, [segment], "finished", 0.0) for n, segment in enumerate(segments)], 1)
    assert torch.cuda.max_memory_allocated() - before == pytest.approx(planned, rel=0.1)


def test_the_transformers_back_end(tmp_path, word_model):
    project = Project(tmp_path, save_other(tmp_path / "model", word_model, "gpt2"))
    rows = project.train(
        "steps=1", "lora.rank=2", "rollout.top_p=0.9", "rollout.max_new_tokens=2", "critic.layers=1", "critic.updates=1"
    )
    assert rows[0]["parity/mean_abs_diff"] < 0.1


def test_indexers_and_an_mtp_layer_train(small, tmp_path):
    (text := tmp_path / "text.txt").write_text("a b c d go high low 1 2 3 " * 9)
    common = {"tokens": 6, "batch_size": 1}
    api.index_attach(
        small.model, text, tmp_path / "indexed", top_k=3, updates=1, warmup_steps=1, sparse_steps=1, **common
    )
    api.mtp_train(small.model, text, tmp_path / "drafting", steps=1, draft_steps=2, **common)
    for name in ("indexed", "drafting"):
        assert json.loads((tmp_path / name / "report.json").read_text())["format"] == 1
        assert api.model_diff(small.model, tmp_path / name).added


def test_devices_are_found_and_named(monkeypatch):
    assert kernels.find_device() == GPU and EngineConfig(device="cuda:0").device == "cuda:0"
    with pytest.raises(api.InputError, match="the last GPU is"):
        kernels.find_device("cuda:99")
    with pytest.raises(api.InputError, match=r'must be "auto"'):
        kernels.find_device("gpu")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(api.InputError, match="no C compiler"):
        kernels.find_device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(api.InputError, match="no bf16"):
        kernels.find_device("cuda")
