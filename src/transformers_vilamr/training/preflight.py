"""One pass over the rows before the first step: it refuses bad ones, and gathers what the samplers need."""

import array
import collections
import dataclasses
import math
import sys
from collections.abc import Hashable, MutableSequence, Sequence

import datasets
import xxhash
from transformers import ProcessorMixin, logging

from ..chat.media_inputs import PreparedMedium
from ..chat.messages import Message, media_of
from ..chat.prompts import Strategy, choose_thinking
from ..chat.thoughts import has_thoughts, split_reply
from ..data.checking import CheckedRecords, find_problems
from ..data.loading import row_numbers
from ..data.problems import Problems
from ..data.record import REASONING, UNDERSTANDING, Record, record_media
from ..data.tables.arrow import iterate_rows
from ..errors import FieldError, InputError
from ..media import Medium
from .batches.collator import RecordCollator

_BYTES_PER_TOKEN = 4
# For pieces that a tokenizer adds at the edges of a text, and for a closing stop token.
_SLACK_TOKENS = 4
_STAND_IN = Medium("image", b"", "", (64, 64))


@dataclasses.dataclass
class DataSummary:
    records: CheckedRecords
    pools: list[str | None]
    image_keys: list[tuple[str, ...]]  # Of each row's images, by content.
    estimated_lengths: MutableSequence[int]
    strategy: Strategy  # The one that most questions teach.
    sources: collections.Counter[str | None]
    fingerprint: str
    row_numbers: Sequence[int]
    # Of which replies are not trained. It stands apart from `fingerprint`, which stored runs hold without it.
    untrained_digest: str = ""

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


def thinking_for(dataset: datasets.Dataset, processor: ProcessorMixin, asked: bool | None) -> bool | None:
    """The value of `thinking` to train with. Unless it was given, it is on if a trained reply has thoughts."""
    if asked is None:
        for row in iterate_rows(dataset.select_columns(["history", "rationale", "answer", "reasoning_content"])):
            replies = [(turn["content"], turn["reasoning_content"]) for turn in row["history"][1::2] if turn["trained"]]
            replies.append((row["rationale"] or row["answer"] or "", row["reasoning_content"]))
            if any(split_reply(*reply).thoughts for reply in replies):
                return True
    return choose_thinking(processor, asked)


def check_rows(dataset: datasets.Dataset, measurer: RowMeasurer) -> DataSummary:
    problems = Problems(row_numbers(dataset))
    summary = summarize_rows(dataset, measurer, problems)
    problems.raise_if_any("cannot be trained on")
    return summary


def summarize_rows(dataset: datasets.Dataset, measurer: RowMeasurer, problems: Problems) -> DataSummary:
    """It has an entry for every row, also for those that it adds to `problems`."""
    records = find_problems(dataset, problems)
    summary = DataSummary(records, [], [], array.array("q"), "cod", collections.Counter(), "", problems.row_numbers)
    in_understanding: collections.Counter[Strategy] = collections.Counter()
    in_other_rows: collections.Counter[Strategy] = collections.Counter()
    digest, untrained = xxhash.xxh3_128(), xxhash.xxh3_128()
    for position, record in enumerate(logging.tqdm(records, desc="Checking rows", delay=5, leave=False)):
        # A broken image is a problem already. A stand-in for it lets the rest of its row be checked.
        record["images"] = [image if isinstance(image, Medium) else _STAND_IN for image in record["images"]]
        try:
            keys, length, text = measurer.estimate(record)
        except InputError as error:
            problems.add(position, record["id"], error)
            keys, length, text = tuple(image.digest for image in record_media(record | {"audios": []})), 0, b""
        if _STAND_IN.digest in keys:
            keys, length = (), 0
        summary.pools.append(record["pool"] and sys.intern(record["pool"]))
        summary.image_keys.append(keys)
        summary.estimated_lengths.append(length)
        summary.sources[record["source"]] += 1
        if record["answer"] is not None:
            strategies = in_understanding if record["pool"] == UNDERSTANDING else in_other_rows
            strategies[taught_strategy(record)] += 1
        digest.update(f"{record['pool']}{keys}".encode() + text)
        if switched_off := [index for index, turn in enumerate(record["history"][1::2]) if not turn["trained"]]:
            untrained.update(f"{position}{switched_off}".encode())

    # The rounds end on reasoning rows, so those say what the model is for.
    if strategies := in_other_rows or in_understanding:
        [(summary.strategy, _)] = strategies.most_common(1)
    summary.fingerprint, summary.untrained_digest = digest.hexdigest(), untrained.hexdigest()
    return summary


class RowMeasurer:
    def __init__(self, collator: RecordCollator, max_length: int | None) -> None:
        self.collator = collator
        self.max_length = max_length
        # Whether an answer can be given in words is slow to tell, and changes the length by one option at most.
        prompts = dataclasses.replace(collator.prompts, answer_in_words=False)
        self._by_letter = dataclasses.replace(collator, prompts=prompts)
        self._template_lengths: dict[tuple[object, ...], int] = {}

    def layout(self, image: Medium) -> PreparedMedium:
        return self.collator.encoder.media.layout(image)

    def estimate(self, record: Record) -> tuple[tuple[str, ...], int, bytes]:
        """The digests of the row's images, its estimated length and its text."""
        messages = self._by_letter.messages(record)
        images = media_of(messages)
        texts = [part.get("text", "") for message in messages for part in message["content"]]
        thoughts = [message["reasoning_content"] for message in messages if "reasoning_content" in message]
        text = "\0".join(texts + thoughts).encode()
        if self.collator.encoder.template.refuses_thoughts and has_thoughts(messages):
            raise InputError("its reply has thoughts, but `thinking` is off. Turn it on, or remove them.")
        fixed_length = self._template_length(messages) + sum([self.layout(image).num_tokens for image in images])
        # A token holds at least a byte, so most rows are known to fit without being tokenised.
        most = fixed_length + len(text) + max(map(len, map(str.encode, record["choices"])), default=0)
        limit = self.max_length or math.inf
        if most + _SLACK_TOKENS > limit and (length := self.count_tokens(record)) > limit:
            raise InputError(
                f"it takes {length:,} tokens, but `max_length` is {self.max_length:,}. Shorten or remove it."
            )
        return tuple([image.digest for image in images]), fixed_length + len(text) // _BYTES_PER_TOKEN, text

    def count_tokens(self, record: Record) -> int:
        """Of the row's longest sequence. An earlier turn with thoughts may be longer than the chat without them."""
        return max(len(chat.ids) for chat in self.collator.encode(self.collator.messages(record), self.layout))

    def _template_length(self, messages: list[Message]) -> int:
        """Labels one chat of each shape, which also shows whether the template takes such chats."""
        shape = tuple([(one["role"], len(one), *[part["type"] for part in one["content"]]) for one in messages])
        if shape not in self._template_lengths:
            blank = [
                message
                | {"content": [part | {"text": "x"} for part in message["content"]]}
                | dict.fromkeys(message.keys() & {"reasoning_content"}, "x")
                for message in messages
            ]
            chat = next(self.collator.encode(blank, self.layout))
            self._template_lengths[shape] = len(chat.ids) - sum(span.end - span.start - 1 for span in chat.media)
        return self._template_lengths[shape]
