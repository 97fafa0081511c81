"""One pass over the rows before the first step: it refuses bad ones, and gathers what the samplers need."""

import array
import collections
import copy
import dataclasses
import math
import sys
from collections.abc import Hashable, MutableSequence, Sequence

import datasets
import xxhash

from ..chat.media_inputs import MediaProcessor
from ..chat.messages import Message, media_parts
from ..chat.prompts import Strategy
from ..data.checking import ImageFacts, checked_rows
from ..data.loading import row_numbers
from ..data.problems import Problems
from ..data.record import REASONING, UNDERSTANDING, Record
from ..errors import FieldError, InputError
from .batches.labels import Labeller

_BYTES_PER_TOKEN = 4
# For pieces that a tokenizer adds at the edges of a text, and for a closing stop token.
_SLACK_TOKENS = 4


@dataclasses.dataclass
class DataSummary:
    pools: list[str | None]
    image_keys: list[tuple[str, ...]]  # Of each row's images, by content.
    estimated_lengths: MutableSequence[int]
    strategy: Strategy  # The one that most questions teach.
    sources: collections.Counter[str | None]
    fingerprint: str
    row_numbers: Sequence[int]

    @property
    def group_keys(self) -> list[Hashable]:
        return [keys or None for keys in self.image_keys]

    def find_missing_pools(self, problems: Problems) -> None:
        message = f"it has no `pool`, but other rows do. Set it to '{UNDERSTANDING}' or '{REASONING}'."
        for position in (position for position, pool in enumerate(self.pools) if pool is None):
            problems.add(position, None, FieldError(message, "pool"))


def taught_strategy(record: Record) -> Strategy:
    if record["rationale"] is None:
        return "cod" if record["description"] else "direct"
    return "cod+cot" if record["description"] else "cot"


def check_rows(
    dataset: datasets.Dataset, labeller: Labeller, images: MediaProcessor, max_length: int | None
) -> DataSummary:
    problems = Problems(row_numbers(dataset))
    summary = summarize_rows(dataset, RowMeasurer(labeller, images, max_length), problems)
    problems.raise_if_any("cannot be trained on")
    return summary


def summarize_rows(dataset: datasets.Dataset, measurer: RowMeasurer, problems: Problems) -> DataSummary:
    """It has an entry for every row, also for those that it adds to `problems`."""
    summary = DataSummary([], [], array.array("q"), "cod", collections.Counter(), "", problems.row_numbers)
    in_understanding: collections.Counter[Strategy] = collections.Counter()
    in_other_rows: collections.Counter[Strategy] = collections.Counter()
    digest = xxhash.xxh3_128()
    for position, (record, images) in enumerate(checked_rows(dataset, problems)):
        try:
            keys, length, text = measurer.estimate(record, images)
        except ValueError as error:
            problems.add(position, record["id"], error)
            keys, length, text = tuple(key for key, _, _ in images or ()), 0, b""
        summary.pools.append(record["pool"] and sys.intern(record["pool"]))
        summary.image_keys.append(keys)
        summary.estimated_lengths.append(length)
        summary.sources[record["source"]] += 1
        if record["answer"] is not None:
            strategies = in_understanding if record["pool"] == UNDERSTANDING else in_other_rows
            strategies[taught_strategy(record)] += 1
        digest.update(f"{record['pool']}{keys}".encode() + text)

    # The rounds end on reasoning rows, so those say what the model is for.
    if strategies := in_other_rows or in_understanding:
        [(summary.strategy, _)] = strategies.most_common(1)
    summary.fingerprint = digest.hexdigest()
    return summary


class RowMeasurer:
    def __init__(self, labeller: Labeller, images: MediaProcessor, max_length: int | None) -> None:
        self.labeller = labeller
        self.images = images
        self.max_length = max_length
        # Whether an answer can be given in words is slow to tell, and changes the length by one option at most.
        self._by_letter = copy.copy(labeller)
        self._by_letter.prompts = dataclasses.replace(labeller.prompts, answer_in_words=False)
        self._template_lengths: dict[tuple[object, ...], int] = {}

    def estimate(self, record: Record, images: list[ImageFacts] | None) -> tuple[tuple[str, ...], int, bytes]:
        """The row's image keys, its estimated length and its text. Without `images`, only the text counts."""
        messages = self._by_letter.messages(record)
        placed = _as_placed(record, messages, images) if images else []
        text = "\0".join([part.get("text", "") for message in messages for part in message["content"]]).encode()
        fixed_length = self._template_length(messages) + self._image_tokens(placed)
        # A token holds at least a byte, so most rows are known to fit without being tokenised.
        most = fixed_length + len(text) + max(map(len, map(str.encode, record["choices"])), default=0)
        limit = self.max_length or math.inf
        if most + _SLACK_TOKENS > limit and (length := self.count_tokens(record, images)) > limit:
            raise InputError(
                f"it takes {length:,} tokens, but `max_length` is {self.max_length:,}. Shorten or remove it."
            )
        return tuple([key for key, _, _ in placed]), fixed_length + len(text) // _BYTES_PER_TOKEN, text

    def count_tokens(self, record: Record, images: list[ImageFacts] | None) -> int:
        messages = self.labeller.messages(record)
        placed = _as_placed(record, messages, images) if images else []
        placeholders = [self.labeller.image_token] * len(media_parts(messages))
        return len(self.labeller.label(messages, placeholders).ids) + self._image_tokens(placed) - len(placed)

    def _image_tokens(self, images: list[ImageFacts]) -> int:
        return sum([self.images.image_layout((height, width)).num_tokens for _, height, width in images])

    def _template_length(self, messages: list[Message]) -> int:
        """Labels one chat of each shape, which also shows whether the template takes such chats."""
        shape = tuple([(message["role"], *[part["type"] for part in message["content"]]) for message in messages])
        if shape not in self._template_lengths:
            blank = [
                message | {"content": [part | {"text": "x"} for part in message["content"]]} for message in messages
            ]
            image_texts = [self.labeller.image_token] * len(media_parts(messages))
            self._template_lengths[shape] = len(self.labeller.label(blank, image_texts).ids)
        return self._template_lengths[shape]


def _as_placed(record: Record, messages: list[Message], images: list[ImageFacts]) -> list[ImageFacts]:
    """Marks can reorder a row's images, and repeat them."""
    if not record["image_marks"]:
        return images
    by_cell = dict(zip(map(id, record["images"]), images, strict=True))
    return [by_cell[id(part["image"])] for part in media_parts(messages)]
