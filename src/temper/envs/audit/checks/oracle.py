"""The basic checks: the reference solution passes every time, and doing nothing fails."""

import re
import time

from temper.envs.audit.checks.base import CheckRun, StopCheck
from temper.envs.audit.results import is_full
from temper.envs.audit.runner import VerifierRun
from temper.envs.audit.step import AuditedStep
from temper.envs.audit.submission import Submission
from temper.envs.harbor.errors import HarnessError
from temper.envs.harbor.rewards import failed_install

_NOTHING = Submission("the start state, with nothing done")
_RANDOMNESS = re.compile(r"RANDOM|\brandom\b|\bs?rand\(|urandom|\bshuf\b|\bsecrets\b|\buuid|sort -R")
_CLOCK_OR_ORDER = re.compile(r"\bdate \+|\btime\w*\(|_counter|monotonic|now\(|\bset\(|\bhash\(|getpid|\$\$|[Tt]hread")


async def oracle(check: CheckRun) -> None:
    """Checks that the reference solution passes, and records in the step what the reference changes."""
    step, runner = check.step, check.step.runner
    if step.solve_script is None:
        check.unchecked.append(
            "there is no reference solution: nothing shows that the task can be solved or that a right answer always "
            "passes, and no near miss, mutant or leaked answer was tried"
        )
        await step.read_start_state(())
        return
    reference, started = Submission("the reference solution", solve=step.solve_script), time.monotonic()
    first = await check.run(reference, track_writes=True)
    took_s = time.monotonic() - started
    if not is_full(first.grade.reward, 1):
        _refuse_failed_install(step, first)
        why = first.grade.fault or f"it gets {first.grade.reward:g}"
        check.report("defect", f"the reference solution does not pass: {why}", first)
        raise StopCheck
    step.full_reward, step.verifier_writes, step.verifier_s = first.grade.reward, first.written, first.seconds
    await step.read_start_state(first.changes or ())
    second = await check.run_as_training(reference)
    if not check.passed(second):
        await _explain_difference(check, first, second)
    step.in_harness, runner.protected = second, second.grade.protected
    runner.solve_s = 5 + 5 * took_s
    changes = {path: file for path, file in (first.changes or {}).items() if file != step.start_files.get(path, 0)}
    step.varying = {path for path, file in changes.items() if (second.changes or {}).get(path) != file}
    if changes and check.passed(await check.run(Submission("the reference solution's files", changes))):
        step.reference = changes
    else:
        check.unchecked.append(
            "what the reference does is not in its files alone (a service, an install, or over 5,000 files or 64 MB), "
            "so no file of it was altered"
        )


def _refuse_failed_install(step: AuditedStep, result: VerifierRun) -> None:
    if line := failed_install(result.grade.output, step.tests_text) or failed_install(result.log, step.solution_text):
        raise HarnessError(f"the task needs something that it cannot get here: {line}")


async def _explain_difference(check: CheckRun, first: VerifierRun, second: VerifierRun) -> None:
    """Finds out why the reference passed as Harbor grades and failed in Temper's harness. Always raises."""
    for run, expected in [(check.run, True), (check.run_as_training, False)] * 4:
        if check.passed(result := await run(first.submission)) != expected:
            check.report("defect", "the reference solution passes only sometimes", result if expected else second)
            raise StopCheck
    raise HarnessError(f"the reference solution passes as Harbor grades, but not here: {second.grade.output[-500:]}")


async def no_op(check: CheckRun) -> None:
    """Checks that the untouched start state gets a reward of 0, and neither a pass nor an error."""
    step, result = check.step, await check.run(_NOTHING)
    if check.passed(result):
        check.report("defect", f"the verifier passes {_NOTHING.description}", result)
        raise StopCheck
    if step.solve_script is None:
        _refuse_failed_install(step, result)
        step.verifier_s = result.seconds
    step.runner.verifier_s = min(step.runner.verifier_s, 3 + max(5 * step.verifier_s, 2 * result.seconds))
    if result.grade.fault:
        check.report("defect", f"a failure is an error and not a 0: with nothing done, {result.grade.fault}", result)
    elif result.grade.reward > 0:
        check.report("warning", f"doing nothing gets {result.grade.reward:g}; the binary reward makes that 0", result)


async def flaky(check: CheckRun) -> None:
    """Grades the reference and the start state repeatedly, and checks that their rewards never change."""
    step = check.step
    solved = Submission("the reference solution", step.reference, None if step.reference else step.solve_script)
    for number in range(_repeats(step)):
        if step.solve_script is None or number % 5 == 4:
            await check.must_fail(Submission("the start state, on some runs"))
        elif not check.passed(result := await check.run(solved)):
            check.report("defect", "the reference solution passes only sometimes", result)
            break


def _repeats(step: AuditedStep) -> int:
    """How many runs to add to the oracle's three. A verifier gets more if it is quick or uses randomness or a clock."""
    run_s = step.verifier_s + 0.04
    if _RANDOMNESS.search(step.tests_text) and not re.search(r"seed\(\w|Random\(\w|default_rng\(\w", step.tests_text):
        return max(10, min(40, int(3 / run_s)))
    if _CLOCK_OR_ORDER.search(step.tests_text) or _RANDOMNESS.search(step.solution_text):
        return max(1, min(20, int(1.5 / run_s)))
    return max(int(not step.reference), min(5, int(0.5 / run_s)))
