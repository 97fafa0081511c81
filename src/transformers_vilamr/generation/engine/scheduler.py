"""Continuous batching: which requests run in each step. They join and leave the batch at any step."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ...chat.messages import Message
from ...chat.thoughts import without_half_a_mark
from ...errors import InputError
from ...runtime.devices import free_memory
from ...runtime.families import LayerKind
from ..local import BatchSize, LocalModel
from ..requests import RequestQueue
from .cache import KeyValueCache
from .request import RunningRequest
from .runner import Runner
from .states import StateCache


class _StepLimits(NamedTuple):
    """Past these, more work in one step no longer makes it cheaper."""

    requests: int
    prefill_tokens: int
    new_media: int


# A CPU encodes fastest while one image's activations stay in its cache.
_CPU_LIMITS = _StepLimits(requests=64, prefill_tokens=256, new_media=1)
_ACCELERATOR_LIMITS = _StepLimits(requests=256, prefill_tokens=4096, new_media=64)
# The rest is for the KV cache's growth, the contexts that wait for their follow-ups, and the activations.
_CACHE_SHARE_OF_MEMORY = 0.6
# Waiting contexts leave this much to the activations.
_RESERVED_SHARE_OF_MEMORY = 0.1


class Engine:
    """The `Backend` for models that can run unpadded."""

    def __init__(self, local: LocalModel, kinds: Sequence[LayerKind], batch_size: int | None = None) -> None:
        self.local = local
        self.runner = runner = Runner(local, kinds)
        self.limits = _CPU_LIMITS if runner.device.type == "cpu" else _ACCELERATOR_LIMITS
        self.batch_size = BatchSize(batch_size or self.limits.requests)
        free = free_memory(runner.device)
        self.memory, self.reserved_memory = _CACHE_SHARE_OF_MEMORY * free, _RESERVED_SHARE_OF_MEMORY * free
        self.token_bytes, self.request_bytes = runner.cache_bytes()
        self.stop_tokens = set(local.config.eos_token_id)
        config = local.model.config
        self.placeholders = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "audio", "video")}
        self.running: list[RunningRequest] = []  # By their slots in the KV cache.
        self.waiting: collections.deque[RunningRequest] = collections.deque()

    def check(self, messages: list[Message], reserved_tokens: int) -> int:
        return self.local.check(messages, reserved_tokens)

    def run(self, queue: RequestQueue) -> None:
        # Inference mode is a little faster, but FSDP cannot train on with weights that it gathered there.
        with torch.no_grad() if torch.distributed.is_initialized() else torch.inference_mode():
            while True:
                try:
                    self._admit(queue)
                    if not self.running:
                        return
                    self.runner.step(self.running)
                except RuntimeError as error:
                    if len(self.running) <= 1 or not should_reduce_batch_size(error):
                        raise
                    self._restart_with_half_the_batch()
                self._stream()
                self._release_finished(queue)

    def _admit(self, queue: RequestQueue) -> None:
        # A placeholder that a model generated would be mistaken for part of a new request's image.
        if any(self.placeholders.intersection(one.ids[one.num_cached :]) for one in self.running):
            return
        _, prefill_tokens, new_media = self.limits
        batch_size = self.batch_size.current
        while len(self.running) < batch_size and prefill_tokens > 0 and new_media > 0 and self._has_next(queue):
            longest = max(one.max_length for one in (self.waiting[0], *self.running))
            if (
                self.running
                and (len(self.running) + 1) * (longest * self.token_bytes + self.request_bytes) > self.memory
            ):
                return
            self.running.append(new := self.waiting.popleft())
            if new.context and new.reusable:
                new.num_cached = new.reusable
                self.runner.cache.restore(new.context.snapshot, [one.num_cached for one in self.running])
            self.runner.states.restore(len(self.running) - 1, new.checkpoints.get(new.num_cached))
            new.context = new.request.context = None  # The last follow-up to start frees the snapshot.
            prefill_tokens -= new.prompt_length - new.num_cached
            new_media -= len(new.unread_media())

    def _has_next(self, queue: RequestQueue) -> bool:
        while not self.waiting and (request := queue.pop()):
            try:
                new = RunningRequest(request, self.local, self.runner.kinds)
            except InputError as error:
                queue.fail(request, error)
            except RuntimeError:  # If memory ran out, the run goes on, and must not be without this request.
                queue.put_back([request])
                raise
            else:
                if new.adds_nothing:
                    queue.complete(request, self.local.completion([], None, new.context))
                else:
                    self.waiting.append(new)
        return bool(self.waiting)

    def _is_finished(self, one: RunningRequest) -> bool:
        return len(one.ids) >= one.max_length or (len(one.ids) > one.prompt_length and one.ids[-1] in self.stop_tokens)

    def _stream(self) -> None:
        for one in self.running:
            if one.request.on_text and one.generated:
                text = self.local.decode(one.generated).reply
                if not self._is_finished(one):
                    text = without_half_a_mark(text.rstrip("\ufffd"))  # That stands for half of a character.
                if text.startswith(one.streamed_text) and (new := text.removeprefix(one.streamed_text)):
                    one.request.on_text(new)
                    one.streamed_text = text

    def _release_finished(self, queue: RequestQueue) -> None:
        """The last request takes over each freed slot, so that the running ones stay one slice of the KV cache."""
        cache, states = self.runner.cache, self.runner.states
        for slot in reversed(range(len(self.running))):
            if not self._is_finished(one := self.running[slot]):
                continue
            is_kept = one.request.keep_context and self._has_room_for_context(one)
            context = one.to_context(cache.save(slot, one.num_cached), states.save(slot)) if is_kept else None
            if (last := self.running.pop()) is not one:
                cache.move(len(self.running), slot, last.num_cached)
                states.move(len(self.running), slot)
                self.running[slot] = last
            logprobs = one.logprobs if one.request.needs_logprobs else None
            queue.complete(one.request, self.local.completion(one.generated, logprobs, context))
            self.batch_size.count_finished()

    def _has_room_for_context(self, one: RunningRequest) -> bool:
        """A full batch that finishes in one step may have no room for its copies. The follow-ups then prefill again."""
        needed = one.num_cached * self.token_bytes + self.request_bytes
        return free_memory(self.runner.device) - needed >= self.reserved_memory

    def _restart_with_half_the_batch(self) -> None:
        """Memory ran out. The requests keep what they have generated, and are prefilled again."""
        self.batch_size.halve(len(self.running))
        for one in reversed(self.running):
            one.num_cached = 0
            self.waiting.appendleft(one)
        self.running, self.runner.cache, self.runner.states = [], KeyValueCache(), StateCache()
        clear_device_cache(garbage_collection=True)
