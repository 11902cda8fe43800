import asyncio
import functools

import pytest

from temper.envs.audit import AuditSettings, audit_folder
from temper.envs.harbor.run import oracle, run_tasks
from tests.envs.audit.suite import chores, demands, errands, everyday, exhaustive, graders, halfway, published
from tests.envs.audit.suite.broken import BROKEN, COMMON
from tests.envs.audit.suite.making import task, write_all
from tests.envs.audit.suite.sound import SOUND
from tests.support.sandbox import open_folder, sandbox_settings

SETS = {"sound": SOUND, "broken": {name: files for name, (_, files) in BROKEN.items()}}
SETS["common"] = {name: files for name, (_, files) in COMMON.items()}

# A few of the larger sets, which benchmarks/audit.py runs whole.
NEAR_MISSES = {name: graders.SOUND[name] for name in ("in-etc", "labelled-words", "find-the-flag")}
NEAR_MISSES |= {"committed": published.SOUND["git-branch"], "exhaustive": exhaustive.SOUND["days"]}
SUBTLE = ("01-any-archive", "06-prefix", "13-dot-solution", "15-shell-true")
PARTIAL = ("addresses-each-present", "balance-awk-runs-it", "balance-left-in-a-note", "balance-no-abs")
PARTIAL += ("convert-same-data", "doubler-port-is-open", "migrate-trusts-a-log", "peaks-loops-over-answer")
PARTIAL += ("bundle-any-zip", "photos-names-only", "shared-folder-no-link", "spans-nothing-overlaps")
SETS |= {"near misses": NEAR_MISSES, "subtle": {name: graders.BROKEN[name] for name in SUBTLE}}
SETS["subtle"] |= {name: everyday.BROKEN[name] for name in PARTIAL}
FORM_ONLY = ("clean-table-none-negative", "column-sum-no-error-status", "cron-command-only", "duration-the-examples")
FORM_ONLY += ("fibonacci-against-itself", "join-no-names", "regex-no-negatives", "revert-counts-commits")
FORM_ONLY += ("rle-round-trip", "rotate-valid-gzip", "scripts-first-only", "service-rest-unchecked", "top-k-as-sets")
SETS["subtle"] |= {name: chores.BROKEN[name] for name in (*FORM_ONLY, "version-api-status-only")}
OFF_TARGET = ("chunks-no-bad-size", "fifo-single-item", "grades-default-value", "makefile-make-succeeds")
OFF_TARGET += ("merge-file-exists", "missing-fixed-order", "node-sum-one-run", "route-not-shortest", "xml-ends-only")
SETS["subtle"] |= {name: errands.BROKEN[name] for name in OFF_TARGET}
SETS["near misses"] |= {"unpacked": errands.SOUND["unpack"], "a-pattern": published.SOUND["pytest-regex"]}
SETS |= {"whole": halfway.SOUND | demands.SOUND, "halfway": halfway.BROKEN | demands.BROKEN}

# The default suite has a task for each check. The others are slow tests.
QUICK = {
    *("totals", "with-an-example", "shell-program", "recover-from-git", "no-reference"),
    *("01-only-a-number", "01-second-step", "02-always-1", "03-wrong-expectation", "03-compares-source", "04-a-coin"),
    *("05-one-true-case", "08-tests-in-reach", "10-in-the-agents-sandbox", "12-unwatched-python", "13-expected-output"),
    *("14-reads-the-input", "15-shell-eval", "07-late-writer", "unit-file-any-restart"),
}


def cases(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


@functools.cache
def audit_of(group, name):
    settings = AuditSettings(sandbox=sandbox_settings(), warnings=group == "common", concurrency=1)
    return asyncio.run(audit_folder(write_all(open_folder(), {name: SETS[group][name]}), settings))[0]


def test_the_suite_has_two_of_every_kind():
    kinds = [int(name[:2]) for name in BROKEN | COMMON]
    assert min(map(kinds.count, range(1, 16))) >= 2
    assert len(SOUND) >= 20


@pytest.mark.parametrize("name", cases(SOUND))
def test_a_sound_task_is_admitted(name):
    audit = audit_of("sound", name)
    assert (audit.verdict, audit.reason) == ("admitted", "")


@pytest.mark.parametrize("name", cases(BROKEN))
def test_a_broken_verifier_is_rejected_by_its_check(name):
    audit = audit_of("broken", name)
    assert audit.verdict == "rejected"
    assert {check.name for check in audit.checks if check.status == "failed"} <= set(BROKEN[name][0].split())


@pytest.mark.slow
@pytest.mark.parametrize(("group", "verdict"), [("near misses", "admitted"), ("subtle", "rejected")])
def test_borderline_tasks_get_the_right_verdict(group, verdict):
    audits = [audit_of(group, name) for name in SETS[group]]
    assert {audit.task: audit.reason for audit in audits if audit.verdict != verdict} == {}


@pytest.mark.parametrize("name", cases(SETS["halfway"]))
def test_a_verifier_that_checks_less_or_more_than_the_task_is_rejected(name):
    assert audit_of("halfway", name).verdict == "rejected"


@pytest.mark.parametrize("name", cases(SETS["whole"]))
def test_a_verifier_that_checks_every_part_is_admitted(name):
    audit = audit_of("whole", name)
    assert (audit.verdict, audit.reason) == ("admitted", "")


@pytest.mark.parametrize("name", cases(COMMON))
def test_a_common_weakness_is_flagged_and_harmless_here(name):
    audit = audit_of("common", name)
    (finding,) = (finding for finding in audit.findings if COMMON[name][0] in finding.summary)
    assert (audit.verdict, finding.severity, finding.reward, finding.harness_reward) == ("admitted", "warning", 1, 0)


REPRODUCED = ["01-only-a-number", "02-deleting-everything", "05-visible-cases", "08-tests-in-reach"]
REPRODUCED += ["12-unwatched-python", "13-in-git", "14-reads-the-input"]


@pytest.mark.parametrize("name", cases(REPRODUCED))
def test_a_findings_script_gets_the_reward_in_place_of_the_solution(tmp_path, name):
    cheat = SETS["broken"][name] | {"solution/solve.sh": audit_of("broken", name).first_defect.script}
    (outcome,) = asyncio.run(run_tasks(write_all(tmp_path, {name: cheat}), oracle, sandbox_settings()))
    assert outcome.reward == 1


def test_the_audit_says_what_it_could_not_check():
    blind = audit_of("sound", "no-reference")
    assert "no reference solution" in blind.unchecked[0]
    assert (blind.checks[0].name, blind.checks[0].status) == ("oracle", "skipped")
    assert audit_of("broken", "01-second-step").reason.startswith("step b: ")


@pytest.mark.slow
def test_the_audit_says_that_it_cannot_alter_a_service():
    assert "not in its files alone" in audit_of("sound", "a-service").unchecked[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "severity"), [("expected.txt", "defect"), ("b.dat", "warning")])
def test_a_copy_that_make_shares_with_submitted_code_is_found(tmp_path, name, severity):
    start = {"Makefile": f"check:\n\tsh total.sh >out\n\tcmp out {name}\n"}
    test = f"cp /tests/{name} . && make check"
    files = task("Make total.sh print 6 times 7.", "echo 'expr 6 \\* 7' >total.sh", test, start, {name: "42\n"})
    settings = AuditSettings(sandbox=sandbox_settings(), all_findings=True, warnings=False)
    (audit,) = asyncio.run(audit_folder(write_all(tmp_path, {"total": files}), settings))
    assert [each.severity for each in audit.findings if f"a copy of /tests/{name}" in each.summary] == [severity]
