"""Checks that every part of the task counts. Each submission is the reference solution with one part wrong or left out.

A reference does more than it must, so a part is tried only if the instruction asks for it or it came from the inputs.
"""

import asyncio
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib import resources

from pydantic import TypeAdapter, ValidationError

from temper.envs.audit import terms
from temper.envs.audit.archives import member_names, with_member, without_last_member
from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.checks.state import SQLITE
from temper.envs.audit.clauses import without_clauses
from temper.envs.audit.code import branches, preludes
from temper.envs.audit.code.mutation import spread
from temper.envs.audit.code.preludes import RECORDS
from temper.envs.audit.code.program import ReferenceProgram
from temper.envs.audit.code.rewrite import changed_lines
from temper.envs.audit.instruction import has_word, mentions
from temper.envs.audit.step import AuditedStep
from temper.envs.audit.submission import Submission, text_of
from temper.envs.audit.terms import AddedText, Spoiled
from temper.sandbox import File, FileError, SandboxEnded

_MAX_FILES, _MAX_PARTS, _MAX_SOLVES = 3, 10, 5
_HAS_COMMENTS = re.compile(
    r"\.(conf|cfg|ini|ya?ml|toml|env|service|timer|properties|cron)$|^/etc/.*(?<!json)$|/\.\w*(ignore|rc|profile)$|_config$"
    r"|/(crontab|Dockerfile|hosts|requirements\.txt)$"
)
_SELECTS = r"exclud|except|only|nothing else|without|leav\w+ out|skip|omit|but not|not (include|contain|be in)"
_OTHERS_WORK = r"(other|existing|remaining) (\w+ )?(functions|methods)[^.]*(work|behav)|not break (the |any )?other"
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
        parts += terms.in_repair(program.old_text, program.text, instruction)
        await _each_must_fail(check, program.text, parts, program.with_text, _MAX_PARTS)
        await _other_functions(check, program)


async def _other_functions(check: CheckRun, program: ReferenceProgram) -> None:
    """Breaks the functions that the reference leaves alone, if they must go on working."""
    instruction = check.step.instruction
    spared = [name for name in program.source.functions if name not in (*program.changed_functions, "main")]
    if spared and program.calls and instruction.names(program.path) and instruction.demands_match(_OTHERS_WORK):
        await check.must_fail(program.wrapped("whose other functions only raise", preludes.RAISES, spared))


async def of_branches(check: CheckRun) -> None:
    """Submits Python programs that fail in a special case which the instruction speaks of, and no test reaches."""
    for program in check.step.programs:
        lines = changed_lines(program.old_text, program.text) if program.is_python else set()
        if not (cases := await asyncio.to_thread(branches.stated_cases, program.source, lines, check.step.instruction)):
            continue
        result = await check.run(program.with_text("", branches.watching(program.source, cases)), records=RECORDS)
        names = branches.names_of(cases) if check.passed(result) and f"{RECORDS}/-1" in result.written else []
        for name in [name for number, name in enumerate(names) if f"{RECORDS}/{number}" not in result.written][:3]:
            text = branches.failing(program.source, [case for case in cases if case.name == name])
            await check.must_fail(program.with_text(f"that fails on {name}", text))


async def of_documents(check: CheckRun) -> None:
    """Submits settings, notes and reports in which one stated value, or one value from the inputs, is wrong."""
    step = check.step
    for path in step.documents[:_MAX_FILES]:
        if (step.is_answer(path) and not terms.CRON_LINE.search(step.text(path))) or path in step.verifier_writes:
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
        if _HAS_COMMENTS.search(path) and step.instruction.asks_for(path):
            parts.append(terms.commented_out(added))
        await _each_must_fail(check, new, parts, partial(_with_text, step, path), _MAX_PARTS)


def _names(paths: Iterable[str]) -> set[str]:
    return {name for path in paths for name in (path, posixpath.basename(path))}


def _with_text(step: AuditedStep, path: str, description: str, text: str) -> Submission:
    return step.reference_with(f"{path} {description}", {path: step.file_with(path, text)})


async def of_the_script(check: CheckRun) -> None:
    """Runs solve.sh with one term wrong, where its work is a running server, or lies in git's records or a database."""
    step, script = check.step, check.step.solve_script or ""
    added = AddedText("", script)
    if not step.reference:
        parts = [*terms.in_program(added, step.instruction)] if step.instruction.matches(r"port\b|localhost") else []
    elif any("/.git/" in path for path in step.reference):
        existing = _names(step.stamps)
        parts = [part for part in terms.in_commands(added, step.instruction, "git") if part.term not in existing]
        parts += without_clauses(added, step.instruction, only_state=True)
    elif any(file and file.data.startswith(SQLITE) for file in step.reference.values()):
        parts = list(without_clauses(added, step.instruction, only_state=True))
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
        if file and step.instruction.demands_match(_SELECTS):
            for name, other in _left_out(step, member_names(file.data)):
                if longer := with_member(file.data, name, step.text(other).encode()):
                    changes = {path: replace(file, data=longer)}
                    await check.must_fail(step.reference_with(f"{path} that also holds {name}", changes))


def _left_out(step: AuditedStep, members: list[str]) -> list[tuple[str, str]]:
    """A few of the files that lie among an archive's members and are not in it: each one's name there, and its path."""
    first = members[0].removeprefix("./") if members else ""
    source = next((path for path in step.task_paths if path.endswith(f"/{first}")), "")
    if not (source and first):
        return []
    root, dot = source.removesuffix(first), members[0].removesuffix(first)
    packed = [root + name.removeprefix(dot) for name in members]
    folder = posixpath.commonpath(list(map(posixpath.dirname, packed)))
    others = (path for path in step.task_paths if path.startswith(f"{folder}/") and path not in packed)
    kinds = {(posixpath.dirname(path), posixpath.splitext(path)[1]): path for path in others}
    return [(dot + path.removeprefix(root), path) for path in spread(list(kinds.values()), _MAX_FILES)]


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
