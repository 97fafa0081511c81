"""Reading a server's response: a validated completion, or an error that stops one row or the whole run."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, AliasPath, BaseModel, Field, ValidationError, field_validator
from transformers import logging

from ...chat.thoughts import split_thoughts
from ..requests import Completion, FinishReason, Request
from . import EndpointError, EndpointFatalError, EndpointRowError, UnclearRefusal

logger = logging.get_logger(__name__)

_QUOTA_CODES = {"insufficient_quota", "billing_not_active"}
_FILTER_CODES = {"content_filter", "content_policy_violation"}
_SETUP_CODES = {"unsupported_parameter", "unsupported_value", "unknown_parameter", "model_not_found"}
_PROMPT_CODES = {"context_length_exceeded", "string_above_max_length"}
# Servers give these for a prompt that they cannot take, but also for a wrong key, no credit or a wrong field.
_UNCLEAR_STATUSES = (400, 413, 422, 500)
# Servers and gateways each have their own words for how a reply ended.
_FINISHED = {"stop", "eos", "eos_token", "stop_sequence", "end_turn", "end", "complete", "normal"}
_CUT_OFF = {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
_FILTERED = {"content_filter", "content_filtered", "safety", "sensitive", "recitation", "prohibited_content"}
_LONGEST_QUOTE = 300


class _Token(BaseModel):
    token: str
    logprob: float


class _Choice(BaseModel, validate_by_name=True):
    content: str | None = Field(None, validation_alias=AliasPath("message", "content"))
    thoughts: str | None = Field(
        None,
        validation_alias=AliasChoices(*(AliasPath("message", name) for name in ("reasoning_content", "reasoning"))),
    )
    refusal: str | None = Field(None, validation_alias=AliasPath("message", "refusal"))
    tokens: list[_Token] | None = Field(None, validation_alias=AliasPath("logprobs", "content"))
    finish_reason: Annotated[str, AfterValidator(str.lower)] | None = None
    error: Any = None

    @field_validator("content", mode="before")
    @staticmethod
    def _join_parts(content: Any) -> Any:
        """Some servers give a list of parts, of which only the text is the reply."""
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            return "".join(str(part.get("text") or "") for part in content if part.get("type") == "text")
        return content


class Response(BaseModel, validate_by_name=True):
    """The fields of a chat completion that we read. The `openai` client validates none of them."""

    choices: list[_Choice] = Field(min_length=1)
    prompt_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "prompt_tokens"))
    completion_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))
    reasoning_tokens: int | None = Field(
        None, validation_alias=AliasPath("usage", "completion_tokens_details", "reasoning_tokens")
    )

    def exceeds(self, max_new_tokens: int) -> bool:
        """Servers may count a stop token and hidden reasoning on top of the limit."""
        return (self.completion_tokens or 0) - (self.reasoning_tokens or 0) > max_new_tokens + 1


def to_response(status: int, body: Any, key: str | None) -> Response:
    """`body` is the decoded JSON, or the raw text if the response is not JSON."""
    if status != 200 or (isinstance(body := _unlisted(body), dict) and body.get("error")):
        raise _to_error(status, body, key)
    try:
        response = Response.model_validate(body)
    except ValidationError:
        raise EndpointFatalError(f"the response is not a chat completion. Check the URL. {_quote(body, key)}") from None
    choice = response.choices[0]
    if choice.error:
        raise _to_error(status, choice.error, key)
    if choice.refusal:
        raise EndpointRowError(f"the model refused. {_quote(choice.refusal, key)}")
    if choice.finish_reason in _FILTERED:
        raise EndpointRowError("the endpoint's content filter blocked the reply.")
    if choice.finish_reason not in _FINISHED | _CUT_OFF:
        raise EndpointRowError(f"the reply did not end normally. {_quote(choice.finish_reason, key)}")
    return response


def to_completion(response: Response, turn: Request) -> Completion:
    choice = response.choices[0]
    (thoughts, text), tokens = split_thoughts(choice.content or ""), choice.tokens or []
    num_tokens = response.completion_tokens or len(tokens)
    # Some servers say "stop" at the cap, or one token past it if they count a stop token.
    is_cut_off = choice.finish_reason in _CUT_OFF or num_tokens - turn.max_new_tokens in (0, 1)
    finish_reason: FinishReason = "length" if is_cut_off else "stop"

    if not text and is_cut_off:
        raise cut_off_in_thought(turn)
    if not text:
        raise EndpointRowError("the endpoint's reply has no text.")
    if turn.needs_logprobs and not tokens:
        raise EndpointFatalError("`auto` needs log-probabilities, but the endpoint gave none. Choose another strategy.")
    if not num_tokens:
        logger.warning_once("The endpoint counts no tokens, so counts are 0 and an unreported cut-off goes unnoticed.")

    if "".join(token.token for token in tokens[:-1]).strip() == text:  # Some servers list the stop token.
        tokens = tokens[:-1]
    token_logprobs = [(token.token, token.logprob) for token in tokens] if turn.needs_logprobs else None
    return Completion(text, num_tokens, finish_reason, token_logprobs, thoughts=choice.thoughts or thoughts)


def cut_off_in_thought(turn: Request) -> EndpointRowError:
    return EndpointRowError(
        f"the reply reached its limit on new tokens ({turn.max_new_tokens}) with no text, as when hidden reasoning "
        "uses them up. Raise `max_new_tokens` or `max_description_tokens`."
    )


def is_out_of_credit(body: Any) -> bool:
    return bool(_codes(_error_fields(body)) & _QUOTA_CODES)


def _to_error(status: int, body: Any, key: str | None) -> EndpointError:
    fields = _error_fields(body)
    codes = _codes(fields)
    if status == 200 and isinstance(fields.get("code"), int):  # A gateway passes on its provider's status.
        status = fields["code"]
    details = f"(HTTP {status}). {_quote(fields.get('message') or fields.get('detail') or body, key)}"

    if status == 401 or "invalid_api_key" in codes:
        # The server's words are left out, because they tend to repeat part of the key.
        problem = "rejected the key" if key else "needs a key"
        return EndpointFatalError(
            f"the endpoint {problem} (HTTP {status}). Set the variable that `api_key_variable` names, by default "
            "VILAMR_API_KEY."
        )
    if status == 402 or codes & _QUOTA_CODES:
        return EndpointFatalError(f"the account has no quota or credit left {details}")
    if codes & _FILTER_CODES:
        return EndpointRowError(f"the endpoint's content filter blocked the prompt {details}")
    if status == 429:
        return EndpointFatalError(f"the rate limit persists. Lower `concurrency`, or try later {details}")
    if status == 404 or "model_not_found" in codes:
        return EndpointFatalError(f"the endpoint does not know this path or this model. Check both {details}")
    if codes & _SETUP_CODES:
        return EndpointFatalError(f"the endpoint refuses a field. See `token_cap_field` and `extra_body` {details}")
    if codes & _PROMPT_CODES:
        return EndpointRowError(f"the prompt is too long for the endpoint {details}")
    if status in _UNCLEAR_STATUSES:
        return UnclearRefusal(f"the endpoint refused the request {details}")
    if 300 <= status < 400:
        return EndpointFatalError(f"the endpoint redirects (HTTP {status}), which is not followed. Give the final URL.")
    return EndpointFatalError(f"the endpoint reported an error {details}")


def _unlisted(body: Any) -> Any:
    """Google's API wraps an error in a list."""
    return body[0] if isinstance(body, list) and body else body


def _error_fields(body: Any) -> dict[str, Any]:
    error = body.get("error", body) if isinstance(body := _unlisted(body), dict) else body
    return error if isinstance(error, dict) else {"message": error}


def _codes(fields: dict[str, Any]) -> set[str]:
    return {str(fields.get("code")), str(fields.get("type"))}


def _quote(said: object, key: str | None) -> str:
    """The server's words on one line, without the key or terminal control codes."""
    # Servers also quote the start of a key, with the rest masked.
    text = re.sub(rf"{re.escape(key)}|{re.escape(key[:8])}\S*", "[key]", str(said)) if key else str(said)
    return f"It says: {' '.join(text.split())[:_LONGEST_QUOTE]!r}"
