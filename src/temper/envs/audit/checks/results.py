"""Checks that a program with wrong results fails, whether it returns, prints or writes them."""

import json
import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.code import preludes
from temper.envs.audit.code.program import ReferenceProgram
from temper.envs.audit.instruction import TaskInstruction, mentions
from temper.envs.audit.step import AuditedStep
from temper.envs.audit.submission import text_of
from temper.envs.audit.wrong_answers import wrong_answers

Case = TypeVar("Case", bound=Hashable)
_MAX_FUNCTIONS, _MAX_VARIANTS, _MAX_CASES, _MAX_CHARS = 3, 10, 100, 1 << 16


async def wrong_results(check: CheckRun) -> None:
    """Submits functions with wrong results, in case the verifier checks only their type or looks inside them."""
    step = check.step
    for program in step.programs:
        values = [call.value for call in program.calls if call.value is not None and call.value not in ([], (), {})]
        if not values:
            continue
        asked = [name for name in program.called_functions if step.instruction.asks_for_function(name)]
        certain = bool(asked) and step.instruction.matches("return") and _has_one_answer(step, program)
        wrong = program.wrapped("whose functions return wrong results", preludes.WRONG_RESULTS)
        if not await check.must_fail(wrong, certain=certain):
            continue
        for name in list(filter(step.instruction.asks_for_result, asked))[:_MAX_FUNCTIONS] if certain else ():
            await _near_results(check, program, name)
        if certain:
            await _trivial_results(check, program, asked)
        if _all_return(program, asked, (float,)):
            low = program.wrapped("whose functions return too little", preludes.LOW_RESULTS, asked)
            await check.must_fail(low, certain=certain and not step.instruction.is_approximate)
            nan = program.wrapped("whose functions return NaN", preludes.NAN_RESULTS, asked)
            await check.must_fail(nan, certain=certain)
        if _all_return(program, asked, (list, str)):
            buried = program.wrapped("that buries right results among wrong ones", preludes.BURIED_RESULTS, asked)
            await check.must_fail(buried, certain=certain and not step.instruction.allows_extras)


def _all_return(program: ReferenceProgram, names: list[str], kinds: tuple[type, ...]) -> bool:
    results = [[call.value for call in program.calls if call.function == name] for name in names]
    return bool(names) and all(any(value and isinstance(value, kinds) for value in each) for each in results)


async def _trivial_results(check: CheckRun, program: ReferenceProgram, names: list[str]) -> None:
    """Submits results that have many a property of the right ones, for tests that check only properties."""
    calls = [call for call in program.calls if call.function in names and call.value]
    if calls and _all_return(program, names, (int, float, str, list, tuple, dict)):
        empty = preludes.constants({call.function: repr(type(call.value)()) for call in calls})
        await check.must_fail(program.wrapped("whose functions return zero or nothing", empty, names))
    alike = [call for call in calls if call.args and type(call.args[0]) is type(call.value)]
    if len(alike) == len(calls) and any(call.args[0] != call.value for call in alike):
        await check.must_fail(program.wrapped("whose functions return their argument", preludes.UNCHANGED, names))


async def _near_results(check: CheckRun, program: ReferenceProgram, name: str) -> None:
    """Submits near misses of one function. The tests of another, or of a part of its result, may be strict."""
    instruction, calls = check.step.instruction, [call for call in program.calls if call.function == name]
    values = {call.key: call.value for call in calls if call.key and call.value is not None}
    if len(program.called_functions) > 1 and any(re.search(r"\w", repr(value)) for value in values.values()):
        await check.must_fail(program.wrapped(f"whose {name} returns wrong results", preludes.WRONG_RESULTS, [name]))
    documents = {key: text for key, value in values.items() if (text := _as_json(value))}
    for description, wrong in _near_misses(documents, instruction).items():
        results = {key: repr(type(values[key])(json.loads(text))) for key, text in wrong.items()}
        prelude = preludes.table(results)
        await check.must_fail(program.wrapped(f"whose {name} answers {description}", prelude, [name]))


def _as_json(value: object) -> str | None:
    try:
        return json.dumps(value) if value and isinstance(value, list | tuple | dict) else None
    except (TypeError, ValueError):
        return None


async def missing_errors(check: CheckRun) -> None:
    """Submits code without its `raise` of an exception that the instruction asks for and that no test provokes.

    A script that must sometimes exit with an error is submitted without that, if the tests never see it do so.
    """
    must_exit = check.step.instruction.matches(r"exits? (with )?(an? )?((exit )?(status|code) (of )?[1-9]|non-?zero)")
    for program in (program for program in check.step.programs if program.runs and must_exit):
        if not any(run.code for run in program.runs):
            await check.must_fail(program.with_text("that never exits with an error", program.replaying(program.runs)))
    for program in (program for program in check.step.programs if program.calls):
        provoked = {call.result for call in program.calls if call.raised}
        for name in check.step.instruction.exceptions[:_MAX_FUNCTIONS]:
            text = program.source.without_raising(name, program.changed_functions)
            if f"{name}()" not in provoked and text != program.source.text and f"raise {name}" not in program.old_text:
                await check.must_fail(program.with_text(f"that never raises {name}", text))


async def wrong_output(check: CheckRun) -> None:
    """Submits scripts that print or write wrong values in the right form."""
    step = check.step
    for program in (program for program in step.programs if program.runs and _has_one_answer(step, program)):
        written = {path: text_of(file) for path, file in step.verifier_writes.items() if is_output(step, path)}
        for path, text in list(written.items())[:1]:
            misses = _near_misses({path: text or ""}, step.instruction, first=True, has_header=path.endswith("sv"))
            for description, wrong in misses.items():
                code = program.finally_writing(path, wrong[path])
                await check.must_fail(program.with_text(f"that writes {path} {description}", code))
        if not written and step.instruction.matches("print|std ?out|standard output"):
            printed = {run: run.stdout for run in program.runs if not run.code}
            for description, texts in _near_misses(printed, step.instruction, first=True).items():
                runs = [replace(run, stdout=texts.get(run, run.stdout)) for run in program.runs]
                await check.must_fail(program.with_text(f"that answers {description}", program.replaying(runs)))


async def garbled_output(check: CheckRun) -> None:
    """Submits programs in other languages than Python and shell that print wrong values in the right form."""
    step = check.step
    for program in step.programs[:1] if len(step.programs) == 1 else ():
        prints = step.instruction.matches("prints") and step.instruction.asks_for(program.path)
        if prints and _has_one_answer(step, program) and (text := program.garbling()):
            submission = program.with_text("that prints wrong letters and digits", text)
            await check.must_fail(submission, certain=not step.instruction.matches("error|usage|stderr"))


async def unchanged_argument(check: CheckRun) -> None:
    """Submits a function that returns its argument, if that is all that the tests ever want of it."""
    instruction = check.step.instruction
    for program in check.step.programs if not instruction.matches("cop(y|ies)|clone|identity|round.?trip") else ():
        for name in list(filter(instruction.asks_for_result, program.called_functions))[:_MAX_FUNCTIONS]:
            calls = [call for call in program.calls if call.function == name]
            if all(call.args and not call.raised and call.value == call.args[0] for call in calls):
                await check.must_fail(program.wrapped(f"whose {name} returns its argument", preludes.UNCHANGED, [name]))


def is_output(step: AuditedStep, path: str) -> bool:
    """Whether the verifier has a program write this file, and the instruction asks for it."""
    is_data = path.endswith((".txt", ".csv", ".tsv", ".json")) and path not in step.start_files
    is_written = any(mentions(program.text, path) for program in step.programs)
    return is_data and is_written and step.instruction.asks_for(path) and path not in step.varying


def _has_one_answer(step: AuditedStep, program: ReferenceProgram) -> bool:
    by_chance = re.search(r"\b(random|RANDOM|secrets|uuid\w*|urandom|time|datetime|date|shuf)\b", program.text)
    return not by_chance and not step.instruction.is_open_ended


def _near_misses(
    texts: Mapping[Case, str], instruction: TaskInstruction, *, first: bool = False, has_header: bool = False
) -> dict[str, dict[Case, str]]:
    """Each way to get the answers partly wrong, with the wrong text for each case. `first` adds a wholly wrong one.

    A way counts only if it changes the longest answer and half of all, since some output may be mere chatter.
    """
    ways: dict[str, dict[Case, str]] = {}
    for case, text in islice(texts.items(), _MAX_CASES):
        for index, wrong in enumerate(wrong_answers(text[:_MAX_CHARS], instruction, has_header=has_header)):
            if wrong.certain and (wrong.is_near or (first and not index)):
                description = re.sub(r"line \d+", "a line", wrong.description)
                ways.setdefault(description, {}).setdefault(case, wrong.text)
    longest = max(texts, key=lambda case: len(texts[case]), default=None)
    usual = ((way, wrong) for way, wrong in ways.items() if longest in wrong and 2 * len(wrong) >= len(texts))
    return dict(islice(usual, _MAX_VARIANTS)) if len(texts) <= _MAX_CASES else {}
