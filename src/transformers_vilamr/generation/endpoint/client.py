"""One turn through an endpoint: the cache, the call, and the checks on what comes back."""

import contextlib
import hashlib
import json
import threading
from pathlib import Path
from typing import Any

import httpx2
import openai
from transformers import logging

from ...chat.messages import media_parts
from ...chat.thoughts import has_mark, starts_inside_a_thought
from ...errors import InputError, blaming_input
from ...runs.journal import ReplyCache
from ..requests import Completion, Request
from . import (
    VERBATIM_HEADER,
    Endpoint,
    EndpointError,
    EndpointFatalError,
    EndpointRowError,
    UnclearRefusal,
    read_api_key,
)
from .bodies import Body, sampling_fields, to_request, with_other_cap_field, with_plain_prompt, without_media
from .responses import Response, cut_off_in_thought, is_out_of_credit, to_completion, to_response

logger = logging.get_logger(__name__)

_CONNECT_SECONDS = 10
# Enough for a model to finish its thoughts about a greeting.
_GREETING_TOKENS = 512
_OWN_HEADERS = {"host", "connection", "user-agent", "accept", "accept-encoding", "content-type", "content-length"}
_OWN_HEADERS.add(VERBATIM_HEADER)


class EndpointClient:
    """Safe to share between threads. The only retries are those of the `openai` client."""

    def __init__(self, endpoint: Endpoint, options: dict[str, Any]) -> None:
        self._endpoint = endpoint
        self._sampling = sampling_fields(options)
        self._key = read_api_key(endpoint)
        self._cache = None
        if endpoint.cache_dir is not None:
            with blaming_input(f"`cache_dir` '{endpoint.cache_dir}' cannot be made a folder", errors=(OSError,)):
                (folder := Path(endpoint.cache_dir).expanduser()).mkdir(parents=True, exist_ok=True)
            self._cache = ReplyCache(folder)
        self._reads_media: dict[str, bool] = {}
        self._opens_thoughts: bool | None = None
        self._probe_lock = threading.Lock()
        self._ignores_cap_field = False
        self._openai = openai.OpenAI(
            base_url=endpoint.url,
            api_key=self._key or "none",  # Given no key, it would look for one itself.
            timeout=openai.Timeout(endpoint.timeout, connect=min(endpoint.timeout, _CONNECT_SECONDS)),
            max_retries=endpoint.max_retries,
            default_headers={VERBATIM_HEADER: "true"},
            http_client=openai.DefaultHttpx2Client(
                follow_redirects=False,
                event_hooks={"request": [self._drop_other_accounts], "response": [_forbid_retry_without_credit]},
            ),
        )

    def close(self) -> None:
        self._openai.close()
        if self._cache:
            self._cache.close()

    def complete(self, turn: Request) -> Completion:
        try:
            return self._complete(turn)
        except EndpointError as error:
            raise type(error)(error.reason, turn.row_name) from None

    def _drop_other_accounts(self, request: httpx2.Request) -> None:
        """The `openai` client adds headers from `OPENAI_*` variables, keys included, whatever the server."""
        if self._endpoint.api_key_variable != "OPENAI_API_KEY":
            for name in request.headers.keys() - _OWN_HEADERS:
                del request.headers[name]
            request.headers["Authorization"] = f"Bearer {self._openai.api_key}"

    def _complete(self, turn: Request) -> Completion:
        try:
            request = to_request(turn, self._endpoint, self._sampling)
        except InputError as error:  # A file is damaged inside, or has changed since it was checked.
            raise EndpointRowError(str(error)) from None
        key = self._cache_key(request) if self._cache else ""
        stored = self._cache.get(key) if self._cache else None
        # An earlier release may have stored a reply that ran past the limit.
        if stored and not (response := Response.model_validate(stored)).exceeds(turn.max_new_tokens):
            return to_completion(response, turn)
        kinds = sorted({part["type"] for part in media_parts(turn.messages)})
        try:
            response = self._send_capped(request, turn.max_new_tokens)
        except UnclearRefusal as refusal:
            raise self._classify(refusal, with_plain_prompt(request, kinds)) from None
        completion = to_completion(response, turn)
        if completion.finish_reason == "length" and self._is_unmarked_thought(request, response):
            raise cut_off_in_thought(turn)
        if self._endpoint.verify_media:
            for kind in kinds:
                self._verify_media(kind, request, response)
        if self._cache:
            self._cache.put(key, response.model_dump(exclude_none=True))
        return completion

    def _cache_key(self, request: Body) -> str:
        """A digest of the URL and the whole request, media included."""
        content = json.dumps([self._endpoint.url.rstrip("/"), request], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def _send_capped(self, request: Body, max_new_tokens: int) -> Response:
        """Servers know the limit by one name or the other, and some ignore the one that they do not know."""
        had_switched = self._ignores_cap_field
        response = self._send(request)
        if response.exceeds(max_new_tokens) and not had_switched:
            self._ignores_cap_field = True
            response = self._send(request)
        if response.exceeds(max_new_tokens):
            raise EndpointFatalError(
                f"the endpoint wrote {response.completion_tokens:,} tokens under a limit of {max_new_tokens:,}, sent "
                "as `max_completion_tokens` and as `max_tokens`. Raise the limit, or put the server's own field for it "
                "in `extra_body`."
            )
        return response

    def _classify(self, refusal: UnclearRefusal, plain_request: Body) -> EndpointError:
        """A refusal is the row's own only if the server answers another prompt. Its wording is no safe guide."""
        try:
            self._send(plain_request)
        except UnclearRefusal as error:
            return EndpointFatalError(f"{error.reason} It refuses a plain prompt too, so every row would fail.")
        except EndpointFatalError as error:
            return error
        except EndpointRowError:  # The model was reached, whatever it made of the greeting.
            pass
        return EndpointRowError(refusal.reason)

    def _send(self, request: Body) -> Response:
        url = self._endpoint.url
        request = with_other_cap_field(request) if self._ignores_cap_field else request
        try:
            received = self._openai.post("/chat/completions", body=request, cast_to=httpx2.Response)
        except openai.APIStatusError as error:
            return to_response(error.status_code, error.body, self._key)
        except openai.APITimeoutError:
            raise EndpointFatalError(f"{url} did not answer in time. Raise `timeout` or lower `concurrency`.") from None
        except openai.APIConnectionError as error:
            cause = type(error.__cause__ or error).__name__
            raise EndpointFatalError(f"{url} cannot be reached ({cause}). Check that the server is running.") from None
        return to_response(received.status_code, _body(received), self._key)

    def _is_unmarked_thought(self, request: Body, cut_off: Response) -> bool:
        """
        Where the server's chat template opens a thought, one that is cut off has no mark at all.

        Only a finished reply shows whether the template does, so the server is greeted once.
        """
        choice = cut_off.choices[0]
        if choice.thoughts or has_mark(choice.content or ""):
            return False
        with self._probe_lock:
            if self._opens_thoughts is None:
                greeting = with_plain_prompt(request, []) | {self._endpoint.token_cap_field: _GREETING_TOKENS}
                try:
                    self._opens_thoughts = starts_inside_a_thought(self._send(greeting).choices[0].content or "")
                except EndpointRowError, UnclearRefusal:
                    self._opens_thoughts = False
            return self._opens_thoughts

    def _verify_media(self, kind: str, request: Body, response: Response) -> None:
        """Servers drop media that their model cannot take, and answer all the same. Only the token count shows it."""
        with self._probe_lock:
            if kind not in self._reads_media:
                self._reads_media[kind] = self._seems_to_read(kind, request, response.prompt_tokens)
        if not self._reads_media[kind]:
            raise EndpointFatalError(
                f"the endpoint ignores the {kind}: the prompt has as many tokens without it. Choose a model that takes "
                f"{kind}, or pass `verify_media=False` if this server does not count such tokens."
            )

    def _seems_to_read(self, kind: str, request: Body, prompt_tokens: int | None) -> bool:
        # A refused probe is no reason to discard paid replies.
        with contextlib.suppress(EndpointRowError, UnclearRefusal):
            if prompt_tokens and (bare := self._send(without_media(request, kind, self._endpoint)).prompt_tokens):
                return prompt_tokens > bare
        logger.warning_once(f"The endpoint gave no token count, so it may be ignoring the {kind} unnoticed.")
        return True


def _forbid_retry_without_credit(response: httpx2.Response) -> None:
    """The `openai` client repeats every 429 unless this header says no, but waiting does not refill a quota."""
    if response.status_code == 429 and is_out_of_credit(_body(response)):
        response.headers["x-should-retry"] = "false"


def _body(response: httpx2.Response) -> Any:
    try:
        return json.loads(response.read())
    except ValueError:
        return response.text
