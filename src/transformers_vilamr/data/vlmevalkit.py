"""VLMEvalKit's tables: an `index`, images as base64 or by another row's index, and a `hint`."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from .cells import ANSWER_AS_LETTER, inline_file, is_inline_file, parse_literal
from .columns import ANSWER_FIELDS, Mapped
from .tables.table import NumberedRow, Table, UnreadableRow, plain_name, suffix_of

# A cell of `image` that is no longer than this names the row that holds the image.
_LONGEST_INDEX = 64


def read_as_vlmevalkit(table: Table, path: Path, mapped: Mapped) -> tuple[Table, Mapped]:
    """The rows and their columns' fields as VLMEvalKit reads them. Any other table is left as it is."""
    rows = iter(table.rows)
    first = list(itertools.islice(rows, 1))
    table = dataclasses.replace(table, rows=itertools.chain(first, rows))
    cells = _by_plain_name(first[0][1]) if first else {}
    if "index" not in cells or not _has_its_images(cells, path):
        return table, mapped

    usual = {"index": "id", "hint": "context", "image_path": "images"}
    if "a" in cells:  # The answer is the letter, even where the options are letters too.
        usual["answer"] = ANSWER_AS_LETTER
    taken = {*cells, *(field for _, field in mapped)} | ({"images"} if "image" in cells else set())
    if any(field in ANSWER_FIELDS for _, field in mapped):
        taken.add(ANSWER_AS_LETTER)
    free = cells.keys() - dict(mapped).keys()
    mapped += tuple((column, field) for column, field in usual.items() if column in free and field not in taken)
    return dataclasses.replace(table, rows=_rewritten(table.rows)), mapped


def _by_plain_name(row: Any) -> dict[str, Any]:
    return {plain_name(column): value for column, value in row.items()} if isinstance(row, dict) else {}


def _has_its_images(cells: dict[str, Any], path: Path) -> bool:
    image, is_tsv = str(cells.get("image", "")), suffix_of(path) == ".tsv"
    is_inline = is_inline_file((_listed_texts(image) or [image])[0])
    return is_inline or (
        is_tsv and not _index(image).strip("0123456789") and bool(cells.keys() & {"image", "image_path"})
    )


def _rewritten(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    rows = list(rows)  # A row may point to a later one.
    images = {_index(cells.get("index")): cells.get("image") for cells in (_by_plain_name(row) for _, row in rows)}
    for number, row in rows:
        try:
            yield number, _rewrite(_by_plain_name(row), images) if isinstance(row, dict) else row
        except InputError as error:
            yield number, UnreadableRow(str(error))


def _rewrite(cells: dict[str, Any], images: dict[str, Any]) -> dict[str, Any]:
    if cells.get("index") is not None:
        cells["index"] = _index(cells["index"])
    if cells.get("image") not in (None, ""):
        cells["image"] = _image_files(str(cells["image"]), images)
    answers = _listed_texts(cells.get("answer"))
    if answers and _listed_texts(cells.get("question")):
        raise InputError("its `question` is a list of turns. Give the row as `messages`.")
    if answers and not cells.get("accepted"):  # Several people's answers, as in TextVQA.
        answers.remove(most_given := statistics.mode(answers))
        cells |= {"answer": most_given, "accepted": answers}
    paths = cells.get("image_path")
    count = len(cells.get("image") or _listed_texts(paths) or [paths] * bool(paths))
    texts = [text for name, text in cells.items() if name in ("question", "hint") or len(name) == 1]
    if any("<image 1>" in str(text) for text in texts):  # As in MMMU.
        cells.setdefault("image_marks", [f"<image {number}>" for number in range(1, count + 1)])
    return cells


def _index(cell: Any) -> str:
    return str(cell).removesuffix(".0")  # pandas makes floats of a column that has an empty cell.


def _image_files(cell: str, images: dict[str, Any]) -> list[bytes | None]:
    if len(cell) <= _LONGEST_INDEX:
        if len(held := str(images.get(_index(cell)))) <= _LONGEST_INDEX:
            raise InputError(f"its `image` is '{cell}', but no row with that `index` holds an image. Add that row.")
        cell = held
    # The prefix makes any format count as inline data.
    return [inline_file(f"data:;base64,{text}") for text in _listed_texts(cell) or [cell]]


def _listed_texts(cell: Any) -> list[str]:
    """The texts of a cell such as `['a', 'b']`. Empty for any other, since `[1, 2]` may be a single answer."""
    items = parse_literal(cell) if isinstance(cell, str) and cell.startswith(("['", '["')) else cell
    return list(items) if isinstance(items, list) and all(isinstance(item, str) for item in items) else []
