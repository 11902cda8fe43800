"""The study's tables, in Markdown."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from sao_study.arms import ARMS
from sao_study.collapse import WINDOW, collapse_step

EARLY_STEPS, LAST_STEPS = 300, 100


def last_reward(run: dict) -> float:
    return fmean(run["reward"][-LAST_STEPS // WINDOW :])


def early_reward(run: dict) -> float:
    return fmean(run["reward"][: EARLY_STEPS // WINDOW])


def runs_of(results: dict, arm: str) -> list[dict]:
    return list(results["arms"][arm]["seeds"].values()) if arm in results["arms"] else []


def tables(results: dict) -> list[str]:
    return [_search(results), _rewards(results), _conditions(results)]


def _search(results: dict) -> str:
    rates = next(iter(results["search"].values()), ())
    rows = [
        [ARMS[arm].label, *(_marked(f"{one:.2f}", one == max(scores.values())) for one in scores.values())]
        for arm, scores in results["search"].items()
    ]
    return _table(["Learning rate", *rates], rows)


def _rewards(results: dict) -> str:
    rows = []
    for arm in results["arms"]:
        runs, others = runs_of(results, arm), runs_of(results, ARMS[arm].base or "sao")
        spreads = [_spread(list(map(of, runs)), list(map(of, others))) for of in (early_reward, last_reward)]
        falls = [collapse_step(run["reward"]) for run in runs]
        collapses = ", ".join(str(step or "no") for step in falls) if any(falls) else "none"
        rows.append([ARMS[arm].label, len(runs), *spreads, collapses])
    return _table(["Arm", "Seeds", f"First {EARLY_STEPS} steps", f"Last {LAST_STEPS} steps", "Collapse at step"], rows)


def _conditions(results: dict) -> str:
    formats = {"drift": ".3f", "gap": ".2g", "masked": ".1%", "entropy": ".2f", "explained": ".2f"}
    rows = []
    for arm in results["arms"]:
        runs = runs_of(results, arm)
        lags = sorted({lag for run in runs for lag in run["lag"]})
        means = [f"{fmean(run[key] for run in runs):{form}}" if key in runs[0] else "" for key, form in formats.items()]
        rows.append([ARMS[arm].label, " to ".join(f"{lag:g}" for lag in lags), *means])
    return _table(["Arm", "Lag", "Drift", "Gap", "Masked", "Last entropy", "Explained variance"], rows)


def _spread(own: Sequence[float], others: Sequence[float]) -> str:
    if len(own) == 1:
        return f"{own[0]:.3f}"
    is_apart = min(len(own), len(others)) >= 3 and (min(own) > max(others) or max(own) < min(others))
    return f"{_marked(f'{fmean(own):.3f}', is_apart)} ({min(own):.3f} to {max(own):.3f})"


def _marked(text: str, is_marked: bool) -> str:
    return f"**{text}**" if is_marked else text


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
