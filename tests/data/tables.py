"""Synthetic tables, saved in each format."""

import csv
import gzip
import io
import json
import zipfile

import datasets
import openpyxl


def as_csv(grid, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(grid)
    return text.getvalue()


def as_workbook(grid):
    workbook = openpyxl.Workbook()
    for cells in grid:
        workbook.active.append([None if cell == "" else cell for cell in cells])
    return workbook


def save(path, rows):
    """Flat rows with the same columns, in the format of the suffix. Without one, as a saved data set."""
    grid = [list(rows[0]), *([row.get(column) for column in rows[0]] for row in rows)]
    if path.suffix == ".xlsx":
        workbook = as_workbook(grid)
        for cell in (cell for cells in workbook.active for cell in cells if isinstance(cell.value, str)):
            cell.data_type = "s"  # Not a formula, whatever it starts with.
        workbook.save(path)
    elif path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif not path.suffix:
        datasets.Dataset.from_list(rows).save_to_disk(path)
    else:
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        texts = {".csv": as_csv(grid), ".tsv": as_csv(grid, "\t"), ".json": json.dumps(rows), ".jsonl": lines}
        content = texts[path.suffixes[0]].encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def rewrite_part(path, name, change):
    """Change one file inside a workbook."""
    with zipfile.ZipFile(path) as archive:
        parts = {part: archive.read(part) for part in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for part, content in (parts | {name: change(parts.get(name, b""))}).items():
            archive.writestr(part, content)
    return path
