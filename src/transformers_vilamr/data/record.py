"""The record: the one form of an example that training and generation take."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from ..errors import FieldError, InputError, default_id, row_name
from ..media import MediaSource, Medium, inspect, pages_of
from .cells import LETTERS, SCALARS, parse_typed, to_answer, to_exact_text, to_media, to_tags, to_text, to_texts
from .chats import CHAT_COLUMNS, chat_to_fields, history_messages, is_chat
from .columns import ANSWER_FIELDS, Mapped, to_fields
from .limits import MAX_CHARACTERS, MAX_MEDIA_PER_ROW
from .tables.table import UnreadableRow
from .turns import read_turn

UNDERSTANDING, REASONING = POOLS = ("understanding", "reasoning")
# The tag of a benchmark's row whose published answer is none of its options. No reply to it can be right.
BROKEN_ANSWER = "broken_answer"

_TEXT_FIELDS = (
    *("id", "question", "context", "system", "instruction", "answer", "rationale", "reasoning_content"),
    *("description", "source"),
)


class Turn(TypedDict):
    role: str
    content: str
    trained: bool
    reasoning_content: str | None


class Record(TypedDict):
    id: str
    images: list[MediaSource | Medium]
    audios: list[MediaSource | Medium]
    question: str
    context: str | None
    system: str | None
    instruction: str | None
    history: list[Turn]
    image_marks: list[str]
    choices: list[str]
    answer: str | None
    accepted: list[str]
    rationale: str | None
    reasoning_content: str | None  # A thinking model's thoughts before the last reply.
    description: str | None
    pool: str | None
    source: str | None
    tags: dict[str, str]


def has_media(record: Record) -> bool:
    return bool(record["images"] or record["audios"])


def record_media(record: Record) -> list[Medium]:
    """Its images, and then its clips. For a row of `CheckedRecords` this reads no file."""
    return [inspect("image", one) for one in record["images"]] + [inspect("audio", one) for one in record["audios"]]


def has_question(record: Record) -> bool:
    """A chat, whose instruction is empty and not None, may also ask by showing an image without a word."""
    return bool(record["question"].strip()) or (has_media(record) and record["instruction"] is not None)


def is_caption(record: Record) -> bool:
    """Whether it has a description and no reply to a question."""
    return bool(record["description"]) and record["answer"] is None and record["rationale"] is None


def history_for_digest(record: Record) -> list[dict[str, Any]]:
    """The earlier turns without their empty fields, so that a field that is added leaves stored digests valid."""
    return [{name: value for name, value in turn.items() if value is not None} for turn in record["history"]]


def to_record(row: Any, position: int, root: str | os.PathLike[str] | None = None) -> Record:
    """Check a user's row and fill in what it leaves out. Relative paths start at `root`."""
    record, problems, _ = read_record(row, position, None if root is None else os.fspath(root))
    if not problems:
        try:
            spread_pages(record)
        except InputError as error:
            problems.append(InputError(f"in `images`, {error}"))
    if problems:
        raise InputError(f"{row_name(position, record['id'])}: {problems[0]}")
    return record


def spread_pages(record: Record, fetch: Callable[[str], bytes] | None = None) -> None:
    """Put each document's pages in its place. If it has a mark, each page gets one, and stands where it stood."""
    images: list[Any] = []
    counts = []
    for source in record["images"]:
        images += (pages := pages_of(source, fetch))  # type: ignore[arg-type]
        counts.append(len(pages))
        if len(images) > MAX_MEDIA_PER_ROW:
            raise InputError(f"the pages are more than the limit of {MAX_MEDIA_PER_ROW} images. Choose some by #page=.")
    record["images"] = images
    if len(images) == len(counts) or len(record["image_marks"]) != len(counts):
        return
    marks = {
        mark: [f"{mark}({number}/{count})" for number in range(1, count + 1)] if count > 1 else [mark]
        for mark, count in zip(record["image_marks"], counts, strict=True)
    }
    any_mark = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))

    def respelt(text: str) -> str:
        return any_mark.sub(lambda found: "".join(marks[found[0]]), text)

    record["image_marks"] = [mark for its_marks in marks.values() for mark in its_marks]
    record["question"], record["choices"] = respelt(record["question"]), list(map(respelt, record["choices"]))
    for field in ("context", "instruction"):
        record[field] = (text := record[field]) and respelt(text)
    for turn in record["history"]:
        turn["content"] = respelt(turn["content"]) if turn["role"] == "user" else turn["content"]


def read_record(
    row: Any, position: int, root: str | None, mapped: Mapped = (), is_sheet: bool = False
) -> tuple[Record, list[ValueError], bool]:
    """The record without its bad fields, what is wrong with them, and whether the row is a chat."""
    record = _empty_record(default_id(position))
    if not isinstance(row, (dict, Mapping)):
        wrong_type = f"it is a {type(row).__name__}, but must be an object with named fields."
        return record, [InputError(row.reason if isinstance(row, UnreadableRow) else wrong_type)], False
    problems: list[ValueError] = []
    fields, others = to_fields(row, mapped, is_sheet, problems)
    if was_chat := is_chat(fields):
        try:
            fields = chat_to_fields(fields)
        except InputError as error:
            problems.append(InputError(str(error)))
            fields = {name: value for name, value in fields.items() if name == "id"}

    for name, value in fields.items():
        try:
            if name in _READERS:
                record[name] = _READERS[name](value, name)  # type: ignore[literal-required]
            elif name in ("images", "audios"):
                record[name] = to_media(value, name, root)  # type: ignore[literal-required]
            elif name in CHAT_COLUMNS and not was_chat:  # Beside a `question`, they are columns like any other.
                others[name] = value
        except InputError as error:
            problems.append(FieldError(str(error), name))
    _add_answer(record, fields, is_sheet, problems)
    if others:
        _add_tags(record, others, problems)
    marks, count = record["image_marks"], len(record["images"])
    if marks and not problems and not len(marks) == len(set(marks) - {""}) == count:
        problems.append(FieldError(f"`image_marks` needs a different string for each image ({count}).", "images"))
    if (length := _count_characters(record)) > MAX_CHARACTERS:
        longest = max(_READERS.keys() - {"pool"} | {"answer"}, key=lambda name: len(str(record[name])))  # type: ignore[literal-required]
        message = f"it has {length:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten its `{longest}`."
        return _empty_record(record["id"][:100]), [*problems, InputError(message)], was_chat
    return record, problems, was_chat


def _empty_record(row_id: str) -> Record:
    return {
        "id": row_id,
        "images": [],
        "audios": [],
        "question": "",
        "context": None,
        "system": None,
        "instruction": None,
        "history": [],
        "image_marks": [],
        "choices": [],
        "answer": None,
        "accepted": [],
        "rationale": None,
        "reasoning_content": None,
        "description": None,
        "pool": None,
        "source": None,
        "tags": {},
    }


def _add_answer(record: Record, fields: dict[str, Any], is_sheet: bool, problems: list[ValueError]) -> None:
    names = [name for name in ANSWER_FIELDS if name in fields]
    try:
        if len(names) > 1:
            raise InputError(f"it gives `answer` twice, the second time as `{names[1]}`. Keep one.")
        if names:
            # Against choices that could not be read, any answer would seem wrong.
            is_lost = any(getattr(problem, "field", None) == "choices" for problem in problems)
            name, record["choices"] = ("answer", []) if is_lost else (names[0], record["choices"])
            record["answer"] = to_answer(fields[names[0]], name, record["choices"], is_sheet)
    except InputError as error:
        problems.append(FieldError(str(error), "answer"))


def _add_tags(record: Record, others: dict[str, Any], problems: list[ValueError]) -> None:
    try:
        labels = {name: value for name, value in others.items() if isinstance(value, SCALARS)}
        record["tags"] = to_tags(labels, "tags") | record["tags"]
    except InputError as error:
        problems.append(FieldError(str(error), "tags"))


def _count_characters(record: Record) -> int:
    texts = [record[name] for name in _TEXT_FIELDS]  # type: ignore[literal-required]
    texts += (*record["choices"], *record["accepted"], *record["image_marks"], *record["tags"].values())
    texts += (text for turn in record["history"] for text in (turn["content"], turn["reasoning_content"]))
    return sum(map(len, filter(None, texts)))


def _choices(values: Any, name: str) -> list[str]:
    values = parse_typed(values, name)
    if isinstance(values, dict):  # By letter. Arrow pads each row's with None.
        lettered = {str(key).strip().upper(): value for key, value in values.items() if value is not None}
        values = [lettered.get(letter) for letter in LETTERS[: len(lettered)]]
    choices = to_texts(values, name)
    if len(choices) > len(LETTERS):
        raise InputError(f"it has {len(choices)} `choices`, but there are only {len(LETTERS)} letters.")
    return choices


def _accepted(values: Any, name: str) -> list[str]:
    values = parse_typed(values, name)
    return to_texts([values] if isinstance(values, SCALARS) else values, name)


def _pool(value: Any, name: str) -> str | None:
    pool = to_text(value, name).strip().lower() or None
    if pool not in (None, *POOLS):
        raise InputError(f"its `pool` is '{pool:.60}', but must be '{UNDERSTANDING}' or '{REASONING}'.")
    return pool


def _history(history: Any, name: str) -> list[Turn]:
    turns = [read_turn(message) for message in history_messages(history)]
    if [turn.role for turn in turns] != ["user", "assistant"] * (len(turns) // 2):
        raise InputError("its turns must alternate, starting with 'user' and ending with 'assistant'.")
    if not all(isinstance(piece, str) for turn in turns for piece in turn.pieces):
        raise InputError("`history` holds only text. Give its media in `images`, and place them with `image_marks`.")
    return [
        Turn(
            role=turn.role,
            content=to_text(turn.text, name),
            trained=not turn.switched_off_by,
            reasoning_content=turn.reasoning and to_text(turn.reasoning, name),
        )
        for turn in turns
    ]


_READERS: dict[str, Callable[[Any, str], Any]] = {
    **{name: to_text for name in _TEXT_FIELDS if name != "answer"},
    "id": to_exact_text,
    "history": _history,
    "image_marks": to_texts,
    "choices": _choices,
    "accepted": _accepted,
    "pool": _pool,
    "tags": to_tags,
}
