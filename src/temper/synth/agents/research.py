"""The research agent, which proposes a start state, steps and solutions, and the tests that a proposal must pass."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from temper.envs.excerpt import excerpt
from temper.files import replacing_folder
from temper.sandbox import BuildError, File, FileError, Image, ImageSpec, Sandbox, SandboxEnded
from temper.synth.agents import prompts
from temper.synth.agents.agent import SandboxAgent, WorkRejected, files_under, from_json, to_json
from temper.synth.agents.dictation import DictatingAgent, Question
from temper.synth.agents.team import AgentTeam
from temper.synth.candidate import Candidate, Dropped
from temper.synth.context import SynthContext
from temper.synth.folder import WORKDIR, write_files

MAX_STEPS = 20
_SOLVE_S = 300
_DISTINCTIVE_CHARS = 20

_Effect = dict[str, bytes | None] | str
"""The files that a solution wrote or removed or, if it failed, what it printed."""


class ProposedStep(NamedTuple):
    instruction: str
    solution: Mapping[str, bytes]


class Proposal(NamedTuple):
    environment: Mapping[str, bytes]
    steps: Sequence[ProposedStep]
    image: Image
    """The start state, built from `environment`."""


async def propose(
    team: AgentTeam, candidate: Candidate, base: Image, base_dockerfile: str, source: Mapping[str, bytes], request: str
) -> Proposal:
    """Runs the research agent in the image `base`, with the files of `source` to study. Raises Dropped."""
    context, dockerfile = team.context, f"{base_dockerfile}COPY app {WORKDIR}\n"

    async def accept(files: dict[str, bytes]) -> Proposal:
        environment, steps = _environment(files, dockerfile), _steps(files, team.config.min_steps)
        _refuse_leaks(environment, steps)
        image = await _build(context, environment, candidate.folder / "context")
        await _try_solutions(context, image, steps)
        candidate.save("proposal", to_json(files))
        return Proposal(environment, steps, image)

    try:
        if saved := candidate.load("proposal"):
            return await accept(from_json(saved))
        async with context.sandbox(base) as sandbox:
            upload = {f"/source/{path}": File(data) for path, data in source.items()}
            await sandbox.upload(upload | {"/task/environment/app": File(mode=0o755, kind="folder")})
            return await _agent(team, candidate, sandbox, dockerfile).deliver(request, "/task", accept)
    except (WorkRejected, SandboxEnded) as error:
        raise Dropped("no runnable proposal", str(error)) from None


def _agent(team: AgentTeam, candidate: Candidate, sandbox: Sandbox, dockerfile: str) -> SandboxAgent:
    if team.config.tools:
        system = prompts.RESEARCH.format(min_steps=team.config.min_steps, dockerfile=dockerfile)
        return SandboxAgent(team, "research", candidate, sandbox, system)
    source = "input.txt"
    questions = [Question(prompts.ASK_INPUT, f"/task/environment/app/{source}")]
    for number in range(1, team.config.min_steps + 1):
        result = f"result{number}.txt"
        for text, name in ((prompts.ASK_INSTRUCTION, "instruction.md"), (prompts.ASK_SOLUTION, "solve.sh")):
            questions.append(Question(text.format(source=source, result=result), f"/task/steps/{number}/{name}"))
        source = result
    return DictatingAgent(team, "research", candidate, sandbox, prompts.BRIEF_RESEARCH, questions)


def _under(files: Mapping[str, bytes], prefix: str) -> dict[str, bytes]:
    return {path.removeprefix(prefix): data for path, data in files.items() if path.startswith(prefix)}


def _environment(files: Mapping[str, bytes], dockerfile: str) -> dict[str, bytes]:
    if not (environment := _under(files, "environment/")):
        raise WorkRejected("/task/environment/app holds no files.")
    if any(path.startswith(("docker-compose.y", "Dockerfile/")) for path in environment):
        raise WorkRejected("The environment must be one container, built from a file named Dockerfile.")
    return {"Dockerfile": dockerfile.encode()} | environment


def _steps(files: Mapping[str, bytes], min_steps: int) -> list[ProposedStep]:
    count = len({path.partition("/")[0] for path in _under(files, "steps/") if "/" in path})
    if not min_steps <= count <= MAX_STEPS:
        raise WorkRejected(f"/task/steps has {count} steps, and needs {min_steps} to {MAX_STEPS}.")
    return [_step(number, _under(files, f"steps/{number}/")) for number in range(1, count + 1)]


def _step(number: int, files: dict[str, bytes]) -> ProposedStep:
    for name in ("instruction.md", "solve.sh"):
        if not files.get(name, b"").strip():
            raise WorkRejected(f"/task/steps/{number}/{name} is missing or empty.")
    if not files["solve.sh"].startswith(b"#!"):
        files["solve.sh"] = b"#!/bin/bash\n" + files["solve.sh"]
    return ProposedStep(files.pop("instruction.md").decode(errors="replace").strip() + "\n", files)


def _refuse_leaks(environment: Mapping[str, bytes], steps: Sequence[ProposedStep]) -> None:
    """A solution must not be in the start state or an instruction, which the verifier agent and solvers read."""
    places = {f"/task/environment/{path}": data for path, data in environment.items()}
    places |= {f"the instruction of step {number}": step.instruction.encode() for number, step in enumerate(steps, 1)}
    for number, step in enumerate(steps, 1):
        lines = [line.strip() for data in step.solution.values() for line in data.splitlines()]
        distinctive = [line for line in lines if len(line) >= _DISTINCTIVE_CHARS and not line.startswith(b"#")]
        for place, data in places.items():
            if distinctive and all(line in data for line in distinctive):
                raise WorkRejected(f"The solution of step {number} is given away in {place}.")


async def _build(context: SynthContext, environment: Mapping[str, bytes], folder: Path) -> Image:
    with replacing_folder(folder) as new:
        write_files(environment, new)
    try:
        image = await context.backend.build(ImageSpec(environment["Dockerfile"].decode(errors="replace"), folder))
    except BuildError as error:
        raise WorkRejected(f"The environment does not build: {excerpt(str(error), 2000)}") from None
    if image.workdir != WORKDIR:
        raise WorkRejected(f"The Dockerfile must end in WORKDIR {WORKDIR}.")
    return image


async def _try_solutions(context: SynthContext, image: Image, steps: Sequence[ProposedStep]) -> None:
    """Checks that the solutions work, that each needs the one before, and that they need the start state."""
    effects = await _effects(context, image, steps)
    for number, effect in enumerate(effects, 1):
        if isinstance(effect, str):
            raise WorkRejected(f"solve.sh of step {number} failed: {effect}")
        if not effect:
            raise WorkRejected(f"solve.sh of step {number} changes no file in {WORKDIR}.")
    if await _effects(context, image, steps, emptied=True) == effects:
        raise WorkRejected(f"There is no hidden state: the scripts give the same results in an empty {WORKDIR}.")
    for index in range(1, len(steps)):
        if (await _effects(context, image, [*steps[: index - 1], steps[index]]))[-1] == effects[index]:
            raise WorkRejected(f"Step {index + 1} does not depend on step {index}: its result is the same without it.")


async def _effects(
    context: SynthContext, image: Image, steps: Sequence[ProposedStep], *, emptied: bool = False
) -> list[_Effect]:
    """Runs the solutions in turn, up to the first that fails."""
    effects: list[_Effect] = []
    async with context.sandbox(image) as sandbox:
        try:
            if emptied:
                await sandbox.run_apart(f"find {WORKDIR} -mindepth 1 -delete")
            for step in steps:
                effects.append(await _effect(sandbox, step))
                if isinstance(effects[-1], str):
                    break
        except (SandboxEnded, FileError) as error:
            effects.append(str(error))
    return effects


async def _effect(sandbox: Sandbox, step: ProposedStep) -> _Effect:
    before = await files_under(sandbox, WORKDIR)
    await sandbox.upload({f"/solution/{path}": File(data, 0o755) for path, data in step.solution.items()})
    result = await sandbox.run_apart("/solution/solve.sh && rm -rf /solution", _SOLVE_S)
    if result.exit_code:
        return f"status {result.exit_code}\n{excerpt(result.output, 2000)}"
    after = await files_under(sandbox, WORKDIR)
    return {path: after.get(path) for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
