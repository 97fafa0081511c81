"""Synthetic stand-ins for what the samples of public data sets lack: images, box files and the Hub's layout."""

import io
import json

import datasets

from tests import tiny


def png(seed=0):
    buffer = io.BytesIO()
    tiny.image(seed).save(buffer, format="PNG")
    return buffer.getvalue()


def image_cell(seed=0):
    return {"bytes": png(seed), "path": f"{seed}.png"}


def read_json(path):
    text = path.read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()] if path.suffix == ".jsonl" else json.loads(text)


def write_json(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = rows if path.suffix == ".jsonl" else [rows]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def write_shard(folder, split, rows):
    """A Parquet file with the name and the image columns that the Hub gives one."""
    dataset = datasets.Dataset.from_list(rows)
    for column in dataset.column_names:
        is_image = column in ("image", "decoded_image") or column.removeprefix("image_").isdigit()
        if is_image and not isinstance(rows[0][column], str):  # MathVista's `image` is a file's name.
            dataset = dataset.cast_column(column, datasets.Image())
    folder.mkdir(parents=True, exist_ok=True)
    dataset.to_parquet(path := folder / f"{split}-00000-of-00001.parquet")
    return path


def write_vcr_media(root, row, boxes=None):
    """An image, and a box file for 10,000 x 5,000 pixels. `boxes` maps objects' indexes to boxes scaled to 0-1."""
    scaled = [(boxes or {}).get(index, [0.1, 0.2, 0.3, 0.4]) for index in range(len(row["objects"]))]
    in_pixels = [[x1 * 10_000, y1 * 5000, x2 * 10_000, y2 * 5000, 0.99] for x1, y1, x2, y2 in scaled]
    write_json(root / row["metadata_fn"], {"boxes": in_pixels, "width": 10_000, "height": 5000})
    (root / row["img_fn"]).write_bytes(png())


def with_vcr_rationales(row):
    """GD-VCR's real row as VCR's would be, with synthetic rationales."""
    reasons = [["No", "."], [[0], "does", "n't", "sit", "(", "yet", ")", "."], ["Maybe", "."], ["Yes", "."]]
    return row | {"rationale_choices": reasons, "rationale_label": 1}


def by_id(dataset):
    return {record["id"]: record for record in dataset}
