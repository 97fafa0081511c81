"""MMBench: its rows, its circular groups and its submission file."""

import os
from collections.abc import Mapping
from typing import Any

import datasets
import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, Cell

from ...errors import InputError
from .cells import WHOLE_NUMBER, as_index, embedded_image, text_of, without_padding
from .rows import Fields, RawRow

_OPTIONS = "ABCD"
# Pass k of a question has its index plus k times this. Some questions rotate only three of their four options, so the
# file's own passes are grouped, never made again.
_PASS_STEP = 1_000_000


def read_mmbench(row: RawRow) -> Fields:
    answer = text_of(row.get("answer"))
    return {
        "id": as_index(row["index"]),
        "images": [_image(row)],
        "context": text_of(row.get("hint")),
        "question": row["question"],
        "choices": without_padding([row["a"], row["b"], row.get("c"), row.get("d")], answer),
        "answer": answer,
        "tags": circular_tags(row),
    }


def circular_tags(row: RawRow) -> dict[str, str | None]:
    return {
        "question_group": str(as_index(row["index"]) % _PASS_STEP),
        "category": text_of(row.get("l2_category")),
        "subcategory": text_of(row.get("category")),
    }


def _image(row: RawRow) -> Any:
    if "image" not in row:  # A submission file, which serves for scoring.
        return row.medium(f"images/{as_index(row['index']) % _PASS_STEP}.jpg")
    image = row["image"]
    if isinstance(image, str | int) and WHOLE_NUMBER.fullmatch(str(image)):  # The index of the row that holds it.
        image = row.table.look_up(row.table.path, "index", image)["image"]
    return embedded_image(row, image)


def write_submission(
    dataset: datasets.Dataset, choices_by_id: Mapping[str, str | None], path: str | os.PathLike[str]
) -> None:
    """Write the xlsx file that MMBench's site takes. A reply that could not be read has an empty prediction."""
    records = dataset.select_columns(["id", "question", "choices", "answer"]).to_list()
    if missing := [record["id"] for record in records if record["id"] not in choices_by_id]:
        raise InputError(f"A submission needs every row's reply, but lacks {len(missing)}, as for id '{missing[0]}'.")
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["index", "question", *_OPTIONS, "prediction", "answer", "split"])
    for record in records:
        options = record["choices"] + [None] * (len(_OPTIONS) - len(record["choices"]))
        split = "dev" if record["answer"] else "test"
        texts = [record["question"], *options, choices_by_id[record["id"]], record["answer"], split]
        sheet.append([int(record["id"]), *(text and _text_cell(sheet, text) for text in texts)])
    workbook.save(path)


def _text_cell(sheet: Any, text: str) -> Cell:
    cell = Cell(sheet, value=ILLEGAL_CHARACTERS_RE.sub(" ", text))
    cell.data_type = "s"  # Otherwise "=1+1" would be a formula, and "#N/A" an error.
    return cell
