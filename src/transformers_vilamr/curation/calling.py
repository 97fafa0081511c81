"""Making the calls that the rows still need, each of them once."""

import dataclasses
import functools
import itertools
from collections import Counter, deque
from collections.abc import Iterator

import xxhash
from transformers import logging

from ..errors import InputError
from ..generation.backends import open_backend
from ..generation.endpoint import Endpoint
from ..generation.requests import Backend, Completion, Request, RequestQueue
from .pipeline import Pipeline, StepModel
from .rows import CurationRow
from .steps import Call

# After this many failures in a row a step is set up wrongly, and paying for more rows is of no use.
_HOPELESS_FAILURES = 100


class HopelessStep(InputError):
    """All of a step's calls fail."""


def make_calls(pipeline: Pipeline) -> Counter[str]:
    """One pass over the rows for each model. Gives the number of calls by step."""
    in_order = [pipeline.models[step] for step in pipeline.settings.steps if step in pipeline.models]
    return sum((_Pass(pipeline, model).run() for model in dict.fromkeys(in_order)), Counter())


class _Pass(RequestQueue):
    """One model's calls. Rows that have begun go first, so that few are in memory and finished ones build up."""

    _backend: Backend

    def __init__(self, pipeline: Pipeline, step_model: StepModel) -> None:
        super().__init__([])
        self._pipeline, self._step_model = pipeline, step_model
        # The rows that can go on. The first entry has those of the latest reply, and the last those not yet begun.
        self._ready: deque[Iterator[CurationRow]] = deque([map(pipeline.start, range(len(pipeline.records)))])
        # For each call in flight, the positions of the other rows that need it. All rows may share one image.
        self._sharing: dict[str, list[int]] = {}
        self._sent: Counter[str] = Counter()
        self._failures_in_a_row: Counter[str] = Counter()
        self._hopeless: str | None = None
        self._failed = 0
        steps = ", ".join(step for step, other in pipeline.models.items() if other is step_model)
        self._progress = logging.tqdm(total=len(pipeline.records), desc=steps.capitalize(), unit="row", delay=2)

    def run(self) -> Counter[str]:
        model, settings = self._step_model.model, self._pipeline.settings
        if isinstance(model, Endpoint):  # Its cache would give an invalid reply back at every retry.
            model = dataclasses.replace(model, cache_dir=None)
        options = {"thinking": settings.thinking} | (
            {"temperature": settings.temperature} if settings.temperature else {}
        )
        backend = open_backend(model, self._step_model.processor, settings.batch_size, options)
        with backend as self._backend, self._progress:
            self._backend.run(self)
        if self._hopeless:
            raise HopelessStep(self._hopeless)
        return self._sent

    def pop(self) -> Request | None:
        request = super().pop()  # One that the back end has put back goes first.
        while not request and self._ready and not self._hopeless:
            if row := next(self._ready[0], None):
                request = self._request_for(row)
            else:
                self._ready.popleft()
        return request

    def _request_for(self, row: CurationRow) -> Request | None:
        call = self._pipeline.advance(row)
        if call is None or self._pipeline.models[call.step] is not self._step_model:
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

    def _finish(self, call: Call, row: CurationRow, result: Completion | Exception) -> list[Request]:
        failure = self._pipeline.save(call, row, result)
        self._ready.appendleft(itertools.chain([row], map(self._pipeline.start, self._sharing.pop(call.key))))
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
