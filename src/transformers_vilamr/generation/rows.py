"""A turn inside the engine: its tokens, and what of them an earlier turn has read already."""

import dataclasses
import random

import torch

from .. import media
from ..data.media_inputs import PreparedMedium, Tensors, concatenate
from ..data.messages import media_parts
from ..data.tokenization import common_prefix_length
from .key_values import Snapshot
from .local import LocalModel
from .turns import Turn
from .unpadded import position_function


@dataclasses.dataclass
class Context:
    """What a finished row leaves to its follow-ups."""

    # The ids, with each medium's content key in place of its placeholders: equal ids need not mean equal images.
    identity: list[int | str]
    snapshot: Snapshot
    media: dict[str, PreparedMedium]


class Row:
    def __init__(self, turn: Turn, local: LocalModel) -> None:
        self.turn = turn
        self.context = turn.context if isinstance(turn.context, Context) else None
        self.media = dict(self.context.media) if self.context else {}

        text = local.chat.render(turn.messages, add_generation_prompt=True)
        keys: list[tuple[str, str]] = []
        for part in media_parts(turn.messages):
            key = media.content_key(part[part["type"]])
            if key not in self.media:
                self.media[key] = local.media.prepare(part)
            keys.append((local.media.placeholder(part["type"]), key))
        for placeholder in {placeholder for placeholder, _ in keys}:
            texts = [self.media[key].text for its_placeholder, key in keys if its_placeholder == placeholder]
            text = local.chat.expand(text, placeholder, texts)

        self.ids = local.chat.tokenize(text)
        self.prompt_length = len(self.ids)
        self.max_length = self.prompt_length + local.room_for_reply(self.prompt_length, turn.max_new_tokens)
        self._prompt_identity: list[int | str] = list(self.ids)
        self._media_starts: list[tuple[int, str]] = []
        end = 0
        for placeholder, key in keys:
            token = local.chat.tokenizer.convert_tokens_to_ids(placeholder)
            self._media_starts.append((self.ids.index(token, end), key))
            for _ in range(self.media[key].text.count(placeholder)):
                end = self.ids.index(token, end) + 1
                self._prompt_identity[end - 1] = key

        self._positions = position_function(local.model)(
            self.ids, concatenate([self.media[key].grid for _, key in keys])
        )
        self._position_shift = int(self._positions.max()) + 1 - self.prompt_length

        # At least the last token is read again, for its logits. It is never a medium's.
        self.reusable = common_prefix_length(self.context.identity, self._prompt_identity[:-1]) if self.context else 0
        self.num_cached = 0
        self.logprobs: list[float] = []
        self.generator = random.Random(turn.seed)
        self.streamed_text = ""

    @property
    def generated(self) -> list[int]:
        return self.ids[self.prompt_length :]

    def unread_media(self) -> list[Tensors]:
        return [self.media[key].tensors for start, key in self._media_starts if start >= self.num_cached]

    def positions(self, count: int) -> torch.Tensor:
        """Of the next `count` tokens that the model reads."""
        start, stop = self.num_cached, self.num_cached + count
        beyond_prompt = torch.arange(max(start, self.prompt_length), max(stop, self.prompt_length))
        beyond_prompt = (beyond_prompt + self._position_shift).expand(len(self._positions), -1)
        return (
            beyond_prompt
            if start >= self.prompt_length
            else torch.cat([self._positions[:, start:stop], beyond_prompt], 1)
        )

    def to_context(self, snapshot: Snapshot) -> Context:
        return Context([*self._prompt_identity, *self.generated][: self.num_cached], snapshot, self.media)
