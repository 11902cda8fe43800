"""The reward curves, as one SVG: a panel for each question, a colour for each arm and a line for each seed."""

from collections.abc import Iterator, Sequence

from sao_study.arms import ARMS
from sao_study.tables import runs_of

PANELS = {
    "Lag 8": ["sao", "grpo-dis", "grpo-clip"],
    "Lag 32": ["sao-lag32", "grpo-dis-lag32", "grpo-clip-lag32"],
    "SAO's loss and advantages": ["sao", "sao-clip", "sao-plain-gae"],
    "SAO's critic": ["sao", "sao-k1", "sao-unfrozen"],
    "GRPO's loss": ["grpo-icepop", "grpo-blind", "grpo-clip"],
    "A log-prob gap of 0.05": ["sao", "sao-gap", "grpo-clip", "grpo-clip-gap"],
    "A higher learning rate": ["sao-fast", "sao-clip-fast"],
    "A lower learning rate": ["sao", "sao-slow"],
}
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
WIDTH, HEIGHT, COLUMNS = 440, 290, 2
LEFT, TOP, RIGHT, BOTTOM = 45, 28, 420, 218


def curves(results: dict) -> str:
    panels = {title: arms for title, arms in PANELS.items() if any(arm in results["arms"] for arm in arms)}
    size = WIDTH * COLUMNS, HEIGHT * -(-len(panels) // COLUMNS)
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" font-family="sans-serif" font-size="12">'.format(
            *size
        ),
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, (title, arms) in enumerate(panels.items()):
        row, column = divmod(number, COLUMNS)
        parts += [f'<g transform="translate({column * WIDTH} {row * HEIGHT})">', *_axes(results, title)]
        parts += [*_lines(results, arms), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _axes(results: dict, title: str) -> Iterator[str]:
    yield f'<text x="{LEFT}" y="{TOP - 10}" font-weight="bold">{title}</text>'
    yield f'<text transform="translate(12 {_y(0.5)}) rotate(-90)" text-anchor="middle">reward</text>'
    for share in (0, 0.2, 0.4, 0.6, 0.8, 1):
        step = f"{'step ' * (not share)}{share * results['steps']:g}"
        yield f'<path d="M{LEFT} {_y(share)}H{RIGHT}" stroke="#e4e4e4"/>'
        yield f'<text x="{LEFT - 5}" y="{_y(share) + 4}" text-anchor="end">{share:g}</text>'
        yield f'<text x="{_x(share)}" y="{BOTTOM + 16}" text-anchor="middle">{step}</text>'
    yield f'<path d="M{LEFT} {_y(results["best_possible"])}H{RIGHT}" stroke="#777" stroke-dasharray="4"/>'


def _lines(results: dict, arms: Sequence[str]) -> Iterator[str]:
    for number, (arm, colour) in enumerate(zip(arms, COLOURS, strict=False)):
        for run in (runs := runs_of(results, arm)):
            count = len(run["reward"])
            points = " ".join(f"{_x((n + 0.5) / count)},{_y(reward)}" for n, reward in enumerate(run["reward"]))
            yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.3" opacity=".8"/>'
        if runs:
            x, y = LEFT + number % 2 * 185, BOTTOM + 36 + number // 2 * 16
            yield f'<path d="M{x - 16} {y - 4}h12" stroke="{colour}" stroke-width="3"/>'
            yield f'<text x="{x}" y="{y}">{ARMS[arm].label}</text>'


def _x(share: float) -> int:
    return round(LEFT + share * (RIGHT - LEFT))


def _y(reward: float) -> int:
    return round(BOTTOM - reward * (BOTTOM - TOP))
