"""
Data sets in a folder or on the Hub.

`datasets` finds the files of a split. We read the text tables among them ourselves, because it would guess their types,
and make 7.0 of `007`.
"""

import contextlib
import itertools
import json
import os
import posixpath
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import datasets
import huggingface_hub
import pyarrow as pa
import xxhash
import yaml
from datasets.exceptions import DatasetsError
from datasets.fingerprint import get_temporary_cache_files_directory
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from ...errors import InputError, blaming_input
from ...media import to_bytes
from ...model.documents import split_pages
from ...model.image_decoding import page_file
from ...runs.writing import replacing
from .arrow import choose_split, iterate_rows
from .table import DELIMITED, JSON, PARQUET, WORKBOOKS, NumberedRow, Table, UnreadableRow, check_inflation, suffix_of

type OpenFile = Callable[[Path], Table]
# From a name in a metadata file to its medium: a path, or the bytes of a file in an archive.
type Locate = Callable[[str], str | bytes]

_PARTS = ("config", "split")
_CARD, _SETTINGS_FILE = "README.md", ".huggingface.yaml"
_MEDIA_COLUMNS = {"imagefolder": "image", "pdffolder": "image", "audiofolder": "audio"}
_TABLES = (*JSON, *DELIMITED, *PARQUET)
# A card's settings that change which rows or columns a file has. Only `datasets` applies them.
_READER_SETTINGS = ("names", "column_names", "skiprows", "usecols", "columns", "filters", "drop_metadata")
_ERRORS = (DatasetsError, pa.ArrowException, yaml.YAMLError, LookupError, TypeError, ValueError, RuntimeError, OSError)


class _Split(NamedTuple):
    files: list[str]  # Its tables and archives.
    media_column: str | None  # For a folder of media, whose tables are metadata files.
    labels: dict[str, list[str]]  # By column, the names of the classes that the card declares.


def open_folder(folder: Path, config: str | None, split: str | None, open_file: OpenFile) -> Table:
    name = folder.absolute().as_posix()  # A bare "csv" or "json" would name one of the builders of `datasets`.
    if any((folder / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        return _open_saved(name, split)
    # The usual cache knows a folder by its name, and would give the rows from before a change.
    cache = tempfile.mkdtemp(dir=get_temporary_cache_files_directory())
    with _reading(name):
        _check_cards(name, [folder / _CARD, folder / _SETTINGS_FILE])
        builder = datasets.load_dataset_builder(name, config, cache_dir=cache)
    found = _describe(builder, choose_split(builder.config.data_files, split, f"'{folder}'"))
    if found and (table := _open_split(found, open_file, confined=False)):
        return table
    if builder.name in _MEDIA_COLUMNS and not getattr(builder.config, "drop_metadata", None):
        _refuse_unlinked_table(folder, sorted(folder.iterdir()))
    return _open_with_datasets(name, config, split, cache_dir=cache)


def open_hub(name: str, config: str | None, split: str | None, open_file: OpenFile) -> Table:
    # Only the Hub knows a split's files, so a note of them lets the split open again offline.
    note_name = xxhash.xxh3_128_hexdigest(repr((name, config, split)).encode())
    note = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "transformers_vilamr", "splits", f"{note_name}.json")
    with _reading(name):
        try:
            if found := _download_split(name, config, split):
                with contextlib.suppress(OSError), replacing(note) as scratch:
                    scratch.write_text(json.dumps(found))
        except ConnectionError:
            found = _Split(*json.loads(note.read_text())) if note.is_file() else None
    return (found and _open_split(found, open_file, confined=True)) or _open_with_datasets(name, config, split)


def _download_split(name: str, config: str | None, split: str | None) -> _Split | None:
    """None if `datasets` is to read it, as it does for Parquet, whose types are stored."""
    cards = []
    for file in (_CARD, _SETTINGS_FILE):
        with contextlib.suppress(EntryNotFoundError, HfHubHTTPError):  # `datasets` explains a missing repository.
            cards.append(Path(huggingface_hub.hf_hub_download(name, file, repo_type="dataset")))
    _check_cards(name, cards)
    builder = datasets.load_dataset_builder(name, config)
    if builder.config.data_files is None:
        raise ConnectionError("`datasets` has only its own cache to offer.")
    files = choose_split(builder.config.data_files, split, f"'{name}'")
    if builder.name not in ("csv", "json", *_MEDIA_COLUMNS) or not _describe(builder, files):
        return None
    return _describe(builder, datasets.DownloadManager().download(list(files)))


def _describe(builder: datasets.DatasetBuilder, files: list[str]) -> _Split | None:
    """None unless our own readers give all of the split's rows."""
    media_column = _MEDIA_COLUMNS.get(builder.name)
    ours = [str(file) for file in files if suffix_of(Path(file)) in (*_TABLES, ".zip")]
    is_whole = media_column or len(ours) == len(files)
    if not (ours and is_whole) or any(getattr(builder.config, name, None) for name in _READER_SETTINGS):
        return None
    features = (builder.info.features or {}).items()
    labels = {column: kind.names for column, kind in features if isinstance(kind, datasets.ClassLabel)}
    return _Split(ours, media_column, labels)


def _open_split(split: _Split, open_file: OpenFile, confined: bool) -> Table | None:
    """None if it has only archives without a table. With `confined`, a metadata file may name only media below it."""
    parts, is_sheet = [], False
    for file in map(Path, split.files):
        located = _unpack(file, split) if file.suffix.lower() == ".zip" else [(file, _beside(file, confined))]
        for path, locate in located:
            table = open_file(path)
            parts.append(_finished(table, split, locate))
            is_sheet |= table.is_sheet
    rows = parts[0] if len(parts) == 1 else enumerate((row for _, row in itertools.chain(*parts)), 1)
    return Table(rows, is_sheet, _PARTS) if parts else None


def _beside(table: Path, confined: bool) -> Locate:
    def locate(name: str) -> str:
        if confined and _leaves_folder(name):
            raise InputError(f"it names '{name:.200}', which is outside the data set.")
        return name if os.path.isabs(name) or "://" in name else f"{table.parent.absolute()}/{name}"  # noqa: PTH117

    return locate


def _unpack(path: Path, split: _Split) -> list[tuple[Path, Locate]]:
    """The archive's tables as temporary files. Its media are embedded in the rows, so that they outlast the process."""
    damage = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # The last is for a password.
    problem, remedy = f"'{path}' cannot be unpacked", "Unpack it yourself, and give the folder."
    with blaming_input(problem, remedy, damage):
        archive = zipfile.ZipFile(path)
        check_inflation(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        # Archivers add hidden files, such as macOS's `__MACOSX/._metadata.csv`.
        members = [Path(name) for name in sorted(archive.namelist()) if not re.search(r"(^|/)(\.\w|__)", name)]
        tables = [member for member in members if suffix_of(member) in _TABLES]
        if split.media_column and not (tables := [table for table in tables if table.stem == "metadata"]):
            _refuse_unlinked_table(path, members if len(split.files) == 1 else [])
        scratch = tempfile.mkdtemp(dir=get_temporary_cache_files_directory())
        extracted = [Path(archive.extract(table.as_posix(), scratch)) for table in tables]

    def inside(folder: Path) -> Locate:
        def locate(name: str) -> bytes:
            whole, pages = split_pages(name)
            if pages and len(pages) > 1:
                raise InputError(f"it names '{name:.200}'. In an archive, list each page in `file_names`.")
            member = posixpath.normpath(posixpath.join(folder.as_posix(), str(whole).replace("\\", "/")))
            with blaming_input(f"it names '{name:.200}', which cannot be read from '{path}'", "", (KeyError, *damage)):
                content = archive.read(member)
            return to_bytes(page_file(content, pages[0], named=name)) if pages else content

        return locate

    return [(file, inside(table.parent)) for file, table in zip(extracted, tables, strict=True)]


def _finished(table: Table, split: _Split, locate: Locate) -> Iterator[NumberedRow]:
    """Rows with their classes named and their media located."""
    for number, row in table.rows:
        try:
            for column, value in list(row.items()) if isinstance(row, dict) else ():
                # A metadata file names its media in `file_name` or `COLUMN_file_name`, also in the plural.
                if split.media_column and (match := re.fullmatch(r"(?:(.+)_)?file_name(s?)", column, re.IGNORECASE)):
                    row[match[1] or split.media_column + match[2]] = _located(row.pop(column), locate)
                elif column in split.labels:
                    row[column] = _class_name(value, split.labels[column])
        except InputError as error:
            row = UnreadableRow(str(error))
        yield number, row


def _located(names: Any, locate: Locate) -> Any:
    if isinstance(names, list):
        return [_located(name, locate) for name in names]
    return locate(names) if names and isinstance(names, str) else names


def _class_name(label: Any, names: list[str]) -> Any:
    """A label is its class's name or number. -1 is a hidden one."""
    by_number = {"-1": None} | {str(number): name for number, name in enumerate(names)}
    return label if label in names else by_number.get(str(label), label)


def _open_with_datasets(name: str, config: str | None, split: str | None, **options: Any) -> Table:
    with _reading(name):
        loaded = datasets.load_dataset(name, config, split=split, **options)
        rows = choose_split(loaded, split, f"'{name}'") if isinstance(loaded, datasets.DatasetDict) else loaded
        if is_sheet := rows.info.builder_name == "csv":  # pandas has dropped each `None`, and made 7 of `007`.
            plain = [column for column, kind in rows.features.items() if isinstance(kind, datasets.Value)]
            features = datasets.Features(rows.features | dict.fromkeys(plain, datasets.Value("string")))
            options |= {"features": features, "keep_default_na": False}
            rows = datasets.load_dataset(name, config, split=rows.split, **options)
    return Table(enumerate(iterate_rows(rows), 1), is_sheet, _PARTS)


def _open_saved(name: str, split: str | None) -> Table:
    """A folder from `save_to_disk`. Its JSON files name its splits' folders, and their files."""
    with _reading(name):
        for index in (*Path(name).glob("dataset_dict.json"), *Path(name).rglob("state.json")):
            _check_inside(name, index, json.loads(index.read_bytes()), ("splits", "_data_files"))
        loaded = datasets.load_from_disk(name)
    has_splits = isinstance(loaded, datasets.DatasetDict)
    rows = iterate_rows(choose_split(loaded, split, f"'{name}'") if has_splits else loaded)
    return Table(enumerate(rows, 1), parts=("split",) * has_splits)


def _check_cards(name: str, cards: list[Path]) -> None:
    """`datasets` would fetch or read whatever a card names, as soon as it looks for the files."""
    for card in filter(Path.is_file, cards):
        is_readme = card.name == _CARD
        settings = huggingface_hub.DatasetCard.load(card).data if is_readme else yaml.safe_load(card.read_bytes())
        for config in (settings and settings.get("configs")) or ():
            _check_inside(name, card, config, ("data_files", "data_dir"))


def _check_inside(name: str, file: Path, settings: Any, keys: tuple[str, ...]) -> None:
    waiting, seen = [settings[key] for key in keys if key in settings], set()
    while waiting:
        if isinstance(value := waiting.pop(), dict | list) and id(value) not in seen:  # YAML's aliases may form a loop.
            seen.add(id(value))
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and _leaves_folder(value):
            raise InputError(
                f"The {file.name} of '{name}' names its data by URL, or by a path outside its folder, and neither is "
                "followed. If you trust that data, give its own file."
            )


def _leaves_folder(path: str) -> bool:
    """Windows's rules for paths cover both kinds of slash, and drives. "::" chains the file systems of fsspec."""
    parsed = PureWindowsPath(path)
    return bool(parsed.anchor) or ".." in parsed.parts or path.startswith("~") or "://" in path or "::" in path


def _refuse_unlinked_table(source: Path, files: list[Path]) -> None:
    for path in files:
        if suffix_of(path) in (".csv", ".tsv", *JSON, *WORKBOOKS, *PARQUET):
            raise InputError(f"'{source}' would be read as media without questions. Give its table, such as '{path}'.")


def _reading(name: str) -> contextlib.AbstractContextManager[None]:
    if Path(name).is_dir():
        return blaming_input(f"'{name}' cannot be read as a data set", "If it holds a table, give that file.", _ERRORS)
    return blaming_input(f"'{name}' is no file, and cannot be read from the Hub", errors=_ERRORS)
