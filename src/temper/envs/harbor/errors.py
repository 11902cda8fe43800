"""The failure that is never a reward."""

from temper.sandbox import SandboxError


class HarnessError(SandboxError):
    """The task could not be set up or graded, and the agent is not to blame."""


class NoReward(HarnessError):
    """The verifier ended without writing a reward, also when it had nobody's work to grade."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output
