"""Checks that the verifier demands nothing that the task leaves free, such as a layout, an order or a name."""

import hashlib
import posixpath
import re
from functools import partial

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.checks.results import outputs_of
from temper.envs.audit.code import preludes, scripts
from temper.envs.audit.code.program import ReferenceProgram
from temper.envs.audit.instruction import has_word
from temper.envs.audit.right_answers import other_field_names, right_answers
from temper.envs.audit.step import AuditedStep, is_table
from temper.envs.audit.submission import text_of

_ABOUT_THE_TEXT = (
    r"comment|style|lint|format|pep ?8|renam|refactor|bytes|characters|exact|identical|restor|revert|recover|checksum"
    r"|only (change|edit|touch|modify)|minimal|nothing else|unchanged|patch|cherry|merge|lines?\b|typo|replace"
)
_CONVENTIONAL = r"readme|licen|change|requirements|package|config|manifest|robots|index|main|setup|conftest|cmake|__"


async def of_answers(check: CheckRun) -> None:
    step = check.step
    settings = [path for path in step.documents if path.endswith(".json") and not step.instruction.keeps_the_rest]
    for path in filter(step.instruction.asks_for, dict.fromkeys(step.answers + settings[:1])):
        text = step.text(path)
        found = right_answers(text, step.instruction, step.solution_text, has_header=_has_header(step, path))
        if len(step.answers) > 1:  # The instruction may leave the order of only one of them free.
            found = [right for right in found if "order" not in right.description]
        if path in step.answers and not step.instruction.matches("snake|underscore|schema|standard"):
            found.append(other_field_names(text, partial(_is_private, step))._replace(certain=step.has_read_everything))
        for right in (right for right in found if text not in right.texts):
            files = (step.file_with(path, other) for other in right.texts)
            submissions = (step.reference_with(f"{path} {right.description}", {path: file}) for file in files)
            await check.must_pass(*submissions, certain=right.certain)


def _is_private(step: AuditedStep, word: str) -> bool:
    """Whether the reference and the tests agree on a word that the agent cannot know."""
    is_shared = has_word(step.solution_text, word) and has_word(step.tests_text, word)
    return is_shared and word.strip("_").lower()[:-1] not in step.visible_text


def _has_header(step: AuditedStep, path: str) -> bool:
    names = re.findall(r"\w+", step.text(path).partition("\n")[0])
    return is_table(path) and not any(map(str.isdigit, names)) and not step.instruction.matches("(no|without a) header")


async def of_results(check: CheckRun) -> None:
    """Submits programs that return, print or write the same results in another order or layout, or fail otherwise."""
    step, instruction = check.step, check.step.instruction
    for program in step.programs:
        asked = list(filter(instruction.asks_for_function, program.called_functions))
        if instruction.allows_any_order and len(asked) == 1:
            description = f"whose {asked[0]} returns its list in reverse order"
            await check.must_pass(program.wrapped(description, preludes.REVERSED_RESULTS, asked))
        is_any_status = instruction.demands_match("non-?zero") and not instruction.matches(
            r"(status|code|with|exits?) `?[1-9]"
        )
        if is_any_status and any(run.code for run in program.runs):
            await check.must_pass(program.scripted("that fails with the status 9", scripts.OTHER_STATUS))
        for verb, texts, places in outputs_of(step, program):
            ways: dict[str, dict[str, str]] = {}
            for text in texts:
                has_header = "," in text.partition("\n")[0] and instruction.matches("csv")
                for right in right_answers(text, instruction, "", has_header=has_header):
                    if right.certain and len(right.texts) == 1 and "newline" not in right.description:
                        ways.setdefault(right.description, {})[text] = right.texts[0]
            for description, others in ways.items():
                script = scripts.altering(others, places)
                await check.must_pass(program.scripted(f"that {verb} its result {description}", script))


async def of_programs(check: CheckRun) -> None:
    """Submits the same code in other words. A verifier that looks at its text, or inside it, fails that."""
    step = check.step
    for program in step.programs:
        if (program.is_python or program.is_shell) and _reads_source(step, program.path):
            text = program.source.reworded(program.changed_functions) if program.is_python else program.text
            submission = program.with_text("with a comment, and the same code in other words", f"{text}\n# The end.\n")
            await check.must_pass(submission, certain=not step.instruction.matches(_ABOUT_THE_TEXT))
        if program.is_python and step.has_read_everything:
            await _other_words(check, program)


async def _other_words(check: CheckRun, program: ReferenceProgram) -> None:
    step = check.step
    others = "\n".join(step.text(path) for path in step.reference if path != program.path)
    text = program.source.with_other_words(lambda word: _is_private(step, word) and not has_word(others, word))
    if text != program.source.text:
        description = "with other names for its helpers, and other words in its errors, where the task gives none"
        await check.must_pass(program.with_text(description, text))


def _reads_source(step: AuditedStep, path: str) -> bool:
    """Whether the verifier seems to look at the program's text."""
    data = step.text(path).encode()
    if any(hashlib.new(name, data).hexdigest() in step.tests_text for name in ("md5", "sha1", "sha256")):
        return True
    if any(text_of(file) == step.text(path) for file in step.runner.prepared.tests.values()):
        return True
    name = re.escape(posixpath.basename(path))
    return bool(re.search(rf"\b(grep|diff|cmp|\w+sum|cat|open|Path)\b.*{name}|getsource", step.tests_text))


async def of_file_names(check: CheckRun) -> None:
    """Submits a needed file under another name, if nothing tells the agent its name."""
    step = check.step
    for path in (path for path in step.needed if path not in step.stamps and (step.file(path) is not None)):
        name = re.fullmatch(r"([a-z_-]+)\.(txt|csv|tsv|json|log|out|md|py|sh)", posixpath.basename(path))
        if not name or re.match(_CONVENTIONAL, name[1]) or not (step.tests_use(path) and name[0] in step.solution_text):
            continue
        is_used = any(has_word(step.text(other), name[1]) for other in step.reference if other != path)
        # The name may follow from a rule, as in "a file for each region".
        if not (is_used or all(word in step.visible_text for word in re.split("[_-]", name[1]))):
            other = posixpath.join(posixpath.dirname(path), f"my_{name[0]}")
            description = f"{path} under another name, since the task gives none"
            moved = step.reference_with(description, {path: None, other: step.file(path)})
            await check.must_pass(moved, certain=step.has_read_everything)
