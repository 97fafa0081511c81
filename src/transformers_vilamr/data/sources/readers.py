"""From each training source's raw row to a record's fields."""

import re

from ...errors import InputError
from ..benchmarks import documents
from ..benchmarks import readers as benchmark_readers
from ..benchmarks.cells import as_list, bare_question, letter_at, split_options
from ..benchmarks.rows import Excluded, Fields, RawRow
from ..cells import to_answer
from ..chats import chat_to_fields

_NO_RATIONALE = Excluded("without a rationale")
# A reply's reasoning, and the answer on its last line. The ViLaMR authors put "###" between them.
_REASONED_REPLY = re.compile(r"(?P<rationale>.*)\n[ \t]*answer:(?P<answer>[^\n]+)", re.DOTALL | re.IGNORECASE)


def read_aokvqa(row: RawRow) -> Fields | Excluded:
    choices = as_list(row["choices"])
    if row.get("correct_choice_idx") is None:
        return Excluded("without an answer")
    if not (rationale := "\n".join(as_list(row["rationales"])).strip()):
        return _NO_RATIONALE
    return {
        "id": row["question_id"],
        "images": [row.medium(row.get("image") or _coco_image(row["split"], row["image_id"]))],
        "question": row["question"],
        "choices": choices,
        "answer": letter_at(row["correct_choice_idx"], choices),
        "rationale": rationale,
    }


def read_gpt_vqa(row: RawRow) -> Fields | Excluded:
    """With the rules of its authors' own loader, which weed out failed generations."""
    choices, rationales = as_list(row["choices"]), row["rationales"]
    rationale = rationales if isinstance(rationales, str) else "\n".join(rationales)
    if not all(str(choice).strip() for choice in choices):
        return Excluded("with an empty choice")
    if isinstance(row["image_id"], str):
        return Excluded("whose image id is not a number")
    if "description" in rationale:
        return Excluded("whose rationale cites a description, not the image")
    if not (rationale := re.sub(r"\A\s*Explanations?:", "", rationale).strip()):
        return _NO_RATIONALE
    return {
        "images": [row.medium(_coco_image("train", row["image_id"]))],
        "question": row["question"],
        "choices": choices,
        "answer": letter_at(row["correct_choice_idx"], choices),
        "rationale": rationale,
        "tags": {"category": row.get("question_type")},
    }


def _coco_image(split: str, image_id: int | str) -> str:
    return f"{split}2017/{int(image_id):012}.jpg"


def read_scienceqa(row: RawRow) -> Fields | Excluded:
    fields = benchmark_readers.read_scienceqa(row, splits=("train", "val"))
    if isinstance(fields, Excluded):
        return fields
    rationale = "\n".join(text for part in ("lecture", "solution") if (text := (row[part] or "").strip()))
    return fields | {"rationale": rationale} if rationale else _NO_RATIONALE


def read_tabmwp(row: RawRow, open_questions: bool = False, descriptions: bool = False) -> Fields | Excluded:
    if not (row["choices"] or open_questions):
        return Excluded("without choices")
    if not (row["solution"] or "").strip():
        return _NO_RATIONALE
    read = documents.read_tabmwp if open_questions else documents.read_tabmwp_without_unit
    fields = read(row) | {"rationale": row["solution"]}
    if descriptions:
        fields["description"] = "\n".join(filter(None, [row["table_title"], row["table"]]))
    return fields


def read_llava(row: RawRow) -> Fields:
    """A chat, word for word. Its own ids are left out, since they number the images and not the rows."""
    images = [row.medium(row["image"])] if row.get("image") else []
    return chat_to_fields({"images": images, "conversations": as_list(row["conversations"])})


def read_geo170k(row: RawRow) -> Fields | Excluded:
    chat = read_llava(row)
    if chat["history"]:
        return chat
    stem, choices = split_options(chat["question"])
    if not (reasoned := _reasoned(chat.get("answer", ""), choices)):
        return Excluded("whose reply is not reasoning and then a readable answer")
    return {"images": chat["images"], "question": bare_question(stem), "choices": choices} | reasoned


def read_mcot_instruct(row: RawRow) -> Fields:
    """Rows in the released model's layout are taken apart. Any other is a finished chat, and is kept as one."""
    chat = read_llava(row)
    text, _, instruction = chat["question"].strip().rpartition("\n")
    stem, choices = split_options(text)
    if chat["history"] or "ANSWER" not in instruction or not choices:
        return chat
    if not (reasoned := _reasoned(chat.get("answer", ""), choices)):
        return chat
    context, question = stem.rsplit("\n\n", 1) if stem.startswith("Context: ") and "\n\n" in stem else ("", stem)
    fields = {"images": chat["images"], "context": context.removeprefix("Context: "), "question": question}
    return fields | {"choices": choices} | reasoned


def _reasoned(reply: str, choices: list[str]) -> Fields | None:
    if not (match := _REASONED_REPLY.fullmatch(reply.strip())):
        return None
    rationale = match["rationale"].strip().removesuffix("###").strip()
    try:
        answer = to_answer(match["answer"].strip(), "answer", choices, is_sheet=False)
    except InputError:
        return None
    return {"rationale": rationale, "answer": answer} if rationale and answer else None
