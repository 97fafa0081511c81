"""The checks that need no model, which `check`, `train`, `eval`, `curate` and `generate` all make."""

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from transformers import logging
lazy import datasets

from .. import media
from ..errors import FieldError, InputError
from .problems import Problems
from .record import Record, has_media, has_question, is_caption
lazy from .loading import load_examples, row_numbers
lazy from .tables.arrow import iterate_rows

# A medium's digest and size, or why it cannot be read.
type _Facts = tuple[str, tuple[int, int]] | str

_FIELDS: dict[str, media.Kind] = {"images": "image", "audios": "audio"}
# Few of either, since each may hold a large photograph.
_MOST_THREADS, _ROWS_PER_CHUNK = 8, 128
# Smaller images take less time to decode than threads take to hand over.
_PIXELS_WORTH_A_THREAD = 256 * 256


class CheckedRecords(Sequence[Record]):
    """
    Records whose `images` and `audios` hold a `Medium` for each source. Each file is read once, as this is made.

    A data set's rows are fetched on demand, so that embedded media need not fit in memory.
    """

    def __init__(self, rows: datasets.Dataset | list[Record]) -> None:
        self.rows = rows
        self._positions: Sequence[int] = range(len(rows))
        self._changes: dict[int, dict[str, Any]] = {}
        only_media = rows if isinstance(rows, list) else iterate_rows(rows.select_columns(list(_FIELDS)))
        self._facts = list(_inspect(logging.tqdm(only_media, "Checking media", len(rows), delay=5, leave=False)))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        return self._with_media(position := self._positions[index], self.rows[position])

    def __iter__(self) -> Iterator[Record]:
        if isinstance(self.rows, list) or not isinstance(self._positions, range):
            return super().__iter__()
        return map(self._with_media, self._positions, iterate_rows(self.rows), strict=True)

    def select(self, changes: dict[int, dict[str, Any]]) -> Self:
        """The rows at these positions, each with these fields replaced."""
        selected = copy.copy(self)
        selected._changes = {self._positions[index]: fields for index, fields in changes.items()}
        selected._positions = list(selected._changes)
        return selected

    def media_errors(self, index: int) -> list[FieldError]:
        reasons = [dict.fromkeys(one for one in facts if isinstance(one, str)) for facts in self._facts_at(index)]
        named = zip(_FIELDS, reasons, strict=True)
        return [FieldError(f"in `{field}`, {' '.join(found)}", field) for field, found in named if found]

    def _facts_at(self, index: int) -> tuple[tuple[_Facts, ...], ...]:
        return self._facts[self._positions[index]]

    def _with_media(self, position: int, row: Any) -> Record:
        """A source that cannot be read stays as it is."""
        record = row | self._changes.get(position, {})
        for (field, kind), found in zip(_FIELDS.items(), self._facts[position], strict=True):
            pairs = zip(record[field], found, strict=True)
            record[field] = [one if isinstance(facts, str) else media.Medium(kind, one, *facts) for one, facts in pairs]
        return record


def check_examples(dataset: datasets.Dataset, *, needs_question: bool = True) -> CheckedRecords:
    """Raise a `ValueError` that names the rows with missing or broken media, or with nothing to ask."""
    problems = Problems(row_numbers(dataset))
    records = find_problems(dataset, problems, needs_question=needs_question)
    problems.raise_if_any("cannot be used")
    return records


def find_problems(dataset: datasets.Dataset, problems: Problems, *, needs_question: bool = True) -> CheckedRecords:
    """`check_examples` without the error: what is wrong goes into `problems`."""
    if needs_question and len(dataset) > 1 and all(problem.field for problem in problems):
        _check_has_questions(dataset)
    records = CheckedRecords(dataset)
    no_file_exists = None  # Looked up at the first file that cannot be read.
    for position, record in enumerate(iterate_rows(dataset)):
        if errors := records.media_errors(position):
            if no_file_exists is None:
                no_file_exists = _first_path_if_none_exists(dataset)
            errors = [_with_shared_cause(error, record, no_file_exists) for error in errors]
        if needs_question and not has_question(record) and not is_caption(record):
            hint = f" If it is in another column ({', '.join(record['tags']):.200}), use --column question=NAME."
            errors.append(FieldError("it has no `question`." + hint * bool(record["tags"]), "question"))
        for error in errors:
            problems.add(position, record["id"], error)
    return records


def has_any_media(dataset: datasets.Dataset) -> bool:
    return any(map(has_media, iterate_rows(dataset.select_columns(list(_FIELDS)))))


def no_media_error(name: object) -> InputError:
    """For a file without any media, which would otherwise be answered or learnt blind."""
    return InputError(
        f"No row of '{name}' has an image or a clip. Add a column `image`, or map yours with --column image=NAME. "
        "To use the text alone, pass --no-images (`without_media` in `evaluate`)."
    )


def leave_out_media(dataset: datasets.Dataset) -> datasets.Dataset:
    no_media: dict[str, Any] = {"images": [], "audios": [], "image_marks": []}
    return load_examples(record | no_media for record in iterate_rows(dataset)) if has_any_media(dataset) else dataset


def _check_has_questions(dataset: datasets.Dataset) -> None:
    """Without any question the columns have other names, and each row's problems would all follow from that."""
    columns: dict[str, str] = {}
    for record in iterate_rows(dataset):
        if has_question(record) or is_caption(record):
            return
        columns |= record["tags"]
    if columns:
        raise InputError(
            f"No row has a `question`, and these columns are no fields: {', '.join(columns):.300}. Map yours with "
            "--column question=NAME (`columns` in Python), and likewise for `image` and `answer`."
        )


def _paths(cells: list[Any]) -> list[str]:
    return [cell["path"] for cell in cells if cell["bytes"] is None]


def _first_path_if_none_exists(dataset: datasets.Dataset) -> str:
    first = ""
    for row in iterate_rows(dataset.select_columns(list(_FIELDS))):
        for path in _paths(row["images"] + row["audios"]):
            if os.path.exists(media.without_pages(path)):  # noqa: PTH110
                return ""
            first = first or path
    return first


def _with_shared_cause(error: FieldError, record: Record, first_of_all_missing: str) -> FieldError:
    """Files that are missing for one reason get the very same words, so that they are reported together."""
    if not (paths := _paths(record[error.field])):  # type: ignore[literal-required]
        return error
    folders = [os.path.dirname(path) for path in paths]  # noqa: PTH120
    if first_of_all_missing:
        cause = f"{media.name_of(first_of_all_missing)} does not exist, nor does any other file that the data names"
    elif absent := [folder for folder in folders if folder and not os.path.isdir(folder)]:  # noqa: PTH112
        cause = f"the folder {media.name_of(absent[0])} does not exist"
    else:
        return error
    remedy = "If the paths start in another folder, name it with --media-root (`media_root` in Python)."
    return FieldError(f"in `{error.field}`, {cause}. {remedy}", error.field)


def _inspect(rows: Iterable[Any]) -> Iterator[tuple[tuple[_Facts, ...], ...]]:
    """For each row, the facts of its images and of its clips. A file is read once, however many rows name it."""
    known: dict[object, _Facts] = {}
    uses_threads = True  # Until a chunk's files turn out to be small.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for chunk in itertools.batched(rows, _ROWS_PER_CHUNK, strict=False):
            new: dict[object, tuple[media.Kind, Any]] = {}

            def name(kind: media.Kind, source: Any, new: Any = new) -> object:
                if (key := (kind, _name_of(source))) not in known:
                    new[key] = kind, source
                return key

            names = [[[name(kind, one) for one in row[field]] for field, kind in _FIELDS.items()] for row in chunk]
            if new:
                found = list((pool.map if uses_threads else map)(_facts_or_reason, new.values()))
                known.update(zip(new, found, strict=True))
                pixels = sum(facts[1][0] * facts[1][1] for facts in found if not isinstance(facts, str))
                uses_threads = pixels >= _PIXELS_WORTH_A_THREAD * len(found)
            yield from (tuple([tuple([known[key] for key in keys]) for keys in row]) for row in names)


def _name_of(source: Any) -> object:
    """Equal for sources that are known to be the same without decoding them."""
    if isinstance(source, dict) and "array" not in source:
        source = source["bytes"] or source["path"]
    if isinstance(source, bytes):
        return media.content_key(source)
    return source if isinstance(source, str) else id(source)


def _facts_or_reason(kind_and_source: tuple[media.Kind, Any]) -> _Facts:
    try:
        medium = media.inspect(*kind_and_source)
    except InputError as error:
        return str(error)
    return medium.digest, medium.size
