"""Finding a table's delimiter and header in its first lines, under any title."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from statistics import median_low
from typing import NamedTuple

MAX_TITLE_ROWS = 20
_SAMPLED_ROWS = 100
_EXCEL_HINT = re.compile(r'\s*"?sep=(.)"?[ ,;]*\n')
_NAME = re.compile(r"[^\W\d][\w .()/#%-]{0,60}")
_USUAL_NAME = re.compile(
    r"prompt(_ids)?|question|problem|instruction|input|query|text|messages|completion|response|output"
    r"|answer|label|solution|target|ground_truth|task_id",
    re.IGNORECASE,
)


class Layout(NamedTuple):
    delimiter: str
    is_spaced: bool
    """As in the header "prompt, answer"."""
    title_lines: int
    """All lines above the header, blank ones too."""


class _Row(NamedTuple):
    line: int
    """From 0."""
    cells: list[str]
    follows_gap: bool

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def usual_names(self) -> int:
        return sum(bool(_USUAL_NAME.fullmatch(cell)) for cell in self.cells)

    @property
    def has_names(self) -> bool:
        return all(_NAME.fullmatch(cell) for cell in self.cells if cell)


def find_layout(start: str, delimiters: str) -> Layout:
    """`start` is the start of the file. Among equally good delimiters, the first wins."""
    skipped = 0
    if hint := _EXCEL_HINT.match(start):
        start, delimiters, skipped = start[hint.end() :], hint[1], hint[0].count("\n")
    readings = {delimiter: _from_header(_rows(start, delimiter)) for delimiter in delimiters}
    delimiter = max(readings, key=lambda delimiter: _merit(readings[delimiter]))
    line = readings[delimiter][0].line if readings[delimiter] else 0
    header = start.split("\n", line + 1)[line]
    return Layout(delimiter, header.count(delimiter) == header.count(delimiter + " ") > 0, skipped + line)


def _rows(start: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    line, follows_gap = 0, False
    with suppress(csv.Error):
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(_Row(line, cells, follows_gap))
            if len(rows) == _SAMPLED_ROWS:
                break
            line, follows_gap = reader.line_num, not any(cells)
    return rows


def _from_header(rows: list[_Row]) -> list[_Row]:
    """A title fills fewer cells than the table does. Where it fills as many, the usual names of columns decide."""
    wide = [at for at, row in enumerate(rows[: MAX_TITLE_ROWS + 1]) if _spans(row, rows[at + 1 :])]
    if not wide or (rows[0].usual_names and wide[0] == 0):
        return rows
    for at in wide:
        if rows[at].usual_names and rows[at].has_names and (at == wide[0] or _ends_preamble(rows[wide[0] : at + 1])):
            return rows[at:]
    return rows[wide[0] :] if rows[wide[0]].has_names and not rows[0].usual_names else rows


def _spans(row: _Row, below: Sequence[_Row]) -> bool:
    has_index = not row.cells[0] and all(row.cells[1:])  # pandas leaves that column without a name.
    return bool(below) and row.width + has_index >= median_low(one.width for one in below)


def _ends_preamble(rows: Sequence[_Row]) -> bool:
    """Such as "Exported:,2026-01-05". Or else the last of these is a row of data that holds a usual name."""
    return rows[-1].follows_gap or not rows[0].has_names or [row.width for row in rows] == [1, 1]


def _merit(rows: Sequence[_Row]) -> tuple[int, bool, float, int]:
    if not rows:
        return 0, False, 0.0, 0
    header = rows[0]
    fitting = sum(len(row.cells) == len(header.cells) for row in rows) / len(rows)
    return header.usual_names, header.width > 1, fitting if header.width > 1 else 0.0, header.width
