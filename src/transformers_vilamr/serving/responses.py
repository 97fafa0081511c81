"""An answer or an error, in the form of OpenAI's API."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from transformers import PreTrainedTokenizerBase

from ..errors import printable
from .requests import UnsupportedFieldError
from .worker import Answer, QueueFullError, Text, Ticket, is_clients_mistake, log_fault

type Body = dict[str, Any]

# JSON has no infinity. OpenAI gives this for a token that is all but impossible.
_LEAST_LOGPROB = -9999.0
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class UnknownModelError(LookupError):
    pass


def error_response(error: Exception) -> JSONResponse:
    status, code, headers = 400, None, None
    match error:
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case UnknownModelError():
            status, message, code = 404, str(error), "model_not_found"
        case QueueFullError():
            status, message, headers = 429, str(error), {"Retry-After": "1"}
        case ClientDisconnect():
            message = "The client has gone."
        case _ if is_clients_mistake(error):
            message = f"The request cannot be answered: {getattr(error, 'reason', error)}"
            code = "unsupported_parameter" if isinstance(error, UnsupportedFieldError) else None
        case _:
            log_fault(error)
            status, message = 500, f"The server failed with a {type(error).__name__}. Its log has the details."
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    fields = {"type": kind, "param": getattr(error, "field", None), "code": code or _CODES.get(status)}
    return JSONResponse({"error": {"message": printable(message), **fields}}, status, headers)


class Responder:
    """Writes one job's response, whole or as a stream."""

    def __init__(self, ticket: Ticket, model_name: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self._ticket, self._tokenizer = ticket, tokenizer
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}

    async def whole(self) -> JSONResponse:
        while not isinstance(answer := await self._ticket.next_event(), Answer):
            pass
        texts = {"role": "assistant", "content": answer.reply.text, "description": answer.reply.description}
        choice = {"index": 0, "message": texts | _further_fields(answer), **self._ending(answer)}
        return JSONResponse(self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)})

    async def stream(self, include_usage: bool) -> AsyncIterator[str]:
        yield self._chunk({"role": "assistant", "content": ""})
        try:
            while isinstance(event := await self._ticket.next_event(), Text):
                yield self._chunk({"content" if event.stage == "reply" else "description": event.text})
        except Exception as error:  # The status has been sent.
            yield f"data: {bytes(error_response(error).body).decode()}\n\n"
            return
        assert event is not None
        yield self._chunk(_further_fields(event), **self._ending(event))
        if include_usage:
            yield self._event(choices=[], usage=_usage(event))
        yield "data: [DONE]\n\n"

    def _chunk(self, delta: Body, **ending: Any) -> str:
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": None, "logprobs": None, **ending}])

    def _event(self, **fields: Any) -> str:
        return f"data: {json.dumps(self._head | {'object': 'chat.completion.chunk', **fields})}\n\n"

    def _ending(self, answer: Answer) -> Body:
        completion, logprobs = answer.completion, None
        if self._ticket.job.logprobs is not None:
            tokens: list[Body] = [_token(*pair) | {"top_logprobs": []} for pair in completion.token_logprobs or ()]
            for token, alternatives in zip(tokens, completion.top_logprobs, strict=False):
                token["top_logprobs"] = [_token(self._tokenizer.decode([id]), value) for id, value in alternatives]
            logprobs = {"content": tokens}
        return {"finish_reason": answer.reply.finish_reason, "logprobs": logprobs}


def _token(text: str, logprob: float) -> Body:
    is_part_of_a_character = "\ufffd" in text
    content = None if is_part_of_a_character else list(text.encode())
    return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": content}


def _further_fields(answer: Answer) -> Body:
    names = ("answer", "strategy", "confidence", "description_finish_reason")
    return {"reasoning_content": answer.reply.thoughts} | {name: getattr(answer.reply, name) for name in names}


def _usage(answer: Answer) -> Body:
    """The description is a part of the last turn's prompt."""
    reply, prompt_tokens = answer.reply, answer.completion.prompt_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": reply.new_tokens,
        "total_tokens": prompt_tokens + reply.new_tokens,
        "prompt_tokens_details": {"image_tokens": reply.image_tokens, "description_tokens": reply.description_tokens},
    }
