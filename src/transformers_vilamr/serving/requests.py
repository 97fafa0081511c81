"""The body of a chat completion request, read into a job. Nothing in it is ignored unless it changes no reply."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, model_validator

from .. import media
from ..chat.prompts import Strategy
from ..data.cells import inline_file
from ..data.checking import CheckedRecords
from ..data.record import read_record
from ..errors import FieldError, InputError
from ..generation.structure import Schema
from ..media.audio import open_sound
from ..model.documents import is_pdf
from ..model.image_decoding import open_image
from .limits import Limits
from .worker import Job

# These are for a provider's billing and records.
_WITHOUT_EFFECT = {"user", "safety_identifier", "metadata", "service_tier", "prompt_cache_key", "parallel_tool_calls"}
# Clients send these unasked. Any other value needs something that is not built.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "n": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "modalities": [["text"]],
    "store": [False],
}
_SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
# 48 kHz stereo. A clip with more samples counts as longer, so that the limit on its length bounds the memory.
_USUAL_SAMPLES_PER_SECOND = 96_000


class UnsupportedFieldError(FieldError):
    """No request with this field can be answered, whatever its chat."""


class _Strict(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    pass


class _Url(_Strict):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class _Clip(_Strict):
    data: str
    format: str | None = None  # The content tells.


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _ImagePart(_Strict):
    type: Literal["image_url"]
    image_url: _Url


class _AudioPart(_Strict):
    type: Literal["input_audio"]
    input_audio: _Clip


class _AudioUrlPart(_Strict):
    type: Literal["audio_url"]
    audio_url: _Url


type _Part = Annotated[_TextPart | _ImagePart | _AudioPart | _AudioUrlPart, Field(discriminator="type")]


class _Message(_Strict, extra="allow"):
    """The reader of chats judges its other keys."""

    role: str
    content: list[_Part] | None = None

    @model_validator(mode="before")
    @staticmethod
    def _text_as_a_part(message: Any) -> Any:
        if isinstance(message, dict) and isinstance(message.get("content"), str):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _TemplateOptions(_Strict):
    enable_thinking: bool


type _Stop = Annotated[str, Field(min_length=1, max_length=256)]


class ChatRequest(_Strict):
    model: str | None = None
    messages: list[_Message] = Field(min_length=1, max_length=2048)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: list[_Stop] = Field([], max_length=16)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: dict[str, Any] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # As in vLLM.
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    chat_template_kwargs: _TemplateOptions | None = None
    # As in `generate` and its records.
    strategy: Strategy | None = None
    max_description_tokens: int | None = Field(None, ge=1)
    confidence_threshold: float = Field(Job.confidence_threshold, ge=0, le=1)
    instruction: str | None = None
    choices: list[str] | None = None
    description: str | None = None

    @model_validator(mode="before")
    @staticmethod
    def _without_neutral_fields(body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: [value] if name == "stop" and isinstance(value, str) else value
            for name, value in body.items()
            if name not in _WITHOUT_EFFECT and value not in [None, *_NEUTRAL_VALUES.get(name, [])]
        }


def read_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    field = ".".join(map(str, first["loc"]))[:200]
    if not field:
        raise InputError(f"the body must be a JSON object. {first['msg']}.")
    if first["type"] == "extra_forbidden":
        usual = f", other than as {_NEUTRAL_VALUES[field][0]!r}" if field in _NEUTRAL_VALUES else ""
        raise UnsupportedFieldError(f"`{field}` is not supported{usual}. Leave it out.", field)
    raise FieldError(f"`{field}` is not valid. {first['msg']:.300}.", field)


def to_job(request: ChatRequest, limits: Limits, allow_urls: bool) -> Job:
    if request.messages[-1].role != "user":
        raise FieldError("`messages` must end with the user's turn. A reply cannot be continued.", "messages")
    if request.top_logprobs and not request.logprobs:
        raise FieldError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise FieldError("`max_tokens` and `max_completion_tokens` differ. Keep one.", "max_tokens")
    for field in ("max_tokens", "max_completion_tokens", "max_description_tokens"):
        if (getattr(request, field) or 0) > limits.new_tokens:
            raise UnsupportedFieldError(f"`{field}` is over this server's limit of {limits.new_tokens:,}.", field)
    sampling = request.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    # Dividing by less would overflow the logits, and no other token than the likeliest could be drawn anyway.
    if sampling.get("temperature", 1) < 1e-5 or sampling.get("top_p") == 0:
        sampling = request.model_dump(include={"repetition_penalty"}, exclude_none=True)
    row = request.model_dump(include={"instruction", "choices", "description"}, exclude_none=True)
    return Job(
        records=to_records(row | {"messages": _with_inline_media(request.messages, limits, allow_urls)}),
        strategy=request.strategy,
        max_new_tokens=request.max_completion_tokens
        or request.max_tokens
        or min(Job.max_new_tokens, limits.new_tokens),
        max_description_tokens=request.max_description_tokens or min(Job.max_description_tokens, limits.new_tokens),
        confidence_threshold=request.confidence_threshold,
        seed=request.seed,
        sampling=sampling,
        stop=tuple(request.stop),
        logprobs=request.top_logprobs if request.logprobs else None,
        schema=Schema.read(request.response_format),
        streams=request.stream,
    )


def to_records(row: dict[str, Any]) -> CheckedRecords:
    record, problems, _ = read_record(row, 0, None)
    if problems:
        raise FieldError(str(problems[0]), getattr(problems[0], "field", "messages"))
    return CheckedRecords([record])


def check_sizes(files: Sequence[tuple[media.Kind, bytes]], limits: Limits) -> None:
    """By the files' headers, before they are decoded."""
    pixels = seconds = 0.0
    for kind, content in files:
        if is_pdf(content):  # Nothing bounds the time to draw a page, and only one can be drawn at a time.
            raise FieldError("the server draws no PDF. Send each page as an image.", "messages")
        if kind == "image":
            with open_image(content) as (image, _):
                pixels += image.width * image.height
        else:
            with open_sound(content) as sound:
                seconds += sound.frames * max(1 / sound.samplerate, sound.channels / _USUAL_SAMPLES_PER_SECOND)
        if pixels > limits.pixels:
            raise FieldError(f"its images are over the limit of {limits.pixels / 1e6:g} megapixels in all.", "messages")
        if seconds > limits.audio_seconds:
            raise FieldError(f"its audio is over the limit of {limits.audio_seconds} seconds in all.", "messages")


def _with_inline_media(messages: list[_Message], limits: Limits, allow_urls: bool) -> list[dict[str, Any]]:
    """The reader of chats takes any other string for a path, so only data URLs are passed on."""
    parts = [part for message in messages for part in message.content or () if not isinstance(part, _TextPart)]
    if len(parts) > limits.media:
        raise FieldError(f"it has {len(parts):,} images and clips, and the limit is {limits.media}.", "messages")
    files: list[tuple[media.Kind, bytes]] = []
    for part in parts:
        if isinstance(part, _AudioPart):
            part.input_audio.format, url = None, f"data:;base64,{part.input_audio.data}"
        else:
            source = part.image_url if isinstance(part, _ImagePart) else part.audio_url
            if allow_urls and media.is_url(source.url):
                source.url = f"data:;base64,{base64.b64encode(media.fetch(source.url)).decode()}"
            url = source.url
        if not (content := inline_file(url)):
            refused = "reads no path" if allow_urls else "reads no path and fetches no URL"
            raise FieldError(f"media must come as base64, as in a `data:` URL. This server {refused}.", "messages")
        files.append(("image" if isinstance(part, _ImagePart) else "audio", content))
        if sum(len(content) for _, content in files) > limits.body_bytes:
            raise FieldError(f"its media are over the limit of {limits.body_bytes / 1e6:g} MB in all.", "messages")
    check_sizes(files, limits)
    return [message.model_dump(exclude_none=True) for message in messages]
