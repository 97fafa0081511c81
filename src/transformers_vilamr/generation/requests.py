"""What the strategies ask of a back end, and what they get back."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Protocol

from ..chat.messages import Message
from .endpoint import EndpointRowError

FinishReason = Literal["stop", "length"]


@dataclasses.dataclass
class Completion:
    text: str
    num_tokens: int  # The stop token included.
    finish_reason: FinishReason
    # The text and the log-probability of each token before the stop token, if the turn asked for them.
    token_logprobs: list[tuple[str, float]] | None = None
    # What the back end kept of its work, if the turn asked it to.
    context: object = None


@dataclasses.dataclass
class Request:
    """A reply to generate. With `max_new_tokens=0` the chat is only read, for the sake of its follow-ups."""

    messages: list[Message]
    max_new_tokens: int
    then: Callable[[Completion], Sequence[Request]]  # Takes the result, and gives the turns that it makes possible.
    row_name: str
    seed: int
    context: object = None  # From an earlier completion, whose chat starts like this one.
    keep_context: bool = False
    needs_logprobs: bool = False
    on_text: Callable[[str], None] | None = None
    # In place of `then`, if an endpoint refuses this turn but may answer others. Without it, the run stops.
    on_error: Callable[[EndpointRowError], Sequence[Request]] | None = None


class RequestQueue:
    """Turns that wait. Follow-ups go first and new ones are made on demand, so few contexts are alive at a time."""

    def __init__(self, turns: Iterable[Request]) -> None:
        self._new = iter(turns)
        self._waiting: collections.deque[Request] = collections.deque()

    def pop(self) -> Request | None:
        return self._waiting.popleft() if self._waiting else next(self._new, None)

    def put_back(self, turns: Sequence[Request]) -> None:
        self._waiting.extendleft(reversed(turns))

    def complete(self, turn: Request, completion: Completion) -> None:
        self.put_back(turn.then(completion))


class Backend(Protocol):
    def check(self, messages: list[Message], reserved_tokens: int) -> None:
        """Raise a `ValueError` if this chat, grown by `reserved_tokens`, cannot be answered."""

    def run(self, queue: RequestQueue) -> None:
        """Complete turns until none is left."""
