"""The routes, and the HTTP server around them."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..generation.endpoint import VERBATIM_HEADER
from .access import Guard, is_loopback
from .limits import Limits
from .requests import ChatRequest, UnsupportedFieldError, read_request, to_job
from .responses import Responder, UnknownModelError, error_response
from .worker import Job, Ticket, Worker

# Few, since each may hold a large photograph.
_READING_THREADS = 4


def make_app(worker: Worker, name: str, instruction: str | None = None, allow_urls: bool = False) -> FastAPI:
    """
    Args:
        name: What clients call the model.
        instruction: Closes a question in place of the strategy's own words, unless the request has one.
    """
    # FastAPI's own pages load their scripts from another host.
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(HTTPException, lambda _, error: error_response(error))
    readers = ThreadPoolExecutor(_READING_THREADS)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "vilamr"}
    card |= {"strategy": worker.prompts.strategy, "max_model_len": worker.local.context_length}

    def check_name(asked: str | None) -> None:
        if asked not in (None, name):
            raise UnknownModelError(f"This server has no model '{asked:.100}'. Ask for '{name}'.")

    def read(body: bytes, is_verbatim: bool) -> tuple[ChatRequest, Job]:
        chat = read_request(body)
        check_name(chat.model)
        if chat.chat_template_kwargs and chat.chat_template_kwargs.enable_thinking != worker.thinking:
            message = (
                "`chat_template_kwargs` cannot change the thinking. Start the server with --thinking or --no-thinking."
            )
            raise UnsupportedFieldError(message, "chat_template_kwargs")
        if is_verbatim and chat.strategy is None:
            chat.strategy, chat.instruction = "direct", chat.instruction or ""
        elif chat.instruction is None:
            chat.instruction = instruction
        job = to_job(chat, worker.limits, allow_urls)
        chat.messages = []  # The job has their media.
        return chat, job

    @app.get("/health")
    async def health() -> Response:
        counts = {"requests": worker.num_requests, "generating": worker.num_generating}
        return JSONResponse({"status": "ok", **counts}) if worker.is_alive else JSONResponse({"status": "down"}, 503)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Response:
        try:
            check_name(asked)
        except UnknownModelError as error:
            return error_response(error)
        return JSONResponse(card)

    @app.post("/v1/chat/completions")
    async def complete(request: Request, held: Annotated[Any, Depends(_until_sent)]) -> Response:
        try:
            held.enter_context(worker.place_in_queue())
            body = await read_body(request, worker.limits)
            chat, job = await asyncio.wrap_future(readers.submit(read, body, VERBATIM_HEADER in request.headers))
            del body
            ticket = held.enter_context(worker.running(job))
            held.callback(asyncio.create_task(_watch(request, ticket)).cancel)
            await ticket.next_event()  # A prompt that is too long is refused before a stream starts.
            responder = Responder(ticket, name, worker.local.encoder.tokenizer)
            if not chat.stream:
                return await responder.whole()
        except Exception as error:
            return error_response(error)
        events = responder.stream(chat.stream_options.include_usage)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    return app


async def _until_sent() -> AsyncIterator[contextlib.ExitStack]:
    """FastAPI closes a dependency after the last byte of the response, or when the client has gone."""
    with contextlib.ExitStack() as stack:
        yield stack


async def read_body(request: Request, limits: Limits) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {limits.body_bytes / 1e6:g} MB.")
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.body_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.body_bytes:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {limits.body_seconds:g} seconds.") from None
    return bytes(body)


async def _watch(request: Request, ticket: Ticket) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    ticket.send(ClientDisconnect())


def make_server(app: FastAPI, listener: socket.socket, key: str | None) -> uvicorn.Server:
    """Start it with `run([listener])`. On SIGTERM it takes no more requests, and finishes those that it has."""
    guarded = Guard(app, key, is_loopback(listener.getsockname()[0]))
    # An access log would hold a key that a client puts in the URL.
    return uvicorn.Server(uvicorn.Config(guarded, access_log=False, log_config=None, server_header=False, ws="none"))
