"""The one thread that runs the model. Jobs come from the event loop, and their events go back to it."""

import asyncio
import collections
import contextlib
import dataclasses
import queue
import secrets
import threading
import traceback
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedModel, ProcessorMixin, logging

from ..chat.prompts import Prompts, Strategy, choose_thinking
from ..data.checking import CheckedRecords
from ..data.record import has_media
from ..errors import InputError
from ..generation.local import LocalModel, NaNLogitsError
from ..generation.requests import Completion, Request
from ..generation.strategies import Planner, Reply, Stage, media_identity
from ..generation.structure import Schema
from ..runs.fingerprints import digest
from .batching import open_batcher
from .limits import Limits

logger = logging.get_logger(__name__)

# Their text is small, so they outlast their images' KV cache.
_MOST_DESCRIPTIONS = 1024


class QueueFullError(RuntimeError):
    """The client may try again."""


class Text(NamedTuple):
    stage: Stage
    text: str


class Answer(NamedTuple):
    reply: Reply
    completion: Completion  # Of the last turn.


@dataclasses.dataclass(kw_only=True, eq=False)
class Job:
    """One question, with the arguments of `generate`."""

    records: CheckedRecords
    strategy: Strategy | None = None
    max_new_tokens: int = 512
    max_description_tokens: int = 256
    confidence_threshold: float = 0.8
    seed: int | None = None
    sampling: dict[str, Any] = dataclasses.field(default_factory=dict)  # Fields of `GenerationConfig`.
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # How many alternatives to list for each token. None lists not even its own.
    schema: Schema | None = None
    streams: bool = False


class Ticket:
    """The event loop's end of a job."""

    def __init__(self, job: Job) -> None:
        self.job, self._loop = job, asyncio.get_running_loop()
        self._events: asyncio.Queue[Text | Answer | Exception | None] = asyncio.Queue()

    def send(self, event: Text | Answer | Exception | None) -> None:
        """From any thread. None says that the job has passed its checks."""
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    @property
    def has_event(self) -> bool:
        return not self._events.empty()

    async def next_event(self) -> Text | Answer | None:
        if isinstance(event := await self._events.get(), Exception):
            raise event
        return event


@dataclasses.dataclass(eq=False)
class _Turn:
    """A request that the model is working on. Several jobs may wait for one description."""

    request: Request
    key: Hashable
    waiting: dict[_Progress, Request]
    streamed_text: str = ""

    def stream(self, text: str) -> None:
        self.streamed_text += text
        for request in self.waiting.values():
            if request.on_text:
                request.on_text(text)


class _Progress:
    """The worker's end of a job."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket, self.job = ticket, ticket.job
        self.turn: _Turn | None = None
        self.completion = Completion("", 0, "stop")
        self._written = self._sent = ""

    def stream(self, stage: Stage, text: str) -> None:
        if stage == "description":
            self.ticket.send(Text(stage, text))
            return
        self._written += text
        stops, written = self.job.stop, self._written
        # The last characters may turn out to open a stop string, which is no part of the reply.
        ends = [len(written) - max(map(len, stops), default=0), *(written.find(one) for one in stops if one in written)]
        self._send_up_to(written[: max(min(ends), 0)].rstrip())

    def finish(self, _: int, reply: Reply) -> None:
        if self.job.streams:
            self._send_up_to(reply.text)
        self.ticket.send(Answer(reply, dataclasses.replace(self.completion, context=None)))

    def _send_up_to(self, text: str) -> None:
        if len(text) > len(self._sent):
            self.ticket.send(Text("reply", text[len(self._sent) :]))
            self._sent = text


class Worker:
    """
    Only its thread uses the tokenizer, since keeping a client's control tokens as text flips a switch in that.

    Args:
        strategy: For the jobs that name none. Defaults to the model's own.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        processor: ProcessorMixin,
        limits: Limits,
        strategy: Strategy | None = None,
        thinking: bool | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.model, self.processor, self.limits, self._batch_size = model, processor, limits, batch_size
        self.thinking = choose_thinking(processor, thinking)
        prompts = Prompts.from_processor(processor)
        self.prompts = dataclasses.replace(prompts, strategy=strategy or prompts.strategy)
        self.local = LocalModel(model, processor, {}, thinking)
        self.local.context_length = min(self.local.context_length or limits.context_tokens, limits.context_tokens)
        self._batcher = open_batcher(self.local, batch_size, limits.cache_bytes)
        self.num_requests = 0
        # A ticket comes twice: to start its job, and to withdraw what is left of it. None stops the thread.
        self._inbox: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._jobs: dict[Ticket, _Progress] = {}
        self._turns: dict[int, _Turn] = {}  # By the identities of their requests.
        self._describing: dict[Hashable, _Turn] = {}
        self._descriptions: collections.OrderedDict[Hashable, Completion] = collections.OrderedDict()
        self._thread = threading.Thread(target=self._work, name="vilamr-model", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def num_generating(self) -> int:
        return len(self._turns)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    @contextlib.contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Taken on the event loop before a request is read, so that the limit bounds the memory too."""
        if self.num_requests >= self.limits.requests:
            raise QueueFullError(f"The server has its limit of {self.limits.requests} requests. Try again soon.")
        self.num_requests += 1
        try:
            yield
        finally:
            self.num_requests -= 1

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[Ticket]:
        """Leaving the block stops the job, wherever it is."""
        self._inbox.put(ticket := Ticket(job))
        try:
            yield ticket
        finally:
            self._inbox.put(ticket)

    def _work(self) -> None:
        while True:
            # Those that come meanwhile wait for a step, so that a flood cannot stall the running ones.
            for _ in range(self._inbox.qsize() or not self._batcher.is_busy):
                if (ticket := self._inbox.get()) is None:
                    return
                if progress := self._jobs.pop(ticket, None):
                    self._withdraw(progress)
                else:
                    self._start(ticket)
            if self._batcher.is_busy:
                self._step()

    def _start(self, ticket: Ticket) -> None:
        job = ticket.job
        self._jobs[ticket] = progress = _Progress(ticket)
        with _failing_alone(progress):
            planner = Planner(
                records=job.records,
                prompts=dataclasses.replace(self.prompts, strategy=job.strategy or self.prompts.strategy),
                max_new_tokens=job.max_new_tokens,
                max_description_tokens=job.max_description_tokens,
                confidence_threshold=job.confidence_threshold,
                seed=secrets.randbits(32) if job.seed is None else job.seed,
                schema=job.schema,
                on_reply=progress.finish,
                on_text=progress.stream if job.streams else None,
            )
            groups = planner.check(self._batcher.backend)
            ticket.send(None)
            self._submit(progress, planner.requests(groups))

    def _submit(self, progress: _Progress, requests: Iterable[Request]) -> None:
        job, record = progress.job, progress.job.records[0]
        for request in requests:  # One question has one turn at a time.
            if request.is_description:
                self._describe(progress, request)
                continue
            is_described = len(request.messages) > len(record["history"]) + 1 + bool(record["system"])
            # Later questions go on from the image. A description has left a longer prefix already.
            request.keep_context |= has_media(record) and not is_described
            request.needs_logprobs |= job.logprobs is not None
            request.top_logprobs = job.logprobs or 0
            self._open_turn(progress, request, job.sampling | ({"stop_strings": job.stop} if job.stop else {}))

    def _describe(self, progress: _Progress, request: Request) -> None:
        """Without a seed it is greedy, so that one description serves every client."""
        sampling = {} if progress.job.seed is None else progress.job.sampling
        identity = media_identity(progress.job.records[0], with_description=False)
        key = digest([identity, request.max_new_tokens, sampling, request.seed if sampling else None])
        if known := self._descriptions.get(key):
            self._descriptions.move_to_end(key)
            if request.on_text and known.text:
                request.on_text(known.text)
            self._submit(progress, request.then(known))
        elif turn := self._describing.get(key):
            turn.waiting[progress], progress.turn = request, turn
            if request.on_text and turn.streamed_text:
                request.on_text(turn.streamed_text)
        else:
            self._describing[key] = self._open_turn(progress, request, sampling, key)

    def _open_turn(self, progress: _Progress, request: Request, options: dict[str, Any], key: Hashable = None) -> _Turn:
        turn = _Turn(dataclasses.replace(request), key, {progress: request})
        # A client that streams may yet join one that does not.
        turn.request.on_text = turn.stream if request.on_text or request.is_description else None
        request.context = None  # The copy holds it for as long as it is needed.
        self._batcher.submit(turn.request, options)
        self._turns[id(turn.request)] = progress.turn = turn
        return turn

    def _close_turn(self, turn: _Turn) -> None:
        del self._turns[id(turn.request)]
        self._describing.pop(turn.key, None)
        turn.request.on_text = None  # Without this cycle, a job's media are freed at once.
        for progress in turn.waiting:
            progress.turn = None

    def _withdraw(self, progress: _Progress) -> None:
        if turn := progress.turn:
            del turn.waiting[progress]
            if not turn.waiting:
                self._batcher.abort(turn.request)
                self._close_turn(turn)

    def _step(self) -> None:
        try:
            outcomes = self._batcher.step()
        except Exception as error:  # The caches may be in any state, so later jobs get new ones.
            outcomes = [(turn.request, error) for turn in self._turns.values()]
            self._batcher = open_batcher(self.local, self._batch_size, self.limits.cache_bytes)
        for request, result in outcomes:
            self._close_turn(turn := self._turns[id(request)])
            if turn.key and isinstance(result, Completion):
                self._descriptions[turn.key] = dataclasses.replace(result, context=None, token_ids=(), top_logprobs=())
                if len(self._descriptions) > _MOST_DESCRIPTIONS:
                    self._descriptions.popitem(last=False)
            for progress, own in turn.waiting.items():
                with _failing_alone(progress):
                    self._go_on(progress, own, result)

    def _go_on(self, progress: _Progress, request: Request, result: Completion | Exception) -> None:
        if isinstance(result, Exception):
            raise result
        if progress.job.stop and not request.is_description:
            result.thoughts, result.text = self.local.decode(result.token_ids, progress.job.stop)
        progress.completion = dataclasses.replace(result, context=None)
        self._submit(progress, request.then(result))


def is_clients_mistake(error: BaseException) -> bool:
    return isinstance(error, InputError) and not isinstance(error, NaNLogitsError)


def log_fault(error: BaseException) -> None:
    """The stack without the error's words, which may quote a prompt."""
    words = f": {error}" if isinstance(error, NaNLogitsError) else ""
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error(f"A request failed.\n{stack}{type(error).__name__}{words}")


@contextlib.contextmanager
def _failing_alone(progress: _Progress) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        progress.ticket.send(error)
