"""Data sets in a folder or on the Hub."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import yaml
from datasets.exceptions import DatasetsError
from datasets.fingerprint import get_temporary_cache_files_directory
from huggingface_hub import DatasetCard

from ...errors import InputError, blaming_input
from .arrow import choose_split, iterate_rows
from .table import DELIMITED, JSON, PARQUET, WORKBOOKS, NumberedRow, Table, suffix_of

_PARTS = ("config", "split")
_MEDIA_COLUMNS = {"imagefolder": "image", "audiofolder": "audio"}
_ERRORS = (DatasetsError, pa.ArrowException, yaml.YAMLError, LookupError, TypeError, ValueError, RuntimeError, OSError)


def open_with_datasets(name: str, config: str | None, split: str | None, **options: Any) -> Table:
    with _reading(name):
        loaded = datasets.load_dataset(name, config, split=split, **options)
        rows = choose_split(loaded, split, f"'{name}'") if isinstance(loaded, datasets.DatasetDict) else loaded
        if is_sheet := rows.info.builder_name == "csv":  # pandas has dropped each `None`, and made 7 of `007`.
            plain = [column for column, kind in rows.features.items() if isinstance(kind, datasets.Value)]
            features = datasets.Features(rows.features | dict.fromkeys(plain, datasets.Value("string")))
            options |= {"features": features, "keep_default_na": False}
            rows = datasets.load_dataset(name, config, split=rows.split, **options)
    return Table(enumerate(iterate_rows(rows), 1), is_sheet, _PARTS)


def open_folder(folder: Path, config: str | None, split: str | None, open_file: Callable[[Path], Table]) -> Table:
    """`datasets` finds a split's files. Tables among them are read as they would be alone, as it changes their text."""
    name = folder.absolute().as_posix()  # A bare "csv" or "json" would name one of its builders.
    if any((folder / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        return _open_saved(name, split)
    # Its own cache knows a folder by name, and would give the rows from before a change.
    cache = tempfile.mkdtemp(dir=get_temporary_cache_files_directory())
    with _reading(name):
        _refuse_remote_files(folder / "README.md")
        builder = datasets.load_dataset_builder(name, config, cache_dir=cache)
    files = choose_split(builder.config.data_files, split, f"'{folder}'")
    paths = [path for path in map(Path, files) if suffix_of(path) in (*JSON, *DELIMITED, *PARQUET)]
    media_column = _MEDIA_COLUMNS.get(builder.name)
    if media_column and not paths:
        _refuse_unlinked_table(folder)
    # Only `datasets` opens archives, and names the class labels that a card declares.
    has_labels = any(isinstance(kind, datasets.ClassLabel) for kind in (builder.info.features or {}).values())
    if not paths or has_labels or any(file.endswith(".zip") for file in files):
        return open_with_datasets(name, config, split, cache_dir=cache)

    tables = [open_file(path) for path in paths]
    parts = [
        _with_media(table, path.parent, media_column) if media_column else table.rows
        for table, path in zip(tables, paths, strict=True)
    ]
    rows = parts[0] if len(parts) == 1 else enumerate((row for _, row in itertools.chain(*parts)), 1)
    return Table(rows, tables[0].is_sheet, _PARTS)


def _open_saved(name: str, split: str | None) -> Table:
    with _reading(name):
        loaded = datasets.load_from_disk(name)
    has_splits = isinstance(loaded, datasets.DatasetDict)
    rows = iterate_rows(choose_split(loaded, split, f"'{name}'") if has_splits else loaded)
    return Table(enumerate(rows, 1), parts=("split",) * has_splits)


def _refuse_remote_files(card: Path) -> None:
    configs = DatasetCard.load(card).data.get("configs") if card.is_file() else None
    if any(
        "://" in str(config[key]) for config in configs or () for key in ("data_files", "data_dir") if key in config
    ):
        raise InputError(f"'{card}' names its data by URL, which is not fetched. Download it, and give that.")


def _refuse_unlinked_table(folder: Path) -> None:
    for path in sorted(folder.iterdir()):
        if suffix_of(path) in (".csv", ".tsv", *JSON, *WORKBOOKS, *PARQUET):
            raise InputError(f"'{folder}' would be read as media without questions. Give its table, such as '{path}'.")


def _with_media(table: Table, folder: Path, media_column: str) -> Iterator[NumberedRow]:
    """A metadata file names its media in `file_name` or `COLUMN_file_name`, also in the plural, from its own folder."""
    for number, row in table.rows:
        for column in list(row) if isinstance(row, dict) else ():
            prefix, found, plural = column.rpartition("file_name")
            if found and plural in ("", "s") and prefix[-1:] in ("", "_"):
                row[prefix[:-1] or media_column + plural] = _from(folder, row.pop(column))
        yield number, row


def _from(folder: Path, names: Any) -> Any:
    if isinstance(names, list):
        return [_from(folder, name) for name in names]
    return f"{folder}/{names}" if names and isinstance(names, str) else names


def _reading(name: str) -> contextlib.AbstractContextManager[None]:
    if Path(name).is_dir():
        return blaming_input(f"'{name}' cannot be read as a data set", "If it holds a table, give that file.", _ERRORS)
    return blaming_input(f"'{name}' is no file, and cannot be read from the Hub", errors=_ERRORS)
