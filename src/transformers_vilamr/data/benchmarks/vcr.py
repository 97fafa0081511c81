"""VCR and GD-VCR, whose sentences point at objects in the image."""

import functools
import json
import re
from pathlib import Path

from ...errors import InputError, blaming_input
from .cells import as_list, item_at, letter_at
from .rows import Fields, RawRow, ReleaseFile

# A word, or indexes into the row's objects.
Sentence = list[str | list[int]]
# Spaces that tokenising added: before punctuation, after an opening bracket, and within contractions.
_ADDED_SPACE = re.compile(
    r" (?=[.,!?;:)%]|n't\b|' ?(?:s|t|d|m|re|ve|ll)\b)|(?<=\() |(?<= ') (?=(?:s|t|d|m|re|ve|ll)\b)"
)


def read_vcr(row: RawRow) -> list[Fields]:
    """One record for each task. They form a group, and Q->AR is the share of groups with both right."""
    answering = read_answering(row)
    gold = item_at(row["answer_label"], as_list(row["answer_choices"]))
    question, answer, *reasons = _write_out(row, [as_list(row["question"]), gold, *as_list(row["rationale_choices"])])
    justifying = answering | {
        "question": f"{question}\nThe answer is: {answer}\nWhich reason supports that answer best?",
        "choices": reasons,
        "answer": letter_at(row["rationale_label"], reasons),
    }
    return [
        fields | {"id": f"{row['annot_id']}/{suffix}", "tags": {"task": task, "question_group": row["annot_id"]}}
        for fields, suffix, task in ((answering, "answer", "Q->A"), (justifying, "rationale", "QA->R"))
    ]


def read_gd_vcr(row: RawRow) -> Fields:
    """Its rationale fields only copy the answer fields, so there is one task."""
    return read_answering(row) | {"tags": {"region": row["region"]}}


def read_with_rationale(row: RawRow) -> Fields:
    """The training source's form: the answering task, with the right rationale."""
    return read_answering(row, item_at(row["rationale_label"], as_list(row["rationale_choices"])))


def read_answering(row: RawRow, rationale: Sentence | None = None) -> Fields:
    sentences = [as_list(row["question"]), *as_list(row["answer_choices"]), rationale or []]
    question, *choices, reasoning = _write_out(row, sentences)
    return {
        "id": row["annot_id"],
        "images": [row.medium(row["img_fn"])],
        "question": question,
        "choices": choices,
        "answer": letter_at(row["answer_label"], choices),
        "rationale": reasoning or None,
    }


def _write_out(row: RawRow, sentences: list[Sentence]) -> list[str]:
    """Sentences as text. An object is "person3", counted from 1, and its first mention has its box."""
    objects, unmentioned = as_list(row["objects"]), _boxes(row)

    def mention(indexes: list[int]) -> str:
        names = [f"{objects[index]}{index + 1}{unmentioned.pop(index, '')}" for index in indexes]
        return " and ".join(names) if len(names) < 3 else f"{', '.join(names[:-1])}, and {names[-1]}"

    texts = [" ".join(word if isinstance(word, str) else mention(word) for word in words) for words in sentences]
    return [_ADDED_SPACE.sub("", text) for text in texts]


def _boxes(row: RawRow) -> dict[int, str]:
    path = Path(row.medium(row["metadata_fn"]))
    if not path.is_file():
        # The box files come with the images. Scoring needs neither, and a run stops at the missing image.
        if not Path(row.medium(row["img_fn"])).exists():
            return {}
        raise InputError(f"its box file '{path}' is missing. Unpack it with the images.")
    boxes = _read_boxes(row.table, path)
    if len(boxes) != len(as_list(row["objects"])):
        raise InputError(f"'{path}' does not have one box for each of its objects.")
    return {index: f" {box}" for index, box in enumerate(boxes)}


# An image's questions follow each other. `table` is in the key so that another load reads the file afresh.
@functools.lru_cache(maxsize=1)
def _read_boxes(table: ReleaseFile, path: Path) -> list[list[float]]:
    with blaming_input(f"its box file '{path}' is not valid JSON"):
        metadata = json.loads(path.read_bytes())
    sizes = [metadata["width"], metadata["height"]] * 2
    return [[round(edge / size, 4) for edge, size in zip(box[:4], sizes, strict=True)] for box in metadata["boxes"]]
