"""`temper train` and `temper export`."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from temper.cli.options import Json, Output
from temper.cli.output import print_result, say, stdout_to_stderr
from temper.errors import InputError


def train(
    recipe: Annotated[Path, Argument(help="A TOML file.")],
    out: Annotated[Path | None, Option(help="The run's folder. Giving it again resumes the run.")] = None,
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="As in rollout.top_p=0.9")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check every row, and show a prompt, a scored rollout and the memory needed.")
    ] = False,
    json: Json = False,
) -> None:
    """Train a model as a recipe says."""
    if dry_run:
        raise Exit(0 if _rehearse(recipe, overrides or [], json) else 1)
    if out is None:
        raise InputError("give --out DIR for the run's folder, or --dry-run")

    from temper import api
    from temper.cli.display import closing_words, display

    with stdout_to_stderr(), display() as listener:
        try:
            result = api.train(recipe, out, overrides or (), listener=listener)
        except KeyboardInterrupt:
            say("Interrupted. The same command resumes the run.")
            raise
    print_result(asdict(result), closing_words(result), json)


def _rehearse(recipe: Path, overrides: list[str], as_json: bool) -> bool:
    from temper import api
    from temper.cli.dry_run_text import describe

    with stdout_to_stderr():
        result = api.dry_run(recipe, overrides)
    print_result(asdict(result), describe(result), as_json)
    return result.ok


class Format(StrEnum):
    atif = "atif"
    messages = "messages"


def export(
    episodes: Annotated[Path, Argument(help="A run's folder, or a file of stored episodes.")],
    output: Output,
    format: Annotated[Format, Option(help="Harbor's trajectories, or chat rows for SFT.")] = Format.atif,
    min_reward: Annotated[float | None, Option(help="Only successful episodes, with at least this reward.")] = None,
    json: Json = False,
) -> None:
    """Write stored episodes in another format, one on each line."""
    from temper import api

    count = api.export(episodes, output, format=format.value, min_reward=min_reward)
    print_result({"episodes": count}, f"Wrote {count:,} episodes to {output}", json)
