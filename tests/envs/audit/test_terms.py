"""Which parts of a solution the audit spoils, and which it leaves alone because nobody asked for them."""

import io
import sqlite3
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from temper.envs.audit import terms
from temper.envs.audit.archives import member_names, with_member, without_last_member
from temper.envs.audit.code import tables
from temper.envs.audit.instruction import TaskInstruction
from temper.envs.audit.terms import AddedText


def spoiled(find, instruction, new, old=""):
    return [part.texts[0] for part in find(AddedText(old, new), TaskInstruction(instruction))]


@pytest.mark.parametrize(
    ("instruction", "code", "wrong"),
    [
        ("Support --all.", "if '--all' in argv: pass", ["if '--bmm' in argv: pass"]),
        ("Add start and stop.", "case $1 in\nstop) :;;\nesac", ["case $1 in\ntupq) :;;\nesac"]),
        ("Write a method peek.", "def peek(self): pass", ["def qffl(self): pass"]),
        ("Exit with status 3.", "echo no >&2; exit 3", ["echo no >&2; exit 16"]),
        ("You may support --all.", "if '--all' in argv: pass", []),
        ("Write f. For example, f(3) is 9.", "indent = 3", []),
        ("Fail if the list is empty.", "raise ValueError('empty')", []),
        ("Serve the health page.", "@app.route(PATH)\ndef health(): pass", []),
        ("Sum xs.", "sum(x for x in xs)", []),
    ],
)
def test_a_program_loses_only_what_the_instruction_asks_for(instruction, code, wrong):
    assert spoiled(terms.in_program, instruction, code) == wrong


def test_a_document_changes_only_in_its_new_values():
    old = "backlog 80\n"
    new = f"{old}# port 80\nport 80\ntitle The port of call\n"
    assert spoiled(terms.in_document, "Set the port to 80.", new, old) == [new.replace("\nport 80", "\nport 247")]


PIECES = st.lists(st.sampled_from([*"'\"`\\\n ()[]|:*.$²é", "ab", "12", "0.5", "--x", "def ", "esac", "in ", "git "]))


@settings(max_examples=60)
@given(PIECES.map("".join), PIECES.map("".join))
def test_spoiling_keeps_the_lines_of_any_text(instruction, text):
    added, told = AddedText("", text), TaskInstruction(f"{instruction} {text}")
    parts = [*terms.in_program(added, told, is_makefile=True), *terms.in_document(added, told)]
    for part in (*parts, *terms.in_commands(added, told, "git"), *terms.in_data(added, instruction, "")):
        assert {wrong.count("\n") for wrong in part.texts} == {text.count("\n")}


def test_an_archive_loses_or_gains_one_member():
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w:gz") as archive:
        for name in "ba":
            archive.addfile(tarfile.TarInfo(name))
    with tarfile.open(fileobj=io.BytesIO(shorter := without_last_member(whole.getvalue()))) as archive:
        assert archive.getnames() == ["a"]
    assert without_last_member(shorter) is None and without_last_member(b"text") is None
    assert member_names(with_member(shorter, "c", b"new")) == ["a", "c"]


def test_a_database_gets_a_fault_for_each_change():
    old, new = sqlite3.connect(":memory:"), sqlite3.connect(":memory:")
    for database in (old, new):
        database.executescript("create table t(name, price); insert into t values ('a', 1), ('b', 2)")
    new.executescript("update t set price = price + 10; create index by_name on t(name)")
    found = tables.faults(old, new)
    assert [name for _, name, _ in found] == ["price", "index"]
    new.executescript(found[0][2])
    assert new.execute("select * from t").fetchall() == [("a", 11), ("b", 43)]
