"""Where the server listens, and who may use it."""

import base64
import contextlib
import ipaddress
import os
import secrets
import socket

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import InputError, blaming_input
from .responses import error_response

KEY_VARIABLE = "VILAMR_API_KEY"


def read_key() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None


def is_loopback(host: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def bind(host: str, port: int, is_open_to_all: bool = False) -> socket.socket:
    """Called before the model loads, so that a mistake shows at once. Until the server starts, it takes no call."""
    if not (is_loopback(host) or read_key() or is_open_to_all):
        raise InputError(
            f"On '{host}' other machines can reach the server, so it needs a key. Put one in {KEY_VARIABLE}, or pass "
            "--no-key to let anyone in."
        )
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with blaming_input(f"The server cannot listen on {host}:{port}", "Choose another --host or --port.", (OSError,)):
        listener.bind((host, port))
    return listener


class Guard:
    """Middleware that checks the key. Without one, it keeps the pages that a local browser opens from the server."""

    def __init__(self, app: ASGIApp, key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local = app, key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health"
        refusal = None if is_open else self._refusal(HTTPConnection(scope))
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, connection: HTTPConnection) -> HTTPException | None:
        if self._key and not secrets.compare_digest(_offered_key(connection), os.fsencode(self._key)):
            # A browser asks its user for a password, which is the key.
            scheme = "Bearer" if connection.scope["path"].startswith("/v1/") else 'Basic realm="vilamr"'
            return HTTPException(401, "The key is missing or wrong.", {"WWW-Authenticate": scheme})
        # Another site can point a name of its own at 127.0.0.1.
        host = connection.headers.get("host", "")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._is_local and not self._key and not is_loopback(name):
            return HTTPException(403, f"Without a key in {KEY_VARIABLE}, the server answers only as localhost.")
        if not self._key and connection.headers.get("origin", f"//{host}").rpartition("//")[2] != host:
            return HTTPException(403, "The server does not answer other sites' pages.")
        return None


def _offered_key(connection: HTTPConnection) -> bytes:
    scheme, _, value = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
