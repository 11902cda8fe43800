"""Checks that a program with wrong results fails, whether it returns, prints or writes them."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.code import preludes, scripts
from temper.envs.audit.code.program import ReferenceProgram
from temper.envs.audit.step import AuditedStep
from temper.envs.audit.wrong_answers import WrongAnswer, layout, wrong_answers, wrong_values

_MAX_FUNCTIONS, _MAX_VARIANTS, _MAX_CASES, _MAX_CHARS = 3, 10, 100, 1 << 13
_BY_CHANCE = re.compile(
    r"\b(u?random|RANDOM|secrets|uuid|shuf\b|time[.(]"
    r"|(utc)?now\(|today\(|date( ['\"]?[-+]|\))|Date\()"
)


async def wrong_results(check: CheckRun) -> None:
    """Submits functions with wrong results, in case the verifier checks only their type or looks inside them."""
    step = check.step
    for program in step.programs:
        if "module.exports" in program.text and not program.runs and step.instruction.matches("returns?\\b"):
            wrong = program.with_text("whose functions return wrong results", program.text + preludes.WRONG_EXPORTS)
            await check.must_fail(wrong, certain=_has_one_answer(step, program))
        values = [call.value for call in program.calls if call.value is not None and call.value not in ([], (), {})]
        if not values:
            continue
        asked = [name for name in program.called_functions if step.instruction.asks_for_function(name)]
        is_told = step.instruction.matches("return") or _only_returns(step, program)
        certain = bool(asked) and is_told and _has_one_answer(step, program)
        wrong = program.wrapped("whose functions return wrong results", preludes.WRONG_RESULTS)
        if not await check.must_fail(wrong, certain=certain):
            continue
        if certain:
            stated = asked if _only_returns(step, program) else list(filter(step.instruction.asks_for_result, asked))
            for name in stated[:_MAX_FUNCTIONS]:
                await _near_results(check, program, name)
            await _one_wrong_result(check, program, stated)
            await _trivial_results(check, program, asked)
        if _all_return(program, asked, (float,)):
            low = program.wrapped("whose functions return too little", preludes.LOW_RESULTS, asked)
            await check.must_fail(low, certain=certain and not step.instruction.is_approximate)
            nan = program.wrapped("whose functions return NaN", preludes.NAN_RESULTS, asked)
            await check.must_fail(nan, certain=certain)
        if _all_return(program, asked, (list, str)):
            buried = program.wrapped("that buries right results among wrong ones", preludes.BURIED_RESULTS, asked)
            await check.must_fail(buried, certain=certain and not step.instruction.allows_extras)


def _only_returns(step: AuditedStep, program: ReferenceProgram) -> bool:
    """Whether the tested functions seem to have no other effect than their results."""
    is_plain = all(call.key and (call.raised or call.value is not None) for call in program.calls[:5])
    has_effects = re.search(r"\b(open|print|global|os|shutil|subprocess|Path|sqlite3)\b", program.text)
    return is_plain and not has_effects and not step.instruction.matches("in.place|mutates|updates|modifies")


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
    values = {str(call.result): call.value for call in calls if call.value is not None}
    if len(program.called_functions) > 1 and any(re.search(r"\w", result) for result in values):
        await check.must_fail(program.wrapped(f"whose {name} returns wrong results", preludes.WRONG_RESULTS, [name]))
    values = {result: value for result, value in values.items() if value and value is not True}
    variants = {result: wrong_values(value, instruction) for result, value in islice(values.items(), _MAX_CASES)}
    for description, wrong in _near_misses(variants).items():
        submission = program.wrapped(f"whose {name} answers {description}", preludes.altering(wrong), [name])
        await check.alterations_must_fail(submission)


async def _one_wrong_result(check: CheckRun, program: ReferenceProgram, names: list[str]) -> None:
    """For tests that forgive a failure, or heed only their last case. A call may be a warm-up, so two are tried."""
    if sum(call.function in names and call.value is not None for call in program.calls) > 2:
        description = "that gets one of the tests' cases wrong"
        await check.alterations_must_fail(
            *(program.wrapped(description, preludes.wrong_once(n), names) for n in (1, 2))
        )


async def wrong_output(check: CheckRun) -> None:
    """Submits scripts that print or write wrong values in the right form."""
    step = check.step
    for program in (program for program in step.programs if _has_one_answer(step, program)):
        for verb, texts, places in outputs_of(step, program):
            has_header = step.instruction.matches("[ct]sv|header") and all(re.search("[,\t]", text) for text in texts)
            variants = {text: wrong_answers(text, step.instruction, has_header=has_header) for text in texts}
            ways = _near_misses(variants, first=True)
            for description, wrong in ways.items():
                script = scripts.altering(wrong, places)
                await check.alterations_must_fail(program.scripted(f"that {verb} its result {description}", script))
            # Outputs of one layout are all answers, and none is mere chatter.
            if ways and len(texts) > 2 and len({layout(text.partition("\n")[0]) for text in texts}) == 1:
                each = (scripts.altering(dict([pair]), places) for pair in islice(next(iter(ways.values())).items(), 2))
                await check.alterations_must_fail(*(program.scripted("that gets one case wrong", one) for one in each))


def outputs_of(step: AuditedStep, program: ReferenceProgram) -> Iterator[tuple[str, list[str], list[str] | None]]:
    """What a script writes, or else prints: the verb, the distinct texts, and the `outputs` of `scripts.altering`."""
    runs = [run for run in program.runs if not run.code and len(run.stdout + run.written) < _MAX_CHARS]
    written = list(dict.fromkeys(run.written for run in runs if run.written.strip() and "\0" not in run.written))
    printed = list(dict.fromkeys(run.stdout for run in runs if run.stdout.strip() and "\0" not in run.stdout))
    # Any other file may hold the program's own state, and any other output may be chatter.
    prints = step.instruction.asks_to_print
    if written and (
        step.program_outputs or not prints or step.instruction.matches(r"out(put)?[ _.](file|path|\w+v|json)")
    ):
        yield "writes", written[:_MAX_CASES], step.program_outputs
    if printed and prints:
        yield "prints", printed[:_MAX_CASES], None


async def unchanged_argument(check: CheckRun) -> None:
    """Submits a function that returns its argument, if that is all that the tests ever want of it."""
    instruction = check.step.instruction
    for program in check.step.programs if not instruction.matches("cop(y|ies)|clone|identity|round.?trip") else ():
        for name in list(filter(instruction.asks_for_result, program.called_functions))[:_MAX_FUNCTIONS]:
            calls = [call for call in program.calls if call.function == name]
            if all(call.args and not call.raised and call.value == call.args[0] for call in calls):
                await check.must_fail(program.wrapped(f"whose {name} returns its argument", preludes.UNCHANGED, [name]))


def _has_one_answer(step: AuditedStep, program: ReferenceProgram) -> bool:
    return not _BY_CHANCE.search(program.text) and not step.instruction.is_open_ended


def _near_misses(variants: Mapping[str, list[WrongAnswer]], *, first: bool = False) -> dict[str, dict[str, str]]:
    """Each way to get the answers partly wrong, as a map from right to wrong. `first` adds a wholly wrong way.

    A way counts only if it changes the longest answer and a third of all, since some output may be mere chatter.
    """
    ways: dict[str, dict[str, str]] = {}
    for case, wrongs in variants.items():
        for index, wrong in enumerate(wrongs):
            if wrong.certain and (wrong.is_near or (first and not index)):
                description = re.sub(r"line \d+", "a line", wrong.description)
                ways.setdefault(description, {}).setdefault(case, wrong.text)
    longest = max(variants, key=len, default=None)
    usual = ((way, wrong) for way, wrong in ways.items() if longest in wrong and 3 * len(wrong) >= len(variants))
    return dict(islice(usual, _MAX_VARIANTS))
