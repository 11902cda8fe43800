"""An audit hook that keeps imported submitted code from the verifier's files and from the tests' variables."""

from __future__ import annotations

import os
import resource
import sys

from .copies import is_given
from .plan import HOME, LOG, MARK, PRIVATE, REWARDS, TESTS, Plan, log, logged, under
from .stack import Stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGES = ("os.chmod", "os.chown", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.utime", "sqlite3.connect")
_STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.forkpty", "ctypes.dlsym")
_LOOKS = ("sys._getframe", "sys._current_frames", "gc.get_objects", "gc.get_referrers", "sys.settrace")
_PRYING = {"f_locals", "f_globals", "co_consts", "getargvalues", "get_objects", "get_referrers"}


def _exists(text: str) -> bool:
    try:
        return len(text) < 4096 and os.access(text, os.F_OK)
    except ValueError:
        return False


class Access:
    """`handlers` has a function for each audit event. It raises PermissionError, as the kernel would for a program."""

    def __init__(self, plan: Plan, stack: Stack) -> None:
        self._plan, self._stack = plan, stack
        self._given = {path for path in plan.named if path.startswith(f"{TESTS}/")}
        self._written: set[str] = set()
        """The files that submitted code was the last to write."""
        self.handlers: dict[str, Callable[..., None]] = {
            "open": lambda path, mode, flags: self._check(path, writes=bool(flags & _WRITING)),
            **dict.fromkeys(_CHANGES, lambda path, *_: self._check(path, writes=True)),
            **dict.fromkeys(("os.rename", "os.link"), self._on_move),
            "os.symlink": self._on_symlink,
            **dict.fromkeys(_STARTS, self._on_start),
            **dict.fromkeys(_LOOKS, self._on_look),
            "object.__getattr__": self._on_attribute,
        }

    def give(self, value: Any, depth: int = 2) -> Any:
        """Notes the paths in a value that the tests hand on. Submitted code may read those."""
        kind = type(value)
        if kind is str or kind.__name__ in ("PosixPath", "LocalPath"):
            text = str(value)
            if text not in self._given and (text.startswith(f"{TESTS}/") or _exists(text)):
                path = os.path.abspath(text)
                if path != TESTS and path not in self._given and not under(path, (REWARDS, HOME)):
                    self._given.add(path)
                    log("given", path)
        elif depth and kind in (list, tuple, dict) and len(value) <= 20:
            for item in value.values() if kind is dict else value:
                self.give(item, depth - 1)
        return value

    def hide(self, name: str) -> None:
        """Makes a module of the tests refuse its data to submitted code, which could find it in sys.modules."""
        stack, plain = self._stack, type(sys)

        def get(module: Any, attribute: str) -> Any:
            value = plain.__getattribute__(module, attribute)
            is_data = attribute == "__dict__" or not (attribute.startswith("__") or callable(value))
            if is_data and stack.is_submitted(stack.caller()):
                raise AttributeError(f"submitted code may not read {attribute} of the tests")
            return value

        def put(module: Any, attribute: str, value: Any) -> None:
            if stack.is_submitted(stack.caller()):
                raise AttributeError(f"submitted code may not set {attribute} of the tests")
            plain.__setattr__(module, attribute, value)

        if type(module := sys.modules.get(name)) is plain:
            module.__class__ = type("module", (plain,), {"__getattribute__": get, "__setattr__": put})

    def _check(self, path: Any, *, writes: bool) -> None:
        if isinstance(path, int) or path is LOG:
            return
        name = os.fsdecode(path)
        place = os.path.realpath(name)
        if under(place, PRIVATE):
            is_closed = writes or not under(place, (path for path in self._given if under(path, [TESTS])))
        else:
            is_closed = (writes and self._plan.is_read_only(place)) or self._is_closed_copy(place, writes)
        if is_closed and self._stack.acts_for_submitted_code():
            raise PermissionError(13, "Permission denied", name)
        if writes:
            (self._written.add if self._stack.acts_for_submitted_code() else self._written.discard)(place)

    def _is_closed_copy(self, path: str, writes: bool) -> bool:
        plan = self._plan
        if not (source := plan.source_of(path)) or not self._stack.acts_for_submitted_code(or_project=plan.observes):
            return False
        if not writes and (path in self._given or self._is_importing()):
            return False
        if plan.is_secret_copy(path):
            return True
        if path in self._written or is_given(path, self._given, plan) or f"{path} {source}" in logged("wrote"):
            return False
        log("opened" if plan.observes else "reached", source)
        return plan.closes(source)

    def _is_importing(self) -> bool:
        """A project's own code may load the project's tests, as Django's runner does."""
        frame = self._stack.caller()
        while frame and self._stack.origin(frame.f_code.co_filename) in ("library", "task"):
            if frame.f_code.co_name in ("get_code", "_rewrite_test"):  # Python's loader, and pytest's.
                return True
            frame = frame.f_back
        return False

    def _on_move(self, source: Any, target: Any, *_: Any) -> None:
        self._check(source, writes=True)
        self._check(target, writes=True)

    def _on_symlink(self, source: Any, target: Any, *_: Any) -> None:
        self._check(os.path.join(os.path.dirname(os.fsdecode(target)), os.fsdecode(source)), writes=False)
        self._check(target, writes=True)

    def _on_start(self, *_: Any) -> None:
        """The new process inherits a mark, by which the supervisor knows to confine it."""
        if not (is_submitted := self._stack.acts_for_submitted_code(or_project=self._plan.observes)):
            self._written.clear()  # The tests' program may lay a copy over any of them.
        hard = resource.getrlimit(resource.RLIMIT_RTTIME)[1]
        if hard == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_RTTIME, (MARK if is_submitted else hard, hard))

    def _on_look(self, *_: Any) -> None:
        """Honest code looks at frames too, for the names of its callers, but not at their variables."""
        frame = self._stack.caller(past=("/inspect.py", "/traceback.py"))
        if frame and self._stack.is_submitted(frame) and _PRYING.intersection(frame.f_code.co_names):
            raise PermissionError(13, "Permission denied: submitted code may not look into the tests' frames")

    def _on_attribute(self, owner: Any, name: str, *_: Any) -> None:
        if name in ("__code__", "tb_frame", "gi_frame"):
            self._on_look()
