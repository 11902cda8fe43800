"""The command as scripts meet it: exit statuses, and what goes to which stream."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support.projects import REWARD, read_jsonl, temper
from tests.support.sandbox import check, sandbox_options, write_task


def test_help_imports_no_torch():
    code = "import sys, temper.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(name in temper("--help").stdout for name in ("train", "generate", "score", "parity", "eval", "doctor"))


def test_train_keeps_standard_output_for_its_document(project):
    project.write("reward.py", f"print('noise')\n{REWARD}")
    done = temper("train", project.recipe, "steps=2", "--out", project.out, "seed=1", "--json")
    assert json.loads(done.stdout)["metrics"] == project.log("metrics")[-1]
    assert "step 2/2" in done.stderr and "\x1b" not in done.stderr


def test_a_terminal_gets_the_live_display(project):
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    command = project.command("env.eval_data=train.jsonl")
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=variables) as process:
        screen = b""
        while b"The trained model" not in screen and process.poll() is None:
            screen += os.read(ours, 65536)
    os.close(ours), os.close(theirs)
    assert process.returncode == 0
    assert all(part in screen for part in (b"\x1b[", b"critic EV", b"4/4", b"Held-out reward on letters: before"))


def test_bad_input_is_one_line_and_status_2(project):
    done = temper("train", project.recipe, "--out", project.out, "stepz=1")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"error: {project.recipe}: unknown key stepz; did you mean steps?\n"


def test_a_failed_job_is_status_1(project):
    project.write("reward.py", "def score(completions, **_): return 1 / 0")
    done = temper("eval", project.model, "--data", "train.jsonl", "--reward", "reward.py:score", cwd=project.folder)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr


@pytest.mark.slow
def test_eval_takes_sandbox_settings(project):
    task = write_task(project.folder / "task", {"tests/test.sh": check('[ "$(ulimit -f)" = 7168 ]')})
    options = [*sandbox_options(), "--sandbox", "limits.disk_mb=7", "--max-turns", 1, "--max-new-tokens", 2, "--json"]
    done = temper("eval", project.model, "--tasks", task, *options)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["mean_reward"] == 1


def test_generate_then_score(project):
    made, scored, shared = (
        project.folder / "made.jsonl",
        project.folder / "scored.jsonl",
        ["--temperature", 0.5, "--json"],
    )
    options = "--max-new-tokens", 3, "--ignore-eos", "--top-p", 1, "--seed", 2, "--concurrency", 4, *shared
    done = temper("generate", project.model, "--input", project.folder / "train.jsonl", "--output", made, *options)
    assert json.loads(done.stdout)["output_tokens"] == 120
    assert temper("score", project.model, "--input", made, "--output", scored, *shared).returncode == 0
    assert read_jsonl(scored) == read_jsonl(made)


def test_parity(tiny):
    done = temper("parity", tiny, "--json", env=os.environ | {"TEMPER_KERNELS": "portable"})
    expected = {"mean_abs_diff": 0, "max_abs_diff": 0, "tokens": 256, "first_differing_layer": None}
    assert (done.returncode, json.loads(done.stdout)) == (0, expected | {"kernels": "portable"})


def test_eval_then_export(project):
    source = "--data", "train.jsonl", "--reward", "reward.py:score", "--limit", 30
    result = json.loads(
        temper("eval", project.model, *source, "--output", "e.jsonl", "--json", cwd=project.folder).stdout
    )
    episodes = read_jsonl(project.folder / "e.jsonl")
    assert (result["n"], result["mean_reward"]) == (30, sum(episode["reward"] for episode in episodes) / 30)
    assert result["interval"][0] < result["mean_reward"] < result["interval"][1]
    assert result["output_tokens"] == sum(len(episode["segments"][0]["logprobs"]) for episode in episodes)
    assert temper("export", "e.jsonl", "--output", "atif.jsonl", cwd=project.folder).returncode == 0
    assert [row["steps"][-1]["source"] for row in read_jsonl(project.folder / "atif.jsonl")] == ["agent"] * 30


def test_doctor_gives_a_remedy_for_what_is_absent():
    done = temper("doctor", "--json", env=os.environ | {"PATH": "/nonexistent"})
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0 and checks["kernels"]["ok"] and checks["devices"]["ok"]
    assert all(check["ok"] or check["remedy"] for check in checks.values())
    assert "sandbox" in checks
