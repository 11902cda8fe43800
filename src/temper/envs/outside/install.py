"""The layers that hold an outside environment and its virtual environment."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from functools import partial

from temper.envs.agents.install import LEFT_OUT, WHICH_PYTHON, venv_script
from temper.envs.outside_config import OutsideConfig
from temper.errors import InputError
from temper.inputs import fixed
from temper.sandbox import Addition, FileError, Files
from temper.sandbox.files import read_tree

ROOT = "/opt/temper-outside"
SOURCE, VENV = f"{ROOT}/source", f"{ROOT}/venv"
PYTHON = f"{VENV}/bin/python"

WITH_LOAD_ENVIRONMENT = "verifiers<0.4"
"""Later releases run only tasksets, but most environments that have `load_environment` do not say so."""
TESTED_VERIFIERS = "verifiers<=0.4.0"
"""Temper replaces private parts of verifiers, which any release may change. A version in `packages` overrides this."""

# Both frameworks' environments are uv projects, and may name their sources in a way that pip does not read.
_SCRIPT = """
{make_venv}
echo {constraint} >constraints.txt
install() {{
    bin/uv pip install --quiet --no-cache --no-python-downloads --link-mode copy --python {python} \\
        --constraints constraints.txt -- "$@"
}}
wanted=({packages})
(( ! ${{#wanted[@]}} )) || install "${{wanted[@]}}"
{python} -c 'import importlib.util as u; exit(not u.find_spec("{framework}"))' || install {framework}
{python} -c '{warm_up}' >/dev/null 2>&1 || true
"""
_WARM_UP = {
    "verifiers": "import verifiers.v1, mcp.server, uvicorn; verifiers.Environment",
    "openenv": "import openenv.core.env_server.http_server, starlette.testclient",
}
"""Importing compiles the modules into the layer, which each start would otherwise do again."""


_LOADER, _TASKSET = b"def load_environment", b"verifiers.v1"
_VERSION_OF_VERIFIERS = re.compile(r"(?i)verifiers(\[.*\])?\s*[<=>~@]")


def additions(config: OutsideConfig) -> list[Addition]:
    """Only a project's files go into the first, so that other code can change without an install. Raises InputError."""
    files = fixed((config.FRAMEWORK, config.path), partial(_read, config)) if config.path else {}
    folder, packages = f"{SOURCE}/{folder_name(config)}", list(config.packages)
    if is_project := any(f"{folder}/{name}" in files for name in ("pyproject.toml", "setup.py")):
        packages.append(folder)
    sources = b"".join(file.data for path, file in files.items() if path.endswith(".py"))
    if config.FRAMEWORK == "verifiers" and _LOADER in sources and _TASKSET not in sources:
        packages.append(WITH_LOAD_ENVIRONMENT)
    script = _SCRIPT.format(
        make_venv=venv_script(["uv"]),
        python=PYTHON,
        constraint=shlex.quote("" if any(map(_VERSION_OF_VERIFIERS.match, config.packages)) else TESTED_VERIFIERS),
        packages=shlex.join(packages),
        framework=config.FRAMEWORK,
        warm_up=_WARM_UP[config.FRAMEWORK],
    )
    label = f"installing the `{config.FRAMEWORK}` environment"
    return [
        Addition(VENV, label, script, files if is_project else {}, WHICH_PYTHON),
        Addition(SOURCE, label, "true", files),
    ]


def script_packages(packages: Sequence[str]) -> Addition:
    """A virtual environment for a script that a task runs in its runtime."""
    script = venv_script(packages)
    folder = f"/opt/temper-script-{hashlib.sha256(script.encode()).hexdigest()[:16]}"
    return Addition(folder, f"installing {', '.join(packages)} for a task's script", script, probe=WHICH_PYTHON)


def folder_name(config: OutsideConfig) -> str:
    """Its folder under SOURCE. A folder keeps its name, by which its modules may import each other."""
    return config.path.name.removesuffix(".py") if config.path else ""


def _read(config: OutsideConfig) -> Files:
    path, target = config.path, f"{SOURCE}/{folder_name(config)}"
    assert path is not None
    if not path.exists():
        raise InputError(f"`{config.FRAMEWORK}.path`: there is no {path}")
    try:
        target = target if path.is_dir() else f"{target}/{path.name}"
        return read_tree(path, target, lambda inner: not LEFT_OUT.isdisjoint(inner.relative_to(path).parts))
    except FileError as error:
        raise InputError(f"`{config.FRAMEWORK}.path`: {error}") from None
