"""The command line's words for data, as data sets."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import datasets

from ..data.benchmarks import find_benchmark, load_questions
from ..data.loading import load_examples
from ..data.sources import find_source, load_source, mix_sources
from ..data.tables.arrow import iterate_rows
from ..errors import InputError

logger = logging.getLogger(__name__)

_CONDITION = re.compile(r"(?P<name>[^=!]+)(?:(?P<operator>!?=)(?P<values>.*))?", re.DOTALL)


def split_name(data: str) -> tuple[str, str | None]:
    """`NAME=COPY` as the name of a source or benchmark and its local copy. A path may hold an equals sign too."""
    name, _, copy = data.partition("=")
    if copy and (find_source(name) or find_benchmark(name)):
        return name, os.path.expanduser(copy)  # noqa: PTH111 (It may be a Hub id, which `Path` would respell.)
    return data, None


def locations(data: Sequence[str]) -> list[str | None]:
    """Where each is read from. None for a source or benchmark without a local copy."""
    return [copy if find_source(name) or find_benchmark(name) else name for name, copy in map(split_name, data)]


def load_inputs(data: Sequence[str], where: Sequence[str], sizes: Sequence[str], **options: Any) -> datasets.Dataset:
    """Sources by name, and whatever `load_examples` reads with `options`, mixed and filtered."""
    most_rows = dict(map(_parse_size, sizes))
    named = [split_name(text) for text in data]
    if (others := sorted(options.keys() - {"media_root"})) and all(find_source(name) for name, _ in named):
        raise InputError(f"A named source has a reader of its own, which takes no `{others[0]}`. Leave that out.")

    parts = []
    for (name, copy), label in zip(named, short_names(data), strict=True):
        if find_source(name) or copy:
            parts.append(load_source(name, copy, media_root=options.get("media_root")))
        else:
            part = load_examples(name, **options)
            parts.append(part if len(data) == 1 and not sizes else _with_source(part, label))
    if len(parts) == 1 and not where and not sizes:
        return parts[0]

    conditions = [_condition(text, parts) for text in where]
    mixed = mix_sources(parts, where=lambda record: all(holds(record) for holds in conditions), sizes=most_rows)
    if len(mixed) < (total := sum(map(len, parts))):
        logger.warning(f"The filters keep {len(mixed):,} of {total:,} rows.")
    return mixed


def load_leak_checks(data: Sequence[str]) -> dict[str, datasets.Dataset]:
    named = [split_name(text) for text in data]
    labels = short_names([name for name, _ in named])
    return {label: load_questions(name, copy) for label, (name, copy) in zip(labels, named, strict=True)}


def short_names(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """A different name for each path, without the folders that lead to it."""
    names = [here.resolve().name if (here := Path(path).expanduser()).exists() else os.fspath(path) for path in paths]
    return [f"{name}-{number}" if names.count(name) > 1 else name for number, name in enumerate(names, start=1)]


def _with_source(dataset: datasets.Dataset, label: str) -> datasets.Dataset:
    return load_examples(record | {"source": record["source"] or label} for record in iterate_rows(dataset))


def _condition(text: str, parts: list[datasets.Dataset]) -> Callable[[dict[str, Any]], bool]:
    """A test of a record. It is tried on `parts`, since a misspelt name would keep no row, or with `!=` every row."""
    if not (match := _CONDITION.fullmatch(text)):
        raise InputError(f"'{text}' is not a condition. Write NAME, NAME=VALUE or NAME!=VALUE.")
    name, operator = match["name"].strip().lower(), match["operator"]
    values = {value.strip().casefold() for value in (match["values"] or "").split("|")}

    def value_in(record: dict[str, Any]) -> object:
        return ({tag.lower(): value for tag, value in record["tags"].items()} | record).get(name)

    def holds(record: dict[str, Any]) -> bool:
        value = value_in(record)
        return (str(value or "").strip().casefold() in values) == (operator == "=") if operator else bool(value)

    if not any(holds(record) for part in parts for record in iterate_rows(part)):
        raise InputError(f"No row meets the condition '{text}'. Check its name and its value.")
    if not any(value_in(record) for part in parts for record in iterate_rows(part)):
        raise InputError(f"No row has a field or tag `{name}`. Check the condition '{text}'.")
    return holds


def _parse_size(text: str) -> tuple[str, int]:
    name, _, count = text.rpartition("=")
    if not name or not count.isdecimal():
        raise InputError(f"'{text}' is not a size. Write SOURCE=ROWS, as in vcr=80000.")
    return source.name if (source := find_source(name)) else name, int(count)
