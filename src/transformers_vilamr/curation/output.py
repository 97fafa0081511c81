"""Writing each row to the file for its status."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from ..data.loading import FEATURES
from ..data.record import record_media
from ..generation.endpoint.images import to_image_file
from ..media.metadata import without_metadata
from ..model.media_files import MediaSource
from ..runs.writing import replacing
from . import folder as files
from .leaks import Leak
from .rows import NOTE_COLUMNS, CurationRow, Exit
from .summary import CurationSummary

_NOTES = {column: kind for columns in NOTE_COLUMNS.values() for column, kind in columns.items()}
_FEATURES = datasets.Features(
    FEATURES
    | {"images": datasets.List(datasets.Image())}
    | {column: datasets.Value("float64" if kind is float else "string") for column, kind in _NOTES.items()}
)
# A reader holds a whole group in memory.
_ROWS_PER_GROUP, _MEDIA_BYTES_PER_GROUP = 1000, 32_000_000


def write_rows(
    folder: Path,
    rows: Iterable[CurationRow],
    leaks: Mapping[int, list[Leak]],
    summary: CurationSummary,
    keep_descriptions: bool,
) -> None:
    """The earlier files stay until the new ones are whole. Media are embedded, so the folder needs nothing else."""
    with contextlib.ExitStack() as stack:
        partial = {
            name: stack.enter_context(replacing(folder / name))
            for name in (files.KEPT, files.DROPPED, files.FAILED, files.LEAKS)
        }
        # Media are most of the bytes, and are compressed already.
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        writer = stack.enter_context(pq.ParquetWriter(partial.pop(files.KEPT), _FEATURES.arrow_schema, **plain))
        lists = {name: stack.enter_context(path.open("w", encoding="utf-8")) for name, path in partial.items()}

        def kept_cells() -> Iterator[dict[str, Any]]:
            for row in rows:
                summary.add(row)
                for leak in leaks.get(row.position, []):
                    line = {"id": row.record["id"], **dataclasses.asdict(leak), "removed": leak.removes}
                    _write_line(lists[files.LEAKS], line)
                if row.exit:
                    line = _explained(row, row.exit)
                    _write_line(lists[files.DROPPED if row.status == "dropped" else files.FAILED], line)
                else:
                    yield _cells(row) | ({} if keep_descriptions else {"description": None})

        for group in _in_groups(kept_cells()):
            writer.write_table(pa.Table.from_pylist(group, writer.schema))


def _cells(row: CurationRow) -> dict[str, Any]:
    media: dict[str, list[dict[str, Any]]] = {"images": [], "audios": []}
    for medium in record_media(row.record):
        content = _image_file(medium.read()) if medium.kind == "image" else medium.read()
        media[f"{medium.kind}s"].append({"bytes": content, "path": None})
    return {**row.record, **media, "tags": json.dumps(row.record["tags"]), **row.note_cells()}


def _image_file(source: MediaSource) -> bytes:
    """The folder is made to be published, and a photo's tags may say where its owner lives."""
    bare = without_metadata(source)
    return bare.content if bare else to_image_file(source)[0]


def _in_groups(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    group: list[dict[str, Any]] = []
    size = 0
    for row in rows:
        group.append(row)
        size += sum(len(cell["bytes"]) for cell in (*row["images"], *row["audios"]))
        if len(group) == _ROWS_PER_GROUP or size >= _MEDIA_BYTES_PER_GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group


def _explained(row: CurationRow, outcome: Exit) -> dict[str, Any]:
    record = row.record
    line: dict[str, Any] = {"id": record["id"], "reason": outcome.reason}
    line |= {"detail": outcome.detail, "reply": outcome.reply}
    line |= {field: record.get(field) for field in ("source", "question", "choices", "answer", "rationale")}
    return {name: value for name, value in (line | row.note_cells()).items() if value not in (None, "", [])}


def _write_line(file: TextIO, line: dict[str, Any]) -> None:
    file.write(json.dumps(line, ensure_ascii=False) + "\n")
