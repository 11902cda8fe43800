"""Checks on what a program must do besides giving the usual results: its errors, its effects and unusual inputs."""

import re

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.code import preludes, scripts
from temper.envs.audit.code.cases import atoms
from temper.envs.audit.instruction import TaskInstruction

_MAX_FUNCTIONS = 3
_FAILS = (
    r"exit\w* (with )?(an? )?((exit |return )?(status|code) (of |is )?)*`?([1-9]|non-?zero)|non-?zero (exit|status)"
)
_DESCRIBES_THE_BUG = r"(?i)\b(currently|right now|at the moment|at present)\b.*"
_SPARES_INPUT = (
    r"(not|n't|never|without) (\w+ or )?(modif|mutat|chang|alter)\w* (the |its |either |any )?"
    r"(input|argument|original|list|dict|given|caller)(?!\w* (file|folder|director|function|name|order|format|test))"
    r"|(input|argument|original)\w* (\w+ ){0,3}(unchanged|untouched|not be (modified|mutated|changed))"
)
_REPEATS = r"idempoten|(run\w*|safe) (\w+ ){0,2}(twice|repeat)|(safe\w*|running it|(is|be) run) (\w+ ){0,3}again\b"
_MAY = r"(may|can|might) (also )?(be|contain|have|hold|include)|including|handle|support|work (\w+ )?(with|for|on)"
_UNUSUAL_INPUTS = (
    (
        "an empty input",
        rf"({_MAY}|for an|an?(?= empty \w+ (gives|returns))|(if|when) (\S+ ){{1,3}}is) (an? )?empty"
        r"(?! (line|field|cell|row))",
        (str, list, dict),
        "hasattr(x, '__len__') and not len(x)",
    ),
    ("a negative number", rf"({_MAY}) (\w+ (and|or) )?negative", (int, float), "type(x) in (int, float) and x < 0"),
    (
        "duplicates",
        rf"({_MAY}) (duplicate|repeat)",
        (list,),
        "isinstance(x, (list, tuple)) and len(set(map(repr, x))) < len(x)",
    ),
    ("text beyond ASCII", rf"({_MAY}) (unicode|non-ascii|accent)", (str,), "isinstance(x, str) and not x.isascii()"),
    (
        "a large input",
        r"(million|10(\^|\*\*)[4-9]|\d\d+[,_ ]?000\b)[^.]*(seconds?\b|fast|quick)"
        r"|(fast|efficient)[^.]*(million|0[,_ ]?000)",
        (str, list, int),
        "(len(x) if hasattr(x, '__len__') else abs(x) if type(x) is int else 0) > 1000",
    ),
)
"""A kind of input, the words that ask for it, the types that can be of that kind, and a test of whether `x` is."""


async def missing_errors(check: CheckRun) -> None:
    """Submits code that never gives an exit status or an exception which is asked for, or gives the wrong exception."""
    instruction = check.step.instruction
    wanted = TaskInstruction(re.sub(_DESCRIBES_THE_BUG, "", instruction.demands))
    for program in check.step.programs:
        if program.runs and wanted.matches(_FAILS):
            await check.must_fail(program.scripted("that never exits with an error", scripts.ALWAYS_SUCCEEDING))
        if instruction.exceptions and any(call.raised for call in program.calls):
            await check.must_fail(program.wrapped("whose functions never raise", preludes.on_error("return None")))
            if "RuntimeError" not in instruction.exceptions:
                other = preludes.on_error("raise RuntimeError(*__import__('sys').exc_info()[1].args)")
                await check.must_fail(program.wrapped("whose functions raise the wrong exception", other))


async def side_effects(check: CheckRun) -> None:
    """Submits programs that give the right results, but lack an effect that is asked for, or have a forbidden one."""
    instruction = check.step.instruction
    for program in check.step.programs:
        asked = list(filter(instruction.asks_for_function, program.called_functions))
        with_result = {call.function for call in program.calls if call.result != "None"}
        for name in [name for name in asked if name not in with_result and name != "main"][:_MAX_FUNCTIONS]:
            await check.must_fail(program.wrapped(f"whose {name} does nothing", preludes.instead("pass"), [name]))
        has_lists = any(isinstance(x, list | dict) and x for call in program.calls for x in call.args)
        if asked and instruction.demands_match(_SPARES_INPUT):
            clearing = program.wrapped("whose functions empty their arguments", preludes.CLEARS_ARGUMENTS, asked)
            await check.alterations_must_fail(clearing)
        elif asked and has_lists and instruction.demands_match("in.place"):
            copying = program.wrapped("whose functions work on a copy", preludes.COPIES_ARGUMENTS, asked)
            await check.alterations_must_fail(copying)
        if program.run_count == 1 and instruction.demands_match(_REPEATS):
            await check.must_fail(program.scripted("that fails when it is run again", scripts.ONLY_ONCE))


async def unusual_inputs(check: CheckRun) -> None:
    """Submits functions that fail on a kind of input which the instruction says that they will get."""
    instruction = check.step.instruction
    for program in check.step.programs:
        given = [value for call in program.calls for value in call.inputs]
        given += atoms(given.copy())
        reads_files = any(re.search(r"/\w|\w\.[a-z]{2,4}$", value) for value in given if isinstance(value, str))
        if reads_files or not all(call.key for call in program.calls):
            continue
        for name, words, types, test in _UNUSUAL_INPUTS:
            if instruction.demands_match(words) and any(isinstance(value, types) for value in given):
                await check.must_fail(program.wrapped(f"that fails on {name}", preludes.failing_on(test)))


async def idle_tests(check: CheckRun) -> None:
    """Submits tests that check nothing, where the task is to write tests."""
    for program in check.step.programs if check.step.instruction.demands_match(r"(write|add) (\S+ ){0,3}tests") else ():
        if (text := program.source.without_checks()) != program.source.text:
            await check.must_fail(program.with_text("whose tests check nothing", text))
