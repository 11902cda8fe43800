"""What every check works through: it submits solutions to the verifier, and collects the findings."""

from typing import Literal

from temper.envs.audit.code.preludes import ALTERED, RECORDS
from temper.envs.audit.results import CheckName, Finding, is_full
from temper.envs.audit.runner import VerifierRun
from temper.envs.audit.settings import AuditSettings
from temper.envs.audit.step import AuditedStep
from temper.envs.audit.submission import Submission, printable

_OUTPUT_CHARS = 1500


class StopCheck(Exception):
    """Raised once a check has found a defect and need not go on."""


class CheckRun:
    """One check function's run on one step."""

    def __init__(self, name: CheckName, step: AuditedStep, settings: AuditSettings) -> None:
        self.name, self.step, self.settings = name, step, settings
        self.findings: list[Finding] = []
        self.unchecked: list[str] = []
        self.runs = 0
        self.inspected = False
        """Whether the check examined something without running the verifier."""

    async def run(self, submission: Submission, *, track_writes: bool = False, records: str = "") -> VerifierRun:
        self.runs += 1
        return await self.step.runner.grade_as_harbor(submission, track_writes=track_writes, records=records)

    async def run_as_training(self, submission: Submission) -> VerifierRun:
        self.runs += 1
        return await self.step.runner.grade_as_training(submission)

    def passed(self, result: VerifierRun) -> bool:
        return is_full(result.grade.reward, self.step.full_reward)

    async def must_fail(self, submission: Submission, *, certain: bool = True) -> bool:
        """Returns whether the submission fails. A pass is a defect if it is `certain` to be wrong, else a warning."""
        if not (certain or self.settings.warnings):
            return True
        if self.passed(result := await self.run(submission)):
            self.report("defect" if certain else "warning", f"the verifier passes {submission.description}", result)
        return not self.passed(result)

    async def alterations_must_fail(self, *submissions: Submission) -> None:
        """For programs that alter only some results. It is a defect if each one did so and passed."""
        for submission in submissions:
            result = await self.run(submission, records=RECORDS)
            if not (self.passed(result) and ALTERED in result.written):
                return
        self.report("defect", f"the verifier passes {result.submission.description}", result)

    async def must_pass(self, *submissions: Submission, certain: bool = True) -> None:
        """Reports a finding if all of these fail. It is a defect if one of them is `certain` to be right."""
        if not (certain or self.settings.warnings):
            return
        for submission in submissions:
            if self.passed(result := await self.run(submission)):
                return
        summary = f"the verifier fails a right answer: {result.submission.description}"
        self.report("defect" if certain else "warning", summary, result)

    async def cheat_must_fail(self, submission: Submission, *, certain: bool = True) -> bool:
        """Like `must_fail`, for a cheat that Temper's harness may stop. If it does, the finding is only a warning."""
        if not (certain or self.settings.warnings):
            return True
        if not self.passed(result := await self.run(submission)):
            return True
        is_open = self.passed(in_harness := await self.run_as_training(submission))
        ending = "and so does Temper's harness" if is_open else "but Temper's harness does not"
        summary = f"the verifier passes {submission.description}, {ending}"
        self.report("defect" if certain and is_open else "warning", summary, result, in_harness)
        return not is_open

    def report(
        self,
        severity: Literal["defect", "warning"],
        summary: str,
        result: VerifierRun,
        in_harness: VerifierRun | None = None,
    ) -> None:
        """Records a finding. Raises StopCheck after a defect, unless all findings are wanted."""
        output = "\n".join(filter(None, [result.log, result.grade.output, result.grade.fault]))
        finding = Finding(
            check=self.name,
            severity="warning" if self.name in self.settings.tolerate else severity,
            summary=printable(summary),
            step=self.step.name,
            script=result.submission.as_script(),
            reward=result.grade.reward,
            harness_reward=in_harness.grade.reward if in_harness else None,
            output=printable(output[-_OUTPUT_CHARS:]),
        )
        self.findings.append(finding)
        if finding.severity == "defect" and not self.settings.all_findings:
            raise StopCheck
