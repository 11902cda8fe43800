"""Tells whose code is running in the tests' process."""

from __future__ import annotations

import os
import sys

from .plan import HOME, Plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .plan import Origin

INLINE = "<tests>"
"""The file name of code that the tests give on Python's command line or standard input."""


class Stack:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.origins: dict[str, Origin] = {INLINE: "tests"}
        """By the file name in a code object."""

    def origin(self, filename: str) -> Origin:
        if filename not in self.origins:
            is_file = not filename.startswith(("<", HOME))
            self.origins[filename] = self._plan.origin(os.path.realpath(filename)) if is_file else "library"
        return self.origins[filename]

    def caller(self, *, past: tuple[str, ...] = ()) -> FrameType | None:
        """The innermost frame outside this package, and outside the files whose names end with one of `past`."""
        frame: FrameType | None = sys._getframe(1)
        while frame and (frame.f_code.co_filename.startswith(HOME) or frame.f_code.co_filename.endswith(past)):
            frame = frame.f_back
        return frame

    def is_submitted(self, frame: FrameType | None) -> bool:
        return frame is not None and self.origin(frame.f_code.co_filename) == "submitted"

    def acts_for_submitted_code(self, *, or_project: bool = False) -> bool:
        """Libraries act for whoever called them. A thread or exit handler that nobody called is not trusted."""
        frame, outermost = self.caller(), None
        while frame:
            origin = self.origin(frame.f_code.co_filename)
            if origin in ("submitted", "tests") or (or_project and origin == "task"):
                return origin != "tests"
            frame, outermost = frame.f_back, frame
        return outermost is None or outermost.f_globals.get("__name__") not in ("__main__", "runpy")

    def wrote(self, value: Any, *, in_file: bool = False) -> bool:
        """Whether a function, method or property is submitted code. Dataclasses share "<string>" with its `exec`."""
        if type(value) in (classmethod, staticmethod, type(self.wrote)):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        filename = value.__code__.co_filename if type(value) is type(Stack.wrote) else "<built-in>"
        return self.origin(filename) == "submitted" and not (in_file and filename == "<string>")
