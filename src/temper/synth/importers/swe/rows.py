"""Reads a row of SWE-bench, SWE-smith or R2E-Gym. Each reader raises BadRow or Unusable."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from temper.data.protocol import BadRow, Row
from temper.errors import InputError
from temper.synth.folder import Tree, plain_path
from temper.synth.importers import cells
from temper.synth.importers.candidates import Unusable
from temper.synth.repository import belongs_to_tests

REPOSITORY = "/testbed"

_IMAGE = re.compile(r"\w[\w./:@-]*")
_GIT_HEADER = re.compile(r'(?m)^diff --git "?a/(.+?)"? "?b/(.+?)"?$')
_PLAIN_HEADER = re.compile(r"(?m)^--- (?:a/([^\t\n]+)|/dev/null).*\n\+\+\+ (?:b/([^\t\n]+)|/dev/null).*\n@@ ")
_COMPILED = (".c", ".cc", ".cpp", ".h", ".hpp", ".pyx", ".pxd", ".pxi", ".f", ".f90", ".go", ".rs", ".java", ".c.src")
_BENCHMARK_REPOSITORIES = re.compile(
    r"astropy/astropy|django/django|matplotlib/matplotlib|mwaskom/seaborn|pallets/flask|psf/requests|pydata/xarray"
    r"|pylint-dev/pylint|pytest-dev/pytest|scikit-learn/scikit-learn|sphinx-doc/sphinx|sympy/sympy"
)
_SWE_GYM_REPOSITORIES = re.compile(
    r"(?i)bokeh/bokeh|conan-io/conan|dask/dask|facebookresearch/hydra|getmoto/moto|iterative/dvc|modin-project/modin"
    r"|pandas-dev/pandas|project-monai/monai|pydantic/pydantic|python/mypy"
)
_R2E_RECORDS = "syn_issue expected_test_output execution_result parsed_commit modified_files modified_entities"


@dataclass(frozen=True)
class Instance:
    """One bug in a repository, which `image` holds at /testbed. Paths are relative to that folder."""

    image: str
    statement: str
    command: str
    """The bash script that runs the tests."""
    fail_to_pass: Sequence[str]
    pass_to_pass: Sequence[str]
    solution: Tree
    fixed: Sequence[str]
    """The files that the solution changes."""
    tests: Sequence[str] = ()
    """The files whose changes by the agent are ignored, whatever their names."""
    hidden: Sequence[str] = ()
    """The paths that are removed from the agent's image."""
    secret: Sequence[str] = ()
    """The paths that are removed from both images."""
    patches: Mapping[str, str] = field(default_factory=dict)
    """bug.patch is applied in both images, and tests.patch in the verifier's."""
    is_benchmark: bool = False

    def __post_init__(self) -> None:
        if not _IMAGE.fullmatch(self.image):
            raise BadRow(f"{self.image!r:.200} is not the name of an image")
        if not self.statement:
            raise Unusable("its problem_statement is empty")
        if not self.fail_to_pass:
            raise Unusable("it names no test that the fix must make pass")
        if compiled := [path for path in self.fixed if path.endswith(_COMPILED)]:
            raise Unusable(f"its fix changes {compiled[0]}, and the verifier compiles nothing")
        if not any(".py" in name for name in (*self.fixed, *self.tests)):
            raise Unusable("its project is not in Python")


def read_swe_bench(row: Row) -> Instance:
    """`patch` is the fix, and `test_patch` adds the tests. Newer rows name their image and carry their test script."""
    fix, tests, repository = _patch(row, "patch"), _patch(row, "test_patch"), cells.text(row, "repo").strip()
    script = cells.text(row, "eval_script", required=False)
    return Instance(
        image=_image(row) or _published_image(repository, cells.text(row, "instance_id").strip().lower()),
        statement=_statement(row),
        command=_command_in(script) if script else _usual_command(repository, _changed(tests), row.get("version")),
        fail_to_pass=cells.statements(row, "fail_to_pass", required=False),
        pass_to_pass=cells.statements(row, "pass_to_pass", required=False),
        solution=_applying(fix),
        fixed=_changed(fix),
        tests=_changed(tests),
        patches={"tests.patch": tests},
        is_benchmark=bool(_BENCHMARK_REPOSITORIES.fullmatch(repository)),
    )


def _published_image(repository: str, instance: str) -> str:
    """SWE-Gym has SWE-bench's columns, and its images have other names."""
    owner, joint = ("xingyaoww", "_s_") if _SWE_GYM_REPOSITORIES.fullmatch(repository) else ("swebench", "_1776_")
    return f"{owner}/sweb.eval.x86_64.{instance.replace('__', joint)}:latest"


def _command_in(script: str) -> str:
    """The test command and the locale's settings. The rest of the script needs the history or the network."""
    command = re.search(r"(?ms)^: '>>>>> Start Test Output'\n(.*?)^: '>>>>> End Test Output'", script)
    if not command:
        raise Unusable("its eval_script does not mark where the tests start and end")
    before_patch = re.split(r"(?m)^git apply ", script[: command.start()])[0]
    return "".join(re.findall(r"(?m)^(?:export .*|.*locale-gen.*)\n", before_patch)) + command[1]


def _usual_command(repository: str, changed: Sequence[str], version: object) -> str:
    paths = [path for path in changed if path.endswith(".py")]
    if repository == "django/django":
        modules = (path.removeprefix("tests/").removesuffix(".py").replace("/", ".") for path in paths)
        options = "" if str(version) == "1.9" else "--settings=test_sqlite --parallel 1 "
        return f"LC_ALL=C.UTF-8 ./tests/runtests.py --verbosity 2 {options}{shlex.join(modules)}"
    if repository == "sympy/sympy":
        return f"PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning bin/test -C --verbose {shlex.join(paths)}"
    if repository == "sphinx-doc/sphinx":
        return f"tox --current-env -epy39 -v -- {shlex.join(paths)}"
    return f"pytest -rA {shlex.join(paths)}"


def read_swe_smith(row: Row) -> Instance:
    """The image holds the working code with all its tests, and `patch` puts the bug in."""
    bug, image = _patch(row, "patch"), cells.text(row, "image_name").strip()
    failing, passing = (cells.statements(row, name, required=False) for name in ("fail_to_pass", "pass_to_pass"))
    if not all("::" in name for name in failing):
        raise Unusable("its tests are not pytest's")
    files = sorted({_path(name.partition("::")[0]) for name in failing + passing if "::" in name})
    tests = [path for path in files if belongs_to_tests(path) and path not in _changed(bug)]
    return Instance(
        image=f"jyangballin/{image.replace('__', '_1776_')}" if image.startswith("swesmith.") else image,
        statement=_statement(row),
        command=f"pytest -rA --tb=no --disable-warnings --continue-on-collection-errors {shlex.join(files)}",
        fail_to_pass=failing,
        pass_to_pass=passing,
        solution=_applying(bug, "--reverse "),
        fixed=_changed(bug),
        tests=tests,
        hidden=sorted({name.partition("::")[0] for name in failing}.intersection(tests)),
        patches={"bug.patch": bug},
    )


def read_r2e_gym(row: Row) -> Instance:
    """The image holds the tests in /r2e_tests, and the row holds the fixing commit and each test's status after it."""
    expected = _object(row, "expected_output_json").items()
    passing = [re.sub(r"\x1b\[[\d;]*m", "", name).partition(" - ")[0] for name, word in expected if word == "PASSED"]
    try:
        diffs = _object(row, "parsed_commit_content")["file_diffs"]
        contents = {
            _path(diff["header"]["file"]["path"]): _contents(diff)
            for diff in diffs
            if not diff.get("is_binary_file") and not belongs_to_tests(diff["header"]["file"]["path"].lower())
        }
    except (LookupError, TypeError, AttributeError):
        raise BadRow('"parsed_commit_content" must list file_diffs, each with a header and new_file_content') from None
    issue = re.search(r"(?s)\[ISSUE\](.*)\[/ISSUE\]", statement := _statement(row))
    return Instance(
        image=cells.text(row, "docker_image").strip(),
        statement=issue[1].strip() if issue else statement,
        command="rm -rf r2e_tests && ln -s /r2e_tests r2e_tests && bash run_tests.sh",
        fail_to_pass=[name for name in passing if name],
        pass_to_pass=[],
        solution=_merging(contents),
        fixed=list(contents),
        hidden=["/r2e_tests", "run_tests.sh"],
        secret=["r2e_tests", *(f"{name}.json" for name in _R2E_RECORDS.split())],
    )


def _contents(diff: dict[str, Any]) -> tuple[str, str] | None:
    """The file before and after the fix, or None if the fix deletes it."""
    is_deleted = (diff.get("plus_file") or {}).get("path") == "/dev/null"
    return None if is_deleted else ((diff.get("old_file_content") or "") + "", diff["new_file_content"] + "")


def _merging(contents: Mapping[str, tuple[str, str] | None]) -> Tree:
    """The fix is merged, since an image's build may have edited the same files, as aiohttp's does for its Python."""
    lines, files = ["#!/bin/bash", f"cd {REPOSITORY}"], {}
    for number, (path, texts) in enumerate(contents.items()):
        target, old, new = shlex.quote(f"./{path}"), f"/solution/{number}.old", f"/solution/{number}.new"
        if texts:
            files[f"{number}.old"], files[f"{number}.new"] = texts
            lines.append(f"git merge-file --theirs {target} {old} {new} || install -D -m 644 {new} {target}")
        else:
            lines.append(f"rm -f {target}")
    return {"solve.sh": "\n".join([*lines, ""]), **files}


def _object(row: Row, column: str) -> dict[str, Any]:
    try:
        value = row[column] if isinstance(row.get(column), dict) else json.loads(cells.text(row, column))
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise BadRow(f'"{column}" must be a JSON object')
    return value


def _statement(row: Row) -> str:
    return cells.text(row, "problem_statement", required=False).strip()


def _image(row: Row) -> str:
    return cells.text(row, "image", "image_name", "docker_image", required=False).strip()


def _patch(row: Row, column: str) -> str:
    """A patch keeps the line ends of the files that it changes, unless even its headers were given Windows ones."""
    unix = cells.text(row, column)
    patch: str = unix if row[column].partition("\n")[0].endswith("\r") else row[column]
    if not _changed(patch):
        raise BadRow(f'"{column}" is not a patch in git\'s format')
    return patch if patch.endswith("\n") else f"{patch}\n"


def _changed(patch: str) -> list[str]:
    pairs = _GIT_HEADER.findall(patch) or _PLAIN_HEADER.findall(patch)
    return list(dict.fromkeys(_path(path) for pair in pairs for path in pair if path))


def _path(name: str) -> str:
    try:
        return plain_path(name)
    except InputError as error:
        raise Unusable(str(error)) from None


def _applying(patch: str, option: str = "") -> Tree:
    script = f"#!/bin/bash\ncd {REPOSITORY} && git apply {option}--whitespace=nowarn /solution/change.patch\n"
    return {"solve.sh": script, "change.patch": patch}
