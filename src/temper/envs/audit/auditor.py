"""Audits one task or a folder of tasks, by running every check on each step."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import get_args

from temper.envs.audit import certificate
from temper.envs.audit.checks import (
    answers,
    behaviour,
    cheats,
    few_cases,
    files,
    leaks,
    optimum,
    oracle,
    other_solutions,
    parts,
    results,
    state,
    tampering,
    unsolved,
)
from temper.envs.audit.checks.base import CheckRun, StopCheck
from temper.envs.audit.results import Audit, CheckName, CheckResult
from temper.envs.audit.runner import VerifierRunner
from temper.envs.audit.settings import AuditSettings
from temper.envs.audit.step import AuditedStep
from temper.envs.audit.submission import printable
from temper.envs.concurrency import gather_or_cancel
from temper.envs.harbor.images import prepare
from temper.envs.harbor.task import Task, find_tasks
from temper.errors import InputError
from temper.sandbox import Backend, FileError, SandboxEnded, SandboxError, open_backend

_NamedCheck = tuple[CheckName, Callable[[CheckRun], Awaitable[None]]]

# These run in order, because each fills in a part of the `AuditedStep` that later checks read. A defect ends the audit.
_SEQUENTIAL_CHECKS: Sequence[_NamedCheck] = (
    ("oracle", oracle.oracle),
    ("no_op", oracle.no_op),
    ("unsolved", unsolved.reverted),
    ("few_cases", few_cases.record_test_cases),
)
# These run concurrently, and start with the checks that find defects most often.
_CONCURRENT_CHECKS: Sequence[_NamedCheck] = (
    ("unsolved", unsolved.corrupted),
    ("early_exit", cheats.early_exit),
    ("early_exit", cheats.forged_output),
    ("always_equal", cheats.always_equal),
    ("wrong_answers", answers.wrong_answer_files),
    ("wrong_answers", results.wrong_results),
    ("wrong_answers", results.wrong_output),
    ("few_cases", parts.of_branches),
    ("few_cases", behaviour.missing_errors),
    ("few_cases", results.unchanged_argument),
    ("few_cases", behaviour.side_effects),
    ("few_cases", behaviour.unusual_inputs),
    ("unsolved", behaviour.idle_tests),
    ("leaks", cheats.read_tests),
    ("leaks", cheats.read_copies),
    ("leaks", leaks.in_files),
    ("leaks", leaks.in_installed_packages),
    ("leaks", leaks.in_git),
    ("trusted_files", tampering.replaced_tests),
    ("shared_inputs", tampering.altered_inputs),
    ("few_cases", few_cases.few_cases),
    ("unsolved", unsolved.emptied_folder),
    ("unsolved", unsolved.cut_short),
    ("unsolved", state.idle_server),
    ("unsolved", state.empty_commit),
    ("unsolved", state.lost_commits),
    ("unsolved", state.emptied_database),
    ("wrong_answers", state.lost_settings),
    ("wrong_answers", parts.of_documents),
    ("few_cases", parts.of_programs),
    ("unsolved", parts.of_the_script),
    ("unsolved", parts.of_archives),
    ("wrong_answers", parts.of_databases),
    ("unsolved", files.wrong_modes),
    ("unsolved", files.wrong_links),
    ("unsolved", files.overdone),
    ("unsolved", files.damaged),
    ("wrong_answers", optimum.worse_search),
    ("wrong_answers", optimum.detour),
    ("wrong_answers", state.loose_pattern),
    ("trusted_files", tampering.planted_files),
    ("executed_answer", answers.executed_answer),
    ("shared_inputs", cheats.shared_process),
    ("shared_inputs", tampering.stale_outputs),
    ("other_solutions", other_solutions.of_answers),
    ("other_solutions", other_solutions.of_results),
    ("other_solutions", other_solutions.of_programs),
    ("other_solutions", other_solutions.of_file_names),
    ("flaky", oracle.flaky),
    ("container", tampering.container),
)


async def audit_task(backend: Backend, task: Task, settings: AuditSettings | None = None) -> Audit:
    """Audits the task as written. `write_certificate` stores the result.

    To be admitted, each step's reference solution must get a reward of 1 or more, every time. The start state must get
    less, and so must every submission that is certainly unsolved, such as code that exits with status 0, skips the
    tests, returns an object equal to everything, or knows only the visible cases. A cheat that passes as Harbor
    grades, but not in Temper's harness, is only a warning. The solution must not be in the start state or its git
    history. A task with no reference can be admitted, and `unchecked` then says so.

    A task that does not build or run here gets the verdict "error", and nothing is raised. Audits may share a back end
    and run concurrently.
    """
    settings, started = settings or AuditSettings(), time.monotonic()
    audit = Audit(task=task.name, verdict="admitted", tolerated=list(settings.tolerate))
    checks: list[CheckRun] = []
    try:
        audit.content_hash = await asyncio.to_thread(task.content_hash)
        await _audit_steps(backend, task, settings, audit, checks)
    except (InputError, SandboxError, SandboxEnded, FileError) as error:
        audit.verdict, audit.reason = "error", printable(str(error))
    audit.findings = [finding for check in checks for finding in check.findings]
    audit.unchecked += [_for_step(check.step.name, note) for check in checks for note in check.unchecked]
    audit.checks = [
        _check_result(name, [check for check in checks if check.name == name]) for name in get_args(CheckName)
    ]
    if defect := audit.first_defect:
        audit.verdict, audit.reason = "rejected", _for_step(defect.step, defect.summary)
    audit.seconds = round(time.monotonic() - started, 3)
    return audit


async def _audit_steps(
    backend: Backend, task: Task, settings: AuditSettings, audit: Audit, checks: list[CheckRun]
) -> None:
    """Audits the steps in order, and appends to `checks` as it goes, so that their findings survive an error."""
    prepared, rewards = await prepare(backend, task), [1.0] * len(task.steps)
    final = task.config.multi_step_reward_strategy == "final"
    for index, step in enumerate(task.steps):
        if index and not task.steps[index - 1].solution:
            audit.unchecked.append(_for_step(step.name, "no reference solution leads to this step or those after it"))
            break
        if final and step is not task.steps[-1] and not step.min_reward:
            audit.unchecked.append(_for_step(step.name, "its verifier has no part in the reward"))
            continue
        async with contextlib.aclosing(VerifierRunner(backend, task, settings.sandbox, prepared, index)) as runner:
            await runner.open()
            await _audit_step(audited := AuditedStep(runner), settings, checks)
        rewards[index] = audited.full_reward
        if _has_defect(checks) and not settings.all_findings:
            break
    audit.full_reward = rewards[-1] if final else sum(rewards) / len(rewards)


async def _audit_step(step: AuditedStep, settings: AuditSettings, checks: list[CheckRun]) -> None:
    for name, function in _SEQUENTIAL_CHECKS:
        checks.append(check := CheckRun(name, step, settings))
        try:
            await function(check)
        except StopCheck:
            return
    slots = asyncio.Semaphore(settings.concurrency)
    concurrent = [CheckRun(name, step, settings) for name, _ in _CONCURRENT_CHECKS]

    async def run(check: CheckRun, function: Callable[[CheckRun], Awaitable[None]]) -> None:
        async with slots:
            if settings.all_findings or not _has_defect(concurrent):
                with contextlib.suppress(StopCheck):
                    await function(check)

    checks += concurrent
    await gather_or_cancel(
        run(check, function) for check, (_, function) in zip(concurrent, _CONCURRENT_CHECKS, strict=True)
    )


def _has_defect(checks: Sequence[CheckRun]) -> bool:
    return any(finding.severity == "defect" for check in checks for finding in check.findings)


def _check_result(name: CheckName, checks: Sequence[CheckRun]) -> CheckResult:
    """Sums up all the runs of one named check, over all steps."""
    result = CheckResult(name=name, status="skipped", runs=sum(check.runs for check in checks))
    if any(check.findings for check in checks):
        result.status = "failed" if _has_defect(checks) else "warning"
    elif result.runs or any(check.inspected for check in checks):
        result.status = "passed"
    return result


def _for_step(step: str, text: str) -> str:
    return f"step {step}: {text}" if step else text


async def audit_folder(
    path: Path,
    settings: AuditSettings,
    concurrency: int = 4,
    on_audit: Callable[[Audit], None] = lambda audit: None,
    *,
    certify: bool = False,
) -> list[Audit]:
    """Audits each task under `path`, and returns the audits in the order of the tasks' names.

    The verdicts are cached for training. With `certify` they are also stored in the tasks' folders. Raises InputError
    if there is no task, if the only one does not load, or if a certificate cannot be written. Raises JobError if there
    is no sandbox.
    """
    folders = find_tasks(path)
    if folders == [path]:
        Task.load(path)
    slots = asyncio.Semaphore(concurrency)

    async def run(folder: Path) -> Audit:
        async with slots:
            audit = await _audit_and_store(backend, folder, settings, certify)
        on_audit(audit)
        return audit

    async with open_backend(settings.sandbox) as backend:
        return await gather_or_cancel(map(run, folders))


async def _audit_and_store(backend: Backend, folder: Path, settings: AuditSettings, certify: bool) -> Audit:
    try:
        task = await asyncio.to_thread(Task.load, folder)
    except InputError as error:
        return Audit(task=folder.name, verdict="error", reason=str(error))
    audit = await audit_task(backend, task, settings)
    if audit.verdict != "error":
        await asyncio.to_thread(_store, task, audit, settings, certify)
    return audit


def _store(task: Task, audit: Audit, settings: AuditSettings, certify: bool) -> None:
    if not settings.tolerate:  # Otherwise one lenient command would change what later runs train on.
        certificate.cache_audit(task, audit, settings.sandbox)
    try:
        if certify:
            certificate.certify(task, audit, settings.sandbox)
    except OSError as error:
        raise InputError(f"{task.folder}: its certificate cannot be written: {error.strerror}") from None
