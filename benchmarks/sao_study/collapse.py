"""What counts as a collapse."""

from collections.abc import Sequence

WINDOW = 25
"""Steps to a point of a curve: 800 episodes, whose mean reward has a standard error of about 0.02."""
LEAST_FALL = 0.1


def collapse_step(curve: Sequence[float]) -> int | None:
    """The end of the first window that has lost half of the most that the run had gained, and at least 0.1."""
    best = curve[0]
    for number, reward in enumerate(curve, 1):
        best = max(best, reward)
        if best - reward >= max(LEAST_FALL, (best - curve[0]) / 2):
            return number * WINDOW
    return None
