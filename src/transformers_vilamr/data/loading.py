"""Users' files and data sets, read into a `datasets.Dataset` of records."""

import array
import functools
import itertools
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.fingerprint import get_temporary_cache_files_directory
from transformers import logging

from .. import media
from ..errors import FieldError, InputError
from .columns import ColumnMap, Mapped, check_mapping
from .dataset_info import read_as_described
from .problems import Problems
from .record import read_record, spread_pages
from .tables import open_table
from .tables.arrow import choose_split, iterate_rows
from .tables.table import NumberedRow, Table, plain_name
from .vlmevalkit import read_as_vlmevalkit

_TEXT = datasets.Value("string")
FEATURES = datasets.Features(
    id=_TEXT,
    images=datasets.List(datasets.Image(decode=False)),
    audios=datasets.List({"bytes": datasets.Value("binary"), "path": _TEXT}),
    question=_TEXT,
    context=_TEXT,
    system=_TEXT,
    instruction=_TEXT,
    history=datasets.List(
        {"role": _TEXT, "content": _TEXT, "trained": datasets.Value("bool"), "reasoning_content": _TEXT}
    ),
    image_marks=datasets.List(_TEXT),
    choices=datasets.List(_TEXT),
    answer=_TEXT,
    accepted=datasets.List(_TEXT),
    rationale=_TEXT,
    reasoning_content=_TEXT,
    description=_TEXT,
    pool=_TEXT,
    source=_TEXT,
    tags=datasets.Json(),
)
# A chunk ends at either, so that rows with embedded photographs fit in memory, and in Arrow's 2 GB.
_ROWS_PER_CHUNK = 1024
_BYTES_PER_CHUNK = 64_000_000
# The row numbers of each data set that was read here, by its version. Such a data set needs no second reading.
_row_numbers: dict[str, Sequence[int]] = {}


def load_examples(
    source: str | os.PathLike[str] | datasets.Dataset | Iterable[dict[str, Any]],
    media_root: str | os.PathLike[str] | None = None,
    *,
    columns: ColumnMap | None = None,
    config: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    allow_urls: bool = False,
) -> datasets.Dataset:
    """
    Read records, or the rows of TRL, LLaVA, LLaMA-Factory, ms-swift, OpenAI or VLMEvalKit, into a data set of records.

    Args:
        source: A JSON, JSON Lines, CSV, TSV, xlsx or Parquet file, a data set's folder, a Hub id, a
            `datasets.Dataset`, or the rows themselves.
        media_root: Where relative paths start. Defaults to the data's folder, or else to the working directory.
        columns: Your column for a field, as in `{"question": "Frage", "choices": ["Eins", "Zwei"]}`.
        config: The configuration of a data set on the Hub, or the entry in LLaMA-Factory's `dataset_info.json`.
        split: The split of a data set, or the sheet of a workbook.
        encoding: Of a text file that is not UTF-8, and has no byte order mark to show UTF-16 or UTF-32.
        allow_urls: Download the media that rows name by URL. Otherwise a URL is an error.
    """
    mapped = check_mapping(columns)
    if isinstance(source, datasets.DatasetDict):
        source, split = choose_split(source, split, "This `DatasetDict`"), None
    if isinstance(source, str | os.PathLike):
        table = open_table(source, config=config, split=split, encoding=encoding, columns=dict(mapped))
        path = Path(source).expanduser()
        name, folder = f"'{source}'", path.parent if path.is_file() else path if path.is_dir() else Path()
        if path.exists() and (described := read_as_described(table, path, mapped, config)):
            table, folder = described
        else:
            table, mapped = read_as_vlmevalkit(table, path, mapped)
    else:
        rows = source.to_dict("records") if hasattr(source, "iterrows") else source  # type: ignore[union-attr]
        name, table, folder = "The data", Table(enumerate(iterate_rows(rows), 1)), Path()
    # To `datasets`, and so in TRL's recipes, a single table is the split "train".
    for option, is_given in (("config", config), ("split", split and split != "train")):
        if is_given and option not in table.parts:
            raise InputError(f"{name} is a single table, so it has no `{option}` to choose. Leave that out.")
    if isinstance(source, datasets.Dataset) and _version(source) in _row_numbers and not mapped:
        return source

    reader = _Reader(str(Path(media_root or folder).expanduser().absolute()), mapped, table.is_sheet, allow_urls)
    if isinstance(source, str | os.PathLike):
        reader.origin = os.fspath(source), (folder.absolute(), Path(reader.root))
    with logging.tqdm(table.rows, desc="Reading rows", unit=" rows", delay=5, leave=False) as numbered_rows:
        dataset = _to_dataset(reader.read(numbered_rows))
    if dataset is None:
        raise InputError(f"{name} has no rows.")
    if reader.unseen:
        raise InputError(f"{name} has no column `{min(reader.unseen)}`. It has: {', '.join(reader.columns):.500}.")
    if table.has_pictures and not reader.has_media:
        raise InputError(f"{name} has pasted pictures, which are not read. Put their files' names in a column `image`.")
    reader.problems.raise_if_any("cannot be read", dataset)
    _row_numbers[_version(dataset)] = reader.problems.row_numbers
    return dataset


def row_numbers(dataset: datasets.Dataset) -> Sequence[int]:
    """Each row's number in the file that it was loaded from, or else its place, counting from 1."""
    return _row_numbers.get(_version(dataset)) or range(1, len(dataset) + 1)


def _version(dataset: datasets.Dataset) -> str:
    return dataset._fingerprint  # `datasets` changes it with every change to the rows or their format.


class _Reader:
    """Turns rows into Arrow's cells. A bad row is noted and kept, so that one pass finds every problem."""

    def __init__(self, root: str, mapped: Mapped, is_sheet: bool, allow_urls: bool) -> None:
        self.root, self.mapped, self.is_sheet = root, mapped, is_sheet
        # Neighbouring rows often share an image.
        self._fetch = functools.lru_cache(maxsize=8)(media.fetch) if allow_urls else None
        self._numbers = array.array("q")
        self.columns: dict[str, None] = {}
        self.problems = Problems(self._numbers)
        self.unseen = {column for column, _ in mapped}  # The mapped columns that no row has had yet.
        self.has_media = False
        self.origin: tuple[str, tuple[Path, ...]] | None = None  # The data file, if there is one, and its folders.

    def read(self, rows: Iterable[NumberedRow]) -> Iterator[dict[str, Any]]:
        first_use: dict[str, int] = {}
        for position, (number, row) in enumerate(rows):
            self._numbers.append(number)
            if self.unseen and isinstance(row, dict):
                self.columns |= dict.fromkeys(map(str, row))
                self.unseen -= set(map(plain_name, row))
            record, problems, is_chat = read_record(row, position, self.root, self.mapped, self.is_sheet)
            try:
                spread_pages(record, self._fetch)
            except InputError as error:
                record["images"] = []
                problems.append(FieldError(f"in `images`, {error}", "images"))
            cells: dict[str, Any] = {**record, "tags": json.dumps(record["tags"]) if record["tags"] else "{}"}
            if is_chat and cells["id"] in first_use:  # LLaVA's files number the images, not the rows.
                cells["id"] += f"#{position + 1}"
            if (first := first_use.setdefault(cells["id"], number)) != number:
                problems.append(FieldError(f"it has the same id as row {first}. Make each `id` unique.", "id"))
            for field in ("images", "audios"):
                try:
                    cells[field] = [self._to_cell(source, field) for source in cells[field]]
                except InputError as error:
                    cells[field] = []
                    problems.append(FieldError(f"in `{field}`, {error}", field, getattr(error, "summary", None)))
            for problem in problems:
                self.problems.add(position, cells["id"], problem)
            yield cells

    def _to_cell(self, source: Any, field: str) -> dict[str, Any]:
        self.has_media = True
        if media.is_url(source):
            if self._fetch is None:
                remedy = "To download it, pass `allow_urls` (--allow-urls)."
                summary = f"a file in `{field}` is a URL. {remedy}"
                raise FieldError(f"{media.name_of(source)} is a URL. {remedy}", field, summary)
            source = self._fetch(source)
        if isinstance(source, str):
            if self.origin:
                media.note_origin(source, *self.origin)
            return {"bytes": None, "path": source}
        if field == "audios" and not isinstance(source, bytes | dict):
            media.read_audio(source)  # It names what is missing. `to_bytes` would take the samples for an image.
        return {"bytes": source if isinstance(source, bytes) else media.to_bytes(source), "path": None}


def _to_dataset(rows: Iterator[dict[str, Any]]) -> datasets.Dataset | None:
    """The rows go into a memory-mapped file, so that memory does not grow with them. `datasets` removes it at exit."""
    path = Path(get_temporary_cache_files_directory(), f"records-{uuid.uuid4().hex}.arrow")
    with pa.ipc.new_stream(path, schema := FEATURES.arrow_schema) as writer:
        while chunk := list(_next_chunk(rows)):
            writer.write_table(pa.Table.from_pylist(chunk, schema))
        is_empty = not writer.stats.num_record_batches
    return None if is_empty else datasets.Dataset.from_file(str(path))


def _next_chunk(rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    embedded_bytes = 0
    for row in itertools.islice(rows, _ROWS_PER_CHUNK):
        yield row
        for cell in row["images"] + row["audios"]:
            embedded_bytes += len(cell["bytes"] or b"")
        if embedded_bytes > _BYTES_PER_CHUNK:
            return
