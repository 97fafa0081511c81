"""What the readers of all formats share."""

import codecs
import contextlib
import dataclasses
import functools
import importlib
import io
import json
import re
import unicodedata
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
# By suffix, the module of `compression` that unpacks a text file.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd"}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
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


class EncodingError(InputError):
    """A caller that takes no `encoding` gives `cause` with a remedy of its own."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"{self.cause} Save it as UTF-8, or name its encoding, such as cp1252, cp1251, gbk or cp932, with "
            "--encoding (in Python, the `encoding` of `load_examples`)."
        )


@functools.lru_cache(maxsize=4096)
def plain_name(column: object) -> str:
    """`Option A`, `option-a` and ` OPTION_A ` are the same column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(column)).strip().lower())


def suffix_of(path: Path) -> str:
    """In lower case. A compressed text file has the suffix of its content."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() in _COMPRESSIONS and inner in (*JSON, *DELIMITED) else path.suffix.lower()


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """A text file, plain or compressed. Without an `encoding` it must be Unicode, since any other would be a guess."""
    with _open_unpacked(path) as file:
        start = file.read(4)
        try:
            is_named = encoding is not None and codecs.lookup(encoding).name != "utf-8"
            # One `encoding` serves all of a command's files, so it gives way to a file's own byte order mark.
            has_mark = start.startswith(_BYTE_ORDER_MARKS)
            # `json`'s function is not particular to JSON: it tells UTF-8, -16 and -32 apart by their first bytes.
            text = io.TextIOWrapper(file, encoding if is_named and not has_mark else json.detect_encoding(start))
        except LookupError:
            raise InputError(f"'{encoding}' is not an encoding. Give one such as utf-8, cp1252 or gbk.") from None
        text.seek(0)
        try:
            yield text
        except UnicodeError:
            text.seek(0)
            text.reconfigure(errors="replace")
            line = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
            raise EncodingError(f"Line {line} of '{path}' is not {encoding or 'Unicode'} text.") from None


def _open_unpacked(path: Path) -> Any:
    if not (name := _COMPRESSIONS.get(path.suffix.lower())):
        return path.open("rb")
    # Unpacking is far quicker than parsing, so a first pass finds a damaged or endless file early. Each module reports
    # damage with a class of its own.
    module = importlib.import_module(f"compression.{name}")
    damaged = blaming_input(f"'{path}' is not a complete {name} file", "Copy or download it again.", (Exception,))
    with path.open("rb") as packed, damaged, module.open(packed) as file:
        while file.read(_BLOCK_BYTES):
            check_inflation(path, packed.tell(), file.tell())
    return module.open(path)


def most_unpacked(packed_bytes: int) -> int:
    return MAX_INFLATION * packed_bytes + INFLATION_ALLOWANCE


def check_inflation(path: Path, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > most_unpacked(packed_bytes):
        raise InputError(
            f"'{path}' unpacks to over {MAX_INFLATION} times its size, which is the limit. If it is sound, give its "
            "rows as plain CSV or JSON Lines."
        )
