"""A request inside the engine: its tokens, and what of them an earlier request has put in the KV cache already."""

import dataclasses
import random
from collections.abc import Sequence

import torch

from ...chat.encoder import ChatEncoder, MediaSpan, common_prefix_length
from ...chat.media_inputs import PreparedMedium
from ...media import Medium
from ...runtime.families import LayerKind
from ..local import LocalModel
from ..requests import Request
from .cache import Snapshot
from .states import Checkpoint

# The stop token of a description and the last token before it are not in the cache, and cost little to read again.
_NEGLIGIBLE_TOKENS = 4


@dataclasses.dataclass
class Context:
    """What a finished request leaves to its follow-ups."""

    identity: list[int]  # Of the tokens in the snapshot.
    snapshot: Snapshot
    checkpoints: dict[int, Checkpoint]  # By length. A recurrent layer can go on only from one of these.
    media: dict[str, PreparedMedium]


class RunningRequest:
    def __init__(self, request: Request, local: LocalModel, kinds: Sequence[LayerKind]) -> None:
        self.request = request
        self.context = request.context if isinstance(request.context, Context) else None
        self._prepared = dict(self.context.media) if self.context else {}
        chat = local.encoder.prompt(request.messages, lambda medium: self._prepare(medium, local.encoder))
        self.ids, self.prompt_length, self._media = chat.ids, len(chat.ids), chat.media
        self.max_length = self.prompt_length + local.room_for_reply(self.prompt_length, request.max_new_tokens)
        self._prompt_positions = local.encoder.position_ids(chat)
        self._position_shift = int(self._prompt_positions.max()) + 1 - self.prompt_length

        self._prompt_identity = chat.identity()
        # At least the last token is read again, for its logits. It is never a medium's.
        self.reusable = common_prefix_length(self.context.identity, self._prompt_identity[:-1]) if self.context else 0
        # Follow-ups differ from the last turn on, but mostly share the media in it.
        ends = [0, *local.encoder.boundaries(chat)[:-1]] if local.encoder.template.closes_replies else [0]
        self.shared_length = max(ends[-1], chat.media[-1].end if chat.media else 0)
        self.checkpoints: dict[int, Checkpoint] = {}
        if self.context and any(kind.recurrent_module for kind in kinds):
            self.reusable = max((length for length in self.context.checkpoints if length <= self.reusable), default=0)
            self.checkpoints = {self.reusable: self.context.checkpoints[self.reusable]} if self.reusable else {}
        self._reach = local.encoder.reach(chat) if any(kind.is_bidirectional_in_images for kind in kinds) else None
        self.num_cached = 0
        self.logprobs: list[float] = []
        self.generator = random.Random(request.seed)
        self.streamed_text = ""

    def _prepare(self, medium: Medium, encoder: ChatEncoder) -> PreparedMedium:
        if medium.digest not in self._prepared:
            self._prepared[medium.digest] = encoder.media.prepare(medium)
        return self._prepared[medium.digest]

    @property
    def generated(self) -> list[int]:
        return self.ids[self.prompt_length :]

    @property
    def is_decoding(self) -> bool:
        return self.num_cached >= self.prompt_length

    def next_ids(self) -> list[int]:
        """What the next step reads. After a restart the reply waits a step, since it may hold a placeholder."""
        return self.ids[self.num_cached : None if self.is_decoding else self.prompt_length]

    def next_positions(self) -> torch.Tensor:
        if not self.is_decoding:
            return self._prompt_positions[:, self.num_cached :]
        positions = torch.arange(self.num_cached + self._position_shift, len(self.ids) + self._position_shift)
        return positions.expand(len(self._prompt_positions), -1)

    def next_reach(self) -> torch.Tensor | None:
        return None if self.is_decoding or self._reach is None else self._reach[self.num_cached :]

    @property
    def adds_nothing(self) -> bool:
        """Whether it is only to be prefilled for its follow-ups, and its context holds what they share already."""
        is_covered = self.context is not None and self.reusable >= self.shared_length - _NEGLIGIBLE_TOKENS
        return is_covered and self.request.max_new_tokens == 0

    def unread_media(self) -> list[MediaSpan]:
        return [span for span in self._media if span.start >= self.num_cached]

    def to_context(self, snapshot: Snapshot, states: Checkpoint) -> Context:
        checkpoints = self.checkpoints | ({self.num_cached: states} if self.generated else {})
        identity = [*self._prompt_identity, *self.generated][: self.num_cached]
        return Context(identity, snapshot, checkpoints, self._prepared)
