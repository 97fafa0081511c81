"""Users' files and data sets, read into a `datasets.Dataset` of records."""

import dataclasses
import itertools
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.fingerprint import get_temporary_cache_files_directory

from .. import media
from .chats import is_chat
from .record import Record, row_name, to_record

_TEXT = datasets.Value("string")
FEATURES = datasets.Features(
    id=_TEXT,
    images=datasets.List(datasets.Image(decode=False)),
    audios=datasets.List({"bytes": datasets.Value("binary"), "path": _TEXT}),
    question=_TEXT,
    context=_TEXT,
    system=_TEXT,
    instruction=_TEXT,
    history=datasets.List({"role": _TEXT, "content": _TEXT, "trained": datasets.Value("bool")}),
    image_marks=datasets.List(_TEXT),
    choices=datasets.List(_TEXT),
    answer=_TEXT,
    accepted=datasets.List(_TEXT),
    rationale=_TEXT,
    description=_TEXT,
    pool=_TEXT,
    source=_TEXT,
    tags=datasets.Json(),
)
# Few enough that rows with embedded photographs fit in memory, and in Arrow's 2 GB for a chunk.
_ROWS_PER_CHUNK = 128
# Of the data sets that were read here, and so need no second reading. Any change gives a data set a new one.
_loaded_fingerprints: set[str] = set()


def load_examples(
    source: str | os.PathLike[str] | datasets.Dataset | Iterable[dict[str, Any]],
    media_root: str | os.PathLike[str] | None = None,
) -> datasets.Dataset:
    """
    Read records, TRL's conversational rows or LLaVA's `conversations` into a data set of records.

    Args:
        source: A JSON or JSON Lines file, a `datasets.Dataset`, or the rows themselves.
        media_root: Where relative paths start. Defaults to the file's folder, or else to the working directory.
    """
    if isinstance(source, datasets.DatasetDict):
        raise ValueError(f"This is a `DatasetDict`. Choose one of its splits: {', '.join(map(str, source))}.")
    if isinstance(source, datasets.Dataset) and source._fingerprint in _loaded_fingerprints:
        return source
    if isinstance(source, str | os.PathLike):
        name, rows, folder = f"'{source}'", _read_json(Path(source)), Path(source).parent
    else:
        name, rows, folder = "The data", iterate_rows(source), Path()
    records = _with_unique_ids(rows, Path(media_root or folder).absolute())

    # A mapped file, so that memory does not grow with the data. `datasets` removes it at exit.
    path = Path(get_temporary_cache_files_directory(), f"records-{uuid.uuid4().hex}.arrow")
    schema = FEATURES.arrow_schema
    is_empty = True
    with pa.ipc.new_stream(path, schema) as writer:
        while chunk := [_to_cells(record) for record in itertools.islice(records, _ROWS_PER_CHUNK)]:
            writer.write_table(pa.Table.from_pylist(chunk, schema))
            is_empty = False
    if is_empty:
        raise ValueError(f"{name} has no rows.")
    dataset = datasets.Dataset.from_file(str(path))
    _loaded_fingerprints.add(dataset._fingerprint)
    return dataset


def iterate_rows(rows: datasets.Dataset | Iterable[Any]) -> Iterator[Any]:
    """Rows with their media left as files: `datasets` would decode every image, and lose its transparency."""
    if not isinstance(rows, datasets.Dataset) or rows.format["type"] == "custom":
        return iter(rows)
    features = datasets.Features(_without_media_decoding(rows.features))
    chunks = rows.with_format("arrow").iter(_ROWS_PER_CHUNK)
    return (features.decode_example(row) for chunk in chunks for row in chunk.to_pylist())


def _without_media_decoding(feature: Any) -> Any:
    if isinstance(feature, datasets.Image | datasets.Audio):
        return dataclasses.replace(feature, decode=False)
    if isinstance(feature, datasets.List | datasets.LargeList):
        return datasets.List(_without_media_decoding(feature.feature))
    if isinstance(feature, dict):
        return {name: _without_media_decoding(child) for name, child in feature.items()}
    return feature


def _read_json(path: Path) -> Iterator[Any]:
    """A list of rows, or one row a line. The content tells which, since people name both `.json`."""
    if not path.is_file():
        raise FileNotFoundError(f"'{path}' does not exist, or is not a file.")
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    lines_before = 0
    try:
        with path.open(encoding=encoding) as lines:
            for line in lines:
                if line.lstrip().startswith("["):
                    yield from json.loads(line + lines.read())
                elif line.strip():
                    yield json.loads(line.rstrip())
                lines_before += 1
    except json.JSONDecodeError as error:
        raise ValueError(
            f"'{path}' is not valid JSON at line {lines_before + error.lineno}: {error.msg}. "
            "It must hold a list of rows, or one row a line."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"'{path}' is not Unicode text. Save it as JSON or JSON Lines in UTF-8.") from None
    except RecursionError:
        raise ValueError(f"'{path}' is nested too deeply, from line {lines_before + 1}.") from None


def _with_unique_ids(rows: Iterator[Any], root: Path) -> Iterator[Record]:
    first_use: dict[str, int] = {}
    for position, row in enumerate(rows):
        record = to_record(row, position, root)
        if record["id"] in first_use and is_chat(row):  # LLaVA's files number the images, not the rows.
            record["id"] += f"#{position + 1}"
        if (first := first_use.setdefault(record["id"], position)) != position:
            raise ValueError(
                f"{row_name(position, record['id'])} has the same id as row {first + 1}. "
                "Make the ids unique, or leave them out."
            )
        yield record


def _to_cells(record: Record) -> dict[str, Any]:
    return {
        **record,
        "images": [_to_cell(source) for source in record["images"]],
        "audios": [_to_cell(source) for source in record["audios"]],
        "tags": json.dumps(record["tags"]),
    }


def _to_cell(source: media.MediaSource) -> dict[str, Any]:
    if isinstance(source, str):
        return {"bytes": None, "path": source}
    return {"bytes": source if isinstance(source, bytes) else media.to_bytes(source), "path": None}
