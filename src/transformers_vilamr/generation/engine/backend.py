"""The `Backend` for models that the engine can run: a loop that feeds it from a queue."""

from ...chat.messages import Message
from ...errors import InputError
from ..local import NaNLogitsError
from ..requests import Completion, RequestQueue
from .scheduler import Engine


class EngineBackend:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def check(self, messages: list[Message], reserved_tokens: int) -> int:
        return self.engine.local.check(messages, reserved_tokens)

    def run(self, queue: RequestQueue) -> None:
        while self._submit_some(queue):
            outcomes = self.engine.step()
            # Finished work is handed over first, since a failure may stop the run.
            for request, result in sorted(outcomes, key=lambda outcome: isinstance(outcome.result, Exception)):
                if isinstance(result, Completion):
                    queue.complete(request, result)
                elif isinstance(result, InputError) and not isinstance(result, NaNLogitsError):
                    queue.fail(request, result)
                else:
                    raise result

    def _submit_some(self, queue: RequestQueue) -> bool:
        while self.engine.wants_requests and (request := queue.pop()):
            self.engine.submit(request)
        return self.engine.is_busy
