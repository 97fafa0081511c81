"""One message of a chat, as TRL, LLaVA, LLaMA-Factory, ms-swift or OpenAI writes it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from .. import media
from ..errors import InputError
from .cells import inline_file, to_exact_text

NO_TOOL_USE = "but tool use is not trained or scored here. Remove it, or train such rows with `trl.SFTTrainer`."

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= {"assistant": "assistant", "gpt": "assistant", "bot": "assistant"}
_TOOL_ROLE = re.compile(r"tool|function|observation|ipython")
# Transformers takes all three names.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Each says, with 1 or 0, whether a reply is trained.
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "trained")
_OTHER_WEIGHT_KEY = re.compile(r"loss|weight|mask|train")
_REFUSED_KEYS = {
    "tool_calls": NO_TOOL_USE,
    "function_call": NO_TOOL_USE,
    "name": "which chat templates leave out. Write the name into the turn's text, or remove it.",
    **dict.fromkeys(("refusal", "audio", "image", "images"), "which belongs in its `content`. Move it there."),
}
_MEDIA_KINDS = {"image": "image", "image_url": "image", "audio": "audio", "audio_url": "audio", "input_audio": "audio"}
_SOURCE_KEYS = ("image", "image_url", "audio", "audio_url", "input_audio", "path", "url", "bytes", "base64", "value")
# What OpenAI shows a model of an image with `"detail": "low"`.
_LOW_DETAIL_EDGE = 512


@dataclasses.dataclass(slots=True)
class Place:
    """Where an image or a clip stands in a turn. Without a source, it takes the next one from the row's column."""

    kind: str
    source: Any = None


@dataclasses.dataclass(slots=True)
class ChatTurn:
    role: str
    pieces: list[str | Place]
    is_string: bool = True  # Only a plain string holds marks such as `<image>`. A text part is all text.
    reasoning: str | None = None
    switched_off_by: str | None = None  # The key that keeps a reply out of training.
    is_prompt: bool = False

    @property
    def text(self) -> str:
        return "".join([piece for piece in self.pieces if isinstance(piece, str)])


def read_turn(message: Mapping[str, Any]) -> ChatTurn:
    # Arrow gives each message the keys of all the others, with None.
    keys = {key: value for key, value in message.items() if value is not None}
    turn = ChatTurn(_role(keys.pop("role", None) or keys.pop("from", None)), [])
    content = keys.pop("content" if "content" in keys else "value", None)
    for key, value in keys.items():
        _read_key(turn, key, value)
    if content is None:
        raise InputError("a turn of its chat has no text in `content` or `value`.")
    if isinstance(content, list):
        turn.is_string = False
        for part in content:
            _read_part(turn, part)
    else:
        turn.pieces.append(to_exact_text(content, "content"))
    if turn.reasoning and turn.role != "assistant":
        raise InputError(f"a {turn.role} turn has `reasoning_content`, which only a reply can have. Move or remove it.")
    return turn


def _role(name: Any) -> str:
    if not isinstance(name, str):
        raise InputError("a turn of its chat has no speaker in `role` or `from`.")
    if role := _ROLES.get(name.strip().lower()):
        return role
    if _TOOL_ROLE.match(name.lower()):
        raise InputError(f"its chat has a `{name:.60}` turn, {NO_TOOL_USE}")
    raise InputError(f"its chat has the role '{name:.60}'. Rename it to 'system', 'user' or 'assistant'.")


def _read_key(turn: ChatTurn, key: str, value: Any) -> None:
    """Any key that is not named here, such as a time stamp, has no effect on the chat in those tools either."""
    if key in _REASONING_KEYS:
        _add_reasoning(turn, value)
    elif key in _WEIGHT_KEYS:
        if turn.role == "assistant" and value not in (0, 1):
            raise InputError(f"a reply has `{key}` {value!r:.60}, but is either trained or not. Give 1 or 0.")
        if turn.role != "assistant" and key == "loss_weight" and value:  # The other keys count only on replies.
            raise InputError(f"a {turn.role} turn has a `loss_weight`, but only replies are trained. Set it to 0.")
        if not value:
            turn.switched_off_by = key
    elif key in _REFUSED_KEYS and value:
        raise InputError(f"a turn of its chat has `{key}`, {_REFUSED_KEYS[key]}")
    elif _OTHER_WEIGHT_KEY.search(str(key)):
        raise InputError(f"a turn of its chat has `{key:.60}`, which is not read. Give a reply `weight` 1 or 0.")


def _add_reasoning(turn: ChatTurn, value: Any) -> None:
    reasoning = to_exact_text(value, "reasoning_content")
    if reasoning.strip() and turn.reasoning not in (None, reasoning):
        raise InputError("a reply gives its `reasoning_content` twice. Keep one.")
    if reasoning.strip():
        turn.reasoning = reasoning


def _read_part(turn: ChatTurn, part: Any) -> None:
    keys = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    kind = str(keys.pop("type", None))
    if kind in _MEDIA_KINDS:
        turn.pieces.append(Place(_MEDIA_KINDS[kind], _source(kind, keys)))
    elif kind in ("text", *_REASONING_KEYS):
        text = next((keys[key] for key in (kind, "text", "value") if key in keys), None)
        if kind == "text":
            turn.pieces.append(to_exact_text(text, "text"))
        else:
            _add_reasoning(turn, text)
    elif _TOOL_ROLE.match(kind):
        raise InputError(f"its chat has a `{kind:.60}` part, {NO_TOOL_USE}")
    elif kind.startswith("video"):
        raise InputError(f"its chat has a `{kind:.60}` part, which a record cannot hold. Give some frames as images.")
    else:
        raise InputError(f"a part of its chat is neither text nor an image or a clip: {part!r:.60}. Remove it.")


def _source(kind: str, keys: dict[str, Any]) -> Any:
    if kind != _MEDIA_KINDS[kind] and isinstance(keys.get(kind), Mapping):  # OpenAI nests the source and its options.
        keys |= {key: value for key, value in keys.pop(kind).items() if value is not None}
    if kind == "input_audio" and "data" in keys:
        keys["url"] = f"data:audio/{keys.pop('format', '')};base64,{keys.pop('data')}"
    detail = keys.pop("detail", "auto")
    # Some data sets number their parts, or give each an empty text.
    if options := [key for key in keys if key not in (*_SOURCE_KEYS, "index", "text") or keys.get("text")]:
        raise InputError(
            f"an `{kind}` part has `{options[-1]!s:.60}`, which is not read. Remove it. The processor sizes all images "
            "alike, as `image_processor_options` says."
        )
    source = next((keys[key] for key in _SOURCE_KEYS if key in keys), None)
    if detail != "low":
        return source
    if (content := inline_file(source)) is None:
        raise InputError(
            "an image has `detail` 'low', which is applied only to inline data. Remove it, and shrink the file to "
            f"{_LOW_DETAIL_EDGE} pixels."
        )
    image = media.load_image(content)
    image.thumbnail((_LOW_DETAIL_EDGE, _LOW_DETAIL_EDGE))
    return image
