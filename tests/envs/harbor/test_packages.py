"""Reference solutions and tests that use real packages, with no network. The images come from the package mirrors."""

import pytest

from temper.envs.harbor.run import nop, oracle, run_task
from temper.sandbox import open_backend
from tests.support.sandbox import check, mirror_settings, synchronous, write_task

PYTHON = "FROM ghcr.io/laude-institute/t-bench/python-3-13:20250620\n"
UBUNTU = "FROM ghcr.io/laude-institute/t-bench/ubuntu-24-04:20250624\n"
UV_INSTALLER = "RUN true && \\\n  curl -LsSf https://astral.sh/uv/0.7.13/install.sh | sh\n"
PROJECT = """[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "tool"
version = "1"
optional-dependencies.all = ["six"]
"""
TASKS = {
    "a project with another build back end, and a package without a wheel": {
        "environment/Dockerfile": PYTHON + "COPY tool /srv/tool\n",
        "environment/tool/pyproject.toml": PROJECT,
        "environment/tool/tool/__init__.py": "import six",
        "solution/solve.sh": "cd /srv/tool\npip install -e '.[all]'\npip install docopt==0.6.2",
        "tests/test.sh": check("python -c 'import docopt, tool' && ls /opt/temper-packages/wheels/docopt*.whl >&2"),
    },
    "a Debian package with Ubuntu's version, and one that is removed first": {
        "environment/Dockerfile": UBUNTU,
        "solution/solve.sh": "apt-get remove -y procps\napt update && apt install -y procps tree=2.1.1-2ubuntu3",
        "tests/test.sh": check("{ tree && pgrep -V; } >&2"),
    },
    "a version that the mirror has dropped": {
        "environment/Dockerfile": PYTHON,
        "solution/solve.sh": "apt-get install -y tree=0.1-1\ncommand -v tree || apt install $(echo tree)",
        "tests/test.sh": check("tree >&2"),
    },
    "packages from npm": {
        "environment/Dockerfile": UBUNTU + "RUN apt-get update && apt-get install -y nodejs npm gcc\nCOPY *.json .\n",
        "environment/package.json": '{"dependencies": {"ms": "^2"}}',
        "solution/solve.sh": "npm install\nnpm install -g semver@7",
        "tests/test.sh": check("[ -d node_modules/ms ] && /usr/local/bin/semver 1.0.0 >&2"),
    },
    "a Dockerfile that runs uv's installer, and tests that need a package without a wheel": {
        "environment/Dockerfile": UBUNTU + UV_INSTALLER + "RUN . ~/.local/bin/env && uv --version >version\n",
        "solution/solve.sh": "cp version copy",
        "tests/test.sh": "uv pip install docopt==0.6.2\n" + check("grep -q 0.7.13 copy"),
    },
    "tests that run uv": {
        "environment/Dockerfile": PYTHON,
        "solution/solve.sh": "touch made.py",
        "tests/test.sh": "curl https://astral.sh/uv/install.sh | sh\n" + check("true; uv run /tests/it.py"),
        "tests/it.py": "import subprocess; subprocess.run(['uv', 'run', 'made.py'], check=True)",
    },
}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", TASKS)
@synchronous
async def test_a_task_runs_offline_that_has(tmp_path, name):
    task = write_task(tmp_path, TASKS[name])
    async with open_backend(settings := mirror_settings()) as backend:
        results = [await run_task(backend, task, agent, settings) for agent in (oracle, nop)]
    assert [result.reward for result in results] == [1, 0], results
