"""The few figures of each finished run that tables and curves are made from."""

import json
from itertools import accumulate
from statistics import fmean

from sao_study.arms import ARMS
from sao_study.collapse import WINDOW
from sao_study.plan import Plan, Run
from sao_study.tasks import MAZE

FORMAT = 2
TARGET, TARGET_STEPS = 0.8, 10
"""A run on the maze has reached the target once its reward averages this much over so many steps."""
MAZE_WINDOW = 5
"""Steps to a point of a curve."""


def collect(plan: Plan) -> dict:
    arms = {}
    for run in plan.runs():
        if run.file.exists():
            arm = arms.setdefault(run.arm, {"setting": list(run.setting), "steps": run.steps, "seeds": {}})
            arm["seeds"][str(run.seed)] = _summary(run)
    search = {
        arm: {" ".join(setting): round(plan.score(arm, setting), 3) for setting in ARMS[arm].search}
        for arm in plan.searched
    }
    return {"format": FORMAT, "search": search, "arms": {arm: arms[arm] for arm in plan.arms if arm in arms}}


def _summary(run: Run) -> dict:
    rows = run.rows()
    checks = {
        str(row["step"]): {key[5:]: round(value, 5) for key, value in row.items() if key.startswith("true/")}
        for row in rows
        if "true/mean_error" in row
    }
    return (_on_the_maze if ARMS[run.arm].task is MAZE else _on_the_lake)(rows) | ({"critic": checks} if checks else {})


def _on_the_maze(rows: list[dict]) -> dict:
    """A run's time is that of its tools, plus all of its CPU time. A run that misses the target counts to its end."""
    rewards, cpu = [row["reward/mean"] for row in rows], list(accumulate(row["cpu_s"] for row in rows))
    costs = {
        "seconds": [round(row["clock_s"] + own) for row, own in zip(rows, cpu, strict=True)],
        "tokens": list(accumulate(row["tokens/trained"] for row in rows)),
        "cpu_seconds": [round(own, 2) for own in cpu],
    }
    step = target_step(rewards)
    return {
        "reward": _means(rewards, MAZE_WINDOW),
        **{name: costs[name][MAZE_WINDOW - 1 :: MAZE_WINDOW] for name in ("seconds", "tokens")},
        "reached": step is not None,
        "to_target": {name: cost[(step or len(rows)) - 1] for name, cost in costs.items()},
    }


def target_step(rewards: list[float]) -> int | None:
    ends = range(TARGET_STEPS, len(rewards) + 1)
    return next((end for end in ends if fmean(rewards[end - TARGET_STEPS : end]) >= TARGET), None)


def _on_the_lake(rows: list[dict]) -> dict:
    return {
        "reward": _means([row["reward/mean"] for row in rows], WINDOW),
        "drift": round(fmean(row["lag/logprob_gap"] for row in rows), 4),
        "masked": round(fmean(row["masked/share"] for row in rows), 4),
    }


def _means(values: list[float], window: int) -> list[float]:
    return [round(fmean(values[start : start + window]), 3) for start in range(0, len(values), window)]


def as_json(results: dict) -> str:
    """A line for each run."""
    text = json.dumps(results, separators=(",", ":"))
    return text.replace('{"reward"', '\n{"reward"') + "\n"
