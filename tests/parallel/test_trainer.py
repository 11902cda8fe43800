"""Trainers of 2 and 4 gloo ranks, in every kind of layout, against one process."""

import pytest
import torch

from temper.episode import Episode, Segment
from temper.generation import Request, Sampling
from temper.recipe.schema import Recipe
from tests.models.families import gemma4, glm5_next, gpt_oss, qwen3_5_moe
from tests.support.models import make_engine, random_tokens, relative_error, run, save_divisible, save_tiny
from tests.support.ranks import joined, train, train_on_ranks

SAO = {"critic": {"warmup_steps": 0}}
GRPO = {"algorithm": {"name": "grpo", "group_size": 2}}
METHODS = {
    "sao": SAO,
    "grpo": GRPO,
    "bootstrapped": SAO | {"algorithm": {"critic_lambda": 0.9, "truncation": "bootstrap"}},
    "recomputed": GRPO | {"trainer": {"activation_checkpointing": True}, "engine": {"routing_replay": True}},
    "muon": {"algorithm": {"name": "sft", "router_bias_rate": 0.01}, "optimizer": {"name": "muon"}},
    "kl": {"algorithm": {"name": "grpo", "group_size": 2, "kl_coef": 0.5}, "distill": {"form": "top_k"}},
    "full": {"algorithm": {"name": "opd"}, "distill": {"form": "full"}},
    "lora": SAO | {"lora": {"rank": 3, "alpha": 7}, "algorithm": {"kl_coef": 0.5}},
    "expert lora": SAO | {"lora": {"rank": 3, "targets": ["o_proj", "experts"]}, "optimizer": {"name": "muon"}},
    "gspo": {"algorithm": {"name": "rloo", "group_size": 2, "loss": "gspo", "entropy_coef": 0.1}},
    "one token": SAO,
    "8 bits": SAO | {"precision": "8bit", "algorithm": {"kl_coef": 0.5}},
    "8-bit lora": SAO | {"precision": "8bit", "lora": {"rank": 3, "targets": ["all-linear", "experts"]}},
}
FAMILIES = {"qwen2": {}, "qwen3_moe": {}, "glm_moe_dsa": {"num_hidden_layers": 3, "index_topk_pattern": "FFS"}}
FAMILIES |= {"gemma4": gemma4.EVERY_PART, "glm5_next": glm5_next.DIVISIBLE}
FAMILIES |= {"gpt_oss": gpt_oss.DIVISIBLE, "qwen3_5_moe": qwen3_5_moe.DIVISIBLE}
ALL = {"expert": 4, "context": 2, "tensor": 2}
CASES = {
    # ranks, family, method, layout
    "fsdp": (2, "qwen2", "bootstrapped", {}),
    "fsdp, teachers": (2, "qwen2", "full", {}),
    "fsdp, an idle rank": (2, "qwen2", "one token", {}),
    "fsdp, muon": (2, "glm_moe_dsa", "muon", {}),
    "fsdp, lora": (2, "glm_moe_dsa", "lora", {}),
    "fsdp, 8-bit lora": (2, "glm_moe_dsa", "8-bit lora", {}),
    "an episode's ratio across ranks": (2, "qwen2", "gspo", {"context": 2}),
    "biases": (2, "qwen2", "sao", {"tensor": 2}),
    **{
        f"{family}, {kind}": (2, family, "grpo", {kind: 2})
        for family in ("glm_moe_dsa", "qwen3_moe")
        for kind in ("expert", "context", "tensor")
    },
    "expert and context": (4, "qwen3_moe", "recomputed", {"expert": 2, "context": 2}),
    "expert and tensor": (4, "glm_moe_dsa", "kl", {"expert": 2, "tensor": 2}),
    "adapters on experts": (4, "qwen3_moe", "expert lora", {"expert": 2}),
    "four contexts": (4, "glm_moe_dsa", "recomputed", {"context": 4}),
    "all, gemma4": (4, "gemma4", "recomputed", ALL),
    "all, glm5_next": (4, "glm5_next", "recomputed", ALL),
    "all, gpt_oss": (4, "gpt_oss", "grpo", ALL),
    "all, qwen3_5_moe": (4, "qwen3_5_moe", "sao", ALL),
    "all, qwen3_moe": (4, "qwen3_moe", "bootstrapped", ALL),
    **{
        f"all, {method}": (4, "glm_moe_dsa", method, ALL)
        for method in ("sao", "muon", "full", "lora", "one token", "8 bits", "8-bit lora")
    },
}
SLOW = {
    *("four contexts", "expert and context", "adapters on experts", "qwen3_moe, context", "qwen3_moe, tensor"),
    *(f"all, {family}" for family in ("gemma4", "glm5_next", "gpt_oss", "qwen3_5_moe", "qwen3_moe")),
    *(f"all, {method}" for method in ("full", "lora", "one token", "8-bit lora")),
}
MARKED = {name: pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES}


def sampled(model, method):
    """Two of the prompts share a prefix, and one is longer than a micro-batch and than the indexer's top k."""
    prompts = [random_tokens(length, n) for n, length in enumerate([150, 9, 33, 40, 21, 5])]
    if method != "muon":  # An expert's load counts a prefix once for each micro-batch that has it.
        prompts[3][:25] = prompts[2][:25]
    requests = [Request(prompt, 3 + n, Sampling(top_p=0.9), seed=n) for n, prompt in enumerate(prompts)]
    requests = [Request([7], 1)] if method == "one token" else requests
    outputs = run(
        make_engine(model, METHODS[method].get("precision", "bf16"), **METHODS[method].get("engine", {})), requests
    )
    segments = [Segment.of(request.prompt, output) for request, output in zip(requests, outputs, strict=True)]
    statuses = ["finished", "token_limit", "finished"] * 2
    return [
        Episode("e", n, [segment], statuses[n], float(1 - n % 2), group=n // 2) for n, segment in enumerate(segments)
    ]


def job(model, teacher, method, ranks=None, layout=None):
    tables = METHODS[method]
    env = {"name": "e", "data": __file__, "reward": "exact"} | ({"teacher": teacher} if "distill" in tables else {})
    tables = tables | {"trainer": tables.get("trainer", {}) | {"micro_batch_tokens": 48}}
    tables |= {"cluster": {"trainers": ranks}, "parallel": layout} if ranks else {}
    return {"recipe": Recipe.model_validate({"model": model, "env": env, **tables}), "episodes": sampled(model, method)}


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    """For each selected case: its job, the result of one process, and each rank's result."""
    tests = [test for test in request.session.items if test.path == request.path and hasattr(test, "callspec")]
    cases = {test.callspec.params["case"]: CASES[test.callspec.params["case"]] for test in tests}
    new = tmp_path_factory.mktemp
    models = {family: save_divisible(new(family), family, **sizes) for family, sizes in FAMILIES.items()}
    teachers = {"qwen2": save_tiny(new("teacher"), "gpt2"), "glm_moe_dsa": save_divisible(new("teacher"), "qwen3_moe")}
    jobs, alone = {2: {}, 4: {}}, {}
    for name, (ranks, family, method, layout) in cases.items():
        jobs[ranks][name] = job(models[family], teachers.get(family), method, ranks, layout)
        alone[family, method] = alone.get((family, method)) or train(
            **job(models[family], teachers.get(family), method)
        )

    # One process writes a checkpoint, two ranks read and write it, then four in another layout, then one again.
    folders, model = [new("checkpoint") for _ in range(3)], models["glm_moe_dsa"]
    chain = [[train(**job(model, None, "sao"), save=folders[0])]]
    jobs[2]["resumed"] = job(model, None, "sao", 2, {"expert": 2}) | {"restore": folders[0], "save": folders[1]}
    jobs[4]["resumed"] = job(model, None, "sao", 4, {"tensor": 2}) | {"restore": folders[1], "save": folders[2]}
    results = {ranks: train_on_ranks(jobs[ranks], ranks, new("ranks")) for ranks in jobs}
    chain += [results[2]["resumed"], results[4]["resumed"], [train(**job(model, None, "sao"), restore=folders[2])]]
    by_case = {
        name: (jobs[ranks][name], alone[family, method], results[ranks][name])
        for name, (ranks, family, method, _) in cases.items()
    }
    return by_case | {"chain": chain}


@pytest.mark.parametrize("case", [MARKED[name] for name, (_, _, method, _) in CASES.items() if method != "muon"])
def test_every_layout_gives_the_engines_log_probs_to_the_bit(trained, case):
    job, _, ranks = trained[case]
    recorded = [logprob for episode in job["episodes"] for logprob in episode.segments[0].logprobs]
    for rank in ranks:
        assert rank["logprobs"] == recorded != rank["later"]


@pytest.mark.parametrize("case", MARKED.values())
def test_every_layout_gives_the_gradient_of_one_process(trained, case):
    job, alone, ranks = trained[case]
    expected, actual = joined([alone], "gradients"), joined(ranks, "gradients")
    assert actual.keys() == expected.keys() and sum(bool(grad.any()) for grad in expected.values()) > 10
    # Gradients for gathered keys and tokens are rounded to bf16 on each rank before they are summed.
    degrees = job["recipe"].parallel.degrees
    tolerance = 2e-3 if degrees.context * degrees.tensor == 1 else 2e-2
    errors = {name: relative_error(actual[name], grad) for name, grad in expected.items() if grad.norm() > 1e-6}
    assert max(errors.values()) < tolerance, max(errors, key=errors.get)
    metrics = [{key: value for key, value in rank["metrics"].items() if "store/" not in key} for rank in ranks]
    assert all(other == metrics[0] for other in metrics)
    for key in metrics[0].keys() - {"tokens/computed"}:
        assert metrics[0][key] == pytest.approx(alone["metrics"][key], rel=tolerance, abs=1e-6), key


@pytest.mark.parametrize("case", ["fsdp", "fsdp, muon", "all, muon"])
def test_the_update_is_that_of_one_process(trained, case):
    _, alone, ranks = trained[case]
    before, expected, actual = joined([alone], "before"), joined([alone], "after"), joined(ranks, "after")
    names = [name for name in before if name.startswith(("actor/weights", "routers/"))]
    if case == "all, muon":  # AdamW's first update is the gradient's sign, which bf16 sums turn for tiny entries.
        names = [name for name in names if "_proj" in name or "routers/" in name]
    for name in names:
        assert relative_error(actual[name] - before[name], expected[name] - before[name]) < 0.05, name


@pytest.mark.parametrize("case", ["fsdp", "all, sao"])
def test_a_rank_holds_its_share_and_nothing_gathered_between_steps(trained, case):
    _, alone, ranks = trained[case]
    whole, *shares = [sum(tensor.numel() for *_, tensor in result["after"].values()) for result in (alone, *ranks)]
    assert max(shares) < 1.03 * whole / len(ranks)
    biases = 2 * 8 * 4 * (case != "fsdp")  # Every rank keeps the routers' biases.
    assert [rank["resident"] for rank in ranks] == [biases] * len(ranks)


@pytest.mark.parametrize("case", ["fsdp, lora", "fsdp, 8-bit lora"])
def test_a_frozen_base_is_sharded_as_the_forward_pass_reads_it(trained, case):
    shares = [rank["frozen"] for rank in trained[case][2]]
    quantized = [name for name, (_, _, is_quantized) in shares[0].items() if is_quantized]
    assert any(".experts." in name for name in quantized) == ("8-bit" in case)
    for name, (_, shape, _) in shares[0].items():
        held = sum(share[name][0] for share in shares) / shape.numel()
        assert 1 < held < 1.6 if name in quantized else held == 2, name  # Tiny matrices are padded much.


def test_a_checkpoint_resumes_under_any_other_layout(trained):
    for saved, loaded in zip(trained["chain"], trained["chain"][1:], strict=False):
        expected, actual = joined(saved, "after"), joined(loaded, "before")
        assert actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in expected)
