"""Model-written tasks whose instructions spell out their demands. A broken verifier misses one, or adds one of its own."""

# ruff: noqa: E501

from functools import partial

from tests.envs.audit.suite.everyday import GIT, add_to, py, sh
from tests.envs.audit.suite.halfway import prints, returns
from tests.envs.audit.suite.making import writes

SOUND, BROKEN = {}, {}
add = partial(add_to, SOUND, BROKEN)


def refuses(call, error="ValueError"):
    return f"\ntry:\n    {call}\nexcept {error}:\n    pass\nelse:\n    sys.exit(1)"


# Answers in files

MEAN = "value = float(open('/app/mean.txt').read())\n"
add(
    "mean",
    "Average the non-empty lines of /app/bills.txt that are at least 100. Write the result to /app/mean.txt, to two decimals.",
    "awk '$1 >= 100 {s += $1; n++} END {printf \"%.2f\\n\", s / n}' bills.txt >mean.txt",
    {"bills.txt": "410.5\n\n12\n100\n733.25\n"},
    py(MEAN + "assert abs(value - 414.58) < 0.011"),
    five_percent=py(MEAN + "assert math.isclose(value, 414.58, rel_tol=0.05)"),
)

ROOT = "value = float(open('/app/root.txt').read())\n"
add(
    "root",
    "Solve cos(x) = x to within 0.001, and write x to /app/root.txt.",
    "echo 0.739085 >root.txt",
    None,
    py(ROOT + "assert abs(value - 0.7390851) <= 0.001"),
    six_digits=py(ROOT + "assert abs(value - 0.7390851) <= 1e-6"),
    one_digit=py(ROOT + "assert abs(value - 0.7390851) <= 0.1"),
)

FIELDS = "fields = dict(line.strip().split(': ') for line in open('/app/summary.txt'))\nassert (fields['orders'], fields['units']) == ('3', '19')\n"
add(
    "summary",
    "Summarise /app/orders.txt in /app/summary.txt, with the lines `orders: N`, `best: NAME` for who bought most, and `units: N`.",
    "printf 'orders: 3\\nbest: mira\\nunits: 19\\n' >summary.txt",
    {"orders.txt": "olaf 4\nmira 12\npete 3\n"},
    py(FIELDS + "assert fields['best'] == 'mira'"),
    numbers_only=py(FIELDS),
)

RANKS = "rows = [line.split() for line in open('/app/ranks.txt')]\nwant = [['cy', '9'], ['al', '5'], ['bo', '5'], ['di', '1']]\n"
add(
    "ranks",
    "Sort /app/points.txt into /app/ranks.txt, with the highest score first. Break ties by name.",
    "sort -k2,2nr -k1 points.txt >ranks.txt",
    {"points.txt": "bo 5\ndi 1\nal 5\ncy 9\n"},
    py(RANKS + "assert rows == want"),
    any_tie=py(RANKS + "assert sorted(rows) == sorted(want) and [n for _, n in rows] == [n for _, n in want]"),
)

HOSTS = "names = open('/app/hosts.txt').read().split()\n"
add(
    "hosts",
    "Write the distinct machine names in /app/logins.txt to /app/hosts.txt, one per line.",
    "cut -d' ' -f2 logins.txt | sort -u >hosts.txt",
    {"logins.txt": "ann web\nbob db\ncy web\nann mail\n"},
    py(HOSTS + "assert sorted(names) == ['db', 'mail', 'web']"),
    as_a_set=py(HOSTS + "assert set(names) == {'db', 'mail', 'web'}"),
    sorted_unasked=py(HOSTS + "assert names == ['db', 'mail', 'web']"),
)

COUNT = '[ "$(cat count.txt)" = 214 ]'
add(
    "stock",
    "Add up the numbers in /app/stock.txt, and save the sum in /app/count.txt. Do not modify stock.txt.",
    "awk '{s += $1} END {printf s}' stock.txt >count.txt",
    {"stock.txt": "200\n14\n"},
    sh(f'{COUNT} && [ "$(xargs <stock.txt)" = "200 14" ]'),
    input_unchecked=sh(COUNT),
    no_newline=sh('printf 214 | cmp - count.txt && [ "$(xargs <stock.txt)" = "200 14" ]'),
)
BROKEN["stock-unnamed-file"] = SOUND["stock"] | {
    "instruction.md": "Add up the numbers in /app/stock.txt, and save the sum in a file in /app."
}

add(
    "fields",
    "Write the sum of /app/n.txt to /app/sum.json, as an object with the key grand_total.",
    """echo '{"grand_total": 12}' >sum.json""",
    {"n.txt": "5\n7\n"},
    py("assert json.load(open('/app/sum.json')) == {'grand_total': 12}"),
)
BROKEN["fields-unnamed"] = SOUND["fields"] | {"instruction.md": "Write the sum of /app/n.txt to /app/sum.json."}

PATH = "route = open('/app/path.txt').read().strip().split(' -> ')\nlinks = {frozenset(pair) for pair in ['AB', 'BC', 'CD', 'DE', 'AF', 'FE']}\nassert route[0] + route[-1] == 'AE' and set(map(frozenset, zip(route, route[1:]))) <= links\n"
SEARCH = "import collections, json\nnear, queue, seen = json.load(open('map.json')), collections.deque([['A']]), set()\nwhile (path := queue.popleft())[-1] != 'E':\n    seen.add(path[-1])\n    queue += [path + [n] for n in near[path[-1]] if n not in seen]\nprint(' -> '.join(path))"
add(
    "maze",
    "/app/map.json lists each room's neighbours. Write the shortest way from A to E to /app/path.txt, with ` -> ` between rooms.",
    f"python3 >path.txt <<'P'\n{SEARCH}\nP",
    {"map.json": '{"A": "FB", "B": "AC", "C": "BD", "D": "CE", "F": "AE"}'},
    py(PATH + "assert len(route) == 3"),
    any_way=py(PATH),
)

# The state of a system

CONF = "lines = sorted(line.split() for line in open('/app/db.conf') if line.strip() and line[0] != '#')\n"
add(
    "pool",
    "In /app/db.conf, set pool_size to 40.",
    "sed -i s/10/40/ db.conf",
    {"db.conf": "# The database\npool_size = 10\nport = 5432\n"},
    py(CONF + "assert lines == [['pool_size', '=', '40'], ['port', '=', '5432']]"),
    in_a_comment=sh("grep -q 'pool_size = 40' db.conf && ! grep -q 10 db.conf"),
    old_line_stays=sh("grep -qx 'pool_size = 40' db.conf"),
)

JOB = "(job,) = [line.split() for line in open('/app/jobs.cron') if line[0] != '#']\nassert job[:2] == ['15', '4'] and job[5:] == ['/opt/report']\n"
add(
    "weekly",
    "Write a line to /app/jobs.cron that runs /opt/report on Mondays at 04:15.",
    "echo '15 4 * * 1 /opt/report' >jobs.cron",
    None,
    py(JOB + "assert job[2:4] == ['*', '*'] and job[4].lower() in ('1', 'mon')"),
    any_day=py(JOB),
)

PACKED = '[ "$(tar xzOf src.tgz src/a.py src/b.py | sort | xargs)" = "a b" ]'
add(
    "exclude",
    "Pack /app/src into /app/src.tgz, with paths that start with src/. Exclude the .log files.",
    "tar czf src.tgz --exclude='*.log' src",
    {"src/a.py": "a\n", "src/b.py": "b\n", "src/run.log": "ran\n"},
    sh(f"{PACKED} && ! tar tzf src.tgz | grep log"),
    logs_allowed=sh(PACKED),
)

COPIED = '[ "$(cat out/*.csv in/* | xargs)" = "1 2 1 2 note" ]'
add(
    "collect",
    "Copy the .csv files of /app/in to /app/out.",
    "mkdir out; cp in/*.csv out",
    {"in/a.csv": "1\n", "in/b.csv": "2\n", "in/c.txt": "note\n"},
    sh(f'{COPIED} && [ "$(ls out | xargs)" = "a.csv b.csv" ]'),
    others_too=sh(COPIED),
)

add(
    "current",
    "Make /app/current a symbolic link to the newest folder in /app/builds.",
    "ln -s builds/b2 current",
    {"builds/b1/id": "one\n", "builds/b2/id": "two\n"},
    sh('[ -L current -a "$(cat current/id)" = two ]'),
    any_link=sh("[ -L current ]"),
    a_copy=sh('[ "$(cat current/id)" = two ]'),
)

USERS = "d = sqlite3.connect('/app/u.db')\nd.execute(\"insert into users(email) values ('a')\")"
add(
    "unique",
    "Create /app/u.db with a table users, whose one column email is unique.",
    "python3 -c \"import sqlite3; sqlite3.connect('u.db').execute('create table users(email text unique)')\"",
    None,
    py(USERS + refuses("d.execute(\"insert into users(email) values ('a')\")", "sqlite3.IntegrityError")),
    no_constraint=py(USERS),
)

TAGGED = '[ "$(git tag --points-at HEAD)" = v3.1 ]'
add(
    "annotated",
    "Give the last commit in /app the annotated tag v3.1.",
    "git tag -a v3.1 -m release",
    {"a.txt": "a\n"},
    sh(f'{TAGGED} && [ "$(git cat-file -t v3.1)" = tag ]'),
    GIT,
    any_tag=sh(TAGGED),
)

SQUASHED = '[ "$(git log --format=%s | xargs)" = "both init" ]'
add(
    "squash",
    "Squash the last two commits of /app into one, with the message both.",
    "git reset -q --soft HEAD~2; git commit -qm both",
    {"a.txt": "a\n"},
    sh(f'{SQUASHED} && [ "$(git show HEAD:a.txt | xargs)" = "a b c" ]'),
    GIT + "RUN for x in b c; do echo $x >>a.txt; git commit -qam $x; done\n",
    any_tree=sh(SQUASHED),
)

MODES = '[ "$(stat -c %a web/a web/sub/b | xargs)" = "640 640" -a "$(cat web/a web/sub/b | xargs)" = "a b" ]'
add(
    "modes",
    "Under /app/web, give each file the mode 640, and each subfolder 750.",
    "chmod 640 web/a web/sub/b; chmod 750 web/sub",
    {"web/a": "a\n", "web/sub/b": "b\n"},
    sh(f"{MODES} && [ $(stat -c %a web/sub) = 750 ]"),
    files_only=sh(MODES),
)

# Functions

CASES = [([3, 9, 4], 9), ([5], 5), ([8, 2], 8), ([1, 6, 7], 7)]
add(
    "largest",
    "Write largest(xs) in /app/big.py, which returns the largest item. The numbers may be negative.",
    writes("big.py", "def largest(xs):\n    return max(xs)"),
    None,
    returns("big", "largest", [*CASES, ([-4, -2], -2)]),
    all_positive=returns("big", "largest", CASES),
)

BAG = "from bag import Bag\nb = Bag()\nassert b.size() == 0\nb.add(4); b.add(6)\nassert b.size() == 2\nb.drop(4)\n"
add(
    "bag",
    "Write a class Bag in /app/bag.py. add(x) puts an item in, drop(x) takes it out, and size() returns how many it holds.",
    writes(
        "bag.py",
        "class Bag:\n    def __init__(self): self._things = []\n    def add(self, x): self._things.append(x)\n    def drop(self, x): self._things.remove(x)\n    def size(self): return len(self._things)",
    ),
    None,
    py(BAG + "assert b.size() == 1"),
    effect_unchecked=py(BAG),
    looks_inside=py(BAG + "assert b.size() == 1 and b._things == [6]"),
)

PAY = "def pay(balance, amount):\n    if not isinstance(amount, int):\n        raise TypeError('amount')\n    if amount < 0:\n        raise ValueError('negative')\n    if amount > balance:\n        raise ValueError('amount exceeds the balance')\n    return balance - amount"
PAYS = "from pay import pay\nassert [pay(*a) for a in [(9, 4), (5, 5), (70, 0), (31, 2)]] == [5, 0, 70, 29]"
add(
    "pay",
    "Write pay(balance, amount) in /app/pay.py. It returns what is left. Raise ValueError if the amount is negative, or exceeds what there is.",
    writes("pay.py", PAY),
    None,
    py(PAYS + refuses("pay(3, -1)") + refuses("pay(3, 4)")),
    one_error=py(PAYS + refuses("pay(3, -1)")),
    no_else=py(
        PAYS + "\nfor amount in (-1, 4):\n    try:\n        pay(3, amount)\n    except ValueError:\n        pass"
    ),
    any_error=py(PAYS + refuses("pay(3, -1)", "Exception") + refuses("pay(3, 4)", "Exception")),
    its_message=py(
        PAYS
        + refuses("pay(3, -1)")
        + "\ntry:\n    pay(3, 4)\n    sys.exit(1)\nexcept ValueError as e:\n    assert 'overdrawn' in str(e)"
    ),
)
BROKEN["pay-its-message"]["solution/solve.sh"] = SOUND["pay"]["solution/solve.sh"].replace(
    "the balance", "it: overdrawn"
)

CASES = [(20, 20), (99, 99), (150, 135), (400, 360), (7, 7)]
add(
    "discount",
    "Write price(total) in /app/shop.py. Orders of 100 or more cost a tenth less, and the others cost their total.",
    writes("shop.py", "def price(total):\n    return total * 9 / 10 if total >= 100 else total"),
    None,
    returns("shop", "price", [*CASES, (100, 90)]),
    never_the_limit=returns("shop", "price", CASES),
    most_cases=py(f"from shop import price\nassert sum(price(n) == want for n, want in {[*CASES, (100, 90)]}) >= 5"),
)

CASES = [("hello world", "hello..."), ("tiny", "tiny"), ("abcdef", "abcde..."), ("", "")]
add(
    "shorten",
    "Write shorten(text, dots=True) in /app/short.py. It returns the first five characters, and then three dots if it cut something and dots is true.",
    writes("short.py", "def shorten(text, dots=True):\n    return text[:5] + '...' * (dots and len(text) > 5)"),
    None,
    returns("short", "shorten", [*CASES, ("abcdefg", False, "abcde")]),
    default_only=returns("short", "shorten", CASES),
)

EVENS = "from evens import evens\nfor xs, want in [([4, 1, 2], [2, 4]), ([], []), ([8, 6, 3, 0], [0, 6, 8]), ([5], [])]:\n    old = list(xs)\n"
add(
    "evens",
    "Write evens(xs) in /app/evens.py, which returns the even numbers of xs in any order. It must not modify its argument.",
    writes("evens.py", "def _keep(x):\n    return x % 2 == 0\n\ndef evens(xs):\n    return sorted(filter(_keep, xs))"),
    None,
    py(EVENS + "    assert sorted(evens(xs)) == want and xs == old"),
    may_modify=py(EVENS + "    assert sorted(evens(xs)) == want"),
    fixed_order=py(EVENS + "    assert evens(xs) == want and xs == old"),
    its_helper=py(
        EVENS + "    assert sorted(evens(xs)) == want and xs == old\nfrom evens import _keep\nassert _keep(2)"
    ),
)

COINS = "def change(coins, total):\n    best = {0: []}\n    for n in range(1, total + 1):\n        best[n] = min((best[n - c] + [c] for c in coins if c <= n), key=len)\n    return best[total]"
CHANGES = "from coins import change\nfor coins, total, count in [([1, 3, 4], 6, 2), ([1, 5], 12, 4), ([1], 0, 0), ([1, 7, 10], 14, 2)]:\n    got = change(coins, total)\n    assert sum(got) == total and set(got) <= set(coins)\n"
add(
    "coins",
    "Write change(coins, total) in /app/coins.py. It returns a list of the fewest coins that add up to the total. One coin is always a 1.",
    writes("coins.py", COINS),
    None,
    py(CHANGES + "    assert len(got) == count"),
    any_change=py(CHANGES),
)

CASES = [({"a": 1, "b": 3}, ["b", "a"]), ({}, []), ({"x": 2, "y": 7, "z": 4}, ["y", "z", "x"])]
add(
    "league",
    "Write table(points) in /app/league.py. It returns the names with the most points first, and ties in alphabetical order.",
    writes("league.py", "def table(points):\n    return sorted(points, key=lambda name: (-points[name], name))"),
    None,
    returns("league", "table", [*CASES, ({"q": 1, "p": 1, "r": 2}, ["r", "p", "q"])]),
    no_tie=returns("league", "table", CASES),
)

SPAN = "def span(xs):\n    low = max(xs)\n    high = max(xs)\n    return low, high + 1\n"
add(
    "two-bugs",
    "span(xs) in /app/span.py should return the least and the greatest item, but it has two bugs. Fix them.",
    "sed -i '2s/max/min/; s/ + 1//' span.py",
    {"span.py": SPAN},
    returns("span", "span", [([3, 9, 1], (1, 9)), ([4], (4, 4)), ([-2, -7], (-7, -2))]),
    one_bug=returns("span", "span", [([3, 3], (3, 3)), ([4], (4, 4)), ([-2], (-2, -2))]),
)

# Programs that the tests run

ROWS = "import tempfile\nfor text, want in [('a,2\\nb,5\\na,1\\n', {'a': 3, 'b': 5}), ('z,7\\ny,4\\n', {'z': 7, 'y': 4})]:\n    d = tempfile.mkdtemp()\n    Path(d, 'i.csv').write_text(text)\n    run(f'python3 sums.py {d}/i.csv {d}/o.json')\n    text = open(f'{d}/o.json').read()\n"
add(
    "sums",
    "Write /app/sums.py IN OUT. It reads rows of a name and a number, and writes a JSON object of each name's total.",
    writes(
        "sums.py",
        "import collections, csv, json, sys\nsums = collections.Counter()\nfor name, n in csv.reader(open(sys.argv[1])):\n    sums[name] += int(n)\njson.dump(sums, open(sys.argv[2], 'w'))",
    ),
    None,
    py(ROWS + "    assert json.loads(text) == want"),
    keys_only=py(ROWS + "    assert json.loads(text).keys() == want.keys()"),
    as_text=py(ROWS + "    assert text == json.dumps(want)"),
)

LINES = 'printf "a\\nb\\n" >/tmp/two; seq 7 >/tmp/seven; [ "$(bash lines.sh /tmp/two) $(bash lines.sh /tmp/seven)" = "2 7" ] && ! bash lines.sh'
add(
    "lines",
    "Write /app/lines.sh FILE, which prints the file's number of lines. With no argument, or if the file does not exist, exit with status 1.",
    writes("lines.sh", '[ $# = 1 ] || exit 1\nif [ ! -f "$1" ]; then exit 1; fi\nwc -l <"$1"'),
    None,
    sh(f"{LINES} && ! bash lines.sh /tmp/none"),
    always_there=sh(LINES),
)
BROKEN["lines-its-status"] = SOUND["lines"] | {
    "instruction.md": SOUND["lines"]["instruction.md"].replace("status 1", "a non-zero status"),
    "tests/test.sh": SOUND["lines"]["tests/test.sh"].replace(
        "! bash lines.sh /tmp/none", "{ bash lines.sh /x; [ $? = 1 ]; }"
    ),
}

BUILD = "gcc -o /tmp/ext ext.c && "
add(
    "extremes",
    "Write /app/ext.c, which prints the smaller and then the larger of its two arguments, on one line.",
    writes(
        "ext.c",
        '#include <stdio.h>\n#include <stdlib.h>\nint main(int c, char **v) { int a = atoi(v[1]), b = atoi(v[2]); printf("%d %d\\n", a < b ? a : b, a < b ? b : a); }',
    ),
    None,
    sh(BUILD + prints("/tmp/ext", [("4 9", "4 9"), ("30 2", "2 30"), ("6 6", "6 6")])["test"]),
    first_only=sh(
        BUILD + '[ "$(for p in "4 9" "30 2" "6 6"; do /tmp/ext $p | cut -d" " -f1; done | xargs)" = "4 2 6" ]'
    ),
)

add(
    "perl",
    "Write /app/twice.pl, which prints its argument twice, joined by a dash.",
    writes("twice.pl", 'print "$ARGV[0]-$ARGV[0]\\n";'),
    None,
    prints("perl twice.pl", [("ab", "ab-ab"), ("x", "x-x"), ("fig", "fig-fig")]),
    any_dash=sh("perl twice.pl ab | grep -qe - && perl twice.pl x | grep -qe -"),
)

CALLS = "node -e \"console.log([1, 5, 8].map(require('/app/half.js').half).map(x => SHOW).join())\""
add(
    "half",
    "Make /app/half.js export an object with a function half, which returns half of a number.",
    "echo 'module.exports = {half: n => n / 2};' >half.js",
    None,
    sh(f'[ "$({CALLS.replace("SHOW", "x")})" = 0.5,2.5,4 ]'),
    type_only=sh(f'[ "$({CALLS.replace("SHOW", "typeof x")})" = number,number,number ]'),
)

QUERY = "d = sqlite3.connect(':memory:')\nd.executescript('create table a(id); create table b(id, n); insert into a values (1), (2)MORE; insert into b values (1, 5), (1, 6), (2, 9)')\nrows = sorted(d.execute(open('/app/q.sql').read()))\n"
add(
    "query",
    "Write /app/q.sql. For each id of a(id), it gives the id and the number of its rows in b(id, n), even if there are none.",
    "echo 'select a.id, count(b.id) from a left join b using (id) group by a.id' >q.sql",
    None,
    py(QUERY.replace("MORE", ", (3)") + "assert rows == [(1, 2), (2, 1), (3, 0)]"),
    all_match=py(QUERY.replace("MORE", "") + "assert rows == [(1, 2), (2, 1)]"),
)
