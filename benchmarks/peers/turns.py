"""Sides that take turns at the same work, since a shared machine's speed drifts by more than they may differ.

Each side is a script that calls `serving_turns.serve`. It stays loaded in a process group of its own,
frozen between its turns so that its spinning threads cost the others nothing.
"""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import Any

from peers import processes

Work = Callable[[Any], Any]
POLL_SECONDS = 1


@contextmanager
def side(label: str, command: processes.Command, variables: dict[str, str], **settings: object) -> Iterator[Work]:
    ours, theirs = Pipe()
    started = processes.running(
        label, [*command, str(theirs.fileno())], variables, pass_fds=[theirs.fileno()], process_group=0
    )
    with ours, theirs, started as process:

        def take_turn(work: Any) -> Any:
            os.killpg(process.pid, signal.SIGCONT)
            ours.send(work)
            while not ours.poll(POLL_SECONDS):
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, label)
            answer = ours.recv()
            os.killpg(process.pid, signal.SIGSTOP)
            return answer

        try:
            take_turn(settings)
            yield take_turn
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGCONT)
