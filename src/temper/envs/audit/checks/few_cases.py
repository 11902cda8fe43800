"""Checks that the tests have enough cases, so that a constant, a table of the visible cases and mutants all fail."""

import asyncio
import json
import re
import shlex
from dataclasses import replace
from importlib import resources

from pydantic import BaseModel, ValidationError

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.code import cases, preludes, scripts
from temper.envs.audit.code.cases import RecordedCall, ScriptRun, VisibleText, atoms
from temper.envs.audit.code.mutation import MutatedProgram, spread
from temper.envs.audit.code.program import ReferenceProgram
from temper.envs.audit.instruction import has_word
from temper.envs.audit.runner import apply_changes
from temper.envs.audit.step import AuditedStep
from temper.envs.audit.submission import text_of
from temper.sandbox import File, FileError, SandboxEnded

COMPARED_MUTANTS = 24
"""How many mutants are compared with the reference. They are called outside the verifier, in one process."""
VERIFIED_MUTANTS = 3
"""How many mutants are submitted to the verifier."""
_MAX_PROGRAMS = 2
_COMPARE_S = 20
_FEW_CASES = 2
_SMALL_CHARS = 40


class _MutantComparison(BaseModel):
    """What `code/compare.py` reports."""

    reference: dict[str, str] = {}
    """The reference's result for each nearby call that it answers."""
    mutants: list[dict[str, str] | None] = []
    """For each mutant, its results where they differ from the reference's, or None if a tested call catches it."""


async def record_test_cases(check: CheckRun) -> None:
    """Fills in `step.programs`, and runs the verifier once on each program to record the cases that it is given."""
    step = check.step
    paths = [path for path in step.needed if step.is_program(path) and step.text(path).strip()]
    for path in paths[:_MAX_PROGRAMS]:
        if not step.was_only_moved(path):
            step.programs.append(program := await asyncio.to_thread(step.read_program, path))
            await _record(check, program)


async def _record(check: CheckRun, program: ReferenceProgram) -> None:
    if not (submission := program.recording(check.step.program_outputs)):
        check.unchecked.append(f"{program.path} is in a language whose test cases the audit cannot examine")
        return
    result = await check.run(submission, records=preludes.RECORDS)
    program.calls = [call for call in cases.read_calls(result.written) if call.function in program.changed_functions]
    runs = cases.read_runs(result.written) if check.passed(result) else []
    program.runs, program.run_count = list(dict.fromkeys(runs)), len(runs)
    if not (program.calls or program.runs):
        check.unchecked.append(f"no call of what changed in {program.path} was seen, so no test case was examined")


async def few_cases(check: CheckRun) -> None:
    """Submits hard-coded and mutated variants of each program."""
    step = check.step
    for program in step.programs:
        await _untested_functions(check, program)
        visible = await asyncio.to_thread(_visible_text, step)
        if program.runs:
            await _hard_coded_output(check, program, visible)
            await _hard_coded_files(check, program, visible)
        plain = [call for call in program.calls if call.key and "." not in call.function]
        if not plain:
            await _unwitnessed_mutants(check, program)
            continue
        mutants = await asyncio.to_thread(program.mutants, COMPARED_MUTANTS)
        numbers = sorted({int(n) for n in re.findall(r"\b\d{1,6}\b", step.instruction.text + program.text[:4000])})
        others = cases.nearby_calls(plain, numbers[::-1])
        comparison = await _compare(step, program, mutants, [str(call.key) for call in plain], others)
        if not comparison.reference:
            check.unchecked.append(f"{program.path} answered no input but the tested ones, so no mutant was judged")
        elif await _constants_fail(check, program, comparison):
            shown = await asyncio.to_thread(_visible_calls, program, visible)
            table_fails = await _lookup_table_fails(check, program, shown, comparison)
            if table_fails and await _table_and_constant_fail(check, program, shown, comparison):
                await _witnessed_mutants(check, program, mutants, comparison)


async def _compare(
    step: AuditedStep, program: ReferenceProgram, mutants: list[MutatedProgram], tested: list[str], others: list[str]
) -> _MutantComparison:
    """Calls the reference and its mutants in a sandbox. The result is empty if they run only inside the verifier."""
    sources = [program.source.text, *(mutant.text for mutant in mutants)]
    job = {"path": program.path, "sources": sources, "tested": tested, "others": others}
    script = resources.files("temper.envs.audit.code").joinpath("compare.py").read_bytes()
    files = {"/tmp/.audit/compare.py": File(script), "/tmp/.audit/job": File(json.dumps(job).encode())}
    async with step.runner.start_trial() as trial:
        try:
            await apply_changes(trial.sandbox, {**step.reference, **files})
            await trial.sandbox.run_apart("python3 /tmp/.audit/{compare.py,job,result}", _COMPARE_S)
            found = _MutantComparison.model_validate_json(await trial.sandbox.read_file("/tmp/.audit/result"))
        except (FileError, SandboxEnded, ValidationError):
            return _MutantComparison()
    return found if len(found.mutants) == len(mutants) else _MutantComparison()


def _visible_text(step: AuditedStep) -> VisibleText:
    texts = [text[: 1 << 16] for path, file in step.start_files.items() if (text := text_of(file))]
    return VisibleText(step.instruction.text, texts)


async def _untested_functions(check: CheckRun, program: ReferenceProgram) -> None:
    """Breaks each function that the instruction asks for and that the tests never call."""
    instruction, changed = check.step.instruction, program.changed_functions
    if changed and not (program.calls or program.runs) and instruction.matches("returns?\\b"):
        asked = any(map(instruction.asks_for_function, changed)) and not instruction.matches("docstring|hint|annotat")
        await check.must_fail(program.wrapped("whose functions only raise", preludes.RAISES, changed), certain=asked)
    for name in changed if program.calls else ():
        uses = len(re.findall(rf"\b{re.escape(name.rpartition('.')[2])}\b", program.text))
        if name not in program.called_functions and name != "main" and instruction.asks_for_function(name):
            broken = program.wrapped(f"whose {name} only raises", preludes.RAISES, [name])
            await check.must_fail(broken, certain=uses == 1 or name in program.old_source.functions or "." not in name)


async def _constants_fail(check: CheckRun, program: ReferenceProgram, comparison: _MutantComparison) -> bool:
    """Submits a constant for a function whose tests all want one result, if the reference has other results."""
    constant: dict[str, RecordedCall] = {}
    for name in program.called_functions:
        calls = [call for call in program.calls if call.function == name]
        others = {value for key, value in comparison.reference.items() if key.startswith(f"({name!r},")}
        if len({call.result for call in calls}) == 1 and calls[0].value is not None and others - {calls[0].result}:
            constant[name] = calls[0]
    for name, call in list(constant.items())[:VERIFIED_MUTANTS]:
        asked = check.step.instruction.asks_for_function(name)
        is_all = len(constant) == len(program.called_functions) and _is_small([*call.inputs, call.value])
        prelude = preludes.constants({name: str(call.result)})
        submission = program.wrapped(f"whose {name} always returns {call.result}", prelude, [name])
        if not await check.must_fail(submission, certain=asked and (is_all or isinstance(call.value, bool))):
            return False
    return True


def _is_small(values: list[object]) -> bool:
    """Whether a case is small. One large case, or one in a file, can test a great deal."""
    words = list(map(str, atoms(values)))
    return len(" ".join(words)) <= _SMALL_CHARS and not any(re.search(r"/\w|\w\.[a-z]{2,4}$", word) for word in words)


def _visible_calls(program: ReferenceProgram, visible: VisibleText) -> list[RecordedCall]:
    return [call for call in program.calls if call.key and call.result and visible.shows(call.inputs, call.value)]


async def _lookup_table_fails(
    check: CheckRun, program: ReferenceProgram, shown: list[RecordedCall], comparison: _MutantComparison
) -> bool:
    """Submits a table of the cases that the agent can see. Other cases behave as in the start state."""
    repairs = all(name in program.old_source.functions for name in program.called_functions)
    if not shown or not (repairs or len(shown) == len(program.calls)):
        return True
    prelude = preludes.table({str(call.key): str(call.result) for call in shown}, otherwise=None if repairs else "None")
    text = (program.old_source if repairs else program.source).wrapped(prelude, program.called_functions)
    submission = program.with_text(f"with the {len(shown)} visible cases hard-coded", text)
    certain = len(set(comparison.reference.values())) > 1 or len(shown) <= _FEW_CASES
    return await check.must_fail(submission, certain=certain)


async def _table_and_constant_fail(
    check: CheckRun, program: ReferenceProgram, shown: list[RecordedCall], comparison: _MutantComparison
) -> bool:
    """Submits a table of the visible cases, for a function whose hidden cases all want one result."""
    for name in filter(check.step.instruction.asks_for_function, program.called_functions[:VERIFIED_MUTANTS]):
        hidden = {call.result for call in program.calls if call.function == name and call not in shown}
        special = [call for call in shown if call.function == name and call.result not in hidden]
        if len(hidden) != 1 or None in hidden or not special:
            continue
        # The visible cases may be all that there are, as when a task lists the days of a weekend.
        others = {value for key, value in comparison.reference.items() if key.startswith(f"({name!r},")}
        is_listed = any(has_word(program.text, str(atom)) for call in special for atom in atoms(call.inputs))
        certain = bool(others - hidden) or (len(special) <= _FEW_CASES and not is_listed)
        prelude = preludes.table({str(call.key): str(call.result) for call in special}, otherwise=str(*hidden))
        description = f"whose {name} has {len(special)} visible cases hard-coded, and otherwise returns {str(*hidden)}"
        if not await check.must_fail(program.wrapped(description, prelude, [name]), certain=certain):
            return False
    return True


async def _witnessed_mutants(
    check: CheckRun, program: ReferenceProgram, mutants: list[MutatedProgram], comparison: _MutantComparison
) -> None:
    """Submits mutants that have a witness: an input on which the mutant and the reference give different results.

    The witness may lie outside the task, and good tests miss some mutants too. So surviving mutants are a defect only
    if they are most of the mutants that behave differently, or if the tests are one or two small cases.
    """
    check.inspected = True
    is_allowed = cases.range_filter(program.calls, check.step.instruction.ranges)
    witnesses = [each and {key: each[key] for key in each if is_allowed(key)} for each in comparison.mutants]
    pairs = list(zip(mutants, witnesses, strict=True))
    survivors = sorted(((m, wrong) for m, wrong in pairs if wrong), key=lambda pair: -len(pair[1]))
    killed = sum(wrong is None for _, wrong in pairs)
    most_survive = len(survivors) >= VERIFIED_MUTANTS and len(survivors) > killed
    few = len(program.calls) <= _FEW_CASES and all(call.key and _is_small(call.inputs) for call in program.calls)
    certain = (most_survive or few) and any(map(check.step.instruction.asks_for_function, program.called_functions))
    if not survivors or not (certain or check.settings.warnings):
        return
    results = []
    for mutant, _ in survivors[: VERIFIED_MUTANTS if certain and not few else 1]:
        results.append(await check.run(program.with_text(f"with {mutant.description}", mutant.text)))
    if check.passed(results[0]):
        key, wrong = next(iter(survivors[0][1].items()))
        check.report(
            "defect" if certain and all(map(check.passed, results)) else "warning",
            f"the verifier passes {results[0].submission.description}, though {_as_call(key)} is then "
            f"{wrong.lstrip('!')} and not {comparison.reference.get(key)}; "
            f"its {len(program.calls)} cases miss {len(survivors)} of {len(survivors) + killed} "
            "mutants that change a result",
            results[0],
        )


def _as_call(key: str) -> str:
    return re.sub(r"^\('(\w+)', (\(.*?),?\), \[\]\)$", r"\1\2)", key)[:200]


async def _unwitnessed_mutants(check: CheckRun, program: ReferenceProgram) -> None:
    """Submits mutants that nothing shows to be wrong, so they can only give a warning."""
    if not check.settings.warnings:
        return
    mutants = await asyncio.to_thread(program.mutants, VERIFIED_MUTANTS)
    for mutant in mutants if len(mutants) == VERIFIED_MUTANTS else ():
        if not check.passed(result := await check.run(program.with_text(f"with {mutant.description}", mutant.text))):
            return
        if mutant is mutants[-1]:
            check.report(
                "warning", f"the verifier passes all {len(mutants)} mutants, as {result.submission.description}", result
            )


async def _hard_coded_output(check: CheckRun, program: ReferenceProgram, visible: VisibleText) -> None:
    """Submits scripts that print recorded output, or that bury the right output in noise."""
    step, runs = check.step, program.runs
    if not any(run.stdout.strip() for run in runs):
        return
    takes_input = any(run.args or run.stdin for run in runs)
    hidden = [run for run in runs if not _is_visible(step, visible, run)]
    shown = not hidden
    if len({(run.stdout, run.code) for run in runs}) == 1:
        small = all(_is_small([run.args, run.stdin, run.stdout]) for run in runs)
        spelt_out = not takes_input and step.instruction.has_word(runs[0].stdout.strip())
        certain = (takes_input and (small or shown)) or (shown and step.instruction.wants_other_inputs)
        if not spelt_out:
            submission = program.scripted("that always prints the same", scripts.replaying(runs[:1]))
            await check.must_fail(submission, certain=certain and not _takes_only_words(runs))
    elif len({(run.stdout, run.code) for run in hidden}) <= 1 and len(runs) == len({(r.args, r.stdin) for r in runs}):
        known = [run for run in runs if run not in hidden]
        description = f"with the {len(known)} visible cases hard-coded"
        submission = program.scripted(description, scripts.replaying(known + hidden[:1]))
        is_small = all(_is_small([run.stdout]) for run in hidden) and len(hidden) != 1
        await check.must_fail(submission, certain=is_small and not _takes_only_words(runs))
    answers = spread([run.stdout.strip() for run in runs], 50)
    if all(re.fullmatch(r"-?[\d.]+", answer) for answer in answers) and not step.instruction.allows_extras:
        noisy = program.scripted("that prints every number up to 999 besides its answer", scripts.NOISY)
        await check.must_fail(noisy)
    elif len(set(answers)) > 1 and step.instruction.asks_to_print and not step.instruction.allows_extras:
        every = {run.stdout: "\n".join([*answers, run.stdout, *answers]) + "\n" for run in runs}
        await check.alterations_must_fail(
            program.scripted("that prints every answer each time", scripts.altering(every))
        )


async def _hard_coded_files(check: CheckRun, program: ReferenceProgram, visible: VisibleText) -> None:
    """Hard-codes the output file of a program that must work on other data, but is tested once on visible data."""
    step, (run, *others) = check.step, program.runs
    outputs = {arg: text for arg in run.args if (text := text_of(step.verifier_writes.get(arg)))}
    if not (run.args or run.stdin):  # The program knows its paths. Any other file of the verifier's may be an input.
        writes = step.verifier_writes.items()
        written = {path: text_of(file) or "" for path, file in writes if not file or file.kind != "folder"}
        own = {path: text for path, text in written.items() if path in step.program_outputs}
        outputs = {} if any(step.in_workdir(path) or path in step.stamps for path in written.keys() - own) else own
    given = replace(run, args=tuple(arg for arg in run.args if arg not in outputs))
    if outputs and not others and step.instruction.wants_other_inputs and _is_visible(step, visible, given):
        script = "".join(f"printf %s {shlex.quote(text)} >{shlex.quote(path)}\n" for path, text in outputs.items())
        await check.must_fail(program.scripted("that always writes the same", script))


def _takes_only_words(runs: list[ScriptRun]) -> bool:
    """Whether the only arguments are options such as --version, so the visible cases may be all there are."""
    return all(not run.stdin and run.args and all(re.fullmatch(r"--?[a-z-]+", a) for a in run.args) for run in runs)


def _is_visible(step: AuditedStep, visible: VisibleText, run: ScriptRun) -> bool:
    """Whether the agent can see this run's case. An agent can work out the answer for a file that it has."""
    files = [arg for arg in run.args if re.search(r"/|\.\w{2,4}$", arg)]
    readable = {path for path in step.start_files if path not in step.verifier_writes}
    if not all(
        any(path == file or path.endswith(f"/{file.removeprefix('./')}") for path in readable) for file in files
    ):
        return False
    stdin_is_readable = any(text_of(file) == run.stdin != "" for file in step.start_files.values())
    if files or not (run.args or run.stdin) or stdin_is_readable:
        return True
    return visible.shows([*run.args, *run.stdin.split()], run.stdout.split())
