"""What `datasets` and Arrow read: a data set in memory, in a folder or on the Hub, and Parquet."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.exceptions import DatasetsError

from .table import Table, check_inflation

# Few enough that rows with embedded photographs fit in memory, and in Arrow's 2 GB for a chunk.
ROWS_PER_CHUNK = 128


def open_dataset(name: str, config: str | None, split: str | None) -> Table:
    """A Hub id, a folder in the Hub's layout, or one that `save_to_disk` wrote."""
    is_saved = any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    try:
        loaded = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, config, split=split)
    except (DatasetsError, pa.ArrowException, RuntimeError, OSError) as error:
        kind = "cannot be read as a data set" if Path(name).is_dir() else "is no file, and no data set on the Hub"
        raise ValueError(f"'{name}' {kind}: {error.__cause__ or error!s:.400}") from None
    has_splits = isinstance(loaded, datasets.DatasetDict)
    rows = iterate_rows(choose_split(loaded, split, f"'{name}'") if has_splits else loaded)
    return Table(enumerate(rows, 1), parts=("split",) * has_splits if is_saved else ("config", "split"))


def choose_split(splits: datasets.DatasetDict, split: str | None, name: str) -> datasets.Dataset:
    if split is None and len(splits) == 1:
        [split] = splits
    if split not in splits:
        problem = "has several splits" if split is None else f"has no split '{split}'"
        raise ValueError(f"{name} {problem}. Choose one with `split`: {', '.join(map(str, splits))}.")
    return splits[split]


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_inflation(path, path.stat().st_size, sum(group.total_byte_size for group in groups))
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
            yield from _decoded(file.iter_batches(ROWS_PER_CHUNK), features)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"'{path}' cannot be read as Parquet: {error}") from None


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
