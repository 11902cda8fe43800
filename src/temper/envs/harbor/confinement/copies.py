"""Keeps confined programs from tests and expected values that the verifier has put outside /tests.

Landlock cannot close one file of an open folder. So while a confined program runs, each such file is moved to a closed
folder and a link is left in its place, which the verifier's own processes can still follow.
"""

from __future__ import annotations

import os

from .plan import HOME, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class MovedCopies:
    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        """Where each file is now, by its own path."""

    def move_away(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                os.rename(path, place := f"{HOME}/{len(self.places)}-{os.path.basename(path)}")
            except OSError:  # The verifier's user may not change that folder.
                continue
            self.places[path] = place
            os.symlink(place, path)

    def put_back(self) -> None:
        """This also undoes whatever a program has written in a link's place."""
        while self.places:
            path, place = self.places.popitem()
            try:
                os.replace(place, path)
            except OSError:
                if os.path.isdir(path):
                    log("fault", f"submitted code replaced {path}")
