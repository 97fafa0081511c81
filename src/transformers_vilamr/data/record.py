"""The record: the one form of an example that training and generation take."""

import difflib
import functools
import os
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image

from ..media import MediaSource
from .chats import chat_to_fields, is_chat

LETTERS = string.ascii_uppercase
UNDERSTANDING, REASONING = POOLS = ("understanding", "reasoning")

_ALIASES = {"image": "images", "audio": "audios", "options": "choices"}
_MEDIA_FILE = re.compile(
    r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic|wav|flac|mp3|ogg|m4a|mp4|webm|mov)$", re.IGNORECASE
)
# Fields whose misspelling would change the result without any error.
_EASILY_LOST = ("question", "images", "choices", "answer", "rationale", "description", "pool")


class Turn(TypedDict):
    role: str
    content: str
    trained: bool


class Record(TypedDict):
    id: str
    images: list[MediaSource]
    audios: list[MediaSource]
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
    description: str | None
    pool: str | None
    source: str | None
    tags: dict[str, str]


def row_name(position: int, row_id: object = None) -> str:
    """How an error names a row. People count from 1."""
    name = f"Row {position + 1}"
    return name if row_id in (None, _default_id(position)) else f"{name} (id '{row_id}')"


def to_record(row: Any, position: int, root: Path | None = None) -> Record:
    """Check a user's row and fill in what it leaves out. Relative paths start at `root`."""
    if not isinstance(row, Mapping):
        raise ValueError(f"{row_name(position)} is a {type(row).__name__}, but must be an object with named fields.")
    try:
        fields = _with_our_names(row)
        return _to_record(chat_to_fields(fields) if is_chat(fields) else fields, position, root)
    except ValueError as error:
        raise ValueError(f"{row_name(position, row.get('id'))}: {error}") from None


def _default_id(position: int) -> str:
    return f"row-{position + 1}"


def _with_our_names(row: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for column, value in row.items():
        # pandas writes a missing value as NaN.
        if value is None or (isinstance(value, float) and value != value):
            continue
        name = _field_name(column)
        if name in fields:
            raise ValueError(f"it gives `{name}` twice, the second time as `{column}`. Keep one.")
        fields[name] = value
    if fields.get("video") or fields.get("videos"):
        raise ValueError("it has a video, which a record cannot hold. Give some of its frames as `images`.")
    for column in fields.keys() - Record.__annotations__.keys():
        if (meant := _misspelt_field(column)) and meant not in fields:
            raise ValueError(f"`{column}` is not a field. Rename it to `{meant}`, or remove it.")
        if "images" not in fields and "audios" not in fields and _looks_like_media(fields[column]):
            raise ValueError(f"`{column}` holds media, which would be left out. Rename it to `images` or `audios`.")
    return fields


@functools.lru_cache(maxsize=1024)
def _field_name(column: str) -> str:
    name = str(column).strip().lower()
    return _ALIASES.get(name, name)


@functools.lru_cache(maxsize=1024)
def _misspelt_field(column: str) -> str | None:
    return next(iter(difflib.get_close_matches(column, _EASILY_LOST, n=1, cutoff=0.85)), None)


def _looks_like_media(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _looks_like_media(value[0])
    if isinstance(value, str | os.PathLike):
        return bool(_MEDIA_FILE.search(str(value)))
    return isinstance(value, Image.Image) or (isinstance(value, dict) and value.keys() == {"bytes", "path"})


def _to_record(fields: dict[str, Any], position: int, root: Path | None) -> Record:
    def text(name: str) -> str | None:
        return _text(fields[name], name) if name in fields else None

    def texts(name: str) -> list[str]:
        values = fields.get(name, [])
        if not isinstance(values, list | tuple):
            raise ValueError(f"`{name}` must be a list, but is {values!r:.60}.")
        return [_text(value, name) for value in values]

    choices = texts("choices")
    if len(choices) > len(LETTERS):
        raise ValueError(f"it has {len(choices)} choices, but there are only {len(LETTERS)} letters.")
    record = Record(
        id=text("id") or _default_id(position),
        images=_media(fields.get("images"), root),
        audios=_media(fields.get("audios"), root),
        question=text("question") or "",
        context=text("context") or None,
        system=text("system") or None,
        instruction=text("instruction"),
        history=_history(fields.get("history", [])),
        image_marks=texts("image_marks"),
        choices=choices,
        answer=_answer(fields["answer"], choices) if "answer" in fields else None,
        accepted=texts("accepted"),
        rationale=text("rationale") or None,
        description=text("description") or None,
        pool=(text("pool") or "").strip().lower() or None,
        source=text("source"),
        tags=_tags(fields.get("tags", {})),
    )
    if record["pool"] not in (None, *POOLS):
        raise ValueError(f"its `pool` is '{record['pool']}', but must be '{UNDERSTANDING}' or '{REASONING}'.")
    marks = record["image_marks"]
    if marks and not len(marks) == len(set(marks) - {""}) == len(record["images"]):
        raise ValueError(f"`image_marks` needs a different string for each of its {len(record['images'])} images.")
    return record


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"`{name}` must hold text, but has {value!r:.60}.")
    return str(value)


def _media(sources: Any, root: Path | None) -> list[MediaSource]:
    if not isinstance(sources, list | tuple):
        sources = [] if sources is None or (isinstance(sources, str) and not sources) else [sources]
    return [_medium(source, root) for source in sources]


def _medium(source: Any, root: Path | None) -> MediaSource:
    if isinstance(source, dict) and "array" not in source:
        source = source.get("path") if source.get("bytes") is None else source["bytes"]
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        # Plain strings, since `Path` objects would dominate the time to read a large file.
        return path if root is None or "://" in path else os.path.join(root, os.path.expanduser(path))  # noqa: PTH111, PTH118
    if not isinstance(source, bytes | dict | Image.Image | np.ndarray):
        raise ValueError(f"an image or clip must be a path, bytes or decoded media, but one is {source!r:.60}.")
    return source


def _history(turns: Any) -> list[Turn]:
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise ValueError("`history` must be a list of turns, each with a `role` and a `content`.")
    if [turn.get("role") for turn in turns] != ["user", "assistant"] * (len(turns) // 2):
        raise ValueError("its turns must alternate, starting with 'user' and ending with 'assistant'.")
    return [
        Turn(role=turn["role"], content=_text(turn.get("content"), "history"), trained=turn.get("trained") is not False)
        for turn in turns
    ]


def _answer(value: Any, choices: list[str]) -> str | None:
    answer = _text(value, "answer")
    if not answer.strip():
        return None
    if not choices:
        return answer
    answer, letters = answer.strip(), list(LETTERS[: len(choices)])
    if answer in letters:
        return answer
    meant = {letter for letter, choice in zip(letters, choices, strict=True) if choice.strip() == answer}
    meant = meant or {
        letter
        for letter, choice in zip(letters, choices, strict=True)
        if answer.casefold() in (choice.strip().casefold(), letter.casefold())
    }
    if type(value) is int and 0 <= value <= len(choices):
        raise ValueError(f"its `answer` is the number {value}, which could count from 0 or from 1. Give the letter.")
    if len(meant) != 1:
        problem = "fits several choices" if meant else "is neither a choice's letter nor its text"
        raise ValueError(f"its `answer` '{answer:.60}' {problem}. Give a letter from A to {letters[-1]}.")
    return meant.pop()


def _tags(tags: Any) -> dict[str, str]:
    if not isinstance(tags, Mapping):
        raise ValueError('`tags` must map names to values, as in {"topic": "geometry"}.')
    return {name: _text(value, "tags") for name, value in tags.items() if value is not None}
