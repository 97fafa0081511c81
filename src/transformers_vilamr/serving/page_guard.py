"""Gradio as far as our page needs it. Left whole, it would fetch URLs and hand out files for any client."""

import json
import re
from pathlib import Path
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .limits import Limits
from .responses import error_response
from .server import read_body

_ROUTES = {
    "GET": r"/|/(?:assets|static)/.+|/config|/theme\.css|/favicon\.ico|/gradio_api/(?:info|queue/data|upload_progress)",
    "POST": r"/gradio_api/(?:upload|queue/join|cancel|reset)",
}
# The browser itself then loads nothing from another host, whatever a reply or a later Gradio holds.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'; form-action 'self'"


class PageGuard:
    def __init__(self, app: ASGIApp, uploads: Path, limits: Limits) -> None:
        self._app, self._uploads, self._limits = app, uploads.resolve(), limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._checked_body(Request(scope, receive))
        except (HTTPException, ClientDisconnect) as error:
            await error_response(error)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
            await send(message)

        await self._app(scope, receive_again, send_with_policy)

    async def _checked_body(self, request: Request) -> bytes:
        path = request.scope["path"]
        if not re.fullmatch(_ROUTES.get(request.method, "(?!)"), path):
            raise HTTPException(404)
        body = await read_body(request, self._limits)
        if body and path != "/gradio_api/upload":
            try:
                json.loads(body, object_hook=self._check_file)
            except ValueError, RecursionError:
                raise HTTPException(400, "The body must be JSON.") from None
        return body

    def _check_file(self, fields: dict[str, Any]) -> dict[str, Any]:
        if "path" in fields:
            path = Path(str(fields["path"]))
            if not (path.is_absolute() and path.resolve().is_relative_to(self._uploads)):
                raise HTTPException(403, "The page takes only files that were uploaded to it.")
        return fields
