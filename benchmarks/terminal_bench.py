"""The share of Terminal-Bench's light tasks that run unedited: the reference solution earns 1, and doing nothing 0.

FOLDER holds tasks in Harbor's format; `harbor task migrate` converts Terminal-Bench 1. The rule for a light task reads
only the task's text, and does not ask whether Temper accepts it. A task is light unless one of these holds:

- its category or a tag has "security" in it, or its name is in SECURITY;
- it starts from an image other than Debian, Ubuntu, Python or Terminal-Bench's own two;
- a Dockerfile or a script uses the network for anything but Debian's, PyPI's or npm's packages and uv (DOWNLOADS);
- a Dockerfile or a script names one of the large packages in HEAVY;
- its author gives the agent more than an hour.

Light tasks are taken in the order of their names' SHA-256. Each result is added to the file `--results` when it is
known, and a task that is there already is not run again. `ratio` is the share over the target of 90%.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import hashlib
import json
import re
import sys
import tomllib
from pathlib import Path

from temper.cli.env.shared import sandbox_settings
from temper.envs.harbor.run import Agent, TaskResult, nop, oracle, run_task
from temper.envs.harbor.task import Task
from temper.errors import InputError
from temper.sandbox import SandboxSettings, open_backend

TARGET = 0.9
SECURITY = re.compile(r"crack|crypt|exploit|vulnerab|inject|intrusion|password|hack|secur|sensitive|secret|attack")
BASE = re.compile(r"(?m)^\s*(?:FROM\s+(?:--\S+\s+)?|image:\s*)([\w./-]+[:/]\S+)")
LIGHT_BASE = re.compile(r"(debian|ubuntu|python):(?!.*alpine)|.*/t-bench/(python|ubuntu)-")
DOWNLOADS = re.compile(
    r"\b(curl|wget|git clone|install|urlretrieve|urlopen|requests\.get|ADD|\w*URL)\b[^\n]*"
    r"https?://(?!astral\.sh|localhost|127\.|0\.0\.0\.0|deb\.debian\.org)[\w-]+\.\w"
    r"|from_pretrained|load_dataset|huggingface|snapshot_download|nltk\.download|\bfetch_\w+\("
    r"|s3://|yt-dlp|apt-get source|getaddrinfo"
    r"|install\.packages|\b(conda|mamba|opam|cargo|rustup|gem|mvn|gradle|cpanm?) \w|\bgo (get|mod|install)\b"
)
HEAVY = re.compile(
    r"\b(torch|tensorflow|jax|transformers|mteb|mlflow|pyspark|pystan|qemu|texlive|r-base|(open|default-)jdk|llvm|clang"
    r"|opencv|tesseract|ffmpeg|libreoffice|chromium|playwright|xfce4|coq|ghc|emboss|rdkit|rustc|golang)\b"
)


def why_not_light(task: Path) -> str | None:
    config = tomllib.loads((task / "task.toml").read_text())
    metadata = config.get("metadata", {})
    if "security" in f"{metadata.get('category')} {metadata.get('tags')}".lower() or SECURITY.search(task.name):
        return "security"
    if config.get("agent", {}).get("timeout_sec", 0) > 3600:
        return "long"
    patterns = ("environment/**/*Dockerfile*", "environment/docker-compose.y*ml", "**/*.sh", "tests/*.py")
    files = sorted({path for pattern in patterns for path in task.glob(pattern) if path.is_file()})
    text = "\n".join(path.read_text(errors="replace") for path in files)
    text = re.sub(r"(?m)^\s*#.*", "", text).replace("\\\n", " ")
    if not all(map(LIGHT_BASE.match, BASE.findall(text))):
        return "another base"
    return "downloads" if DOWNLOADS.search(text) else "heavy" if HEAVY.search(text) else None


async def measure(
    tasks: list[Path], settings: SandboxSettings, results: Path, timeout_s: float | None = None, concurrency: int = 1
) -> None:
    async def attempt(task: Path | Task, agent: Agent) -> TaskResult:
        try:
            return await asyncio.wait_for(run_task(backend, task, agent, settings), timeout_s)
        except TimeoutError:
            return TaskResult(task.name, error=f"it was stopped after {timeout_s:g} s")

    async def work() -> None:
        for folder in left:
            task: Path | Task = folder
            with contextlib.suppress(InputError):  # The run reports it.
                task = Task.load(folder)
            solved = await attempt(task, oracle)
            idle = await attempt(task, nop) if solved.reward == 1 else None
            row = {
                "task": folder.name,
                "right": idle is not None and idle.reward == 0,
                "oracle": dataclasses.asdict(solved),
                "nop": idle and dataclasses.asdict(idle),
            }
            with results.open("a") as file:
                file.write(json.dumps(row) + "\n")
            print(f"{folder.name}: oracle {solved.reward}, nop {idle and idle.reward}", file=sys.stderr, flush=True)

    left = iter(tasks)
    async with open_backend(settings) as backend:
        await asyncio.gather(*(work() for _ in range(concurrency)))


def read_results(results: Path) -> dict[str, bool]:
    rows = map(json.loads, results.read_text().splitlines()) if results.exists() else ()
    return {row["task"]: row["right"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--names", default="*", help="a pattern for the tasks' names, such as '[m-z]*'")
    parser.add_argument("--count", type=int, default=40, help="how many light tasks to run")
    parser.add_argument("--timeout", type=float, help="seconds for one run with its build; a slower task is wrong")
    parser.add_argument("--concurrency", type=int, default=1, help="how many tasks run at once")
    parser.add_argument("--results", type=Path, default=Path("terminal_bench.jsonl"))
    parser.add_argument("--sandbox", action="append", metavar="KEY=VALUE", help="a sandbox setting")
    parser.add_argument("--list", action="store_true", help="only say which tasks are light")
    arguments = parser.parse_args()

    tasks = [path.parent for path in arguments.folder.glob(f"{arguments.names}/task.toml")]
    tasks.sort(key=lambda task: hashlib.sha256(task.name.encode()).digest())
    reasons = {task: why_not_light(task) for task in tasks}
    light = [task for task in tasks if reasons[task] is None]
    if arguments.list or not light:
        print(json.dumps({task.name: reason or "light" for task, reason in reasons.items()}, indent=1))
        return
    chosen, done = light[: arguments.count], read_results(arguments.results)
    left = [task for task in chosen if task.name not in done]
    settings = sandbox_settings(arguments.sandbox)
    asyncio.run(measure(left, settings, arguments.results, arguments.timeout, arguments.concurrency))
    done = read_results(arguments.results)
    wrong = [task.name for task in chosen if not done[task.name]]
    share = 1 - len(wrong) / len(chosen)
    counts = {"tasks": len(tasks), "light": len(light), "run": len(chosen), "right": len(chosen) - len(wrong)}
    print(json.dumps({**counts, "share": round(share, 3), "ratio": round(share / TARGET, 3), "wrong": wrong}))


if __name__ == "__main__":
    main()
