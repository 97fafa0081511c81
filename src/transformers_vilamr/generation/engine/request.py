"""A turn inside the engine: its tokens, and what of them an earlier turn has read already."""

import dataclasses
import random
from typing import NamedTuple

import torch

from ... import media
from ...chat.encoder import common_prefix_length
from ...chat.media_inputs import PreparedMedium, Tensors, concatenate
from ...chat.messages import Part, media_parts
from ...runtime.positions import position_function
from ..local import LocalModel
from ..requests import Request
from .cache import Snapshot


@dataclasses.dataclass
class Context:
    """What a finished row leaves to its follow-ups."""

    # The ids, with each medium's content key in place of its placeholders: equal ids need not mean equal images.
    identity: list[int | str]
    snapshot: Snapshot
    media: dict[str, PreparedMedium]


class _Shown(NamedTuple):
    """A medium in a chat."""

    placeholder: str
    key: str


class Row:
    def __init__(self, turn: Request, local: LocalModel) -> None:
        self.turn = turn
        self.context = turn.context if isinstance(turn.context, Context) else None
        self.media = dict(self.context.media) if self.context else {}

        shown = [self._prepare(part, local) for part in media_parts(turn.messages)]
        self.ids = self._tokenize(shown, local)
        self.prompt_length = len(self.ids)
        self.max_length = self.prompt_length + local.room_for_reply(self.prompt_length, turn.max_new_tokens)
        self._prompt_identity: list[int | str] = list(self.ids)
        self._media_starts: list[tuple[int, str]] = []
        self._locate(shown, local)

        grids = concatenate([self.media[key].grid for _, key in shown])
        self._positions = position_function(local.model)(self.ids, grids)
        # A Qwen's image has fewer positions than tokens.
        self._position_shift = int(self._positions.max()) + 1 - self.prompt_length

        # At least the last token is read again, for its logits. It is never a medium's.
        self.reusable = common_prefix_length(self.context.identity, self._prompt_identity[:-1]) if self.context else 0
        self.num_cached = 0
        self.logprobs: list[float] = []
        self.generator = random.Random(turn.seed)
        self.streamed_text = ""

    def _prepare(self, part: Part, local: LocalModel) -> _Shown:
        key = media.content_key(part[part["type"]])
        if key not in self.media:
            self.media[key] = local.media.prepare(part)
        return _Shown(local.media.placeholder(part["type"]), key)

    def _tokenize(self, shown: list[_Shown], local: LocalModel) -> list[int]:
        text = local.chat.render(self.turn.messages, add_generation_prompt=True)
        for placeholder in {medium.placeholder for medium in shown}:
            texts = [self.media[medium.key].text for medium in shown if medium.placeholder == placeholder]
            text = local.chat.expand(text, placeholder, texts)
        return local.chat.tokenize(text)

    def _locate(self, shown: list[_Shown], local: LocalModel) -> None:
        """Note where each medium starts, and put its key in place of its placeholders in the prompt's identity."""
        end = 0
        for placeholder, key in shown:
            token = local.chat.tokenizer.convert_tokens_to_ids(placeholder)
            self._media_starts.append((self.ids.index(token, end), key))
            for _ in range(self.media[key].text.count(placeholder)):
                end = self.ids.index(token, end) + 1
                self._prompt_identity[end - 1] = key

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
        if start >= self.prompt_length:
            return beyond_prompt
        return torch.cat([self._positions[:, start:stop], beyond_prompt], dim=1)

    def to_context(self, snapshot: Snapshot) -> Context:
        return Context([*self._prompt_identity, *self.generated][: self.num_cached], snapshot, self.media)
