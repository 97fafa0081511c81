"""Messages to token ids, position ids and labels, for training and generation alike."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from transformers import ProcessorMixin

from ..errors import InputError
from ..media import Medium
from ..runtime.families import GRID, Family
from .media_inputs import MediaProcessor, PreparedMedium
from .messages import Message, media_of
from .template import ChatTemplate

IGNORED = -100
# A generation prompt may end in a few tokens that a finished turn lacks, such as an empty thinking block.
_LONGEST_PROMPT_ENDING = 8

# `MediaProcessor.prepare` or `MediaProcessor.layout`, perhaps behind a cache.
type Prepare = Callable[[Medium], PreparedMedium]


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


class ChatEncoder:
    """It holds no model, so that dataloader workers can take a copy."""

    def __init__(self, processor: ProcessorMixin, family: Family | None = None) -> None:
        self.template = ChatTemplate(processor)
        self.media = MediaProcessor(processor)
        self.tokenizer = processor.tokenizer
        self.family = family

    def prompt(self, messages: list[Message], prepare: Prepare) -> EncodedChat:
        """The chat, ready for the model's reply."""
        media = [(medium, prepare(medium)) for medium in media_of(messages)]
        ids = self._tokenize(self.template.render(messages, add_generation_prompt=True), media)
        return self._expand(ids, [IGNORED] * len(ids), media)

    def labelled(self, messages: list[Message], prepare: Prepare) -> EncodedChat:
        """The chat with labels on its trained replies."""
        template, media = self.template, [(medium, prepare(medium)) for medium in media_of(messages)]

        def tokenize(turns: list[Message], add_generation_prompt: bool = False) -> list[int]:
            text = template.render(turns, add_generation_prompt)
            return self._tokenize(text if add_generation_prompt or template.closes_replies else text.rstrip(), media)

        ids, stop = tokenize(messages), template.stop_token_id
        if not template.closes_replies:
            ids.append(stop)
        labels = [IGNORED] * len(ids)
        for index in (index for index, message in enumerate(messages) if message["trained"]):
            # A reply starts where generation would start, and users' text cannot hold the stop token.
            prompt = tokenize(messages[:index], add_generation_prompt=True)
            start = common_prefix_length(prompt, ids)
            if len(prompt) - start > _LONGEST_PROMPT_ENDING or stop not in ids[start:]:
                raise InputError("the chat template rewrites earlier turns, so the replies in it cannot be found.")
            end = ids.index(stop, start) if template.closes_replies else len(tokenize(messages[: index + 1]))
            labels[start : end + 1] = [*ids[start:end], stop]
        return self._expand(ids[: end + 1], labels[: end + 1], media)

    def plain_caption(self, messages: list[Message], prepare: Prepare) -> EncodedChat:
        """The images and the last reply with no chat text around them, as in the paper's first stage."""
        media = [(medium, prepare(medium)) for medium in media_of(messages)]
        prompt = self.tokenizer.encode(self._with_margins(self.media.placeholder("image") * len(media), media))
        text = messages[-1]["content"][0]["text"]
        caption = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        caption.append(self.template.stop_token_id)
        return self._expand([*prompt, *caption], [*[IGNORED] * len(prompt), *caption], media)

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

    def _tokenize(self, text: str, media: Sequence[tuple[Medium, PreparedMedium]]) -> list[int]:
        return self.template.tokenize(self._with_margins(text, media))

    def _with_margins(self, text: str, media: Sequence[tuple[Medium, PreparedMedium]]) -> str:
        for kind in {medium.kind for medium, _ in media}:
            placeholder = self.media.placeholder(kind)
            texts = [placeholder.join(prepared.margins) for medium, prepared in media if medium.kind == kind]
            text = self.template.replace(text, placeholder, texts)
        return text

    def _expand(self, ids: list[int], labels: list[int], media: Sequence[tuple[Medium, PreparedMedium]]) -> EncodedChat:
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


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))
