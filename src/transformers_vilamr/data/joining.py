"""Several files or benchmarks, as one data set."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets

from ..errors import InputError
from .benchmarks import load_questions
from .loading import load_examples
from .tables.arrow import iterate_rows

type Name = str | os.PathLike[str]


def names_in(data: Any) -> list[Name]:
    """The files or benchmarks that `data` names. Rows name none."""
    names = data if isinstance(data, list | tuple) else [data]
    return list(names) if all(isinstance(name, str | os.PathLike) for name in names) else []


def load_each(names: Sequence[Name], source: Name | None = None, **options: Any) -> dict[str, datasets.Dataset]:
    """Each one's records, under a label that stays the same if all the files move together."""
    if source is not None:
        raise InputError("A source stands for one benchmark, but several names are given. Evaluate each apart.")
    paths = [Path(name).expanduser().absolute() for name in names]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("One file or benchmark is named twice, so its rows would count twice. Name it once.")
    labels = [path.name for path in paths]
    if len(set(labels)) < len(labels):
        labels = [path.relative_to(os.path.commonpath(paths)).as_posix() for path in paths]
    parts = {}
    for label, name in zip(labels, names, strict=True):
        try:
            parts[label] = load_questions(name, **options)
        except InputError as error:
            raise InputError(f"In '{name}': {error}") from error
    return parts


def join(parts: dict[str, datasets.Dataset]) -> datasets.Dataset:
    """Each row gets its part's label as a tag, and in front of its id, since two files may use the same ids."""

    def records() -> Iterator[dict[str, Any]]:
        for label, part in parts.items():
            for record in iterate_rows(part):
                tags = record["tags"] | {"data_file": label}
                if group := tags.get("question_group"):
                    tags["question_group"] = f"{label}/{group}"
                yield record | {"id": f"{label}/{record['id']}", "tags": tags}

    return load_examples(records())
