"""Either local back end, as something that takes requests at any time, each with options of its own."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ..generation.backends import engine_for
from ..generation.engine.backend import EngineBackend
from ..generation.engine.sampling import sampling_of
from ..generation.engine.scheduler import Engine
from ..generation.local import LocalModel
from ..generation.plain import PlainBackend
from ..generation.requests import Completion, Request, RequestQueue
from ..runtime.image_features import log_missing_shortcuts

type Outcomes = Sequence[tuple[Request, Completion | Exception]]


def open_batcher(local: LocalModel, batch_size: int | None, cache_bytes: float) -> EngineBatcher | PlainBatcher:
    log_missing_shortcuts(local.model)
    engine = engine_for(local, batch_size, cache_bytes)
    return EngineBatcher(engine) if engine else PlainBatcher(local, batch_size)


class EngineBatcher:
    """A step is one token of each running request."""

    def __init__(self, engine: Engine) -> None:
        self.backend, self._engine = EngineBackend(engine), engine
        self.abort = engine.abort

    @property
    def is_busy(self) -> bool:
        return self._engine.is_busy

    def submit(self, request: Request, options: dict[str, Any]) -> None:
        request.sampling = sampling_of(self._engine.local.with_options(options).config) if options else None
        self._engine.submit(request)

    def step(self) -> Outcomes:
        return self._engine.step()


class PlainBatcher:
    """A step is a whole batch: the oldest request, and those that wait with the same options."""

    def __init__(self, local: LocalModel, batch_size: int | None) -> None:
        self.backend, self._local = PlainBackend(local, batch_size), local
        self._waiting: dict[int, tuple[Request, dict[str, Any]]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request, options: dict[str, Any]) -> None:
        self._waiting[id(request)] = request, options

    def abort(self, request: Request) -> None:
        del self._waiting[id(request)]

    def step(self) -> Outcomes:
        first, options = next(iter(self._waiting.values()))
        self.backend.local = self._local.with_options(options)
        batch = [
            request
            for request, its_options in self._waiting.values()
            if (its_options, request.max_new_tokens) == (options, first.max_new_tokens)
        ]
        # A batch draws from one generator, so a seed gives the same sample only to a request that runs alone.
        batch = batch[: 1 if self.backend.local.config.do_sample else self.backend.batch_size.current]
        outcomes: list[tuple[Request, Completion | Exception]] = []

        def note(request: Request, result: Completion | Exception) -> list[Request]:
            self.abort(request)
            outcomes.append((request, result))
            return []

        notes = [functools.partial(note, request) for request in batch]
        copies = (dataclasses.replace(one, then=its, on_error=its) for one, its in zip(batch, notes, strict=True))
        self.backend.run(RequestQueue(copies))
        return outcomes
