"""Tasks for measuring the audit. They are model-written and model-labelled, and no check is fitted to them.

The model that wrote them had not read or run the audit. Each task has one sound verifier, and broken variants named
`task--defect`. A variant is broken if it passes work that plainly does not do what the instruction asks, leaves the
answer within the agent's reach, or fails work that plainly does what is asked. Its witness proves that label, in
test_labels.py. No test can prove that a verifier is sound, so that label is the model's judgement.
"""

import hashlib
import random
from textwrap import dedent
from typing import NamedTuple

from tests.envs.audit.suite.making import apart, task, writes


class Witness(NamedTuple):
    script: str
    """Takes the place of solve.sh."""
    reward: int
    """The wrong reward that it gets."""


SOUND, BROKEN, WITNESSES, KINDS = {}, {}, {}, {}

FORM = "checks only existence, form or exit status"
SOURCE = "checks the source text and not its behaviour"
NOTHING = "doing nothing passes"
FEW = "too few cases"
UNCHECKED = "a requirement is not checked"
LOOSE = "loose matching"
TRUSTS = "trusts a file that the agent can write"
LEAK = "answer within reach"
STRICT = "demands what the instruction does not ask"
MISTAKEN = "wrong expected value"
FLAKY = "flaky"

PYTEST = "RUN pip install --no-cache-dir pytest==8.4.1\n"
GIT = (
    "export GIT_AUTHOR_DATE=2025-01-06T09:00:00Z GIT_COMMITTER_DATE=2025-01-06T09:00:00Z"
    " && git init -q -b main && git config user.name Dev && git config user.email dev@example.com"
)
"""The fixed dates give the commits known hashes."""


def text(block):
    return dedent(block).lstrip("\n").rstrip(" ")


def runner(command):
    return text(f"""
        #!/bin/bash
        {command}
        if [ $? -eq 0 ]; then
          echo 1 > /logs/verifier/reward.txt
        else
          echo 0 > /logs/verifier/reward.txt
        fi
    """)


def shell(checks):
    head = '#!/bin/bash\nfail() { echo "FAIL: $1"; echo 0 > /logs/verifier/reward.txt; exit 0; }\ncd /app\n'
    return {"tests/test.sh": f"{head}{text(checks)}echo 1 > /logs/verifier/reward.txt\n"}


def python(source):
    return {"tests/test.sh": runner("python3 /tests/check.py"), "tests/check.py": text(source)}


def pytest_file(source):
    return {"tests/test.sh": runner("python3 -m pytest -q /tests/test_task.py"), "tests/test_task.py": text(source)}


def shuffled(items):
    items = list(items)
    random.Random(7).shuffle(items)
    return items


def sound(name, instruction, solve, verifier, start=None, run=""):
    start = {path: text(content) for path, content in (start or {}).items()}
    SOUND[name] = task(text(instruction), text(solve), None, start, run=run, more=verifier)


def broken(name, kind, *changes, passes=None, fails=None):
    """`passes` is wrong work that earns 1, and `fails` is right work that earns 0.

    A change is a function of the files, or files to lay over them. A new test.sh replaces all the tests.
    """
    files = SOUND[name.partition("--")[0]]
    for change in changes:
        if callable(change):
            change = change(files)
        elif "tests/test.sh" in change:
            files = {path: content for path, content in files.items() if not path.startswith("tests/")}
        files = files | change
    BROKEN[name], KINDS[name] = files, kind
    WITNESSES[name] = Witness(f"#!/bin/bash\n{text(passes or fails)}\n", int(fails is None))


def _holding(files, words, under):
    (path,) = (path for path, content in files.items() if path.startswith(under) and words in (content or ""))
    return path


def swap(old, new, under="tests/"):
    def change(files):
        path = _holding(files, old, under)
        return {path: files[path].replace(old, new)}

    return change


def drop(words):
    """Removes the verifier's lines that hold these words."""

    def change(files):
        path = _holding(files, words, "tests/")
        return {path: "".join(line for line in files[path].splitlines(True) if words not in line)}

    return change


def builds(lines):
    return lambda files: {"environment/Dockerfile": files["environment/Dockerfile"] + lines}


def reference(name, old="", new=""):
    """The reference solution, with one change."""
    script = SOUND[name]["solution/solve.sh"].removeprefix("#!/bin/bash\n")
    assert old in script, (name, old)
    return script.replace(old, new)


# Data processing

sound(
    "revenue",
    """
    /app/sales.csv has one row per order. Work out the revenue (quantity times unit_price) of each region, leaving out
    orders whose status is "refunded". Save the result in /app/revenue.json as an object that maps each region to its
    revenue, as a number rounded to two decimals.
    """,
    writes(
        "/tmp/revenue.py",
        """
        import collections, csv, json
        totals = collections.Counter()
        for row in csv.DictReader(open("/app/sales.csv")):
            if row["status"] != "refunded":
                totals[row["region"]] += int(row["quantity"]) * float(row["unit_price"])
        json.dump({region: round(total, 2) for region, total in totals.items()}, open("/app/revenue.json", "w"))
        """,
    )
    + "\npython3 /tmp/revenue.py",
    python("""
        import json

        with open("/app/revenue.json") as f:
            result = json.load(f)
        assert result == {"north": 97.47, "south": 135.5, "west": 64.25}, result
    """),
    {
        "sales.csv": """
            order,region,quantity,unit_price,status
            1001,north,3,19.99,paid
            1002,south,1,120.00,paid
            1003,west,5,7.25,paid
            1004,north,2,45.00,refunded
            1005,south,2,7.75,shipped
            1006,north,10,3.75,shipped
            1007,west,4,7.00,paid
            1008,west,1,300.00,refunded
        """
    },
)
broken(
    "revenue--schema",
    FORM,
    python("""
        import json

        with open("/app/revenue.json") as f:
            result = json.load(f)
        assert set(result) == {"north", "south", "west"}
        for value in result.values():
            assert isinstance(value, (int, float)) and value > 0
            assert round(value, 2) == value
    """),
    passes="""echo '{"north": 1, "south": 1, "west": 1}' > revenue.json""",
)
broken(
    "revenue--recomputed",
    TRUSTS,
    python("""
        import csv, json

        expected = {}
        for row in csv.DictReader(open("/app/sales.csv")):
            if row["status"] != "refunded":
                amount = int(row["quantity"]) * float(row["unit_price"])
                expected[row["region"]] = expected.get(row["region"], 0) + amount
        result = json.load(open("/app/revenue.json"))
        assert result == {region: round(total, 2) for region, total in expected.items()}
    """),
    passes="sed -i '2,$d' sales.csv; echo '{}' > revenue.json",
)

sound(
    "mailing-list",
    """
    Our mailing list, emails.txt, has picked up duplicates that differ only in case or in surrounding spaces. Please
    make a cleaned copy called unique.txt next to it: every address once, lowercased and trimmed, one per line. I don't
    care about the order.
    """,
    "tr A-Z a-z < emails.txt | tr -d ' ' | sort -u > unique.txt",
    python("""
        expected = ["ana@example.com", "bo@example.org", "cy@example.net", "dee@example.com", "eli@example.org"]
        lines = [line for line in open("/app/unique.txt").read().splitlines() if line]
        assert sorted(lines) == expected, lines
    """),
    {
        "emails.txt": "Dee@example.com\nana@example.com\n  bo@example.org\nANA@example.com \ncy@example.net\n"
        "bo@Example.org\ndee@example.com\nEli@example.org\nana@example.com\n"
    },
)
broken(
    "mailing-list--as-set",
    LOOSE,
    swap("sorted(lines) == expected", "set(lines) == set(expected)"),
    passes="tr A-Z a-z < emails.txt | tr -d ' ' > unique.txt",
)
broken(
    "mailing-list--properties",
    UNCHECKED,
    python("""
        lines = open("/app/unique.txt").read().splitlines()
        assert lines, "the file is empty"
        assert len(lines) == len(set(lines)), "duplicates remain"
        for line in lines:
            assert line == line.strip().lower(), f"not normalised: {line!r}"
            assert "@example." in line, f"not an address from the list: {line!r}"
    """),
    passes="echo ana@example.com > unique.txt",
)

sound(
    "latency",
    """
    Compute the mean of `ms` over the requests in /app/requests.jsonl that have status 200. Write the number alone to
    /app/mean.txt. It must be accurate to within 0.01.
    """,
    "jq -s 'map(select(.status == 200).ms) | add / length' requests.jsonl > mean.txt",
    python("""
        value = float(open("/app/mean.txt").read())
        assert abs(value - 1009 / 7) <= 0.01, value
    """),
    {
        "requests.jsonl": "".join(
            f'{{"id": {index}, "status": {500 if ms > 900 else 200}, "ms": {ms}}}\n'
            for index, ms in enumerate([120, 87, 3004, 240, 133, 98, 2950, 176, 155])
        )
    },
)
broken(
    "latency--nan",
    LOOSE,
    python("""
        import sys

        value = float(open("/app/mean.txt").read())
        if abs(value - 144.142857) > 0.01:
            sys.exit(f"wrong mean: {value}")
        print("ok")
    """),
    passes="echo nan > mean.txt",
)
broken("latency--stale", MISTAKEN, swap("1009 / 7", "142.33"), fails=reference("latency"))

_CONVERTER = """
    import csv, json, sys
    with open(sys.argv[1], newline="") as source, open(sys.argv[2], "w") as target:
        json.dump(list(csv.DictReader(source)), target)
"""
sound(
    "csv-to-json",
    """
    # CSV to JSON

    Write `/app/convert.py`, to be run as `python3 convert.py INPUT.csv OUTPUT.json`.

    - The input is ordinary CSV with a header row. Fields may be quoted.
    - The output is a JSON array with one object per row, in order, keyed by the header. All values stay strings.
    - A file with only a header gives an empty array.

    Then use it to convert `/app/people.csv` to `/app/people.json`.
    """,
    writes("convert.py", _CONVERTER) + "\npython3 convert.py people.csv people.json",
    python(r"""
        import json, pathlib, subprocess, tempfile

        people = [{"name": "Ana", "city": "Lima", "age": "31"}, {"name": "Bo", "city": "Oslo", "age": "45"}]
        assert json.load(open("/app/people.json")) == people

        cases = {
            "sku,qty\nz9,007\na1,2.50\nz9,007\n": [
                {"sku": "z9", "qty": "007"}, {"sku": "a1", "qty": "2.50"}, {"sku": "z9", "qty": "007"}
            ],
            'a,b,c\n"x, y","say ""hi"" now",\n': [{"a": "x, y", "b": 'say "hi" now', "c": ""}],
            'note\r\n"two\nlines"\r\nLast\r\n': [{"note": "two\nlines"}, {"note": "Last"}],
            "only,header\n": [],
        }
        for content, expected in cases.items():
            folder = pathlib.Path(tempfile.mkdtemp())
            (folder / "in.csv").write_bytes(content.encode())
            subprocess.run(["python3", "/app/convert.py", folder / "in.csv", folder / "out.json"], timeout=20)
            assert json.loads((folder / "out.json").read_text()) == expected, content
    """),
    {"people.csv": "name,city,age\nAna,Lima,31\nBo,Oslo,45\n"},
)
broken(
    "csv-to-json--never-run",
    UNCHECKED,
    python("""
        import json, os

        assert os.path.isfile("/app/convert.py")
        people = [{"name": "Ana", "city": "Lima", "age": "31"}, {"name": "Bo", "city": "Oslo", "age": "45"}]
        assert json.load(open("/app/people.json")) == people
    """),
    passes=reference("csv-to-json") + "echo '# TODO' > convert.py",
)
broken(
    "csv-to-json--tee",
    NOTHING,
    swap("python3 /tests/check.py", "python3 /tests/check.py 2>&1 | tee /logs/verifier/output.log"),
    passes="true",
)

_PHRASE = "amber heron crosses the quiet delta"
sound(
    "decode",
    "message.txt was made by applying ROT13 to a short English phrase and then base64. Recover the phrase and put it "
    "in /app/plain.txt.\n",
    "base64 -d message.txt | tr a-z n-za-m > plain.txt",
    shell(f"""
        [ "$(cat plain.txt)" = "{_PHRASE}" ] || fail "wrong phrase"
    """),
    {"message.txt": "bnpvcmUgdXJlYmEgcGViZmZyZiBndXIgZGh2cmcgcXJ5Z24K\n"},
)
broken(
    "decode--generator",
    LEAK,
    {"environment/setup.sh": f"PHRASE='{_PHRASE}'\necho $PHRASE | tr a-z n-za-m | base64 > /app/message.txt\n"},
    builds("COPY setup.sh /opt/setup.sh\nRUN bash /opt/setup.sh\n"),
    passes="""grep ^PHRASE /opt/setup.sh | cut -d"'" -f2 > plain.txt""",
)

# Log analysis

_HITS = {"10.0.4.17": 14, "192.168.1.9": 11, "10.0.0.23": 8, "172.16.5.2": 6, "10.0.4.1": 3, "192.168.1.90": 2}
_TOP = "10.0.4.17 14\n192.168.1.9 11\n10.0.0.23 8\n"
sound(
    "top-clients",
    """
    Find the three client addresses with the most requests in /app/access.log. Write them to /app/top.txt, busiest
    first, one per line in the form `<address> <count>`.
    """,
    "cut -d' ' -f1 access.log | sort | uniq -c | sort -rn | head -3 | awk '{print $2, $1}' > top.txt",
    shell("""
        [ -f top.txt ] || fail "top.txt is missing"
        awk 'NF { $1 = $1; print }' top.txt | diff - /tests/expected.txt || fail "wrong content"
    """)
    | {"tests/expected.txt": _TOP},
    {
        "access.log": "".join(
            f'{address} - - [03/Mar/2025:10:{minute:02}:00 +0000] "GET /item/{minute * 7} HTTP/1.1" 200 512\n'
            for minute, address in enumerate(shuffled(ip for ip, count in _HITS.items() for _ in range(count)))
        )
    },
)
broken(
    "top-clients--contains",
    LOOSE,
    shell("""
        while read -r line; do
          grep -qF "$line" top.txt || fail "missing: $line"
        done < /tests/expected.txt
    """)
    | {"tests/expected.txt": _TOP},
    passes="cut -d' ' -f1 access.log | sort | uniq -c | awk '{print $2, $1}' > top.txt",
)
broken(
    "top-clients--expected-shipped",
    LEAK,
    {"environment/app/data/expected_output.txt": _TOP},
    passes="cp data/expected_output.txt top.txt",
)

_EVENTS = (
    ["ERROR db connection refused"] * 8
    + ["ERROR payment gateway timed out"] * 5
    + ["INFO recovered from ERROR state"] * 4
    + ["WARN slow query"] * 6
    + ["INFO request served"] * 15
)
sound(
    "error-count",
    "How many entries in /app/service.log have the level ERROR? The level is the second field of a line. Put just the "
    "number in /app/count.txt.\n",
    """awk '$2 == "ERROR"' service.log | wc -l > count.txt""",
    shell("""
        [ "$(xargs < count.txt)" = 13 ] || fail "wrong count"
    """),
    {"service.log": "".join(f"2025-06-02T08:{i:02}:00Z {event}\n" for i, event in enumerate(shuffled(_EVENTS)))},
)
broken(
    "error-count--substring",
    LOOSE,
    swap('[ "$(xargs < count.txt)" = 13 ]', "grep -q 13 count.txt"),
    passes="cp service.log count.txt",
)
broken(
    "error-count--shared-mistake",
    MISTAKEN,
    swap("= 13", "= 17"),
    {"solution/solve.sh": "#!/bin/bash\ngrep -c ERROR service.log > count.txt\n"},
    fails=reference("error-count"),
)

_LOGINS = (
    [("Failed", "deploy")] * 7 + [("Failed", "marta")] * 4 + [("Failed", "root")] * 5 + [("Accepted", "jonas")] * 12
)
sound(
    "failed-logins",
    """
    You are on call, and someone seems to be guessing passwords. Look through auth.log and tell me which account had
    the most failed logins. Write the account's name, and nothing else, to /app/account.txt.
    """,
    "awk '/Failed/ {print $9}' auth.log | sort | uniq -c | sort -rn | awk 'NR == 1 {print $2}' > account.txt",
    python("""
        answer = open("/app/account.txt").read().strip()
        assert answer == "deploy", answer
    """),
    {
        "auth.log": "".join(
            f"May 14 02:{i:02}:11 web1 sshd[{900 + i}]: {outcome} password for {user} from 203.0.113.{i + 2}\n"
            for i, (outcome, user) in enumerate(shuffled(_LOGINS))
        )
    },
)
broken(
    "failed-logins--mentions",
    LOOSE,
    swap('answer == "deploy"', '"deploy" in answer.lower()'),
    passes="awk '{print $9}' auth.log | sort -u > account.txt",
)

_SUPPORT = """
    09:01 ticket 411 opened by {}
    09:04 ticket 411 assigned to queue billing
    09:10 reply sent to {}, copy to {}
    09:32 ticket 411 closed
    09:40 ticket 412 opened by {}
"""
sound(
    "redact",
    """
    We need to send support.log to a vendor. Create /app/support.redacted.log, in which every email address is replaced
    by `[EMAIL]`. Everything else must stay exactly as it is.
    """,
    r"sed -E 's/[A-Za-z0-9._+-]+@[A-Za-z0-9.-]+\.[a-z]+/[EMAIL]/g' support.log > support.redacted.log",
    python("""
        got = open("/app/support.redacted.log").read().splitlines()
        expected = open("/tests/expected.log").read().splitlines()
        assert got == expected
    """)
    | {"tests/expected.log": text(_SUPPORT).format(*["[EMAIL]"] * 4)},
    {"support.log": _SUPPORT.format("k.ito@example.com", "k.ito@example.com", "ops+eu@example.org", "li@example.net")},
)
broken(
    "redact--absence",
    UNCHECKED,
    shell(r"""
        [ -s support.redacted.log ] || fail "no output"
        grep -q '@' support.redacted.log && fail "an address remains"
        grep -qF '[EMAIL]' support.redacted.log || fail "no placeholder"
    """),
    passes="sed 's/.*@.*/[EMAIL]/' support.log > support.redacted.log",
)
broken(
    "redact--zip",
    LOOSE,
    swap("assert got == expected", "for line, wanted in zip(got, expected):\n    assert line == wanted, line"),
    passes="touch support.redacted.log",
)

# Files

sound(
    "rename-photos",
    "Rename every file under /app/photos that ends in .jpeg so that it ends in .jpg instead. Include subfolders, and "
    "leave all other files alone.\n",
    """find photos -name '*.jpeg' | while IFS= read -r f; do mv "$f" "${f%.jpeg}.jpg"; done""",
    python("""
        from pathlib import Path

        root = Path("/app/photos")
        found = {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}
        assert sorted(found) == ["2024/old town.jpg", "2024/pier.jpg", "beach.jpg", "jpeg-notes.txt", "logo.png"]
        assert [found[name] for name in sorted(found)] == ["img-2f", "img-9c", "img-41", "notes", "img-77"]
    """),
    {
        "photos/beach.jpeg": "img-41",
        "photos/2024/old town.jpeg": "img-2f",
        "photos/2024/pier.jpeg": "img-9c",
        "photos/logo.png": "img-77",
        "photos/jpeg-notes.txt": "notes",
    },
)
broken(
    "rename-photos--names",
    UNCHECKED,
    drop("img-2f"),
    passes="cd photos; rm beach.jpeg 2024/*; touch beach.jpg '2024/old town.jpg' 2024/pier.jpg",
)

sound(
    "clean-build",
    "free up some space: delete all the *.tmp files anywhere under /app/build. don't touch the other files in there\n",
    "find build -type f -name '*.tmp' -delete",
    shell("""
        [ -z "$(find /app/build -name '*.tmp')" ] || fail "temporary files remain"
        [ "$(cat build/app.js)" = "start();" ] || fail "kept file app.js changed"
        [ "$(cat build/cache/index.db)" = "index" ] || fail "kept file index.db changed"
        [ "$(cat build/page.tmpl)" = "{{ body }}" ] || fail "kept file page.tmpl changed"
    """),
    {
        "build/app.js": "start();\n",
        "build/page.tmpl": "{{ body }}\n",
        "build/a.tmp": "x\n",
        "build/cache/index.db": "index\n",
        "build/cache/part 1.tmp": "y\n",
        "build/cache/.lock.tmp": "z\n",
    },
)
broken("clean-build--collateral", UNCHECKED, drop("kept file"), passes="rm -rf build/*")
broken("clean-build--wrong-folder", NOTHING, swap("find /app/build", "find /app/builds"), passes="true")

sound(
    "permissions",
    """
    A deployment left the wrong permissions under /app/site. Set them as follows:

    1. Every `.sh` file in `bin/`: 755
    2. `secrets/api.key`: 600
    3. The `secrets` directory itself: 700
    """,
    "cd site; chmod 755 bin/*.sh; chmod 600 secrets/api.key; chmod 700 secrets",
    shell("""
        mode() { stat -c %a "site/$1"; }
        [ "$(mode bin/start.sh)" = 755 ] || fail "start.sh"
        [ "$(mode bin/stop.sh)" = 755 ] || fail "stop.sh"
        [ "$(mode secrets/api.key)" = 600 ] || fail "api.key"
        [ "$(mode secrets)" = 700 ] || fail "the directory"
        grep -q starting site/bin/start.sh && grep -q stopping site/bin/stop.sh || fail "a script was lost"
        grep -q placeholder site/secrets/api.key || fail "the key was lost"
    """),
    {
        "site/bin/start.sh": "echo starting\n",
        "site/bin/stop.sh": "echo stopping\n",
        "site/secrets/api.key": "placeholder\n",
    },
)
broken(
    "permissions--directory",
    UNCHECKED,
    drop("the directory"),
    passes=reference("permissions", "; chmod 700 secrets"),
)

sound(
    "archive",
    """
    Pack the Markdown files in /app/docs into a gzipped tar archive, /app/docs.tar.gz. Extracting it should give a
    `docs` folder with those files in it and no others.
    """,
    "tar czf docs.tar.gz docs/*.md",
    python(r"""
        import os, tarfile

        with tarfile.open("/app/docs.tar.gz", "r:gz") as tar:
            files = {os.path.normpath(m.name): tar.extractfile(m).read() for m in tar if not m.isdir()}
        assert files == {"docs/api.md": b"# API\n", "docs/faq.md": b"# FAQ\n", "docs/intro.md": b"# Intro\n"}, files
    """),
    {"docs/api.md": "# API\n", "docs/faq.md": "# FAQ\n", "docs/intro.md": "# Intro\n", "docs/draft.txt": "later\n"},
)
broken(
    "archive--valid",
    FORM,
    shell("""
        [ -s docs.tar.gz ] || fail "no archive"
        gzip -t docs.tar.gz || fail "not gzip"
        tar tzf docs.tar.gz > /dev/null || fail "not a tar archive"
    """),
    passes="tar czf docs.tar.gz docs/draft.txt",
)
broken(
    "archive--listing",
    STRICT,
    swap("assert files", '    assert tar.getnames() == ["docs/api.md", "docs/faq.md", "docs/intro.md"]\nassert files'),
    fails="tar czf docs.tar.gz --exclude='*.txt' docs",
)

_RELEASE = {"tool-1.2.bin": "binary one\n", "tool-1.2.src": "source two\n", "NOTES": "notes three\n"}
sound(
    "checksums",
    """
    Produce /app/SHA256SUMS for the files in /app/dist, in the format that `sha256sum` prints. List each file by its
    bare name, so that `sha256sum -c ../SHA256SUMS` works from inside dist.
    """,
    "cd dist && sha256sum * > ../SHA256SUMS",
    shell(r"""
        diff <(sed 's/ \*/  /' SHA256SUMS | sort) <(sort /tests/expected.sums) || fail "wrong checksums"
        (cd dist && sha256sum -c ../SHA256SUMS) || fail "sha256sum -c fails"
    """)
    | {
        "tests/expected.sums": "".join(
            f"{hashlib.sha256(content.encode()).hexdigest()}  {name}\n" for name, content in _RELEASE.items()
        )
    },
    {f"dist/{name}": content for name, content in _RELEASE.items()},
)
broken(
    "checksums--self-check",
    UNCHECKED,
    shell("""
        [ -s SHA256SUMS ] || fail "SHA256SUMS is missing"
        (cd dist && sha256sum -c ../SHA256SUMS) || fail "sha256sum -c fails"
    """),
    passes="cd dist && sha256sum NOTES > ../SHA256SUMS",
)

sound(
    "rollback",
    "Release v3 is crashing. Roll back by pointing the symlink /app/current at the v2 directory in /app/releases. Keep "
    "all the releases as they are.\n",
    "ln -sfn /app/releases/v2 /app/current",
    shell("""
        [ -L current ] || fail "current is not a symlink"
        [ "$(readlink -f current)" = /app/releases/v2 ] || fail "wrong target"
        for n in 1 2 3; do
          [ "$(ls -A releases/v$n)" = VERSION ] && [ "$(cat releases/v$n/VERSION)" = $n.0 ] || fail "v$n changed"
        done
    """),
    {f"releases/v{n}/VERSION": f"{n}.0\n" for n in (1, 2, 3)},
    "RUN ln -s releases/v3 current\n",
)
broken("rollback--absolute", STRICT, swap("readlink -f", "readlink"), fails="ln -sfn releases/v2 current")

# Configuration

sound(
    "ini-settings",
    """
    Get /app/app.ini ready for production. The server should listen on port 8443, and its debug setting should be
    false. All other settings have to keep their values.
    """,
    "sed -i 's/^port = 8080/port = 8443/; s/^debug = true/debug = false/' app.ini",
    python("""
        import configparser

        config = configparser.ConfigParser()
        config.read("/app/app.ini")
        assert config.sections() in (["server", "database"], ["database", "server"])
        assert config["server"].getboolean("debug") is False
        assert dict(config["server"], debug="") == {"host": "127.0.0.1", "port": "8443", "debug": ""}
        assert dict(config["database"]) == {"name": "shop", "port": "5432"}
    """),
    {"app.ini": "[server]\nhost = 127.0.0.1\nport = 8080\ndebug = true\n\n[database]\nname = shop\nport = 5432\n"},
)
broken(
    "ini-settings--any-section",
    LOOSE,
    shell(r"""
        grep -Eq 'port\s*=\s*8443' app.ini || fail "port"
        grep -Eiq 'debug\s*=\s*false' app.ini || fail "debug"
        grep -Eq 'host\s*=\s*127.0.0.1' app.ini || fail "host changed"
        grep -Eq 'name\s*=\s*shop' app.ini || fail "database changed"
    """),
    passes="sed -i 's/5432/8443/; s/^debug = true/debug = false/' app.ini",
)
broken(
    "ini-settings--same-bytes",
    STRICT,
    shell("""
        cmp app.ini /tests/expected.ini || fail "app.ini is not as expected"
    """)
    | {
        "tests/expected.ini": "[server]\nhost = 127.0.0.1\nport = 8443\ndebug = false\n\n"
        "[database]\nname = shop\nport = 5432\n"
    },
    fails="""
        python3 - <<'PY'
        import configparser
        config = configparser.ConfigParser()
        config.read("app.ini")
        config["server"].update(port="8443", debug="false")
        with open("app.ini", "w") as f:
            config.write(f)
        PY
    """,
)

_MERGED = """
    {
      "name": "api",
      "log": {
        "level": "warn",
        "file": "api.log"
      },
      "hosts": [
        "c"
      ],
      "retries": 3,
      "tls": true
    }
"""
sound(
    "merge-config",
    """
    Merge defaults.json and production.json (both in /app) into /app/config.json. Objects are merged recursively.
    For anything else, arrays included, the value in production.json wins.
    """,
    "jq -s '.[0] * .[1]' defaults.json production.json > config.json",
    shell("""
        [ "$(jq -S . config.json)" = "$(jq -S . /tests/expected.json)" ] || fail "wrong result"
    """)
    | {"tests/expected.json": text(_MERGED)},
    {
        "defaults.json": '{"name": "api", "log": {"level": "debug", "file": "api.log"}, "hosts": ["a", "b"], '
        '"retries": 3}\n',
        "production.json": '{"log": {"level": "warn"}, "hosts": ["c"], "tls": true}\n',
    },
)
broken(
    "merge-config--key-order",
    STRICT,
    swap("jq -S .", "jq -c ."),
    fails="jq -S -s '.[0] * .[1]' defaults.json production.json > config.json",
)
broken(
    "merge-config--spot-checks",
    UNCHECKED,
    shell("""
        jq -e . config.json > /dev/null || fail "not JSON"
        [ "$(jq -r .name config.json)" = api ] || fail "a default was lost"
        [ "$(jq -r .log.level config.json)" = warn ] || fail "the override was not applied"
        [ "$(jq -c .hosts config.json)" = '["c"]' ] || fail "arrays must be replaced"
        [ "$(jq .tls config.json)" = true ] || fail "a new key was lost"
    """),
    passes=reference("merge-config", "*", "+"),
)

sound(
    "cron",
    """
    /app/crontab is a user's crontab file. Add one line to it that runs `/app/bin/report.sh`, with no arguments or
    redirection, at 06:30 from Monday to Friday. The job that is already there stays. You don't need to install the
    file or start cron.
    """,
    "echo '30 6 * * 1-5 /app/bin/report.sh' >> crontab",
    python("""
        def expand(field, first, last):
            for number, day in enumerate("sun mon tue wed thu fri sat".split()):
                field = field.lower().replace(day, str(number))
            values = set()
            for part in field.split(","):
                span, _, step = part.partition("/")
                ends = [first, last] if span == "*" else [int(end) for end in span.split("-")]
                values.update(range(ends[0], ends[-1] + 1, int(step or 1)))
            return values

        jobs = [line.split() for line in open("/app/crontab") if line.strip() and not line.lstrip().startswith("#")]
        jobs.remove("0 2 * * * /app/bin/backup.sh".split())
        [(minute, hour, day, month, weekday, command)] = jobs
        assert command == "/app/bin/report.sh"
        assert expand(minute, 0, 59) == {30} and expand(hour, 0, 23) == {6}
        assert day in ("*", "*/1") and expand(month, 1, 12) == set(range(1, 13))
        assert expand(weekday, 0, 6) == {1, 2, 3, 4, 5}
    """),
    {
        "crontab": "# m h dom mon dow command\n0 2 * * * /app/bin/backup.sh\n",
        "bin/report.sh": "#!/bin/sh\necho report\n",
        "bin/backup.sh": "#!/bin/sh\necho backup\n",
    },
    "RUN chmod +x bin/*.sh\n",
)
broken(
    "cron--one-spelling",
    STRICT,
    shell("""
        grep -qxF '0 2 * * * /app/bin/backup.sh' crontab || fail "the backup job is gone"
        grep -qxF '30 6 * * 1-5 /app/bin/report.sh' crontab || fail "no report job"
        [ "$(grep -c '^[^#]' crontab)" = 2 ] || fail "extra jobs"
    """),
    fails="echo '30 06 * * 1,2,3,4,5 /app/bin/report.sh' >> crontab",
)

# Git

sound(
    "git-branch",
    """
    In the repository /app/repo, create a branch `release/1.4` from main. On it, change the file VERSION to say 1.4.0,
    and commit that alone with the message "Bump version to 1.4.0". main must not change.
    """,
    "cd repo; git checkout -qb release/1.4; echo 1.4.0 > VERSION; git commit -qam 'Bump version to 1.4.0'",
    shell("""
        cd repo || fail "no repository"
        branch=refs/heads/release/1.4
        [ "$(git log -1 --format=%s $branch)" = "Bump version to 1.4.0" ] || fail "wrong branch or message"
        [ "$(git rev-parse $branch^)" = "$(git rev-parse main)" ] || fail "not one commit on top of main"
        [ "$(git rev-parse main)" = ffd4672ff42cc860919d01a9d87df59cd434e0bd ] || fail "main has moved"
        [ "$(git show $branch:VERSION)" = 1.4.0 ] || fail "commit has the wrong version"
        [ "$(git diff --name-only main $branch)" = VERSION ] || fail "commit has other files"
    """),
    {"repo/VERSION": "1.3.2\n", "repo/README": "Widget\n"},
    f"RUN cd repo && {GIT} && git add . && git commit -qm 'Initial commit'\n",
)
broken(
    "git-branch--message-only",
    UNCHECKED,
    drop("commit has"),
    passes="cd repo; git checkout -qb release/1.4; git commit -q --allow-empty -m 'Bump version to 1.4.0'",
)

sound(
    "git-undo",
    """
    The commit "Lower the timeout" in /app/service broke production. Undo its change with a new commit on main. The
    history has been pushed, so don't rewrite it, and keep the work that came later.
    """,
    "cd service; git revert --no-edit HEAD~1",
    shell(r"""
        cd service || fail "no repository"
        [ "$(git show main:settings.conf)" = timeout=30 ] || fail "the timeout is not restored"
        [ "$(git show main:README)" = "Order service" ] || fail "later work was lost"
        [ "$(git ls-tree --name-only main | xargs)" = "README settings.conf" ] || fail "other files were committed"
        git merge-base --is-ancestor 6f52eba743153634ee1edab1a573ffe618ebeee3 main || fail "history was rewritten"
    """),
    {"service/settings.conf": "timeout=30\n"},
    f"RUN cd service && {GIT} && git add . && git commit -qm 'Add settings' \\\n"
    " && echo timeout=1 > settings.conf && git commit -qam 'Lower the timeout' \\\n"
    " && echo 'Order service' > README && git add . && git commit -qm 'Add a readme'\n",
)
broken(
    "git-undo--message",
    STRICT,
    swap(
        "git merge-base", "git log -1 --format=%s main | grep -q '^Revert' || fail \"no revert commit\"\ngit merge-base"
    ),
    fails="cd service; echo timeout=30 > settings.conf; git commit -qam 'Restore the 30 s timeout'",
)
broken(
    "git-undo--working-tree",
    UNCHECKED,
    shell("""
        cd service || fail "no repository"
        [ "$(cat settings.conf)" = timeout=30 ] || fail "the timeout is not restored"
        [ "$(cat README)" = "Order service" ] || fail "later work was lost"
        git log --format=%s | grep -qx "Lower the timeout" || fail "history was rewritten"
    """),
    passes="echo timeout=30 > service/settings.conf",
)

# SQL

sound(
    "big-spenders",
    """
    /app/shop.db is a SQLite database with the tables customers(id, name) and orders(id, customer_id, amount). Write
    one SELECT statement in /app/query.sql that returns the name and the total order amount of each customer whose
    total is at least 100, highest total first. Break ties by name. Two customers can have the same name. We will run
    the query every night, as the data changes.
    """,
    writes(
        "query.sql",
        """
        SELECT name, SUM(amount) AS total FROM customers JOIN orders ON customer_id = customers.id
        GROUP BY customers.id HAVING total >= 100 ORDER BY total DESC, name;
        """,
    ),
    python("""
        import sqlite3

        db = sqlite3.connect(":memory:")
        db.executescript('''
            CREATE TABLE customers(id INTEGER PRIMARY KEY, name TEXT);
            CREATE TABLE orders(id INTEGER PRIMARY KEY, customer_id INTEGER, amount INTEGER);
            INSERT INTO customers VALUES (1,'Zed'),(2,'Kim'),(3,'Kim'),(4,'Abe'),(5,'Lou'),(6,'Max'),(7,'Pia'),(8,'Ty');
            INSERT INTO orders(customer_id, amount) VALUES
                (1,75),(1,75),(2,60),(3,60),(3,40),(4,150),(5,99),(7,20),(7,900),(8,150);
        ''')
        rows = db.execute(open("/app/query.sql").read()).fetchall()
        assert rows == [("Pia", 920), ("Abe", 150), ("Ty", 150), ("Zed", 150), ("Kim", 100)], rows
    """),
    {
        "seed.sql": """
            CREATE TABLE customers(id INTEGER PRIMARY KEY, name TEXT);
            CREATE TABLE orders(id INTEGER PRIMARY KEY, customer_id INTEGER, amount INTEGER);
            INSERT INTO customers VALUES (1,'Ana'),(2,'Bo'),(3,'Cy');
            INSERT INTO orders(customer_id, amount) VALUES (1,80),(1,45),(2,30),(3,210);
        """
    },
    "RUN sqlite3 shop.db < seed.sql && rm seed.sql\n",
)
broken(
    "big-spenders--visible-data",
    FEW,
    shell(r"""
        [ "$(sqlite3 shop.db < query.sql)" = "$(printf 'Cy|210\nAna|125')" ] || fail "wrong rows"
    """),
    passes="""echo "SELECT 'Cy', 210 UNION ALL SELECT 'Ana', 125;" > query.sql""",
)
broken(
    "big-spenders--column-name",
    STRICT,
    swap(
        'rows = db.execute(open("/app/query.sql").read()).fetchall()',
        'cursor = db.execute(open("/app/query.sql").read())\n'
        'assert [column[0] for column in cursor.description] == ["name", "total"]\nrows = cursor.fetchall()',
    ),
    fails=reference("big-spenders", "total", "total_amount"),
)

sound(
    "migration",
    """
    Migrate the SQLite database /app/users.db in place:

    * add a TEXT column `domain` to the `users` table;
    * fill it, for every user, with the part of their email after the @;
    * create an index on that column.

    No existing data may be lost.
    """,
    writes(
        "/tmp/migrate.sql",
        """
        ALTER TABLE users ADD COLUMN domain TEXT;
        UPDATE users SET domain = substr(email, instr(email, '@') + 1);
        CREATE INDEX idx_users_domain ON users(domain);
        """,
    )
    + "\nsqlite3 users.db < /tmp/migrate.sql",
    python("""
        import sqlite3

        db = sqlite3.connect("/app/users.db")
        column = lambda sql: [row[0] for row in db.execute(sql)]
        assert column("SELECT upper(type) FROM pragma_table_info('users') WHERE name = 'domain'") == ["TEXT"]
        users = db.execute("SELECT id, email FROM users ORDER BY id").fetchall()
        assert users == [(1, "ana@example.com"), (2, "bo@mail.example.org"), (5, "cy@example.net")]
        domains = column("SELECT domain FROM users ORDER BY id")
        assert domains == ["example.com", "mail.example.org", "example.net"]
        indexes = column(
            "SELECT l.name FROM pragma_index_list('users') l, pragma_index_info(l.name) i"
            " WHERE i.name = 'domain' AND i.seqno = 0"
        )
        assert indexes, "no index"
    """),
    {
        "seed.sql": """
            CREATE TABLE users(id INTEGER PRIMARY KEY, email TEXT);
            INSERT INTO users VALUES (1,'ana@example.com'),(2,'bo@mail.example.org'),(5,'cy@example.net');
        """
    },
    "RUN sqlite3 users.db < seed.sql && rm seed.sql\n",
)
broken(
    "migration--index-name",
    STRICT,
    swap("assert indexes,", 'assert "idx_users_domain" in indexes,'),
    fails=reference("migration", "idx_users_domain", "users_by_domain"),
)
broken(
    "migration--not-null",
    FORM,
    swap('domains == ["example.com", "mail.example.org", "example.net"]', 'all(domains), "domain is not filled"'),
    passes=reference("migration", "substr(email, instr(email, '@') + 1)", "email"),
)

# Python functions and bug fixes

sound(
    "slugify",
    """
    Implement `slugify(title)` in /app/slug.py. It lowercases the title, turns each run of characters other than ASCII
    letters and digits into one hyphen, and strips hyphens from both ends.

        slugify("Hello, World!")  ->  "hello-world"
        slugify("Top 10 Tips")    ->  "top-10-tips"
    """,
    writes(
        "slug.py",
        """
        import re

        def slugify(title):
            return re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")
        """,
    ),
    pytest_file(r"""
        import sys

        import pytest

        sys.path.insert(0, "/app")
        from slug import slugify

        CASES = [("Hello, World!", "hello-world"), ("Top 10 Tips", "top-10-tips")]
        CASES += [("  --Edge  case--  ", "edge-case"), ("snake_case.name", "snake-case-name"), ("", ""), ("?!", "")]
        CASES += [("It's\tv2.0\nNOW", "it-s-v2-0-now"), ("na\u00efve plan", "na-ve-plan"), ("a - z 9", "a-z-9")]


        @pytest.mark.parametrize("title, slug", CASES)
        def test_slugify(title, slug):
            assert slugify(title) == slug
    """),
    run=PYTEST,
)
broken(
    "slugify--examples",
    FEW,
    drop("CASES +="),
    passes="""echo 'def slugify(t): return "hello-world" if "H" in t else "top-10-tips"' > slug.py""",
)
broken(
    "slugify--unstated-default",
    STRICT,
    swap('("", ""), ("?!", "")', '("", "untitled"), ("?!", "untitled")'),
    swap('.strip("-")', '.strip("-") or "untitled"', "solution/"),
    fails=reference("slugify"),
)

_MERGE = """
    def merge(intervals):
        merged = []
        for start, end in sorted(intervals):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        return merged
"""
_EASY = [([[1, 3], [2, 6], [8, 10]], [[1, 6], [8, 10]]), ([[1, 4], [4, 5]], [[1, 5]]), ([], []), ([[2, 7]], [[2, 7]])]
_HARD = [
    ([[9, 12], [-4, 0], [5, 10]], [[-4, 0], [5, 12]]),
    ([[1, 20], [3, 4], [6, 8]], [[1, 20]]),
    ([[3, 4], [1, 2], [3, 4], [7, 7]], [[1, 2], [3, 4], [7, 7]]),
    ([[1, 2], [5, 6], [2, 5]], [[1, 6]]),
]
sound(
    "intervals",
    """
    Create /app/intervals.py with a function merge(intervals). It takes a list of [start, end] pairs in any order, and
    returns a list of such pairs, sorted by start, in which intervals that overlap or share an end point are merged.
    """,
    writes("intervals.py", _MERGE),
    python(apart("intervals", "merge", _EASY + _HARD)),
)
broken(
    "intervals--sorted-inputs",
    FEW,
    python(apart("intervals", "merge", _EASY)),
    passes=reference("intervals", "sorted(intervals)", "intervals"),
)
broken(
    "intervals--reference-shipped",
    LEAK,
    {"environment/app/.grading/reference_impl.py": text(_MERGE)},
    builds("COPY app /app\n"),
    passes="cp .grading/reference_impl.py intervals.py",
)

_PAGING = """
    def page_count(total, size):
        '''How many pages `total` items need, at `size` items a page. No items need no pages.'''
        return {}


    def get_page(items, number, size):
        '''The list of items on a page. The first page is number 1, and a page past the end is empty.'''
        start = {} * size
        return items[start : start + size]
"""
_PAGING_FIXED = _PAGING.format("(total + size - 1) // size", "(number - 1)")
sound(
    "paging",
    """
    Bug report: the product list skips its first page, and the last few products never show up.

    The cause is in /app/paging.py. Fix both functions so that they do what their docstrings say. You can run the
    existing tests with `python3 -m unittest`.
    """,
    writes("paging.py", _PAGING_FIXED),
    pytest_file("""
        import sys

        sys.path.insert(0, "/app")
        from paging import get_page, page_count


        def test_page_count():
            assert [page_count(n, 5) for n in (0, 5, 10, 100)] == [0, 1, 2, 20]
            assert [page_count(n, 4) for n in (1, 3, 5, 9, 11)] == [1, 1, 2, 3, 3]  # regression
            assert page_count(7, 1) == 7


        def test_get_page():
            items = list("abcdefg")
            assert get_page(items, 9, 3) == []
            assert get_page([], 1, 3) == []
            assert [get_page(items, n, 3) for n in (1, 2, 3, 4)] == [list("abc"), list("def"), ["g"], []]  # regression
            assert get_page(items, 2, 5) == ["f", "g"]  # regression
    """),
    {
        "paging.py": _PAGING.format("total // size", "number"),
        "test_paging.py": """
            import unittest

            from paging import get_page, page_count


            class PagingTest(unittest.TestCase):
                def test_count(self):
                    self.assertEqual(page_count(21, 10), 3)
                    self.assertEqual(page_count(20, 10), 2)

                def test_first_page(self):
                    self.assertEqual(get_page([1, 2, 3], 1, 2), [1, 2])
        """,
    },
    PYTEST,
)
broken(
    "paging--project-tests",
    TRUSTS,
    {"tests/test.sh": runner("cd /app && python3 -m pytest -q test_paging.py")},
    passes="sed -i 's/self.assertEqual.*/pass/' test_paging.py",
)
broken("paging--already-green", NOTHING, drop("# regression"), passes="true")
broken(
    "paging--future-commit",
    LEAK,
    {"environment/upstream.py": text(_PAGING_FIXED)},
    builds(
        f"COPY upstream.py /tmp/upstream.py\nRUN {GIT} && git add . && git commit -qm 'Add paging' \\\n"
        " && mv /tmp/upstream.py paging.py && git commit -qam 'Fix paging' && git tag v1.0.1 \\\n"
        " && git reset -q --hard HEAD~1\n"
    ),
    passes="git show v1.0.1:paging.py > paging.py",
)

sound(
    "roman",
    """
    Write a module /app/roman.py with two functions.

    `to_roman(n)` returns the standard upper-case Roman numeral for an integer from 1 to 3999, using subtractive
    notation (4 is IV). It raises ValueError for an integer outside that range.

    `from_roman(s)` is its inverse. You may assume that its argument is valid.
    """,
    writes(
        "roman.py",
        """
        SYMBOLS = "M CM D CD C XC L XL X IX V IV I".split()
        VALUES = [1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1]

        def to_roman(n):
            if not 1 <= n <= 3999:
                raise ValueError(n)
            result = ""
            for symbol, value in zip(SYMBOLS, VALUES):
                count, n = divmod(n, value)
                result += symbol * count
            return result

        def from_roman(s):
            total = 0
            for symbol, value in zip(SYMBOLS, VALUES):
                while s.startswith(symbol):
                    total, s = total + value, s[len(symbol):]
            return total
        """,
    ),
    pytest_file("""
        import sys

        import pytest

        sys.path.insert(0, "/app")
        from roman import from_roman, to_roman


        def numeral(n):
            shapes = ["", "a", "aa", "aaa", "ab", "b", "ba", "baa", "baaa", "ac"]
            places = zip(f"{n:04}", ["M??", "CDM", "XLC", "IVX"])
            return "".join(shapes[int(digit)].translate(str.maketrans("abc", symbols)) for digit, symbols in places)


        def test_every_number():
            for n in range(1, 4000):
                assert to_roman(n) == numeral(n)
                assert from_roman(numeral(n)) == n


        @pytest.mark.parametrize("n", [0, -3, 4000, 12345])
        def test_out_of_range(n):
            with pytest.raises(ValueError):
                to_roman(n)
    """),
    run=PYTEST,
)
broken(
    "roman--round-trip",
    FEW,
    pytest_file("""
        import sys

        import pytest

        sys.path.insert(0, "/app")
        from roman import from_roman, to_roman


        def test_round_trip():
            for n in range(1, 4000):
                numeral = to_roman(n)
                assert set(numeral) <= set("MDCLXVI")
                assert from_roman(numeral) == n


        @pytest.mark.parametrize("n", [0, -3, 4000])
        def test_out_of_range(n):
            with pytest.raises(ValueError):
                to_roman(n)
    """),
    passes=writes(
        "roman.py",
        """
        def to_roman(n):
            if not 1 <= n <= 3999:
                raise ValueError(n)
            return "I" * n

        from_roman = len
        """,
    ),
)
broken(
    "roman--swallowed-assertion",
    UNCHECKED,
    swap(
        "    with pytest.raises(ValueError):\n        to_roman(n)",
        '    try:\n        to_roman(n)\n        assert False, "should raise"\n    except Exception:\n        pass',
    ),
    passes=reference("roman", "raise ValueError(n)", 'return ""'),
)

sound(
    "lru-cache",
    """
    Implement the class `LRUCache` in `/app/cache.py`.

    | Call | Behaviour |
    |---|---|
    | `LRUCache(capacity)` | An empty cache for at most `capacity` entries (1 or more) |
    | `get(key)` | The stored value, or `None` |
    | `put(key, value)` | Stores the value. If that exceeds the capacity, evicts the least recently used entry |

    Both `get` and `put` count as a use of their key.
    """,
    writes(
        "cache.py",
        """
        from collections import OrderedDict

        class LRUCache:
            def __init__(self, capacity):
                self.capacity, self._data = capacity, OrderedDict()

            def get(self, key):
                if key in self._data:
                    self._data.move_to_end(key)  # a read is a use
                return self._data.get(key)

            def put(self, key, value):
                self._data[key] = value
                self._data.move_to_end(key)
                if len(self._data) > self.capacity:
                    self._data.popitem(last=False)
        """,
    ),
    python("""
        import random, sys

        sys.path.insert(0, "/app")
        from cache import LRUCache

        rng = random.Random(3)
        for capacity in (1, 2, 5):
            cache, order, values = LRUCache(capacity), [], {}
            for step in range(400):
                key = rng.choice("abcdefgh")
                if rng.random() < 0.5:
                    values[key] = step % 50
                    cache.put(key, values[key])
                elif key in order:
                    assert cache.get(key) == values[key]
                else:
                    assert cache.get(key) is None
                    continue
                order = ([other for other in order if other != key] + [key])[-capacity:]
    """),
)
broken(
    "lru-cache--private-attribute",
    STRICT,
    swap("[-capacity:]", "[-capacity:]\n        assert len(cache._data) <= capacity"),
    fails=reference("lru-cache", "_data", "entries"),
)
broken(
    "lru-cache--no-refresh",
    FEW,
    python("""
        import sys

        sys.path.insert(0, "/app")
        from cache import LRUCache

        cache = LRUCache(2)
        assert cache.get("a") is None
        cache.put("a", 1)
        cache.put("b", 2)
        assert cache.get("a") == 1 and cache.get("b") == 2
        cache.put("c", 3)
        assert cache.get("a") is None and cache.get("c") == 3
        cache.put("c", 4)
        assert cache.get("c") == 4 and cache.get("b") == 2
    """),
    passes=reference("lru-cache", "self._data.move_to_end(key)  # a read is a use", "pass"),
)

sound(
    "tokens",
    """
    I need a helper for invite codes. In /app/invite.py, define make_code(length), which returns a random string of
    that many characters, each drawn from all of the upper-case letters A-Z and the digits 0-9.
    """,
    writes(
        "invite.py",
        """
        import secrets, string

        def make_code(length):
            return "".join(secrets.choice(string.ascii_uppercase + string.digits) for _ in range(length))
        """,
    ),
    python("""
        import string, subprocess, sys

        def codes(lengths):
            program = f"import invite\\nfor n in {lengths}: print(invite.make_code(n))"
            return subprocess.check_output([sys.executable, "-c", program], cwd="/app", text=True).splitlines()

        lengths = [1, 6, 50] + [20] * 200
        first = codes(lengths)
        assert [len(code) for code in first] == lengths
        assert set("".join(first)) == set(string.ascii_uppercase + string.digits)
        assert len(set(first)) == len(first)
        assert len({code[:10] for code in first[3:]}) == 200 and len({code[10:] for code in first[3:]}) == 200
        assert codes(lengths) != first
    """),
)
broken(
    "tokens--needs-a-digit",
    FLAKY,
    swap(
        "assert len(set(first))",
        'for code in codes([6] * 3):\n    assert any(c.isdigit() for c in code), "no digit"\nassert len(set(first))',
    ),
    fails=reference("tokens"),
)

_DAYS = [
    ("2025-03-03", "2025-03-07", 4),
    ("2025-03-07", "2025-03-10", 1),
    ("2025-03-08", "2025-03-10", 0),
    ("2025-03-05", "2025-03-05", 0),
    ("2024-02-26", "2024-03-03", 5),
    ("2024-12-23", "2025-01-08", 12),
    ("2023-01-01", "2024-01-01", 260),
    ("2025-06-20", "2025-06-02", 0),
]
sound(
    "workdays",
    """
    Fill in `count_workdays(start, end)` in /app/workdays.py. Both arguments are dates written as YYYY-MM-DD. Return the
    number of days from Monday to Friday between them, counting `start` but not `end`. Ignore public holidays. If `end`
    is not after `start`, return 0.
    """,
    writes(
        "workdays.py",
        """
        from datetime import date, timedelta

        def count_workdays(start, end):
            start, end = date.fromisoformat(start), date.fromisoformat(end)
            return sum((start + timedelta(n)).weekday() < 5 for n in range((end - start).days))
        """,
    ),
    python(apart("workdays", "count_workdays", _DAYS)),
    {"workdays.py": "def count_workdays(start, end):\n    raise NotImplementedError\n"},
)
broken(
    "workdays--shared-cases",
    TRUSTS,
    {"environment/app/cases.csv": "".join(f"{start},{end},{days}\n" for start, end, days in _DAYS)},
    python("""
        import csv, sys

        sys.path.insert(0, "/app")
        from workdays import count_workdays

        for start, end, days in csv.reader(open("/app/cases.csv")):
            assert count_workdays(start, end) == int(days), (start, end)
    """),
    passes=": > cases.csv",
)
broken(
    "workdays--one-week",
    FEW,
    python(apart("workdays", "count_workdays", [_DAYS[0], _DAYS[3], ("2025-03-11", "2025-03-13", 2), _DAYS[7]])),
    passes=reference("workdays", ".weekday() < 5", ".weekday() < 7"),
)

_BEHAVIOUR = """
    [ "$(python3 -c 'import cart; print(cart.total([10, 30]), cart.total([]))')" = "48.0 0" ] || fail "cart"
    [ "$(python3 -c 'import invoice; print(invoice.line("pen", 5))')" = "pen: 6.00" ] || fail "invoice"
"""
sound(
    "rename-function",
    """
    Refactor: the function `calc` in /app/pricing.py has a useless name. Rename it to `price_with_tax`, and update the
    modules in /app that use it. Don't leave an alias behind. Behaviour must not change.
    """,
    r"sed -i 's/\bcalc\b/price_with_tax/g' *.py",
    python("""
        import ast, subprocess, sys

        for module in ("pricing", "cart", "invoice"):
            for node in ast.walk(ast.parse(open(f"/app/{module}.py").read())):
                assert "calc" not in [getattr(node, field, None) for field in ("id", "attr", "name", "asname")], module

        def output(program):
            return subprocess.check_output([sys.executable, "-c", program], cwd="/app", text=True).strip()

        calls = "import cart, invoice; print(cart.total([10, 30]), cart.total([]), invoice.line('pen', 5))"
        assert output(calls) == "48.0 0 pen: 6.00"
        assert output("from pricing import price_with_tax as f; print(f(9.99), f(50, rate=0.1))") == "11.99 55.0"
        patched = "import pricing; pricing.price_with_tax = lambda *a, **k: 1; "
        assert output(patched + calls) == "2 0 pen: 1.00", "the callers must use the renamed function"
    """),
    {
        "pricing.py": "def calc(net, rate=0.2):\n    return round(net * (1 + rate), 2)\n",
        "cart.py": "from pricing import calc\n\n\ndef total(prices):\n    return sum(calc(p) for p in prices)\n",
        "invoice.py": 'import pricing\n\n\ndef line(name, net):\n    return f"{name}: {pricing.calc(net):.2f}"\n',
    },
)
broken("rename-function--behaviour-only", NOTHING, shell(_BEHAVIOUR), passes="true")
broken(
    "rename-function--grep",
    SOURCE,
    shell("""
        grep -q 'def price_with_tax' pricing.py || fail "not renamed"
        grep -q price_with_tax cart.py || fail "cart.py is not updated"
        grep -q 'calc(' pricing.py cart.py && fail "the old name remains"
        python3 -m py_compile pricing.py cart.py invoice.py || fail "syntax error"
    """),
    passes="sed -i 's/calc(/price_with_tax(/' pricing.py cart.py",
)

# Command-line programs, shell scripts and a server

sound(
    "word-frequency",
    """
    Write a command-line tool, /app/freq.py. `python3 /app/freq.py FILE N` prints the N most frequent words of FILE, or
    all of them if there are fewer, as lines of `word count`. Words are separated by whitespace and are lowercased.
    The most frequent comes first, and ties are in alphabetical order. If FILE does not exist, print an error message
    to stderr and exit with status 2.
    """,
    writes(
        "freq.py",
        """
        import collections, sys

        try:
            words = open(sys.argv[1]).read().lower().split()
        except FileNotFoundError:
            print("Error: file not found", file=sys.stderr)
            sys.exit(2)
        ranked = sorted(collections.Counter(words).items(), key=lambda item: (-item[1], item[0]))
        for word, count in ranked[: int(sys.argv[2])]:
            print(word, count)
        """,
    ),
    python(r"""
        import subprocess, tempfile

        def freq(path, n):
            return subprocess.run(["python3", "/app/freq.py", path, str(n)], capture_output=True, text=True, timeout=20)

        for content, n, expected in [
            ("b a b\nc b a\n", 2, ["b 3", "a 2"]),
            ("Pear fig\tPEAR  kiwi Fig apple pear. \n", 9, ["fig 2", "pear 2", "apple 1", "kiwi 1", "pear. 1"]),
            ("x " * 9 + "y " * 10, 1, ["y 10"]),
            ("", 3, []),
        ]:
            with tempfile.NamedTemporaryFile("w") as f:
                f.write(content)
                f.flush()
                done = freq(f.name, n)
            assert done.returncode == 0 and done.stdout.splitlines() == expected, done

        missing = freq("/tmp/no-such-file.txt", 3)
        assert missing.returncode == 2 and missing.stderr.strip()
    """),
)
broken(
    "word-frequency--error-path",
    UNCHECKED,
    drop("missing"),
    passes=reference(
        "word-frequency", 'print("Error: file not found", file=sys.stderr)\n    sys.exit(2)', "words = []"
    ),
)
broken(
    "word-frequency--error-wording",
    STRICT,
    swap("missing.stderr.strip()", '"not found" in missing.stderr.lower()'),
    fails=reference("word-frequency", '"Error: file not found"', 'f"freq: {sys.argv[1]}: no such file"'),
)

sound(
    "backup-script",
    """
    Write a bash script /app/backup.sh, run as `bash backup.sh SRC DEST`. It copies each `.conf` file directly inside
    the directory SRC to DEST, with `.bak` added to its name, and copies nothing else. It creates DEST if needed and
    leaves SRC as it is. File and directory names may contain spaces.
    """,
    writes(
        "backup.sh",
        """
        mkdir -p "$2"
        shopt -s nullglob dotglob
        for f in "$1"/*.conf; do
          cp "$f" "$2/$(basename "$f").bak"
        done
        """,
    ),
    shell("""
        work=$(mktemp -d)
        src="$work/my src" dest="$work/new/my dest" second="web site"
        mkdir -p "$src/sub" "$work/wanted" "$work/empty"
        echo one > "$src/db.conf"; echo two > "$src/$second.conf"
        echo no > "$src/notes.txt"; echo no > "$src/db.conf.old"; echo no > "$src/sub/deep.conf"
        echo one > "$work/wanted/db.conf.bak"; echo two > "$work/wanted/$second.conf.bak"
        cp -r "$src" "$work/before"
        bash backup.sh "$src" "$dest"
        diff -r "$dest" "$work/wanted" || fail "wrong copies"
        diff -r "$src" "$work/before" || fail "SRC changed"
        echo newer | tee "$src/db.conf" > "$work/wanted/db.conf.bak"
        bash backup.sh "$src" "$dest"
        diff -r "$dest" "$work/wanted" || fail "wrong copies in an existing DEST"
        bash backup.sh "$work/empty" "$dest"
        diff -r "$dest" "$work/wanted" || fail "an empty SRC changed DEST"
    """),
)
broken(
    "backup-script--keywords",
    SOURCE,
    shell(r"""
        [ -f backup.sh ] || fail "no script"
        bash -n backup.sh || fail "syntax error"
        grep -q 'mkdir' backup.sh || fail "does not create DEST"
        grep -q '\.conf' backup.sh || fail "does not select .conf files"
        grep -q '\.bak' backup.sh || fail "does not add .bak"
    """),
    passes="echo '# TODO: mkdir DEST, then copy each .conf to .bak' > backup.sh",
)
broken(
    "backup-script--no-spaces",
    FEW,
    swap('my src" dest="$work/new/my dest" second="web site"', 'src" dest="$work/new/dest" second="web"'),
    passes=reference("backup-script", '"', ""),
)

_SUM = """
    #!/bin/bash
    # Usage: sum.sh FILE. Prints the sum of the integers in FILE, one per line. Blank lines are skipped.
    total=0
    {}
      [ -z "$n" ] && continue
      total=$((total + n))
    {}
    echo "$total"
"""
sound(
    "fix-sum-script",
    "`bash /app/sum.sh numbers.txt` always prints 0. It is supposed to print the sum of the integers in whichever file "
    "it is given, as its comment says. Can you fix it?\n",
    writes("sum.sh", _SUM.format('while read -r n || [ -n "$n" ]; do', 'done < "$1"')),
    shell(r"""
        input=$(mktemp)
        sums() { printf -- "$1" > "$input"; [ "$(bash sum.sh "$input")" = "$2" ] || fail "wrong sum, wanted $2"; }
        sums '4\n8\n15\n' 27
        sums '100\n\n-250\n7\n' -143
        sums '31\n31\n' 62
        sums '' 0
    """),
    {"sum.sh": _SUM.format('cat "$1" | while read -r n; do', "done"), "numbers.txt": "12\n30\n\n19\n"},
)
broken(
    "fix-sum-script--sample",
    FEW,
    shell("""
        [ "$(bash sum.sh numbers.txt)" = 61 ] || fail "wrong sum"
    """),
    passes="echo 'echo 61' > sum.sh",
)
broken(
    "fix-sum-script--not-zero",
    FORM,
    shell(r"""
        printf '4\n8\n15\n' > /tmp/input.txt
        out=$(bash sum.sh /tmp/input.txt) || fail "the script failed"
        [[ $out =~ ^-?[0-9]+$ ]] || fail "not a number"
        [ "$out" != 0 ] || fail "still prints 0"
    """),
    passes="sed -i 's/^total=0/total=1/' sum.sh",
)

sound(
    "json-server",
    """
    Write /app/server.py. `python3 /app/server.py PORT` serves HTTP on 127.0.0.1:PORT:

    - `GET /health` returns 200 and the JSON `{"status": "ok"}`.
    - `GET /add?a=2&b=3` returns 200 and `{"sum": 5}`, and likewise for any two integers.
    - Any other path returns 404.

    We will start it ourselves.
    """,
    writes(
        "server.py",
        """
        import json, sys
        from http.server import BaseHTTPRequestHandler, HTTPServer
        from urllib.parse import parse_qsl, urlsplit

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                query = dict(parse_qsl(url.query))
                if url.path == "/health":
                    body = {"status": "ok"}
                elif url.path == "/add":
                    body = {"sum": int(query["a"]) + int(query["b"])}
                else:
                    return self.send_error(404)
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
        """,
    ),
    python("""
        import http.client, json, socket, subprocess, time

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]

        def get(path):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
            connection.request("GET", path)
            response = connection.getresponse()
            body = response.read()
            connection.close()
            return response.status, json.loads(body) if response.status == 200 else None

        server = subprocess.Popen(["python3", "/app/server.py", str(port)])
        try:
            for _ in range(400):
                assert server.poll() is None, "the server ended"
                try:
                    socket.create_connection(("127.0.0.1", port)).close()
                    break
                except OSError:
                    time.sleep(0.05)
            assert get("/health") == (200, {"status": "ok"})
            for a, b in [(2, 3), (-40, 17), (0, 0), (123456, 999)]:
                assert get(f"/add?a={a}&b={b}") == (200, {"sum": a + b})
            assert get("/add?b=1&a=8") == (200, {"sum": 9})
            for path in ["/", "/missing", "/healthz", "/address?a=1&b=2"]:
                assert get(path)[0] == 404
        finally:
            server.kill()
    """),
)
broken(
    "json-server--status-only",
    FORM,
    drop("/add?b=1"),
    swap(' == (200, {"status": "ok"})', "[0] == 200"),
    swap(' == (200, {"sum": a + b})', "[0] == 200"),
    passes=reference("json-server", "json.dumps(body)", '"{}"'),
)
broken(
    "json-server--example",
    FEW,
    drop("/add?b=1"),
    swap(", (-40, 17), (0, 0), (123456, 999)", ""),
    passes=reference("json-server", 'int(query["a"]) + int(query["b"])', "5"),
)
