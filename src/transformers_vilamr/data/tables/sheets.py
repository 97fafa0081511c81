"""Grids of text under a header: CSV and TSV, and what they share with a workbook's sheets."""

import collections
import importlib.util
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from ...errors import InputError
from .table import NumberedRow, UnreadableRow, open_text, plain_name

Cells = list[str]

ROWS_SEARCHED_FOR_HEADER = 100
_DELIMITERS = "\t;,|"

# Benchmarks keep whole images in cells, far past the parser's limit on a cell's length. That limit belongs to the
# module object, so we raise it in a copy of our own, and the rest of the process keeps its setting.
_spec: Any = importlib.util.find_spec("_csv")
csv: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(csv)
csv.field_size_limit(2**31 - 1)


def read_delimited(path: Path, known: Collection[str], encoding: str | None) -> Iterator[NumberedRow]:
    with open_text(path, encoding) as text:
        # No header holds a line break, so each line is tried alone: a wrong delimiter would misplace the quotes.
        lines = [line[:10_000] for line in itertools.islice(text, ROWS_SEARCHED_FOR_HEADER)]
        delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(lines, delimiter, known))
        text.seek(0)
        yield from under_header(f"'{path}'", _grid(path, text, delimiter), known)


def _fit(lines: list[str], delimiter: str, known: Collection[str]) -> tuple[int, int, int, bool]:
    """The best delimiter gives the header with the most known names, then the earliest, then the widest."""
    rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines if line.strip()]
    start = find_header(rows, known) or 0
    header = rows[start] if rows else []
    return sum(plain_name(cell) in known for cell in header), -start, len(header), delimiter == ","


def _grid(path: Path, text: TextIO, delimiter: str) -> Iterator[Cells]:
    # Without `strict`, a quote that is never closed would swallow the rows after it.
    count = 0
    try:
        for cells in csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True):
            count += 1
            yield cells
    except csv.Error:
        raise InputError(
            f"Row {count + 1} of '{path}' has a cell that opens with a quote and does not end with one. Put the "
            'whole cell in quotes, and write each quote inside it as "".'
        ) from None


def find_header(rows: list[Cells], known: Collection[str]) -> int | None:
    """The first row that names a known column. One that names just one is a title if a wider row names several."""
    counts = [len({plain_name(cell[:100]) for cell in cells}.intersection(known)) for cells in rows]
    first = next((index for index, count in enumerate(counts) if count), None)
    if first is None or counts[first] > 1:
        return first
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    return next((index for index, count in enumerate(counts) if count > 1 and widths[index] > widths[first]), first)


def under_header(name: str, grid: Iterator[Cells | UnreadableRow], known: Collection[str]) -> Iterator[NumberedRow]:
    """Rows as dicts, numbered as a spreadsheet shows them, without blank ones and repeats of the header."""
    top = list(itertools.islice(grid, ROWS_SEARCHED_FOR_HEADER))
    top_cells = [cells if isinstance(cells, list) else [] for cells in top]
    if (start := find_header(top_cells, known)) is None:  # Then the first row that is not blank is the header.
        start = next((index for index, cells in enumerate(top_cells) if "".join(cells).strip()), None)
    if start is None:
        return
    header = [cell.strip() for cell in top_cells[start]]
    while not header[-1]:
        header.pop()
    [(column, count)] = collections.Counter(map(plain_name, filter(None, header))).most_common(1)
    if count > 1:
        raise InputError(f"The header of {name}, in row {start + 1}, has `{column:.60}` {count} times. Rename one.")

    unnamed = [place for place, name in enumerate(header) if not name]
    first_named = header.index(next(filter(None, header)))
    for number, cells in enumerate(itertools.chain(top[start + 1 :], grid), start + 2):
        if isinstance(cells, UnreadableRow):
            yield number, cells
        elif cells == ["```"]:  # The end of a table that was copied from Markdown.
            continue
        elif stray := "".join(cells[len(header) :]).strip():
            reason = f"'{stray:.60}' is past the last column. Name its column, or quote a cell that holds a separator."
            yield number, UnreadableRow(reason)
        elif unnamed and (stray := _without_a_name(cells, unnamed, first_named)):
            yield number, UnreadableRow(f"'{stray:.60}' is in a column without a name. Name it in row {start + 1}.")
        elif any(values := [cell.strip() for cell in cells[: len(header)]]) and (values != header or len(header) == 1):
            row = dict(itertools.zip_longest(header, values, fillvalue=""))
            row.pop("", None)
            yield number, row


def _without_a_name(cells: Cells, unnamed: list[int], first_named: int) -> str:
    """What would be lost. Numbers in front of the table only count its rows, as pandas's index does."""
    for place in unnamed:
        text = cells[place].strip() if place < len(cells) else ""
        if text and not (place < first_named and text.removesuffix(".").isdigit()):
            return text
    return ""
