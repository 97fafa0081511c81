"""Making the calls that the rows still need, each of them once."""

import collections
import dataclasses
import functools
from collections.abc import Iterator

import xxhash
from transformers import logging

from ..errors import InputError
from ..generation.backends import open_backend
from ..generation.endpoint import Endpoint
from ..generation.requests import Backend, Completion, Request, RequestQueue
from .pipeline import OpenCall, Pipeline, StepModel
from .rows import CurationRow
from .settings import Step

# After this many failures in a row a step is set up wrongly, and paying for more rows is of no use.
_HOPELESS_FAILURES = 100


class HopelessStep(InputError):
    """All of a step's calls fail."""


def make_calls(pipeline: Pipeline) -> collections.Counter[str]:
    """One pass over the rows for each model. Gives the number of calls by step."""
    sent: collections.Counter[str] = collections.Counter()
    for labeller in dict.fromkeys(pipeline.labellers.values()):
        sent += _Pass(pipeline, labeller).run()
    return sent


class _Pass(RequestQueue):
    """Rows that have begun go first, so few are in memory, and finished ones build up from the start."""

    _backend: Backend

    def __init__(self, pipeline: Pipeline, labeller: StepModel) -> None:
        super().__init__([])
        self._pipeline, self._labeller = pipeline, labeller
        self._unread = iter(range(len(pipeline.records)))
        self._answered: collections.deque[CurationRow] = collections.deque()
        # For each call in flight, the other rows that need it. Only positions, since all rows may share one image.
        self._sharing: dict[str, list[int]] = {}
        self._released: collections.deque[int] = collections.deque()
        self._sent: collections.Counter[str] = collections.Counter()
        self._failures_in_a_row: collections.Counter[Step] = collections.Counter()
        self._hopeless: str | None = None
        self._failed = 0
        steps = ", ".join(step for step, other in pipeline.labellers.items() if other is labeller)
        self._progress = logging.tqdm(total=len(pipeline.records), desc=steps.capitalize(), unit="row", delay=2)

    def run(self) -> collections.Counter[str]:
        model, settings = self._labeller.model, self._pipeline.settings
        if isinstance(model, Endpoint):  # Its cache would give an invalid reply back at every retry.
            model = dataclasses.replace(model, cache_dir=None)
        options = {"temperature": settings.temperature} if settings.temperature else {}
        backend = open_backend(model, self._labeller.processor, settings.batch_size, options)
        with backend as self._backend, self._progress:
            self._backend.run(self)
        if self._hopeless:
            raise HopelessStep(self._hopeless)
        return self._sent

    def pop(self) -> Request | None:
        if request := super().pop():  # One that the back end has put back.
            return request
        for row in self._ready_rows():
            if request := self._request_for(row):
                return request
        return None

    def _ready_rows(self) -> Iterator[CurationRow]:
        while not self._hopeless:
            if self._answered:
                yield self._answered.popleft()
            elif (position := self._released.popleft() if self._released else next(self._unread, None)) is not None:
                yield self._pipeline.start(position)
            else:
                return

    def _request_for(self, row: CurationRow) -> Request | None:
        call = self._pipeline.advance(row)
        if call is None or self._pipeline.labellers[call.step] is not self._labeller:
            self._failed += row.status == "failed"
            self._progress.set_postfix_str(f"{self._failed:,} failed", refresh=False)
            self._progress.update()
            return None
        if call.key in self._sharing:
            self._sharing[call.key].append(row.position)
            return None

        self._sharing[call.key] = []
        finish = functools.partial(self._finish, call, row)
        try:
            self._backend.check(call.messages, 0)
        except InputError as error:
            finish(error)
            return None
        self._sent[call.step] += 1
        seed = xxhash.xxh32_intdigest(f"{call.key} {self._pipeline.attempt}".encode())
        return Request(call.messages, self._pipeline.settings.max_new_tokens, finish, row.name, seed, on_error=finish)

    def _finish(self, call: OpenCall, row: CurationRow, result: Completion | Exception) -> list[Request]:
        failure = self._pipeline.save(call, row, result)
        self._answered.append(row)
        self._released.extend(self._sharing.pop(call.key))
        if failure is None:
            self._failures_in_a_row[call.step] = 0
        elif not call.is_retry:  # Retries do not count, so that every rerun gets further.
            self._failures_in_a_row[call.step] += 1
            if self._failures_in_a_row[call.step] == _HOPELESS_FAILURES:
                self._hopeless = (
                    f"{_HOPELESS_FAILURES} calls in a row failed, so the run stopped with its progress kept. Check the "
                    f"model and `max_new_tokens`. {row.name}: {failure.reason}: {failure.detail!r:.300}"
                )
        return []
