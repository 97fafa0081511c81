"""Excel workbooks."""

import contextlib
import io
import itertools
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.xml.constants import MAX_ROW, SHEET_MAIN_NS

from ...errors import InputError, blaming_input
from .cell_formats import as_typed
from .sheets import ROWS_SEARCHED_FOR_HEADER, Cells, find_header, under_header
from .table import Table, UnreadableRow, check_inflation

_TAG = f"{{{SHEET_MAIN_NS}}}"
_BYTES_PER_CELL = 8
# By their first row, the column and the last row of each range of merged cells.
type _Merges = dict[int, list[tuple[int, int]]]
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, LookupError, TypeError, RuntimeError, OSError)


def read_workbook(path: Path, known: Collection[str], sheet_name: str | None) -> Table:
    with _reading(path), zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
    # `zipfile` stops at the size that a part declares.
    check_inflation(path, path.stat().st_size, sum(part.file_size for part in parts))
    has_pictures = any(part.filename.startswith("xl/media/") for part in parts)
    sheet = _choose_sheet(path, known, sheet_name)
    rows = under_header(f"'{path}'", _grid(path, sheet, *_survey(path, sheet)), known)
    return Table(rows, is_sheet=True, parts=("split",) * (sheet.title == sheet_name), has_pictures=has_pictures)


def _reading(path: Path) -> contextlib.AbstractContextManager[None]:
    remedy = "Save it again as .xlsx, without a password."
    return blaming_input(f"'{path}' cannot be read as a workbook", remedy, (*_DAMAGE, ValueError))


def _choose_sheet(path: Path, known: Collection[str], name: str | None) -> Any:
    with _reading(path):
        content = io.BytesIO(path.read_bytes())  # Given a path, it would keep the file open.
        workbook = openpyxl.load_workbook(content, read_only=True, data_only=True, keep_links=False)
    sheets = {sheet.title: sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"}
    if name in sheets:
        return sheets[name]
    if name is not None and len(sheets) > 1:
        raise InputError(f"'{path}' has no sheet '{name}'. Choose one with `split`: {', '.join(sheets)}.")
    with_table = [title for title, sheet in sheets.items() if _has_header(path, sheet, known)] or list(sheets)
    if len(with_table) != 1:
        raise InputError(f"'{path}' has several sheets. Choose one with `split`: {', '.join(with_table)}.")
    return sheets[with_table[0]]


def _survey(path: Path, sheet: Any) -> tuple[_Merges, dict[int, str]]:
    """What openpyxl's streaming reader shows as empty: merged cells, and by row a formula that has no result."""
    merges: _Merges = {}
    uncomputed = {}
    with _reading(path), sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag == f"{_TAG}mergeCell":
                column, row, _, last_row = range_boundaries(element.attrib["ref"])
                merges.setdefault(row, []).append((column or 1, last_row))
            elif element.tag == f"{_TAG}c" and element.find(f"{_TAG}f") is not None:
                if not element.findtext(f"{_TAG}v") and element.get("t") != "str":
                    uncomputed[range_boundaries(element.attrib["r"])[1]] = element.attrib["r"]
            elif element.tag == f"{_TAG}row":
                element.clear()
    return merges, uncomputed


def _has_header(path: Path, sheet: Any, known: Collection[str]) -> bool:
    top = itertools.islice(_grid(path, sheet, {}, {}), ROWS_SEARCHED_FOR_HEADER)
    return find_header([cells for cells in top if isinstance(cells, list)], known) is not None


def _grid(path: Path, sheet: Any, merges: _Merges, uncomputed: dict[int, str]) -> Iterator[Cells | UnreadableRow]:
    """A cell that is merged downwards, as one image for several questions, counts for each of its rows."""
    merged: dict[int, tuple[int, str]] = {}  # By column, the last row and the text.
    packed, unpacked = path.stat().st_size, 0
    sheet.reset_dimensions()  # Some programs declare them wrongly.
    with _reading(path):
        for number, row in enumerate(sheet.iter_rows(), 1):
            if number > MAX_ROW:
                raise InputError(f"'{path}' has more than the {MAX_ROW:,} rows that a sheet can hold. Save it again.")
            try:
                texts = {cell.column: _text(cell) for cell in row if cell.value is not None}
                if number in uncomputed:
                    raise InputError(f"cell {uncomputed[number]} has a formula with no result. Open and save the file.")
            except InputError as error:
                yield UnreadableRow(str(error))
                continue
            merged |= {column: (last, texts.get(column, "")) for column, last in merges.get(number, ())}
            if texts:
                texts |= {column: text for column, (last, text) in merged.items() if number <= last}
            # The file stores a text once, however many cells show it, and stores no empty cells.
            unpacked += sum(map(len, texts.values())) + _BYTES_PER_CELL * (len(row) + len(merged))
            check_inflation(path, packed, unpacked)
            yield [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]


def _text(cell: Any) -> str:
    if cell.data_type == "e":
        raise InputError(f"cell {cell.coordinate} shows the error {cell.value}. Correct it.")
    try:
        return as_typed(cell.value, cell.number_format)
    except InputError as error:
        raise InputError(f"cell {cell.coordinate} {error}") from None
