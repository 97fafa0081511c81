"""Continuous batching: which requests run in each step. They join and leave the batch at any step."""

import collections
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ...chat.thoughts import without_half_a_mark
from ...errors import InputError
from ...runs.fingerprints import weights_stamp
from ...runtime.devices import free_memory, upload
from ...runtime.families import LayerKind
from ..local import BatchSize, LocalModel, NaNLogitsError
from ..requests import Completion, Request, Sampling
from .cache import rounded_up
from .prefixes import Prefix, PrefixCache
from .request import RunningRequest
from .runner import Runner
from .sampling import Choice, check_sampling, choose


class _StepLimits(NamedTuple):
    """Past these, more work in one step no longer makes it cheaper."""

    requests: int
    prefill_tokens: int
    new_media: int


# A CPU encodes fastest while one image's activations stay in its cache.
_CPU_LIMITS = _StepLimits(requests=64, prefill_tokens=256, new_media=1)
_ACCELERATOR_LIMITS = _StepLimits(requests=256, prefill_tokens=4096, new_media=64)
# Of the memory that is free at the start: for the running requests, and what prefixes leave to the activations.
_CACHE_SHARE_OF_MEMORY, _RESERVED_SHARE_OF_MEMORY = 0.6, 0.1
# A slot's length is a multiple of this, so that a slightly longer request needs no new cache.
_TOKEN_MULTIPLE = 128
_THREADS_FOR_IMAGES = 4


class Outcome(NamedTuple):
    request: Request
    result: Completion | Exception


class Engine:
    """
    `submit` requests at any time, and call `step` while `is_busy`. One thread drives it.

    Args:
        sampling: For the requests that have none of their own.
        batch_size: The most requests that run together.
        prefix_bytes: The memory in which the prefixes and replies of `keep_context` requests stay for later ones.
            With any number, even 0, the engine is long-lived, and notices if the weights change while it is not busy.
    """

    def __init__(
        self,
        local: LocalModel,
        kinds: Sequence[LayerKind],
        sampling: Sampling,
        batch_size: int | None = None,
        prefix_bytes: float | None = None,
    ) -> None:
        self.local, self.kinds, self.sampling, self._prefix_bytes = local, kinds, sampling, prefix_bytes
        self._largest_batch, config = batch_size, local.model.config
        self._start_afresh()
        self._stop_tokens = set(local.config.eos_token_id)
        self._placeholders = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "audio", "video")}
        self.running: list[RunningRequest] = []  # By their slots.
        self.waiting: collections.deque[RunningRequest] = collections.deque()
        self._outcomes: list[Outcome] = []

    def _start_afresh(self) -> None:
        self.runner, self._prefixes = Runner(self.local, self.kinds), PrefixCache(self._prefix_bytes or 0)
        self._stamp = None if self._prefix_bytes is None else weights_stamp(self.local.model)
        is_cpu = self.runner.device.type == "cpu"
        self.limits = _CPU_LIMITS if is_cpu else _ACCELERATOR_LIMITS
        self.batch_size = BatchSize(self._largest_batch or self.limits.requests)
        self._free_at_start = free_memory(self.runner.device)
        self._token_bytes, self._request_bytes = self.runner.cache_bytes()
        # On a CPU, another thread would only take a core from the model.
        self._threads = None if is_cpu else ThreadPoolExecutor(_THREADS_FOR_IMAGES)

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting or self._outcomes)

    @property
    def wants_requests(self) -> bool:
        """Whether too few are waiting to fill the next step, and to have their images prepared ahead."""
        return sum(1 + len(one.twins) for one in self.waiting) < self.limits.requests // 4

    def submit(self, request: Request) -> None:
        """Its outcome comes from a later `step`."""
        if self._stamp and not self.is_busy and weights_stamp(self.local.model) != self._stamp:
            self._start_afresh()
        sampling = request.sampling or self.sampling
        try:
            check_sampling(sampling)
            if request.max_new_tokens < 0:
                raise InputError("`max_new_tokens` cannot be negative.")
            one = RunningRequest(request, sampling, self.local, self.kinds)
            self.local.check_length(one.prompt_length)
        except InputError as error:
            self._outcomes.append(Outcome(request, error))
        else:
            self._enqueue(one)

    def _enqueue(self, one: RunningRequest) -> None:
        prefix = one.prefix = self._prefixes.longest(one.opening, one.identity, one.reply_key)
        one.request.context = None  # It only kept the prefix alive.
        if prefix and prefix.reply and prefix.reply_key == one.reply_key:
            one.ids, one.logprobs = one.ids + prefix.reply[0], prefix.reply[1]
            if error := self._stream(one, is_finished=True):
                self._outcomes.append(Outcome(one.request, error))
            else:
                self._complete(one, prefix)
        elif one.adds_nothing:
            self._complete(one, prefix)
        elif twin := next((other for other in self.waiting if other.prompt_key == one.prompt_key), None):
            twin.twins.append(one)
        else:
            self._prepare_media(one)
            # A follow-up goes first, since its prefix takes memory while it waits.
            self.waiting.insert(0 if prefix else len(self.waiting), one)

    def _prepare_media(self, one: RunningRequest) -> None:
        for span in one.media_from(one.reusable):
            if span.medium.digest not in one.pixels:
                job = functools.partial(self.local.encoder.media.prepare, span.medium)
                one.pixels[span.medium.digest] = (
                    self._threads.submit(job).result if self._threads else functools.cache(job)
                )

    def abort(self, request: Request) -> None:
        """Drop a request, wherever it is. It gets no outcome."""
        self._outcomes = [outcome for outcome in self._outcomes if outcome.request is not request]
        for one in [*self.running, *self.waiting]:
            one.twins = [twin for twin in one.twins if twin.request is not request]
            if one.request is request:
                with _without_gradients():
                    self._remove(one)

    def step(self) -> list[Outcome]:
        """Give each running request its next token, and return the requests that have ended."""
        with _without_gradients():
            try:
                self._admit()
                if self.running:
                    self._advance()
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
                self._make_room(error.with_traceback(None))  # Its frames hold the activations.
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _admit(self) -> None:
        # A placeholder that a model generated would be mistaken for part of a new request's image.
        if self.waiting and any(self._placeholders.intersection(one.ids[one.num_cached :]) for one in self.running):
            return
        _, prefill_tokens, new_media = self.limits
        while self.waiting and len(self.running) < self.batch_size.current and min(prefill_tokens, new_media) > 0:
            new = self.waiting[0]
            if self.running and (new.runs_alone or self.running[0].runs_alone):
                return
            # A request ahead of it may have left a longer prefix since.
            new.prefix = self._prefixes.longest(new.opening, new.identity, None)
            self._prepare_media(new)
            unread = new.media_from(new.reusable)
            try:
                for span in unread:
                    new.pixels[span.medium.digest]()
            except Exception as error:  # An image processor may refuse an image with any error.
                if should_reduce_batch_size(error):
                    raise
                self._fail(new, error)
                continue
            if not self._reserve_slot(new):
                return
            self.runner.start(len(self.running), new)
            self.running.append(self.waiting.popleft())
            new.prefix = None  # The last follow-up to start frees it.
            prefill_tokens -= new.prompt_length - new.num_cached
            new_media -= len(unread)

    def _reserve_slot(self, new: RunningRequest) -> bool:
        needed, cache = len(self.running) + 1, self.runner.cache
        if needed <= cache.slots and new.max_length <= cache.tokens:
            return True
        tokens = rounded_up(max(one.max_length for one in (new, *self.running)), _TOKEN_MULTIPLE)
        affordable = int(
            _CACHE_SHARE_OF_MEMORY * self._free_at_start / (tokens * self._token_bytes + self._request_bytes)
        )
        if self.running and needed > affordable:
            return False
        # Room for those that wait, and as many again, since each resize copies the cache.
        expected = 2 * (len(self.running) + sum(1 + len(one.twins) for one in self.waiting)) - 1
        self.runner.resize(max(needed, min(expected, affordable, self.batch_size.current)), tokens, self.running)
        return True

    def _advance(self) -> None:
        running, logits = list(self.running), self.runner.step(self.running)
        # After a restart, a request is still reading its own reply again, and must not draw another number.
        rows = [row for row, one in enumerate(running) if one.num_cached == len(one.ids) < one.max_length]
        choosing = logits[upload(rows, logits.device)] if 0 < len(rows) < len(running) else logits
        choices: dict[int, Choice | Exception] = {}
        if rows:
            choices.update(zip(rows, choose(choosing, [running[row] for row in rows]), strict=True))
        if len(rows) < len(running):  # One that only prefills must not leave NaNs to its follow-ups either.
            has_nan = logits.amax(-1).isnan().tolist()
            choices |= {row: NaNLogitsError() for row in range(len(running)) if has_nan[row]}
        for row, choice in choices.items():
            if isinstance(choice, Exception):
                # A NaN that stayed in the slot would reach its next request, through any mask.
                self.runner.cache.clear(row, running[row].num_cached)
        for row, choice in choices.items():
            if isinstance(choice, Exception):
                self._fail(running[row], choice)
            else:
                running[row].append(*choice)
        for slot, one in reversed(list(enumerate(self.running))):
            one.pixels = {}
            is_finished = self._has_stopped(one) or len(one.ids) >= one.max_length
            if error := self._stream(one, is_finished):
                self._fail(one, error)
                continue
            is_kept = is_finished and one.request.keep_context
            prefix = self._keep(slot, one, is_finished) if is_kept or one.twins else None
            self._release_twins(one, prefix)
            if is_finished:
                self._remove(one)
                self._complete(one, prefix if is_kept else None)
                self.batch_size.count_finished()

    def _has_stopped(self, one: RunningRequest) -> bool:
        if len(one.ids) == one.prompt_length:
            return False
        if stops := one.sampling.stop_strings:
            decode, longest = self.local.encoder.tokenizer.decode, max(len(stop.encode()) for stop in stops)
            # A token holds at least a byte. A start within a character, of up to four, may garble all that follows.
            for length in range(longest + 1, longest + 5):
                if not (ending := decode(one.generated[-length:])).startswith("\ufffd"):
                    break
            if any(stop in ending for stop in stops):
                return True
        return one.ids[-1] in self._stop_tokens

    def _stream(self, one: RunningRequest, is_finished: bool) -> Exception | None:
        """Returns what `on_text` raised, which fails its own request alone."""
        if one.request.on_text and one.generated:
            text = self.local.decode(one.generated).reply
            if not is_finished:
                text = without_half_a_mark(text.rstrip("\ufffd"))  # That stands for half of a character.
            if text.startswith(one.streamed_text) and (new := text.removeprefix(one.streamed_text)):
                try:
                    one.request.on_text(new)
                except Exception as error:
                    return error
                one.streamed_text = text
        return None

    def _keep(self, slot: int, one: RunningRequest, is_finished: bool) -> Prefix | None:
        """A full batch that finishes in one step may have no room for its copies. The follow-ups then prefill again."""
        room = free_memory(self.runner.device) - _RESERVED_SHARE_OF_MEMORY * self._free_at_start
        if room < one.num_cached * self._token_bytes + self._request_bytes:
            return None
        prefix = self.runner.save(slot, one)
        # A logits processor may have a state of its own, so its reply cannot be told in advance.
        if is_finished and one.generated and not one.sampling.logits_processors:
            prefix.reply_key, prefix.reply = one.reply_key, (one.generated, one.logprobs)
        self._prefixes.add(one.opening, prefix)
        return prefix

    def _release_twins(self, one: RunningRequest, prefix: Prefix | None) -> None:
        for twin in reversed(one.twins):
            twin.prefix = prefix or twin.prefix
            self.waiting.appendleft(twin)
        one.twins = []

    def _remove(self, one: RunningRequest) -> None:
        """The last request takes over a freed slot, so that the running ones stay one slice of the caches."""
        if one in self.waiting:
            self.waiting.remove(one)
        else:
            slot, last = self.running.index(one), self.running.pop()
            if last is not one:
                self.runner.move(len(self.running), slot, last)
                self.running[slot] = last
        self._release_twins(one, None)

    def _complete(self, one: RunningRequest, prefix: Prefix | None) -> None:
        logprobs = one.logprobs if one.request.needs_logprobs else None
        completion = self.local.completion(one.generated, logprobs, prefix)
        completion.finish_reason = "stop" if self._has_stopped(one) else "length"
        completion.prompt_tokens, completion.top_logprobs = one.prompt_length, one.top_logprobs
        self._outcomes.append(Outcome(one.request, completion))

    def _fail(self, one: RunningRequest, error: Exception) -> None:
        self._remove(one)
        self._outcomes.append(Outcome(one.request, error))

    def _make_room(self, error: RuntimeError) -> None:
        """Memory ran out. The requests keep what they have generated, and half of them are prefilled again."""
        restarted, self.running = self.running, []
        self.waiting.extendleft(reversed(restarted))
        if self.batch_size.current > 1 and (len(self.waiting) > 1 or self.waiting[0].twins):
            self.batch_size.halve(max(len(restarted), 2))
        elif self.waiting[0].ran_out_of_memory_alone:
            self._fail(self.waiting[0], error)
        else:  # The prefixes, or a cache that was made for a whole batch, may hold the memory that it needs.
            self.waiting[0].ran_out_of_memory_alone = True
        self._prefixes.release()
        self.runner.free()
        clear_device_cache(garbage_collection=True)


def _without_gradients() -> torch.no_grad | torch.inference_mode:
    """Inference mode is a little faster, but FSDP cannot train on with weights that it gathered there."""
    return torch.no_grad() if torch.distributed.is_initialized() else torch.inference_mode()
