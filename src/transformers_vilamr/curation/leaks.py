"""Finding the rows that a benchmark also holds."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import datasets
import numpy as np
from transformers import logging

from .. import media
from ..data.checking import CheckedRecords
from ..data.record import Record, record_media
from ..errors import InputError
from ..media.pictures import MOST_COMPARED, Lookalikes, is_same_picture, thumbnail
from ..runs.fingerprints import digest
from ..runs.journal import ReplyCache
from .rows import CurationRow, Leak, Overlap

type Leaks = dict[int, list[Leak]]  # By the row's position.

_LABEL = re.compile(r"\A\s*question:")
# Digits and operators count, since "x+1" is not "x-1" and "1.5" is not "15".
_IGNORED = re.compile(r"<image ?\d*>|[\s?!;\"'`\u2018\u2019\u201c\u201d\u3002]|[.,:](?!\d)")


def find_leaks(records: CheckedRecords, benchmarks: Mapping[str, datasets.Dataset], cache: ReplyCache) -> Leaks:
    """Each row's closest overlap with each benchmark. Results are saved, since comparing images is slow."""
    leaks: Leaks = {}
    for name, questions in benchmarks.items():
        benchmark = _Benchmark(name, questions)
        for row in _rows(records, f"Checking against {name}"):
            key = digest([benchmark.fingerprint, _identity(row)])
            if (entry := cache.get(key)) is None:
                entry = {"row": row.record["id"], "step": "leak check", "overlap": benchmark.overlap(row)}
                cache.put(key, entry)
            if entry["overlap"]:
                leaks.setdefault(row.position, []).append(Leak(name, *entry["overlap"]))
    return leaks


class _Question(NamedTuple):
    id: str
    lines: list[str]
    images: frozenset[int]


class _Benchmark:
    def __init__(self, name: str, dataset: datasets.Dataset) -> None:
        self.fingerprint = ""
        self._records = records = CheckedRecords(dataset)
        self._number_of_image: dict[str, int] = {}
        self._places: list[tuple[int, int]] = []  # Each distinct image's row, and its place in the row.
        self._questions: dict[int, list[_Question]] = {}  # By the number of the image that they are about.
        self._without_images: dict[str, str] = {}
        thumbnails: list[np.ndarray] = []
        for row in _rows(records, f"Reading {name}"):
            record, numbers = row.record, []
            for error in records.media_errors(row.position):
                raise InputError(f"The leak check needs the media of {name}. {row.name}: {error}")
            self.fingerprint = digest([self.fingerprint, record["id"], _identity(row)])
            for place, image in enumerate(_images(record)):
                if image.digest not in self._number_of_image:
                    self._number_of_image[image.digest] = len(thumbnails)
                    self._places.append((row.position, place))
                    thumbnails.append(thumbnail(media.load_image(image.read())))
                numbers.append(self._number_of_image[image.digest])
            if not numbers:
                self._without_images[_identity(row)] = record["id"]
            for number in numbers:
                question = _Question(record["id"], _lines(record["question"]), frozenset(numbers))
                self._questions.setdefault(number, []).append(question)
        self._lookalikes = Lookalikes(thumbnails)

    def overlap(self, row: CurationRow) -> tuple[str, Overlap] | None:
        if not row.record["images"]:
            twin = self._without_images.get(_identity(row))
            return (twin, "question, without an image") if twin else None

        asked = [_lines(text) for text in _user_turns(row.record)]

        def is_asked(question: _Question) -> bool:
            return any(_is_same_question(question.lines, lines) for lines in asked)

        shared: set[int] = set()
        similar: list[int] = []
        for medium in _images(row.record):
            image, key = media.load_image(medium.read()), medium.digest
            near = self._lookalikes.nearest_first(image)
            with_question = (number for number in near if any(map(is_asked, self._questions[number])))
            similar += (likeliest := list(itertools.islice(with_question, MOST_COMPARED)))
            if key in self._number_of_image:
                shared.add(self._number_of_image[key])
            for number in {*likeliest, *near[:1]} - shared:
                position, place = self._places[number]
                if is_same_picture(image, media.load_image(_images(self._records[position])[place].read())):
                    shared.add(number)

        sharing = [question for number in sorted(shared) for question in self._questions[number]]
        if twins := [question for question in sharing if question.images <= shared and is_asked(question)]:
            return twins[0].id, "image and question"
        if similar and not shared:
            return next(filter(is_asked, self._questions[similar[0]])).id, "question, with a similar image"
        return (sharing[0].id, "image") if sharing else None


def _images(record: Record) -> list[media.Medium]:
    return record_media(record)[: len(record["images"])]


def _rows(records: CheckedRecords, title: str) -> Iterator[CurationRow]:
    for position in logging.tqdm(range(len(records)), desc=title, unit="row", delay=2, leave=False):
        yield CurationRow(records, position)


def _identity(row: CurationRow) -> str:
    record = row.record
    texts = [*_user_turns(record), record["context"] or "", *sorted(record["choices"])]
    return digest([[_lines(text) for text in texts], row.media_keys])


def _user_turns(record: Record) -> list[str]:
    return [*(turn["content"] for turn in record["history"] if turn["role"] == "user"), record["question"]]


def _lines(text: str) -> list[str]:
    lines = unicodedata.normalize("NFKC", text).casefold().splitlines()
    return [words for line in lines if (words := _IGNORED.sub("", _LABEL.sub("", line)))]


def _is_same_question(benchmark: list[str], row: list[str]) -> bool:
    """A chat has its options and its instruction in the question's text, on lines of their own."""
    runs = (row[start : start + len(benchmark)] for start in range(len(row)))
    return "".join(benchmark) == "".join(row) or (bool(benchmark) and benchmark in runs)
