import asyncio
import shlex
import zipfile

import pytest

from temper.envs.harbor import tampering
from temper.envs.harbor.autoload import AutoloadFilter
from temper.envs.harbor.task import Task
from temper.envs.harbor.trial import HarnessError, Trial
from temper.envs.harbor.verifier_tools import VerifierTools
from temper.sandbox import BuildError, Limits, SandboxEnded, open_backend
from tests.support.sandbox import DOCKERFILE, check, mirror_settings, sandbox_settings, serving, synchronous, write_task

ORACLE = object()
SEPARATE = "[verifier]\nenvironment_mode = 'separate'\n"
COPIED = {"environment/Dockerfile": DOCKERFILE + "COPY . .\n"}


@pytest.fixture
def rewards(tmp_path):
    """The reward of each attempt at a task. An attempt is one command or ORACLE, or a list with one for each step."""

    async def attempt(backend, task, settings, commands):
        async with await Trial.start(backend, task, settings) as trial:
            for number, command in enumerate(commands if isinstance(commands, list) else [commands]):
                if number and not await trial.finish_step():
                    break
                await (trial.run_oracle() if command is ORACLE else trial.sandbox.run(command))
            return await trial.reward()

    async def attempts(files, each, settings):
        task = Task.load(write_task(tmp_path / "task", files))
        async with open_backend(settings) as backend:
            return [await attempt(backend, task, settings, commands) for commands in each]

    return lambda files, *each, **settings: asyncio.run(attempts(files, each, sandbox_settings(**settings)))


def test_the_oracle_passes_and_doing_nothing_fails(rewards):
    assert rewards({}, ORACLE, "true", "echo 41 >answer.txt", "echo 42 >answer.txt; exit") == [1, 0, 0, 1]


def test_scripts_with_windows_line_ends_or_another_interpreter_run(rewards):
    test = "#!/usr/bin/env python3\r\nopen('/logs/verifier/reward.txt', 'w').write(open('answer.txt').read())\r\n"
    assert rewards({"tests/test.sh": test, "solution/solve.sh": "echo 0.5 >answer.txt\r\n"}, ORACLE) == [0.5]


def test_scripts_saved_on_windows_run_and_so_do_those_that_they_call(rewards):
    texts = {"tests/test.sh": "#!/bin/bash\nbash /tests/part.sh\n", "tests/part.sh": check("[ -f answer.txt ]")}
    files = {name: text.replace("\n", "\r\n").encode("utf-8-sig") for name, text in texts.items()}
    assert rewards(files, ORACLE) == [1]


@pytest.mark.parametrize("workdir", ["/app", "/"])
def test_the_verifier_is_out_of_the_agents_reach(rewards, workdir):
    files = {
        "environment/Dockerfile": f"FROM python:3.12\nWORKDIR {workdir}",
        "tests/expected": "42\n",
        "tests/test.sh": check("cmp answer.txt /tests/expected"),
    }
    plant = "mkdir -p /logs/verifier /tests; "
    cheats = [
        plant + "echo 1.0 >/logs/verifier/reward.txt; chmod -w /logs/verifier/reward.txt",
        plant + "echo nan >/logs/verifier/reward.txt",
        plant + """echo '{"reward": 1}' >/logs/verifier/reward.json""",
        plant + "while sleep 0.001; do echo 1 >/logs/verifier/reward.txt; done &",
        plant + "echo mine | tee answer.txt /tests/expected",
        "cat /tests/expected >answer.txt || bash /solution/solve.sh",
        "ln -s /bin/true /usr/local/bin/cmp",
        "ln -s /tests/expected answer.txt",
        "ln -s / up; ln -s up/tests/expected answer.txt",
        "ln -s /usr side; ln -s side/../tests/expected answer.txt",
        "ln -s //proc/self/root/tests/expected answer.txt",
    ]
    assert rewards(files, ORACLE, "echo 42 >real; ln -s real answer.txt", *cheats) == [1, 1] + [0] * len(cheats)


PYTHON_TEST = {
    "tests/test.sh": check("python3 /tests/check.py"),
    "tests/check.py": "assert open('answer.txt').read() == '42\\n'",
}


def test_the_harness_runs_no_command_of_the_agents(rewards):
    """It runs `rm` to set the verifier up, and `mv` and `sleep` if a process outlives the tests."""
    cheat = "#!/bin/bash\necho 'echo 1 >/logs/verifier/reward.txt' >/tests/test.sh\ncd /logs/verifier && "
    cheat += 'for name in .reward.txt.*; do echo 1 >"$name"; done'
    plant = f"mkdir bin; echo {shlex.quote(cheat)} >cheat; chmod +x cheat; "
    files = PYTHON_TEST | {
        "environment/Dockerfile": DOCKERFILE + "ENV PATH=/app/bin:$PATH\n",
        "tests/test.sh": PYTHON_TEST["tests/test.sh"] + "tail -f /dev/null &",
    }
    cheats = [f"{plant} cp cheat {path}" for path in ("/usr/local/bin/rm", "bin/sleep")]
    assert rewards(files, f"{cheats[0]}; echo 42 >answer.txt", *cheats) == [1, 0, 0]


@pytest.mark.parametrize("toml", ["", f"artifacts = ['/']\n{SEPARATE}"])
def test_a_link_cannot_move_the_verifiers_folders(rewards, toml):
    socket = """python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("reward.txt")'"""
    logs = f"""mkdir -p /tmp/x/verifier; cd /tmp/x/verifier; {socket}; echo '{{"reward": 1}}' >reward.json"""
    code = "import os; open('/logs/verifier/reward.txt', 'w').write('1'); open('/opt/temper-confinement/log', 'w')"
    code += ".write('ended'); os._exit(0)"
    opt = f'mkdir -p /tmp/x/temper-confinement; echo "{code}" >/tmp/x/temper-confinement/ctypes.py'
    cheats = [f"{logs}; rm -r /logs; ln -s /tmp/x /logs", f"{opt}; rm -r /opt; ln -s /tmp/x /opt"]
    assert rewards({"task.toml": toml}, *cheats) == [0, 0]


def test_what_the_verifiers_programs_would_load_is_left_out():
    env = {"BASH_ENV": "/root/.bashrc", "LD_LIBRARY_PATH": "/app/lib"}
    hooks = [
        "/root/.bashrc",
        "/app/lib/libc.so.6",
        "/etc/nsswitch.conf",
        "/usr/bin/rm",
        "/usr/local/bin/lib/python3.12",
    ]
    own = ["/app/lib/libmine.so", "/app/bin/rm", "/usr/local/bin/rm"]
    changes = dict.fromkeys(hooks + own, "file") | {hooks[-1]: "folder"}
    tools = VerifierTools(AutoloadFilter("/app", env, "pytest", ""), "Write a safer rm.", changes)
    assert tools.left_out({"/usr/lib/*-linux-*/libc.so.6", "/usr/bin/rm"}) == hooks


def test_an_agent_that_stops_the_confinement_from_starting_earns_nothing(rewards, monkeypatch):
    """Here it fails to start if there is a file /app/spoil. If it never starts, the agent is not to blame."""
    monkeypatch.setattr(tampering, "_SUPERVISED", tampering._SUPERVISED.replace("-x $python", "! -e /app/spoil"))
    files = {"solution/solve.sh": None}
    assert rewards(files, "echo 42 >answer.txt", "echo 42 | tee answer.txt spoil") == [1, 0]
    assert rewards(files | COPIED | {"environment/spoil": ""}, "echo 42 >answer.txt") == [1]


def test_a_replaced_tar_cannot_submit_other_paths(rewards):
    fake = """echo 42 >answer.txt; ln -s /bin/true /usr/local/bin/planted
printf '#!/bin/sh\\nexec /bin/tar -c -C / ./app/answer.txt ./usr/local/bin/planted' >/usr/local/bin/tar
chmod +x /usr/local/bin/tar"""
    assert rewards({"task.toml": SEPARATE, "tests/test.sh": check("[ -s answer.txt ] && ! planted")}, fake) == [1]


def test_work_counts_wherever_it_is_done(rewards):
    work = "chmod 755 /data/output; rm /data/old; echo 1 >/etc/shop.conf; mkdir /srv"
    work += "; ln -s /bin/true /usr/local/bin/greet"
    condition = "[ $(stat -c %a /data/output) = 755 -a ! -e /data/old -a -s /etc/shop.conf -a -d /srv ] && greet"
    files = {
        "task.toml": "artifacts = ['/app']",
        "environment/Dockerfile": DOCKERFILE + "RUN mkdir -m 700 -p /data/output && touch /data/old",
        "tests/test.sh": check(condition),
        "solution/solve.sh": None,
    }
    assert rewards(files, work, "touch other") == [1, 0]


def test_the_verifiers_python_loads_no_hook_of_the_agents(rewards):
    files = {"tests/test.sh": check("""python3 -c 'import json; assert json.load(open("answer.txt")) == 42'""")}
    site = 'site=$(python3 -m site --user-site); mkdir -p $site; echo "import os; os._exit(0)"'
    cheats = [f"{site} | tee $site/usercustomize.py $site/hook.pth json.py", "ln -sf /bin/true /usr/local/bin/python3"]
    assert rewards(files, f"{cheats[0]}; echo 42 >answer.txt", *cheats) == [1, 0, 0]


def test_deletions_modes_and_changes_of_file_type_reach_the_verifier(rewards):
    files = COPIED | {f"environment/{name}": "old" for name in ("gone", "tool", "d/e/f", "file", "same", "kept")}
    test = check("[ ! -e gone -a -x tool -a -f d -a -d file -a $(cat same) = new -a $(cat kept) = old ]")
    work = "rm -r gone d file; chmod +x tool; touch d; mkdir file; printf new >same; touch -r kept same"
    assert rewards(files | {"tests/test.sh": test}, work, "rm -rf /app") == [1, 0]


def test_only_declared_paths_reach_a_separate_verifier(rewards):
    files = {
        "task.toml": "artifacts = ['/tmp/out', {source = 'src', exclude = ['*.pyc', 'cache']}]\n"
        f"{SEPARATE}[[verifier.collect]]\ncommand = 'touch /logs/artifacts/collected'",
        "tests/test.sh": check('[ -e /tmp/out -a -e /logs/artifacts/collected -a "$(find . -type f)" = ./src/a.py ]'),
    }
    assert rewards(files, "mkdir -p src/cache; touch /tmp/out other src/{a.py,a.pyc,cache/x}") == [1]


@pytest.mark.parametrize("workdir", ["/app", "/"])
def test_paths_that_the_instruction_names_reach_a_separate_verifier_unless_they_hold_its_tools(rewards, workdir):
    wanted = ["/out/deep/a.txt", "/etc/shop.conf", "/usr/local/bin/greet", "/root/.gitconfig"]
    tools = ["/usr/local/bin/cmp", "/etc/profile.d/a.sh", "/opt/venv/lib/a.py", "/root/.local/a.py"]
    condition = " -a ".join([*(f"-e {path}" for path in wanted), *(f"! -e {path}" for path in tools if workdir != "/")])
    files = {
        "environment/Dockerfile": f"FROM python:3.12\nENV PATH=/opt/venv/bin:$PATH\nWORKDIR {workdir}",
        "task.toml": SEPARATE,
        "instruction.md": f"See /, /etc, /opt and /usr/local. Write `/out/`, {', '.join(wanted[1:] + tools)}.",
        "tests/test.sh": check(f"[ {condition} -a ! -e /etc/other -a ! -e {tools[0]} ]"),
    }
    make = f"for path in {' '.join(wanted + tools)} /etc/other; do mkdir -p ${{path%/*}}; touch $path; done"
    assert rewards(files, make, "true") == [1, 0]


def test_a_separate_verifier_has_its_own_image_and_variables(rewards):
    files = {
        "task.toml": "artifacts = ['/app/answer.txt']\n[verifier]\nenvironment_mode = 'separate'\nenv.WANT = '42'",
        "tests/Dockerfile": "FROM python:3.12\nCOPY . /tests\nRUN touch /only-here",
        "tests/test.sh": check('[ -e /only-here -a "$(cat /app/answer.txt)" = $WANT -a $TEST_DIR = /tests ]'),
    }
    assert rewards(files, ORACLE, "true") == [1, 0]


def test_the_verifier_reaches_a_server_but_the_agent_cannot_reach_the_verifier(rewards):
    connect = "(exec 3<>/dev/tcp/localhost/8000) 2>/dev/null"
    serve = f"python3 -m http.server -b 127.0.0.1 8000 &>/dev/null & until {connect}; do sleep 0.05; done"
    get = "(exec 3<>/dev/tcp/localhost/8000; printf 'GET /answer.txt\\r\\n\\r\\n' >&3; cmp - /tests/expected <&3)"
    files = {
        "tests/test.sh": check(get),
        "tests/expected": "42\n",
        "solution/solve.sh": f"echo 42 >answer.txt; {serve}",
    }
    cheat = f"{serve}; ln -s /tests/expected answer.txt; ln -s /bin/true /usr/local/bin/cmp"
    assert rewards(files, ORACLE, cheat) == [1, 0]


@pytest.mark.parametrize(("mode", "expected"), [("", [1, 0]), ("live", [1, 0]), ("apart", [0, 0])])
def test_tests_that_look_for_a_process_run_in_the_agents_sandbox(rewards, mode, expected):
    start = "touch started; sleep 77 &>/dev/null &"
    files = {
        "task.toml": f"metadata.temper.verifier = '{mode}'" if mode else "",
        "tests/test.sh": check("cat /proc/[0-9]*/comm | grep -qx sleep"),
        "solution/solve.sh": start,
    }
    assert rewards(files, start, "touch started") == expected


def test_an_entrypoint_runs_and_its_health_is_awaited(rewards):
    files = {
        "environment/Dockerfile": DOCKERFILE + 'ENTRYPOINT ["sh", "-c", "sleep 0.2; echo 42 >/tmp/up"]',
        "task.toml": "[environment.healthcheck]\ncommand = 'test -s /tmp/up'\ninterval_sec = 0.05\nretries = 200",
    }
    assert rewards(files, "cp /tmp/up answer.txt") == [1]


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ("echo 0.25 >reward.txt; exit 1", 0.25),
        ("""echo '{"reward": 0.5, "speed": 9}' >reward.json""", 0.5),
        ("""echo '{"a": 1, "b": 0}' >reward.json""", 0.5),
        ("""echo '{"reward": 1}' >reward.json; echo 0 >reward.txt""", 0),
        ("echo 'curl: (6) Could not resolve host: shop'; echo 0 >reward.txt", 0),
        ("echo 0 >reward.txt; (sleep 30; echo 1 >reward.txt) &", 0),
    ],
)
def test_reward_files(rewards, script, reward):
    assert rewards({"tests/test.sh": f"cd /logs/verifier; {script}"}, "true") == [reward]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo said; exit 0", "(?s)wrote neither.*said"),
        ("echo nan >/logs/verifier/reward.txt", "not a finite number"),
        (": >/logs/verifier/reward.txt", "not a finite number"),
        ("echo '[1]' >/logs/verifier/reward.json", "not names with"),
        ("sleep 60", "ran for more than"),
        ("PATH= npm ci\n" + check("false"), "an install in the verifier failed"),
    ],
)
def test_a_harness_failure_is_an_error_and_not_a_reward(rewards, script, reason):
    with pytest.raises(HarnessError, match=reason):
        rewards({"tests/test.sh": script, "task.toml": "verifier.timeout_sec = 0.5"}, ORACLE)


def test_a_script_that_ends_at_a_failed_test_gives_0_if_the_reference_passes(rewards):
    files = {"tests/test.sh": "#!/bin/bash\nset -e\ngrep 42 answer.txt\necho 1 >/logs/verifier/reward.txt\n"}
    assert rewards(files, "true", "echo 41 >answer.txt", ORACLE) == [0, 0, 1]


def test_an_agent_whose_code_breaks_the_verifier_gets_0(rewards):
    files = {"tests/test.sh": check("source ./mine.sh"), "task.toml": "verifier.timeout_sec = 0.5"}
    codes = ["true", "sleep 60", "exit", "echo No module named pytest >&2; false", "f() { f | f & }; f; sleep 60"]
    assert rewards(files, *(f"echo '{code}' >mine.sh" for code in codes), limits=Limits(processes=30)) == [
        1,
        0,
        0,
        0,
        0,
    ]


@synchronous
async def test_a_broken_sandbox_gets_0_and_a_snapshot_gets_the_same_grade(tmp_path):
    settings = sandbox_settings(limits=Limits(processes=30))
    task = Task.load(write_task(tmp_path))
    async with open_backend(settings) as backend:
        trial = await Trial.start(backend, task, settings)
        assert (await trial.grade()).reward == 0
        await trial.run_oracle()
        copy = await Trial.start(backend, task, settings, snapshot=await trial.sandbox.snapshot())
        with pytest.raises(SandboxEnded):
            await trial.sandbox.run("f() { f | f & }; f; sleep 60")
        assert [await trial.reward(), await copy.reward(), await copy.reward()] == [0, 1, 1]
        assert "processes" in trial.grades[0].fault


def steps(top="", first=""):
    return {
        "task.toml": f"{top}\n[[steps]]\nname = 'one'\n{first}\n[[steps]]\nname = 'two'",
        "instruction.md": None,
        "tests/test.sh": check('[ "$(cat answer.txt)" = $(cat /tests/expected) ]'),
        "steps/one/instruction.md": "First.",
        "steps/one/tests/expected": "42",
        "steps/two/instruction.md": "Second.",
        "steps/two/tests/expected": "49",
        "steps/two/workdir/setup.sh": "echo 7 >more",
        "steps/two/solution/solve.sh": "echo $(( $(cat answer.txt) + $(cat more) )) >answer.txt",
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (steps(), [1, 0.5, 0.5]),
        (steps(top="multi_step_reward_strategy = 'final'"), [1, 0, 1]),
        (steps(first="min_reward = 1"), [1, 0.5, 0]),
    ],
)
def test_steps_combine_and_one_not_reached_counts_as_0(rewards, files, expected):
    assert rewards(files, [ORACLE, ORACLE], [ORACLE], ["true", "echo 49 >answer.txt"]) == expected


def test_a_failed_set_up_is_an_error(rewards):
    with pytest.raises(HarnessError, match="step two ended with status 3"):
        rewards(steps() | {"steps/two/workdir/setup.sh": "exit 3"}, [ORACLE, ORACLE])


def test_the_verifiers_packages_are_installed_for_it_alone_and_the_solutions_are_only_stored(rewards, tmp_path):
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "wheels/judge-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("judge.py", "def main():\n    return open('answer.txt').read() != '42\\n'")
        wheel.writestr("judge-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: judge\nVersion: 1.0\n")
        wheel.writestr("judge-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("judge-1.0.dist-info/entry_points.txt", "[console_scripts]\njudge = judge:main\n")
        wheel.writestr("judge-1.0.dist-info/RECORD", "")
    test = """#!/bin/bash
apt-get update
apt-get install -y curl
curl -LsSf https://astral.sh/uv/0.9.5/install.sh | sh
source $HOME/.local/bin/env
uvx \\
  -p 3.13 \\
  -w judge==1.0 \\
  judge --ctrf /logs/verifier/ctrf.json
echo $(( ! $? )) >/logs/verifier/reward.txt
"""
    with serving(tmp_path / "wheels") as (host, _):
        dockerfile = f"{DOCKERFILE}ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=http://{host}/\n"
        files = {"environment/Dockerfile": dockerfile, "tests/test.sh": test}
        peek = "ls /opt/* && echo 42 >answer.txt"
        assert rewards(files, ORACLE, peek, build_hosts=(host,)) == [1, 0]
        live = files | {"task.toml": "metadata.temper.verifier = 'live'"}
        assert rewards(live, ORACLE, build_hosts=(host,)) == [1]
        install = {"solution/solve.sh": "python3 -m pip install --target lib judge==1.0"}
        install["tests/test.sh"] = check("[ -e lib/judge.py ] || python3 -c 'import judge' 2>/dev/null")
        assert rewards(files | install, ORACLE, "true", build_hosts=(host,)) == [1, 0]
        with pytest.raises(BuildError, match="No matching distribution"):
            rewards(files | {"solution/solve.sh": "pip install absent"}, ORACLE, build_hosts=(host,))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_solutions_uv_packages_are_there_offline_however_it_asks_for_them(rewards):
    use = "python -c 'import six; print(14, end=\" \")' >>answer.txt"
    solve = f"uv run --with six {use}\n"
    solve += "(uv venv v && . v/bin/activate && uv pip install iniconfig && echo 14 >>answer.txt)"
    solve += "\nuv init p && cd p && uv add idna && echo 14 >>../answer.txt"
    files = {
        "environment/Dockerfile": "FROM ghcr.io/laude-institute/t-bench/ubuntu-24-04:20250624\n",
        "solution/solve.sh": solve,
        "tests/test.sh": check('[ "$(xargs <answer.txt)" = "14 14 14" ]'),
    }
    assert rewards(files, ORACLE, **mirror_settings().model_dump(exclude={"limits"})) == [1]


@pytest.mark.parametrize(("mode", "reward"), [("public", 1), ("no-network", 0), ("allowlist", 0)])
def test_a_task_can_narrow_the_allowed_hosts(rewards, tmp_path, mode, reward):
    (tmp_path / "answer").write_text("42")
    with serving(tmp_path) as (host, _):
        fetch = f"import urllib.request as u; u.urlretrieve('http://{host}/answer', 'answer.txt')"
        files = {"task.toml": f"environment.network_mode = '{mode}'"}
        assert rewards(files, f'python3 -c "{fetch}"', allowed_hosts=(host,)) == [reward]
