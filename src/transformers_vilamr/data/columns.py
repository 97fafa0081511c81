"""Which field of the record each of a user's columns fills."""

import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from PIL import Image

from ..errors import FieldError, InputError
from .cells import ANSWER_AS_LETTER, ANSWER_AS_TEXT, FIRST_INDEXES, LETTERS, is_inline_file
from .chats import CHAT_COLUMNS, check_other_columns, gather_exchange, is_empty
from .tables.table import plain_name

ANSWER_FIELDS = ("answer", ANSWER_AS_TEXT, ANSWER_AS_LETTER, *FIRST_INDEXES)
FIELDS = (
    *("id", "images", "audios", "question", "context", "system", "instruction", "history", "image_marks", "choices"),
    *("accepted", "rationale", "reasoning_content", "description", "pool", "source", "tags"),
    *ANSWER_FIELDS,
    *CHAT_COLUMNS,
)
_ALIASES = {"image": "images", "audio": "audios", "options": "choices", "system_prompt": "system"}
# The fields that hold a list, whose items may each have a column.
_LISTS = ("images", "audios", "choices", "accepted")
_MEDIA_COLUMN = re.compile(r"(image|audio)_?([0-9]{1,3})")
_OPTION_COLUMN = re.compile(
    r"(?:opt|option|choice|answer)_?([0-9]{1,2})[.):]?|(?:(?:opt|option|choice)_?|answer_)?\(?([a-z])[.):]?"
)
_MEDIA_FILE = re.compile(
    r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic|pdf|wav|flac|mp3|ogg|m4a|mp4|webm|mov)(\?|#page=|['\"]?]?$)",
    re.IGNORECASE,
)
# Fields whose misspelling would change the result without any error.
_EASILY_LOST = {name: name for name in ("question", "images", "choices", "answer", "rationale", "description", "pool")}
_EASILY_LOST |= {"options": "choices"}

ColumnMap = Mapping[str, str | Sequence[str]]
# Pairs of a column's plain name and its field.
Mapped = tuple[tuple[str, str], ...]


def check_mapping(columns: ColumnMap | None) -> Mapped:
    """The user's `columns` in a form that can be hashed. An unknown field is an error."""
    if not isinstance(columns, Mapping | None):
        raise InputError('`columns` must map fields to your columns, as in {"question": "Frage"}.')
    pairs = []
    for name, given in (columns or {}).items():
        field = _ALIASES.get(plain_name(name), plain_name(name))
        if field not in FIELDS:
            [nearest] = difflib.get_close_matches(field, FIELDS, n=1, cutoff=0)
            raise InputError(
                f"`{name}` is not a field. Did you mean `{nearest}`? The field comes first, then its column."
            )
        pairs += [(plain_name(column), field) for column in (given if isinstance(given, list | tuple) else [given])]
    return tuple(pairs)


@dataclasses.dataclass
class _Layout:
    whole: list[tuple[Hashable, str]]  # Columns, with the field that each fills.
    items: dict[str, list[Hashable]]  # For a list, the column of each item. None where one is skipped.
    others: list[tuple[Hashable, str]]  # Columns, with their names as tags.
    chosen_tags: list[tuple[Hashable, str]]  # The same, for the columns that the user mapped to `tags`.
    has_images_column: bool = False  # Under that very name.


@functools.lru_cache(maxsize=1024)
def _layout(columns: tuple[Hashable, ...], mapped: Mapped) -> _Layout:
    layout, names = _Layout([], {}, [], []), {column: plain_name(column) for column in columns}
    layout.has_images_column = "images" in names.values()
    by_name, mapped_fields = {name: column for column, name in names.items()}, [field for _, field in mapped]
    for name, field in mapped:
        if field in _LISTS and mapped_fields.count(field) > 1:
            layout.items.setdefault(field, []).append(by_name.get(name))
        elif name in by_name and field == "tags":
            layout.chosen_tags.append((by_name[name], name))
        elif name in by_name:
            layout.whole.append((by_name[name], field))

    taken = {*mapped_fields, *(ANSWER_FIELDS if set(mapped_fields) & set(ANSWER_FIELDS) else ())} - {"tags"}
    free = {column: name for column, name in names.items() if name not in dict(mapped)}
    layout.items |= {field: items for field, items in _numbered_columns(free).items() if field not in taken}
    for column, name in free.items():
        if (field := _ALIASES.get(name, name)) in FIELDS and field not in taken:
            layout.whole.append((column, field))
        elif not any(column in items for items in layout.items.values()):
            layout.others.append((column, name))
    return layout


def _numbered_columns(names: dict[Hashable, str]) -> dict[str, list[Hashable]]:
    """A, B, C or option_1, option_2, and image_1, image_2."""
    media: dict[str, dict[int, Hashable]] = {}
    letters, numbers = {}, {}
    for column, name in names.items():
        if match := _MEDIA_COLUMN.fullmatch(name):
            media.setdefault(_ALIASES[match[1]], {})[int(match[2])] = column
        elif (match := _OPTION_COLUMN.fullmatch(name)) and match[1]:
            numbers[int(match[1])] = column
        elif match:
            letters[LETTERS.index(match[2].upper())] = column
    lists = {field: [column for _, column in sorted(found.items())] for field, found in media.items()}
    first = 0 if 0 in numbers else 1
    options = letters if len(letters) > len(numbers) else {number - first: numbers[number] for number in numbers}
    # One missing letter is a gap, which is reported. X and Y, or Q and A, are other columns.
    count = next(place for place in range(len(options) * 2 + 1) if not {place, place + 1} & options.keys())
    if sum(place in options for place in range(count)) > 1:
        lists["choices"] = [options.get(place) for place in range(count)]
    return lists


def to_fields(
    row: Mapping[Any, Any], mapped: Mapped, is_sheet: bool, problems: list[ValueError]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The row's values under the names of their fields, and those of its other columns."""
    layout, fields = _layout(tuple(row), mapped), {}
    for column, field in layout.whole:
        value = row[column]
        # An `instruction` of "" means "add nothing", except in a sheet, which cannot tell it from an absent one.
        if _is_missing(value) and (is_sheet or field != "instruction" or value != ""):
            continue
        if field in fields:
            problems.append(FieldError(f"it gives `{field}` twice, the second time as `{column}`. Keep one.", field))
        fields[field] = value
    for field, columns in layout.items.items():
        _add_items(fields, field, [row.get(column) for column in columns], problems)
    others = {name: row[column] for column, name in layout.others if not _is_missing(row[column])}
    if "question" not in fields:
        _read_as_chat(fields, others, layout, problems)
    if others:
        _check_nothing_is_lost(others, fields, mapped, problems)
    return fields, others | {name: row[column] for column, name in layout.chosen_tags if not _is_missing(row[column])}


def _read_as_chat(fields: dict[str, Any], others: dict[str, Any], layout: _Layout, problems: list[ValueError]) -> None:
    # LLaVA names its column `image`, and moves the marks. LLaMA-Factory and ms-swift name it `images`, and do not.
    has_images = layout.has_images_column and not is_empty(fields.get("images", []))
    if has_images and "conversations" in fields and "messages" not in fields:
        fields["messages"] = fields.pop("conversations")
    try:
        gather_exchange(fields, others, has_answer=not fields.keys().isdisjoint(ANSWER_FIELDS))
        check_other_columns(fields, others)
    except InputError as error:
        problems.append(error)


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN.


def _add_items(fields: dict[str, Any], field: str, values: list[Any], problems: list[ValueError]) -> None:
    items = [value for value in values if not _is_missing(value)]
    if not items:
        return
    if field != "choices":
        first = fields.get(field, [])
        fields[field] = [*(first if isinstance(first, list) else [first]), *items]
    elif field in fields:
        problems.append(FieldError("it gives `choices` twice, as a list and as columns. Keep one.", field))
    else:
        fields[field] = items
        if (gap := next((place for place in range(len(items)) if _is_missing(values[place])), None)) is not None:
            message = f"number {gap + 1} of its `choices` is empty, but a later one is not. Fill it, or move them up."
            problems.append(FieldError(message, field))


def _check_nothing_is_lost(
    others: dict[str, Any], fields: dict[str, Any], mapped: Mapped, problems: list[ValueError]
) -> None:
    for name, value in others.items():
        if name in ("video", "videos") and (not isinstance(value, list) or value) and not _is_a_name(value, fields):
            message = "it has a video, which a record cannot hold. Give some of its frames as `images`."
            problems.append(FieldError(message, "images"))
        elif any(_ALIASES.get(name, name) == field for _, field in mapped):  # The user chose another in its place.
            continue
        elif (meant := _misspelt_field(name)) and meant not in fields:
            message = f"`{name}` is not a field. Rename it to `{meant}`, or map it to that or to `tags`."
            problems.append(FieldError(message, meant))
        elif "images" not in fields and "audios" not in fields and _looks_like_media(value):
            message = f"`{name}` holds media, which would be left out. Map it to `images` or `audios`, or to `tags`"
            message += f", as in --column images={name}."
            problems.append(FieldError(message, "images"))
        elif isinstance(value, list) and "choices" not in fields and _answer_points_into(value, fields):
            message = f"its `answer` is a letter, but it has no `choices`. Map `{name}` to that, or to `tags`."
            problems.append(FieldError(message, "choices"))


def _answer_points_into(values: list[Any], fields: dict[str, Any]) -> bool:
    answer = fields.get("answer")
    is_letter = isinstance(answer, str) and len(answer) == 1 and answer in LETTERS[: len(values)]
    return is_letter and len(values) > 1 and all(isinstance(value, str) for value in values)


def _is_a_name(video: Any, fields: dict[str, Any]) -> bool:
    """Whether it only names the video that the row's frames come from, which makes a good tag to split by."""
    return "images" in fields and isinstance(video, str | int) and not _looks_like_media(video)


@functools.lru_cache(maxsize=1024)
def _misspelt_field(column: str) -> str | None:
    nearest = difflib.get_close_matches(column[:100], _EASILY_LOST, n=1, cutoff=0.85)
    # `question_id` is near `question`, but is no misspelling of it.
    return _EASILY_LOST[nearest[0]] if nearest and not column.endswith("_id") else None


def _looks_like_media(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, (str, os.PathLike)):
        return is_inline_file(value) or bool(_MEDIA_FILE.search(str(value)))
    return isinstance(value, Image.Image | bytes) or (isinstance(value, dict) and value.keys() == {"bytes", "path"})
