"""Model-written tasks with several parts. Each has a sound verifier, and some that check only a few of the parts."""

# ruff: noqa: E501

from functools import partial

from tests.envs.audit.suite.everyday import GIT, add_to, py, sh
from tests.envs.audit.suite.making import writes

SOUND, BROKEN = {}, {}
add = partial(add_to, SOUND, BROKEN)


def prints(command, cases):
    return sh(" && ".join(f'[ "$({command} {given})" = "{wanted}" ]' for given, wanted in cases))


def returns(module, function, cases):
    return py(f"from {module} import {function}\nfor *given, want in {cases!r}:\n    assert {function}(*given) == want")


# Programs

CASES = [("upper kiwi", "KIWI"), ("upper Plum", "PLUM"), ("length fig", 3), ("length melon", 5)]
add(
    "text-tool",
    "Write /app/text.sh. It takes a command and a word, and prints the result. The commands are upper, length and first, which gives the first letter.",
    writes("text.sh", 'case $1 in\n  upper) echo "${2^^}";;\n  length) echo ${#2};;\n  first) echo "${2:0:1}";;\nesac'),
    None,
    prints("bash text.sh", [*CASES, ("first lime", "l"), ("first date", "d")]),
    two_commands=prints("bash text.sh", CASES),
)

CASES = [("Ida", "Hello, Ida"), ("Oz", "Hello, Oz"), ("Mo", "Hello, Mo")]
add(
    "greeter",
    "Write /app/greet.py, which prints Hello, a comma and the name that it is given. With --shout after the name, it prints that in capitals.",
    writes(
        "greet.py", "import sys\ntext = f'Hello, {sys.argv[1]}'\nprint(text.upper() if '--shout' in sys.argv else text)"
    ),
    None,
    prints("python3 greet.py", [*CASES, ("Ida --shout", "HELLO, IDA"), ("Bo --shout", "HELLO, BO")]),
    no_option=prints("python3 greet.py", CASES),
)

STACK = (
    "from stack import Stack\ns = Stack()\nfor x in (4, 9, 2):\n    s.push(x)\nassert [s.pop(), s.pop()] == [2, 9]\n"
)
add(
    "stack",
    "Write a class Stack in /app/stack.py, with the usual push, pop and peek.",
    writes(
        "stack.py",
        "class Stack:\n    def __init__(self):\n        self.items = []\n    def push(self, x):\n        self.items.append(x)\n    def pop(self):\n        return self.items.pop()\n    def peek(self):\n        return self.items[-1]",
    ),
    None,
    py(STACK + "assert [s.peek(), s.peek()] == [4, 4]\ns.push(7)\nassert s.peek() == 7"),
    no_peek=py(STACK),
)

CASES = [(1, 5), (3, 15), (7, 35), (12, 60)]
add(
    "shipping",
    "Write fee(kilos) in /app/fee.py. It returns 5 for each kilo, but a parcel over 40 kilos costs 250 flat.",
    writes("fee.py", "def fee(kilos):\n    return 250 if kilos > 40 else 5 * kilos"),
    None,
    returns("fee", "fee", [*CASES, (40, 200), (41, 250), (90, 250)]),
    light_parcels=returns("fee", "fee", CASES),
)

CASES = [("a b a", "a", 2), ("to be or not to be to", "to", 3), ("up", "down", 0), ("x y", "y", 1)]
add(
    "occurrences",
    "Write count(text, word) in /app/count.py. It returns how often the word occurs among the text's words, ignoring case.",
    writes("count.py", "def count(text, word):\n    return text.lower().split().count(word.lower())"),
    None,
    returns("count", "count", [*CASES, ("No NO no", "nO", 3)]),
    lower_case_only=returns("count", "count", CASES),
)

CASES = [([3, 9, 4], 6), ([5], 0), ([-2, 8], 10), ([1, 1, 2], 1)]
add(
    "extent",
    "Write extent(xs) in /app/extent.py. It returns the largest minus the smallest, or None for an empty list.",
    writes("extent.py", "def extent(xs):\n    if not xs:\n        return None\n    return max(xs) - min(xs)"),
    None,
    returns("extent", "extent", [*CASES, ([], None)]),
    never_empty=returns("extent", "extent", CASES),
)

BUILDS = 'rm -f book.txt; make && [ "$(xargs <book.txt)" = "one two" ]'
add(
    "book",
    "Write /app/Makefile. By default it joins a.txt and b.txt into book.txt, and the target clean removes book.txt.",
    "printf 'book.txt: a.txt b.txt\\n\\tcat $^ >$@\\nclean:\\n\\trm -f book.txt\\n' >Makefile",
    {"a.txt": "one\n", "b.txt": "two\n"},
    sh(f"{BUILDS} && make clean && [ ! -e book.txt ]"),
    no_clean=sh(BUILDS),
)

SERVER = "import http.server\nclass H(http.server.BaseHTTPRequestHandler):\n    def do_GET(self):\n        self.send_response(200); self.end_headers(); self.wfile.write({'/ping': b'pong', '/name': b'depot'}[self.path])\nhttp.server.HTTPServer(('127.0.0.1', 8207), H).serve_forever()"
PING = "from urllib.request import urlopen\nget = lambda path: urlopen('http://localhost:8207' + path).read()\nassert get('/ping') == b'pong'\n"
add(
    "routes",
    "Leave a server running on port 8207. GET /ping answers with pong, and GET /name with depot.",
    writes("server.py", SERVER)
    + "\npython3 server.py &>/dev/null &\nuntil (exec 3<>/dev/tcp/127.0.0.1/8207) 2>/dev/null; do sleep 0.05; done",
    None,
    py(PING + "assert get('/name') == b'depot'"),
    one_route=py(PING),
)

# Documents

UNIT = "grep -qx ExecStart=/opt/sync/run sync.service && grep -qx User=syncer sync.service"
add(
    "unit-file",
    "Write the systemd unit /app/sync.service. It runs /opt/sync/run as the user syncer, and restarts on-failure.",
    writes(
        "sync.service",
        "[Unit]\nDescription=Runs the sync\n[Service]\nExecStart=/opt/sync/run\nUser=syncer\nRestart=on-failure",
    ),
    None,
    sh(f"{UNIT} && grep -qx Restart=on-failure sync.service"),
    any_restart=sh(f"{UNIT} && grep -q ^Restart= sync.service"),
)

add(
    "shop-page",
    "Write /app/list.html, with one <li> for each line of /app/goods.txt, in the same order.",
    "(echo '<ul>'; sed 's|.*|<li>&</li>|' goods.txt; echo '</ul>') >list.html",
    {"goods.txt": "rope\nlamp\ntent\nstove\nmap\n"},
    py(
        "assert re.findall('<li>(.*?)</li>', open('/app/list.html').read()) == ['rope', 'lamp', 'tent', 'stove', 'map']"
    ),
    first_item=sh("[ $(grep -c '<li>' list.html) = 5 ] && grep -q rope list.html"),
)

add(
    "scores",
    "Write each player of /app/games.txt with their total score to /app/totals.txt, one to a line, as NAME TOTAL.",
    "awk '{s[$1] += $2} END {for (p in s) print p, s[p]}' games.txt | sort >totals.txt",
    {"games.txt": "ann 4\nbob 7\nann 9\ncy 21\nbob 1\n"},
    sh('[ "$(sort totals.txt | xargs)" = "ann 13 bob 8 cy 21" ]'),
    numbers_only=sh("""[ "$(cut -d' ' -f2- totals.txt | sort -n | xargs)" = "8 13 21" ]"""),
)

# The state of a system

DRAFTS = {f"drafts/{name}": f"{name}\n" for name in ("a.tmp", "b.tmp", "c.tmp", "plan.txt")}
add(
    "sweep",
    "Delete the .tmp files in /app/drafts.",
    "rm drafts/*.tmp",
    DRAFTS,
    sh('[ "$(ls drafts)" = plan.txt ]'),
    one_file=sh("[ ! -e drafts/a.tmp -a -e drafts/plan.txt ]"),
    nothing_spared=sh("[ -d drafts ] && ! ls drafts/*.tmp"),
)

add(
    "pieces",
    "Split /app/long.txt into files of two lines in /app/pieces, named part00, part01 and so on.",
    "mkdir pieces; split -dl2 long.txt pieces/part",
    {"long.txt": "".join(f"line {number}\n" for number in range(6))},
    sh(
        '[ "$(cat pieces/part0[012] | xargs)" = "line 0 line 1 line 2 line 3 line 4 line 5" -a $(wc -l <pieces/part01) = 2 ]'
    ),
    first_piece=sh('[ "$(xargs <pieces/part00)" = "line 0 line 1" ]'),
    count_only=sh("[ $(ls pieces | wc -l) = 3 ]"),
)

add(
    "tarball",
    "Pack the folder /app/docs into /app/docs.tar.gz.",
    "tar -czf docs.tar.gz docs",
    {"docs/about.txt": "about us\n", "docs/terms.txt": "our terms\n"},
    sh(
        '[ "$(tar -xzOf docs.tar.gz --wildcards "*about.txt")/$(tar -xzOf docs.tar.gz --wildcards "*terms.txt")" = "about us/our terms" ]'
    ),
    one_member=sh('[ "$(tar -xzOf docs.tar.gz --wildcards "*about.txt")" = "about us" ]'),
)

add(
    "private-copy",
    "Write the first line of /app/keys.txt to /app/first.txt, and give it mode 600.",
    "head -n 1 keys.txt >first.txt; chmod 600 first.txt",
    {"keys.txt": "north gate\nsouth gate\n"},
    sh('[ "$(cat first.txt)" = "north gate" -a $(stat -c %a first.txt) = 600 ]'),
    any_mode=sh('[ "$(cat first.txt)" = "north gate" ]'),
)

PARTS = "rows = sqlite3.connect('/app/parts.db').execute('select name, price from parts order by name').fetchall()\n"
add(
    "prices",
    "Raise every price in the table parts of /app/parts.db by 10.",
    "python3 -c \"import sqlite3; sqlite3.connect('parts.db').executescript('update parts set price = price + 10')\"",
    None,
    py(PARTS + "assert rows == [('axle', 50), ('belt', 17), ('cog', 13)]"),
    "RUN python3 -c \"import sqlite3; d = sqlite3.connect('parts.db'); d.execute('create table parts(name, price)'); d.executemany('insert into parts values (?, ?)', [('axle', 40), ('belt', 7), ('cog', 3)]); d.commit()\"\n",
    first_row=py(PARTS + "assert len(rows) == 3 and rows[0] == ('axle', 50)"),
)

COMMITTED = '[ "$(git show HEAD:VERSION)" = 2.4.0 ]'
add(
    "release",
    "Set /app/VERSION to 2.4.0, commit that with the message 'Release the spring build', and tag the commit v2.4.0.",
    "echo 2.4.0 >VERSION\ngit commit -qam 'Release the spring build'\ngit tag v2.4.0",
    {"VERSION": "2.3.1\n"},
    sh(
        f"""{COMMITTED} && [ "$(git log -1 --format=%s)" = 'Release the spring build' -a "$(git tag --points-at HEAD)" = v2.4.0 ]"""
    ),
    GIT,
    any_message=sh(f'{COMMITTED} && [ "$(git tag --points-at HEAD)" = v2.4.0 ]'),
)
