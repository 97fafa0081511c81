"""What a reader is given, and what it gives back."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ... import media
from ...errors import InputError
from ..tables import read_rows
from ..tables.table import plain_name

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Excluded:
    """A row that the data set's own rule leaves out. `reason` completes "12 rows ...", as in "without an image"."""

    reason: str


@dataclasses.dataclass(eq=False)
class ReleaseFile:
    """One file of a data set, or one split of it, and the folder where its relative paths start."""

    source: str | Path
    media_root: Path
    config: str | None = None
    split: str | None = None
    _lookups: dict[Path, dict[str, RawRow]] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def path(self) -> Path:
        return Path(self.source).absolute()

    @functools.cached_property
    def own_folders(self) -> tuple[Path, Path]:
        return self.path if self.path.is_dir() else self.path.parent, self.media_root

    def rows(self) -> Iterator[RawRow]:
        for position, cells in enumerate(read_rows(self.source, config=self.config, split=self.split)):
            yield RawRow(cells, self, position)

    def look_up(self, path: Path, column: str | None, key: object) -> RawRow:
        """The row of the file at `path` that has `key` in `column`. Without a column, `key` is a position."""
        if path not in self._lookups:
            if not path.is_file():
                raise InputError(f"it needs '{path}', which is missing.")
            rows = ReleaseFile(path, self.media_root).rows()
            self._lookups[path] = {_key(row[column] if column else row.position): row for row in rows}
        if (row := self._lookups[path].get(_key(key))) is None:
            raise InputError(f"it needs the row with {column or 'position'} {key}, which '{path}' lacks.")
        return row


class RawRow(dict[str, Any]):
    """A raw row, without what copies of a data set differ in: `L2-category` is `l2_category`, and 3.0 is 3."""

    def __init__(self, cells: Mapping[str, Any], table: ReleaseFile, position: int) -> None:
        super().__init__((plain_name(column), _before_pandas(value)) for column, value in cells.items())
        self.table = table
        self.position = position

    def __missing__(self, column: str) -> Any:
        raise InputError(f"it has no `{column}`. Its columns are {', '.join(self)}. Is this another data set?")

    def medium(self, value: Any) -> Any:
        """An embedded image or clip as it is, and a path made absolute."""
        if isinstance(value, dict) and value.get("bytes") is None:
            value = value.get("path")
        if not value:
            raise InputError("its image or clip is missing.")
        # Plain strings, since `Path` objects would dominate the time to read a large file.
        if isinstance(value, str):
            value = os.path.join(self.table.media_root, value)  # noqa: PTH118
            media.note_origin(value, os.fspath(self.table.source), self.table.own_folders)
        return value


def _key(value: object) -> str:
    return str(value).strip().removesuffix(".0")


def _before_pandas(value: Any) -> Any:
    """pandas writes a missing value as NaN, and then the whole numbers in its column as floats."""
    if not isinstance(value, float):
        return value
    return None if math.isnan(value) else int(value) if value.is_integer() else value


# From a raw row to the fields of its record, or of its records.
Reader = Callable[[RawRow], Fields | list[Fields] | Excluded]
