import shutil

import pytest

from temper.envs.harbor.installs import Install, Script
from temper.envs.harbor.task import Task, find_tasks
from temper.errors import InputError
from tests.support.sandbox import write_task


def test_tasks_are_found_in_order_and_broken_ones_too(tmp_path):
    write_task(tmp_path / "b")
    write_task(tmp_path / "a", {"task.toml": None})
    (tmp_path / "notes").mkdir()
    assert find_tasks(tmp_path) == [tmp_path / "a", tmp_path / "b"]
    assert find_tasks(tmp_path / "b") == [tmp_path / "b"]
    for path in ("notes", "absent", "b/task.toml"):
        with pytest.raises(InputError, match=path):
            find_tasks(tmp_path / path)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"tests/test.sh": None}, "tests/test.sh is missing"),
        ({"instruction.md": None}, "instruction.md is missing"),
        ({"instruction.md": "# canary\n"}, "instruction.md is empty"),
        ({"environment/Dockerfile": None}, "Dockerfile is missing"),
        ({"task.toml": "[agent"}, "task.toml"),
        ({"task.toml": "agent.timeout_sec = 'long'"}, "agent.timeout_sec"),
        ({"task.toml": "environment.mcp_servers = [{name = 'a', transport = 'stdio'}]"}, "needs a `command`"),
        ({"task.toml": "environment.mcp_servers = [{name = 'a', url = 'https://a.test'}]"}, "task's own services"),
        ({"trajectory.json": '{"steps": [{"source": "user", "message": [{}]}]}'}, "trajectory.json.*only text"),
        ({"trajectory.json": "{"}, "trajectory.json"),
        ({"task.toml": "verifier.environment = {}", "tests/docker-compose.yaml": ""}, "services of its own"),
        ({"task.toml": "environment.gpus = 1"}, "GPU"),
        ({"task.toml": "environment.os = 'windows'"}, "windows"),
        ({"task.toml": "verifier.env.KEY = '${API_KEY}'"}, "no host variable"),
        ({"task.toml": "artifacts = [{source = '/a', service = 'db'}]"}, "'db', which no Compose file defines"),
        ({"task.toml": "steps = [{name = '../x'}]"}, "steps.0.name"),
        ({"task.toml": "steps = [{name = 'x'}]"}, "steps/x/instruction.md is missing"),
    ],
)
def test_a_task_is_refused_with_the_reason(tmp_path, files, reason):
    with pytest.raises(InputError, match=reason):
        Task.load(write_task(tmp_path, files))


@pytest.mark.parametrize("name", ["instruction.md", "tests", "solution", "environment"])
def test_a_task_cannot_link_to_the_hosts_files(tmp_path, name):
    task = write_task(tmp_path / "task")
    (task / name).rename(tmp_path / name)
    (task / name).symlink_to(tmp_path / name)
    with pytest.raises(InputError, match="leads out of the task"):
        Task.load(task)


def test_old_spellings_and_defaults(tmp_path):
    toml = "version = '1.0'\n[environment]\nmemory = '2G'\nallow_internet = false\nenv.A = '${HOME:-none}'"
    environment = Task.load(write_task(tmp_path, {"task.toml": toml})).config.environment
    assert (environment.memory_mb, environment.network_mode, environment.env) == (2048, "no-network", {"A": "none"})


def test_a_canary_is_hidden_from_the_agent_and_bars_training(tmp_path):
    task = Task.load(write_task(tmp_path / "a", {"instruction.md": "<!-- a canary -->\r\n\r\nDo it.\r\n"}))
    assert (task.steps[0].instruction, task.do_not_train) == ("Do it.\n", True)
    assert Task.load(write_task(tmp_path / "b", {"tests/test_it.py": "# my-canary GUID 1234"})).do_not_train
    assert not Task.load(write_task(tmp_path / "c", {"instruction.md": "Start a canary deployment."})).do_not_train


def test_the_hash_follows_content_alone(tmp_path):
    task = Task.load(write_task(tmp_path / "a"))
    before = task.content_hash()
    assert Task.load(shutil.copytree(task.folder, tmp_path / "b")).content_hash() == before
    (task.folder / "tests/test.sh").write_text("true")
    assert task.content_hash() != before


@pytest.mark.parametrize("hoist", [True, False])
def test_commands_that_put_uv_on_the_path_leave_with_its_installer(hoist):
    moves = 'mv $HOME/.cargo/bin/uv /bin/uv 2>/dev/null || cp ~/.local/bin/uv /bin\nln -s "$HOME/.local/bin/uvx" /bin\n'
    script = Script.read(
        f"curl https://astral.sh/uv/install.sh | sh\n{moves}cp ~/.local/bin/other /bin\nuv run a", hoist=hoist
    )
    assert script.text.splitlines()[:4] == [":", ": || :", ":", "cp ~/.local/bin/other /bin"]


def test_installs_leave_a_script_and_its_other_steps_stay():
    script = Script.read("""#!/bin/bash
# Don't skip: apt-get install -y comment
apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y curl \\
    jq >/dev/null 2>&1
curl -LsSf https://astral.sh/uv/0.9.5/install.sh | sh
source $HOME/.local/bin/env
cp /tests/helper.py /app/
uv venv .testing
source .testing/bin/activate
uv pip install pytest==8.4.1 'rich>=13'  # pinned
if true; then pip install -q six; fi
pip install -r needs.txt
cat >setup.sh <<'EOF'
pip install quoted
EOF
echo "
pip install printed
"
uv run pytest $TEST_DIR -rA
""")
    installs = [(each.tool, *each.packages) for each in script.installs]
    assert installs == [("apt", "curl", "jq"), ("uv", "pytest==8.4.1", "rich>=13"), ("pip", "six")]
    for kept in (
        "cp /tests/helper.py /app/",
        "-r needs.txt",
        "install quoted",
        "install printed",
        "pytest $TEST_DIR -rA",
    ):
        assert kept in script.text
    assert "uv " not in script.text and "curl" not in script.text


def test_a_solutions_installs_are_found_and_stay_in_it():
    text = """if sudo -E apt-get -y install --no-install-recommends r-base=4.3; then echo ok; fi
env/bin/pip install -r needs.txt -e . six==1.16 $MORE >log 2>&1
uv run --with 'mcp<2' python3 <<EOF
# /// script
# dependencies = [
#   "rich[all]>=13",
# ]
# ///
EOF
curl -fsS https://files.test/a.zip -o a.zip; wget http://maybe.test || true; echo curl https://said.test
"""
    script = Script.read("curl -LsSf https://astral.sh/uv/0.7.13/install.sh | sh\n" + text, hoist=False)
    assert (script.text, script.uv_version, script.downloads) == (":\n" + text, "0.7.13", ["files.test"])
    assert script.installs == [
        Install("apt", ("r-base=4.3",), ("--no-install-recommends",), optional=True),
        Install("pip", ("six==1.16",)),
        Install("pip", (), ("-r", "needs.txt"), optional=True),
        Install("pip", (), optional=True, project="."),
        Install("uv", ("mcp<2",)),
        Install("uv", ("rich[all]>=13",)),
    ]


def test_installs_are_found_in_the_files_that_a_solution_writes_and_in_the_folders_that_it_enters():
    text = """cat >/srv/requirements.txt <<'A'
flask >= 3  # the server
--no-binary :all:
A
cat <<B >setup.sh
apt-get install -y jq
B
cat >README.md <<C
pip install torch
C
cd /srv && pip install -r requirements.txt
cd web
pip install -r dev.txt --target ./lib -e '../core[all]'
cat >package.json <<D
{"dependencies": {"express": "^4.1", "own": "file:../own"}}
D
npm install --save-dev @types/node@20
"""
    script = Script.read(text, hoist=False)
    assert script.text == text
    assert [each for each in script.installs if each.optional] == [
        Install("apt", ("jq",), optional=True),
        Install("pip", ("flask>=3",), optional=True),
        Install("pip", (), ("-r", "/srv/web/dev.txt"), optional=True),
        Install("pip", (), optional=True, project="/srv/core[all]"),
        Install("npm", ("@types/node@20", "express@^4.1"), optional=True, project="/srv/web"),
    ]
    assert script.packages == ["jq", "flask>=3", "@types/node@20", "express@^4.1"]
