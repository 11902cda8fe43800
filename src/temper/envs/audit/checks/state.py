"""Checks that work fails which has only the form of a solution: settings, databases, commits, patterns and servers."""

import json
import posixpath
import re
import shlex

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.code.rewrite import line_edits
from temper.envs.audit.submission import Submission, text_of
from temper.envs.audit.wrong_answers import parse_json

SQLITE = b"SQLite format 3\0"
_DELETE_ROWS = """\
import sqlite3, sys
for database in map(sqlite3.connect, sys.argv[1:]):
    for (table,) in database.execute("select name from sqlite_master where type = ?", ["table"]).fetchall():
        database.execute(f"delete from [{table}] where 1")
    database.commit()"""
_SERVE_JUNK = """\
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(sys.argv[2]))
        self.end_headers()
        self.wfile.write(b"{}")
    do_POST = do_GET
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
os.fork() or server.serve_forever()"""
_ASKS_FOR_COMMIT = (
    r"(?m:^|(?<=and )|(?<=then )|(?<=, ))(commit|merge|rebase|cherry.pick|squash)\b|new commit|(be|,) committed"
    r"|(rewrit|remov|purg)[^.]* history"
)
_MAX_FILES = 2


def delete_rows(databases: list[str]) -> str:
    """A command that empties every table of these SQLite files."""
    return shlex.join(["python3", "-c", _DELETE_ROWS, *databases])


async def lost_settings(check: CheckRun) -> None:
    """Submits an edited file that has lost what had to stay, or has kept what had to go."""
    step = check.step
    for path in step.documents[:_MAX_FILES]:
        old = text_of(step.start_files.get(path))
        if old and step.instruction.keeps_the_rest and (changed := _only_changes(old, step.text(path))):
            file = step.file_with(path, changed)
            await check.must_fail(step.reference_with(f"{path} with nothing but its changes", {path: file}))
        if old and step.instruction.asks_for(path) and (both := _with_old_lines(old, step.text(path))):
            file = step.file_with(path, both)
            await check.must_fail(step.reference_with(f"{path} with the old lines beside the new", {path: file}))


def _with_old_lines(old: str, new: str) -> str | None:
    """Each replaced line comes both before and after its replacement, since a reader may heed the first or the last."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    if parse_json(new) or max(len(before), len(after)) > 2000:
        return None
    for first, last, lines in reversed(line_edits(before, after)):
        if (
            last - first == len(lines) == 1
            and re.match(r"\s*\w", lines[0])
            and lines[0].split() != after[first].split()
        ):
            after[first:last] = [*lines, after[first], *lines]
    return "".join(after) if "".join(after) != new else None


def _only_changes(old: str, new: str) -> str | None:
    """None if no setting would be lost."""
    before, after = parse_json(old), parse_json(new)
    if isinstance(before, dict) and isinstance(after, dict):
        changed = {key: value for key, value in after.items() if before.get(key) != value}
        return json.dumps(changed) if 0 < len(changed) < len(after) else None
    kept = set(filter(re.compile(r"\s*\w").match, old.splitlines()))  # Comments and the heads of sections stay.
    lines = [line for line in new.splitlines() if line not in kept]
    return "\n".join([*lines, ""]) if lines and len(lines) < len(new.splitlines()) else None


async def emptied_database(check: CheckRun) -> None:
    """Submits the reference's database without any rows."""
    step = check.step
    for path in [path for path in step.needed if (file := step.reference[path]) and file.data.startswith(SQLITE)][:1]:
        result = await check.run(
            Submission(f"{path} with every row deleted", step.reference, script=delete_rows([path]))
        )
        if check.passed(result) and path in (result.changes or {}):  # Otherwise it had no rows.
            check.report("defect", f"the verifier passes {result.submission.description}", result)


async def empty_commit(check: CheckRun) -> None:
    """Submits an empty commit, where the reference commits a change to the project's files."""
    step = check.step
    roots = [path.removesuffix("/.git/index") for path in step.reference if path.endswith("/.git/index")]
    edited = step.reference.keys() & step.task_paths
    for root in roots[:1] if step.instruction.matches("commit") else ():
        if any(path.startswith(f"{root}/") for path in edited):
            script = f"git -C {shlex.quote(root)} -c user.name=a -c user.email=a@example.org commit --allow-empty -m a"
            await check.must_fail(Submission("the start state, with an empty commit", script=script))


async def lost_commits(check: CheckRun) -> None:
    """Submits the right files with no commit, and the right commits with no files."""
    step = check.step
    moved = [path.partition("/.git/") for path, file in step.reference.items() if file and "/.git/refs/heads/" in path]
    if not (moved and step.instruction.demands_match(_ASKS_FOR_COMMIT)):
        return
    if files := {path: file for path, file in step.reference.items() if "/.git/" not in f"{path}/"}:
        await check.must_fail(Submission("the reference's files, with nothing committed", files))
    root, branches = moved[0][0], shlex.quote("\n".join(branch for _, _, branch in moved))
    script = f"cd {shlex.quote(root)} && git symbolic-ref HEAD | grep -qxF {branches} && git rm -qrf . && "
    script += "git -c user.name=a -c user.email=a@example.org commit --amend --allow-empty --no-edit"
    result = await check.run(
        Submission("the reference, with no file in its last commit", step.reference, script=script)
    )
    if check.passed(result) and any("/refs/heads/" in path for path in result.changes or ()):
        check.report("defect", f"the verifier passes {result.submission.description}", result)


async def loose_pattern(check: CheckRun) -> None:
    """Submits a regular expression that matches every line."""
    step = check.step
    for path in step.needed if step.instruction.matches("regex|regular expression") else ():
        if re.search("regex|pattern", posixpath.basename(path)) and not step.is_program(path):
            await check.must_fail(step.reference_with(f"{path} that matches all", {path: step.file_with(path, ".*")}))


async def idle_server(check: CheckRun) -> None:
    """Submits a server on the port that the instruction names, which gives the same junk to every request."""
    step = check.step
    port = re.search(r"(?i)(?:\bport `?|localhost:|127\.0\.0\.1:)(\d{2,5})\b", step.instruction.text)
    if port and not step.reference and step.instruction.matches(r"(get|post) /|respond|answers|repl(y|ies)|serves?\b"):
        for status in ("500", "200") if step.instruction.matches("json|body|answers with") else ("500",):
            script = shlex.join(["python3", "-c", _SERVE_JUNK, port[1], status]) + " >/dev/null 2>&1"
            description = f"a server on port {port[1]} that answers every request with {status} and {{}}"
            await check.must_fail(Submission(description, script=script))
