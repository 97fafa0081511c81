"""The benchmarks of tables, charts, documents and text in photos. Most of their questions are open."""

import collections
from pathlib import PurePosixPath
from typing import Any

from ...errors import InputError
from .cells import as_list, letter_of, text_of
from .rows import Fields, RawRow

# MathVista's own hints, by a row's answer type and precision. They say how to round, so every strategy needs them.
_MATHVISTA_HINT = "Hint: Please answer the question requiring {} and provide the final {}, e.g., {}, at the end."
_MATHVISTA_FORMS = {
    ("integer", None): ("an integer answer", "value", "1, 2, 3"),
    ("float", "1"): ("a floating-point number with one decimal place", "value", "1.2, 1.3, 1.4"),
    ("float", "2"): ("a floating-point number with two decimal places", "value", "1.23, 1.34, 1.45"),
    ("list", None): ("a Python list as an answer", "list", "[1, 2, 3], [1.2, 1.3, 1.4]"),
}


def read_tabmwp(row: RawRow) -> Fields:
    """The table's text and the solution are left out: the model is to read the picture."""
    tags = {"question_type": row["ques_type"], "answer_type": row["ans_type"], "grade": row["grade"]}
    return read_tabmwp_without_unit(row) | {"question": _with_unit(row), "tags": tags}


def read_tabmwp_without_unit(row: RawRow) -> Fields:
    """As ViLaMR's training rows have it."""
    image = row.medium(row.get("image") or f"tables/{row['id']}.png")
    fields = {"id": row["id"], "images": [image], "question": row["question"], "tags": {"grade": row["grade"]}}
    return _choices_and_answer(row) | fields


def read_chartqa(row: RawRow) -> Fields:
    """Its publishers keep people's questions and generated ones in two files, and number neither."""
    if "imgname" not in row:
        fields = {"images": [row.medium(row["image"])], "question": row["question"], "answer": row["answer"]}
        return fields | {"tags": {"category": row["type"].removesuffix("_test")}}
    part = row.table.path.stem.removeprefix("test_")
    return {
        "id": f"{part}/{row.position}",
        "images": [row.medium(row["imgname"])],
        "question": row["query"],
        "answer": row["label"],
        "tags": {"category": part},
    }


def read_docvqa(row: RawRow) -> Fields:
    image = row["image"]
    # The rows say "documents/NAME", but the later release's archive has no such folder.
    if isinstance(image, str) and image.startswith("documents/") and not (row.table.media_root / "documents").is_dir():
        image = PurePosixPath(image).name
    answer, *accepted = _answers(row)
    kinds = as_list(row.get("question_types") or [])
    return {
        "id": row["questionid"],
        "images": [row.medium(image)],
        "question": row["question"],
        "answer": answer,
        "accepted": accepted,
        "tags": {"category": kinds[0] if kinds else None},
    }


def read_textvqa(row: RawRow) -> Fields:
    """`accepted` keeps all ten people's answers, since the score counts how many agree."""
    answers = _answers(row)
    [(most_given, _)] = collections.Counter(answers).most_common(1)
    return {
        "id": row["question_id"],
        "images": [row.medium(row.get("image") or f"{row['image_id']}.jpg")],
        "question": row["question"].capitalize(),
        "answer": most_given,
        "accepted": answers,
    }


def read_mathvista(row: RawRow) -> Fields:
    fields, question, kind = _choices_and_answer(row), _with_unit(row), row["answer_type"]
    precision = str(row["precision"]).removesuffix(".0") if kind == "float" else None
    if not fields["choices"]:
        if (kind, precision) not in _MATHVISTA_FORMS:
            raise InputError(f"MathVista has no open question of the type '{kind}' with the `precision` {precision}.")
        question = f"{_MATHVISTA_HINT.format(*_MATHVISTA_FORMS[kind, precision])}\nQuestion: {question}"
    tags = {name: row["metadata"][name] for name in ("category", "task", "grade", "language")}
    return fields | {
        "id": row["pid"],
        "images": [row.medium(row.get("decoded_image") or row["image"])],
        "question": question,
        "tags": tags | {"question_type": row["question_type"], "answer_type": kind, "precision": precision},
    }


def _choices_and_answer(row: RawRow) -> Fields:
    """Both benchmarks give the right option's text, and score by it. So an option that repeats it is right too."""
    choices, answer = [str(choice) for choice in as_list(row["choices"] or [])], row["answer"]
    if not choices or answer in (None, ""):
        return {"choices": choices, "answer": answer}
    accepted = [answer] if choices.count(answer) > 1 else []
    return {"choices": choices, "answer": letter_of(answer, choices), "accepted": accepted}


def _with_unit(row: RawRow) -> str:
    return f"{row['question']} (Unit: {unit})" if (unit := text_of(row["unit"])) else row["question"]


def _answers(row: RawRow) -> list[Any]:
    if not (answers := as_list(row["answers"] or [])):
        raise InputError("it has no answers. Use the validation split: those of the test split are hidden.")
    return answers
