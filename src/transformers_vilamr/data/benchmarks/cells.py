"""The forms in which data sets hold options, answers and images."""

import base64
import re
from collections.abc import Sequence
from typing import Any

from ...errors import InputError, blaming_input
from ..cells import LETTERS, loosely, parse_literal
from .rows import Fields, RawRow

WHOLE_NUMBER = re.compile(r"\s*(\d{1,64})(?:\.0)?\s*")
_NO_OPTION = "(none of its options)"
# Opens a line with "A. ", "A:", "A) " or "(A) ".
_LINE_LABEL = r"^[ \t]*\(?{}[.:)]"


def as_list(value: Any) -> list[Any]:
    """A list, or the list that a string spells out."""
    items = parse_literal(value.strip()) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise InputError(f"{value!r:.60} is not a list.")
    return items


def as_index(value: Any) -> int:
    if not (match := WHOLE_NUMBER.fullmatch(str(value))):
        raise InputError(f"{value!r:.60} is not an index.")
    return int(match[1])


def item_at[Item](index: Any, items: Sequence[Item]) -> Item:
    if as_index(index) >= len(items):
        raise InputError(f"its answer is {index}, but must be an index from 0 to {len(items) - 1}.")
    return items[as_index(index)]


def letter_at(index: Any, choices: Sequence[Any]) -> str:
    return LETTERS[as_index(index)] if as_index(index) < min(len(choices), len(LETTERS)) else _NO_OPTION


def letter_of(answer: Any, choices: Sequence[str]) -> str:
    """For data sets that give the right option's text, which may itself look like a letter or an index."""
    if str(answer) in choices:
        return letter_at(choices.index(str(answer)), choices)
    alike = [index for index, choice in enumerate(choices) if loosely(choice) == loosely(str(answer))]
    return letter_at(alike[0], choices) if len(alike) == 1 else _NO_OPTION


def has_broken_answer(fields: Fields) -> bool:
    """Whether the row has options, and its published answer points at none of them."""
    answer, choices = fields.get("answer"), fields.get("choices")
    is_past_the_end = choices and answer in tuple(LETTERS[len(choices) :]) and answer not in choices
    return answer == _NO_OPTION or bool(is_past_the_end)


def text_of(cell: Any) -> str | None:
    """None for what pandas leaves of a missing value. "None" and "NA" are real options."""
    return None if cell is None or str(cell).strip() in ("", "nan") else str(cell)


def without_padding(options: Sequence[Any], answer: str | None) -> list[str]:
    """Drop missing options from the end. Others keep their letters, and "nan" can be the right one."""
    count = len(options)
    while count and text_of(options[count - 1]) is None and LETTERS[count - 1] != answer:
        count -= 1
    return ["" if option is None else str(option) for option in options[:count]]


def split_options(text: str, label: str = _LINE_LABEL, letters: str = LETTERS) -> tuple[str, list[str]]:
    """The stem and the options that end a text. `label` is a pattern with `{}` for the letter."""

    def pattern(letter: str) -> re.Pattern[str]:
        return re.compile(label.format(letter), re.MULTILINE)

    # From the end, since a stem may have lettered points of its own.
    for first in reversed(list(pattern("A").finditer(text))):
        labels = [first]
        for letter in letters[1:]:
            if not (following := pattern(letter).search(text, labels[-1].end())):
                break
            labels.append(following)
        if len(labels) > 1:
            ends = [match.start() for match in labels[1:]] + [len(text)]
            options = [text[match.end() : end].strip() for match, end in zip(labels, ends, strict=True)]
            return text[: first.start()].strip(), options
    return text.strip(), []


def bare_question(stem: str) -> str:
    """Without the data set's own instruction before "Question:", and the label "Choices:" after it."""
    return re.sub(r"\A(?:.*\n)?Question:|\s*Choices:\Z", "", stem).strip()


def embedded_image(row: RawRow, value: Any) -> Any:
    """A TSV file's base64 image, or else the Hub's cell or a path."""
    if not isinstance(value, str) or not value or "." in value:
        return row.medium(value)
    with blaming_input("its image is not valid base64", "A spreadsheet cuts long cells: use the original file."):
        return base64.b64decode("".join(value.split()), validate=True)
