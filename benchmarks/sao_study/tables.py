"""The study's tables, in Markdown, and its headline figures."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, geometric_mean

from sao_study.arms import ARMS
from sao_study.collapse import WINDOW, collapse_step
from sao_study.results import MAZE_WINDOW, TARGET
from sao_study.tasks import LAKE, MAZE, Task

from temper.evaluation.intervals import interval

MAZE_LAST_STEPS, LAKE_LAST_STEPS, LAKE_FIRST_STEPS = 20, 100, 300
COSTS = "seconds", "tokens", "cpu_seconds"


def runs_of(results: dict, arm: str) -> list[dict]:
    return list(results["arms"][arm]["seeds"].values()) if arm in results["arms"] else []


def speed_up(results: dict, arm: str, cost: str = "seconds") -> tuple[float, float, float] | None:
    """GRPO's cost to the target over the arm's, as a geometric mean over the seeds, and then its 95% interval."""
    grpo, own = (results["arms"].get(name, {}).get("seeds", {}) for name in ("grpo", arm))
    logs = [math.log(grpo[seed]["to_target"][cost] / own[seed]["to_target"][cost]) for seed in own if seed in grpo]
    return tuple(map(math.exp, (fmean(logs), *interval(logs, None)))) if logs else None


def headline(results: dict) -> dict[str, object]:
    ratios = {cost: speed_up(results, "sao", cost) for cost in COSTS}
    return {
        "last_reward": {arm: round(fmean(_last_rewards(results, arm)), 3) for arm in results["arms"]},
        "reached": {arm: [run["reached"] for run in runs_of(results, arm)] for arm in _arms_on(MAZE, results)},
        "collapses": {arm: _collapses(results, arm) for arm in _arms_on(LAKE, results)},
        "ratios": {cost: [round(one, 2) for one in own] for cost, own in ratios.items() if own},
        "ratio": ratios["seconds"] and round(ratios["seconds"][0], 2),
    }


def tables(results: dict) -> dict[str, str]:
    made = {"race": _race(results), "critic": _critic(results), "lake": _lake(results), "search": _search(results)}
    return {name: _table(header, rows) for name, (header, rows) in made.items() if rows}


def _race(results: dict) -> tuple[list[str], list[list]]:
    rows = []
    for arm in _arms_on(MAZE, results):
        runs, last = runs_of(results, arm), _last_rewards(results, arm)
        reached = sum(run["reached"] for run in runs)
        seconds, tokens, cpu = (geometric_mean(run["to_target"][cost] for run in runs) for cost in COSTS)
        ratio = speed_up(results, arm) if arm != "grpo" else None
        costs = [f"{seconds / 60:.1f}", f"{tokens:,.0f}", f"{cpu:.1f}", _with_range(*ratio) if ratio else ""]
        rows.append(
            [
                ARMS[arm].label,
                f"{reached} of {len(runs)}",
                *(costs if reached else [""] * len(costs)),
                _with_range(fmean(last), *interval(last, None)),
            ]
        )
    costs = ["Minutes", "Sampled tokens", "CPU seconds", "GRPO's time over its own"]
    return ["Arm", f"Reached {TARGET}", *costs, f"Last {MAZE_LAST_STEPS} steps"], rows


def _critic(results: dict) -> tuple[list[str], list[list]]:
    rows = []
    for arm in results["arms"]:
        runs = runs_of(results, arm)
        for step in runs[0].get("critic", ()):
            checks = [run["critic"][step] for run in runs]
            rewards, values, errors = (
                fmean(check[f"{name}_variance"] for check in checks) for name in ("reward", "value", "error")
            )
            bias = math.sqrt(fmean(check["mean_error"] ** 2 for check in checks))
            if rewards > 0 and values > 0:
                shares = (f"{one:.0%}" for one in (values / rewards, (values - errors) / rewards, 1 - errors / values))
                rows.append([ARMS[arm].task.name.title(), ARMS[arm].label, step, *shares, f"{bias:.2f}"])
    return ["Task", "Arm", "After step", "True values explain", "The critic explains", "Its share", "Its offset"], rows


def _lake(results: dict) -> tuple[list[str], list[list]]:
    rows = []
    for arm in _arms_on(LAKE, results):
        runs, last = runs_of(results, arm), _last_rewards(results, arm)
        first = [fmean(run["reward"][: LAKE_FIRST_STEPS // WINDOW]) for run in runs]
        drift, masked = (fmean(run[key] for run in runs) for key in ("drift", "masked"))
        rewards = [_with_range(fmean(own), min(own), max(own)) for own in (first, last)]
        collapses = f"{_collapses(results, arm)} of {len(runs)}"
        rows.append([ARMS[arm].label, collapses, *rewards, f"{drift:.2f}", f"{masked:.1%}"])
    return [
        "Arm",
        "Collapsed",
        f"First {LAKE_FIRST_STEPS} steps",
        f"Last {LAKE_LAST_STEPS} steps",
        "Drift",
        "Masked",
    ], rows


def _search(results: dict) -> tuple[list[str], list[list]]:
    rows, rates = {}, {}
    for arm, scores in results["search"].items():
        for setting, score in scores.items():
            rate, *group = (one.partition("=")[2] for one in setting.split())
            label, text = ", groups of ".join([ARMS[arm].label, *group]), f"{score:.3f}"
            rows.setdefault(label, [label]).append(f"**{text}**" if score == max(scores.values()) else text)
            rates[rate] = None
    return ["Learning rate", *rates], list(rows.values())


def _arms_on(task: Task, results: dict) -> list[str]:
    return [arm for arm in results["arms"] if ARMS[arm].task is task]


def _last_rewards(results: dict, arm: str) -> list[float]:
    points = MAZE_LAST_STEPS // MAZE_WINDOW if ARMS[arm].task is MAZE else LAKE_LAST_STEPS // WINDOW
    return [fmean(run["reward"][-points:]) for run in runs_of(results, arm)]


def _collapses(results: dict, arm: str) -> int:
    return sum(collapse_step(run["reward"]) is not None for run in runs_of(results, arm))


def _with_range(middle: float, low: float, high: float) -> str:
    """A single seed has no range."""
    return f"{middle:.2f}" + f" ({low:.2f} to {high:.2f})" * (low < high)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
