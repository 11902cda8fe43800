"""What needs no outside package: the tables, and the division of tasks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from temper.envs.config import EnvConfig
from temper.envs.outside.guest.splits import divide
from temper.envs.outside.install import additions
from temper.envs.outside_config import VerifiersConfig
from temper.errors import InputError
from temper.settings import validated

TASKS = st.lists(st.integers(0, 40), max_size=50)


@given(TASKS, st.none() | TASKS, st.integers(0, 6))
def test_every_task_is_trained_on_unless_its_like_is_held_out(tasks, own, wanted):
    splits = divide(tasks, own, wanted, lambda task: task)
    train, held_out = ([split.tasks[place] for place in split.places] for split in splits.values())
    assert train == [task for task in tasks if task not in held_out]
    if own is not None and wanted:
        assert held_out == own and splits["train"].copies == len(tasks) - len(train)
    else:
        assert len(held_out) == min(wanted, (len(tasks) + 9) // 10)


def test_holding_out_more_tasks_keeps_the_earlier_ones():
    few, many = (set(divide(range(1000), None, size, str)["held_out"].places) for size in (10, 50))
    assert few < many and max(few) > 500


@pytest.mark.parametrize(
    ("table", "name"),
    [
        ({"verifiers": "./envs/wordle/"}, "wordle"),
        ({"verifiers": {"id": "someone/wordle", "packages": "wordle.whl"}}, "wordle"),
        ({"openenv": "game.py"}, "game"),
        ({"openenv": {"app": "echo_env.server.app:app", "packages": "echo.whl"}}, "echo_env"),
    ],
)
def test_a_table_is_named_after_its_environment_and_reads_back(make_config, table, name):
    config = make_config(**table)
    assert (config.name, config.has_reward, config.has_held_out, config.is_one_turn) == (name, True, True, False)
    assert validated(EnvConfig, **config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"verifiers": "wordle"}, 'there is no folder "wordle", and no `packages`'),
        ({"openenv": {}}, "it needs a `path`"),
        ({"verifiers": "a.py", "data": "rows.jsonl"}, "`data` does not go with `verifiers`"),
        ({"verifiers": "a.py", "openenv": "b.py"}, "`openenv` does not go with `verifiers`"),
        ({"openenv": "a.py", "tools": ["shell"]}, "`tools` does not go with `openenv`"),
        ({"openenv": "a.py", "reward": "math"}, "unless it lists its score"),
        ({"verifiers": {"path": "a.py", "allowed_hosts": "127.0.0.1:8000"}}, 'call this machine "localhost"'),
    ],
)
def test_a_table_that_cannot_work_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        validated(EnvConfig, **table)


@pytest.mark.parametrize(
    ("table", "message"),
    [({"path": "absent.py"}, "there is no .*absent.py"), ({"path": ".", "secrets": "NOT_SET"}, "NOT_SET is not set")],
)
def test_a_fault_shows_before_anything_is_installed(sandboxed, table, message):
    with pytest.raises(InputError, match=message):
        sandboxed(verifiers=table)


@pytest.mark.parametrize(("package", "is_capped"), [("my-env", True), ("verifiers", True), ("verifiers==0.5.1", False)])
def test_no_untested_verifiers_is_installed_unless_it_is_asked_for(package, is_capped):
    venv, _ = additions(VerifiersConfig(id="my-env", packages=[package]))
    assert ("echo 'verifiers<=0.4.0' >constraints.txt" in venv.script) == is_capped
