"""The back end for endpoints: a bounded number of calls at a time."""

import threading
from queue import SimpleQueue
from typing import Any

from ... import media
from ...chat.messages import Message, media_parts
from ..requests import Completion, Request, RequestQueue
from . import Endpoint, EndpointRowError
from .client import EndpointClient

Outcomes = SimpleQueue[tuple[Request, Completion | Exception]]


class EndpointBackend:
    """
    After a failure it starts no more calls, completes those under way, which are paid for, and then raises.

    A failure of one row's own goes to the request's `on_error` instead, if it has one, and the run goes on. Like every
    callback, that runs on the thread that called `run`.
    """

    def __init__(self, endpoint: Endpoint, options: dict[str, Any], batch_size: int | None = None) -> None:
        self._client = EndpointClient(endpoint, options)
        self._concurrency = batch_size or endpoint.concurrency

    def close(self) -> None:
        self._client.close()

    def check(self, messages: list[Message], reserved_tokens: int) -> None:
        """Only the server can tell whether the prompt fits."""
        for part in media_parts(messages):
            media.check_may_be_shared(part[part["type"]].source)

    def run(self, queue: RequestQueue) -> None:
        outcomes: Outcomes = SimpleQueue()
        failures: list[Exception] = []
        running = 0
        while True:
            while not failures and running < self._concurrency and (request := queue.pop()):
                if request.max_new_tokens == 0:
                    queue.complete(request, Completion("", 0, "length"))
                else:
                    # Daemons, because an executor's threads would hold up Ctrl-C until their calls time out.
                    threading.Thread(target=self._call, args=(request, outcomes), daemon=True).start()
                    running += 1
            if not running:
                break
            request, outcome = outcomes.get()
            running -= 1
            if isinstance(outcome, Completion):
                if request.on_text:
                    request.on_text(outcome.text)
                queue.complete(request, outcome)
            elif isinstance(outcome, EndpointRowError) and request.on_error:
                queue.put_back(request.on_error(outcome))
            else:
                failures.append(outcome)
        if failures:
            # A failure of the whole run must not hide behind one row's.
            raise min(failures, key=lambda failure: isinstance(failure, EndpointRowError))

    def _call(self, request: Request, outcomes: Outcomes) -> None:
        try:
            outcomes.put((request, self._client.complete(request)))
        except Exception as error:
            outcomes.put((request, error))
