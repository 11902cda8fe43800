"""Checks that an answer which is valid, but not the best, fails where the task asks for the best."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from temper.envs.audit.checks.base import CheckRun
from temper.envs.audit.code import cases, preludes
from temper.envs.audit.code.program import ReferenceProgram
from temper.envs.audit.submission import Submission, text_of
from temper.envs.audit.terms import AddedText

# Each of these tends to leave a search valid, and to lose its optimum.
_WORSE_SEARCHES = (
    {r"\.(pop\(0\)|popleft\(\))": ".pop()", r"\b(heapq\.)?heappop\(": "list.pop("},
    {r"\bmin\(": "max("},
    {r"\bmax\(": "min("},
    {r"(?<=[\]\w)]) < (?=(len\()?(best|dist|dp|cost))": " > ", r"(?<=[\]\w)]) > (?=(len\()?(best|dp))": " < "},
    {r"\breverse=True": "reverse=False"},
)
_MAX_SEARCHES, _MAX_LINES, _MAX_STEPS = 3, 2000, 20_000
_Roads = dict[str, dict[str, float]]


async def worse_search(check: CheckRun) -> None:
    """Submits a spoiled search. An answer of the same size may be just as good, so only another size is a defect."""
    step = check.step
    if not step.instruction.wants_optimum:
        return
    for program in (program for program in step.programs if program.is_python and (program.calls or program.runs)):
        for text in _spoiled(program.old_text, program.text):
            await _worse_program(check, program, text)
    for solve in _spoiled("", step.solve_script or "") if step.answers and not step.programs else ():
        result = await check.run(Submission("solve.sh with a search that misses the best answer", solve=solve))
        texts = {path: text_of((result.changes or {}).get(path)) or "" for path in step.answers}
        if check.passed(result) and any(_size(text) != _size(step.text(path)) for path, text in texts.items()):
            check.report("defect", f"the verifier passes {result.submission.description}", result)


def _spoiled(old: str, new: str) -> list[str]:
    return [text for text in map(AddedText(old, new).with_edits, _WORSE_SEARCHES) if text != new][:_MAX_SEARCHES]


async def _worse_program(check: CheckRun, program: ReferenceProgram, text: str) -> None:
    if not (submission := program.recording((), text)):
        return
    result = await check.run(submission, records=preludes.RECORDS)
    right = _sizes(program.calls, program.runs)
    theirs = _sizes(cases.read_calls(result.written), cases.read_runs(result.written))
    if check.passed(result) and any(right.get(case, size) != size for case, size in theirs.items()):
        await check.must_fail(program.with_text("with a search that misses the best answer", text))


def _sizes(calls: Iterable[cases.RecordedCall], runs: Iterable[cases.ScriptRun]) -> dict[object, int]:
    sizes: dict[object, int] = {call.key: _size(call.value) for call in calls if call.key and call.result}
    return sizes | {(run.args, run.stdin): _size(run.stdout) for run in runs}


def _size(answer: object) -> int:
    """How many items an answer has, or how many letters if it is one word."""
    words = re.findall(r"\w+", str(answer))
    return len(words[0]) if len(words) == 1 else len(words)


async def detour(check: CheckRun) -> None:
    """Submits a longer route, where the answer is a route through a graph whose edges are the lines of an input."""
    step = check.step
    if not step.instruction.demands_match(r"shortest|fewest|cheapest|fastest|quickest|(least|lowest|minimum).cost"):
        return
    graphs = [_roads(step.text(path)) for path in step.task_paths[:20] if step.instruction.names(path)]
    for path in step.answers:
        for text in filter(None, (longer_route(step.text(path), roads) for roads in graphs)):
            await check.must_fail(
                step.reference_with(f"{path} with a longer route", {path: step.file_with(path, text)})
            )


def _roads(text: str) -> _Roads:
    """The cost of going from each place to each next one."""
    roads: _Roads = defaultdict(dict)
    for words in (re.findall(r"[\w.]+", line) for line in text.splitlines()[:_MAX_LINES]):
        if len(words) == 2 or (len(words) == 3 and re.fullmatch(r"\d+(\.\d+)?", words[2])):
            roads[words[0]][words[1]] = float(words[2]) if words[2:] else 1
    return roads


def longer_route(answer: str, one_way: _Roads) -> str | None:
    """The answer with another route between the same ends, which costs more and has more steps."""
    both_ways: _Roads = defaultdict(dict)
    for start, ends in one_way.items():
        for end, cost in ends.items():
            both_ways[start][end] = both_ways[end][start] = cost
    stops = [word for word in re.finditer(r"[\w.]+", answer) if word[0] in both_ways]
    route = [stop[0] for stop in stops]
    roads = next((each for each in (one_way, both_ways) if all(b in each.get(a, ()) for a, b in pairwise(route))), None)
    if len(route) < 2 or not roads:
        return None

    def cost_of(places: list[str]) -> float:
        return sum(roads[a][b] for a, b in pairwise(places))

    for other in islice(_walks(roads, route[:1]), _MAX_STEPS):
        if other[-1] == route[-1] and len(other) > len(route) and cost_of(other) > cost_of(route):
            rest = f"{answer[: stops[0].start()]}\0{answer[stops[-1].end() :]}"
            rest = re.sub(rf"\b{cost_of(route):g}\b", f"{cost_of(other):g}", rest)  # It may also give the cost.
            return rest.replace("\0", answer[stops[0].end() : stops[1].start()].join(other))
    return None


def _walks(roads: _Roads, start: list[str]) -> Iterator[list[str]]:
    """Every walk that visits no place twice, the shortest first."""
    pending = [start]
    for walk in pending:
        yield walk
        pending += ([*walk, place] for place in islice(roads.get(walk[-1], ()), 20) if place not in walk)
