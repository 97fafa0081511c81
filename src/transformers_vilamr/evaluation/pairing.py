"""Reading a file of predictions, from any tool, and pairing it with the questions."""

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from ..data.tables import read_rows
from ..errors import InputError
from .folder import PREDICTION_READER, PREDICTIONS, strategy_folders
from .results import Prediction

Predictions = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_ID_COLUMNS = ("id", "question_id", "uniq_id", "index")
_REPLY_COLUMNS = ("text", "response", "prediction", "model_output", "output", "reply")
# What a reader appends to an id that its file repeats.
_REPEAT_MARK = re.compile(r"#\d+$")


def pair_predictions(
    questions: Sequence[Mapping[str, Any]], source: Predictions, reply_column: str | None, ignore_extra: bool
) -> list[Prediction | None]:
    """A prediction for each question, or None if there is none."""
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        if runs := strategy_folders(source):
            raise InputError(f"'{source}' has a folder for each strategy. Give one of them, such as '{runs[0].path}'.")
        source = Path(source, PREDICTIONS)
    rows = read_rows(source) if isinstance(source, str | os.PathLike) else source
    entries = [_read_entry(position, row, reply_column) for position, row in enumerate(rows)]
    if not entries:
        raise InputError("There are no predictions.")
    wanted = [question["id"] for question in questions]
    known, stems = set(wanted), [_REPEAT_MARK.sub("", row_id) for row_id in wanted]
    # pandas and spreadsheets turn the id 7 into 7.0.
    ids = [row_id if row_id is None or row_id in known else row_id.removesuffix(".0") for row_id, _, _ in entries]

    if None in ids:
        if any(ids) or wanted != [f"row-{number}" for number in range(1, len(ids) + 1)]:
            raise InputError(
                f"Prediction {ids.index(None) + 1} has no `id`. Give each the id of its question. "
                "Only if neither file has ids, and both have as many rows, are they paired in order."
            )
        ids = list(wanted)
    elif repeated := [row_id for row_id, count in collections.Counter(ids).items() if count > 1]:
        if ids != stems:
            raise InputError(
                f"The predictions repeat {_some(repeated)}. Keep one for each question. "
                "If the questions repeat ids too, give all the predictions in their order."
            )
        ids = list(wanted)

    by_id = dict(zip(ids, entries, strict=True))
    if not ignore_extra and (extra := [row_id for row_id in ids if row_id not in known]):
        raise InputError(
            f"The data lacks {_some(extra)}, which the predictions have. Its own ids look like '{wanted[0]}'. "
            "Check that the files belong together, or set --ignore-extra."
        )
    uses = collections.Counter(stems)
    for question, stem in zip(questions, stems, strict=True):
        if uses[stem] > 1 and question["id"] in by_id:
            _check_prompt(question, by_id[question["id"]][2].get("prompt"))
    return [_to_prediction(row_id, *by_id[row_id][1:]) if row_id in by_id else None for row_id in wanted]


def _read_entry(position: int, row: Any, reply_column: str | None) -> tuple[str | None, str, dict[str, Any]]:
    """The id, the reply and all the fields."""
    if not isinstance(row, Mapping):
        raise InputError(f"Prediction {position + 1} must be an object with an `id` and a `text`.")
    fields = {str(name).strip().lower(): value for name, value in row.items()}
    names = [name for name in ([reply_column.strip().lower()] if reply_column else _REPLY_COLUMNS) if name in fields]
    # Beside a question, `answer` is the right answer, and would score 100%.
    if not names and not reply_column and "answer" in fields and len(fields) <= 2:
        names = ["answer"]
    if len(names) != 1:
        problem = f"has both `{names[0]}` and `{names[1]}`" if names else f"has no `{reply_column or 'text'}`"
        raise InputError(
            f"Prediction {position + 1} {problem}. Name the field with the reply in --reply-column, from: "
            f"{', '.join(fields):.200}."
        )
    text = fields[names[0]]
    if not isinstance(text, str | int | float | None):
        raise InputError(f"The `{names[0]}` of prediction {position + 1} must be one text, but is {text!r:.60}.")
    row_id = next((str(fields[name]).strip() for name in _ID_COLUMNS if fields.get(name) not in (None, "")), None)
    # pandas writes a missing value as NaN.
    return row_id, "" if text is None or text != text else str(text), fields


def _check_prompt(question: Mapping[str, Any], prompt: Any) -> None:
    """Where an id does not tell the question, the prompt that was saved with the reply does."""
    if isinstance(prompt, str):
        prompt = " ".join(prompt.split())
        if not all(" ".join(text.split()) in prompt for text in (question["question"], *question["choices"])):
            raise InputError(
                f"Several questions share the id of '{question['id']}', and the prediction in its place has another's "
                "`prompt`. Give all the predictions in the order of the questions."
            )


def _to_prediction(row_id: str, text: str, fields: dict[str, Any]) -> Prediction:
    if "strategy" not in fields or "finish_reason" not in fields:  # Another tool's fields may mean something else.
        return Prediction(id=row_id, text=text)
    given = {name: value for name, value in fields.items() if value != ""}
    try:
        return PREDICTION_READER.validate_python(given | {"id": row_id, "text": text})
    except pydantic.ValidationError as error:
        raise InputError(f"The prediction for id '{row_id}' has an invalid `{error.errors()[0]['loc'][0]}`.") from None


def _some(ids: Sequence[str | None]) -> str:
    return f"the id '{ids[0]}'" if len(ids) == 1 else f"{len(ids)} ids, such as '{ids[0]}' and '{ids[1]}'"
