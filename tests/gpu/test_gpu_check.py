"""`make gpu-check` itself, at sizes for the interpreter."""

import json
import sys

import pytest

from benchmarks.gpu import PARITY, run_all
from benchmarks.gpu_check import models, ops, parts, races
from temper.kernels import Heads
from temper.models.families import parse_config
from tests.support.models import GPU

SIZES = models.Sizes(prompt=2, new=2, sequences=(1,), contexts=(3,), parity_prompts=(3, 2), trained=2, rounds=1)
TINY = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
TINY |= {"vocab_size": 30, "num_hidden_layers": 1, "max_position_embeddings": 32}
OTHERS = {
    "moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
    "linear": {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_hidden_layers": 2}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "full_attention_interval": 2},
}


def printed(capsys):
    return {name: one for line in capsys.readouterr().out.splitlines() for name, one in json.loads(line).items()}


def test_a_part_that_crashes_or_hangs_hides_no_other(capsys):
    def script(code):
        return [sys.executable, "-S", "-c", f"import os, time; print('{{\"first\": 1}}', flush=True); {code}"]

    results = run_all({"crash": script("os._exit(9)"), "fine": script("")}, {"late": script("")}, 600, 2)
    assert results == {name: {"first": 1} for name in ("crash", "fine", "late")} | {"failed": ["crash"]}
    assert run_all({"hang": script("time.sleep(600)"), "next": script("")}, {}, 0.3, 1)["failed"] == ["hang", "next"]
    assert "crash: FAILED: it ended with status 9" in capsys.readouterr().out
    assert parts.measure([("a", lambda: 1 / 0), ("b", lambda: {"max_abs_diff": 0})]) == 1
    assert printed(capsys) == {"a": {"error": "ZeroDivisionError('division by zero')"}, "b": {"max_abs_diff": 0}}
    assert parts.measure([("b", lambda: {"max_abs_diff": 1e-9})]) == 1


def test_each_model_is_of_its_kind():
    configs = {name: parse_config(models.MODELS[name].with_layers(4).shape, name) for name in PARITY}
    assert configs["moe"].any_experts and configs["sparse"].any_experts and configs["sparse"].indexer
    assert [configs["linear"].kind(layer) for layer in range(4)] == ["linear"] * 3 + ["full"]


@pytest.mark.parametrize("name", ["dense", *(pytest.param(one, marks=pytest.mark.slow) for one in ("8bit", *OTHERS))])
def test_a_model_is_measured(capsys, monkeypatch, name):
    """The peers need a real GPU, so Temper races itself."""
    model = models.MODELS[name]._replace(shape=models.MODELS[name].shape | TINY | OTHERS.get(name, {}))
    assert models.parity(model, GPU, SIZES)["max_abs_diff"] == 0
    monkeypatch.setattr(races, "rivals", lambda _, rivals=races.rivals: rivals(model._replace(precision="8bit")))
    assert parts.measure(races.speed(model, GPU, SIZES)) == 0
    results = printed(capsys)
    assert all(results[name]["ratio"]["median"] > 0 for name in ("rollout of 1", "decoding after 3", "training"))


@pytest.mark.slow
def test_the_kernels_are_measured(monkeypatch):
    monkeypatch.setattr(ops, "microseconds", lambda work: (work(), 1.0)[1])
    assert len(ops.matmul(GPU, 3, 5, 7)) > 4
    assert len(ops.decoding(GPU, 2, 20, Heads(2, 1, 16))) == 4
    assert ops.training(GPU, 20, Heads(2, 1, 16)).keys() == {"forward", "backward", "sdpa_forward", "sdpa_backward"}
