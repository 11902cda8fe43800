"""An agent for models that cannot call tools. It asks for one file or script at a time, and does the rest itself."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from temper.sandbox import Sandbox
from temper.synth.agents.agent import SandboxAgent, ToolUse, use_tool
from temper.synth.agents.team import AgentTeam, ContextFull
from temper.synth.candidate import Candidate
from temper.synth.folder import WORKDIR

_SHOW_FILES = f"find {WORKDIR} -type f | sort | head -n 10 | xargs -r -d '\\n' head -v -c 600"


class Question(NamedTuple):
    text: str
    path: str = ""
    """The file that gets the answer. If there is none, the answer is run as a script."""


class DictatingAgent(SandboxAgent):
    def __init__(
        self,
        team: AgentTeam,
        role: str,
        candidate: Candidate,
        sandbox: Sandbox,
        system: str,
        questions: Sequence[Question],
    ) -> None:
        super().__init__(team, role, candidate, sandbox, system)
        self._questions = questions

    async def work(self, request: str) -> list[ToolUse]:
        """Shows the start of each file in the working folder, and asks every question once. Raises SandboxEnded."""
        shown = (await self._sandbox.run_apart(_SHOW_FILES)).output.strip()
        actions, opening = [], [request, *[f"These are the files:\n\n{shown}"] * bool(shown)]
        for question in self._questions:
            self._tell("\n\n".join([*opening, question.text]))
            try:
                reply = await self._team.ask(self._role, self._candidate, self._messages)
            except ContextFull:
                break
            is_prose = question.path.endswith(".md")
            answer, opening = (reply.content if is_prose else code_in(reply.content)).strip() + "\n", []
            self._messages.append({"role": "assistant", "content": reply.content})
            if question.path:
                actions.append(await use_tool(self._sandbox, "write_file", {"path": question.path, "content": answer}))
            else:
                actions.append(await use_tool(self._sandbox, "shell", {"command": f"cd {WORKDIR}\n{answer}"}))
        return actions


def code_in(reply: str) -> str:
    """The first fenced block or, where the whole reply is one quoted line, that line. Otherwise all of the reply."""
    block = re.search(r"(?ms)^```\w*\n(?P<code>.*?)(?:^```|\Z)", reply)
    found = block or re.fullmatch(r"""(`+|["'])(?P<code>.+?)\1""", reply.strip())
    return found["code"] if found else reply
