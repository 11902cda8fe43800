import math
import random
import re

import pytest

from temper.monitor.diagnoses import Diagnoser
from temper.recipe.schema import Recipe
from temper.settings import known_keys
from tests.support.projects import numbered_rows
from tests.support.reports import RECIPE, metrics_row

GRPO = {"name": "grpo", "loss": "icepop", "group_size": 4, "pop_ratio": 2.0}


def announced(rows, **recipe):
    diagnoser = Diagnoser(RECIPE | recipe)
    return [(row["step"], found) for row in rows for found in diagnoser.add(row)], diagnoser


def sampled(rng, chance, size=32):
    return sum(rng.random() < chance for _ in range(size)) / size


def steady(**changes):
    return [metrics_row(step, **changes) for step in range(1, 61)]


FAULTS = {
    "no reward at all": (steady(reward=0), {}, "Every reward is equal", "`rollout.temperature` (now 1)"),
    "cut replies": (steady(truncated__share=0.9), {}, "Most replies are truncated", "max_new_tokens` (now 16)"),
    "cut conversations": (
        steady(truncated__share=0.9, turns__mean=4.8),
        {"rollout": {"max_turns": 5}},
        "Most replies are truncated",
        "`rollout.max_turns` (now 5)",
    ),
    "a tool call in the only turn": (
        steady(truncated__share=1, turns__mean=1, length__mean=40),
        {"rollout": {"max_turns": 1, "max_new_tokens": 128}},
        "Most replies are truncated",
        "`rollout.max_turns` (now 1)",
    ),
    "a cut budget": (
        steady(truncated__share=0.9, turns__mean=3, length__mean=95),
        {"rollout": {"max_episode_tokens": 100}},
        "Most replies are truncated",
        "`rollout.max_episode_tokens` (now 100)",
    ),
    "entropy": (
        [metrics_row(step, actor__entropy=2 * 0.85**step) for step in range(1, 61)],
        {},
        "Entropy is collapsing",
        "`algorithm.lr` (now 2e-05)",
    ),
    "old tokens": (steady(masked__share=0.2, lag__mean=6), {"max_lag": 8}, "Many tokens are masked", "(now 8)"),
    "fresh tokens": (steady(masked__share=0.2, lag__mean=0), {}, "Many tokens are masked", "`temper parity`"),
    **{
        f"{loss} masks on its {side} side": (
            steady(masked__share=0.7, masked__low=0.6 if side == "low" else 0.1),
            {"algorithm": {"loss": loss}},
            "Many tokens are masked",
            f"`algorithm.{key}`",
        )
        for loss, side, key in [
            ("clip", "low", "clip_low"),
            ("gspo", "high", "gspo_high"),
            ("dppo", "low", "dppo_delta"),
        ]
    },
    "a flat critic": (steady(critic__explained_variance=0.0), {}, "The critic is not learning", "layers` (now 4)"),
    "a wild critic": (steady(critic__explained_variance=-3.0), {}, "The critic is not learning", "`critic.lr`"),
    "large rewards": (
        [row | {"reward/mean": 550.0} for row in steady(critic__explained_variance=0.0)],
        {},
        "The critic is not learning",
        "not about 550",
    ),
    "waiting in turns": (steady(time__wait_s=30), {"max_lag": 0}, "The trainer is starved", "`max_lag = 1`"),
    "waiting for engines": (
        steady(time__wait_s=30),
        {"cluster": {"engines": 2}},
        "The trainer is starved",
        "`cluster.engines` (now 2)",
    ),
    "waiting for the cache": (
        steady(time__wait_s=30, schedule__queued_s=25),
        {},
        "The trainer is starved",
        "`engine.cache_tokens`",
    ),
    "a fall": (
        [metrics_row(step, 0.8 if step < 30 else 0.1) for step in range(1, 61)],
        {},
        "The reward has collapsed",
        "`algorithm.kl_coef = 0.01`",
    ),
    "equal groups": (
        steady(groups__equal_share=0.97),
        {"algorithm": GRPO},
        "Nearly every group has equal rewards",
        "`algorithm.group_size` (now 4)",
    ),
    "infinite gradients": (steady(skipped__updates=1, reward__max=1e30), {}, "A gradient was not finite", "`reward`"),
    "failures": (steady(excluded__errors=20), {}, "Many episodes are left out", "`reward_timeout`"),
    "old episodes": (steady(excluded__stale=20), {"max_staleness": 1}, "Many episodes are left out", "(now 1)"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_once_with_a_setting_that_exists(fault):
    rows, recipe, title, advice = FAULTS[fault]
    [(_, found)], diagnoser = announced(rows, **recipe)
    assert found.title == title and advice in found.advice and "nan" not in str(found)
    assert [(one.is_current, one.bouts[-1][1]) for one in diagnoser.diagnoses] == [(True, 60)]
    keys = set(known_keys(Recipe))
    named = {name.split(" =")[0] for name in re.findall("`(.*?)`", found.advice)} - {"temper parity", "--from"}
    assert named and all(name in keys or f"env.{name}" in keys for name in named)


def healthy(rng):
    """The reward rises along some curve to a high level. Entropy falls, and the critic may be poor all along."""
    size, steps = rng.choice([8, 16, 32, 128]), rng.choice([40, 100, 300])
    low, high, critic = rng.uniform(0.08, 0.5), rng.uniform(0.9, 1), rng.uniform(0, 0.4)
    middle, width = rng.uniform(0.1, 0.5) * steps, rng.uniform(0.08, 0.2) * steps
    rows = []
    for step in range(1, steps + 1):
        progress = 1 / (1 + math.exp((middle - step) / width))
        noisy = {
            "actor__entropy": 0.03 + 2 * (1 - progress) ** 2,
            "truncated__share": sampled(rng, 0.5 * (1 - progress), size),
            "critic__explained_variance": rng.gauss(critic * progress, 0.1),
            "masked__share": rng.expovariate(100),
            "time__wait_s": 60 if step == 1 else rng.expovariate(0.5),
            "env__sums__episodes": size,
        }
        rows.append(metrics_row(step, sampled(rng, low + (high - low) * progress, size), **noisy))
    return rows, size


def test_healthy_runs_seldom_get_a_warning():
    warned = 0
    for seed in range(100):
        rows, size = healthy(random.Random(seed))
        warned += any(found.level == "warning" for _, found in announced(rows, batch_size=size)[0])
    assert warned <= 1


def test_equal_rewards_after_a_rise_are_no_fault_and_a_teacher_needs_none():
    [(_, found)], _ = announced([metrics_row(step, min(1, step / 20)) for step in range(1, 41)])
    assert (found.level, found.title) == ("note", "The tasks are solved")
    assert not announced(steady(reward=0), algorithm={"name": "opd"})[0]


def test_a_real_policy_that_collapses_on_half_marks_has_not_solved_its_tasks(project, caplog):
    reward = "def score(completions, **_): return [len(set(one.split()) & set('abc')) / 3 for one in completions]"
    project.write("reward.py", reward)
    grouped = "algorithm.name=grpo", "algorithm.group_size=4"
    project.rows(numbered_rows(200))
    project.train("steps=8", "batch_size=32", "rollout.max_new_tokens=3", "algorithm.lr=0.3", *grouped)
    assert "stuck below its best" in caplog.text and "(now 0.3)" in caplog.text and "solved" not in caplog.text


def test_one_dead_environment_is_found_beside_a_sound_one():
    rows = [metrics_row(step, 0, env="dead") | metrics_row(step) for step in range(1, 11)]
    [(step, found)], _ = announced(rows, env=[{"name": "sums"}, {"name": "dead"}])
    assert step == 5 and str(found).startswith('warning: Every reward is equal in env "dead". All 160 episodes')


def test_a_small_batch_needs_more_steps_and_a_served_model_may_wait():
    rows = steady(reward=0, time__wait_s=500)
    [(step, found)], _ = announced(rows, batch_size=4, env=[])
    assert (step, found.name) == (32, "equal_rewards")


def test_a_fault_that_passes_is_announced_again_only_after_a_long_quiet():
    bad = {*range(1, 11), *range(30, 41), *range(200, 211)}
    news, diagnoser = announced([metrics_row(step, masked__share=0.6 * (step in bad)) for step in range(1, 251)])
    [found] = diagnoser.diagnoses
    assert [step for step, _ in news] == [5, 200] and found.bouts == [[1, 44], [196, 214]] and not found.is_current


def test_rows_may_lack_any_figure():
    rng = random.Random(0)
    rows = steady(reward=0, truncated__share=1, masked__share=1, time__wait_s=99, excluded__errors=99)
    sparse = [{key: row[key] for key in row if key == "step" or rng.random() < 0.6} for row in rows * 5]
    _, diagnoser = announced(sparse)
    assert "many_masked" in {found.name for found in diagnoser.diagnoses}
