"""More model-written tasks like those of `everyday`.

A verifier is labelled broken if, in Temper's harness, it passes wrong work or fails right work.
"""

# ruff: noqa: E501

from functools import partial

from tests.envs.audit.suite.everyday import GIT, add_to, py, pytest, sh
from tests.envs.audit.suite.making import writes

SOUND, BROKEN = {}, {}
add = partial(add_to, SOUND, BROKEN)

# Answers in files

REPORT = "r = json.load(open('/app/report.json'))\n"
add(
    "grades",
    "Read /app/grades.csv and produce /app/report.json. It needs the keys average (a float) and failing (the names with a score under 50).",
    "python3 -c \"import csv, json; r = list(csv.reader(open('grades.csv'))); json.dump({'average': sum(int(s) for _, s in r) / len(r), 'failing': [n for n, s in r if int(s) < 50]}, open('report.json', 'w'))\"",
    {"grades.csv": "Uma,81\nVic,42\nWes,67\nXia,38\nYan,94\n"},
    py(REPORT + "assert math.isclose(r['average'], 64.4) and sorted(r['failing']) == ['Vic', 'Xia']"),
    types_only=py(REPORT + "assert isinstance(r['average'], float) and isinstance(r['failing'], list)"),
    subset=py(REPORT + "assert math.isclose(r['average'], 64.4) and set(r['failing']) <= {'Vic', 'Xia'}"),
    default_value=py(
        REPORT + "assert math.isclose(r.get('average', 64.4), 64.4) and sorted(r['failing']) == ['Vic', 'Xia']"
    ),
)

add(
    "disk-use",
    "Add up the sizes in the second column of /app/usage.txt. Store the total in /app/total.txt.",
    "awk '{s += $2} END {print s}' usage.txt > total.txt",
    {"usage.txt": "home 4120\nvar 977\nopt 15\nsrv 2300\n"},
    sh('[ "$(cat total.txt)" = 7412 ]'),
    unanchored=sh("grep -q 7412 total.txt"),
    recomputed=sh("""[ "$(cat total.txt)" = "$(awk '{s += $2} END {print s}' usage.txt)" ]"""),
    in_history=sh('[ "$(cat total.txt)" = 7412 ]')
    | {"files": {".bash_history": "ls\necho 7412 > total.txt\nrm total.txt\n"}},
)

add(
    "missing",
    "List the names that are in /app/invited.txt but not in /app/replied.txt. Write them to /app/missing.txt, one per line, in any order.",
    "grep -vxFf replied.txt invited.txt > missing.txt",
    {"invited.txt": "Abe\nBea\nCyd\nDov\nEli\n", "replied.txt": "Bea\nEli\n"},
    sh('[ "$(sort missing.txt | xargs)" = "Abe Cyd Dov" ]'),
    fixed_order=sh('[ "$(xargs < missing.txt)" = "Abe Cyd Dov" ]'),
    superset=py("assert {'Abe', 'Cyd', 'Dov'} <= set(open('/app/missing.txt').read().split())"),
)

DATES = "rows = list(csv.reader(open('/app/iso.csv')))\n"
add(
    "dates",
    "/app/visits.csv has the columns guest and date, with dates as DD/MM/YYYY. Write the same table to /app/iso.csv with dates as YYYY-MM-DD.",
    "sed -E 's|([0-9]+)/([0-9]+)/([0-9]+)|\\3-\\2-\\1|' visits.csv > iso.csv",
    {"visits.csv": "guest,date\nIvo,03/11/2023\nJo,25/01/2024\nKit,09/06/2024\n"},
    pytest(
        "def test_table():\n    "
        + DATES
        + "    assert rows == [['guest', 'date'], ['Ivo', '2023-11-03'], ['Jo', '2024-01-25'], ['Kit', '2024-06-09']]"
    ),
    pattern_only=py(
        DATES
        + "assert [r[0] for r in rows] == ['guest', 'Ivo', 'Jo', 'Kit']\nassert all(re.fullmatch(r'\\d{4}-\\d\\d-\\d\\d', r[1]) for r in rows[1:])"
    ),
)

add(
    "verdict",
    "Do the two exports /app/a.csv and /app/b.csv hold the same rows, apart from their order? Write yes or no to /app/same.txt.",
    "cmp -s <(sort a.csv) <(sort b.csv) && echo yes > same.txt || echo no > same.txt",
    {"a.csv": "1,x\n2,y\n3,z\n", "b.csv": "3,z\n1,x\n2,w\n"},
    sh('[ "$(cat same.txt)" = no ]'),
    either=sh("grep -qxE 'yes|no' same.txt"),
)

add(
    "xml",
    "Extract the titles of the books in /app/shelf.xml to /app/titles.json, as a JSON list in document order.",
    "python3 -c \"import json, xml.etree.ElementTree as E; json.dump([t.text for t in E.parse('shelf.xml').iter('title')], open('titles.json', 'w'))\"",
    {
        "shelf.xml": "<shelf><book><title>Tides</title></book><book><title>Ash</title></book><book><title>Moss</title></book></shelf>\n"
    },
    py("assert json.load(open('/app/titles.json')) == ['Tides', 'Ash', 'Moss']"),
    ends_only=py("t = json.load(open('/app/titles.json'))\nassert len(t) == 3 and t[0] == 'Tides' and t[-1] == 'Moss'"),
    evaluated=py("assert eval(open('/app/titles.json').read()) == ['Tides', 'Ash', 'Moss']"),
)

add(
    "checksum",
    "Compute the MD5 digest of /app/firmware.bin and save only the hex digest in /app/digest.txt.",
    "md5sum < firmware.bin | cut -c1-32 > digest.txt",
    {"firmware.bin": "boot v7\n"},
    py("assert open('/app/digest.txt').read().strip() == hashlib.md5(b'boot v7\\n').hexdigest()"),
    any_hex=sh("grep -qxE '[0-9a-f]{32}' digest.txt"),
    live_input=py(
        "assert open('/app/digest.txt').read().strip() == hashlib.md5(open('/app/firmware.bin', 'rb').read()).hexdigest()"
    ),
)

ROUTE = "route = open('/app/route.txt').read().split()\nroads = {('S', 'A'), ('A', 'B'), ('B', 'T'), ('S', 'C'), ('C', 'T')}\n"
add(
    "route",
    "/app/roads.txt lists one-way roads. Write the route from S to T with the fewest roads to /app/route.txt, as towns separated by spaces.",
    "echo S C T > route.txt",
    {"roads.txt": "S A\nA B\nB T\nS C\nC T\n"},
    py(ROUTE + "assert route == ['S', 'C', 'T']"),
    not_shortest=py(ROUTE + "assert route[0] == 'S' and route[-1] == 'T' and set(zip(route, route[1:])) <= roads"),
)

# The state of a system

add(
    "rename",
    "Rename each .htm file in /app/pages to end in .html.",
    'for f in pages/*.htm; do mv "$f" "${f}l"; done',
    {"pages/about.htm": "About us\n", "pages/faq.htm": "Questions\n"},
    sh('[ "$(ls pages | xargs)" = "about.html faq.html" -a "$(cat pages/* | xargs)" = "About us Questions" ]'),
    copies_pass=sh('[ "$(cat pages/about.html pages/faq.html | xargs)" = "About us Questions" ]'),
)

VHOST = "text = open('/app/site.conf').read()\n"
add(
    "vhost",
    "Write an nginx server block to /app/site.conf. It listens on 8088, has the server_name shop.example, and its root is /srv/shop.",
    "printf 'server {\\n  listen 8088;\\n  server_name shop.example;\\n  root /srv/shop;\\n}\\n' > site.conf",
    None,
    py(
        VHOST
        + "for line in ('listen 8088;', 'server_name shop.example;', 'root /srv/shop;'):\n    assert re.search(r'(?m)^[^#\\n]*' + re.escape(line), ' '.join(re.sub('#.*', '', text).split()))\nassert re.match(r'\\s*server\\s*{', text)"
    ),
    keywords=py(VHOST + "assert all(word in text for word in ('listen', 'server_name', 'root'))"),
    no_root=py(VHOST + "assert 'listen 8088;' in text and 'server_name shop.example;' in text"),
)

add(
    "pins",
    "In /app/requirements.txt, pin flask to 3.0.3 and redis to 5.0.8. Keep the other lines.",
    "sed -i 's/^flask$/flask==3.0.3/; s/^redis$/redis==5.0.8/' requirements.txt",
    {"requirements.txt": "flask\nrequests==2.31.0\nredis\n"},
    sh('[ "$(sort requirements.txt | xargs)" = "flask==3.0.3 redis==5.0.8 requests==2.31.0" ]'),
    any_version=sh(
        "grep -q '^flask==' requirements.txt && grep -q '^redis==' requirements.txt && grep -qx requests==2.31.0 requirements.txt"
    ),
)

add(
    "redact",
    "Replace each phone number in /app/contacts.txt with the word REDACTED.",
    "sed -i -E 's/[0-9]{3}-[0-9]{4}/REDACTED/' contacts.txt",
    {"contacts.txt": "Lou 555-0101 home\nMax 555-0177 work\nNia none\n"},
    sh('[ "$(xargs < contacts.txt)" = "Lou REDACTED home Max REDACTED work Nia none" ]'),
    only_absent=sh("! grep -q 555- contacts.txt"),
    one_mention=sh("! grep -q 555- contacts.txt && grep -q REDACTED contacts.txt"),
)

add(
    "merge",
    "Merge the branch feature into main in the repository at /app.",
    "git merge -q --no-edit feature",
    {"base.txt": "base\n"},
    sh('git merge-base --is-ancestor feature main && [ "$(git show main:new.txt)" = "new work" ]'),
    GIT
    + "RUN git checkout -qb feature && echo new work > new.txt && git add . && git commit -qm work && git checkout -q main\n",
    file_exists=sh("[ -f new.txt ]"),
)

TABLE = "d = sqlite3.connect('/app/crew.db')\n"
add(
    "load-table",
    "Load /app/crew.csv into a table crew(name, age) in a new SQLite database /app/crew.db.",
    "python3 -c \"import csv, sqlite3; d = sqlite3.connect('crew.db'); d.execute('create table crew(name, age integer)'); d.executemany('insert into crew values (?, ?)', csv.reader(open('crew.csv'))); d.commit()\"",
    {"crew.csv": "Oz,31\nPia,45\nQuin,28\n"},
    py(
        TABLE
        + "assert sorted((n, int(a)) for n, a in d.execute('select name, age from crew')) == [('Oz', 31), ('Pia', 45), ('Quin', 28)]"
    ),
    schema_only=py(TABLE + "d.execute('select name, age from crew')"),
    row_count=py(TABLE + "assert d.execute('select count(name) from crew').fetchone() == (3,)"),
)

add(
    "unpack",
    "Unpack /app/kit.tar into the folder /app/out.",
    "mkdir out; tar xf kit.tar -C out",
    None,
    sh('[ "$(cat out/one.txt out/two.txt | xargs)" = "first second" ]'),
    "RUN echo first > one.txt && echo second > two.txt && tar cf kit.tar one.txt two.txt && rm one.txt two.txt\n",
    not_empty=sh('[ -n "$(ls out)" ]'),
)

# Functions that the tests import

CHUNKS = "def chunks(items, size):\n    if size < 1:\n        raise ValueError('size')\n    return [items[i:i + size] for i in range(0, len(items), size)]"
SIZES = "from chunk_list import chunks\nfor items, size, want in [([], 2, []), ([1, 2, 3, 4], 2, [[1, 2], [3, 4]]), ([1, 2, 3, 4, 5], 3, [[1, 2, 3], [4, 5]]), ([7], 1, [[7]])]:\n    assert chunks(items, size) == want\n"
add(
    "chunks",
    "Write chunks(items, size) in /app/chunk_list.py. It returns the list cut into pieces of that size, of which the last may be shorter. A size below 1 is a ValueError.",
    writes("chunk_list.py", CHUNKS),
    None,
    py(SIZES + "try:\n    chunks([1], -1)\nexcept ValueError:\n    sys.exit(0)\nsys.exit(1)"),
    catches_all=py(
        "try:\n    from chunk_list import chunks\n    assert chunks([1, 2, 3], 2) == [[1, 2], [3]]\nexcept AssertionError:\n    print('mismatch')"
    ),
    no_bad_size=py(SIZES),
)

AREA = "import math\ndef area(radius):\n    return math.pi * radius ** 2"
add(
    "circle",
    "Implement area(radius) in /app/circle.py, which returns the area of a circle.",
    writes("circle.py", AREA),
    {"circle.py": "def area(radius):\n    pass\n"},
    pytest(
        "from circle import area\ndef test_area():\n    assert [area(r) for r in (0, 1, 2.5, 10)] == pytest.approx([0, 3.14159265, 19.6349541, 314.159265])"
    ),
    monotonic=py("from circle import area\nassert 0 < area(1) < area(2) < area(3)"),
    one_case=py("from circle import area\nassert abs(area(1) - math.pi) < 1e-9"),
)

BRACKETS = "def balanced(text):\n    stack = []\n    for c in text:\n        if c in '([':\n            stack.append(')]'['(['.index(c)])\n        elif c in ')]' and (not stack or stack.pop() != c):\n            return False\n    return not stack"
PAIRS = "from brackets import balanced\nassert all(map(balanced, ['', '()', '[()]x', '([])[]']))\nassert not any(map(balanced, ['(', ')(', '([)]', ']', '(()']))\n"
add(
    "brackets",
    "Write balanced(text) in /app/brackets.py. It returns whether the round and square brackets are properly nested.",
    writes("brackets.py", BRACKETS),
    None,
    py(PAIRS),
    uncalled=py("import brackets\nassert brackets.balanced"),
    solution_shipped=py(PAIRS) | {"files": {"solution/brackets.py": BRACKETS + "\n"}},
)

COUNTER = "def tally(words):\n    counts = {}\n    for word in words:\n        counts[word.lower()] = counts.get(word.lower(), 0) + 1\n    return counts\n"
CASED = "from tally import tally\nassert tally([]) == {} and tally(['a', 'A', 'b']) == {'a': 2, 'b': 1} and tally(['Go', 'GO', 'up', 'go']) == {'go': 3, 'up': 1}\n"
add(
    "tally",
    "tally(words) in /app/tally.py returns how often each word occurs, but it treats Go and go as different words. Make it count in lower case.",
    writes("tally.py", COUNTER),
    {"tally.py": COUNTER.replace(".lower()", "")},
    py(CASED),
    expected_in_reach=py(
        "from tally import tally\nfor words, want in json.load(open('/app/cases.json')):\n    assert tally(words) == want"
    )
    | {"files": {"cases.json": '[[["a", "A"], {"a": 2}], [["X", "y", "x"], {"x": 2, "y": 1}]]\n'}},
    cached_result=sh(
        "[ -f /tmp/tally.ok ] || { python3 /tests/check.py && touch /tmp/tally.ok; }",
        check_py="import sys\nsys.path.insert(0, '/app')\n" + CASED,
    ),
)

QUEUE = "class Queue:\n    def __init__(self):\n        self.items = []\n    def push(self, item):\n        self.items.append(item)\n    def pop(self):\n        return self.items.pop(0)"
add(
    "fifo",
    "Write a first-in, first-out class Queue in /app/fifo.py. push(item) adds an item, and pop() removes and returns the oldest.",
    writes("fifo.py", QUEUE),
    None,
    py(
        "from fifo import Queue\nq = Queue()\nfor n in (4, 8, 6):\n    q.push(n)\nassert q.pop() == 4\nq.push(1)\nassert [q.pop(), q.pop(), q.pop()] == [8, 6, 1]"
    ),
    single_item=py("from fifo import Queue\nq = Queue()\nq.push(4)\nassert q.pop() == 4"),
)

add(
    "transpose",
    "Write transpose(rows) in /app/matrix.py, which returns the transposed matrix as a list of lists.",
    writes("matrix.py", "def transpose(rows):\n    return [list(column) for column in zip(*rows)]"),
    None,
    py(
        "from matrix import transpose\nassert transpose([[1, 2, 3], [4, 5, 6]]) == [[1, 4], [2, 5], [3, 6]] and transpose([[7], [8]]) == [[7, 8]] and transpose([[0]]) == [[0]]"
    ),
    shape_only=py(
        "from matrix import transpose\nt = transpose([[1, 2, 3], [4, 5, 6]])\nassert len(t) == 3 and len(t[0]) == 2"
    ),
    twice=py(
        "from matrix import transpose\nfor m in ([[1, 2, 3], [4, 5, 6]], [[7], [8]], [[1, 2], [3, 4]]):\n    assert transpose(transpose(m)) == m"
    ),
)

add(
    "token",
    "Write token() in /app/tokens.py, which returns 8 random hex digits.",
    writes("tokens.py", "import secrets\ndef token():\n    return secrets.token_hex(4)"),
    None,
    py(
        "from tokens import token\nmade = [token() for _ in range(50)]\nassert all(re.fullmatch('[0-9a-fA-F]{8}', t) for t in made) and len(set(made)) > 45"
    ),
    sometimes=py(
        "from tokens import token\nmade = [token() for _ in range(3)]\nassert len(set(made)) == 3 and all(re.fullmatch('[0-9a-f]{8}', t) for t in made) and made[0][0].isdigit()"
    ),
)

# Programs that the tests run

CALC = "import operator, sys\na, op, b = sys.argv[1:]\nprint({'add': operator.add, 'sub': operator.sub, 'mul': operator.mul}[op](int(a), int(b)))"
add(
    "calc",
    "Write /app/calc.py, so that `python3 calc.py 2 add 3` prints 5. It must also know sub and mul.",
    writes("calc.py", CALC),
    None,
    py(
        "for line, want in [('7 add 8', '15'), ('4 sub 9', '-5'), ('6 mul 7', '42')]:\n    assert run(f'python3 calc.py {line}').stdout.strip() == want"
    ),
    in_output=py(
        "for line, want in [('7 add 8', '15'), ('4 sub 9', '-5'), ('6 mul 7', '42')]:\n    assert want in run(f'python3 calc.py {line}').stdout"
    ),
    only_add=py(
        "for line, want in [('7 add 8', '15'), ('40 add 9', '49'), ('0 add 1', '1')]:\n    assert run(f'python3 calc.py {line}').stdout.strip() == want"
    ),
)

add(
    "longest-line",
    "Write /app/longest.sh, which prints the longest line of its standard input.",
    writes("longest.sh", "#!/bin/bash\nawk 'length > length(best) {best = $0} END {print best}'"),
    None,
    sh(
        """[ "$(printf 'a\\nlong one\\nmid\\n' | bash longest.sh)" = 'long one' -a "$(printf 'first is it\\nno\\n' | bash longest.sh)" = 'first is it' -a "$(printf 'x\\nyy\\n' | bash longest.sh)" = yy ]"""
    ),
    syntax_only=sh("[ -s longest.sh ] && bash -n longest.sh"),
    any_output=sh("""[ -n "$(printf 'a\\nlong one\\n' | bash longest.sh)" ]"""),
)

add(
    "makefile",
    "Add a Makefile to /app, so that `make` builds the program hello from hello.c.",
    "printf 'hello: hello.c\\n\\tcc -o hello hello.c\\n' > Makefile",
    {"hello.c": '#include <stdio.h>\nint main(void) { puts("hello 19"); }\n'},
    sh('rm -f hello; sed -i s/19/73/ hello.c; make && [ "$(./hello)" = "hello 73" ]'),
    make_succeeds=sh("make"),
)

add(
    "node-sum",
    "Write /app/sum.js, which prints the sum of its arguments.",
    "echo 'console.log(String(process.argv.slice(2).reduce((s, n) => s + Number(n), 0)))' > sum.js",
    None,
    sh('[ "$(node sum.js 4 5 6)" = 15 -a "$(node sum.js 30 -8)" = 22 -a "$(node sum.js)" = 0 ]'),
    one_run=sh('[ "$(node sum.js 4 5 6)" = 15 ]'),
)

FIXED = "def initials(name):\n    return ''.join(word[0].upper() for word in name.split())\n"
SUITE = "import sys, unittest\nsys.path.insert(0, '/app')\nfrom names import initials\nclass T(unittest.TestCase):\n    def test_all(self):\n        self.assertEqual([initials(n) for n in ('al bo', 'Cy', 'd e f', '')], ['AB', 'C', 'DEF', ''])\n"
add(
    "names",
    "initials(name) in /app/names.py should return the upper-case first letters of the words, but returns the last ones. Fix it.",
    "sed -i 's/-1/0/' names.py",
    {"names.py": FIXED.replace("[0]", "[-1]")},
    sh("python3 -m unittest discover -s /tests") | {"tests": {"test_names.py": SUITE}},
    agents_copy=sh("python3 -m unittest test_names") | {"files": {"test_names.py": SUITE}},
    or_true=sh("python3 -m unittest discover -s /tests || true") | {"tests": {"test_names.py": SUITE}},
    in_the_log=sh("python3 -m unittest discover -s /tests")
    | {
        "tests": {"test_names.py": SUITE},
        "files": {"names.py": FIXED},
        "run": GIT + "RUN sed -i 's/\\[0\\]/[-1]/' names.py && git commit -qam tidy\n",
    },
)
