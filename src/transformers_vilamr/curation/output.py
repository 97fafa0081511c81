"""Writing each row to the file for its status."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from ..data.loading import FEATURES
from ..data.record import record_media
from ..generation.endpoint.images import to_image_file
from ..media.audio import without_tags
from ..media.metadata import without_metadata
from ..model.media_files import MediaSource
from ..runs.writing import fields_of, replacing, to_json_line
from .rows import NOTE_COLUMNS, CurationRow, Exit
from .summary import CurationSummary

KEPT = "train.parquet"

_NOTES = {column: kind for columns in NOTE_COLUMNS.values() for column, kind in columns.items()}
_FEATURES = datasets.Features(
    FEATURES
    | {"images": datasets.List(datasets.Image())}
    | {column: datasets.Value("float64" if kind is float else "string") for column, kind in _NOTES.items()}
)
# A reader of Parquet holds a whole row group in memory.
_ROWS_PER_GROUP, _MEDIA_BYTES_PER_GROUP = 1000, 32_000_000
# Media are most of the bytes, and are compressed already.
_UNCOMPRESSED = {"compression": "none", "use_dictionary": False, "write_statistics": False}


def write_rows(folder: Path, rows: Iterable[CurationRow], summary: CurationSummary, keep_descriptions: bool) -> None:
    """The earlier files stay until the new ones are whole. Media are embedded, so the folder needs nothing else."""
    with contextlib.ExitStack() as stack:
        lists = {
            name: stack.enter_context(stack.enter_context(replacing(folder / f"{name}.jsonl")).open("wb"))
            for name in ("dropped", "failed", "leaks")
        }
        partial = stack.enter_context(replacing(folder / KEPT))
        writer = stack.enter_context(pq.ParquetWriter(partial, _FEATURES.arrow_schema, **_UNCOMPRESSED))

        group: list[dict[str, Any]] = []
        media_bytes = 0
        for row in rows:
            summary.add(row)
            for leak in row.leaks:
                lists["leaks"].write(to_json_line({"id": row.record["id"], **fields_of(leak), "removed": leak.removes}))
            if row.exit:
                lists[row.status].write(to_json_line(_explained(row, row.exit)))
                continue
            if len(group) == _ROWS_PER_GROUP or media_bytes >= _MEDIA_BYTES_PER_GROUP:
                writer.write_table(pa.Table.from_pylist(group, writer.schema))
                group, media_bytes = [], 0
            group.append(_cells(row) | ({} if keep_descriptions else {"description": None}))
            media_bytes += sum(len(cell["bytes"]) for field in ("images", "audios") for cell in group[-1][field])
        if group:
            writer.write_table(pa.Table.from_pylist(group, writer.schema))


def _cells(row: CurationRow) -> dict[str, Any]:
    media: dict[str, list[dict[str, Any]]] = {"images": [], "audios": []}
    for medium in record_media(row.record):
        content = (_image_file if medium.kind == "image" else without_tags)(medium.read())
        media[f"{medium.kind}s"].append({"bytes": content, "path": None})
    return {**row.record, **media, "tags": json.dumps(row.record["tags"]), **row.note_cells()}


def _image_file(source: MediaSource) -> bytes:
    """The folder is made to be published, and a photo's tags may say where its owner lives."""
    bare = without_metadata(source)
    return bare.content if bare else to_image_file(source)[0]


def _explained(row: CurationRow, outcome: Exit) -> dict[str, Any]:
    line = {"id": row.record["id"], "reason": outcome.reason, "detail": outcome.detail, "reply": outcome.reply}
    shown = {field: row.record.get(field) for field in ("source", "question", "choices", "answer", "rationale")}
    return {name: value for name, value in (line | shown | row.note_cells()).items() if value not in (None, "", [])}
