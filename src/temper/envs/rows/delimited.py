"""CSV and TSV with a header."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Literal

from temper.envs.rows.cells import cell_value
from temper.envs.rows.encoding import as_bytes, as_text, pieces
from temper.envs.rows.header import Layout, find_layout
from temper.envs.rows.indexed import IndexedRows
from temper.envs.rows.jsonl import decode
from temper.envs.rows.protocol import MAX_ROW_BYTES, BadRow, Row
from temper.errors import InputError

_CELL_END = "\x00\x1f\x1e"
"""Joining cells is ten times as fast as writing JSON. A cell that held this would make its row too wide, and bad."""
_WELL_QUOTED = re.compile(r'(?:(?:"(?:[^"\t]|"")*+"|[^"\t][^\t]*+|)(?:\t|$))*+')

log = logging.getLogger("temper")


def delimited_rows(file: IO[bytes], path: Path, delimiters: str) -> IndexedRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with as_text(file) as text:
        layout = find_layout(next(pieces(text), ""), delimiters)
        text.seek(0)
        is_plain = layout.delimiter == "\t" and _has_plain_quotes(islice(text, layout.title_lines, None))
        text.seek(0)
        if "".join(text.readline() for _ in range(layout.title_lines)).strip():
            log.info("%s: the header is taken to be line %d.", path, layout.title_lines + 1)
        lines = _cells(text, path, layout, is_plain)
        line, cells = next(lines, (1, []))
        header = _header(line, cells, path)
        records = ((line, as_bytes(_CELL_END.join(row) + _CELL_END)) for line, row in lines if not _repeats(row, cells))
        return IndexedRows.copied(records, partial(_parse, header=header), as_bytes(repr(header).lower()))


def _has_plain_quotes(lines: Iterable[str]) -> bool:
    """Scripts join cells with tabs and escape nothing. Then each line is a whole row, and some quotes make no sense."""
    tabs, has_stray = 0, False
    for line in lines:
        if line.isspace():
            continue
        if not (count := line.count("\t")) or count != (tabs := tabs or count):
            return False
        has_stray = has_stray or ('"' in line and not _WELL_QUOTED.fullmatch(line.removesuffix("\n")))
    return has_stray


def _cells(text: IO[str], path: Path, layout: Layout, is_plain: bool) -> Iterator[tuple[int, list[str]]]:
    quoting: Literal[0, 3] = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    reader = csv.reader(
        text, delimiter=layout.delimiter, skipinitialspace=layout.is_spaced, quoting=quoting, strict=True
    )
    line = first = layout.title_lines + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(f'{path} line {line}: {error}; close every quote, and write one inside a cell as ""') from None


def _repeats(row: list[str], header: list[str]) -> bool:
    """Files that were joined with `cat` have their header in the middle too, perhaps after a mark."""
    return row[-1] == header[-1] and len(row) > 1 and [row[0].lstrip("\ufeff"), *row[1:]] == header


def _header(line: int, cells: list[str], path: Path) -> list[str]:
    try:
        names = [decode(as_bytes(cell)).strip() for cell in cells]
    except BadRow as error:
        raise InputError(f"{path} line {line}: {error}") from None
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(f'{path} line {line}: the header names "{name}" {count} times')
    return names


def _parse(record: bytes, header: list[str]) -> Row:
    cells, width = decode(record).split(_CELL_END)[:-1], len(header)
    if any(header[len(cells) :]) or any(map(str.strip, cells[width:])):
        advice = "; quote a cell that holds the delimiter" if len(cells) > width else ""
        raise BadRow(f"the row has {len(cells)} cells and the header has {width}{advice}")
    return {name: cell_value(name, cell) for name, cell in zip(header, cells, strict=False) if name}
