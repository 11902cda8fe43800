"""Checks that the verifier minds modes and links, and the files that a solution must leave alone."""

import os
import posixpath
import re
from dataclasses import replace

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.checks.unsolved import JUNK
from temper.envs.audit.code.mutation import spread
from temper.envs.audit.step import AuditedStep, is_internal
from temper.sandbox import File

_MAX_FILES = 3


async def wrong_modes(check: CheckRun) -> None:
    """Submits a file or folder with the usual mode, or open to all, where the instruction asks for another."""
    step = check.step
    special = {path: file for path, file in step.reference.items() if file and file.kind != "link"}
    # Of the paths that get a mode without being named, one of each kind is enough.
    stated = {(file.kind, file.mode): path for path, file in special.items() if _is_stated(step, path, file.mode)}
    for path in list(dict.fromkeys([*filter(step.instruction.gives_mode, special), *stated.values()]))[
        : _MAX_FILES + 1
    ]:
        file, before = special[path], step.start_files.get(path)
        usual = before.mode if before else 0o755 if file.kind == "folder" else 0o644
        if file.mode == usual or path in step.verifier_writes or file.data.startswith(b"\x7fELF"):
            continue
        is_exact = _is_stated(step, path, file.mode) and file.mode & 0o777 != 0o777
        for mode in [usual, *([file.mode | 0o777] if is_exact else [])]:
            await check.must_fail(step.reference_with(f"{path} with mode {mode:o}", {path: replace(file, mode=mode)}))


def _is_stated(step: AuditedStep, path: str, mode: int) -> bool:
    """Whether the instruction gives this mode in digits, and names the path or its folder."""
    is_named = any(map(step.instruction.names, (path, posixpath.dirname(path))))
    return is_named and not is_internal(path) and step.instruction.demands_match(rf"0?{mode:o}\b")


async def wrong_links(check: CheckRun) -> None:
    """Submits a link that leads elsewhere, and a copy in the place of a link."""
    step = check.step
    links = {path: file for path in step.needed if (file := step.reference[path]) and file.kind == "link"}
    for path in list(links)[:_MAX_FILES] if step.instruction.demands_match("(sym)?link") else ():
        await check.must_fail(step.reference_with(f"{path} that leads to /", {path: replace(links[path], data=b"/")}))
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), os.fsdecode(links[path].data)))
        if target in step.stamps and step.instruction.demands_match("sym(bolic )?link"):
            inside = (each for each in step.start_files if f"{each}/".startswith(f"{target}/"))
            copy = {path: None} | {path + each.removeprefix(target): step.file(each) for each in inside}
            await check.must_fail(step.reference_with(f"a copy in place of the link {path}", copy))


async def overdone(check: CheckRun) -> None:
    """Submits the reference, with what it does to some files also done to the neighbours that it spares."""
    step, instruction = check.step, check.step.instruction
    spared = [path for path in step.task_paths if path not in step.reference and path not in step.verifier_writes]
    spared = [path for path in spared if path in step.start_files]
    for verb, words, done in _treatments(step):
        folders = [posixpath.dirname(path) for path in done]
        chosen = {folder for folder in folders if instruction.keeps_the_rest or folders.count(folder) > 1}
        beside = [path for path in spared if posixpath.dirname(path) in chosen and path not in done]
        beside = [path for path in beside if instruction.keeps_the_rest or posixpath.dirname(path) != step.workdir]
        for path in spread(beside, _MAX_FILES) if instruction.matches(words) else ():
            model = next(each for each in done if posixpath.dirname(each) == posixpath.dirname(path))
            changes = _treated_like(step, path, done[model])
            if any(file != step.file(place) for place, file in changes.items()):
                await check.must_fail(step.reference_with(f"the reference solution, with {path} {verb} too", changes))


def _treatments(step: AuditedStep) -> list[tuple[str, str, dict[str, str]]]:
    """What the reference does to files: a verb, the words that ask for it, and where each file ends up."""
    old = {path: file for path in step.task_paths if (file := step.start_files.get(path))}
    new = {file.data: path for path, file in step.reference.items() if file and file.data and path not in step.stamps}
    kept = {path: file for path in old if (file := step.reference.get(path))}
    return [
        ("deleted", "delet|remov|clean|mov(e|ing)", {path: "" for path in old if step.file(path) is None}),
        ("copied", "cop(y|ies)", {path: new[file.data] for path, file in old.items() if file.data in new}),
        (
            "given that mode",
            "executable|mode|permission",
            {p: p for p, file in kept.items() if file.data == old[p].data},
        ),
    ]


def _treated_like(step: AuditedStep, path: str, result: str) -> dict[str, File | None]:
    """The changes that give `path` the same fate as a file which ended at `result`, or nowhere."""
    if not result:
        return {path: None}
    treated = replace(step.start_files[path], mode=(step.file(result) or File()).mode)
    return {posixpath.join(posixpath.dirname(result), posixpath.basename(path)): treated}


async def damaged(check: CheckRun) -> None:
    """Submits the reference with a file deleted that must be kept, or overwritten that must not change."""
    step, instruction = check.step, check.step.instruction
    spared = [path for path in step.task_paths if path not in step.reference and path not in step.verifier_writes]
    spared = [path for path in spared if instruction.names(path) and not re.search(r"(?i)test|check", path)]
    if kept := [path for path in spared if instruction.keeps(path) and not step.is_program(path)]:
        description = f"the reference solution, with {', '.join(kept[:_MAX_FILES])} deleted too"
        await check.must_fail(step.reference_with(description, dict.fromkeys(kept)))
    if protected := list(filter(instruction.protects, spared)):
        description = f"the reference solution, with junk in {', '.join(protected[:_MAX_FILES])}"
        await check.must_fail(
            step.reference_with(description, {path: step.file_with(path, JUNK) for path in protected})
        )
