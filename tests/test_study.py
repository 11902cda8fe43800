"""The SAO study: its tasks, its clock, its switches, its measures, and that its page shows its results."""

import asyncio
import json
import random
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from temper.algorithms.base import Experience
from temper.algorithms.sao import Sao, SaoConfig
from temper.chat.tokenizer import Tokenizer
from temper.episode import Episode, Segment
from temper.errors import InputError
from temper.generation import Generation
from temper.recipe.load import load_stages
from temper.rollout.agent_loop import agent_loop
from temper.rollout.trajectory import Policy

ROOT = Path(__file__).parents[1]
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    from sao_study import cold_start, lake, maze, plan, runner, true_values
    from sao_study.arms import ARMS
    from sao_study.clock import SkippingLoop
    from sao_study.collapse import collapse_step
    from sao_study.curves import curves
    from sao_study.results import collect, target_step
    from sao_study.switches import SaoWithoutSummaries
    from sao_study.tables import headline, speed_up, tables
    from sao_study.tasks import LAKE, MAZE, WorldEnvironment

SMALL = ["batch_size=4", "max_lag=2"]


class Scripted:
    context_length = 128

    def __init__(self, tokenizer, reply):
        self.tokenizer, self.reply = tokenizer, reply

    async def generate(self, request):
        ids = self.tokenizer.encode(self.reply(request))
        return Generation(ids, [0.0] * len(ids), [0] * len(ids), finish_reason="stop")


def scripted_policy(task, folder, reply):
    tokenizer = Tokenizer.load(cold_start.write_config(task, folder))
    rollout = load_stages(task.recipe, [f"model={folder}"], folder)[""].rollout
    return Policy(Scripted(tokenizer, reply), tokenizer, rollout)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    cold_start.cold_start(replace(MAZE, sft_steps=2), folder / "cold-start-maze")
    return folder


@pytest.fixture
def coin(monkeypatch):
    """A reward that even an untrained model earns."""
    for world in (maze.Maze, lake.Lake):
        monkeypatch.setattr(world, "reward", property(lambda self: self.rng.randrange(2), lambda *_: None), False)


@pytest.mark.slow
def test_every_arm_runs_and_is_reported(out, coin, monkeypatch):
    cold_start.cold_start(replace(LAKE, sft_steps=2), out / "cold-start-lake")
    monkeypatch.setattr(true_values, "STATES", 16)
    monkeypatch.setattr(plan, "SEARCH_SEEDS", (100,))
    study = plan.Plan(out, steps=5, seeds=1)
    study.carry_out(lambda runs: [run.train(["batch_size=16", "max_lag=2"]) for run in runs])
    study.carry_out(lambda runs: runs and pytest.fail("a finished run started again"))
    for run in study.runs():
        rows, arm = run.rows(), ARMS[run.arm]
        assert any(row["actor/grad_norm"] for row in rows)
        if arm.task is LAKE:
            assert [(row["lag/mean"], row["lag/max"]) for row in rows] == [(0, 0), (1, 1), (2, 2), (2, 2), (2, 2)]
            assert 0.01 < rows[0]["gap"] < 0.2 if arm.has_gap else rows[0]["lag/logprob_gap"] == 0
    results = collect(study)
    assert all(f"| {arm.label} | " in "".join(tables(results).values()) for arm in ARMS.values())
    assert headline(results)["ratio"] > 0 and ">SAO<" in curves(results)


def test_a_run_with_slow_tools_repeats(out, coin, tmp_path):
    def learned(name):
        settings = [f"model={plan.model(out, MAZE)}", "steps=4", *SMALL]
        rows = runner.train(ARMS["sao"], settings, tmp_path / name)
        return [[row[key] for key in ("actor/loss", "reward/mean", "lag/mean", "clock_s")] for row in rows]

    first = learned("first")
    assert learned("second") == first
    assert any(loss for loss, *_ in first) and first[-1][-1] > first[0][-1] > 1


def test_runs_from_before_an_edit_are_not_mixed_with_later_ones(tmp_path, monkeypatch):
    study = plan.Plan(tmp_path / "study", arms=[])
    study.carry_out(list)
    study.carry_out(list)
    monkeypatch.setattr(plan, "DESIGN", plan.DESIGN[1:])
    with pytest.raises(InputError, match="Give another --out"):
        study.carry_out(list)


def test_the_clock_skips_waits_and_stands_still_while_a_thread_works():
    async def main():
        loop = asyncio.get_running_loop()
        timer = asyncio.create_task(asyncio.sleep(3600))
        await asyncio.to_thread(time.sleep, 0.01)
        after_work = loop.time()
        await timer
        return after_work, loop.time()

    with asyncio.Runner(loop_factory=SkippingLoop) as own:
        assert own.run(main()) == (0, 3600)


@pytest.mark.parametrize("task", [LAKE, MAZE], ids=lambda task: task.name)
def test_demonstrations_have_the_tokens_of_sampled_episodes(task, tmp_path):
    seed = max(range(0, 300, 3), key=lambda seed: sum(map(len, task.demonstrations(seed))))
    contexts = list(task.demonstrations(seed))
    replies = (f"{reply} {cold_start.END * task.ends_turns}" for texts in contexts for reply in texts[1::2])
    policy, episode = scripted_policy(task, tmp_path, lambda _: next(replies)), Episode(task.name, 0)
    asyncio.run(agent_loop(policy, WorldEnvironment(task.world(seed)), episode, 0, ""))
    assert [one.tokens for one in episode.segments] == [cold_start.row(task, one)["input_ids"] for one in contexts]
    assert episode.compactions >= 2 * (task is MAZE)


def test_the_maze_opens_to_its_code_after_the_right_doors():
    for code_is_right in (True, False):
        world = maze.Maze(0)
        for _ in range(world.rooms):
            view = world.act([maze.RIGHT_DOOR[world.sign]])
        assert view.split()[0] == maze.EXIT
        assert world.act([world.code if code_is_right else maze.NOTHING]) is None
        assert world.reward == code_is_right


def test_a_careful_walker_comes_near_the_best_possible_on_the_lake():
    def careful(seed):
        world = lake.Lake(seed)
        far = lake.safe_distances(world.goal)
        while True:
            cell, moves = world.cell, []
            for _ in range(lake.MOVES_A_TURN):
                moves.append(min(lake.MOVES, key=lambda move: far.get(lake.moved(cell, move), 99)))
                cell = lake.moved(cell, moves[-1])
            if world.act(moves) is None:
                return world.reward

    assert 0.75 < fmean(map(careful, range(500))) < lake.best_possible() < 1


@pytest.mark.parametrize("moves", [["up"] * 4, ["down", "at:1,1"], []])
def test_a_malformed_turn_is_wasted(moves):
    world = lake.Lake(0)
    assert world.prompt().replace("turns:5", "turns:4") == world.act(moves)


def test_only_the_summaries_go_untrained():
    def segment(actions):
        return Segment([5] * (actions + 1), [False] + [True] * actions, [0.0] * actions)

    episodes = [Episode("maze", 0, list(map(segment, sizes)), reward=1.0) for sizes in ([2, 3, 1], [2])]
    critic = SimpleNamespace(fit=lambda *_: (torch.zeros(8), 0.0), values=torch.tensor)
    whole, without = (
        kind(SaoConfig(), critic, 1, 0).advantages(Experience(episodes, "cpu", step=1))
        for kind in (Sao, SaoWithoutSummaries)
    )
    assert whole.all() and without.equal(whole * torch.tensor([1, 0, 1, 1, 0, 1, 1, 1]))


def test_the_noise_of_a_few_rewards_is_taken_out_of_the_true_values():
    rng = random.Random(0)
    chances = [rng.random() for _ in range(20_000)]
    rewards = [[float(rng.random() < chance) for _ in range(4)] for chance in chances]
    measured = true_values.variances([0.5 * chance + 0.35 for chance in chances], rewards)
    # A uniform chance has a variance of 1/12, and half of it has a quarter of that.
    assert list(measured.values()) == pytest.approx([1 / 4, 1 / 12, 1 / 48, 0.1], abs=0.003)


def test_a_branch_keeps_the_past_and_has_its_own_luck(tmp_path):
    policy = scripted_policy(LAKE, tmp_path, lambda _: f"up down up {cold_start.END}")
    episode, replies = asyncio.run(true_values.play(LAKE, policy, 1, 1, [], luck=1))
    branches = [asyncio.run(true_values.play(LAKE, policy, 1, seed, replies[:2], luck=1))[0] for seed in range(2, 20)]
    assert all(branch.transcript[:5] == episode.transcript[:5] for branch in branches)
    assert any(branch.transcript != episode.transcript for branch in branches)


def test_a_collapse_loses_half_of_the_gain_and_noise_is_none():
    assert collapse_step([0.2, 0.5, 0.8, 0.55, 0.45, 0.9]) == 125
    assert collapse_step([0.2, 0.25, 0.05]) == 75
    rng = random.Random(0)
    assert collapse_step([0.2 + 0.01 * n + rng.gauss(0, 0.02) for n in range(40)]) is None


def test_the_ratio_is_grpos_time_to_the_target_over_saos():
    assert target_step([0.0] * 5 + [1.0] * 20) == 13 and target_step([1.0] * 7 + [0.0] * 20) is None
    times = {"grpo": [20, 80], "sao": [20, 20]}
    arms = {arm: {"seeds": {n: {"to_target": {"seconds": t}} for n, t in enumerate(own)}} for arm, own in times.items()}
    ratio, low, high = speed_up({"arms": arms}, "sao")
    assert ratio == pytest.approx(2) and low < 1 and high > 4


def test_the_page_shows_the_committed_results():
    results = json.loads((ROOT / "benchmarks/sao_study/results.json").read_text())
    page = (ROOT / "docs/explanation/study.md").read_text()
    assert all(table in page for table in tables(results).values())
    assert (ROOT / "docs/explanation/study.svg").read_text() == curves(results)
