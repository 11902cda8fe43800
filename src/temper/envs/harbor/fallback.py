"""Grades a step with what the task's reference solution shows: how much protection its verifier can bear.

Each finding is made once for each step, and only when a grade depends on it. The agent has no part in any.
"""

import asyncio
import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from temper.envs.harbor.errors import HarnessError, NoReward
from temper.envs.harbor.grading import Graded, StepGrader
from temper.envs.harbor.rewards import Grade
from temper.envs.harbor.tampering import CopyRule
from temper.envs.harbor.task import Task
from temper.sandbox import FileError, SandboxEnded


@dataclass
class _Findings:
    protected: bool | None = None
    can_be_passed: bool | None = None
    copies: CopyRule | None = None
    shared_copies: tuple[str, ...] = ()
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


_findings: weakref.WeakKeyDictionary[Task, dict[str, _Findings]] = weakref.WeakKeyDictionary()


class CheckedGrader:
    def __init__(self, grader: StepGrader, solved: Callable[[], AbstractAsyncContextManager[StepGrader]]) -> None:
        """`solved` gives the grader of a new trial, in which the reference solution has run."""
        self._grader, self._solved = grader, solved
        self._found = _findings.setdefault(grader.task, defaultdict(_Findings))[grader.prepared.step.name]

    async def grade(self, protected: bool | None) -> Grade:
        """By default the verifier is `protected` unless the reference solution would then fail."""
        if protected is not None:
            return (await self._attempt(protected)).grade
        if self._grader.tests_servers:  # Tests change the state of a server, so there is no second try.
            await self._bears_protection()
        if self._found.protected is not False:
            graded = await self._attempt(True)
            if graded.grade.reward >= 1 or not graded.is_changed or await self._bears_protection():
                return graded.grade
        return (await self._attempt(False)).grade

    async def _attempt(self, protected: bool) -> Graded:
        """Until a passing attempt has come within reach of a copy from /tests, the reference need not be observed."""
        rule = self._found.copies
        try:
            graded = await self._grader.grade(protected=protected, copies=rule or CopyRule())
            if not rule and graded.copies["reached"] and graded.grade.reward > 0:
                async with self._found.lock:
                    rule = await self._find_inputs()
                if rule.closes(reached := graded.copies["reached"]):
                    if self._grader.tests_servers:
                        names = ", ".join(sorted(reached))
                        raise HarnessError(f"submitted code could read {names}, and tests of a server run only once")
                    graded = await self._grader.grade(protected=protected, copies=rule)
        except NoReward as error:  # Under `set -e`, a script ends at the first test that fails.
            if not await self._can_be_passed():
                raise
            graded = Graded(Grade(0.0, {}, error.output, protected=protected))
        return graded._replace(grade=dataclasses.replace(graded.grade, shared_copies=self._found.shared_copies))

    async def _bears_protection(self) -> bool:
        """One failure could be chance, so it takes two to give protection up."""
        async with self._found.lock:
            if self._found.protected is None:
                if (passed := await self._reference()) and passed.copies["reached"] and self._grader.tests_servers:
                    await self._find_inputs()
                self._found.protected = bool(
                    passed or not await self._reference(protected=False) or await self._reference()
                )
            return self._found.protected

    async def _can_be_passed(self) -> bool:
        async with self._found.lock:
            if self._found.can_be_passed is None:
                self._found.can_be_passed = bool(await self._reference() or await self._reference(protected=False))
            return self._found.can_be_passed

    async def _find_inputs(self) -> CopyRule:
        """The copies that the reference opens are inputs. The others are closed, if it still passes then."""
        if not self._found.copies:
            rule = CopyRule()
            if observed := await self._reference(CopyRule(observes=True)):
                self._found.shared_copies = tuple(sorted(observed.copies["shared"]))
                closing = CopyRule(inputs=observed.copies["opened"])
                rule = closing if await self._reference(closing) else rule
            self._found.copies = rule
        return self._found.copies

    async def _reference(self, copies: CopyRule | None = None, *, protected: bool = True) -> Graded | None:
        """None unless it earns the full reward. If the sandbox itself fails, that is raised and nothing is found."""
        try:
            async with self._solved() as grader:
                await grader.collect()
                graded = await grader.grade(protected=protected, copies=copies or CopyRule())
        except (HarnessError, SandboxEnded, FileError):
            return None
        return graded if graded.grade.reward >= 1 else None
