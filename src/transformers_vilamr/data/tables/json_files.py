"""JSON and JSON Lines. The content tells which, since people name both `.json`."""

import collections
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..limits import MAX_NESTING
from .table import NumberedRow, UnreadableRow, open_text, plain_name

_TOO_DEEP = f"nested too deeply. The limit is {MAX_NESTING} levels."
_SPACE = re.compile(r"\s*")


class TypedFloat(float):
    """A number that prints as it was typed, so that the answer 1.50 stays "1.50", as it does in a sheet."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def read_json(path: Path, known: Collection[str], encoding: str | None) -> Iterator[NumberedRow]:
    """Rows are numbered by their line in JSON Lines, and otherwise by their place in the list."""
    with open_text(path, encoding) as text:
        # Of the first two lines, JSON Lines has a whole object in at least one, even if the other is broken.
        edges = [line[0] + line[-1] for line in itertools.islice(filter(None, map(str.strip, text)), 2)]
        text.seek(0)
        if len(edges) == 2 and "{}" in edges and not edges[0].startswith("["):
            yield from ((number, _read_line(line, number)) for number, line in enumerate(text, 1) if not line.isspace())
        else:
            rows = _rows_of(path, _read_document(path, text.read()), known)
            yield from enumerate(map(_within_nesting, rows), 1)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):  # `json` would keep the last one.
        [(repeated, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key '{repeated:.60}' appears twice in one object")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=TypedFloat)


def _read_line(line: str, number: int) -> Any:
    try:
        row = _DECODER.decode(line)
    except ValueError as error:  # Also a repeated key, or a number with thousands of digits.
        return UnreadableRow(f"it is not valid JSON at line {number}: {getattr(error, 'msg', error)}.")
    except RecursionError:
        return UnreadableRow(f"it is {_TOO_DEEP}")
    return _within_nesting(row) if line.count("{") + line.count("[") > MAX_NESTING else row


def _read_document(path: Path, text: str) -> list[Any]:
    """Usually one value. Several follow each other where JSON Lines has been indented."""
    values, end = [], 0
    try:
        while (end := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = _DECODER.raw_decode(text, end)
            values.append(value)
    except ValueError as error:
        problem = f" at line {error.lineno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else f": {error}"
        raise InputError(f"'{path}' is not valid JSON{problem}. Give a list of rows, or one row a line.") from None
    except RecursionError:
        raise InputError(f"'{path}' is {_TOO_DEEP}") from None
    return values


def _rows_of(path: Path, values: list[Any], known: Collection[str]) -> list[Any]:
    if len(values) != 1 or not isinstance(document := values[0], dict):
        return [row for value in values for row in (value if isinstance(value, list) else [value])]
    names_fields = any(plain_name(key) in known and plain_name(key) != "id" for key in document)
    if all(isinstance(row, dict) for row in document.values()):
        if not names_fields:
            return [row | {"id": key} for key, row in document.items()]
        # Column by column, as pandas writes unless told otherwise.
        indexes = dict.fromkeys(itertools.chain(*document.values()))
        return [{name: column.get(index) for name, column in document.items()} for index in indexes]
    lists = [key for key, rows in document.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    if names_fields or not lists:
        return [document]
    if len(lists) > 1:
        raise InputError(f"'{path}' holds several lists of rows: {', '.join(lists):.200}. Save each to its own file.")
    return document[lists[0]]  # As in {"version": 2, "data": [...]}.


def _within_nesting(row: Any) -> Any:
    level = [row] if isinstance(row, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return row
    return UnreadableRow(f"it is {_TOO_DEEP}")
