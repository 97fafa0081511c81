"""A request inside the engine: its tokens, and how many of them the KV cache holds."""

import dataclasses
import random
from collections.abc import Callable, Sequence

import torch

from ...chat.encoder import MediaSpan
from ...chat.media_inputs import PreparedMedium
from ...runtime.families import LayerKind
from ..local import LocalModel
from ..requests import Alternatives, Request, Sampling
from ..structure import SchemaMask
from .prefixes import Prefix
from .states import Checkpoint

# The stop token of a description and the last token before it are not in the cache, and cost little to read again.
_NEGLIGIBLE_TOKENS = 4


class RunningRequest:
    def __init__(self, request: Request, sampling: Sampling, local: LocalModel, kinds: Sequence[LayerKind]) -> None:
        if request.schema:
            mask = SchemaMask(request.schema, local.vocabulary)
            sampling = dataclasses.replace(sampling, logits_processors=(*sampling.logits_processors, mask))
        self.request, self.sampling, encoder = request, sampling, local.encoder
        chat = encoder.prompt(request.messages, encoder.media.layout)
        self.ids, self.prompt_length, self.media = chat.ids, len(chat.ids), chat.media
        self.max_length = self.prompt_length + local.room_for_reply(self.prompt_length, request.max_new_tokens)
        self._prompt_positions = encoder.position_ids(chat)
        self.position_shift = int(self._prompt_positions.max()) + 1 - self.prompt_length
        self._reach = encoder.reach(chat) if any(kind.is_bidirectional_in_images for kind in kinds) else None

        self.identity = chat.identity()
        self.prompt_key = tuple(self.identity)
        self.opening: object = self.prompt_key[: chat.media[0].end if chat.media else None]
        self.runs_alone = self.max_length > local.short_context_length
        if self.runs_alone:  # Its keys are rotated otherwise than those of any prefix.
            self.opening = object()
        seed = request.seed if sampling.temperature else None
        self.reply_key: object = (self.prompt_key, sampling, seed, request.max_new_tokens, request.needs_logprobs)
        if request.top_logprobs:  # A prefix does not keep them, so no other request's reply will do.
            self.reply_key = object()
        # Follow-ups differ from the last turn on, but mostly share the media in it.
        ends = [0, *encoder.boundaries(chat)[:-1]] if encoder.template.closes_replies else [0]
        self.shared_length = max(ends[-1], chat.media[-1].end if chat.media else 0)

        self.prefix: Prefix | None = None  # What it is to start from.
        self.pixels: dict[str, Callable[[], PreparedMedium]] = {}  # By digest. Another thread may be preparing them.
        self.twins: list[RunningRequest] = []  # They have the same prompt, and wait for this one's prefill.
        self.checkpoints: dict[int, Checkpoint] = {}
        self.num_cached = 0
        self.logprobs: list[float] = []
        self.top_logprobs: list[Alternatives] = []
        self._generator = random.Random(request.seed)
        self.draw = 1 - self._generator.random()  # For the next token. A step that is repeated uses it again.
        self.streamed_text = ""
        self.ran_out_of_memory_alone = False

    def append(self, token: int, logprob: float, alternatives: Alternatives) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.top_logprobs.append(alternatives)
        self.draw = 1 - self._generator.random()

    @property
    def generated(self) -> list[int]:
        return self.ids[self.prompt_length :]

    @property
    def is_decoding(self) -> bool:
        return self.num_cached >= self.prompt_length

    @property
    def reusable(self) -> int:
        return self.prefix.reusable_for(self.identity) if self.prefix else 0

    @property
    def adds_nothing(self) -> bool:
        """Whether it is only to be prefilled for its follow-ups, and a prefix holds what they share already."""
        is_covered = self.prefix is not None and self.reusable >= self.shared_length - _NEGLIGIBLE_TOKENS
        return is_covered and self.request.max_new_tokens == 0

    @property
    def checkpoint_length(self) -> int:
        """Where the recurrent layers' states are to be kept for other requests, or 0."""
        return self.prompt_length - 1 if self.twins else self.shared_length * self.request.keep_context

    def media_from(self, start: int) -> list[MediaSpan]:
        return [span for span in self.media if span.start >= start]

    def next_ids(self) -> list[int]:
        """What the next step reads. After a restart the reply waits a step, since it may hold a placeholder."""
        return self.ids[self.num_cached : None if self.is_decoding else self.prompt_length]

    def next_positions(self) -> torch.Tensor:
        if not self.is_decoding:
            return self._prompt_positions[:, self.num_cached :]
        positions = torch.arange(self.num_cached + self.position_shift, len(self.ids) + self.position_shift)
        return positions.expand(len(self._prompt_positions), -1)

    def next_reach(self) -> torch.Tensor | None:
        return None if self.is_decoding or self._reach is None else self._reach[self.num_cached :]
