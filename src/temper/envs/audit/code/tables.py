"""Compares two SQLite files, and prints statements that each get one of the changes wrong. It runs in the sandbox.

Usage: tables.py OLD NEW. It prints a JSON list of [description, name, statement], where `name` is that of a column, or
a kind of object, that the statement is about.
"""

from __future__ import annotations

import json
import sqlite3
import sys
from collections import Counter
from typing import Any

MAX_ROWS = 10_000


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def rows_of(database: sqlite3.Connection, table: str) -> dict[int, dict[str, Any]]:
    """By rowid. A table that is missing or too large, or that has no rowids, gives none."""
    try:
        cursor = database.execute(f"select rowid, * from {quoted(table)}")
    except sqlite3.Error:
        return {}
    names, rows = [column[0] for column in cursor.description[1:]], cursor.fetchmany(MAX_ROWS + 1)
    return {row[0]: {name: row[at] for at, name in enumerate(names, 1)} for row in rows if len(rows) <= MAX_ROWS}


def table_faults(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> list[list[str]]:
    before, after, faults = list(rows_of(old, table).values()), rows_of(new, table), []
    known = {repr(row) for row in before}
    changed = [number for number, row in after.items() if repr(row) not in known]
    if len(changed) > 1 and len(after) > len(before):
        faults.append([f"without a row of {table}", "", f"delete from {quoted(table)} where rowid = {changed[-1]}"])
    spared = sorted(after.keys() - changed) if changed or len(after) < len(before) else []
    if spared:
        delete = f"delete from {quoted(table)} where rowid = {spared[-1]}"
        faults.append([f"without a row of {table} that had to stay", "", delete])
    keys = {column[1] for column in new.execute(f"pragma table_info({quoted(table)})") if column[5]}
    for name in after[changed[0]].keys() - keys if changed else ():
        if Counter(row.get(name) for row in before) != Counter(row[name] for row in after.values()):
            column, rows = quoted(name), ",".join(map(str, changed[len(changed) // 2 :]))
            wrong = f"case typeof({column}) when 'text' then {column} || 'x' else {column} * 3 + 7 end"
            update = f"update {quoted(table)} set {column} = {wrong} where rowid in ({rows})"
            if any(after[number][name] is not None for number in changed[len(changed) // 2 :]):
                faults.append([f"with wrong values of {name} in {table}", name, update])
    return sorted(faults)


def faults(old: sqlite3.Connection, new: sqlite3.Connection) -> list[list[str]]:
    listing = "select type, name from sqlite_master where name not like 'sqlite_%'"
    found, known = [], set(old.execute(listing))
    for kind, name in new.execute(listing).fetchall():
        if kind == "table":
            found += table_faults(old, new, name)
        elif (kind, name) not in known:
            found.append([f"without the {kind} {name}", kind, f"drop {kind} {quoted(name)}"])
    return found


if __name__ == "__main__":
    print(json.dumps(faults(*map(sqlite3.connect, sys.argv[1:]))[:50]))
