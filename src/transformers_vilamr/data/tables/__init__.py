"""The one way in for tables: the raw rows of a file, a folder or a data set on the Hub."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ...errors import InputError
from .json_files import read_json
from .sheets import read_delimited
from .table import DELIMITED, JSON, PARQUET, WORKBOOKS, EncodingError, Table, UnreadableRow, plain_name, suffix_of

# These are lazy because `datasets` and openpyxl are slow to import.
lazy from .arrow import read_parquet
lazy from .folders import open_folder, open_hub
lazy from .workbooks import read_workbook

# A sheet's header is the first row with one of these. `source` or `description` could as well open a title.
HEADER_COLUMNS = frozenset(
    {"id", "question", "answer", "image", "images", "audio", "audios", "choices", "options", "rationale", "pool"}
    | {"messages", "conversations", "prompt", "completion", "question_id", "prediction"}
    | {"conversation", "instruction", "query", "response", "output"}
)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_rows(
    source: str | os.PathLike[str], *, config: str | None = None, split: str | None = None
) -> Iterator[dict[str, Any]]:
    """
    The rows as they are, with media undecoded and a sheet's cells as text.

    Args:
        source: A JSON, JSON Lines, CSV, TSV, xlsx or Parquet file, a data set's folder, or a Hub id.
        config: Of a data set on the Hub or in a folder. A file ignores it.
        split: The same. It also names one of a workbook's sheets.
    """
    try:
        for number, row in open_table(source, config=config, split=split).rows:
            if not isinstance(row, dict):
                reason = row.reason if isinstance(row, UnreadableRow) else "it must be an object with named fields."
                raise InputError(f"Row {number} of '{source}': {reason}")
            yield row
    except EncodingError as error:
        raise InputError(f"{error.cause} Save it as UTF-8.") from None


def open_table(
    source: str | os.PathLike[str],
    *,
    config: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    columns: Collection[str] = (),
) -> Table:
    """As `read_rows`, with each row's number, and bad rows kept. `columns` are further names to know a header by."""
    path, known = Path(source).expanduser(), HEADER_COLUMNS | set(map(plain_name, columns))
    is_table_name = suffix_of(path) in (*JSON, *DELIMITED, *WORKBOOKS, *PARQUET)
    if path.is_dir():
        return open_folder(path, config, split, lambda file: _open_file(file, known, encoding))
    if isinstance(source, str) and HUB_ID.fullmatch(source) and not is_table_name and not path.exists():
        return open_hub(source, config, split, lambda file: _open_file(file, known, encoding))
    return _open_file(path, known, encoding, split)


def _open_file(path: Path, known: Collection[str], encoding: str | None, sheet: str | None = None) -> Table:
    if not path.is_file():
        raise FileNotFoundError(f"'{path}' does not exist, or is not a file.")
    if (suffix := suffix_of(path)) in (*JSON, *DELIMITED):
        read = read_json if suffix in JSON else read_delimited
        return Table(read(path, known, encoding), is_sheet=suffix in DELIMITED)
    if suffix in WORKBOOKS:
        return read_workbook(path, known, sheet)
    if suffix in PARQUET:
        return Table(enumerate(read_parquet(path), 1))
    raise InputError(f"'{path}' is not a kind of table that is read. Save it as .jsonl, .csv, .xlsx or .parquet.")
