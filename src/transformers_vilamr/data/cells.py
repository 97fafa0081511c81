"""A field's value, from what people put into a cell."""

import ast
import base64
import contextlib
import datetime
import json
import math
import numbers
import os
import re
import string
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError
from ..media import MediaSource, without_pages
from .limits import MAX_CHARACTERS, MAX_MEDIA_PER_ROW
from .tables.json_files import TypedFloat

LETTERS = string.ascii_uppercase
# The names under which `answer` says what a bare number or letter in it means.
ANSWER_AS_TEXT, ANSWER_AS_LETTER = "answer_as_text", "answer_as_letter"
FIRST_INDEXES = {"answer_from_0": 0, "answer_from_1": 1}
SCALARS = (str, numbers.Number, np.bool_, datetime.date, datetime.time)

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_NUMPY_LIST = re.compile(rf"\[(?:\s*+(?:{_QUOTED.pattern}))++\s*+\]")
# \alpha, \beta, \frac and \vec, read as escapes.
_LOST_LATEX = re.compile(r"(?<!\\)(?:\\\\)*+\\[abfv]")
# Group 1 is a raw string or a valid escape.
_BACKSLASH = re.compile(rf"""(\b[rR](?:{_QUOTED.pattern})|\\[\\'"\nabfnrtvxuUN0-7])|\\""")
# A data URL, or the base64 of a JPEG, PNG, GIF, WebP, WAV or PDF file. No path is that long without a dot.
_INLINE_FILE = re.compile(r"data:[\w/+.;=-]*;base64,|(?=(?:/9j/|iVBORw0K|R0lGOD|UklGR|JVBERi0)[^.]{60,}+\Z)")
_LABELLED = re.compile(r"\(?([a-z])(?:[.):]\s*(.*))?", re.DOTALL)


def to_text(value: Any, name: str) -> str:
    """With its accents composed, as tokenizers know them. macOS stores them apart."""
    return unicodedata.normalize("NFC", to_exact_text(value, name))


def to_exact_text(value: Any, name: str) -> str:
    if not isinstance(value, SCALARS):
        raise InputError(f"`{name}` must hold text, but has {value!r:.60}.")
    text = str(value)
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"`{name}` holds half a character, {text[error.start]!r}. Remove it.") from None
    return text


def to_texts(values: Any, name: str) -> list[str]:
    values = parse_typed(values, name)
    if not isinstance(values, (list, tuple, np.ndarray)):
        raise InputError(f'`{name}` must be a list, such as ["a cat", "a dog"], but is {values!r:.60}.')
    if any(isinstance(value, float) and math.isnan(value) for value in values):
        raise InputError(f"`{name}` has a missing value, NaN. Fill it in, or leave it out.")
    return [to_text(value, name) for value in values]


def parse_typed(value: Any, name: str) -> Any:
    """The list or object that a cell spells out in brackets. Anything else is left as it is."""
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"`{name}` has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")
    if _LOST_LATEX.search(text):
        raise InputError(f"`{name}` has a backslash that would be lost, as in \\frac. In a list, write it twice.")
    if (parsed := parse_literal(text)) is None:
        raise InputError(
            f'`{name}` cannot be read from {value!r:.60}. Put each text in straight quotes, as in ["a cat", "a dog"].'
        )
    return parsed


def parse_literal(text: str) -> Any:
    """The value that `text` spells out, as JSON, Python or NumPy writes it, or None."""
    if _NUMPY_LIST.fullmatch(text):  # It has no commas, so Python would join its items.
        text = f"[{', '.join(_QUOTED.findall(text))}]"
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=TypedFloat)
    try:
        # Python keeps a backslash that escapes nothing, but warns of it unless it is doubled.
        return ast.literal_eval(_BACKSLASH.sub(lambda match: match[1] or r"\\", text))
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None


def to_media(sources: Any, name: str, root: str | None) -> list[MediaSource]:
    sources = parse_typed(sources, name)
    if isinstance(sources, np.ndarray) and sources.dtype.kind in "OU":  # A list, as pandas holds it.
        sources = sources.tolist()
    if not isinstance(sources, (list, tuple)):
        sources = [sources]
    if len(sources) > MAX_MEDIA_PER_ROW:
        raise InputError(f"it has {len(sources):,} `{name}`, and the limit is {MAX_MEDIA_PER_ROW}. Split the row.")
    return [_medium(source, name, root) for source in sources]


def is_inline_file(value: Any) -> bool:
    return isinstance(value, str) and _INLINE_FILE.match(value) is not None


def inline_file(value: Any) -> bytes | None:
    """The file that a data URL or bare base64 spells out, or None for any other value."""
    if not is_inline_file(value):
        return None
    try:
        return base64.b64decode("".join(value.rpartition(",")[2].split()), validate=True)
    except ValueError:
        raise InputError(
            "its inline file is not valid base64. A spreadsheet cuts long cells: use the original table."
        ) from None


def _medium(source: Any, name: str, root: str | None) -> MediaSource:
    source = inline_file(source) or source
    if isinstance(source, dict) and "array" not in source:
        source = source.get("path") if source.get("bytes") is None else source["bytes"]
    if isinstance(source, (str, os.PathLike)):
        path = to_exact_text(os.fspath(source), name)
        return path if root is None or "://" in path else _located(path, root)
    if not isinstance(source, bytes | dict | Image.Image | np.ndarray):
        raise InputError(f"each of `{name}` must be a path, bytes or decoded media, but one is {source!r:.60}.")
    return source


def _located(path: str, root: str) -> str:
    """With plain strings, since `Path` objects would dominate the time to read a large file."""
    located = os.path.join(root, os.path.expanduser(path))  # noqa: PTH111, PTH118
    is_from_windows = "\\" in path and not os.path.exists(without_pages(located))  # noqa: PTH110
    return located.replace("\\", os.sep) if is_from_windows else located


def to_tags(tags: Any, name: str) -> dict[str, str]:
    tags = parse_typed(tags, name)
    if not isinstance(tags, Mapping):  # Keywords, as in "pets, cats", are a column like any other.
        keywords = to_text(tags, name) if isinstance(tags, SCALARS) else ", ".join(to_texts(tags, name))
        return {name: keywords} if keywords else {}
    return {to_text(tag, name): to_text(value, name) for tag, value in tags.items() if value is not None}


def to_answer(value: Any, name: str, choices: list[str], is_sheet: bool) -> str | None:
    """With choices it is the letter. `name` is `answer`, or one of the names that say what it means."""
    answer = to_text(_json_text(value) if isinstance(value, Mapping) else value, "answer")
    if not answer.strip():
        return None
    if not choices and name in FIRST_INDEXES:
        raise InputError("its `answer` counts choices, but it has none.")
    if not choices:
        return answer
    answer, letters = answer.strip(), list(LETTERS[: len(choices)])
    if name in FIRST_INDEXES:
        if letter := _by_number(letters, FIRST_INDEXES[name]).get(answer.removesuffix(".0")):
            return letter
        raise InputError(f"its `answer` '{answer:.60}' is no number of a choice, counting from {FIRST_INDEXES[name]}.")
    if name == ANSWER_AS_LETTER and answer.upper() in letters:
        return answer.upper()
    # A record holds the capital, whatever its choices say. In a sheet it may as well have been typed as one's text.
    if name != ANSWER_AS_TEXT and answer in letters and not (is_sheet and answer in choices):
        return answer

    meant = _named_choices(answer, dict(zip(letters, choices, strict=True)), by_letter=name != ANSWER_AS_TEXT)
    # Quotes make a number text. A sheet has none.
    if name != ANSWER_AS_TEXT and (is_sheet or not isinstance(value, str)):
        counted = {_by_number(letters, first).get(answer) for first in FIRST_INDEXES.values()}
        if counted - meant - {None}:
            raise InputError(
                "its `answer` is a number, which could count from 0 or from 1"
                f"{', or be the text of a choice' if meant else ''}. Give the letter, or say which by mapping the "
                f"column to `{'`, `'.join(FIRST_INDEXES)}` or `{ANSWER_AS_TEXT}`, as in --column answer_from_0=NAME."
            )
    if len(meant) > 1 and name != ANSWER_AS_TEXT and answer.upper() in letters:
        raise InputError(
            f"its `answer` '{answer}' is one choice's letter and another's text. Say which by mapping the column to "
            f"`{ANSWER_AS_LETTER}` or `{ANSWER_AS_TEXT}`, as in --column {ANSWER_AS_LETTER}=NAME."
        )
    if len(meant) != 1:
        problem = "fits several choices" if meant else "is neither a choice's letter nor its text"
        raise InputError(f"its `answer` '{answer:.60}' {problem}. Give a letter from A to {letters[-1]}.")
    return meant.pop()


def _json_text(answer: Mapping[str, Any]) -> str:
    try:
        return json.dumps(answer, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"its `answer` is an object that JSON cannot hold: {error}. Correct it.") from None


def _by_number(letters: list[str], first: int) -> dict[str, str]:
    return {str(number): letter for number, letter in enumerate(letters, first)}


def _named_choices(answer: str, choices: dict[str, str], by_letter: bool) -> set[str]:
    """By their very text, or else loosely: "b", "(B)", "B. a dog" or "A Dog"."""
    if exact := {letter for letter, choice in choices.items() if choice.strip() == answer}:
        return exact | {answer.upper()} if by_letter and answer.upper() in choices else exact
    answer, loose = loosely(answer), {letter: loosely(choice) for letter, choice in choices.items()}
    meant = {letter for letter, choice in loose.items() if choice == answer}
    label = _LABELLED.fullmatch(answer) if by_letter else None
    if label and (letter := label[1].upper()) in loose and label[2] in (None, "", loose[letter]):
        meant.add(letter)
    return meant


def loosely(text: str) -> str:
    return " ".join(text.casefold().replace("\u2019", "'").split()).removesuffix(".")
