"""The checks that need no model, which `check`, `train`, `eval` and `curate` all make."""

import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import datasets
from transformers import logging

from .. import media
from ..errors import FieldError
from .loading import row_numbers
from .problems import Problems
from .record import Record, has_question, is_caption
from .tables.arrow import ROWS_PER_CHUNK, iterate_rows

# An image's content key, height and width. It holds no container, so the garbage collector soon stops visiting it.
ImageFacts = tuple[str, int, int]

# Few, since each may hold a large photograph.
_MOST_THREADS = 8
# Smaller images take less time to decode than threads take to hand over.
_PIXELS_WORTH_A_THREAD = 256 * 256


def check_examples(dataset: datasets.Dataset, *, needs_question: bool = True) -> None:
    """Raise a `ValueError` that names the rows with missing or broken media, or with nothing to ask."""
    problems = Problems(row_numbers(dataset))
    for _ in checked_rows(dataset, problems, needs_question=needs_question):
        pass
    problems.raise_if_any("cannot be used")


def checked_rows(
    dataset: datasets.Dataset, problems: Problems, *, needs_question: bool = True
) -> Iterator[tuple[Record, list[ImageFacts] | None]]:
    """Every record, with the facts of its images or None if one is bad. What is wrong goes into `problems`."""
    progress = logging.tqdm(iterate_rows(dataset), total=len(dataset), desc="Checking rows", delay=5, leave=False)
    rows = enumerate(progress)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        images, clips = _Inspector(_inspect_image, pool), _Inspector(_inspect_audio, pool)
        while chunk := list(itertools.islice(rows, ROWS_PER_CHUNK)):
            image_facts = images.inspect([record["images"] for _, record in chunk])
            clip_facts = clips.inspect([record["audios"] for _, record in chunk])
            for (position, record), its_images, its_clips in zip(chunk, image_facts, clip_facts, strict=True):
                errors = _media_errors("images", its_images) + _media_errors("audios", its_clips)
                if needs_question and not has_question(record) and not is_caption(record):
                    errors.append(_no_question(record))
                for error in errors:
                    problems.add(position, record["id"], error)
                yield record, None if errors and errors[0].field == "images" else its_images


def _no_question(record: Record) -> FieldError:
    hint = f" If it is in another column ({', '.join(record['tags']):.200}), map that to `question`."
    return FieldError("it has no `question`." + hint * bool(record["tags"]), "question")


def _media_errors(field: str, facts: list[Any]) -> list[FieldError]:
    reasons = [reason for reason in facts if isinstance(reason, str)]
    return [FieldError(f"in `{field}`, {' '.join(dict.fromkeys(reasons))}", field)] if reasons else []


def _inspect_image(cell: dict[str, Any]) -> ImageFacts:
    key, (height, width) = media.inspect_image(cell)
    return key, height, width


def _inspect_audio(cell: dict[str, Any]) -> ImageFacts:
    """As an image that is one sample high, so that its length decides about threads. Nothing needs its key."""
    return "", 1, len(media.read_audio(cell)[0])


class _Inspector:
    """Looks at each file once, however many rows name it. For a bad one it gives the reason."""

    def __init__(self, inspect: Callable[[dict[str, Any]], ImageFacts], pool: ThreadPoolExecutor) -> None:
        self._inspect = inspect
        self._pool = pool
        self._known: dict[str, ImageFacts | str] = {}
        self._uses_threads = True  # Until a chunk's files turn out to be small.

    def inspect(self, rows: list[list[Any]]) -> list[list[Any]]:
        names = [[cell["path"] if cell["bytes"] is None else media.content_key(cell) for cell in row] for row in rows]
        named_cells = zip(itertools.chain(*names), itertools.chain(*rows), strict=True)
        if new := {name: cell for name, cell in named_cells if name not in self._known}:
            found = list((self._pool.map if self._uses_threads else map)(self._facts_or_reason, new.values()))
            self._known.update(zip(new, found, strict=True))
            pixels = sum(facts[1] * facts[2] for facts in found if not isinstance(facts, str))
            self._uses_threads = pixels >= _PIXELS_WORTH_A_THREAD * len(found)
        return [[self._known[name] for name in row] for row in names]

    def _facts_or_reason(self, cell: dict[str, Any]) -> ImageFacts | str:
        try:
            return self._inspect(cell)
        except ValueError as error:
            return str(error)
