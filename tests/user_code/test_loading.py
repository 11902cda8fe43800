"""A user's code is read once, and every process runs that version."""

import pickle
import shutil
import subprocess
import sys

import pytest

from temper.user_code.loading import UserCode, load_callable, user_traceback

PROGRAM = "import pickle, sys; print(pickle.load(sys.stdin.buffer).load()())"
IMPORTS = {
    "at the top": ("from helper import VALUE\ndef f(): return VALUE", "app/helper.py"),
    "in the function": ("def f():\n    import helper\n    return helper.VALUE", "app/helper.py"),
    "from a package": ("def f():\n    from kit import deep\n    return deep.VALUE", "app/kit/deep.py"),
    "relative": ("def f():\n    import lib\n    return lib.get()", "app/lib/inner.py"),
    "by name": ("import importlib\ndef f(n='hel'): return importlib.import_module(n + 'per').VALUE", "app/helper.py"),
    "through sys.path": (
        "import os, sys\nsys.path.insert(0, os.path.join(os.path.dirname(__file__), '..', 'common'))\n"
        "def f():\n    import shared\n    return shared.VALUE",
        "common/shared.py",
    ),
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def project(folder, kind, value):
    source, helper = IMPORTS[kind]
    package = "def get():\n    from .inner import VALUE\n    return VALUE"
    write(folder, {"app/main.py": source, "app/lib/__init__.py": package, helper: f"VALUE = {value}"})
    return f"{folder}/app/main.py:f"


@pytest.fixture(autouse=True)
def same_imports_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("helper", "kit", "lib", "shared", "mine")]:
        del sys.modules[name]


@pytest.mark.parametrize("fate", ["edited", "deleted"])
@pytest.mark.parametrize("kind", IMPORTS)
def test_a_later_worker_runs_the_code_that_was_read(tmp_path, kind, fate):
    code = UserCode.read(project(tmp_path / "project", kind, 1))
    project(tmp_path / "project", kind, 2)
    (tmp_path / "project/app/main.py").write_text("raise SystemExit")
    if fate == "deleted":
        shutil.rmtree(tmp_path / "project")
    worker = subprocess.run([sys.executable, "-c", PROGRAM], input=pickle.dumps(code), capture_output=True)
    assert worker.stdout == b"1\n", worker.stderr.decode()


@pytest.mark.parametrize("kind", IMPORTS)
def test_reading_again_gets_an_edit_of_the_same_size_in_the_same_second(tmp_path, kind):
    assert [load_callable(project(tmp_path, kind, value))() for value in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("kind", ["at the top", "in the function", "relative", "from a package"])
def test_two_projects_each_get_their_own_module_of_one_name(tmp_path, kind):
    assert [load_callable(project(tmp_path / str(value), kind, value))() for value in (1, 2, 1)] == [1, 2, 1]


def test_a_deleted_projects_package_does_not_take_the_place_of_a_later_one(tmp_path):
    for value in (1, 2, 3):
        function = load_callable(project(tmp_path / str(value), "from a package", value))
        shutil.rmtree(tmp_path / str(value))
        assert function() == value
    assert load_callable(project(tmp_path / "kept", "from a package", 4))() == 4


def test_a_module_on_the_path_is_fixed_too_and_an_installed_one_is_not_read(tmp_path):
    sys.path.append(str(tmp_path))
    write(tmp_path, {"mine/__init__.py": "import json, pytest", "mine/rewards.py": "def f(): return 1"})
    assert __import__("mine.rewards").rewards.f() == 1
    write(tmp_path, {"mine/rewards.py": "def f(): return 2"})
    code = UserCode.read("mine.rewards:f")
    write(tmp_path, {"mine/rewards.py": "def f(): return 3"})
    assert code.load()() == 2
    assert [path for path, _ in code.sources] == [f"{tmp_path}/mine/__init__.py", f"{tmp_path}/mine/rewards.py"]


def test_the_packages_of_another_environment_count_as_installed(tmp_path):
    sys.path.append(str(tmp_path / "other/site-packages"))
    write(tmp_path, {"other/site-packages/mine/__init__.py": "def f(): return 1"})
    code = UserCode.read("mine:f")
    assert (code.sources, code.load()()) == ((), 1)


def test_code_finds_files_beside_itself_and_a_traceback_shows_the_line_that_ran(tmp_path):
    source = "from pathlib import Path\ndef f():\n    raise KeyError(Path(__file__).with_name('key.txt').read_text())"
    write(tmp_path, {"main.py": source, "key.txt": "seven"})
    code = UserCode.read(f"{tmp_path}/main.py:f")
    write(tmp_path, {"main.py": "\n\nsomething = 'else'\n"})
    with pytest.raises(KeyError, match="seven") as caught:
        code.load()()
    assert "raise KeyError(Path" in user_traceback(caught.value)


def test_two_files_that_share_a_module_both_get_its_edit(tmp_path):
    write(tmp_path, dict.fromkeys(["a.py", "b.py"], "from helper import VALUE\ndef f(): return VALUE"))
    for value in (1, 2):
        write(tmp_path, {"helper.py": f"VALUE = {value}"})
        assert [load_callable(f"{tmp_path}/{name}.py:f")() for name in "ab"] == [value, value]


def test_a_long_chain_of_imports_is_read_but_not_a_clone_of_a_framework(tmp_path):
    chain = {f"m{number}.py": f"def f():\n    from . import m{number + 1}" for number in range(600)}
    write(tmp_path / "app/kit", chain)
    write(tmp_path / "clone/mine", chain | {"__init__.py": ""})
    write(tmp_path, {"app/main.py": "def f():\n    import kit.m0, mine.m0"})
    sys.path.append(str(tmp_path / "clone"))
    assert len(UserCode.read(f"{tmp_path}/app/main.py:f").sources) == 601
