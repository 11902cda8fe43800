"""The reward curves, as one SVG: a panel for each question, and a colour for each arm."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from sao_study.arms import ARMS
from sao_study.collapse import WINDOW
from sao_study.tables import runs_of


class Panel(NamedTuple):
    title: str
    unit: str
    arms: list[str]


RACE = ["sao", "grpo", "batch-mean", "low-alpha"]
PANELS = [
    Panel("The maze by time: means over the seeds", "minutes", RACE),
    Panel("The maze by sampled tokens", "thousands", RACE),
    Panel("Compaction on the maze", "minutes", ["sao", "no-compaction", "untrained-summaries-same-rate"]),
    Panel("The critic on the maze", "minutes", ["sao", "no-warm-up", "pretrained", "slow-critic"]),
    Panel("The lake at the default rate: every seed", "steps", ["lag-8", "lag-32"]),
    Panel("The lake at 5 times the rate", "steps", ["fast-lag-8", "fast-lag-32", "fast-dis"]),
]
UNITS = {"minutes": ("seconds", 60), "thousands": ("tokens", 1000)}
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
WIDTH, HEIGHT, COLUMNS = 460, 290, 2
LEFT, TOP, RIGHT, BOTTOM = 45, 28, 430, 218

Line = list[tuple[float, float]]


def curves(results: dict) -> str:
    panels = [panel for panel in PANELS if any(arm in results["arms"] for arm in panel.arms)]
    width, height = WIDTH * COLUMNS, HEIGHT * -(-len(panels) // COLUMNS)
    font = 'font-family="sans-serif" font-size="12"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, panel in enumerate(panels):
        row, column = divmod(number, COLUMNS)
        lines = {arm: _lines(runs_of(results, arm), panel.unit) for arm in panel.arms if arm in results["arms"]}
        end = 5 * -(-max(line[-1][0] for own in lines.values() for line in own) // 5)
        parts += [f'<g transform="translate({column * WIDTH} {row * HEIGHT})">', *_axes(panel, end)]
        parts += [*_draw(lines, end), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _lines(runs: list[dict], unit: str) -> list[Line]:
    if unit == "steps":
        return [[(number * WINDOW, reward) for number, reward in enumerate(run["reward"], 1)] for run in runs]
    cost, size = UNITS[unit]
    costs, rewards = (map(fmean, zip(*(run[key] for run in runs), strict=True)) for key in (cost, "reward"))
    return [[(spent / size, reward) for spent, reward in zip(costs, rewards, strict=True)]]


def _axes(panel: Panel, end: float) -> Iterator[str]:
    yield f'<text x="{LEFT}" y="{TOP - 10}" font-weight="bold">{panel.title}</text>'
    yield f'<text transform="translate(12 {_y(0.5)}) rotate(-90)" text-anchor="middle">reward</text>'
    for share in (0, 0.2, 0.4, 0.6, 0.8, 1):
        yield f'<path d="M{LEFT} {_y(share)}H{RIGHT}" stroke="#e4e4e4"/>'
        yield f'<text x="{LEFT - 5}" y="{_y(share) + 4}" text-anchor="end">{share:g}</text>'
        tick = f"{share * end:g}" if share else panel.unit
        yield f'<text x="{_x(share)}" y="{BOTTOM + 16}" text-anchor="middle">{tick}</text>'


def _draw(lines: dict[str, list[Line]], end: float) -> Iterator[str]:
    for number, ((arm, own), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        style = f'fill="none" stroke="{colour}" stroke-width="{2 if len(own) == 1 else 1}" opacity=".8"'
        for line in own:
            points = " ".join(f"{_x(spent / end)},{_y(reward)}" for spent, reward in line)
            yield f'<polyline points="{points}" {style}/>'
        x, y = LEFT + number % 2 * 220, BOTTOM + 36 + number // 2 * 16
        yield f'<path d="M{x - 16} {y - 4}h12" stroke="{colour}" stroke-width="3"/>'
        yield f'<text x="{x}" y="{y}">{ARMS[arm].label}</text>'


def _x(share: float) -> int:
    return round(LEFT + share * (RIGHT - LEFT))


def _y(reward: float) -> int:
    return round(BOTTOM - reward * (BOTTOM - TOP))
