"""What the strategies ask of a back end, and what they get back."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol

from ..chat.messages import Message
from ..errors import InputError, RowError
from .structure import Schema

FinishReason = Literal["stop", "length"]
type Alternatives = Sequence[tuple[int, float]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the engine chooses a request's tokens. The fields mean what they do in Transformers."""

    temperature: float = 0.0  # Greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    logits_processors: tuple[Callable[..., Any], ...] = ()


@dataclasses.dataclass
class Completion:
    text: str  # Without the thoughts.
    num_tokens: int  # The stop token included.
    finish_reason: FinishReason
    # The text and the log-probability of each token before the stop token, if the request asked for them.
    token_logprobs: list[tuple[str, float]] | None = None
    # What the back end kept of its work, if the request asked it to.
    context: object = None
    thoughts: str | None = None
    token_ids: Sequence[int] = ()  # From a local model, with the stop token.
    prompt_tokens: int = 0  # From a local model.
    # For each token, the ids and log-probabilities of the likeliest ones in its place, if the request asked for them.
    top_logprobs: Sequence[Alternatives] = ()


@dataclasses.dataclass
class Request:
    """A reply to generate. With `max_new_tokens=0` the chat is only prefilled, for the sake of its follow-ups."""

    messages: list[Message]
    max_new_tokens: int
    then: Callable[[Completion], Sequence[Request]]  # Takes the result, and gives the requests that it makes possible.
    row_name: str
    seed: int
    context: object = None  # From an earlier completion, whose chat starts like this one.
    keep_context: bool = False
    needs_logprobs: bool = False
    top_logprobs: int = 0  # How many alternatives a local model lists for each token.
    is_description: bool = False
    schema: Schema | None = None  # That the reply must follow.
    sampling: Sampling | None = None  # For the engine, in place of its default.
    on_text: Callable[[str], None] | None = None
    # In place of `then`, if this request fails but others may succeed. Without it, the run stops.
    on_error: Callable[[Exception], Sequence[Request]] | None = None


class RequestQueue:
    """Requests that wait. Follow-ups go first and new ones are made on demand, so few contexts are alive at a time."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._new = iter(requests)
        self._waiting: collections.deque[Request] = collections.deque()

    def pop(self) -> Request | None:
        return self._waiting.popleft() if self._waiting else next(self._new, None)

    def put_back(self, requests: Sequence[Request]) -> None:
        self._waiting.extendleft(reversed(requests))

    def complete(self, request: Request, completion: Completion) -> None:
        self.put_back(request.then(completion))

    def fail(self, request: Request, reason: InputError) -> None:
        error = RowError(request.row_name, reason)
        if request.on_error is None:
            raise error from None
        self.put_back(request.on_error(error))


class Backend(Protocol):
    def check(self, messages: list[Message], reserved_tokens: int) -> int | None:
        """
        Raise an `InputError` if this chat, grown by `reserved_tokens`, cannot be answered.

        Returns the number of its image tokens, if the back end can tell.
        """

    def run(self, queue: RequestQueue) -> None:
        """Complete requests until none is left."""
