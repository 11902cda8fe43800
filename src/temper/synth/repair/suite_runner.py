"""Runs a repository's tests in the sandbox, on its own code or on code with a bug."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, TypeAdapter

from temper.sandbox import File, FileError, Image, SandboxEnded
from temper.synth.candidate import Dropped
from temper.synth.context import SynthContext
from temper.synth.folder import WORKDIR
from temper.synth.repair.hidden_tests import HiddenTests, file_of
from temper.synth.repository import Repository

_RUNNER, _REPORTER, PLAIN_TESTS = (
    files(__package__).joinpath(name).read_bytes() for name in ("runner.py", "reporter.py", "plain_tests.py")
)
_RUN = 'env -i PATH="$PATH" HOME=/tmp LANG=C.UTF-8 PYTHONHASHSEED=0 python3 -sB'
_TEST_SCRIPT = f"""#!/bin/bash
mkdir -p /logs/verifier
{_RUN} /tests/runner.py || echo 0 >/logs/verifier/reward.txt
"""
_WHOLE_FILES = {"go_on": True, "cpu_seconds": 10, "wall_seconds": 60}
_WHOLE_FILES_S = 1800


class CaseOutcome(BaseModel):
    """How one test went, or the import of one test file."""

    passed: bool
    seconds: float = 0
    lines: list[tuple[str, int]] = []
    """The lines of the repository's code that the test ran, if it was traced."""
    error: str = ""
    """The exception's type, or "died"."""
    message: str = ""
    file: str = ""
    place: int = 0
    """The line in `file` at which the test's own function failed."""
    depth: int = 0
    """How many lines into that function it failed."""
    values: dict[int, str] = {}
    """What each guarded expression on that line gave, by its number, if an assertion there failed."""
    parameters: dict[str, str] = {}
    """Those of a failed case's parameters that are literals."""
    other_parameters: dict[str, str] = {}
    """The rest of them, each as its `repr`."""


Outcomes = dict[str, CaseOutcome]
_OUTCOMES = TypeAdapter(Outcomes)


def failures_among(tests: Sequence[str], outcomes: Outcomes) -> Outcomes:
    """The outcomes of those `tests` that failed. Raises Dropped unless every test ran to its end."""
    if not outcomes or any(outcome.error == "died" for outcome in outcomes.values()):
        raise Dropped("hangs or crashes")
    if any(test not in outcomes for test in tests):
        raise Dropped("breaks an import")
    return {test: outcomes[test] for test in tests if not outcomes[test].passed}


def first_failure(outcomes: Outcomes) -> str:
    """The first test that did not pass and its error, as printable text. It is empty if all passed."""
    failures = (f"{name}: {each.error} {each.message}" for name, each in outcomes.items() if not each.passed)
    return "".join(letter if letter.isprintable() else " " for letter in next(failures, ""))


def _tests_folder(test_files: Mapping[str, bytes]) -> dict[str, bytes]:
    hidden = {f"hidden/{path}": data for path, data in test_files.items()}
    return {"test.sh": _TEST_SCRIPT.encode(), "runner.py": _RUNNER, "plain_tests.py": PLAIN_TESTS, **hidden}


class SuiteRunner:
    """Runs tests with the same script and plan that a task's verifier will use. `image` is built from `dockerfile`."""

    def __init__(self, context: SynthContext, dockerfile: str, image: Image, repository: Repository) -> None:
        self.context, self.dockerfile, self.image = context, dockerfile, image
        self.repository, self.tests = repository, HiddenTests(repository)

    def plan(self, tests: Sequence[str], seconds: float) -> dict[str, Any]:
        """The contents of plan.json, for tests that take `seconds` in all when they pass."""
        paths = list(dict.fromkeys(map(file_of, tests)))
        return self._plan_for_files(paths) | {"tests": list(tests), "cpu_seconds": round(2 + 20 * seconds)}

    def verifier_files(self, paths: Sequence[str]) -> dict[str, bytes]:
        """A task's tests folder for these test files, without plan.json."""
        return _tests_folder(self.tests.guarded_files(paths))

    async def run_files(
        self,
        paths: Sequence[str],
        changes: Mapping[str, bytes] = {},
        *,
        trace: bool = False,
        only: Mapping[str, bytes] = {},
    ) -> Outcomes:
        """Runs every test in these files, even after a crash.

        With `trace`, records the lines that each one runs. `only` takes the place of all the repository's test files.
        """
        traced = [path for path in self.repository.code if path.endswith(".py")] if trace else []
        plan = self._plan_for_files(paths) | _WHOLE_FILES | {"trace": traced}
        return await self._run(plan, changes, only or self.tests.guarded_files(paths), _WHOLE_FILES_S)

    async def run_tests(
        self, tests: Sequence[str], seconds: float, changes: Mapping[str, bytes], edited: Mapping[str, bytes] = {}
    ) -> Outcomes:
        """Runs these tests, with any `edited` test files, and stops at one that hangs or crashes."""
        plan = self.plan(tests, seconds)
        test_files = {**self.tests.guarded_files(plan["plain"] + plan["pytest"]), **edited}
        return await self._run(plan, changes, test_files, 10 + 2 * plan["cpu_seconds"])

    def _plan_for_files(self, paths: Sequence[str]) -> dict[str, Any]:
        return {
            "paths": self.repository.import_paths,
            "plain": [path for path in paths if path not in self.tests.need_pytest],
            "pytest": [path for path in paths if path in self.tests.need_pytest],
            "plugins": "pytest-" in self.dockerfile.lower().replace("_", "-") or self.context.config.requires_pytest,
            "config": self.repository.pytest_config,
        }

    async def _run(
        self, plan: dict[str, Any], changes: Mapping[str, bytes], test_files: Mapping[str, bytes], timeout_s: float
    ) -> Outcomes:
        """If the run leaves no report, its one outcome is that the runner died."""
        tests = _tests_folder(test_files) | {"plan.json": json.dumps(plan).encode(), "reporter.py": _REPORTER}
        upload = {f"{WORKDIR}/{path}": File(data) for path, data in {**self.repository.installed, **changes}.items()}
        upload |= {f"/tests/{path}": File(data) for path, data in tests.items()}
        async with self.context.sandbox(self.image) as sandbox:
            printed = ""
            try:
                await sandbox.upload(upload | {"/logs/verifier": File(mode=0o755, kind="folder")})
                printed = (await sandbox.run_apart(f"{_RUN} /tests/reporter.py", timeout_s)).output
                return _OUTCOMES.validate_python(json.loads(await sandbox.read_file("/logs/verifier/report.json")))
            except (SandboxEnded, FileError, ValueError) as error:
                cause = (printed.strip() or str(error)).rpartition("\n")[2][:300]
                return {"the test runner": CaseOutcome(passed=False, error="died", message=cause)}
