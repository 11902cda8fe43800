"""`temper eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from temper.cli.env.shared import SandboxKeys, sandbox_settings
from temper.cli.options import (
    Concurrency,
    Device,
    Encoding,
    EngineDevices,
    EngineExperts,
    EngineTensor,
    IgnoreColumns,
    Json,
    Model,
    Precision,
    Tools,
)
from temper.cli.output import print_result, stdout_to_stderr
from temper.errors import InputError

_MAX_NEW_TOKENS = 256


def evaluate(
    model: Model,
    suites: Annotated[Path | None, Option(help="A TOML file of suites, a recipe or a run's folder.")] = None,
    only: Annotated[list[str] | None, Option(help="The name of one of --suites. May be repeated.")] = None,
    data: Annotated[str | None, Option(help="Rows with a prompt: a file, or a hub dataset.")] = None,
    reward: Annotated[str | None, Option(help="For --data: a built-in, file.py:name or a URL.")] = None,
    tasks: Annotated[Path | None, Option(help="A Harbor task, or a folder of them.")] = None,
    factory: Annotated[str | None, Option(help="A Python environment, as file.py:name.")] = None,
    chat: Annotated[bool, Option("--chat", help="Make text prompts user messages.")] = False,
    system_prompt: Annotated[str | None, Option(help="A system message for each conversation.")] = None,
    prompt_column: Annotated[str | None, Option(help="The column of prompts. By default, prompt.")] = None,
    answer_column: Annotated[str | None, Option(help="The column of answers. By default, answer.")] = None,
    ignore_columns: IgnoreColumns = None,
    encoding: Encoding = None,
    tool: Tools = None,
    sandbox: SandboxKeys = None,
    limit: Annotated[int | None, Option(min=1, help="Use only this many tasks of each suite.")] = None,
    samples: Annotated[int | None, Option(min=1, help="Episodes for each task. By default 1.")] = None,
    pass_at: Annotated[list[int] | None, Option(min=1, help="A k for pass@k. May be repeated.")] = None,
    success: Annotated[float | None, Option(help="The least reward that is a pass. By default 1.")] = None,
    effort: Annotated[list[str] | None, Option(help="low, high, max, all or none. May be repeated.")] = None,
    baseline: Annotated[str | None, Option(help="A model to compare with, on the same tasks and seeds.")] = None,
    floor: Annotated[float | None, Option(help="Fail below this score.")] = None,
    max_drop: Annotated[float | None, Option(help="Fail if more than this below the baseline.")] = None,
    metric: Annotated[str | None, Option(help="The score that must pass: mean_reward, or pass@K.")] = None,
    confident: Annotated[bool, Option("--confident", help="Judge the lower end of the interval.")] = False,
    max_excluded: Annotated[float | None, Option(help="The share of episodes that may get no reward.")] = None,
    max_overlap: Annotated[float | None, Option(help="The share of prompts that may be in training data.")] = None,
    no_gate: Annotated[bool, Option("--no-gate", help="Ignore the thresholds in --suites.")] = False,
    training_data: Annotated[
        list[Path] | None, Option(help="More data, tasks or runs to search for the prompts. May be repeated.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help=f"The most tokens in a reply. Without --suites, {_MAX_NEW_TOKENS} by default.")
    ] = None,
    max_turns: Annotated[int | None, Option(min=1, help="The most replies in an episode. By default 100.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. By default 1.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that hold this much.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many of the likeliest tokens; 0 is all.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same tokens. By default 0.")] = None,
    concurrency: Concurrency = 32,
    device: Device = "auto",
    precision: Precision = "bf16",
    engine_devices: EngineDevices = 1,
    expert_parallel: EngineExperts = None,
    tensor_parallel: EngineTensor = None,
    output: Annotated[Path | None, Option(help="A JSONL file for the episodes.")] = None,
    json: Json = False,
) -> None:
    """Measure a model on held-out tasks; status 1 if it misses a threshold."""
    env = _given(data=data, reward=reward, tasks=tasks, factory=factory, tools=tool or None, chat=chat or None)
    env |= _given(system_prompt=system_prompt, prompt_column=prompt_column, answer_column=answer_column)
    env |= _given(ignore_columns=ignore_columns or None, encoding=encoding)
    if sandbox:
        env["sandbox"] = sandbox_settings(sandbox).model_dump(mode="json", exclude_unset=True)
    if not (suites or data or tasks or factory):
        raise InputError("give --data and --reward, or --tasks, or --factory, or --suites")
    if suites and env:
        flag = next(iter(env)).replace("_", "-").replace("tools", "tool")
        raise InputError(f"--{flag} does not go with --suites, whose tables say how each is prompted and scored")
    thresholds = {"floor": floor, "max_drop": max_drop, "max_excluded": max_excluded, "max_overlap": max_overlap}
    settings: dict[str, Any] = thresholds if no_gate else _given(**thresholds)
    settings |= _given(limit=limit, samples=samples, pass_at=pass_at or None, success=success, effort=effort or None)
    settings |= _given(metric=metric, confident=confident or None, seed=seed)
    rollout = _given(max_new_tokens=max_new_tokens, max_turns=max_turns)
    rollout |= _given(temperature=temperature, top_p=top_p, top_k=top_k)

    from temper import api
    from temper.cli.eval_text import describe

    with stdout_to_stderr():
        report = api.evaluate(
            model,
            suites or env | {"rollout": {"max_new_tokens": _MAX_NEW_TOKENS}},
            rollout,
            baseline=baseline,
            only=only or (),
            training_data=training_data or (),
            concurrency=concurrency,
            device=device,
            precision="bf16" if precision is None else precision,
            engine_devices=1 if engine_devices is None else engine_devices,
            expert_parallel=expert_parallel,
            tensor_parallel=tensor_parallel,
            output=output,
            **settings,
        )
    print_result(asdict(report), describe(report), json)
    raise Exit(0 if report.passed else 1)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
