"""Runs test.sh under ptrace, and confines each process at the moment when it would start to run submitted code."""

from __future__ import annotations

import errno
import os
import stat

from . import landlock
from .commands import Command, program_name
from .copies import Copies
from .plan import (
    HOME,
    MARK,
    PRIVATE,
    TESTS,
    Plan,
    entries,
    is_after_submitted_code,
    log,
    logged,
    note_start,
    note_submitted_code,
    under,
)
from .tracee import ALL_CHILDREN, EXEC_EVENT, EXECVE, STOP_EVENT, SYSCALL_TRAP, Tracee, libc

_SIGTRAP, _SIGKILL, _SIGPIPE, _SIGCHLD, _SIGXFSZ = 5, 9, 13, 17, 25
_FOLLOWED = MARK + 1
_PRELOAD = "/etc/ld.so.preload"


class Supervisor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._is_bash: dict[int, bool] = {}
        self._execs: dict[int, tuple[int, ...]] = {}
        """The arguments of the execve that each bash is in."""
        self._confined: set[int] = set()
        self._copies = Copies(plan)
        self._is_followed: dict[int, bool] = {}
        """Whether each process is a confined one that is still traced, to see which copies it opens."""
        self._exited: set[str] = set()
        """The traced processes that ended by themselves, and not by a signal."""

    def watch(self, script: int) -> int:
        """Follows the script's process and all its descendants, and returns its wait status."""
        while True:
            pid, status = os.waitpid(-1, ALL_CHILDREN)
            if os.WIFSTOPPED(status):
                try:
                    self._on_stop(Tracee(pid), os.WSTOPSIG(status), status >> 16)
                except OSError:  # Usually it was killed meanwhile. It must not go on unconfined.
                    _kill(pid)
                continue
            self._is_bash.pop(pid, None)
            self._is_followed.pop(pid, None)
            if os.WIFEXITED(status):
                self._exited.add(str(pid))
            if pid == script:
                break
        if self._confined:
            self._search_for_traps()
        if self._exited & ({*logged("imported")} - {*logged("finished")}):
            log("fault", "submitted code ended the tests' process early")
        return status

    def _on_stop(self, tracee: Tracee, signal: int, event: int) -> None:
        pid, command = tracee.pid, None
        if event == STOP_EVENT and signal != _SIGTRAP:
            tracee.stay_stopped()
            return
        if self._plan.observes and self._follows(pid):
            if signal == SYSCALL_TRAP:
                self._copies.note_opened(tracee.opened_path())
            tracee.resume(0 if event or signal == SYSCALL_TRAP else signal, to_next_call=True)
            return
        if event == EXEC_EVENT:
            self._is_bash.pop(pid, None)
            command = self._new_command(tracee)
        elif signal == SYSCALL_TRAP:
            command = self._script_without_interpreter(tracee)
        elif signal == _SIGCHLD and (ended := {each for each in self._confined if not _is_running(each)}):
            self._confined -= ended
            if not self._confined:
                self._copies.put_back()
            self._search_for_traps()
        if command and self._confine_if_submitted(tracee, command):
            return
        if pid not in self._is_bash:
            self._is_bash[pid] = program_name(_link(pid, "exe") or _on_path(_fields(pid, "cmdline"))) == "bash"
        tracee.resume(0 if event or signal == SYSCALL_TRAP else signal, to_next_call=self._is_bash[pid])

    def _follows(self, pid: int) -> bool:
        """The children of a followed process inherit its mark."""
        if pid not in self._is_followed:
            self._is_followed[pid] = _has_mark(pid, _FOLLOWED)
        return self._is_followed[pid]

    def _new_command(self, tracee: Tracee) -> Command:
        pid = tracee.pid
        words, program = _fields(pid, "cmdline"), _link(pid, "exe")
        if program and (script := tracee.executed_file()) in words[1:3]:
            path = os.path.realpath(os.path.join(_link(pid, "cwd"), script))
            if self._plan.origin(path) == "submitted":  # The agent wrote its `#!` line too, which may name any file.
                program, words = path, words[words.index(script, 1) :]
        return self._command(pid, program or _on_path(words), words, _fields(pid, "environ"))

    def _script_without_interpreter(self, tracee: Tracee) -> Command | None:
        """Bash runs a script with no `#!` line itself once execve has failed, so its system calls are followed."""
        number, values = tracee.current_call()
        if number == EXECVE:
            self._execs[tracee.pid] = tuple(values[:3])
        elif (call := self._execs.pop(tracee.pid, None)) and number is None and values[0] == -errno.ENOEXEC:
            words = ["bash", tracee.read_text(call[0]), *tracee.read_texts(call[1])[1:]]
            return self._command(tracee.pid, os.path.realpath("/bin/bash"), words, tracee.read_texts(call[2]))
        return None

    def _command(self, pid: int, program: str, words: list[str], env: list[str]) -> Command:
        return Command(self._plan, program, words, env, _link(pid, "cwd") or self._plan.workdir, _link(pid, "fd/0"))

    def _confine_if_submitted(self, tracee: Tracee, command: Command) -> bool:
        if is_marked := _has_mark(tracee.pid, MARK):
            given = inputs = logged("given")  # Submitted code wrote this command line.
            self._exited.add(str(tracee.pid))  # If this process was running the tests, it no longer is.
        elif command.runs_submitted_code():
            inputs = command.given()
            given = inputs if command.folder == TESTS or under(command.folder, [HOME]) else [*inputs, command.folder]
        else:
            return False
        follow = False
        if is_marked or command.name != "git":  # Verifiers use git to put their tests in place.
            note_submitted_code()
            follow = self._copies.close(inputs, runs_tests=not is_marked and command.may_run_tests())
        named = [path for path in self._plan.named if path.startswith(f"{TESTS}/")]
        landlock.confine(tracee, self._plan, [path for path in (*given, *named) if under(path, PRIVATE)])
        if follow:
            import resource

            resource.prlimit(tracee.pid, resource.RLIMIT_RTTIME, (_FOLLOWED, resource.RLIM_INFINITY))
            self._is_followed[tracee.pid] = True
        tracee.release(follow=follow)
        self._confined.add(tracee.pid)
        self._is_bash.pop(tracee.pid, None)
        return True

    def _search_for_traps(self) -> None:
        """Landlock cannot keep a program from changing a file's mode, or from leaving things for the verifier."""
        plan = self._plan
        for entry in entries([TESTS]):
            if not entry.is_symlink() and not entry.stat().st_mode & stat.S_IRUSR:
                log("fault", f"submitted code made {entry.path} unreadable")
        if not os.access(TESTS, os.R_OK | os.X_OK):
            log("fault", f"submitted code made {TESTS} unreadable")
        for entry in entries([plan.workdir, "/tmp", *(path for path in plan.named if not plan.is_read_only(path))]):
            is_link = entry.is_symlink() and not under(entry.path, PRIVATE) and entry.path not in self._copies.places
            if is_link and _is_new(entry.path) and under(os.path.realpath(entry.path), PRIVATE):
                log("fault", f"submitted code made {entry.path} a link to the verifier's files")
        for path in (_PRELOAD, *(f"{folder}/{tool}" for folder in os.get_exec_path() for tool in plan.tools)):
            if _is_new(path) and path not in plan.submitted:
                log("fault", f"submitted code wrote {path}")


def _is_new(path: str) -> bool:
    try:
        return is_after_submitted_code(os.lstat(path))
    except OSError:
        return False


def _fields(pid: int | str, name: str) -> list[str]:
    """A file of /proc, split at its NULs. Some are hidden once the process has changed its user."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            text = os.fsdecode(file.read())
    except OSError:
        return []
    return (text[:-1] if text.endswith("\0") else text).split("\0") if text else []


def _has_mark(pid: int, mark: int) -> bool:
    return any(str(mark) in text for text in _fields(pid, "limits"))


def _link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def _on_path(words: list[str]) -> str:
    name = words[0].lstrip("-") if words else ""
    places = [name] if "/" in name else [f"{folder}/{name}" for folder in os.get_exec_path()]
    return os.path.realpath(next((place for place in places if os.path.isfile(place)), name))


def _is_running(pid: int) -> bool:
    return "".join(_fields(pid, "stat")).rpartition(") ")[2][:1] not in ("", "Z")


def _kill(pid: int) -> None:
    try:
        os.kill(pid, _SIGKILL)
    except OSError:
        pass


def main() -> int:
    """Runs the script even where it cannot be traced, and returns its status as a shell would give it."""
    log("started")  # From here on, a crash forfeits the reward.
    plan, (waiting, go) = Plan(), os.pipe()
    env = dict(pair.split("=", 1) for pair in _fields("self", "environ") if "=" in pair[1:])  # Python adds a locale.
    plan.record_contents()
    note_start()
    if not (script := os.fork()):
        os.close(go)
        os.read(waiting, 1)
        for signal in (_SIGPIPE, _SIGXFSZ):  # Python ignores these.
            libc.signal(signal, None)
        try:
            os.execve(f"{TESTS}/test.sh", [f"{TESTS}/test.sh"], env)
        except OSError:
            os.execve("/bin/bash", ["bash", "-c", f"{TESTS}/test.sh"], env)
    try:
        if landlock.AVAILABLE:
            Tracee(script).seize()
    except OSError:
        pass
    os.close(go)
    status = Supervisor(plan).watch(script)
    log("ended")
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
