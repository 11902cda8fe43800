"""A recipe's `[[stage]]` tables. Each is a recipe that inherits the keys at the top of the file."""

import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from temper.envs.config import EnvConfig
from temper.errors import InputError
from temper.spelling import did_you_mean

FOLDER = "stages"
MAX_STAGES = 100
_NAME = re.compile(r"[A-Za-z][\w-]{0,63}", re.ASCII)

Table = dict[str, Any]


def stage_folder(out: Path, name: str) -> Path:
    return out / FOLDER / name


def named_stages(tables: Any) -> dict[str, Table]:
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError("stages are written as [[stage]] tables")
    if len(tables) > MAX_STAGES:
        raise InputError(f"there are {len(tables)} stages; the limit is {MAX_STAGES}")
    stages: dict[str, Table] = {}
    for number, table in enumerate(tables, 1):
        if not isinstance(name := table.pop("name", None), str) or not _NAME.fullmatch(name):
            raise InputError(f"stage {number} needs a `name`: a letter, and then letters, digits, - and _")
        if name.lower() in map(str.lower, stages):
            raise InputError(f'two stages are called "{name}"')
        stages[name] = table
    return stages


def merged_stage(shared: Table, stage: Table, previous: str | None) -> Table:
    """Tables merge key by key, but a different algorithm inherits none. The default model is the previous stage's."""
    shared = deepcopy(shared) | ({} if previous is None else {"model": previous})
    drop_other_length(shared, stage)
    top, inner = shared.get("algorithm"), stage.get("algorithm")
    if isinstance(top, dict) and isinstance(inner, dict) and "name" in top:
        shared["algorithm"] = top if inner.get("name", top["name"]) == top["name"] else {}
    table = merged_tables(shared, {key: value for key, value in stage.items() if key != "env"})
    if "env" in stage:
        known = {EnvConfig.name_of(env): env for env in _listed(shared.get("env", [])) if isinstance(env, dict)}
        table["env"] = [_merged_env(env, known) for env in _listed(stage["env"])]
    return table


def drop_other_length(table: Table, given: Collection[str]) -> None:
    """A length that is given on top of a table replaces the table's own, in `steps` or in `epochs`."""
    if "steps" in given or "epochs" in given:
        table.pop("steps", None)
        table.pop("epochs", None)


def link_stages(table: Table, earlier: Mapping[str, Path], names: Mapping[str, object]) -> None:
    """Replace the name of an earlier stage with the path of its output. `earlier` has those stages' folders."""
    for holder, key in model_keys(table):
        if isinstance(name := holder.get(key), str) and name in names:
            if name not in earlier:
                raise InputError(f'{key} is the stage "{name}", which does not come before this one')
            holder[key] = str(earlier[name] if key == "pretrain_on" else earlier[name] / "final")


def model_keys(table: Table) -> list[tuple[Table, str]]:
    """Each key that may name another run's output, with the table that holds it."""
    places = [(table, "model"), (table.get("algorithm"), "reference"), (table.get("critic"), "pretrain_on")]
    places += [(env, "teacher") for env in _listed(table.get("env", []))]
    return [(holder, key) for holder, key in places if isinstance(holder, dict)]


def _merged_env(env: Any, known: Mapping[str, Table]) -> Any:
    if isinstance(env, str):
        if env not in known:
            raise InputError(f'no [[env]] at the top of the file is called "{env}".{did_you_mean(env, known)}')
        return known[env]
    name = env.get("name") if isinstance(env, dict) else None
    return merged_tables(known[name], env) if isinstance(name, str) and name in known else deepcopy(env)


def merged_tables(under: Table, over: Table) -> Table:
    both = {key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict)}
    return under | {
        key: merged_tables(under[key], value) if key in both else deepcopy(value) for key, value in over.items()
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
