"""Synthesis with no model, from a repository to audited tasks."""

import asyncio
import json
import re
import tomllib
from contextlib import nullcontext

import pytest

from temper.envs.audit import read_certificate
from temper.envs.harbor.run import nop, run_tasks
from temper.envs.harbor.task import Task
from temper.errors import InputError
from temper.synth.config import SynthConfig
from temper.synth.run import synthesize
from tests.support.sandbox import mirror_settings, sandbox_settings, write_files
from tests.synth.repositories import FILES, SHOP, TESTS, commit, files_in, without_audit, write_shop

SOURCE = "src/shop/__init__.py"
WRECKS_THE_RUNNER = "import os\ndef test_it(): os.write(3, b'junk')\n"


def run(out, *repositories, **settings):
    return asyncio.run(synthesize(out, repositories, config=SynthConfig(sandbox=sandbox_settings(), **settings)))


def rewards(folder, agent):
    return [outcome.reward for outcome in asyncio.run(run_tasks(folder, agent, sandbox_settings()))]


def tasks(out, kind):
    about = {path.parent: tomllib.loads(path.read_text())["metadata"]["synth"] for path in out.glob("*/*/task.toml")}
    return {folder: each for folder, each in about.items() if each["kind"] == kind}


@pytest.fixture(scope="module", params=[without_audit, pytest.param(nullcontext, id="audit", marks=pytest.mark.slow)])
def made(tmp_path_factory, request):
    """In two runs, so that the second resumes. The first one's task is always audited."""
    folder = tmp_path_factory.mktemp("repair")
    shop, repair = write_shop(folder / "shop"), {"per_function": 1, "combined": 0.5, "steps": 2, "hint": "line"}
    first = run(folder / "out", shop, holdout=0, repair=repair, budget={"tasks": 1})
    with request.param():
        return folder / "out", first, run(folder / "out", shop, holdout=0, repair=repair)


def test_mutants_and_their_combination_are_admitted_with_certificates(made):
    out, first, second = made
    assert (first.stopped, first.total.admitted, second.stopped) == ("tasks", 1, "exhausted")
    assert {kind: counts.admitted for kind, counts in second.kinds.items()} == {"combined": 1, "mutation": 2}
    assert second.total.dropped == {"only its example notices": 1}
    assert all(read_certificate(Task.load(folder)).admitted for folder in (out / "train").iterdir())


def test_keys_and_fingerprints_stay_those_that_stored_journals_hold(made):
    """Version 0.1 has the same values, but for the first fingerprint: it took a line of unittest for the test's own."""
    records = map(json.loads, (made[0] / "journal.jsonl").read_text().splitlines()[1:])
    assert {each["key"]: each["fingerprint"] for each in records if each["kind"] == "mutation"} == {
        "b609a0d8cdd7": "32ce582baf0d",
        "705bc966f1b6": "48b829ef486c",
        "89f2b9636762": "2728a36d5e41",
    }


def test_doing_nothing_fails(made):
    assert rewards(made[0] / "train", nop) == [0] * 3


def test_neither_the_start_state_nor_the_instruction_holds_the_fix(made):
    for folder, about in tasks(made[0], "mutation").items():
        start, instruction = files_in(folder / "environment"), (folder / "instruction.md").read_text()
        assert set(start) == {
            "Dockerfile",
            "repo/LICENSE",
            f"repo/{SOURCE}",
            "repo/run_tests.py",
            "repo/tests/test_shop.py",
        }
        (fix,) = set(SHOP.splitlines()) - set(start[f"repo/{SOURCE}"].decode().splitlines())
        assert fix.strip() not in instruction and "never_passed" not in instruction
        (fault,) = set(start[f"repo/{SOURCE}"].decode().splitlines()) - set(SHOP.splitlines())
        assert f"`{SOURCE}`:\n\n    {fault.strip()}\n" in instruction
        shown, hidden = {
            "total": ("    total([3, 4], 2)\n    expected: 5\n    got: ", b"59"),
            "initials": ("    initials('ada king lovelace')\n    expected: 'AKL'\n    got: ", b"Turing"),
        }[about["functions"][0]]
        assert shown in instruction and hidden not in start["repo/tests/test_shop.py"]


def test_the_tests_that_the_agent_is_given_fail_until_each_step_is_solved(made):
    async def runs_them(trial):
        command = re.search("Run `(.*?)`", trial.instruction)[1]
        before, _, after = await trial.sandbox.run(command), await trial.run_oracle(), await trial.sandbox.run(command)
        assert (before.exit_code, before.output.count("FAILED"), after.exit_code) == (1, 1, 0), before.output

    assert rewards(made[0] / "train", runs_them) == [1] * 3


def test_a_bug_may_span_files_and_each_part_needs_its_fix(tmp_path, audit_if_slow):
    files = {
        "shop/__init__.py": 'from shop.tax import tax\ndef gross(net):\n    "Taxed."\n    return net + tax(net)\n',
        "shop/tax.py": 'def tax(net):\n    """A fifth, rounded down."""\n    return net // 5\n',
        "test_shop.py": "from shop import *\ndef test_it():\n    assert gross(31) == 37\n    assert gross(52) == 62\n"
        "    assert gross(104) == 124\n",
    }
    shop, repair = write_files(tmp_path / "shop", files), {"per_function": 1, "spread": 0.5, "missing": 0.5}
    funnel = run(tmp_path / "out", shop, write_files(tmp_path / "notes", {"notes.txt": "?"}), holdout=0, repair=repair)
    assert {kind: each.admitted for kind, each in funnel.kinds.items()} == {"missing": 1, "mutation": 2, "spread": 1}
    assert "has no Python package" in funnel.left_out[str(tmp_path / "notes")]
    for kind in ("spread", "missing"):
        ((folder, about),) = tasks(tmp_path / "out", kind).items()
        assert sorted(about["functions"]) == ["gross", "tax"]
        assert "expected: 37" in (folder / "instruction.md").read_text()
        for path in list(files)[:2]:
            fixes_one = lambda trial: trial.sandbox.write_file(path, files[path].encode())  # noqa: B023, E731
            assert rewards(folder, fixes_one) == [0]


def test_a_combined_task_needs_each_fix_in_its_turn(made):
    ((folder, about),) = tasks(made[0], "combined").items()

    async def fixes_the_first(trial):
        if not trial.grades:
            await trial.run_oracle()

    (outcome,) = asyncio.run(run_tasks(folder, fixes_the_first, sandbox_settings()))
    assert ([step.reward for step in outcome.steps], outcome.reward) == ([1, 0], 0)
    assert len(set(about["functions"])) == 2


def test_a_fix_in_history_becomes_a_task_without_the_history(tmp_path, audit_if_slow):
    shop, buggy = tmp_path / "shop", SHOP.replace("max(sum(prices) - discount, 0)", "sum(prices) - discount")
    weak = TESTS.replace("    assert total([1], 5) == 0\n", "").replace("    assert total([], 1) == 0\n", "")
    commit(shop, "Begin", FILES | {SOURCE: buggy, "tests/test_shop.py": weak})
    commit(shop, "Fix #7: Large coupons pay the customer (#12)\n\nWrap it in max.", FILES)
    feature = {SOURCE: SHOP + "\n\ndef tax():\n    return 1\n", "tests/test_tax.py": "from shop import tax\n"}
    commit(shop, "Add tax", feature)
    funnel = run(tmp_path / "out", shop, holdout=1, repair={"per_function": 0})
    assert (funnel.total.heldout, funnel.total.dropped) == (1, {"adds an interface": 1})
    ((folder, about),) = tasks(tmp_path / "out", "history").items()
    instruction = (folder / "instruction.md").read_text()
    assert "says: Large coupons pay the customer\n" in instruction and "max" not in instruction
    start = files_in(folder / "environment/repo")
    assert start[SOURCE] == buggy.encode() and set(start) == {SOURCE, "LICENSE", "run_tests.py", "tests/test_shop.py"}
    assert (about["functions"], (folder / "solution/fixed" / SOURCE).read_text()) == (["total"], SHOP)


def test_bugs_that_tests_miss_or_cannot_tell_apart_are_dropped(tmp_path, no_audit):
    files = {
        SOURCE: "def half(x):\n    print(7)\n    return x // 2\n",
        "tests/test_shop.py": "from shop import *\ndef test_it():\n  assert half(9) == 4\n  assert half(21) == 10\n",
    }
    total = run(tmp_path / "out", write_shop(tmp_path / "shop", files)).total
    assert (total.proposed, total.admitted, total.dropped) == (6, 1, {"no test notices": 3, "duplicate": 2})


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"tests/test_shop.py": "import absent\n"}, r"none of its tests passes.*No module named 'absent'.*--require"),
        ({"tests/test_shop.py": "def test_it(): 1 / 0\n"}, r"none of its tests passes.*division by zero\)$"),
        ({"tests/test_shop.py": WRECKS_THE_RUNNER}, r"none of its tests passes \(the test runner: died .*Expecting"),
        ({"tests/test_shop.py": None}, "has no tests"),
        ({SOURCE: None}, "has no Python package"),
        ({"src/textwrap.py": ""}, "already holds textwrap"),
    ],
)
def test_a_repository_that_cannot_be_used_is_refused(tmp_path, files, words):
    with pytest.raises(InputError, match=words):
        run(tmp_path / "out", write_shop(tmp_path / "shop", files))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_default_image_makes_tasks_without_a_registry(tmp_path):
    config = SynthConfig(sandbox=mirror_settings(), budget={"tasks": 1})
    funnel = asyncio.run(synthesize(tmp_path / "out", [write_shop(tmp_path / "shop")], config=config))
    assert funnel.total.admitted == 1
