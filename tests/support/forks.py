"""Runs `temper` commands as forks of one process that has imported everything, which spares each of them 5 s.

That process is a fresh one with no threads: a fork of pytest would inherit locks that its threads hold.
"""

import gc
import json
import os
import select
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager, suppress

ONE_THREAD = dict.fromkeys(["TEMPER_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


class Run:
    def __init__(self, replies):
        self._replies, self.pid, self.status = replies, int(replies.readline()), None

    def is_running(self):
        return not select.select([self._replies], [], [], 0)[0]

    def signal(self, number):
        if self.is_running():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Forks(subprocess.Popen):
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        super().__init__([sys.executable, "-P", __file__], env=os.environ | ONE_THREAD, **pipes)
        assert self.stdout.readline() == b"ready\n"

    @contextmanager
    def start(self, arguments, output):
        """Leaving waits for its end. All that it prints goes to the file `output`."""
        self.stdin.write(json.dumps([list(map(str, arguments)), str(output)]).encode() + b"\n")
        run = Run(self.stdout)
        try:
            yield run
        except BaseException:
            run.signal(signal.SIGKILL)
            raise
        finally:
            run.status = int(self.stdout.readline())


def _serve():
    import numpy.random  # noqa: F401

    import temper.api
    import temper.cli.display
    import temper.cli.main

    assert threading.active_count() == 1
    gc.freeze()  # Or each fork's collector would copy every page.
    print("ready", flush=True)
    for line in sys.stdin:
        if not (pid := os.fork()):
            os._exit(_command(temper.cli.main.main, *json.loads(line)))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _command(main, arguments, output):
    file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for descriptor, target in enumerate([os.open(os.devnull, os.O_RDONLY), file, file]):
        os.dup2(target, descriptor)
    sys.argv = ["temper", *arguments]
    try:
        main()
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
    return 1


if __name__ == "__main__":
    _serve()
