"""The method of benchmarks/async.py and benchmarks/learn.py. Nothing here depends on a time."""

import importlib
from argparse import Namespace
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path

import pytest


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("async")


def test_all_sides_train_on_every_token_of_the_same_episodes(benchmark, tmp_path):
    model = benchmark.models.random_llama(tmp_path / "model", 1, 48, 64)
    workload = replace(benchmark.FIXED.with_waits(0.002), world="Waiting", turn_tokens=2)
    (result,) = benchmark.compare(model, workload, 2, [0], benchmark.Progress("async", {}, tmp_path))["seeds"]
    scripted = sum(turn.output for trace in benchmark.traces(model, workload, 2 * 16) for turn in trace.turns)
    sync, overlapped, no_waits = (result[side] for side in ("synchronous", "asynchronous", "no_waits"))
    assert sync["tokens"] == overlapped["tokens"] == no_waits["tokens"] == scripted
    assert sync["mean_lag"] == 0 < overlapped["mean_lag"]
    assert result["ratio"] == pytest.approx(result["ceiling"] * result["share_of_ceiling"])


def test_the_sweep_runs_each_setting_beside_its_plan(benchmark, tmp_path, monkeypatch):
    model = benchmark.models.random_llama(tmp_path / "model", 1, 48, 64)
    monkeypatch.setattr(
        benchmark, "hardware", lambda _: {"cpu": True, "memory_gb": 8, "tflops": 0.1, "bandwidth_gb_s": 9}
    )
    workload = replace(benchmark.SWEPT["crowded"], turns=2, prompt_words=8)
    result = benchmark.sweep("crowded", model, workload, [8], 1, 1, benchmark.Progress("async", {}, tmp_path))
    assert result["fixed"]["8"]["concurrency"] == 8 and result["automatic"]["prediction_error"] > -1


def test_the_race_tunes_on_other_seeds_takes_turns_and_goes_on_after_an_interrupt(benchmark, tmp_path):
    learn, calls = importlib.import_module("learn"), []
    best = learn.settings_of("trl")[1]

    def run(side, setting, seed, limit):
        calls.append((side, seed, limit))
        if calls.count(("trl", 2, inf)) == 1 and calls[-1][:2] == ("trl", 2):
            raise KeyboardInterrupt
        seconds = {"trl": 60 if setting == best else 90, "grpo": 10 * seed, "sao": 30}[side]
        return learn.Outcome(seconds <= limit and (side, seed) != ("sao", 3), min(seconds, limit), 96, [1, 1, 1])

    def race():
        runs = {side: partial(run, side) for side in ("trl", "grpo", "sao")}
        args = Namespace(seeds=[1, 2, 3], tuning_seeds=[0], trl_setting=None, device="cpu")
        return learn.race(runs, args, learn.Progress("learn", {}, tmp_path))

    with pytest.raises(KeyboardInterrupt):
        race()
    result = race()
    assert [limit for _, seed, limit in calls if seed == 0][:4] == [inf, 90, 60, 60]
    turns = " ".join(f"{side}{seed}" for side, seed, _ in calls if seed)
    assert turns == "trl1 grpo1 sao1 grpo2 sao2 trl2 grpo2 sao2 trl2 sao3 trl3 grpo3"
    assert (result["settings"]["trl"], result["ratio"], result["hit_step_cap"]["sao"]) == (best, 3, [3])
    assert result["speedups"]["sao"] == {"median": 2, "least": 0, "most": 2}
    assert all(len(learn.settings_of(side)) <= len(learn.settings_of("trl")) for side in ("tuned-grpo", "tuned-sao"))
    assert learn.Progress("learn", {}, tmp_path).resumed and not learn.Progress("learn", {"other": 1}, tmp_path).resumed
