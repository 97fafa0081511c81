"""Messages to token ids, position ids and labels, for training and generation alike."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ProcessorMixin

from ..errors import InputError
from ..media import Medium
from ..runtime.devices import Tensors
from ..runtime.families import GRID, Family
from .media_inputs import MediaProcessor, PreparedMedium
from .messages import Message, media_of
from .template import ChatTemplate, common_prefix_length
from .training_text import EDGE, texts_to_train

IGNORED = -100

# `MediaProcessor.prepare` or `MediaProcessor.layout`, perhaps behind a cache.
type Prepare = Callable[[Medium], PreparedMedium]
type Media = Sequence[tuple[Medium, PreparedMedium]]


class MediaSpan(NamedTuple):
    """The tokens `start:end` of a chat stand for this medium."""

    start: int
    end: int
    medium: Medium
    prepared: PreparedMedium


@dataclasses.dataclass
class EncodedChat:
    ids: list[int]
    labels: list[int]  # The ids of the replies and of their stop tokens, and IGNORED elsewhere.
    media: list[MediaSpan]

    def identity(self) -> list[int]:
        """The ids, with a number from each medium's digest in place of its tokens: all images have the same ids."""
        identity = list(self.ids)
        for start, end, medium, _ in self.media:
            identity[start:end] = [~int(medium.digest, 16)] * (end - start)
        return identity


class ChatEncoder:
    """It holds no model, so that dataloader workers can take a copy."""

    def __init__(self, processor: ProcessorMixin, family: Family | None = None, thinking: bool | None = None) -> None:
        self.template = ChatTemplate(processor, thinking)
        self.media = MediaProcessor(processor)
        self.tokenizer = processor.tokenizer
        self.family = family

    def prompt(self, messages: list[Message], prepare: Prepare) -> EncodedChat:
        """The chat, ready for the model's reply."""
        media = [(medium, prepare(medium)) for medium in media_of(messages)]
        ids = self.template.tokenize(self._with_margins(self.template.render(messages, True), media))
        return self._expand(ids, [IGNORED] * len(ids), media)

    def labelled(self, messages: list[Message], prepare: Prepare) -> Iterator[EncodedChat]:
        """The sequences that teach the chat's trained replies. The first is the whole chat, and mostly the only one."""
        for text, replies, shown in texts_to_train(self.template, messages):
            media = [(medium, prepare(medium)) for medium in media_of(shown)]
            yield self._expand(*self._label(text, replies, media), media)

    def _label(self, text: str, replies: list[range], media: Media) -> tuple[list[int], list[int]]:
        """Ids with labels on these ranges of the text, and on the stop token after each."""
        edges = [edge for reply in replies for edge in (reply.start, reply.stop)]
        pieces = [text[start:stop] for start, stop in itertools.pairwise([0, *edges])]
        pieces = self._with_margins(EDGE.join(pieces), media).split(EDGE)
        template, stop = self.template, self.template.stop_token_id
        ids = template.tokenize("".join(pieces))
        offsets, labels = _token_offsets(pieces, template.tokenize), [IGNORED] * (len(ids) + 1)
        if not template.closes_replies:
            ids.append(stop)
        for start, end in itertools.batched(offsets, 2, strict=True):
            end -= template.closes_replies
            labels[start : end + 1] = [*ids[start:end], stop]
        return ids, labels[: len(ids)]

    def plain_caption(self, messages: list[Message], prepare: Prepare) -> Iterator[EncodedChat]:
        """The images and the last reply with no chat text around them, as in the paper's first stage."""
        media = [(medium, prepare(medium)) for medium in media_of(messages)]
        prompt = self.tokenizer.encode(self._with_margins(self.media.placeholder("image") * len(media), media))
        text = messages[-1]["content"][0]["text"]
        caption = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        caption.append(self.template.stop_token_id)
        yield self._expand([*prompt, *caption], [*[IGNORED] * len(prompt), *caption], media)

    def position_ids(self, chat: EncodedChat) -> torch.Tensor:
        """(axes, tokens). A model cannot number the tokens itself once several chats are one sequence."""
        axes = self.family.position_axes if self.family else 1
        positions = torch.arange(len(chat.ids)).repeat(axes, 1)
        for start, end, _, prepared in chat.media if axes > 1 else ():
            # Under M-RoPE an image's tokens count its rows and columns, and the text goes on after the larger count.
            sides = (prepared.tensors[GRID][0, 1:] // self.media.processor.image_processor.merge_size).tolist()
            offsets = torch.cartesian_prod(*map(torch.arange, [1, *sides])).T
            positions[:, start:end] = positions[0, start] + offsets
            positions[:, end:] -= end - start - max(sides)
        return positions

    def reach(self, chat: EncodedChat) -> torch.Tensor:
        """For each token of an image, the position of that image's last one. For any other token, its own."""
        is_image = torch.isin(torch.tensor(chat.ids), torch.tensor(self.media.processor.image_token_ids))
        ends_a_run = ~(is_image & is_image.roll(-1))
        return torch.arange(len(chat.ids)).where(ends_a_run, len(chat.ids)).flip(0).cummin(0).values.flip(0)

    def boundaries(self, chat: EncodedChat) -> list[int]:
        """The lengths at which a medium or a turn ends, which is where chats about one image part ways."""
        turn_ends = (place + 1 for place, token in enumerate(chat.ids) if token == self.template.stop_token_id)
        ends = sorted({*turn_ends, *(span.end for span in chat.media)})
        # A recurrent layer would take a piece of one token for a decoding step.
        return [end for before, end in itertools.pairwise([0, *ends]) if end - before > 1]

    def padded(self, chats: Sequence[EncodedChat], side: str) -> Tensors:
        """A batch as the processor would make it, without the pixels."""
        ids = [torch.tensor(chat.ids) for chat in chats]
        filler = self.template.stop_token_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        batch = {
            "input_ids": pad_sequence(ids, True, filler, side),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True, 0, side),
        }
        media = [span.prepared for chat in chats for span in chat.media]
        for key in {key for prepared in media for key in prepared.token_type_keys}:
            batch[key] = torch.tensor(self.media.processor.create_mm_token_type_ids(batch["input_ids"]))
        if grids := [prepared.tensors[GRID] for prepared in media if GRID in prepared.tensors]:
            batch[GRID] = torch.cat(grids)
        return batch

    def _with_margins(self, text: str, media: Media) -> str:
        for kind in {medium.kind for medium, _ in media}:
            placeholder = self.media.placeholder(kind)
            texts = [placeholder.join(prepared.margins) for medium, prepared in media if medium.kind == kind]
            text = self.template.replace(text, placeholder, texts)
        return text

    def _expand(self, ids: list[int], labels: list[int], media: Media) -> EncodedChat:
        """Put each medium's tokens in place of its placeholder."""
        spans, end = [], 0
        for medium, prepared in media:
            placeholder = self.media.placeholder(medium.kind)
            try:
                start = ids.index(self.tokenizer.convert_tokens_to_ids(placeholder), end)
            except ValueError:
                raise InputError(f"the chat template writes no {placeholder} for its {medium.kind}.") from None
            ids[start : start + 1], labels[start : start + 1] = prepared.ids, [IGNORED] * len(prepared.ids)
            spans.append(MediaSpan(start, end := start + len(prepared.ids), medium, prepared))
        return EncodedChat(ids, labels, spans)


def _token_offsets(pieces: list[str], tokenize: Callable[[str], list[int]]) -> list[int]:
    """Where each piece ends in the tokens of all of them. A token that spans two pieces counts for the later one."""
    offsets, length = [], len(tokenize(pieces[0]))
    # Only three pieces are tokenised at a time, which keeps a long chat linear. The first gives the other two context.
    for before, piece, following in zip(["", *pieces], pieces, pieces[1:], strict=False):
        shorter, longer = tokenize(before + piece), tokenize(before + piece + following)
        offsets.append(length - len(shorter) + common_prefix_length(shorter, longer))
        length += len(longer) - len(shorter)
    return [*offsets, length]
