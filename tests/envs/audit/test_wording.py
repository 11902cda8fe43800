"""Sound tasks whose instructions have words that look like a demand, and broken ones in which they are one."""

import asyncio

import pytest

from temper.envs.audit import AuditSettings, audit_folder
from tests.envs.audit.suite.halfway import prints, returns
from tests.envs.audit.suite.making import task, write_all, writes
from tests.support.sandbox import open_folder, sandbox_settings

pytestmark = pytest.mark.slow

COUNTS = returns("count", "count", [([4, 9], 2), ([7], 1), ([5, 1, 8], 3), ([2, 6, 3, 0], 4)])
COUNT = "Write count(xs) in /app/count.py, which returns the length of a list. "
TEXT = "the quick brown fox jumps over the lazy dog, and then back over it"
SHOUT = "Write /app/shout.sh, which prints its input in capitals. "


def counting(words, body="return len(xs)"):
    return task(COUNT + words, writes("count.py", f"def count(xs): {body}"), **COUNTS)


def shouting(words):
    solve = writes("shout.sh", "tr a-z A-Z") + "\nchmod +x shout.sh"
    return task(SHOUT + words, solve, **prints(f"echo {TEXT} | bash shout.sh", [("", TEXT.upper())]))


TASKS = {
    "run-against": (shouting("It will be run against hidden text."), ""),
    "human-readable": (shouting("The output of shout.sh is human-readable."), ""),
    "currently-exits": (shouting("The old script currently exits with status 1."), ""),
    "edit-in-place": (counting("Edit the file in place."), ""),
    "no-need": (counting("You do not need to handle empty lists."), ""),
    "input-files": (counting("Do not modify the input files."), ""),
    "must-exit": (shouting("\n- Exit with status 2 if it gets an argument."), "never exits with an error"),
    "safe-again": (shouting("It must be safe to run again."), "run again"),
    "sorts-in-place": (counting("It also sorts the list in place.", "xs.sort(); return len(xs)"), "work on a copy"),
}


@pytest.mark.parametrize("name", TASKS)
def test_only_a_real_demand_rejects_a_task(name):
    files, reason = TASKS[name]
    settings = AuditSettings(sandbox=sandbox_settings(), warnings=False, concurrency=1)
    (audit,) = asyncio.run(audit_folder(write_all(open_folder(), {name: files}), settings))
    assert audit.verdict == ("rejected" if reason else "admitted"), audit.reason
    assert reason in audit.reason
