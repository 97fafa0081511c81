"""What the readers of all formats share."""

import codecs
import contextlib
import dataclasses
import functools
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from ...errors import InputError, blaming_input
from ..limits import INFLATION_ALLOWANCE, MAX_INFLATION

# A row, with the number under which the user finds it in the file.
NumberedRow = tuple[int, Any]

JSON = (".json", ".jsonl", ".ndjson")
DELIMITED = (".csv", ".tsv", ".tab", ".txt")
WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")
_BLOCK_BYTES = 1 << 20


@dataclasses.dataclass
class Table:
    rows: Iterable[NumberedRow]
    is_sheet: bool = False  # Every cell is text, and an empty one stands for no value.
    parts: tuple[str, ...] = ()  # Which of `config` and `split` it has.
    has_pictures: bool = False  # Pasted onto a workbook, where they belong to no cell.


@dataclasses.dataclass
class UnreadableRow:
    """Stands in for a row, so that the rows after it can still be checked."""

    reason: str


@functools.lru_cache(maxsize=4096)
def plain_name(column: object) -> str:
    """`Option A`, `option-a` and ` OPTION_A ` are the same column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(column)).strip().lower())


def suffix_of(path: Path) -> str:
    """In lower case. A gzipped text file has the suffix of its content."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() == ".gz" and inner in (*JSON, *DELIMITED) else path.suffix.lower()


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """A text file, plain or gzipped. Without an `encoding` it must be Unicode, since any other would be a guess."""
    if is_gzipped := path.suffix.lower() == ".gz":
        _check_gzip(path)
    with gzip.open(path) if is_gzipped else path.open("rb") as file:
        try:
            is_named = encoding is not None and codecs.lookup(encoding).name != "utf-8"
            # `json`'s function is not particular to JSON: it tells UTF-8, -16 and -32 apart by their first bytes.
            text = io.TextIOWrapper(file, encoding if is_named else json.detect_encoding(file.read(4)))
        except LookupError:
            raise InputError(f"'{encoding}' is not an encoding. Give one such as utf-8, cp1252 or gbk.") from None
        text.seek(0)
        try:
            yield text
        except UnicodeError:
            text.seek(0)
            text.reconfigure(errors="replace")
            line = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
            raise InputError(
                f"Line {line} of '{path}' is not {encoding or 'Unicode'} text. Save the file as UTF-8, or name its "
                "encoding with --encoding (`encoding` in Python), such as cp1252, cp1251, gbk or cp932."
            ) from None


def _check_gzip(path: Path) -> None:
    """Unpacking is far quicker than parsing, so a first pass finds a damaged or endless file early."""
    problem, errors = f"'{path}' is not a complete gzip file", (gzip.BadGzipFile, EOFError, zlib.error)
    with path.open("rb") as packed, blaming_input(problem, "Copy it again.", errors), gzip.open(packed) as file:
        while file.read(_BLOCK_BYTES):
            check_inflation(path, packed.tell(), file.tell())


def most_unpacked(packed_bytes: int) -> int:
    return MAX_INFLATION * packed_bytes + INFLATION_ALLOWANCE


def check_inflation(path: Path, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > most_unpacked(packed_bytes):
        raise InputError(
            f"'{path}' unpacks to over {MAX_INFLATION} times its size, which is the limit. If it is sound, give its "
            "rows as plain CSV or JSON Lines."
        )
