"""Keeps confined programs from tests and expected values that the verifier has put outside /tests.

Landlock cannot close one file of an open folder. So while a confined program runs, each such file is moved to a closed
folder and a link is left in its place, which the verifier's own processes can still follow.
"""

from __future__ import annotations

import os

from .plan import HOME, Plan, entries, log, under

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence


def is_given(path: str, given: Iterable[str], plan: Plan) -> bool:
    """A folder that is given brings its files, unless it is one in which everything lies."""
    folders = (each for each in given if each != "/tmp" and not under(plan.workdir, [each]))
    return path not in plan.hidden_tests and under(path, folders)


class Copies:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.places: dict[str, str] = {}
        """Where each file is now, by its own path."""
        self._before: dict[str, str] | None = None
        """The copies that there were when the programs that now run were started, with their sources."""
        self._outputs: set[tuple[str, str]] = set()
        """A right program may well write a file that equals one of the tests'."""
        self._open: dict[str, str] = {}
        self._runs_tests = False

    def close(self, given: Sequence[str], *, runs_tests: bool) -> bool:
        """Call it before a confined program starts. Returns whether to see which files that program opens."""
        plan, found = self._plan, self._find()
        self._before, self._runs_tests = {**(self._before or {}), **found}, self._runs_tests or runs_tests
        for path, source in found.items():
            is_secret = not runs_tests and plan.is_secret_copy(path)
            if path in given or (not is_secret and ((path, source) in self._outputs or is_given(path, given, plan))):
                continue
            if is_secret or plan.closes(source):
                self._move_away(path)
            else:
                self._open[path] = source
                log("reached", source)
        return plan.observes and bool(self._open)

    def note_opened(self, path: str) -> None:
        """Listing a folder counts as opening its files, since a right solution may look at them more closely."""
        for copy, source in self._open.items():
            if copy == path or (os.path.dirname(copy) == path and is_given(copy, [path], self._plan)):
                log("opened", source)
                if self._runs_tests:
                    log("shared", source)

    def _find(self) -> dict[str, str]:
        plan = self._plan
        paths = {entry.path for entry in entries([plan.workdir, "/tmp"])}.union(plan.patched_tests, plan.hidden_tests)
        sources = {path: plan.source_of(path) for path in paths - self.places.keys()}
        return {path: source for path, source in sources.items() if source}

    def _move_away(self, path: str) -> None:
        try:
            os.rename(path, place := f"{HOME}/{len(self.places)}-{os.path.basename(path)}")
        except OSError:  # The verifier's user may not change that folder.
            return
        self.places[path] = place
        os.symlink(place, path)

    def put_back(self) -> None:
        """Call it once no confined program runs. It also undoes whatever one has written in a link's place."""
        if self._before is not None and self._plan.inputs is not None:
            for path, source in self._find().items() - self._before.items():
                self._outputs.add((path, source))
                log("wrote", f"{path} {source}")
        self._before, self._open, self._runs_tests = None, {}, False
        while self.places:
            path, place = self.places.popitem()
            try:
                os.replace(place, path)
            except OSError:
                if os.path.isdir(path):
                    log("fault", f"submitted code replaced {path}")
