"""Rows from Arrow: a `datasets.Dataset`, or a Parquet file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError, blaming_input
from .table import check_inflation, most_unpacked

# Few enough that rows with embedded photographs fit in memory, and in Arrow's 2 GB for a chunk.
ROWS_PER_CHUNK = 128


def choose_split(splits: Mapping[Any, Any], split: str | None, name: str) -> Any:
    if split is None and len(splits) == 1:
        [split] = splits
    if split not in splits:
        problem = "has several splits" if split is None else f"has no split '{split}'"
        raise InputError(f"{name} {problem}. Choose one with `split`: {', '.join(map(str, splits))}.")
    return splits[split]


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    problem = f"'{path}' cannot be read as Parquet"
    with blaming_input(problem, errors=(pa.ArrowException, OSError)), pq.ParquetFile(path) as file:
        yield from _decoded(_batches(path, file), datasets.Features.from_arrow_schema(file.schema_arrow))


def _batches(path: Path, file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    packed, unpacked = path.stat().st_size, 0
    sizes = [file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)]
    check_inflation(path, packed, sum(sizes))
    # Those sizes count a repeated value once. Each row may be as large as its group, so a batch is kept near the limit.
    for batch in file.iter_batches(min(ROWS_PER_CHUNK, 8 * most_unpacked(packed) // max([1, *sizes]))):
        for column in batch.columns:
            unpacked += (column.dictionary_decode() if pa.types.is_dictionary(column.type) else column).nbytes
        check_inflation(path, packed, unpacked)
        yield batch


def iterate_rows(rows: datasets.Dataset | Iterable[Any]) -> Iterator[Any]:
    """Rows with their media left as files: `datasets` would decode every image, and lose its transparency."""
    if not isinstance(rows, datasets.Dataset) or rows.format["type"] == "custom":
        return iter(rows)
    return _decoded(rows.with_format("arrow").iter(ROWS_PER_CHUNK), rows.features)


def _decoded(chunks: Iterable[pa.Table | pa.RecordBatch], features: datasets.Features) -> Iterator[dict[str, Any]]:
    with_json = {name: feature for name, feature in features.items() if _holds_json(feature)}
    labels = {name: feature.names for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)}
    for chunk in chunks:
        for row in chunk.to_pylist():
            for name, feature in with_json.items():
                row[name] = _parse_json(row[name], feature)
            for name, names in labels.items():  # -1 is a hidden label.
                row[name] = None if row[name] in (None, -1) else names[row[name]]
            yield row


def _holds_json(feature: Any) -> bool:
    if isinstance(feature, datasets.List | datasets.LargeList):
        return _holds_json(feature.feature)
    return any(map(_holds_json, feature.values())) if isinstance(feature, dict) else isinstance(feature, datasets.Json)


def _parse_json(value: Any, feature: Any) -> Any:
    if value is None:
        return None
    if isinstance(feature, datasets.List | datasets.LargeList):
        return [_parse_json(child, feature.feature) for child in value]
    if isinstance(feature, dict):
        return {name: _parse_json(child, feature[name]) for name, child in value.items()}
    return feature.decode_example(value) if isinstance(feature, datasets.Json) else value
