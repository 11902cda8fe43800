"""Writes demonstrations.jsonl: the fixes of a few training tasks, each as one call of the edit tool.

Usage: python make_data.py, once `temper env synth` has filled the folder `tasks` beside this file.
"""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path

from temper.envs.config import EnvConfig
from temper.envs.load import open_env
from temper.messages import Reply, ToolCall

HERE = Path(__file__).parent
DEMONSTRATIONS = 24


def one_line_fix(task: Path) -> ToolCall | None:
    """The reference solution as an edit, if it changes one line whose text occurs only once."""
    (fixed,) = (task / "solution/fixed").rglob("*.py")
    path = fixed.relative_to(task / "solution/fixed")
    before, after = (task / "environment/repo" / path).read_text(), fixed.read_text()
    lines = zip(before.splitlines(), after.splitlines(), strict=False)
    changes = [(old.strip(), new.strip()) for old, new in lines if old != new]
    if len(changes) != 1 or before.count(changes[0][0]) != 1:
        return None
    return ToolCall("call_0", "edit_file", {"path": str(path), "old": changes[0][0], "new": changes[0][1]})


async def demonstrate(task: Path, call: ToolCall) -> dict:
    """Plays the call through the environment that training uses, so that the two look alike."""
    async with open_env(EnvConfig(tasks=task, tools=["edit_file"]), training=False) as (tasks, _):
        environment = tasks.environment(0, seed=0)
        messages = [*await environment.reset(), {"role": "assistant", "tool_calls": [asdict(call)]}]
        await environment.step(Reply("", tool_calls=(call,)))
        assert (await environment.score()).reward == 1, task
        await environment.close()
        return {"messages": messages, "tools": tasks.tools}


def main() -> None:
    tasks = sorted((HERE / "tasks/train").iterdir(), key=lambda task: task.name[-12:])  # A name ends in a hash.
    fixes = [(task, call) for task in tasks if (call := one_line_fix(task))][:DEMONSTRATIONS]
    rows = [asyncio.run(demonstrate(task, call)) for task, call in fixes]
    (HERE / "demonstrations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
