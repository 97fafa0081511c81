"""Thumbnails for as many rows as a small budget allows. Decoding every image could take longer than the run."""

import base64
import dataclasses
import io
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ... import media
from ...errors import InputError
from ..results import ScoredRun

_EDGE = 320
_MAX_ROWS = 500
_MAX_IMAGES_IN_A_ROW = 8
_THREADS = 4
_SHARE_OF_THE_RUN = 0.02
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.1, 1.0


@dataclasses.dataclass
class Thumbnails:
    """
    Attributes:
        images: Distinct JPEG files in base64.
        by_row: For a row's position, each of its images as an index into `images`, or the reason why it is not there.
        unseen_rows: How many rows the budget did not reach.
        are_all_missing: Whether rows have images and none could be read, as when replies are scored elsewhere.
    """

    images: list[str] = dataclasses.field(default_factory=list)
    by_row: dict[int, list[int | str]] = dataclasses.field(default_factory=dict)
    unseen_rows: int = 0
    are_all_missing: bool = False


def make_thumbnails(runs: Sequence[ScoredRun], page_size: int, seconds: float | None) -> Thumbnails:
    examples = next((run.examples for run in runs if run.examples is not None), None)
    if examples is None:
        return Thumbnails(unseen_rows=len(runs[0].rows))
    positions = _in_order_of_need(runs, page_size)
    deadline = time.monotonic() + (_default_seconds(runs) if seconds is None else seconds)

    def of_row(position: int) -> list[bytes | str] | None:
        if time.monotonic() >= deadline:
            return None
        sources = examples[position]["images"] or []
        extra = len(sources) - _MAX_IMAGES_IN_A_ROW
        return [*map(_thumbnail, sources[:_MAX_IMAGES_IN_A_ROW]), *[f"{extra} more"] * (extra > 0)]

    with ThreadPoolExecutor(_THREADS) as pool:
        seen = {row: made for row, made in zip(positions, pool.map(of_row, positions), strict=True) if made is not None}
    files: dict[bytes, int] = {}
    by_row = {
        position: [item if isinstance(item, str) else files.setdefault(item, len(files)) for item in made]
        for position, made in seen.items()
        if made
    }
    if by_row and not files:
        return Thumbnails(are_all_missing=True)
    return Thumbnails([base64.b64encode(file).decode() for file in files], by_row, len(runs[0].rows) - len(seen))


def _default_seconds(runs: Sequence[ScoredRun]) -> float:
    spent = sum(run.scores.cost.seconds or 0 for run in runs)
    return min(max(_SHARE_OF_THE_RUN * spent, _SHORTEST_SECONDS), _LONGEST_SECONDS) if spent else _LONGEST_SECONDS


def _in_order_of_need(runs: Sequence[ScoredRun], page_size: int) -> list[int]:
    """The first page, and then each kind of outcome in turn, so that every filter starts with thumbnails."""
    outcomes = zip(*([(row.score == 1, row.answer is None) for row in run.rows] for run in runs), strict=True)
    kinds: dict[object, list[int]] = {}
    for position, outcome in enumerate(outcomes):
        kinds.setdefault(outcome, []).append(position)
    in_turn = (position for turn in itertools.zip_longest(*kinds.values()) for position in turn if position is not None)
    first_page = range(min(page_size, len(runs[0].rows)))
    return list(dict.fromkeys([*first_page, *itertools.islice(in_turn, _MAX_ROWS)]))[:_MAX_ROWS]


def _thumbnail(source: media.MediaSource) -> bytes | str:
    try:
        media.check_may_be_shared(source)
    except InputError:
        return "Image outside the data's folder"
    try:
        image = media.load_image(source)
    except InputError:
        return "Image missing or unreadable"
    scale = min(_EDGE / max(image.size), 1)
    image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), reducing_gap=1.5)
    image.info = {}  # Pillow would otherwise copy a comment in the image's metadata to the thumbnail.
    image.save(file := io.BytesIO(), format="JPEG", quality=75)
    return file.getvalue()
