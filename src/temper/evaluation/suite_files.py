"""Loading suites from a TOML file of suites, or from the held-out sets of a recipe or a run."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from temper.data.hub_name import HubName
from temper.errors import InputError
from temper.evaluation.held_out import eval_rollout
from temper.evaluation.suite import Suite
from temper.recipe.load import load_stages, read_toml
from temper.recipe.monitoring import EvalConfig
from temper.recipe.stages import merged_tables
from temper.rollout.config import RolloutConfig
from temper.settings import explain, validated, with_lower_keys
from temper.spelling import did_you_mean
from temper.storage.record import read_record, runs_in

MAX_SUITES = 1000
_FOR_TRAINING = ("weight", "teacher")
_HELD_OUT = ("eval_data", "eval_tasks", "factory", "factory_options", "reward", "reward_options", "agent")

Table = Mapping[str, Any]

log = logging.getLogger("temper")


def make_suite(*tables: Table, folder: Path = Path()) -> Suite:
    """Merge the tables into one suite. A later table overrides an earlier one key by key. Raises InputError."""
    merged: dict[str, Any] = {}
    for table in tables:
        if not isinstance(rollout := table.get("rollout", {}), Mapping):
            raise InputError("rollout must be a table, as in rollout.max_new_tokens = 256")
        merged = {**merged, **table, "rollout": merged_tables(merged.get("rollout", {}), dict(rollout))}
    try:
        return Suite.model_validate(merged, context={"folder": folder})
    except ValidationError as error:
        raise InputError(explain(error, Suite)) from None


def load_suites(path: Path, overrides: Table, only: Sequence[str] = ()) -> tuple[list[Suite], list[Path]]:
    """Return the suites, with `overrides` applied to each, and the training data that the file names."""
    shared: dict[str, Any] = {}
    if path.is_dir():
        tables = _held_out_sets(path, {run.name: read_record(run)["recipe"] for run in runs_in(path) or [path]})
    elif "suite" in (document := read_toml(path)):
        tables, shared = (with_lower_keys(part, [Suite], str(path)) for part in (document.pop("suite"), document))
        tables = [tables] if isinstance(tables, dict) else tables
    elif document.keys() & {"model", "env", "stage"}:
        recipes = {name: recipe.model_dump(mode="json") for name, recipe in load_stages(path).items()}
        tables = _held_out_sets(path, recipes)
    else:
        raise InputError(f"{path} has no [[suite]] table, and is not a recipe")
    if not (isinstance(tables, list) and 0 < len(tables) <= MAX_SUITES and all(type(one) is dict for one in tables)):
        raise InputError(f"{path}: `suite` must be 1 to {MAX_SUITES:,} tables, each under [[suite]]")
    training_data = _paths(path, shared.pop("training_data", []))
    suites = []
    for name, table in _chosen(path, [(str(Suite.name_of({**shared, **one})), one) for one in tables], only):
        try:
            suites.append(make_suite(shared, table, overrides, folder=path.parent))
        except InputError as error:
            raise InputError(f'{path}: suite "{name}": {error}') from None
    return suites, training_data


def _chosen(path: Path, named: list[tuple[str, Table]], only: Sequence[str]) -> list[tuple[str, Table]]:
    names = Counter(name for name, _ in named)
    name, uses = names.most_common(1)[0]
    if uses > 1:
        raise InputError(f'{path}: {uses} suites are called "{name}"; give each a `name` of its own')
    for name in only:
        if name not in names:
            raise InputError(f'{path} has no suite "{name}", only {", ".join(names)}.{did_you_mean(name, names)}')
    return [(name, table) for name, table in named if name in only or not only]


def _paths(file: Path, given: Any) -> list[Path]:
    given = [given] if isinstance(given, str) else given
    if not (isinstance(given, list) and all(isinstance(one, str) for one in given)):
        raise InputError(f"{file}: training_data must be a path or a list of paths")
    return [one if HubName.of(one, file.parent) else file.parent / one.expanduser() for one in map(Path, given)]


def _held_out_sets(path: Path, recipes: Mapping[str, Table]) -> list[Table]:
    """A set that several stages share becomes one suite, with the settings of the last of those stages."""
    tables: dict[str, Table] = {}
    skipped = []
    for stage, recipe in recipes.items():
        training = validated(RolloutConfig, **recipe.get("rollout", {}))
        config = validated(EvalConfig, **recipe.get("eval", {}))
        settings = {"seed": recipe.get("seed", 0), "samples": config.samples, "effort": list(training.effort)}
        settings["rollout"] = eval_rollout(training, config).model_dump()
        settings |= {"pass_at": config.pass_at, "success": config.success}
        for env in recipe["env"]:
            name = str(Suite.name_of(env))
            if not _can_be_evaluated(env):
                skipped.append(name)
                continue
            if name in tables and any(tables[name].get(key) != env.get(key) for key in _HELD_OUT):
                name = f"{stage}/{name}"
            # A run records every default, and an earlier release's would be refused where it has no effect.
            unused = _FOR_TRAINING if _may_use_sandbox(env) else (*_FOR_TRAINING, "sandbox")
            table = {key: value for key, value in env.items() if key not in unused}
            tables[name] = table | {"name": name} | settings
    if not tables:
        raise InputError(f"{path}: no environment has both a reward and held-out tasks (`eval_data` or `eval_tasks`)")
    if left_out := [name for name in dict.fromkeys(skipped) if name not in tables]:
        log.warning("Left out for lack of held-out tasks or a reward: %s", ", ".join(left_out))
    return list(tables.values())


def _may_use_sandbox(env: Table) -> bool:
    if (agent := env.get("agent")) and not env.get("factory"):
        return bool((agent.get("command") or agent.get("program")) and agent.get("sandboxed", True))
    return not env.get("data") or any(map(env.get, ("tools", "mcp", "factory")))


def _can_be_evaluated(env: Table) -> bool:
    if env.get("data"):
        return bool(env.get("eval_data") and (env.get("reward") or env.get("factory") or env.get("agent")))
    return bool(env.get("eval_tasks") or (env.get("factory") and env.get("num_eval_tasks", 1)))
