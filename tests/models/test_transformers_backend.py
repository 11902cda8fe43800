"""Models that Temper does not define."""

import json
import logging
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from temper import api
from temper.engine.base import EngineConfig
from temper.episode import Segment
from temper.generation import Request, Sampling
from temper.models import families
from temper.run.build.models import load_engine, load_hf_model, open_any_model
from temper.train.actor import Actor
from temper.train.config import TrainerConfig
from temper.train.loss import sft_loss
from temper.train.trainer import forward_backward
from tests.support.models import CPU, random_tokens, reference_logprobs, relative_error, run, score, text_segment
from tests.support.other_models import FAMILIES, VOCAB, save_other
from tests.support.projects import Project


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def gpt2(tmp_path, word_model):
    return Project(tmp_path, save_other(tmp_path / "gpt2", word_model, "gpt2"))


@pytest.mark.parametrize("family", FAMILIES)
def test_rollout_and_training_have_the_models_own_log_probs_and_gradient(tmp_path, word_model, family):
    checkpoint = open_any_model(save_other(tmp_path, word_model, family))
    stem, sampling, theirs = random_tokens(9, vocab=VOCAB), Sampling(temperature=0.8), loaded(tmp_path)
    theirs.config.update({"use_cache": False, "rescale_every": 0})  # RWKV does both in place.
    prompts = [stem, stem[:4] + [7] * 20, stem, [5]]
    engine = load_engine(checkpoint, EngineConfig(max_sequences=3))
    outputs = run(engine, [Request(one, 3 + 30 * (n == 1), sampling, n) for n, one in enumerate(prompts)])
    segments = list(map(Segment.of, prompts, outputs))
    expected = torch.cat([reference_logprobs(theirs, one.tokens, 0.8)[-one.actions :] for one in segments])
    assert torch.allclose(torch.tensor([own for one in outputs for own in one.logprobs]), expected, atol=1e-3)
    expected.mean().neg().backward()
    model = load_hf_model(checkpoint, CPU).unfreeze()
    actor = Actor(model, TrainerConfig(activation_checkpointing=True), 0.8)
    assert torch.allclose(forward_backward(actor, actor.pack(segments), sft_loss).logprobs, expected, atol=1e-4)
    ours, wanted = (torch.cat([one.grad.flatten() for one in net.parameters()]) for net in (model.net, theirs))
    assert relative_error(ours, wanted) < 1e-4


@pytest.mark.parametrize(
    ("family", "lora"),
    [("gemma3", True), ("gemma4_text", False), ("llama4", False), ("mamba2", True), ("olmoe", True), ("opt", False)],
)
def test_each_family_takes_steps_with_a_critic_and_saves_what_it_has_learnt(tmp_path, word_model, family, lora):
    project = Project(tmp_path, save_other(tmp_path / "model", word_model, family))
    project.write("reward.py", "def score(completion_ids, **_): return [sum(ids) / 50 for ids in completion_ids]")
    rows = project.train(
        "steps=1", "backend=transformers", "rollout.top_p=0.9", "algorithm.lr=0.01", *["lora.rank=2"] * lora
    )
    assert rows[-1]["parity/max_abs_diff"] < 1e-3 and rows[-1]["critic/grad_norm"] > 0
    tokens = random_tokens(12, vocab=VOCAB)
    before, after = (reference_logprobs(loaded(folder), tokens) for folder in (project.model, project.out / "final"))
    assert (before - after).abs().max() > 1e-3
    old, new = (load_file(folder / "model.safetensors") for folder in (project.model, project.out / "final"))
    assert old.keys() == new.keys() and all(old[name].equal(new[name]) for name in old if "vision" in name)
    assert (project.model / "config.json").read_text() == (project.out / "final/config.json").read_text()


def test_no_kernel_is_fetched_from_the_hub(gpt2, monkeypatch):
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, uses, *rest: asked.append(uses))
    load_engine(open_any_model(gpt2.model), EngineConfig())
    assert asked == [False]


def test_a_recurrent_model_does_not_continue_the_request_before(tmp_path, word_model):
    engine = load_engine(open_any_model(save_other(tmp_path, word_model, "recurrent_gemma")), EngineConfig())
    [_], [output] = run(engine, [Request([3, 4, 5, 6], 4)]), run(engine, [Request([5], 4)])
    expected = reference_logprobs(loaded(tmp_path), Segment.of([5], output).tokens)
    assert torch.allclose(torch.tensor(output.logprobs), expected, atol=1e-4)


def test_the_critic_of_a_model_with_experts_leaves_attention_frozen(tmp_path, word_model):
    model = load_hf_model(open_any_model(save_other(tmp_path, word_model, "olmoe")), CPU)
    trained = model.unfreeze(model.layer_parts(attention=False, adapted=False)).masters()
    assert any("experts" in name for name in trained) and not any("self_attn" in name for name in trained)


def test_an_export_keeps_the_names_types_and_spare_tensors_of_the_checkpoint(tmp_path, word_model):
    folder = save_other(tmp_path / "model", word_model, "gpt2", dtype=torch.float16)
    old = {name.removeprefix("transformer."): one for name, one in load_file(folder / "model.safetensors").items()}
    old |= {"mtp.weight": torch.randn(3), "ln_f.bias": torch.randn(32)}
    save_file(old, folder / "model.safetensors")
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')  # transformers refuses to save it.
    (folder / "preprocessor_config.json").write_text("{}")
    open_any_model(folder).export({"transformer.wte.weight": torch.ones(VOCAB, 32)}, tmp_path / "out")
    expected = old | {"wte.weight": torch.ones(VOCAB, 32).half()}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, atol=0, rtol=0)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {file.name for file in folder.iterdir()}


def test_an_adapter_of_the_multimodal_class_loads_and_one_beside_its_merge_is_not_applied_again(
    tmp_path, word_model, caplog
):
    base, tokens = save_other(tmp_path / "base", word_model, "llama4"), random_tokens(12, vocab=VOCAB)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(base)
    plain, other = reference_logprobs(whole, tokens), shutil.copytree(base, tmp_path / "other")
    settings = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=r"language_model.*(q_proj|lm_head)")
    adapted = reference_logprobs(theirs := peft.get_peft_model(whole, settings), tokens)
    for folder, expected in ((tmp_path / "adapter", adapted), (base, adapted), (other, plain)):
        theirs.save_pretrained(folder, save_embedding_layers=False)
        assert torch.allclose(
            reference_logprobs(open_any_model(folder).load(torch.float32), tokens), expected, atol=1e-4
        )
        assert ("NOT applied" in caplog.text) == (folder == other)


@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]])
def test_the_reward_rises_and_the_run_says_that_it_is_not_exact(gpt2, caplog, lora):
    with caplog.at_level(logging.WARNING, "temper"):
        rows = gpt2.train(
            "steps=12", "batch_size=16", "max_lag=1", "algorithm.lr=0.01", "algorithm.kl_coef=0.001", *lora
        )
    assert "NOT EXACT" in caplog.messages[0] and "gpt2" in caplog.messages[0]
    assert rows[-1]["parity/max_abs_diff"] < 1e-3 and rows[0]["reference/kl"] < 1e-6 < rows[-1]["reference/kl"]
    assert rows[0]["reward/mean"] < 0.4 and sum(row["reward/mean"] for row in rows[-3:]) > 3 * 0.7
    final, tokens = gpt2.out / "final", random_tokens(12, vocab=VOCAB)
    assert (
        api.evaluate(
            final,
            {"data": gpt2.folder / "train.jsonl", "reward": f"{gpt2.folder}/reward.py:score"},
            {"max_new_tokens": 4},
        ).mean_reward
        > 0.7
    )
    if lora:
        with pytest.warns(UserWarning, match="fan_in_fan_out"):
            apart = reference_logprobs(peft.PeftModel.from_pretrained(loaded(gpt2.model), final / "adapter"), tokens)
        ours = Actor(load_hf_model(open_any_model(final / "adapter"), CPU), TrainerConfig(), 1.0)
        assert torch.allclose(reference_logprobs(loaded(final), tokens), apart, atol=1e-4)
        assert torch.allclose(score(ours, [text_segment(tokens)]), apart, atol=1e-4)


def test_it_learns_from_a_teacher_that_temper_defines_and_resumes(gpt2, word_model):
    settings = "algorithm.name=opd", "distill.form=full", f"env.teacher={word_model}", "algorithm.lr=0.003"
    gpt2.train(*settings, "steps=3")
    rows = gpt2.train(*settings, "steps=10")
    assert [row["step"] for row in rows] == list(range(1, 11))
    assert rows[-1]["opd/divergence"] < 0.7 * rows[0]["opd/divergence"]


def test_a_model_that_temper_defines_can_be_given_to_transformers_and_the_reverse_is_refused(gpt2, word_model):
    assert gpt2.train("backend=transformers", f"model={word_model}", "steps=1")[0]["parity/max_abs_diff"] < 1e-3
    with pytest.raises(api.InputError, match=r"'gpt2' is not implemented\. Temper lacks LayerNorm; an MLP without"):
        gpt2.train("backend=temper")
    with pytest.raises(api.InputError, match=r"does not have \[cluster\]"):
        gpt2.train("cluster.engines=1")


def test_a_run_that_began_on_transformers_resumes_and_replays_there_once_temper_defines_its_model(
    project, monkeypatch, caplog
):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(families, "model_types", list)
        whole = project.train("steps=2", out=project.folder / "whole")
        project.train("steps=1")
    caplog.clear()
    assert [row["reward/mean"] for row in project.train("steps=2")] == [row["reward/mean"] for row in whole]
    assert "the run began there" in caplog.text
    # transformers' log-probs depend in their last bits on which requests share a batch. An update is 1e-3.
    changed = api.model_diff(project.out / "final", project.folder / "whole/final").changed
    assert all(tensor.max_abs_diff < 2e-5 for tensor in changed)
    assert api.replay(project.out, project.folder / "replayed").departure is None
    assert project.train("steps=1", out=project.folder / "new")[0]["parity/max_abs_diff"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs a model's own code"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "not a causal language model"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"n_layer": 4}, "lacks the tensor"),
    ],
)
def test_what_cannot_be_run_is_named(gpt2, change, message):
    file = gpt2.model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(api.InputError, match=message):
        load_hf_model(open_any_model(gpt2.model), CPU)


def test_a_config_cannot_name_code(gpt2):
    (gpt2.model / "own.py").write_text("raise SystemExit('it ran')")
    names = {
        "auto_map": {"AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "someone/kernel",
        "transformers_weights": "own.bin",
    }
    (gpt2.model / "config.json").write_text(json.dumps(json.loads((gpt2.model / "config.json").read_text()) | names))
    net = load_hf_model(open_any_model(gpt2.model), CPU).net
    assert type(net) is transformers.GPT2LMHeadModel and net.config._attn_implementation == "sdpa"
