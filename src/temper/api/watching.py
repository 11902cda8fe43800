"""What watches a run besides its caller."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from temper.run.listener import Listener
from temper.run.recipe import Recipe


@contextmanager
def watching(recipe: Recipe, folder: Path, listener: Listener) -> Iterator[Listener]:
    yield listener
