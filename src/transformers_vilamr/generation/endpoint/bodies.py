"""A turn as the body of a chat completion request."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import soundfile
from PIL import Image

from ... import media
from ...chat.messages import Message, Part
from ...errors import InputError
from ..requests import Request
from . import Endpoint
from .images import to_image_file

Body = dict[str, Any]

# The API's name for each kind of medium.
PART_TYPES = {"image": "image_url", "audio": "input_audio"}
_PROBE_TOKENS = 16


def sampling_fields(options: dict[str, Any]) -> Body:
    """The API's form of `generate`'s options. As with a local model, decoding is greedy unless they ask otherwise."""
    options = {name: value for name, value in options.items() if value is not None}
    # The field of vLLM, SGLang and llama.cpp. OpenAI would refuse it, so it is sent only if asked for.
    thinking = {"chat_template_kwargs": {"enable_thinking": options.pop("thinking")}} if "thinking" in options else {}
    if unknown := sorted(options.keys() - {"do_sample", "temperature", "top_p"}):
        raise InputError(
            f"`{unknown[0]}` cannot be sent to an endpoint, which takes `do_sample`, `temperature` and `top_p`. If the "
            "server has a field of its own for it, put that in the endpoint's `extra_body`."
        )
    samples = options.pop("do_sample", bool(options)) and options.get("temperature") != 0
    return thinking | ({"temperature": 1.0, **options} if samples else {"temperature": 0})


def to_request(turn: Request, endpoint: Endpoint, sampling: Body) -> Body:
    request = {
        "model": endpoint.model,
        "messages": [_to_message(message) for message in turn.messages],
        endpoint.token_cap_field: turn.max_new_tokens,
        **sampling,
    }
    if sampling["temperature"]:
        request["seed"] = turn.seed % 2**31  # Some servers read a signed 32-bit number.
    if turn.schema:
        request["response_format"] = turn.schema.response_format
    if turn.needs_logprobs:
        request["logprobs"] = True
    return {name: value for name, value in {**request, **endpoint.extra_body}.items() if value is not None}


def with_plain_prompt(request: Body, kinds: Iterable[str]) -> Body:
    """The same settings with a prompt that any working server answers: a greeting, and a blank medium of each kind."""
    blanks = {
        "image": Image.new("RGB", (224, 224), "gray"),
        "audio": {"array": np.zeros(16000), "sampling_rate": 16000},
    }
    parts = [*({"type": kind, kind: blanks[kind]} for kind in kinds), {"type": "text", "text": "Say hello."}]
    return request | {"messages": [_to_message({"role": "user", "content": parts})]}


def with_other_cap_field(request: Body) -> Body:
    other_names = {"max_completion_tokens": "max_tokens", "max_tokens": "max_completion_tokens"}
    return {other_names.get(name, name): value for name, value in request.items()}


def without_media(request: Body, kind: str, endpoint: Endpoint) -> Body:
    """A cheap request whose prompt differs from this one's only by the lack of its images, or of its audio."""

    def strip(content: str | list[Part]) -> str | list[Part]:
        if isinstance(content, str):
            return content
        return [part for part in content if part["type"] != PART_TYPES[kind]] or "."

    messages = [message | {"content": strip(message["content"])} for message in request["messages"]]
    return request | {"messages": messages, endpoint.token_cap_field: _PROBE_TOKENS}


def _to_message(message: Message) -> Message:
    parts = message["content"]
    # Not every server takes a list of parts from the system or the assistant.
    if all(part["type"] == "text" for part in parts):
        return {"role": message["role"], "content": "".join(part["text"] for part in parts)}
    return {"role": message["role"], "content": [_to_part(part) for part in parts]}


def _to_part(part: Part) -> Part:
    """Only the pixels or the samples of a file leave the machine."""
    if part["type"] == "image":
        content, mime_type = to_image_file(media.inspect("image", part["image"]).read())
        return {"type": "image_url", "image_url": {"url": f"data:{mime_type};base64,{_base64(content)}"}}
    if part["type"] == "audio":
        file = io.BytesIO()
        soundfile.write(
            file, *media.read_audio(media.inspect("audio", part["audio"]).read()), format="WAV", subtype="PCM_16"
        )
        return {"type": "input_audio", "input_audio": {"data": _base64(file.getvalue()), "format": "wav"}}
    return part


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
