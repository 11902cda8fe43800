"""Synthesis with models, against a scripted server."""

import asyncio
import json
import tomllib

import pytest

from temper.envs.audit import read_certificate
from temper.envs.harbor.run import run_tasks
from temper.envs.harbor.task import Task
from temper.synth.agents.dictation import code_in
from temper.synth.config import SynthConfig
from temper.synth.run import synthesize
from tests.envs.endpoint import Pauses, says
from tests.support.sandbox import sandbox_settings
from tests.synth.repositories import write_shop
from tests.synth.scripted import CHEATING, HONEST, LOOSE, MARK, PROPOSAL, SOLVE_1, SOUND, Cast, calls


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    Pauses(monkeypatch)


def run(folder, cast, budget=None, repository=None, **agents):
    (folder / "ledger.md").write_text("Closing a shop's books at the end of the day.")
    endpoint = {"url": cast.url, "model": "scripted"}
    agents = dict.fromkeys(("research", "verifier", "judge"), endpoint) | {"attempts": 2} | agents
    config = SynthConfig(sandbox=sandbox_settings(), agents=agents, holdout=0, budget=budget or {"proposals": 1})
    sources = ([repository], []) if repository else ([], [folder / "ledger.md"])
    return asyncio.run(synthesize(folder / "out", *sources, config)).total


def last_record(folder):
    return json.loads((folder / "out/journal.jsonl").read_text().splitlines()[-1])


def reward_for(task, commands):
    async def agent(trial):
        await trial.sandbox.run(commands[len(trial.grades)])

    return asyncio.run(run_tasks(task, agent, sandbox_settings()))[0].reward


def test_a_shortcut_is_found_and_closed_in_spite_of_a_bad_endpoint(tmp_path, audit_if_slow):
    broken_call = {"id": "x", "type": "function", "function": {"name": "shell", "arguments": "{oops"}}
    mishaps = [{"status": 429}, {"status": 503}, {"body": "<html>"}, says("", tool_calls=[broken_call])]
    with Cast(mishaps=mishaps) as cast:
        total = run(tmp_path, cast)
    assert (total.proposed, total.solvable, total.repaired, total.admitted, total.errors) == (1, 1, 1, 1, 0)
    assert total.tokens == 107 * (len(cast.conversations) - 3)
    (task,) = (tmp_path / "out/train").iterdir()
    assert read_certificate(Task.load(task)).admitted
    assert (reward_for(task, HONEST), reward_for(task, CHEATING)) == (1, 0)
    about = tomllib.loads((task / "task.toml").read_text())["metadata"]["synth"]
    assert {"solved": 2, "difficulty": "easy", "repairs": 1, "shortcuts_closed": 1}.items() <= about.items()
    assert "TBD-later" in cast.seen_by("verifier")[-1][1]["content"]
    assert "ann 12" in json.dumps(cast.seen_by("verifier"))  # It did search its sandbox.
    for role in ("verifier", "solver", "attacker", "reviewer"):
        assert MARK not in json.dumps(cast.seen_by(role))


@pytest.mark.slow
def test_a_shortcut_that_survives_its_repairs_is_not_admitted(tmp_path, no_audit):
    with Cast(repaired=LOOSE) as cast:
        total = run(tmp_path, cast, repairs=1, attempts=1)
    assert (total.admitted, total.repaired, total.dropped) == (0, 1, {"a shortcut stayed open": 1})
    assert len(cast.seen_by("attacker")) == 4  # One attack of two steps: the replay needed no model.


def test_the_audits_complaint_reaches_the_verifier_agent_without_the_reference(tmp_path):
    spying = SOUND | {"/checks/1.py": "def check():\n    print(open('valid.txt').read().upper())\n    assert False\n"}
    with Cast(checks=spying, repaired=spying) as cast:
        total = run(tmp_path, cast, repairs=1)
    assert (total.dropped, cast.seen_by("solver")) == ({"audit: oracle": 1}, [])
    told = json.dumps(cast.seen_by("verifier"))
    assert "step 1 are unsound. They refuse a right solution." in told and "at line 3" in told
    assert "ANN 12" not in told


@pytest.mark.parametrize(
    ("parts", "reason"),
    [({"solver": ["true"]}, "the judge never solved it"), ({"review": "Fine!"}, "an attempt could not be reviewed")],
)
def test_a_task_that_the_judge_cannot_vouch_for_is_dropped(tmp_path, no_audit, parts, reason):
    with Cast(checks=SOUND, **parts) as cast:
        assert run(tmp_path, cast, attempts=1, attacks=0).dropped == {reason: 1}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"/task/steps/2/solve.sh": "echo 65 >total.txt"}, "Step 2 does not depend on step 1"),
        ({"/task/steps/1/solve.sh": "echo a 1 >valid.txt"}, "no hidden state"),
        ({"/task/steps/2/solve.sh": "exit 3"}, "step 2 failed: status 3"),
        ({"/task/steps/2/instruction.md": " "}, "instruction.md is missing or empty"),
        ({"/task/environment/app/notes": SOLVE_1}, "given away in /task/environment/app/notes"),
        ({"/task/environment/Dockerfile": "FROM alpine"}, "does not build"),
    ],
)
def test_an_unfit_proposal_is_sent_back_and_then_dropped(tmp_path, files, words):
    with Cast(proposal=PROPOSAL | files) as cast:
        assert run(tmp_path, cast, repairs=1).dropped == {"no runnable proposal": 1}
    assert words in last_record(tmp_path)["detail"]
    assert words in json.dumps(cast.seen_by("research")[-1]) and not cast.seen_by("verifier")


@pytest.mark.slow
def test_a_run_out_of_tokens_resumes_without_asking_again_and_drops_a_near_duplicate(tmp_path, no_audit):
    with Cast(checks=SOUND) as cast:
        assert run(tmp_path, cast, {"tokens": 4 * 107, "proposals": 1}, attacks=0).tokens == 4 * 107
    with Cast() as cast:
        assert run(tmp_path, cast, attempts=1, attacks=0).admitted == 1
    assert not cast.seen_by("research") and not cast.seen_by("verifier")
    path = "/task/steps/1/instruction.md"
    with Cast(proposal=PROPOSAL | {path: "Hello. " + PROPOSAL[path]}) as cast:
        assert run(tmp_path, cast, {"proposals": 2}).dropped == {"duplicate": 1}
    assert "Some sales were voided" in cast.seen_by("research")[0][1]["content"]


def test_the_research_agent_reads_the_repository_and_a_full_context_is_no_error(tmp_path):
    too_long = {"status": 400, "body": {"error": "This model's maximum context length is 8192 tokens"}}
    reads = calls(("read_file", {"path": "/source/LICENSE"}), ("browse", {}), ("shell", {"command": "echo \ud800\0"}))
    with Cast(mishaps=[reads, too_long]) as cast:
        total = run(tmp_path, cast, repository=write_shop(tmp_path / "shop"), repairs=0)
    assert (total.dropped, total.errors) == ({"no runnable proposal": 1}, 0)
    _, request, _, licence, unknown, _ = cast.conversations[-1]
    assert "in /source/src/shop/__init__.py" in request["content"]
    assert (licence["content"], unknown["content"][:28]) == ("Public domain.\n", "Error: there is no such tool")


@pytest.mark.parametrize("reply", ["{}", '"{}"', "`{}`\n", "```{}```", "Run:\n```sh\n{}\n```\nDone.", "```\n{}"])
def test_a_command_is_read_however_a_model_quotes_it(reply):
    command = """awk '{print "n", $1}' input.txt >result1.txt"""
    assert code_in(reply.format(command)).strip() == command


def test_a_model_without_tools_is_asked_for_one_piece_at_a_time(tmp_path, audit_if_slow):
    with Cast() as cast:
        total = run(tmp_path, cast, tools=False, min_steps=1, attempts=1, attacks=0)
    assert total.admitted == 1, last_record(tmp_path)
    (verifier,) = (messages for messages in cast.conversations if "Python test" in messages[0]["content"])
    assert "12\n30\n45" in verifier[1]["content"] and "awk" not in json.dumps(verifier)
