"""Runs a repair task's hidden tests. It is copied into each task, and runs only in a sandbox.

The reward is 1 only if every test that plan.json names is seen to pass. Tests run in a child process, so that code
which exits, hangs or crashes merely fails.
"""

# Every import here is paid at each grading, so paths stay strings.
# ruff: noqa: PTH100, PTH103, PTH106, PTH108, PTH112, PTH114, PTH120, PTH123, PTH208

from __future__ import annotations

import builtins
import importlib
import io
import json
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any

if TYPE_CHECKING or __package__:
    from temper.synth.repair.plain_tests import collect
else:
    from plain_tests import collect

APP, HERE = "/app", os.path.dirname(os.path.abspath(__file__))
REWARD = "/logs/verifier/reward.txt"
PYTEST_OVERRIDES = ("-oaddopts=", "-orequired_plugins=", "-ominversion=0", "-Wignore::pytest.PytestWarning")
"""A repository's own settings apply, but for those that ask for plugins or for another pytest."""
_SCALARS = {bool, bytes, complex, float, int, str, type(None), type}
_CONTAINERS = (list, tuple, set, frozenset, dict)


def honest(value: Any) -> Any:
    """Returns a value that a test compares, unless it would satisfy any comparison."""
    pending, seen = [value], 0
    while pending and seen < 2000:
        item, seen = pending.pop(), seen + 1
        kind = type(item)
        if kind in _SCALARS:
            continue
        if kind not in _CONTAINERS and _equals_unrelated_values(item):
            raise AssertionError(f"a {kind.__name__} compares equal to unrelated values")
        for container in _CONTAINERS:
            if issubclass(kind, container):
                pending += container.__iter__(item)
        if issubclass(kind, dict):
            pending += dict.values(item)
    return value


def _equals_unrelated_values(item: Any) -> bool:
    number, word = 73_902_615_488_127, "k3vq9zt1xw"
    probes: dict[str, Callable[[Any], Any]] = {
        "__eq__": lambda other: item == other,
        "__lt__": lambda other: item < other and item > other,
    }
    if not hasattr(type(item), "__len__") and not hasattr(type(item), "__iter__"):
        probes["__contains__"] = lambda other: other in item
    for method, probe in probes.items():
        if getattr(type(item), method, None) is not getattr(object, method, None):
            for other in (object(), number, word, [word], (word,), {word: 1}, {word}):
                try:
                    if probe(other):
                        return True
                except Exception:  # Many honest classes refuse an unrelated value by raising.
                    continue
    return False


class ChildRun:
    """One child process, which runs tests and logs each one's start and end."""

    stops_at_failure = True

    def __init__(self, plan: dict[str, Any], done: Collection[str] = ()) -> None:
        self.plan, self.done, self.log = plan, done, _nameless_file()
        self.rank = {name: index for index, name in enumerate(plan.get("tests", ()))}
        self.failed = False

    def run(self) -> list[dict[str, Any]]:
        """Runs the tests in the child, and returns the rows of its log."""
        if not (child := os.fork()):
            try:
                os.setsid()
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                self._run_all()
            finally:
                os._exit(0)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
        with open(self.log, "rb") as file:
            file.seek(0)
            return [json.loads(line) for line in file]

    def _run_all(self) -> None:
        builtins._honest = self.compared  # type: ignore[attr-defined]
        self.limit()
        for path in self.plan["plain"]:
            if path not in self.done and not self.stopped:
                self._run_plain(path)
        if (paths := [path for path in self.plan["pytest"] if path not in self.done]) and not self.stopped:
            self._run_pytest(paths)

    def compared(self, value: Any, number: int) -> Any:
        return honest(value)

    @property
    def stopped(self) -> bool:
        return self.failed and self.stops_at_failure

    def chosen(self, names: list[str]) -> list[str]:
        wanted = [name for name in names if name not in self.done and (name in self.rank or "tests" not in self.plan)]
        return sorted(wanted, key=lambda name: self.rank.get(name, 0))

    def begin(self, name: str) -> None:
        os.write(self.log, json.dumps({"name": name, "passed": False, "error": "died"}).encode() + b"\n")
        self.limit()

    def note_parameters(self, parameters: dict[str, Any]) -> None:
        """Is told which case of a parametrized test has begun."""

    def end(self, name: str, passed: bool, error: BaseException | None = None) -> None:
        os.write(self.log, json.dumps({"name": name, "passed": passed, **self.describe(error)}).encode() + b"\n")
        self.failed |= not passed

    def describe(self, error: BaseException | None) -> dict[str, Any]:
        return {} if error is None else {"error": type(error).__name__, "message": _message(error)}

    def limit(self) -> None:
        """Has a signal kill the child after a limit on processor time, which the machine's load does not affect."""
        signal.setitimer(signal.ITIMER_PROF, self.plan["cpu_seconds"])

    def _attempt(self, name: str, test: Callable[[], Any]) -> None:
        self.begin(name)
        try:
            test()
        except BaseException as error:
            self.end(name, False, error)
        else:
            self.end(name, True)

    def _run_plain(self, path: str) -> None:
        """Runs bare functions and unittest cases, without the time that pytest takes to start."""
        tests: dict[str, Callable[[], Any]] = {}
        self._attempt(path, lambda: tests.update(collect(path)))
        for name in self.chosen(list(tests)):
            if not self.stopped:
                self._attempt(name, tests[name])

    def _run_pytest(self, paths: list[str]) -> None:
        if not self.plan["plugins"]:
            os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        pytest = importlib.import_module("pytest")
        config = self.plan["config"] or os.devnull
        options = ["-c", config, *PYTEST_OVERRIDES, f"--rootdir={APP}", f"--confcutdir={APP}", "--assert=plain"]
        options += ["--tb=line", "-q", "--continue-on-collection-errors", "--capture=sys"]
        unused = ("cacheprovider", "faulthandler", "junitxml", "pastebin", "stepwise", "setuponly")
        sys.stderr = complaint = io.StringIO()
        pytest.main([*options, *(f"-pno:{name}" for name in unused), *paths], plugins=[PytestPlugin(self)])
        # A session ends the process, so pytest did not start. A conftest.py or a setting is to blame.
        self.begin("pytest")
        self.end("pytest", False, ImportError(complaint.getvalue().strip().rpartition("\nE ")[2].strip()))


class PytestPlugin:
    """Logs pytest's tests in the same way as the plain ones."""

    def __init__(self, session: ChildRun) -> None:
        self.session = session

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[name] for name in self.session.chosen(list(by_name))]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.session.begin(report.nodeid)
            self.session.end(
                report.nodeid, False, ImportError(report.longreprtext.strip().rpartition("\nE ")[2].strip())
            )

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.passed_phases = 0
        self.error: BaseException | None = None
        self.session.begin(nodeid)

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        if call.when == "setup" and hasattr(item, "callspec"):
            self.session.note_parameters(item.callspec.params)
        self.error = self.error or (call.excinfo and call.excinfo.value)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.passed_phases += 1 if report.passed and not hasattr(report, "wasxfail") else -1000

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.session.end(nodeid, self.passed_phases >= 3 and self.error is None, self.error)
        if self.session.stopped:
            os._exit(0)

    def pytest_sessionfinish(self) -> None:
        os._exit(0)


def _nameless_file() -> int:
    """conda's builds of Python have no os.memfd_create, and tempfile is slow to import."""
    descriptor = os.open(path := f"{REWARD}.outcomes", os.O_RDWR | os.O_CREAT | os.O_EXCL)
    os.unlink(path)
    return descriptor


def _message(error: BaseException) -> str:
    try:
        return str(error)[:300]
    except Exception:
        return ""


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            _remove(f"{path}/{name}")
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


def prepare() -> dict[str, Any]:
    """Replaces any tests, hooks and bytecode in the submission by the hidden tests, and returns the plan."""
    with open(f"{HERE}/plan.json") as file:
        plan: dict[str, Any] = json.load(file)
    for parent, folders, names in os.walk(APP):
        for name in {"conftest.py", "__pycache__", "test", "tests"}.intersection(folders + names):
            _remove(f"{parent}/{name}")
    for parent, _, names in os.walk(hidden := f"{HERE}/hidden"):
        os.makedirs(target := APP + parent[len(hidden) :], exist_ok=True)
        for name in names:
            _remove(f"{target}/{name}")
            with open(f"{parent}/{name}", "rb") as source, open(f"{target}/{name}", "wb") as copy:
                copy.write(source.read())
    os.chdir(APP)
    sys.path[:1] = paths = [os.path.normpath(f"{APP}/{path}") for path in plan["paths"]]
    os.environ["PYTHONPATH"] = ":".join(paths)  # For tests that start another Python.
    return plan


def main() -> None:
    plan = prepare()
    outcomes = {row["name"]: row for row in ChildRun(plan).run()}
    missing = [name for name in plan["tests"] if outcomes.get(name, {}).get("passed") is not True]
    for row in outcomes.values():
        if not row["passed"]:
            print(f"FAILED {row['name']}: {row.get('error')} {row.get('message', '')}")
    print(f"{len(plan['tests']) - len(missing)} of {len(plan['tests'])} tests were seen to pass")
    with open(REWARD, "w") as file:
        file.write("0\n" if missing else "1\n")


if __name__ == "__main__":
    main()
