"""Splits that do not leak into each other."""

import collections
import contextlib
import json
import os
import random
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets

from .. import media
from ..errors import FieldError, InputError, counted
from ..media.audio import open_sound
from ..media.pictures import find_copies
from ..model.image_decoding import open_image
from ..runs.writing import replacing
from .checking import CheckedRecords, find_problems
from .loading import load_examples, row_numbers
from .problems import Problems
from .record import Record, record_media
from .tables.arrow import iterate_rows
from .tables.table import plain_name

DEFAULT_SIZES = {"train": 0.9, "test": 0.1}
BY_MEDIA = "image"
_MEDIA_NAMES = (BY_MEDIA, "images", "audio", "audios")
_MEDIA_FOLDER = "media"


def split_examples(
    examples: Any, sizes: Mapping[str, float] = DEFAULT_SIZES, *, by: str | Sequence[str] = BY_MEDIA, seed: int = 0
) -> datasets.DatasetDict:
    """
    Deal the rows into splits that have no image in common, or no value of a tag.

    Args:
        examples: What `load_examples` returns or takes.
        sizes: Each split's name and its share of the rows, as in `{"train": 8, "val": 1, "test": 1}`.
        by: What no two splits may share: `"image"` (also resized copies, and audio), a tag, `"source"`, or several.
        seed: Decides which rows go where.
    """
    if len(sizes) < 2 or not all(
        re.fullmatch(r"\w+", name) and 0 < size < float("inf") for name, size in sizes.items()
    ):
        raise InputError(f"Give two or more splits, each with a plain name and a share above 0, not {dict(sizes)}.")
    dataset, by = load_examples(examples), [by] if isinstance(by, str) else list(by)
    by = [BY_MEDIA if plain_name(name) in _MEDIA_NAMES else name for name in by]
    groups = _linked_groups(_links(dataset, by))
    if len(groups) < len(sizes):
        raise InputError(
            f"By {' and '.join(by)}, the rows form {counted(len(groups), 'group')}, too few for "
            f"{len(sizes)} splits. Split by something else."
        )
    dealt = _deal(groups, sizes, random.Random(seed))
    return datasets.DatasetDict({name: dataset.select(sorted(dealt[name])) for name in sizes})


def _links(dataset: datasets.Dataset, by: list[str]) -> list[list[Hashable]]:
    """For each row, what ties it to others."""
    problems, tags = Problems(row_numbers(dataset)), [name for name in by if name != BY_MEDIA]
    records, of_rows = find_problems(dataset, problems, needs_question=False), []
    for position, record in enumerate(records):
        labels = {plain_name(name): value.strip().casefold() for name, value in _labels(record).items()}
        for tag in tags:
            if plain_name(tag) not in labels:
                message = f"it has no `{tag}` to split by. It has: {', '.join(labels) or 'no tags'}."
                problems.add(position, record["id"], FieldError(message, "tags"))
        # The rows of a `question_group` count as one question.
        links: list[Hashable] = [
            (tag, labels[tag]) for tag in map(plain_name, [*tags, "question_group"]) if tag in labels
        ]
        if BY_MEDIA in by and not problems:
            links += [medium.digest for medium in record_media(record)]
        of_rows.append(links)
    problems.raise_if_any("cannot be split")
    for pair in _rows_with_copies(records) if BY_MEDIA in by else ():
        for position in pair:
            of_rows[position].append(pair)
    return of_rows


def _rows_with_copies(records: CheckedRecords) -> Iterator[tuple[int, int]]:
    """Pairs of rows that show one picture in different files, as after resizing."""
    first_places: dict[str, tuple[int, int]] = {}  # Each image's first row, and its place in that row.
    for position, record in enumerate(records):
        for place, image in enumerate(record["images"]):
            first_places.setdefault(media.inspect("image", image).digest, (position, place))
    places = list(first_places.values())

    def image_at(number: int) -> media.Medium:
        position, place = places[number]
        return records[position]["images"][place]

    return ((places[first][0], places[second][0]) for first, second in find_copies(len(places), image_at))


def _labels(record: Record) -> dict[str, str]:
    return {name: value for name, value in {"source": record["source"], **record["tags"]}.items() if value}


def _linked_groups(links: list[list[Hashable]]) -> list[list[int]]:
    """The rows that any chain of links joins, by union-find."""
    parents: list[int] = []
    first_rows: dict[Hashable, int] = {}

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for row, its_links in enumerate(links):
        parents.append(row)
        for link in its_links:
            parents[root(row)] = root(first_rows.setdefault(link, row))
    groups = collections.defaultdict(list)
    for row in range(len(parents)):
        groups[root(row)].append(row)
    return list(groups.values())


def _deal(groups: list[list[int]], sizes: Mapping[str, float], generator: random.Random) -> dict[str, list[int]]:
    """Each split takes the groups that bring it nearer to its size, and at least one. The largest gets the rest."""
    generator.shuffle(groups)
    rows_per_share = sum(map(len, groups)) / sum(sizes.values())
    *smaller, largest = sorted(sizes, key=sizes.__getitem__)
    dealt: dict[str, list[int]] = {}
    for turn, name in enumerate(smaller):
        rows: list[int] = []
        left: list[list[int]] = []
        spare = len(groups) - (len(smaller) - turn)  # One group stays for each later split.
        for group in groups:
            if spare and len(rows) + len(group) / 2 <= sizes[name] * rows_per_share:
                rows += group
                spare -= 1
            else:
                left.append(group)
        if not rows:
            rows = min(left, key=len)
            left.remove(rows)
        dealt[name], groups = rows, left
    return dealt | {largest: [row for group in groups for row in group]}


def split_paths(folder: str | os.PathLike[str], names: Sequence[str]) -> dict[str, Path]:
    """Where `save_splits` would write. It is an error if one is taken."""
    paths = {name: Path(folder, f"{name}.jsonl") for name in names}
    if taken := [path for path in paths.values() if os.path.lexists(path)]:
        raise FileExistsError(f"'{taken[0]}' exists. Choose another folder, or remove it.")
    return paths


def save_splits(splits: Mapping[str, datasets.Dataset], folder: str | os.PathLike[str]) -> dict[str, Path]:
    """Write NAME.jsonl for each split, with paths that start at `folder`. Embedded media go into `folder/media`."""
    paths = split_paths(folder, list(splits))
    root = Path(folder).resolve()
    with contextlib.ExitStack() as all_or_none:
        for name, dataset in splits.items():
            with all_or_none.enter_context(replacing(paths[name])).open("w") as file:
                for record in iterate_rows(load_examples(dataset)):
                    for field in ("images", "audios"):
                        record[field] = [_path_from(root, cell, field) for cell in record[field]]
                    row = {field: value for field, value in record.items() if value not in (None, [], {})}
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")
    return paths


def _path_from(root: Path, cell: dict[str, Any], field: str) -> str:
    if (content := cell["bytes"]) is None:
        path = Path(cell["path"])
        # Only its folder is resolved: a file may be a link into a cache, where it has no name.
        return Path(os.path.relpath(path.parent.resolve() / path.name, root)).as_posix()
    with (open_image if field == "images" else open_sound)(content) as opened:
        kind = opened[0].format if isinstance(opened, tuple) else opened.format
    name = f"{_MEDIA_FOLDER}/{media.content_key(content)}.{str(kind).lower()}"
    if not (root / name).is_file():
        with replacing(root / name) as scratch:
            scratch.write_bytes(content)
    return name
