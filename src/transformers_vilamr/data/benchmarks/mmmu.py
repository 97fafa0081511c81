"""MMMU and MMMU-Pro."""

import contextlib
import re
from typing import Any

from ...errors import InputError
from .cells import as_list
from .rows import Excluded, Fields, RawRow

_SUBJECTS = {
    "Art & Design": "Art Art_Theory Design Music",
    "Business": "Accounting Economics Finance Manage Marketing",
    "Science": "Biology Chemistry Geography Math Physics",
    "Health & Medicine": (
        "Basic_Medical_Science Clinical_Medicine Diagnostics_and_Laboratory_Medicine Pharmacy Public_Health"
    ),
    "Humanities & Social Science": "History Literature Psychology Sociology",
    "Tech & Engineering": (
        "Agriculture Architecture_and_Engineering Computer_Science Electronics Energy_and_Power Materials "
        "Mechanical_Engineering"
    ),
}
DISCIPLINES = {subject: discipline for discipline, subjects in _SUBJECTS.items() for subject in subjects.split()}
_PLACEHOLDER = re.compile(r"<image ([1-7])>")


def read_mmmu(row: RawRow) -> Fields:
    # Open questions go by two names, and MMMU-Pro has none.
    is_choice = row.get("question_type", "multiple-choice") == "multiple-choice"
    choices = _flattened(as_list(row["options"])) if is_choice else []
    answer, *accepted = [row["answer"]] if is_choice else _open_answers(row["answer"])
    # An image that the question never mentions belongs to the explanation, and could give the answer away.
    numbers = sorted(set(_PLACEHOLDER.findall("\n".join([row["question"], *choices]))))
    subject = row["id"].partition("_")[2].rpartition("_")[0]
    return {
        "id": row["id"],
        "images": [_image(row, number) for number in numbers or ["1"]],
        "image_marks": [f"<image {number}>" for number in numbers],
        "question": row["question"],
        "choices": choices,
        "answer": answer,
        "accepted": accepted,
        "tags": {
            "category": DISCIPLINES.get(subject),
            "subcategory": subject,
            "difficulty": row["topic_difficulty"],
        },
    }


def read_mmmu_validation(row: RawRow) -> Fields | Excluded:
    return read_mmmu(row) if row["id"].startswith("validation_") else Excluded("of other splits")


def _flattened(options: list[Any]) -> list[str]:
    return [str(text) for option in options for text in (option if isinstance(option, list) else [option])]


def _open_answers(answer: Any) -> list[str]:
    """A list of strings gives answers that are each right. "[1, 2]" is one answer."""
    with contextlib.suppress(InputError):
        if (answers := as_list(answer)) and all(isinstance(text, str) for text in answers):
            return answers
    return [str(answer)]


def _image(row: RawRow, number: str) -> Any:
    """From the Hub's column, or from where the authors' own tool exports it."""
    return row.medium(row[f"image_{number}"] if "image_1" in row else f"images/{row['id']}_{number}.png")
