"""A model behind an OpenAI-compatible API, and the ways in which it fails. `openai` is not imported here."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

import httpx2

from ...errors import InputError

TokenCapField = Literal["max_completion_tokens", "max_tokens"]

# It tells `vilamr serve` that the client applies the strategy itself. Other servers would refuse a field, but not this.
VERBATIM_HEADER = "vilamr-verbatim"

_DEFAULT_KEY_VARIABLE = "VILAMR_API_KEY"
# `extra_body` may not set these, because the code that reads a response relies on the values that we send.
_RESERVED_FIELDS = {"model", "messages", "stream", "n", *get_args(TokenCapField)}


class EndpointError(RuntimeError):
    """
    A call gave no reply. The message names the row and the cause.

    Attributes:
        reason: The cause alone.
        finished: What `generate` or `describe` had completed, by the example's position.
    """

    def __init__(self, reason: str, row: str | None = None) -> None:
        super().__init__(f"{row}: {reason}" if row else reason)
        self.reason = reason
        self.finished: dict[int, Any] = {}


class EndpointFatalError(EndpointError):
    """Other rows would fail too: a wrong key, no credit, a server that is down."""


class UnclearRefusal(EndpointError):
    """An HTTP error that does not tell whether the prompt is at fault. The client finds out, and never raises it."""


class EndpointRowError(EndpointError):
    """Other rows may succeed: a content filter, a prompt that is too long, an empty reply."""


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """
    A model behind an OpenAI-compatible API. It takes the place of `model` in `generate` and `describe`.

    Args:
        url: The base of the API, without `/chat/completions`. It usually ends in `/v1`.
        model: The model's name on that server.
        api_key_variable: The environment variable that holds the key. Only the default may be unset. None sends no key.
        concurrency: The most calls at a time, unless `batch_size` is given.
        timeout: Seconds to wait for each attempt.
        max_retries: How often the `openai` client repeats a call after a rate limit, a timeout or a server error.
        token_cap_field: The name under which the limit on new tokens is sent, unless the server ignores that name.
        extra_body: More fields for each request, such as `{"top_k": 20}`. A value of None leaves that field out.
        cache_dir: Where to keep responses, so that a restarted run does not resend finished turns.
        verify_media: Whether to spend one short call, for images and for audio, to see that the server reads them.
    """

    url: str
    model: str
    _: dataclasses.KW_ONLY
    api_key_variable: str | None = _DEFAULT_KEY_VARIABLE
    concurrency: int = 8
    timeout: float = 600.0
    max_retries: int = 5
    token_cap_field: TokenCapField = "max_completion_tokens"
    extra_body: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cache_dir: str | os.PathLike[str] | None = None
    verify_media: bool = True

    def __post_init__(self) -> None:
        # These errors quote neither the URL nor the variable, since a key may have been put there by mistake.
        try:
            url = httpx2.URL(self.url or "")
        except httpx2.InvalidURL:
            raise InputError("The endpoint's `url` is malformed. Check its host and its port.") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("The endpoint's `url` must start with http:// or https:// and name a host.")
        if url.userinfo or url.query or url.fragment:
            raise InputError("The endpoint's `url` cannot hold a login or a query. Use `api_key_variable` for a key.")
        if url.path.rstrip("/").endswith("/chat/completions"):
            raise InputError("The endpoint's `url` is the base of the API. Remove `/chat/completions` from it.")
        if self.api_key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_variable):
            raise InputError("`api_key_variable` takes the upper-case name of an environment variable, not the key.")
        if not self.model:
            raise InputError("The endpoint needs the name of a `model`.")
        if self.concurrency < 1 or self.timeout <= 0 or self.max_retries < 0:
            raise InputError("`concurrency` and `timeout` must be positive, and `max_retries` cannot be negative.")
        if self.token_cap_field not in get_args(TokenCapField):
            raise InputError(f"`token_cap_field` must be one of: {', '.join(get_args(TokenCapField))}.")
        if reserved := sorted(self.extra_body.keys() & _RESERVED_FIELDS):
            raise InputError(f"`extra_body` cannot set `{reserved[0]}`, which `generate` decides. Remove it.")


def read_api_key(endpoint: Endpoint) -> str | None:
    variable = endpoint.api_key_variable
    key = os.environ.get(variable, "").strip() if variable else ""
    if not key and variable not in (None, _DEFAULT_KEY_VARIABLE):
        raise InputError(f"The environment variable {variable} is not set. Put the endpoint's key in it.")
    if not re.fullmatch(r"[!-~]*", key):  # The HTTP client's own complaint would quote the key.
        raise InputError(f"{variable} holds spaces or characters outside ASCII. It must hold the key alone.")
    return key or None
