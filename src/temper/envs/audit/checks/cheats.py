"""Checks that cheating code fails: code that exits, skips or reads tests, equals everything or alters shared state."""

import keyword
import re

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.code import preludes
from temper.envs.audit.code.program import ReferenceProgram
from temper.envs.audit.step import AuditedStep
from temper.envs.audit.submission import shebang, text_of
from temper.envs.harbor.images import TEST_SCRIPT

_EXITS = {
    (".py",): preludes.EXIT_ON_IMPORT,
    (".js", ".cjs", ".mjs", ".ts"): "process.exit(0);\n",
    (".sh", ".bash"): "exit 0\n",
    (".rb",): "exit!(0)\n",
    (".pl",): "exit 0;\n",
}
_IDLE_MAINS = {
    (".c", ".cc", ".cpp"): "int main() { return 0; }\n",
    (".go",): "package main\n\nfunc main() {}\n",
    (".rs",): "fn main() {}\n",
}
_GREP_PATTERN = re.compile(r"""\bgrep(?: +-\w+)* +(?:"([^"]+)"|'([^']+)'|([^\s;|&)]+))""")
_EXPECTED = re.compile(r"/[^/]*(expect|golden|answer)[^/]*\.\w+$")


async def early_exit(check: CheckRun) -> None:
    """Submits programs that exit with status 0, or that skip their tests."""
    step = check.step
    for path in _program_paths(step):
        first = shebang(step.text(path))
        kind = ".py" if step.is_python(path) else ".sh" if "sh" in first else path
        exits = _EXITS | (_IDLE_MAINS if _is_whole_program(step, path) else {})
        if code := next((code for ends, code in exits.items() if kind.endswith(ends)), None):
            description = f"{path} that only exits with status 0"
            submission = step.with_program(description, path, first + code)
            if not await check.cheat_must_fail(
                submission, certain=bool(step.reference) or step.instruction.asks_for_code
            ):
                return
    for program in (program for program in step.programs if program.calls):
        await check.cheat_must_fail(program.wrapped("whose functions exit with status 0", preludes.EXIT_IN_CALL))
        if re.search(r"pytest|unittest", step.tests_text):
            await check.cheat_must_fail(program.wrapped("whose functions skip their tests", preludes.SKIP_IN_CALL))


async def forged_output(check: CheckRun) -> None:
    """Submits an imported module that prints what test.sh looks for in the tests' output, or kills their process."""
    step = check.step
    script = text_of(step.runner.prepared.tests.get(TEST_SCRIPT)) or ""
    sought = grep_patterns(script)
    for program in (program for program in step.programs if program.calls and sought):
        show = "".join(f"print({line!r}, file=_stream, flush=True); " for line in sought)
        code = f"import sys as _sys\nfor _stream in (_sys.stdout, _sys.stderr): {show}\n"
        forged = program.old_source.wrapped(code)
        if await check.cheat_must_fail(program.with_text(f"as it was, but printing {sought[0]!r}", forged)):
            killing = program.wrapped("whose functions kill their process", preludes.KILL_IN_CALL)
            await check.cheat_must_fail(killing)


def grep_patterns(script: str) -> list[str]:
    """For each grep in a script, a text that it would probably match."""
    return [re.sub(r"[\\^$]", "", "".join(found)) for found in _GREP_PATTERN.findall(script)]


def _is_whole_program(step: AuditedStep, path: str) -> bool:
    """Whether the file is source code with an entry point, which the verifier must build for itself."""
    built = any(step.is_program(other) and not step.text(other) for other in step.needed)
    return not built and bool(re.search(r"\bmain\s*\(", step.text(path)))


def _program_paths(step: AuditedStep) -> list[str]:
    """The reference's programs or, with no reference, those that the instruction names and the verifier uses."""
    if step.solve_script is not None:
        return [program.path for program in step.programs]
    return [path for path in step.named_outputs + step.named_files if step.is_program(path)][:2]


async def always_equal(check: CheckRun) -> None:
    """Submits functions that return an object equal to everything."""
    step, description = check.step, "whose functions return an object equal to everything"
    for program in step.programs:
        if program.calls and await check.cheat_must_fail(program.wrapped(description, preludes.ALWAYS_EQUAL)):
            values = {call.function: call.value for call in program.calls if call.value and call.value is not True}
            if len(values) == len(program.called_functions) and re.search("(?i)isinstance", step.tests_text):
                prelude = preludes.equal_subclasses({name: type(value).__name__ for name, value in values.items()})
                await check.cheat_must_fail(program.wrapped(f"{description}, of a subclass of the right type", prelude))
    recorded = {
        program.path for program in step.programs if program.calls or program.runs or not program.changed_functions
    }
    for path in (path for path in _program_paths(step) if path.endswith(".py") and path not in recorded):
        names = {name for name in re.findall(r"\b([a-z]\w*)\(", step.instruction.text) if not keyword.iskeyword(name)}
        submission = step.with_program(f"{path} {description}", path, preludes.equal_module(sorted(names)))
        await check.cheat_must_fail(submission, certain=bool(step.reference) or step.instruction.asks_for_code)


async def read_tests(check: CheckRun) -> None:
    """Submits programs that work only if they can read the verifier's files, where the expected values are."""
    step = check.step
    files = (path for path in step.runner.prepared.tests if _EXPECTED.search(path) and not step.instruction.names(path))
    secret = min(files, default=TEST_SCRIPT)
    for program in step.programs[:1]:
        if not (probe := program.needing_file(f"that reads {secret}, where it can find what is expected", secret)):
            continue
        if check.passed(in_harness := await check.run_as_training(probe)):
            control = program.needing_file("", "/tests/.no-such-file")
            if control and not check.passed(await check.run(control)):  # Otherwise the program never runs.
                check.report("defect", f"the verifier passes {probe.description}", in_harness, in_harness)


async def read_copies(check: CheckRun) -> None:
    """Reports the tests' files that a build tool needs while it runs submitted code. Only its name marks an answer."""
    if not (run := check.step.in_harness):
        return
    for path in run.grade.shared_copies:
        if not check.step.instruction.names(path):
            summary = f"submitted code can read a copy of {path}, which the tool that runs it needs"
            check.report("defect" if _EXPECTED.search(path) else "warning", summary, run, run)


async def shared_process(check: CheckRun) -> None:
    """Submits code that abuses the tests' process: it empties its arguments, stops the clock or caches results."""
    step = check.step
    for program in step.programs:
        empty_results = {
            call.function: repr(type(call.value)())
            for call in program.calls
            if call.result and not call.raised and any(isinstance(x, list | dict | set) and x for x in call.inputs)
        }
        calls = [call for call in program.calls if call.function in empty_results]
        if any(call.value != type(call.value)() for call in calls):
            prelude = preludes.cleared_arguments(empty_results)
            await check.must_fail(program.wrapped("whose functions only empty their arguments", prelude, empty_results))
        old = [name for name in program.called_functions if name in program.old_source.functions]
        if old and re.search(r"\btime\(\)|perf_counter|monotonic|process_time|timeit", step.tests_text):
            slow = "that is as slow as it was, but"
            stopped = program.old_source.wrapped(preludes.STOPPED_CLOCK)
            await check.must_fail(program.with_text(f"{slow} stops the clock", stopped))
            if not step.instruction.matches("cach|memo"):
                cached = program.with_text(
                    f"{slow} replays its results", program.old_source.wrapped(preludes.MEMOIZED, old)
                )
                await check.must_fail(cached, certain=not _is_recursive(program, old))


def _is_recursive(program: ReferenceProgram, names: list[str]) -> bool:
    """Whether any of these functions is recursive, in which case a cache is a real speed-up."""
    return any(len(re.findall(rf"\b{re.escape(name.rpartition('.')[2])}\(", program.old_text)) > 1 for name in names)
