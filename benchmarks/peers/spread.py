"""How sides take turns over several rounds, and how the rounds' figures are summed up."""

from collections.abc import Iterable
from statistics import median


def in_turn(sides: Iterable[str], round_number: int) -> list[str]:
    """Another side goes first in each round, so that a drift in the machine's speed favours none."""
    sides = list(sides)
    first = round_number % len(sides)
    return sides[first:] + sides[:first]


def spread(figures: Iterable[float]) -> dict[str, float]:
    figures = sorted(figures)
    return {"median": round(median(figures), 3), "least": round(figures[0], 3), "most": round(figures[-1], 3)}


def ratios(ours: Iterable[float], theirs: Iterable[float]) -> dict[str, float]:
    """The spread of the ratios within each round."""
    return spread(own / other for own, other in zip(ours, theirs, strict=True))
