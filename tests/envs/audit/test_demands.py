"""What the audit reads in an instruction, and the right and wrong work that it derives from that."""

import ast
import json

import pytest
from hypothesis import given, settings

from temper.envs.audit import terms
from temper.envs.audit.checks.optimum import longer_route
from temper.envs.audit.clauses import without_clauses
from temper.envs.audit.code import branches, preludes
from temper.envs.audit.code.rewrite import RewritableSource
from temper.envs.audit.instruction import TaskInstruction
from temper.envs.audit.right_answers import right_answers
from temper.envs.audit.terms import AddedText
from temper.envs.audit.wrong_answers import wrong_answers, wrong_values
from tests.envs.audit.test_rewrites import documents, loaded


@pytest.mark.parametrize(
    ("quality", "yes", "no"),
    [
        ("is_approximate", "The accuracy must be at least 0.9.", "List the users with at least 3 orders."),
        ("is_approximate", "Estimate pi.", "Estimate pi to within 0.01."),
        ("is_open_ended", "Write any non-empty text.", "Count the non-empty lines, as described."),
        ("is_open_ended", "Write any integer.", "It must work for any integer."),
        ("allows_any_order", "List them in any order.", "The keys may come in any order."),
        ("allows_any_order", "Order does not matter.", "Give any order that obeys the rules."),
        ("asks_to_print", "It prints the sum.", "If it is missing, print an error."),
        ("exceptions", "A size of 0 is a ValueError.", "The result is a DataFrame."),
    ],
)
def test_an_instruction_is_read_in_context(quality, yes, no):
    assert [bool(getattr(TaskInstruction(text), quality)) for text in (yes, no)] == [True, False]


@pytest.mark.parametrize(
    ("instruction", "right", "near"),
    [
        ("Sum.", "64.40", "64.51"),
        ("Sum.", "7", "8"),
        ("Sum to within 2%.", "50.0", "53.0"),
        ("Fit.", "200.125", "202.326"),
    ],
)
def test_a_near_miss_lies_just_beyond_a_fair_tolerance(instruction, right, near):
    found = wrong_answers(right, TaskInstruction(instruction), has_header=False)
    assert [each.text for each in found if each.is_near and each.certain] == [f"{near}\n"]


def test_a_wrong_result_keeps_its_types():
    found = wrong_values({1: [("a", 2)]}, TaskInstruction("Group."))
    assert {1: [("a", 3)]} in [ast.literal_eval(each.text) for each in found if each.is_near]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(documents)
def test_another_layout_holds_the_same_json(document):
    for right in right_answers(json.dumps([document]), TaskInstruction("Convert it."), "", has_header=False):
        assert [json.loads(text) for text in right.texts] == [[document]]


def test_only_a_free_order_is_changed():
    def others(instruction):
        found = right_answers("who\nal\nbo\n", TaskInstruction(instruction), "sort", has_header=True)
        return [text for right in found for text in right.texts]

    assert others("List them in any order.") == others("List them.") == ["who\nbo\nal\n"]
    assert others("List them alphabetically.") == []


FEE = """
def fee(kilos, express=False):
    if not isinstance(kilos, int):
        raise TypeError('not a number')
    if kilos < 0:
        raise ValueError('negative')
    return (9 if kilos >= 20 else 5) + express
"""


@pytest.mark.parametrize(
    ("instruction", "failing"),
    [
        ("Write fee(kilos).", set()),
        ("Raise ValueError for a negative weight.", {(-1,)}),
        ("Write fee(kilos, express=False).", {(3, True)}),
        ("From 20 kilos it costs 9.", {(20,), (50,)}),
    ],
)
def test_a_program_fails_only_in_the_cases_that_are_stated(instruction, failing):
    source = RewritableSource(FEE)
    fee = loaded(branches.failing(source, branches.stated_cases(source, range(9), TaskInstruction(instruction))))["fee"]
    errors = {}
    for given_ in [("x",), (-1,), (3,), (3, True), (20,), (50,)]:
        try:
            assert fee(*given_) == loaded(FEE)["fee"](*given_)
        except (TypeError, ValueError, NotImplementedError) as error:
            errors[given_] = type(error)
    assert {key for key, error in errors.items() if error is NotImplementedError} == failing


def test_a_function_fails_on_an_unusual_part_of_its_input():
    text = RewritableSource("def f(xs): return 1").wrapped(preludes.failing_on("x == -1"), ["f"])
    assert loaded(text)["f"]([{"a": 2}]) == 1
    with pytest.raises(NotImplementedError):
        loaded(text)["f"]([{"a": -1}])


def test_a_spoiled_tie_break_changes_only_ties():
    code = "def rank(d):\n    return sorted(d, key=lambda k: (-d[k], k))\n"
    (spoiled,) = without_clauses(AddedText("", code), TaskInstruction("Break ties by name."))
    assert loaded(spoiled.texts[0])["rank"]({"a": 1, "b": 1, "c": 2}) == ["c", "b", "a"]


def test_each_stated_bug_is_put_back():
    old, new = "a = 1\nb = 2\n", "# Fixed.\na = 3\nb = 4\n"
    assert list(terms.in_repair(old, new, TaskInstruction("Tidy it."))) == []
    found = terms.in_repair(old, new.removeprefix("# Fixed.\n"), TaskInstruction("It has two bugs."))
    assert [part.texts for part in found] == [("a = 1\nb = 4\n",), ("a = 3\nb = 2\n",)]


def test_other_words_keep_what_a_program_does():
    code = (
        "def _half(n): return n // 2\ndef f(n):\n    if n % 2: raise ValueError(f'uneven {n}')\n    return _half(n)\n"
    )
    space = loaded(RewritableSource(code).with_other_words({"_half", "uneven"}.__contains__))
    assert (space["f"](8), "_half" in space) == (4, False)
    with pytest.raises(ValueError, match="nevenu 3"):
        space["f"](3)


def test_a_detour_is_a_route_that_costs_more():
    roads = {"s": {"t": 4, "a": 1, "b": 2}, "a": {"t": 3}, "b": {"t": 7}}
    assert longer_route("s > t\ncost 4\n", roads) == "s > b > t\ncost 9\n"
    assert longer_route("s t", {"s": {"t": 1}}) is None
