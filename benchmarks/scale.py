"""A trainer rank's peak memory against the plan: traced at full size, and measured on real ranks.

`traces` runs the real training step of the shipped recipes as one rank, on fake tensors (see workloads/fake_rank.py).
It also gives the bytes that a step and a push send. `ranks` trains a small MoE on 2 and 4 gloo ranks, and reads each
process's peak from the kernel. `long` does so for a tiny GLM and an episode of 200K tokens, and compares the log-probs
with those of one process. The status is 1 if those differ, if a trace does not fit, or if the plan is off by over 10%.
"""

import argparse
import json
import sys
import tempfile
import tomllib
from pathlib import Path

import torch
from workloads.fake_rank import random_episodes, trace_step
from workloads.published import GLM_5_2, QWEN3_30B_A3B
from workloads.real_ranks import save_random, steps_on_ranks

from temper.jobs.init.job import SHIPPED
from temper.kernels import Role
from temper.plan.hardware import PRESETS
from temper.plan.layout import PlannedRun, WorkerLayout
from temper.recipe.load import overridden
from temper.recipe.schema import Recipe
from temper.run.build.layer_memory import EXPERT_IMBALANCE
from temper.run.build.memory import TrainerMemory
from temper.run.build.models import open_model
from temper.run.build.trainers import open_trainer

ENV = {"data": __file__, "reward": "exact"}
PARTS, TOLERANCE = ["traces", "ranks", "long"], 0.1
GLM = "glm-5.2", GLM_5_2, "h200"
CASES = {
    # A shipped recipe, its model and GPU, and what changes in it.
    "qwen3": ("qwen3-30b-a3b", QWEN3_30B_A3B, "h100", []),
    "glm": (*GLM, []),
    "glm-sao": (*GLM, ["algorithm.name=sao", "algorithm.group_size=1", "critic.updates=1"]),
    "glm-200k": (*GLM, ["rollout.context_tokens=204800", "rollout.max_new_tokens=202752", "parallel.context=32"]),
}

SMALL = QWEN3_30B_A3B | {"vocab_size": 4096, "hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 1, "num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
TOKENS = 512
LAYOUTS = {2: [{}, {"expert": 2}], 4: [{}, {"expert": 4, "context": 2, "tensor": 2}]}

TINY_GLM = GLM_5_2 | {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 4, "intermediate_size": 256}
TINY_GLM |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 64}
TINY_GLM |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "num_nextn_predict_layers": 0}
TINY_GLM |= {"index_n_heads": 1, "index_head_dim": 32, "index_topk": 64, "index_topk_pattern": "FSSS"}
TINY_GLM |= {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def gb(size):
    return round(size / 1e9, 2)


def traced(name, config, gpu, overrides, folder):
    """Two micro-batches, so that the second meets the gradients of the first. The other ranks have as many."""
    (folder / "config.json").write_text(json.dumps(config))
    table = tomllib.loads((SHIPPED / f"{name}.toml").read_text()) | {"model": str(folder), "env": ENV}
    recipe = Recipe.model_validate(overridden(table, overrides))
    cluster, longest, output = recipe.cluster, recipe.rollout.context_tokens, recipe.rollout.max_new_tokens
    run = PlannedRun(open_model(folder).config, recipe, PRESETS[gpu], longest)
    layout = WorkerLayout(**cluster.model_dump(include={"trainers", "engines", "engine_devices", "colocate"}))
    fit = run.trainer_fit(layout)
    degrees, planned = fit.degrees, sum(fit.parts.values())

    # Episodes of the longest length, unless shorter ones fill a micro-batch better.
    sequence = degrees.context * degrees.tensor
    each = max(1, round(recipe.trainer.token_budget * sequence / longest))
    length = min(longest, recipe.trainer.token_budget * sequence // each) if each > 1 else longest
    episodes = random_episodes(2 * each, longest - output, length - longest + output, config["vocab_size"])
    trace = trace_step(recipe, degrees, episodes, EXPERT_IMBALANCE)
    passes = recipe.batch_size * longest / (cluster.trainers // sequence) / (2 * each * length)
    engine_memory, push = (
        run.engine_memory(layout),
        run.actor.counts.bytes({Role.TRAINED: 2}, run.engine_degrees(layout)),
    )
    return {
        "gpus": layout.devices,
        "trainers": cluster.trainers,
        "degrees": degrees._asdict(),
        "traced_gb": gb(trace.peak),
        "planned_gb": gb(planned),
        "room_gb": gb(fit.room),
        "plan_error": round(planned / trace.peak - 1, 3),
        "fits": trace.peak <= fit.room and engine_memory.fits,
        "engine_rank_gb": {part: gb(size / cluster.engine_devices) for part, size in engine_memory.parts.items()},
        "step_gb_from_a_rank": {kind: gb(size * passes) for kind, size in trace.sent.items()},
        "push_gb_to_an_engine_rank": gb(push),
        "push_gb": gb(push * cluster.engine_ranks),
        "largest_at_peak_gb": {function: gb(size) for function, size in trace.at_peak.most_common(6)},
    }


def measured(ranks, folder):
    table = {"model": str(folder), "device": "cpu", "env": ENV, "algorithm": {"name": "grpo"}}
    table |= {"cluster": {"trainers": ranks}}
    recipes = []
    for layout in LAYOUTS[ranks]:
        tokens = TOKENS // layout.get("context", 1) // layout.get("tensor", 1)
        recipes.append(Recipe.model_validate(table | {"parallel": layout, "trainer": {"micro_batch_tokens": tokens}}))
    episodes = random_episodes(2, 64, TOKENS - 64, SMALL["vocab_size"])
    for recipe, step in zip(recipes, steps_on_ranks(recipes, episodes), strict=True):
        yield against_plan(recipe, TOKENS, step)


def long_episode(tokens, folder):
    """One process gives the behaviour log-probs. A short second episode gives the group its advantages."""
    table = {"model": str(folder), "device": "cpu", "env": ENV, "algorithm": {"name": "grpo"}}
    episodes = [
        random_episodes(2, 64, length - 64, TINY_GLM["vocab_size"])[n] for n, length in enumerate((tokens, 128))
    ]
    with open_trainer(Recipe.model_validate(table), None) as trainer, torch.no_grad():
        for segment in (episode.segments[0] for episode in episodes):
            segment.logprobs[:] = trainer.logprobs([segment])
    recipe = Recipe.model_validate(table | {"cluster": {"trainers": 2}, "parallel": {"context": 2}})
    (step,) = steps_on_ranks([recipe], episodes)
    alone = [logprob for episode in episodes for logprob in episode.segments[0].logprobs]
    difference = (torch.tensor(step.logprobs) - torch.tensor(alone)).abs().max().item()
    checks = {"tokens": tokens, "logprobs": len(alone), "max_abs_diff": difference, "grad_norm": step.grad_norm}
    return against_plan(recipe, tokens, step) | checks | {"trains_exactly": difference == 0 < step.grad_norm}


def against_plan(recipe, longest, step):
    ranks, degrees = recipe.cluster.trainers, recipe.parallel.degrees
    planned = sum(TrainerMemory(open_model(recipe.model).config, recipe).of_rank(ranks, longest, degrees).values())
    return {
        "trainers": ranks,
        "degrees": degrees._asdict(),
        "allocated_gb": gb(step.allocated),
        "resident_gb": gb(step.resident),
        "planned_gb": gb(planned),
        "plan_error": round(planned / step.resident - 1, 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--long-tokens", type=int, default=204_800)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    options, rows = parser.parse_args(), []

    def report(row):
        rows.append(row)
        print(json.dumps(row), file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases if "traces" in options.parts else ():
            report({"case": case} | traced(*CASES[case], Path(tempfile.mkdtemp(dir=scratch))))
        if "ranks" in options.parts:
            folder = save_random(SMALL, Path(tempfile.mkdtemp(dir=scratch)))
            for row in (row for ranks in LAYOUTS for row in measured(ranks, folder)):
                report({"case": "gloo"} | row)
        if "long" in options.parts:
            folder = save_random(TINY_GLM, Path(tempfile.mkdtemp(dir=scratch)))
            report({"case": "long"} | long_episode(options.long_tokens, folder))
    print(json.dumps({"expert_imbalance": EXPERT_IMBALANCE, "rows": rows}))
    holds = all(row.get(check, True) for row in rows for check in ("fits", "trains_exactly"))
    return not holds or any(abs(row["plan_error"]) > TOLERANCE for row in rows)


if __name__ == "__main__":
    sys.exit(main())
