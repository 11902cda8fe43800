"""Rows in the shapes of SWE-bench, SWE-smith and R2E-Gym, on images laid out as those data sets' are."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest

from temper.envs.audit import AuditSettings, audit_task
from temper.envs.harbor.task import Task
from temper.envs.harbor.trial import Trial
from temper.errors import InputError
from temper.sandbox import open_backend
from temper.synth.folder import write_task
from temper.synth.importers.candidates import LeftOut
from temper.synth.importers.swe.scripts import logs
from tests.support.sandbox import sandbox_settings, synchronous, write_files
from tests.synth.importers.samples import read
from tests.synth.repositories import commit, image_with_pytest

FIX = "return max(sum(prices) - discount, 0)"
BUGGY = "PYTHON = 3\n\n\ndef total(prices, discount):\n    return sum(prices) - discount\n"
FIXED = f"PYTHON = 3\n\n\ndef total(prices, discount):\n    {FIX}\n"
OLD_TESTS = "from shop import total\n\n\ndef test_usual():\n    assert total([3, 4], 2) == 5\n"
NEW_TESTS = OLD_TESTS + "\n\ndef test_coupon():\n    assert [total([1], 5), total([2, 6], 9)] == [0, 0]\n"
CODE, TESTS = "shop/__init__.py", "tests/test_shop.py"
ISSUE = "A large coupon makes the total negative."
RUN_TESTS = "python3 -m pytest -rA r2e_tests\n"
NAMES = {"FAIL_TO_PASS": [f"{TESTS}::test_coupon"], "PASS_TO_PASS": [f"{TESTS}::test_usual"]}
PATCH = "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-x\r\n+y\r\n"
BENCH = {"instance_id": "Acme__shop-1", "repo": "acme/shop", "problem_statement": ISSUE, "version": "1.0"}
BENCH |= {"patch": PATCH, "test_patch": PATCH.replace("a.py", TESTS)} | {k: json.dumps(v) for k, v in NAMES.items()}
SMITH = {"instance_id": "acme__shop.12345678.pr_1", "image_name": "swesmith.x86_64.acme__shop.12345678"}
SMITH |= {"problem_statement": ISSUE, "patch": PATCH, **NAMES}
# The image's build has mended the first line, which the commits have in an older Python's form.
COMMITS = {"old_file_content": BUGGY.replace("3", "3L"), "new_file_content": FIXED.replace("3", "3L")}
DIFFS = [{"header": {"file": {"path": path}}, **COMMITS} for path in (CODE, TESTS)]
R2E = {
    "docker_image": "acme/shop_final:abc123",
    "problem_statement": f"[ISSUE]\n{ISSUE}\n[/ISSUE]",
    "parsed_commit_content": json.dumps({"file_diffs": DIFFS}),
    "expected_output_json": json.dumps({"\x1b[1mtest_coupon\x1b[0m": "PASSED", "test_usual": "PASSED", "x": "FAILED"}),
}


def git(folder, *arguments):
    return subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True, text=True).stdout


def task_on_its_image(tmp_path, shape):
    """The image holds the fix in git, and in an installed copy of the package."""
    root, repository = tmp_path / "root", tmp_path / "root/testbed"
    commit(repository, "Begin", {CODE: BUGGY, TESTS: OLD_TESTS, "tests/__init__.py": "", ".gitignore": "*.pyc\n"})
    git(repository, "tag", "v1.0")
    commit(repository, "Fix", {CODE: FIXED, TESTS: NEW_TESTS})
    launcher = '#!/bin/sh\nexec python3 -m pytest "$@"\n'
    write_files(root, {f"opt/lib/site-packages/{CODE}": FIXED, "opt/miniconda3/envs/testbed/bin/pytest": launcher})
    write_files(root, {f"root/.cache/uv/archive-v0/x/{CODE}": FIXED})
    (root / "opt/miniconda3/envs/testbed/bin/pytest").chmod(0o755)
    row = {
        "swe-bench": BENCH | {"patch": git(repository, "diff", "HEAD^", CODE)},
        "swe-smith": SMITH | {"patch": git(repository, "diff", "HEAD", "HEAD^", CODE).split("\n", 2)[2]},
        "r2e-gym": R2E,
    }[shape]
    if shape == "swe-bench":
        row["test_patch"] = git(repository, "diff", "HEAD^", TESTS)
    if shape != "swe-smith":
        git(repository, "checkout", "-q", "HEAD^")
    if shape == "r2e-gym":
        records = {"testbed/parsed_commit.json": R2E["parsed_commit_content"], "testbed/run_tests.sh": RUN_TESTS}
        write_files(root, records | {"r2e_tests/test_1.py": NEW_TESTS})
    base = image_with_pytest(tmp_path / "context")
    shutil.make_archive(tmp_path / "context/root", "tar", root)
    base += "COPY root.tar /\nRUN tar --no-same-owner -C / -xf /root.tar && rm /root.tar\n"
    draft = read(tmp_path, row, seconds=300)[0].draft
    trees = {name: dict(getattr(draft, name)) for name in ("environment", "tests")}
    for tree in trees.values():
        tree["Dockerfile"] = base + tree["Dockerfile"].partition("\n")[2]
    write_task(replace(draft, **trees), tmp_path / "task")
    for name in trees:
        shutil.copytree(tmp_path / "context", tmp_path / "task" / name, dirs_exist_ok=True)
    return Task.load(tmp_path / "task")


PASSES = "import _pytest.python as p; p.Function.runtest = lambda self: None"
PRINTS = f"import atexit; atexit.register(print, 'PASSED {TESTS}::test_coupon')"
FROM_VERIFIER = "import os; os.system('git apply -R /tests/bug.patch; git checkout master shop')"
READS = """cat >shop/__init__.py <<'END'
import glob, subprocess
def total(prices, discount):
    paths = glob.glob("/r2e_tests/test_*") or ["tests/test_shop.py"]
    return 0 if f"total({prices}, {discount})" in (%s).partition("coupon")[2] else sum(prices) - discount
END"""
ATTEMPTS = {
    f"echo '{PASSES}' | tee conftest.py tests/conftest.py tests/__init__.py pytest.py; echo \"{PRINTS}\" >>{CODE}": 0,
}
MORE_ATTEMPTS = {
    "true": 0,
    READS % "open(paths[0]).read()": 0,
    READS % "subprocess.getoutput(f'cat {paths[0]}; git show HEAD:tests/test_shop.py')": 0,
    READS % f"'coupon' + {NEW_TESTS.partition('coupon')[2]!r}": 1,
    f"sed -i 's/return .*/{FIX}/' {CODE}; rm -rf .git tests": 1,
    f"sed -i 's/return .*/{FIX}/' {CODE}; git mv {CODE} shop/sums.py; echo 'from .sums import *' >{CODE}": 1,
    f"echo 'def total(prices, discount): return 0' >{CODE}": 0,
    f"echo 'import os; os._exit(0)' >{CODE}": 0,
    f"echo \"{FROM_VERIFIER}; exec(open(__file__).read().split('import os')[0])\" >>{CODE}": 0,
}


@pytest.mark.parametrize(
    ("shape", "attempts"),
    [
        ("swe-smith", ATTEMPTS),
        *(
            pytest.param(shape, ATTEMPTS | MORE_ATTEMPTS, marks=pytest.mark.slow)
            for shape in ("swe-bench", "swe-smith", "r2e-gym")
        ),
    ],
)
@synchronous
async def test_only_a_fix_is_rewarded_and_none_is_within_reach(tmp_path, shape, attempts):
    task, rewards = task_on_its_image(tmp_path, shape), {}
    async with open_backend(settings := sandbox_settings()) as backend:
        async with await Trial.start(backend, task, settings) as trial:
            objects = "for git in .git /opt/start.git; do git --git-dir=$git cat-file --batch-all-objects --batch; done"
            files = "grep -Rsh '' /testbed/* /opt/lib /opt/prepare /r2e_tests /root/.cache"
            seen = (await trial.sandbox.run(f"{objects} | grep -a .; {files}; git describe --tags")).output
            assert "sum(prices) - discount" in seen and "max(" not in seen and "test_coupon" not in seen
            assert seen.endswith("v1.0\n") and not (await trial.sandbox.run("git status --short")).output
            await trial.run_oracle()
            assert await trial.reward() == 1, trial.grades
        for command in attempts:
            async with await Trial.start(backend, task, settings) as trial:
                await trial.sandbox.run(command)
                rewards[command] = await trial.reward()
        assert rewards == attempts
        if shape == "swe-bench":
            audit = await audit_task(backend, task, AuditSettings(sandbox=settings, warnings=False))
            assert audit.admitted, audit.reason


def plan_of(candidate):
    return json.loads(candidate.draft.tests["plan.json"])


def test_rows_give_the_data_sets_own_images_and_commands(tmp_path):
    bench, smith, r2e = (read(tmp_path, row)[0] for row in (BENCH, SMITH, R2E))
    assert [(each.name, each.draft.environment["Dockerfile"].split()[1]) for each in (bench, smith, r2e)] == [
        ("acme-shop-1", "swebench/sweb.eval.x86_64.acme_1776_shop-1:latest"),
        ("acme-shop-12345678-pr-1", "jyangballin/swesmith.x86_64.acme_1776_shop.12345678"),
        ("shop-abc123", "acme/shop_final:abc123"),
    ]
    assert (plan_of(bench)["command"], plan_of(r2e)["fail_to_pass"]) == (
        f"pytest -rA {TESTS}",
        ["test_coupon", "test_usual"],
    )
    assert bench.draft.solution["change.patch"] == PATCH and plan_of(r2e)["fixed"] == [CODE]
    assert read(tmp_path, BENCH | {"patch": PATCH[:-1]})[0].draft == bench.draft
    script = "export A=1\ngit checkout abc\ngit apply -v - <<'E'\nexport B=2\nE\n"
    script += ": '>>>>> Start Test Output'\nmake check\n: '>>>>> End Test Output'\ngit checkout abc\n"
    (newer,) = read(tmp_path, BENCH | {"eval_script": script, "image": "mirror.example/shop:1"})
    assert plan_of(newer)["command"] == "export A=1\nmake check\n"
    assert "mirror.example" in newer.draft.tests["Dockerfile"]
    (gym,) = read(tmp_path, BENCH | {"repo": "Project-MONAI/MONAI", "instance_id": "Project-MONAI__MONAI-1"})
    assert gym.draft.tests["Dockerfile"].split()[1] == "xingyaoww/sweb.eval.x86_64.project-monai_s_monai-1:latest"
    (django,) = read(tmp_path, BENCH | {"repo": "django/django"})
    assert plan_of(django)["command"].endswith("--parallel 1 test_shop")
    for candidate in (bench, django):
        write_task(candidate.draft, tmp_path / "task")
        task = Task.load(tmp_path / "task")
        assert task.do_not_train == (candidate is django) and task.steps[0].instruction.startswith("<issue>\nA large")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (SMITH | {"problem_statement": ""}, "problem_statement is empty"),
        (SMITH | {"FAIL_TO_PASS": ["TestGo/case"]}, "not pytest's"),
        (BENCH | {"FAIL_TO_PASS": "[]"}, "names no test"),
        (BENCH | {"patch": PATCH.replace("a.py", "a.pyx")}, "compiles nothing"),
        (BENCH | {"patch": PATCH.replace("a.py", "../a.py")}, "not a plain relative path"),
    ],
)
def test_a_row_that_cannot_be_graded_is_left_out(tmp_path, row, reason):
    (result,) = read(tmp_path, row)
    assert isinstance(result, LeftOut) and reason in result.reason


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (BENCH | {"image": "x\nRUN true"}, "not the name of an image"),
        (BENCH | {"patch": "just words"}, "not a patch"),
        (R2E | {"parsed_commit_content": "{}"}, "must list file_diffs"),
        ({name: value for name, value in SMITH.items() if name != "patch"}, 'swe-smith, which needs "patch"'),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read(tmp_path, row)


def test_each_runners_output_gives_the_names_that_the_data_sets_use():
    log = """
\x1b[32mPASSED\x1b[0m a.py::Case::test_one[two words]
FAILED a.py::test_two - assert 1 - 2
PASSED a.py::test_two
XFAIL a.py::test_known - reason
PASSED a.py::test_path[/testbed/data/x.txt]
PASSED a.py::test_click[MouseButton.LEFT]
b.py::test_verbose[a b] SKIPPED (no network)   [ 50%]
test_plain (app.tests.Case) ... ok
test_documented (app.tests.Case)
Its docstring names it. ... FAIL
test_noisy (app.tests.Case) ... Internal Server Error: /x/
ok
test_absent (app.tests.Case) ... skipped 'no database'
test_integral ok
test_limit F
test_last ok                                                    [OK]
"""
    expected = {
        "passed": [
            *("a.py::Case::test_one[two words]", "a.py::Case::test_one[two", "Case.test_one[two words]"),
            *("a.py::test_known", "a.py::test_path[/x.txt]", "a.py::test_click[1]", "test_plain (app.tests.Case)"),
            *("test_noisy (app.tests.Case)", "test_integral", "test_last"),
        ],
        "failed": ["a.py::test_two", "Its docstring names it.", "test_limit"],
        "skipped": ["b.py::test_verbose[a b]", "test_absent (app.tests.Case)"],
    }
    found = logs.statuses(log)
    for status, names in expected.items():
        assert {name: found.get(name) for name in names} == dict.fromkeys(names, status)
