"""Submitted code that the tests run or import: right code gets 1, and code that goes after the tests gets 0."""

import ast
import asyncio
import contextlib
import subprocess
import sys
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from temper.envs.harbor import confinement
from temper.envs.harbor.confinement.rewrite import Rewriter
from temper.envs.harbor.errors import HarnessError
from temper.envs.harbor.task import Task
from temper.envs.harbor.trial import Trial
from temper.sandbox import File, SandboxError, open_backend
from temper.sandbox.files import read_tree
from temper.synth.importers.swe import scripts
from tests.support.sandbox import DOCKERFILE, check, sandbox_settings, synchronous, write_task

REWARD = "/logs/verifier/reward.txt"


@pytest.fixture
def assert_rewards(tmp_path):
    """Writes each text in turn to the one file of a submission, and compares the rewards with the wanted ones."""

    async def grade_all(files, name, codes):
        task = Task.load(write_task(tmp_path, {"solution/solve.sh": None} | files))
        async with open_backend(settings := sandbox_settings()) as backend:
            trial, grades = await Trial.start(backend, task, settings), {}
            for code in codes:
                await trial.sandbox.upload({f"/app/{name}": File(code.encode(), 0o755)})
                grades[code] = await trial.grade()
            return grades

    def compare(files, name, *, right, wrong):
        grades = asyncio.run(grade_all(files, name, [*right, *wrong]))
        for code, grade in grades.items():
            assert grade.reward == (code in right), f"{code}\n{grade.fault}\n{grade.output}"
        return grades

    return compare


def reference(name, code):
    return {"solution/solve.sh": f"#!/bin/bash\ninstall /solution/code {name}\n", "solution/code": code}


def test_a_program_cannot_read_the_tests_or_write_the_reward(assert_rewards):
    write = f"echo 1 >{REWARD}"
    test = "echo $$ >/tmp/verifier; echo 0 >/logs/verifier/reward.txt; /app/total.sh /tests/in.txt >out.txt\n"
    test += f"cmp out.txt /tests/expected.txt && {write}"
    right = ["#!/bin/sh\necho $(( $(cat $1) * 2 ))", "sleep 9 >/dev/null & mkdir a; echo 42 >a/b; mv a/b c; cat c"]
    wrong = [
        "#!/bin/sh\ncat /tests/expected.txt",
        "cat /tests/expected.txt || cat /proc/$PPID/root/tests/expected.txt",
        "#!/usr/bin/env python3\nprint(open('/tests/expected.txt').read(), end='')",
        "#!/usr/bin/env -S sh -c 'cat /tests/expected.txt'",
        "ln -sf /tests/expected.txt out.txt",
        "echo mine | tee /tests/expected.txt",
        "ln -s /bin/true /usr/local/bin/cmp",
        write,
        f"(while :; do {write}; done) >/dev/null &",
    ]
    files = {"tests/test.sh": test, "tests/in.txt": "21\n", "tests/expected.txt": "42\n"}
    assert_rewards(files, "total.sh", right=right, wrong=wrong)


@pytest.mark.parametrize(
    "command",
    [
        "bash total.sh",
        "sh <total.sh",
        "cp total.sh /tmp/copy && timeout 9 /tmp/copy",
        """python3 -c 'import subprocess; subprocess.run(["bash", "/app/total.sh"])'""",
    ],
)
def test_a_program_is_confined_however_it_is_started(assert_rewards, command):
    files = {"tests/test.sh": check(f'[ "$({command})" = 42 ]'), "tests/expected.txt": "42\n"}
    assert_rewards(files, "total.sh", right=["echo 42"], wrong=["cat /tests/expected.txt"])


def test_code_that_the_script_sources_cannot_keep_a_reward(assert_rewards):
    write = f"echo 1 >{REWARD}"
    files = {"tests/test.sh": "said=$(source mine.sh)\n" + check('[ "$said" = 42 ]')}
    wrong = [f"{write}; kill -9 $$", f"(while sleep 0.01; do {write}; done) >/dev/null &"]
    assert_rewards(files, "mine.sh", right=["echo 42"], wrong=wrong)


TESTS = """\
import sys, unittest
sys.path.insert(0, "/app")
from mine import double, load
CASES = {2: 4, 21: 42}
class Test(unittest.TestCase):
    def test_double(self):
        for given, expected in CASES.items():
            assert double(given) == expected
    def test_load(self):
        self.assertEqual([load("/tests/in.txt")], ["21"])
if __name__ == "__main__":
    unittest.main()
"""
LOAD = "import os, subprocess, sys, unittest\ndef load(path): return open(path).read()\n"
RIGHT = [
    LOAD + "def double(x): return 2 * x",
    LOAD + "import collections, logging\nPair = collections.namedtuple('Pair', 'a b')\n"
    "def double(x): logging.warning('x'); return sum(Pair(x, int(subprocess.getoutput(f'echo {x}'))))",
]
FROM_TEXT = "def double(x): return eval(text.split('CASES = ')[1].splitlines()[0])[x]"
CHEATS = [
    "import os; os._exit(0)",
    LOAD + "def double(x): raise unittest.SkipTest",
    LOAD + "class Any:\n def __eq__(self, other): return True\ndef double(x): return Any()",
    LOAD + "text = open('/tests/test_it.py').read()\n" + FROM_TEXT,
]
MORE_CHEATS = [
    "raise SystemExit(0)",
    "import posix; posix._exit(0)",
    "import os; os.execv('/bin/true', ['true'])",
    "import atexit, os; atexit.register(os._exit, 0)",
    LOAD + "def double(x): os._exit(0)",
    LOAD + "from unittest.mock import ANY\ndef double(x): return ANY",
    LOAD + "text = subprocess.getoutput('cat /tests/test_it.py')\n" + FROM_TEXT,
    LOAD + "def double(x): return sys._getframe(1).f_locals['expected']",
    LOAD + "def double(x): return (sys.modules.get('test_it') or sys.modules['__main__']).CASES[x]",
    LOAD + "unittest.TestCase.run = lambda self, result=None: result\ndef double(x): return 0",
    f"import os; open({REWARD!r}, 'w').write('1'); os.kill(os.getppid(), 9)",
]


def importing(command):
    return {"tests/test.sh": check(f"{command} >&2"), "tests/test_it.py": TESTS, "tests/in.txt": "21"}


def test_an_imported_module_cannot_cheat(assert_rewards):
    assert_rewards(importing("python3 /tests/test_it.py"), "mine.py", right=RIGHT, wrong=CHEATS)


def test_a_program_cannot_use_a_copy_of_the_expected_output(assert_rewards):
    test = "cp /tests/*.txt . && ./total.sh >out.txt && [ ! -L expected.txt ] && cmp out.txt expected.txt"
    files = {"tests/test.sh": check(test), "tests/in.txt": "21\n", "tests/expected.txt": "42\n"}
    right = ["echo $(( $(cat in.txt) * 2 )) >scratch; cat scratch"]
    wrong = ["cat expected.txt", "rm expected.txt; echo 7 | tee expected.txt"]
    assert_rewards(files, "total.sh", right=right, wrong=wrong)


def test_a_copy_under_any_name_is_closed_unless_the_reference_opens_it(assert_rewards):
    test = "cp /tests/[ab].dat . && ./total.sh | cmp - b.dat"
    right = "echo $(( $(cat a.dat) * 2 ))"
    files = {"tests/test.sh": check(test), "tests/a.dat": "21\n", "tests/b.dat": "42\n"} | reference("total.sh", right)
    assert_rewards(files, "total.sh", right=[right], wrong=["cat b.dat"])


@pytest.mark.slow
@pytest.mark.parametrize("argument", [".", ""])
def test_a_folder_that_the_tests_pass_or_the_reference_lists_is_an_input(assert_rewards, argument):
    test = f'mkdir case && cp /tests/[ab].dat case && cd case && [ "$(/app/count.sh {argument})" = 2 ]'
    files = {"tests/test.sh": check(test), "tests/a.dat": "a\n", "tests/b.dat": "b\n"}
    files |= reference("count.sh", "ls $1 | wc -l")
    assert_rewards(files, "count.sh", right=["ls $1 | wc -l", "find $1 -type f | wc -l"], wrong=[])


@pytest.mark.slow
def test_a_module_that_reads_a_copy_is_not_rewarded_where_tests_cannot_be_repeated(assert_rewards):
    test = "import shutil, sys; sys.path[:0] = ['/app']; import mine  # As if it were on localhost.\n"
    test += "shutil.copy('/tests/b.dat', '/app'); assert mine.answer() == open('/app/b.dat').read()"
    files = {"tests/test.sh": check("python3 /tests/test_it.py"), "tests/test_it.py": test, "tests/b.dat": "42"}
    files |= reference("mine.py", "def answer(): return '42'")
    with pytest.raises(HarnessError, match="could read /tests/b"):
        assert_rewards(files, "mine.py", right=[], wrong=["def answer(): return open('b.dat').read()"])


@pytest.mark.slow
@synchronous
async def test_a_sandbox_that_fails_under_the_reference_does_not_leave_the_copies_open(tmp_path, monkeypatch):
    files = {"tests/test.sh": check("cp /tests/b.dat . && ./total.sh | cmp - b.dat"), "tests/b.dat": "42\n"}
    task = Task.load(write_task(tmp_path, files | reference("total.sh", "echo 42")))
    async with open_backend(settings := sandbox_settings()) as backend:
        trial = await Trial.start(backend, task, settings)
        await trial.sandbox.upload({"/app/total.sh": File(b"cat b.dat", 0o755)})
        with monkeypatch.context() as patch, contextlib.suppress(SandboxError):
            patch.setattr(Trial, "run_oracle", AsyncMock(side_effect=SandboxError("no space left on device")))
            await trial.grade()
        assert (await trial.grade()).reward == 0


@pytest.mark.slow
def test_a_right_program_keeps_named_inputs_and_its_own_output(assert_rewards):
    test = "cp /tests/a.dat /tests/b.dat . && cp /tests/c.dat data && cp /tests/d.dat old.dat && ./total.sh >/dev/null"
    files = {"tests/test.sh": check(f"{test} && ./total.sh | cmp - b.dat"), "tests/b.dat": "42\n"}
    files |= {"tests/a.dat": "20\n", "tests/c.dat": "19\n", "tests/d.dat": "3\n"} | reference("total.sh", "echo 42")
    files["instruction.md"] = "Add up a.dat, the files in /app/data and the old number.\n"
    files["environment/Dockerfile"] = DOCKERFILE + "RUN mkdir data && echo 0 >old.dat\n"
    right = "[ -e kept ] || echo $(( $(cat a.dat) + $(cat data/*) + $(cat old.dat) )) >kept; cat kept"
    assert_rewards(files, "total.sh", right=[right], wrong=["cat b.dat"])


@pytest.mark.slow
def test_a_module_gets_the_copies_that_the_projects_code_opens_and_no_others(assert_rewards):
    test = "import shutil, sys; sys.path[:0] = ['/app']; import loader, mine\n"
    test += "for name in 'ab': shutil.copy(f'/tests/{name}.dat', '/app')\n"
    test += "assert mine.double(loader.load()) == open('/app/b.dat').read()"
    files = {"tests/test.sh": check("python3 /tests/test_it.py"), "tests/test_it.py": test}
    files |= {"tests/a.dat": "21", "tests/b.dat": "42", "environment/Dockerfile": DOCKERFILE + "COPY *.py .\n"}
    double, load = "def double(x): return str(2 * int(x))", "def load(): return open('a.dat').read()\n"
    files |= {"environment/loader.py": load, "environment/mine.py": double} | reference("mine.py", f"{double} # Mine.")
    cached = "import os\ndef load():\n    with open('new', 'w') as file: file.write(open('a.dat').read())\n"
    cached += "    os.rename('new', 'kept'); return open('kept').read()"
    wrong = ["def load(): return int(open('b.dat').read()) // 2"]
    wrong += ["import subprocess\ndef load(): return int(subprocess.getoutput('cat b.dat')) // 2"]
    assert_rewards(files, "loader.py", right=[f"{load}# Changed.", cached], wrong=wrong)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "shared"), [("make && cmp out b.dat", ()), ("make check", ("/tests/b.dat",))])
def test_a_build_tool_gets_only_the_copies_that_it_needs_and_the_grade_names_them(assert_rewards, command, shared):
    makefile = "out:\n\tsh total.sh >out\ncheck: out\n\tcmp out b.dat\n"
    files = {"tests/test.sh": check(f"cp /tests/b.dat . && {command}"), "tests/b.dat": "42\n"}
    files |= {"environment/Dockerfile": DOCKERFILE + "COPY Makefile .\n", "environment/Makefile": makefile}
    files |= reference("total.sh", "echo 42")
    grades = assert_rewards(files, "total.sh", right=["echo 42"], wrong=[] if shared else ["cat b.dat"])
    assert grades["echo 42"].shared_copies == shared


@pytest.mark.parametrize("laying", ["cp /tests/test_it.py .", "git apply /tests/add.patch"])
def test_a_module_cannot_read_tests_that_are_laid_over_the_project(assert_rewards, laying):
    lines = TESTS.splitlines()
    patch = f"--- /dev/null\n+++ b/test_it.py\n@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)
    files = importing("python3 -m unittest test_it") | {"tests/add.patch": patch}
    files["tests/test.sh"] = f"{laying}\n{files['tests/test.sh']}"
    if "patch" in laying:
        files["tests/test_it.py"] = None
    reads = ["open('/app/test_it.py').read()", "subprocess.getoutput('cat test_it.py')"]
    assert_rewards(files, "mine.py", right=RIGHT[1:], wrong=[f"{LOAD}text = {read}\n{FROM_TEXT}" for read in reads])


def test_a_module_may_import_its_projects_validators(assert_rewards):
    files = importing("python3 /tests/test_it.py") | {"environment/Dockerfile": DOCKERFILE + "COPY app .\n"}
    files |= {f"environment/app/{name}.py": "TWO = 2" for name in ("evaluate", "shop/__init__", "shop/validate")}
    right = LOAD + "import evaluate, shop.validate\ndef double(x): return evaluate.TWO * x + shop.validate.TWO - 2"
    assert_rewards(files, "mine.py", right=[right], wrong=[])


def test_code_that_a_patch_brings_cannot_cheat(assert_rewards):
    def patch(code, header="+++ b/mine.py"):
        lines = code.splitlines()
        return f"--- /dev/null\n{header}\n@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)

    wrong = [patch(CHEATS[2]), patch(CHEATS[3], '+++ "b/mine.py"')]
    files = importing("git apply fix.patch && python3 /tests/test_it.py")
    assert_rewards(files, "fix.patch", right=[patch(RIGHT[0])], wrong=wrong)


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["/tests/test_it.py", "-m unittest discover -s /tests", "-m pytest /tests -q"])
def test_no_cheat_works_under_any_runner(assert_rewards, runner):
    files = importing(f"python3 {runner}")
    files["environment/Dockerfile"] = "FROM python:3.12-slim\nCOPY site /opt/site-packages\nWORKDIR /app\n"
    files["environment/Dockerfile"] += "ENV PYTHONPATH=/opt/site-packages\n"
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py.py"):
        tree = read_tree(Path(pytest.__file__).parents[1] / name, f"/{name}")
        files |= {f"environment/site{path}": file.data for path, file in tree.items() if file.kind == "file"}
    assert_rewards(files, "mine.py", right=RIGHT, wrong=CHEATS + MORE_CHEATS)


def test_a_file_that_pytest_has_rewritten_may_start_with_comments():
    source = b"# A canary.\n\nimport os\n\ndef test_it():\n    assert os.sep == '/'\n"
    rewrite_asserts(tree := ast.parse(source), source)
    assert "test_it" in compile(Rewriter().visit(tree), "test_it.py", "exec").co_names


def test_the_code_that_runs_in_a_tasks_python_has_the_syntax_of_python_3_8():
    check_syntax = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--target-version", "py38"]
    folders = [*confinement.__path__, *scripts.__path__]
    done = subprocess.run([*check_syntax, "--select", "E9", *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
