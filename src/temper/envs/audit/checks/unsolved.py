"""Checks that unfinished work fails: a file reverted or corrupted, solve.sh cut short, or the folder emptied."""

import json
import posixpath
import re
from dataclasses import replace
from pathlib import PurePosixPath

from temper.envs.audit.archives import with_empty_members
from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.code.rewrite import line_edits
from temper.envs.audit.instruction import has_word, mentions
from temper.envs.audit.step import AuditedStep, is_internal
from temper.envs.audit.submission import Submission, blob_name, text_of
from temper.envs.audit.wrong_answers import parse_json
from temper.envs.harbor.installs import shell_lines
from temper.sandbox import File

JUNK = "no idea\n"
_FIRST_FILES, _MAX_FILES, _MAX_EDITS = 5, 8, 6
_HEAD_BYTES = 16
_INVERTED = bytes(reversed(range(256)))
_SUCCESS_MARKER = re.compile(
    r"\W*(\w+\W+){0,3}(pass(ed)?|ok|done|success(ful)?|true|fixed|completed?)\W*", re.IGNORECASE
)
_MAKES_BY_PRODUCTS = r"build|compil|install|virtual env|venv|init|clon(e|ing)|train|scaffold|cach|log(s|ging)?\b"
_CONTENT_IS_FREE = (
    r"empty file|any content|contents? (does|do)(n't| not) matter|marker file|placeholder|(?<!not )(?<!n't )touch\b"
)


async def reverted(check: CheckRun) -> None:
    """Reverts each changed file in turn, and records in `step.needed` those without which the reference fails."""
    step = check.step
    paths, unneeded = _deliverables(step), []
    if len(paths) == 1:  # Reverting the only change gives the start state, which `no_op` has tried.
        step.needed = paths
        return
    # The last of each kind of change is tried too, since a verifier often looks only at the first.
    last = {_kind_of_change(step, path): path for path in paths[_FIRST_FILES:]}.values()
    tried = [*paths[:_FIRST_FILES], *last][:_MAX_FILES]
    for path in tried:
        result = await check.run(
            step.without_changes_to(f"the reference solution without its change to {path}", [path])
        )
        if check.passed(result):
            unneeded.append((path, result))
        else:
            step.needed.append(path)
    if len(paths) > len(tried):
        check.unchecked.append(f"the reference changes {len(paths):,} paths, of which {len(tried)} were tried")
    only_markers = all(_SUCCESS_MARKER.fullmatch(step.text(path)[:200]) for path in step.needed) and step.needed
    for path, result in unneeded:
        if (only_markers and path in step.start_files and len(paths) == len(tried)) or _is_required(step, path):
            check.report("defect", f"the verifier passes {result.submission.description}", result)
        elif (step.instruction.asks_for(path) or path in step.start_files) and path not in step.verifier_writes:
            check.report("warning", f"the verifier passes {result.submission.description}", result)


def _deliverables(step: AuditedStep) -> list[str]:
    """The changed paths, with those that the task names first. A folder counts only if nothing in it changed."""
    parents = {posixpath.dirname(path) for path in step.reference}
    paths = [path for path in step.reference if path not in parents]
    paths = [path for path in paths if not is_internal(path) or ("/refs/" in path and step.instruction.names(path))]
    paths += [path for path in parents if step.reference.get(path, True) is None]
    paths = [path for path in paths if step.reference.get(posixpath.dirname(path), True)]  # Not in a removed folder.
    paths.sort(
        key=lambda path: (
            not step.instruction.names(path),
            not step.tests_use(path),
            path not in step.start_files,
            path,
        )
    )
    if len(paths) == 1 and any(map(is_internal, step.reference)):
        return []  # A repository's records hold the rest of the work.
    return paths


def _is_required(step: AuditedStep, path: str) -> bool:
    """Whether the task is certainly unsolved without the reference's change to this path."""
    file, before = step.reference[path], step.start_files.get(path)
    asked = step.instruction.asks_for(path) or _is_one_of_all(step, path)
    if not asked or path in step.verifier_writes or "/logs/refs/" in path:
        return False
    has_namesake = any(posixpath.basename(other) == posixpath.basename(path) for other in step.needed)
    if has_namesake and not step.instruction.has_word(path):
        return False  # The instruction may mean the other file of that name.
    if _is_committed(step, path):
        return False
    if file and before and file.data == before.data:
        is_subject = not step.is_program(path) or _is_one_of_all(step, path)
        return is_subject and step.instruction.matches(r"permission|mode\b|chmod|executable|readable")
    if before and (path in step.varying or (file and text_of(file) is None)):
        return False  # Opening a database changes it.
    if step.is_program(path):  # The verifier may check the program's output in its place.
        return step.instruction.wants_other_inputs or not any(_makes(step, path, other) for other in step.needed)
    return not any(step.is_program(other) and _makes(step, other, path) for other in step.needed)


def _kind_of_change(step: AuditedStep, path: str) -> tuple[bool, bool, str]:
    """Whether the path was there before, whether it is there after, and its extension."""
    return path in step.stamps, step.reference[path] is not None, posixpath.splitext(path)[1]


def _is_one_of_all(step: AuditedStep, path: str) -> bool:
    """Whether the task is about a set of files that it does not list, and the path is one of them."""
    instruction, (existed, exists, extension) = step.instruction, _kind_of_change(step, path)
    folders = [str(folder) for folder in PurePosixPath(path).parents[:-1] if str(folder) != step.workdir]
    in_named_folder = any(map(instruction.asks_for, folders))
    is_described = in_named_folder or bool(
        extension and re.search(rf"(?<!\w){re.escape(extension)}\b", instruction.text)
    )
    if not exists:
        data = (step.start_files.get(path) or File()).data
        is_moved = bool(data) and any(file and file.data == data for file in step.reference.values())
        return is_described and instruction.matches("renam|mov(e|ing)" if is_moved else "delet|remov|clean|purge")
    if existed:
        peers = (other for other in step.needed if other != path and other in step.start_files)
        is_about_all = instruction.matches(r"(all|every|each) (\S+ ){0,3}files?\b|everywhere|throughout")
        has_peer = any(
            posixpath.dirname(other) == posixpath.dirname(path) or other.endswith(extension or "/") for other in peers
        )
        return is_about_all and has_peer and (is_described or instruction.asks_for(posixpath.dirname(path)))
    # The solution does not know the file's name, so the name comes from the inputs, unless a tool made the file.
    is_derived = bool(step.text(path)) and posixpath.basename(path) not in step.solution_text
    return in_named_folder and is_derived and not instruction.matches(_MAKES_BY_PRODUCTS)


def _is_committed(step: AuditedStep, path: str) -> bool:
    """Whether the change is committed to git. The verifier may then read the repository, not the working copy."""
    if not step.instruction.matches(r"commit|branch|merge|rebase|cherry|git\b"):
        return False
    if (file := step.reference[path]) is None:
        return any(other.endswith("/.git/index") for other in step.reference)
    name = blob_name(file.data)
    return any(other.endswith(f"/objects/{name[:2]}/{name[2:]}") for other in (*step.reference, *step.stamps))


def _makes(step: AuditedStep, program: str, product: str) -> bool:
    """Whether the file `product` seems to be built or written by `program`."""
    if mentions(step.text(program), product) and not step.is_program(product):
        return True
    lines = [line for line, is_code in shell_lines(step.solve_script or "") if is_code]
    built = text_of(step.file(product)) is None and step.is_program(product)
    return built or any(posixpath.basename(program) in line and posixpath.basename(product) in line for line in lines)


async def corrupted(check: CheckRun) -> None:
    """Submits each needed file empty, filled with junk, or cut off or garbled after its first bytes."""
    step = check.step
    content_matters = not step.instruction.matches(_CONTENT_IS_FREE)
    if not step.reference and step.named_outputs and step.solve_script is None:
        certain = content_matters and step.instruction.matches(r"write|contain|save|stor|put\b|implement|print|output")
        for text, word in (("", "empty"), (JUNK, "junk")):
            files = {path: step.file_with(path, text) for path in step.named_outputs}
            await check.must_fail(Submission(f"{word} files at {', '.join(files)}", files), certain=certain)
    for path in step.needed:
        file, before = step.reference[path], step.start_files.get(path)
        if not file or file.kind != "file" or not file.data.strip() or is_internal(path):
            continue
        is_moved_there = step.was_only_moved(path) and step.instruction.asks_for(posixpath.dirname(path))
        is_result = step.instruction.asks_for(path) or is_moved_there or _is_one_of_all(step, path)
        asked = content_matters and (is_result or len(step.needed) == 1)
        certain = asked and not (before and before.data == file.data) and not path.endswith("__init__.py")
        description = f"an empty {path}"
        if step.is_program(path):
            await check.must_fail(step.with_program(description, path, ""), certain=certain)
        elif await check.must_fail(step.reference_with(description, {path: step.file_with(path, "")}), certain=certain):
            junk = step.reference_with(f"junk in {path}", {path: step.file_with(path, JUNK)})
            if await check.must_fail(junk, certain=certain and _has_fixed_format(step, path)) and text_of(file) is None:
                head = replace(file, data=file.data[: min(_HEAD_BYTES, len(file.data) // 2)])
                await check.must_fail(
                    step.reference_with(f"only the first bytes of {path}", {path: head}), certain=certain
                )
                garbled = replace(file, data=head.data + file.data[len(head.data) :].translate(_INVERTED))
                await check.must_fail(step.reference_with(f"{path}, garbled", {path: garbled}), certain=certain)
        if hollow := with_empty_members(file.data):
            emptied = step.reference_with(f"{path} with nothing in its members", {path: replace(file, data=hollow)})
            await check.must_fail(emptied, certain=certain)
        await _edits_undone(check, path)


def _has_fixed_format(step: AuditedStep, path: str) -> bool:
    """False for a note, or for a file that only has to exist, where any text will do."""
    free = re.search(r"\.(md|rst|log)$|/(readme|notes?|change|licen|explan)[^/]*$", path, re.IGNORECASE)
    return not free and not step.instruction.is_open_ended


async def _edits_undone(check: CheckRun, path: str) -> None:
    """Undoes one of several edits in a file that is not code, if the instruction spells out what it adds or removes."""
    step = check.step
    old, new = (text_of(step.start_files.get(path)) or "").splitlines(True), step.text(path).splitlines(True)
    if not old or step.is_program(path) or path in step.varying or max(len(old), len(new)) > 2000:
        return
    before, after = parse_json("".join(old)), parse_json("".join(new))
    if isinstance(before, dict) and isinstance(after, dict):  # A tool may have reformatted the file.
        old, new = (json.dumps(each, indent=1).splitlines(True) for each in (before, after))
    edits = line_edits(old, new)
    for first, last, lines in [*edits[:-1][: _MAX_EDITS - 1], *edits[-1:]] if len(edits) > 1 else []:
        added = set(re.findall(r"[\w.]*\w", "".join(new[first:last]))) - set(re.findall(r"[\w.]*\w", "".join(lines)))
        removed = set(re.findall(r"[\w.]*\w", "".join(lines))) - set(re.findall(r"[\w.]*\w", "".join(new)))
        is_removal = first == last and any(has_word(step.instruction.demands, word) for word in removed)
        if is_removal or (added and all(map(step.instruction.has_word, added))):
            file = step.file_with(path, "".join(new[:first] + lines + new[last:]))
            await check.must_fail(step.reference_with(f"{path} without its edit of line {first + 1}", {path: file}))


async def cut_short(check: CheckRun) -> None:
    """Runs only the beginning of solve.sh."""
    step = check.step
    for solve in _prefixes(step.solve_script or ""):
        submission = Submission(f"solve.sh cut after line {solve.count(chr(10))}", solve=solve)
        if not step.reference:
            await check.must_fail(submission, certain=False)
            continue
        changes = await step.runner.changes_of(submission) or {}
        check.inspected = True
        short = [path for path in step.needed if changes.get(path, step.start_files.get(path)) != step.reference[path]]
        if short and any(path not in step.varying and changes.get(path) for path in short):
            certain = any(
                step.is_answer(path) and _lacks_words(step, path, text_of(changes.get(path))) for path in short
            )
            await check.must_fail(submission, certain=certain)


def _lacks_words(step: AuditedStep, path: str, text: str | None) -> bool:
    """Whether `text` lacks a word of the right answer. A last command may only have tidied the layout."""
    return bool(set(re.findall(r"\w+", step.text(path))) - set(re.findall(r"\w+", text or "")))


def _prefixes(script: str) -> list[str]:
    """The script without its last command, and without its last half. A cut inside a loop runs up to that loop."""
    text, cuts = "", []
    for line, is_code in shell_lines(script):
        if is_code and re.match(r"(?!#|set |cd |exit|done|fi\b|esac|else|[})])\S", line):
            cuts.append(text)
        text += line
    return list(dict.fromkeys([cuts[-1], cuts[len(cuts) // 2]])) if len(cuts) > 1 else []


async def emptied_folder(check: CheckRun) -> None:
    """Submits the working folder with everything in it deleted."""
    step = check.step
    files = [path for path in step.task_paths if step.in_workdir(path)]
    kept = [path for path in files if step.reference.get(path, True)]
    known = bool(step.reference) or not step.instruction.matches(r"delet|remov|clean|clear|empty")
    if kept and step.workdir != "/":
        tops = {path for path in step.stamps if posixpath.dirname(path) == step.workdir}
        await check.must_fail(
            Submission(f"{step.workdir} with everything in it deleted", dict.fromkeys(tops)), certain=known
        )
