"""Answers that are JSON objects. A record holds one as its text."""

import json
import re
from typing import Any

from .answers import comparable
from .thoughts import split_thoughts

# It opens the reply or a line, or follows a label. An object that is nested in a broken one does neither.
_OPENING = re.compile(r'(?:^|(?<!")(?<!" ):|\bis |```(?:json)?)[ *]{0,4}(?=\{)', re.MULTILINE)
_CLOSING = " \r\n`*."
# Each try may read the whole reply, so their number keeps the time linear.
_MOST_TRIES = 64


def to_object(text: str | None) -> dict[str, Any] | None:
    """None for any text that is not one JSON object."""
    try:
        return json.loads(text) if text and text.lstrip().startswith("{") else None
    except ValueError, RecursionError:
        return None


def extract_object(text: str) -> str | None:
    """The object that a reply ends in, written as in a record."""
    text = split_thoughts(text).reply.rstrip(_CLOSING)
    for opening in list(_OPENING.finditer(text))[:_MOST_TRIES]:
        if (value := to_object(text[opening.end() :])) is not None:
            return json.dumps(value, ensure_ascii=False)
    return None


def are_equal(given: Any, expected: Any) -> bool:
    """Keys may come in any order, numbers count by their value, and texts as open answers do."""
    match given, expected:
        case dict(), dict():
            return given.keys() == expected.keys() and all(are_equal(given[key], expected[key]) for key in given)
        case list(), list():
            return len(given) == len(expected) and all(map(are_equal, given, expected, strict=True))
        case str(), str():
            return comparable(given) == comparable(expected)
    return given == expected and isinstance(given, bool) == isinstance(expected, bool)
