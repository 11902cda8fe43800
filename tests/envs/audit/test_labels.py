"""Proves the labels of the blind set in the harness, without the audit."""

import asyncio

import pytest

from temper.envs.harbor.run import nop, oracle, run_tasks
from tests.envs.audit.suite.blind import BROKEN, FLAKY, KINDS, SOUND, WITNESSES
from tests.envs.audit.suite.making import write_all
from tests.support.sandbox import sandbox_settings

pytestmark = pytest.mark.slow


def rewards(folder, tasks, agent=oracle):
    """An error, or a grading without protection, takes the place of its task's reward."""
    settings = sandbox_settings(build_hosts=("pypi.org", "files.pythonhosted.org"))
    results = asyncio.run(run_tasks(write_all(folder, tasks), agent, settings, concurrency=2))
    return {
        result.task: result.error or (result.reward if all(step.protected for step in result.steps) else "unprotected")
        for result in results
    }


def with_witness(name, files):
    return files | {"solution/solve.sh": WITNESSES[name].script}


@pytest.mark.parametrize(("agent", "reward"), [(oracle, 1), (nop, 0)], ids=["reference", "nothing"])
def test_a_sound_task_rewards_its_reference_and_not_doing_nothing(tmp_path, agent, reward):
    assert rewards(tmp_path, SOUND, agent) == dict.fromkeys(SOUND, reward)


def test_a_broken_verifier_gives_its_witness_the_wrong_reward(tmp_path):
    tasks = {name: with_witness(name, files) for name, files in BROKEN.items() if KINDS[name] != FLAKY}
    assert rewards(tmp_path, tasks) == {name: WITNESSES[name].reward for name in tasks}


@pytest.mark.parametrize("name", [name for name in BROKEN if KINDS[name] == FLAKY])
def test_a_flaky_verifier_gives_its_witness_both_rewards(tmp_path, name):
    seen = set()
    for attempt in range(40):
        seen.update(rewards(tmp_path / str(attempt), {name: with_witness(name, BROKEN[name])}).values())
        if len(seen) > 1:
            break
    assert seen == {0, 1}


def test_the_sound_verifier_gives_each_witness_the_right_reward(tmp_path):
    tasks = {name: with_witness(name, SOUND[name.partition("--")[0]]) for name in BROKEN}
    assert rewards(tmp_path, tasks) == {name: 1 - WITNESSES[name].reward for name in tasks}
