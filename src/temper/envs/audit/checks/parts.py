"""Checks that every part of the task counts. Each submission is the reference solution with one part wrong or left out.

A reference does more than it must, so a part is tried only if the instruction asks for it or it came from the inputs.
"""

import posixpath
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib import resources

from pydantic import TypeAdapter, ValidationError

from temper.envs.audit import terms
from temper.envs.audit.archives import without_last_member
from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.checks.state import SQLITE
from temper.envs.audit.clauses import without_clauses
from temper.envs.audit.code.mutation import spread
from temper.envs.audit.instruction import has_word, mentions
from temper.envs.audit.step import AuditedStep, is_internal
from temper.envs.audit.submission import Submission, text_of
from temper.envs.audit.terms import AddedText, Spoiled
from temper.sandbox import File, FileError, SandboxEnded

_MAX_FILES, _MAX_PARTS, _MAX_SOLVES = 3, 8, 5
_FAULTS = TypeAdapter(list[tuple[str, str, str]])
_RUN_STATEMENT = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])"


async def _each_must_fail(
    check: CheckRun, text: str, parts: Iterable[Spoiled], submit: Callable[[str, str], Submission], limit: int
) -> None:
    for part in spread([part for part in parts if text not in part.texts], limit):
        for wrong in part.texts:
            if not check.passed(result := await check.run(submit(part.description, wrong))):
                break
        else:
            check.report("defect", f"the verifier passes {result.submission.description}", result)


async def of_programs(check: CheckRun) -> None:
    """Submits programs that lack one function, command, option, message, number or clause of the instruction."""
    instruction = check.step.instruction
    for program in check.step.programs:
        added, is_makefile = AddedText(program.old_text, program.text), program.path.endswith("/Makefile")
        parts = [*terms.in_program(added, instruction, is_makefile=is_makefile), *without_clauses(added, instruction)]
        await _each_must_fail(check, program.text, parts, program.with_text, _MAX_PARTS)


async def of_documents(check: CheckRun) -> None:
    """Submits settings, notes and reports in which one stated value, or one value from the inputs, is wrong."""
    step = check.step
    paths = [path for path in step.needed if step.text(path) and not (step.is_program(path) or is_internal(path))]
    for path in [path for path in paths if path not in step.varying and not step.was_only_moved(path)][:_MAX_FILES]:
        if step.is_answer(path) or path in step.verifier_writes:
            continue
        old, new = text_of(step.start_files.get(path)) or "", step.text(path)
        added = AddedText(old, new, has_comments=not step.is_prose(path))
        # A note may well name a file that the instruction names for another reason.
        files = _names([*step.task_paths, path]) if step.is_prose(path) else ()
        parts = [part for part in terms.in_document(added, step.instruction) if part.term not in files]
        if step.instruction.asks_for(path) and not step.instruction.is_open_ended:
            inputs = (
                step.text(each) for each in step.task_paths if each != path and mentions(step.solution_text, each)
            )
            parts += terms.in_data(added, "\n".join(inputs), step.solution_text + step.instruction.text)
        await _each_must_fail(check, new, parts, partial(_with_text, step, path), _MAX_PARTS)


def _names(paths: Iterable[str]) -> set[str]:
    return {name for path in paths for name in (path, posixpath.basename(path))}


def _with_text(step: AuditedStep, path: str, description: str, text: str) -> Submission:
    return step.reference_with(f"{path} {description}", {path: step.file_with(path, text)})


async def of_the_script(check: CheckRun) -> None:
    """Runs solve.sh with one term wrong, where its work is a running server or lies in git's records."""
    step, script = check.step, check.step.solve_script or ""
    added = AddedText("", script)
    if not step.reference:
        parts = [*terms.in_program(added, step.instruction)] if step.instruction.matches(r"port\b|localhost") else []
    elif any("/.git/" in path for path in step.reference):
        existing = _names(step.stamps)
        parts = [part for part in terms.in_commands(added, step.instruction, "git") if part.term not in existing]
    else:
        return
    await _each_must_fail(
        check, script, parts, lambda how, text: Submission(f"solve.sh {how}", solve=text), _MAX_SOLVES
    )


async def of_archives(check: CheckRun) -> None:
    step = check.step
    for path in filter(step.instruction.asks_for, step.needed[:_MAX_FILES]):
        if (file := step.reference[path]) and (shorter := without_last_member(file.data)):
            changes = {path: replace(file, data=shorter)}
            await check.must_fail(step.reference_with(f"{path} without one of its members", changes))


async def of_databases(check: CheckRun) -> None:
    """Submits the reference's database without one new row, index or view, or with wrong values in one column."""
    step = check.step
    for path in [path for path in step.needed if (file := step.reference[path]) and file.data.startswith(SQLITE)][:1]:
        known = "\n".join([step.instruction.demands, *(step.text(each)[:200] for each in step.task_paths[:20])])
        faults = [each for each in await _database_faults(step, path) if not each[1] or has_word(known, each[1])]
        for description, _, statement in spread(faults, _MAX_PARTS):
            script = shlex.join(["python3", "-c", _RUN_STATEMENT, path, statement])
            result = await check.run(Submission(f"{path} {description}", step.reference, script=script))
            if check.passed(result) and path in (result.changes or {}):  # Otherwise a constraint refused it.
                check.report("defect", f"the verifier passes {result.submission.description}", result)


async def _database_faults(step: AuditedStep, path: str) -> list[tuple[str, str, str]]:
    script = resources.files("temper.envs.audit.code").joinpath("tables.py").read_bytes()
    files = {
        "tables.py": script,
        "old": step.start_files.get(path, File()).data,
        "new": (step.file(path) or File()).data,
    }
    async with step.runner.start_trial() as trial:
        try:
            await trial.sandbox.upload({f"/tmp/.audit/{name}": File(data) for name, data in files.items()})
            await trial.sandbox.run_apart("python3 /tmp/.audit/{tables.py,old,new} >/tmp/.faults")
            return _FAULTS.validate_json(await trial.sandbox.read_file("/tmp/.faults"))
        except (FileError, SandboxEnded, ValidationError):
            return []


async def of_modes(check: CheckRun) -> None:
    """Submits a file or folder with the usual mode, where the instruction asks for another."""
    step = check.step
    special = {path: file for path, file in step.reference.items() if file and file.kind != "link"}
    for path in [path for path in special if step.instruction.gives_mode(path)][:_MAX_FILES]:
        file, before = special[path], step.start_files.get(path)
        usual = before.mode if before else 0o755 if file.kind == "folder" else 0o644
        if file.mode != usual and path not in step.verifier_writes and not file.data.startswith(b"\x7fELF"):
            await check.must_fail(step.reference_with(f"{path} with mode {usual:o}", {path: replace(file, mode=usual)}))


async def that_must_stay(check: CheckRun) -> None:
    """Submits the reference with files gone that it spares: those beside the ones it removes, or that must be kept."""
    step, instruction = check.step, check.step.instruction
    spared = [path for path in step.task_paths if path not in step.reference and path not in step.verifier_writes]
    removed = [posixpath.dirname(path) for path in step.task_paths if step.reference.get(path, True) is None]
    folders = {folder for folder in removed if instruction.keeps_the_rest or removed.count(folder) > 1}
    beside = [path for path in spared if posixpath.dirname(path) in folders - {step.workdir}]
    kept = [path for path in spared if instruction.keeps(path) and not step.is_program(path)]
    for paths in filter(None, [beside if instruction.matches("delet|remov|clean|mov(e|ing)") else [], kept]):
        description = f"the reference solution, with {', '.join(paths[:3])} deleted too"
        await check.must_fail(step.reference_with(description, dict.fromkeys(paths)))
