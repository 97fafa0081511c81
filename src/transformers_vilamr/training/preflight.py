"""One pass over the rows before the first step: it refuses bad ones, and gathers what the samplers need."""

import collections
import dataclasses
import sys
from collections.abc import Hashable, Iterable, Iterator

import datasets
import xxhash
from transformers import logging

from .. import media
from ..data.loading import iterate_rows
from ..data.media_inputs import MediaProcessor, PreparedMedium
from ..data.messages import media_parts
from ..data.prompts import Strategy
from ..data.record import UNDERSTANDING, Record, row_name
from ..data.tokenization import Message
from .labels import Labeller

_PROBLEMS_SHOWN = 10
_BYTES_PER_TOKEN = 4
# For pieces that a tokenizer adds at the edges of a text, and for a closing stop token.
_SLACK_TOKENS = 4


@dataclasses.dataclass
class DataSummary:
    pools: list[str | None]
    image_keys: list[tuple[str, ...]]  # Of each row's images, by content.
    estimated_lengths: list[int]
    strategy: Strategy  # The one that most questions teach.
    sources: collections.Counter[str | None]
    fingerprint: str

    @property
    def group_keys(self) -> list[Hashable]:
        return [keys or None for keys in self.image_keys]


def taught_strategy(record: Record) -> Strategy:
    strategies: list[Strategy] = ["cod", "cod+cot"] if record["description"] else ["direct", "cot"]
    return strategies[record["rationale"] is not None]


def check_rows(
    dataset: datasets.Dataset, labeller: Labeller, images: MediaProcessor, max_length: int | None
) -> DataSummary:
    checker = _RowChecker(labeller, images, max_length)
    summary = DataSummary([], [], [], "direct", collections.Counter(), "")
    strategies: dict[bool, collections.Counter[Strategy]] = collections.defaultdict(collections.Counter)
    digest, problems = xxhash.xxh3_128(), []
    for index, record in enumerate(_with_progress(iterate_rows(dataset), len(dataset))):
        try:
            keys, length, text = checker.check(record)
        except ValueError as error:
            problems.append(f"{row_name(index, record['id'])}: {error}")
            continue
        summary.pools.append(record["pool"] and sys.intern(record["pool"]))
        summary.image_keys.append(keys)
        summary.estimated_lengths.append(length)
        summary.sources[record["source"]] += 1
        if record["answer"] is not None:
            strategies[record["pool"] == UNDERSTANDING][taught_strategy(record)] += 1
        digest.update(f"{record['pool']}{keys}".encode() + text)

    if problems:
        count = f"{len(problems):,} rows cannot be trained on. " if len(problems) > 1 else ""
        rest = [f"And {len(problems) - _PROBLEMS_SHOWN:,} more."] if len(problems) > _PROBLEMS_SHOWN else []
        raise ValueError(count + " ".join([*problems[:_PROBLEMS_SHOWN], *rest]))
    # The rounds end on reasoning rows, so those say what the model is for.
    [(summary.strategy, _)] = (strategies[False] or strategies[True] or collections.Counter(["cod"])).most_common(1)
    summary.fingerprint = digest.hexdigest()
    return summary


def _with_progress(rows: Iterable[Record], total: int) -> Iterator[Record]:
    return iter(logging.tqdm(rows, total=total, desc="Checking rows", delay=5, leave=False))


class _RowChecker:
    def __init__(self, labeller: Labeller, images: MediaProcessor, max_length: int | None) -> None:
        self.labeller = labeller
        self.images = images
        self.max_length = max_length
        self._known_images: dict[str, tuple[str, PreparedMedium]] = {}
        self._template_lengths: dict[tuple[object, ...], int] = {}

    def check(self, record: Record) -> tuple[tuple[str, ...], int, bytes]:
        """The row's image keys, its estimated length and its text."""
        messages = self.labeller.messages(record)
        images = [self._image(part["image"]) for part in media_parts(messages)]
        parts = [part for message in messages for part in message["content"]]
        text = "\0".join(part.get("text", "") for part in parts).encode()
        fixed_length = self._template_length(messages) + sum(layout.num_tokens for _, layout in images)
        # A token holds at least a byte, so most rows are known to fit without being tokenised.
        if self.max_length and fixed_length + len(text) + _SLACK_TOKENS > self.max_length:
            length = len(self.labeller.label(messages, [self.labeller.image_token] * len(images)).ids)
            length += sum(layout.num_tokens - 1 for _, layout in images)
            if length > self.max_length:
                raise ValueError(
                    f"it takes {length:,} tokens, but `max_length` is {self.max_length:,}. Shorten or remove it."
                )
        return tuple(key for key, _ in images), fixed_length + len(text) // _BYTES_PER_TOKEN, text

    def _image(self, cell: dict[str, str]) -> tuple[str, PreparedMedium]:
        name = cell["path"] or media.content_key(cell)
        if name not in self._known_images:
            self._known_images[name] = media.content_key(cell), self.images.image_layout(media.check_image(cell))
        return self._known_images[name]

    def _template_length(self, messages: list[Message]) -> int:
        """Labels one chat of each shape, which also shows whether the template takes such chats."""
        shape = tuple((message["role"], *(part["type"] for part in message["content"])) for message in messages)
        if shape not in self._template_lengths:
            blank = [
                message | {"content": [part | {"text": "x"} for part in message["content"]]} for message in messages
            ]
            image_texts = [self.labeller.image_token] * len(media_parts(messages))
            self._template_lengths[shape] = len(self.labeller.label(blank, image_texts).ids)
        return self._template_lengths[shape]
