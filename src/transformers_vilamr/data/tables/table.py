"""What the readers of all formats share."""

import dataclasses
import functools
import gzip
import re
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...errors import InputError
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


def open_unpacked(path: Path) -> Any:
    """The file's bytes as a stream, unpacked if its name ends in .gz."""
    return gzip.open(path) if is_gzipped(path) else path.open("rb")


def suffix_of(path: Path) -> str:
    return (Path(path.stem) if is_gzipped(path) else path).suffix.lower()


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def check_gzip(path: Path) -> None:
    """Unpacking is far quicker than parsing, so a first pass finds a damaged or endless file early."""
    try:
        with path.open("rb") as packed, gzip.open(packed) as file:
            while file.read(_BLOCK_BYTES):
                check_inflation(path, packed.tell(), file.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"'{path}' is not a complete gzip file: {error}. Copy or download it again.") from None


def most_unpacked(packed_bytes: int) -> int:
    return MAX_INFLATION * packed_bytes + INFLATION_ALLOWANCE


def check_inflation(path: Path, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > most_unpacked(packed_bytes):
        raise InputError(
            f"'{path}' unpacks to over {MAX_INFLATION} times its size, which is the limit. If it is sound, give its "
            "rows as plain CSV or JSON Lines."
        )
