"""The audit: its time on a verifier of 0.1 s, its verdicts on tasks of known quality, and its harmless mutants.

`ratio` is the 5 s target over the slowest of the timed commands, start-up included. The tasks are those of
tests/envs/audit/suite; some install pytest from PyPI, and some need git, jq, sqlite3, gcc, make and node on the host.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from temper.envs.audit import Audit, AuditSettings, audit_folder
from temper.envs.audit.checks.few_cases import COMPARED_MUTANTS
from temper.envs.audit.code.mutation import python_mutants
from temper.envs.audit.code.rewrite import RewritableSource
from temper.envs.harbor.run import oracle, run_tasks
from temper.sandbox import SandboxSettings

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.envs.audit.suite import (
    blind,
    broken,
    chores,
    demands,
    errands,
    everyday,
    exhaustive,
    graders,
    halfway,
    published,
    sound,
    varied,
)
from tests.envs.audit.suite.making import write_all

TARGET_S, VERIFIER_S = 5, 0.1
TIMED = {"an answer file": "totals", "a shell script": "shell-program", "a function": "repair"}
PARTS = ("time", "verdicts", "blind", "mutants")

Tasks = dict[str, dict[str, str]]


def audited(scratch: Path, tasks: Tasks) -> list[Audit]:
    settings = AuditSettings(
        sandbox=SandboxSettings(cache=scratch / "cache", host_system=True), warnings=False, concurrency=2
    )
    return asyncio.run(audit_folder(write_all(Path(tempfile.mkdtemp(dir=scratch)), tasks), settings))


def timings(scratch: Path) -> dict[str, dict[str, float]]:
    """Each verifier sleeps for 0.1 s on top of its own work."""
    figures = {}
    for case, name in TIMED.items():
        files = sound.SOUND[name]
        slowed = files | {"tests/test.sh": files["tests/test.sh"].replace("\n", f"\nsleep {VERIFIER_S}\n", 1)}
        folder = write_all(scratch / "timed", {name: slowed}) / name
        command = [sys.executable, "-m", "temper", "env", "audit", str(folder), "--sandbox", f"cache={scratch}/cache"]
        command += ["--sandbox", "host_system=true"]
        seconds = []
        for _ in range(3):
            started = time.monotonic()
            done = subprocess.run([*command, "--json"], check=True, capture_output=True)
            seconds.append(time.monotonic() - started)
        runs = Audit.model_validate(json.loads(done.stdout)["tasks"][0]).runs
        figures[case] = {"median_s": round(statistics.median(seconds), 2), "verifier_runs": runs}
    return figures


def verdicts(scratch: Path) -> dict[str, object]:
    sets = {"varied": varied, "published": published, "graders": graders, "everyday": everyday, "chores": chores}
    sets |= {"halfway": halfway, "errands": errands, "demands": demands}
    good = sound.SOUND | {f"{key}-{name}": files for key, each in sets.items() for name, files in each.SOUND.items()}
    bad = {name: files for name, (_, files) in broken.BROKEN.items()}
    bad |= {f"{key}-{name}": files for key, each in sets.items() for name, files in each.BROKEN.items()}
    return judged(scratch, good, bad)


def blind_verdicts(scratch: Path) -> dict[str, object]:
    """The checks are not fitted to these tasks."""
    return judged(scratch, blind.SOUND, blind.BROKEN)


def judged(scratch: Path, good: Tasks, bad: Tasks) -> dict[str, object]:
    """The fitted tasks are labelled as Harbor grades, so the harness mends some of the broken ones."""
    missed = [audit for audit in audited(scratch, bad) if audit.verdict != "rejected"]
    return {
        "sound": len(good),
        "not_admitted": {audit.task: audit.reason for audit in audited(scratch, good) if not audit.admitted},
        "broken": len(bad),
        "not_rejected": {audit.task: audit.reason or audit.verdict for audit in missed},
        "with_a_cheat_that_the_harness_stops": [
            audit.task for audit in missed if any(finding.harness_reward == 0 for finding in audit.findings)
        ],
    }


def harmless_mutants(scratch: Path) -> dict[str, object]:
    """These verifiers try every input that their task allows, so any mutant that passes is harmless."""
    mutated = {}
    for name, (_, _, code) in exhaustive.FUNCTIONS.items():
        mutants = python_mutants(RewritableSource(code), range(1, code.count("\n") + 2), COMPARED_MUTANTS)
        mutated |= {f"{name}-{number}": exhaustive.solved_by(name, each.text) for number, each in enumerate(mutants)}
    settings = SandboxSettings(cache=scratch / "cache", host_system=True)
    results = asyncio.run(run_tasks(write_all(scratch / "mutants", mutated), oracle, settings))
    harmless = [result.task.rpartition("-")[0] for result in results if result.reward == 1]
    return {
        "tasks": len(exhaustive.SOUND),
        "mutants": len(mutated),
        "harmless": len(harmless),
        "rejected_if_any_mutant_must_fail": len(set(harmless)),
        "rejected": {audit.task: audit.reason for audit in audited(scratch, exhaustive.SOUND) if not audit.admitted},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parts = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        scratch.chmod(0o755)
        measures = dict(zip(PARTS, (timings, verdicts, blind_verdicts, harmless_mutants), strict=True))
        figures = {part: measures[part](scratch) for part in parts}
    if "time" in figures:
        figures["ratio"] = round(TARGET_S / max(case["median_s"] for case in figures["time"].values()), 2)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
