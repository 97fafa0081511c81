"""TRL's conversational rows and LLaVA's `conversations`, rewritten as a record's fields."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, counted

CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion")
_LLAVA_ROLES = {"human": "user", "gpt": "assistant"}
_IMAGE_KEYS = ("image", "path", "url", "bytes")

# A turn's role, and its pieces: text, or None where an image goes.
_Turn = tuple[str, list[str | None]]


def is_chat(fields: Mapping[str, Any]) -> bool:
    return "question" not in fields and any(column in fields for column in CHAT_COLUMNS)


def chat_to_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The last exchange becomes the question and the answer, word for word, and earlier ones the history."""
    images = fields.get("images", [])
    if "conversations" in fields:
        messages = _as_messages(fields["conversations"], "user")
        turns = _read_llava(messages)
        untrained = 0
    else:
        prompt = _as_messages(fields.get("prompt", []), "user")
        rest = _as_messages(fields.get("messages", fields.get("completion", [])), "assistant")
        if "messages" in fields and len(prompt) == 1 and prompt[0] in rest:  # Many data sets repeat it as a column.
            prompt = []
        messages = [*prompt, *rest]
        turns, images = _read_trl(messages, images)
        untrained = len(prompt)

    texts, marks = _join_pieces(turns, len(images))
    history = [
        {"role": role, "content": text, "trained": index >= untrained and message.get("weight") != 0}
        for index, ((role, _), text, message) in enumerate(zip(turns, texts, messages, strict=True))
    ]
    if history and history[-1]["role"] == "assistant" and messages[-1].get("weight") == 0:
        raise InputError("its last reply has `weight` 0, but the last reply is always trained. Remove that exchange.")
    system = history.pop(0)["content"] if history and history[0]["role"] == "system" else fields.get("system")
    answer = history.pop()["content"] if history and history[-1]["role"] == "assistant" else None
    if not history or history[-1]["role"] != "user":
        raise InputError("its chat must alternate between the user and the assistant, after an optional system turn.")
    question = history.pop()["content"]
    ours = {"images": images, "image_marks": marks, "system": system, "history": history or fields.get("history", [])}
    ours |= {"question": question, "instruction": None if answer is None else "", "answer": answer}
    if answer is None:  # A bare prompt, as for GRPO. Its options and its answer are in other columns.
        return fields | {name: value for name, value in ours.items() if value is not None}
    # A finished chat already spells out its options and its reasoning.
    kept = {name: fields[name] for name in ("id", "audios", "description", "pool", "source", "tags") if name in fields}
    return kept | {name: value for name, value in ours.items() if value is not None}


def _as_messages(value: Any, role: str) -> list[Mapping[str, Any]]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
        raise InputError("its chat must be a list of messages.")
    return value


def _read_llava(messages: list[Mapping[str, Any]]) -> list[_Turn]:
    turns: list[_Turn] = []
    for message in messages:
        role, text = message.get("from"), message.get("value")
        if not isinstance(role, str) or not isinstance(text, str):
            raise InputError("each turn of `conversations` needs text in `from` and `value`.")
        role = _LLAVA_ROLES.get(role, role)
        pieces = re.split(r"\n?(<image>)\n?", text) if role == "user" else [text]
        turns.append((role, [None if index % 2 else piece for index, piece in enumerate(pieces) if piece]))
    # LLaVA trains with a lone image in front of its question, wherever the file puts it.
    if sum(pieces.count(None) for _, pieces in turns) == 1:
        turns = [(role, _image_first(pieces)) for role, pieces in turns]
    return turns


def _image_first(pieces: list[str | None]) -> list[str | None]:
    return [None, "\n".join(piece for piece in pieces if piece)] if None in pieces else pieces


def _read_trl(messages: list[Mapping[str, Any]], column_images: list[Any]) -> tuple[list[_Turn], list[Any]]:
    """The turns, and the images in the order of their parts. An empty image part takes the column's next image."""
    turns: list[_Turn] = []
    images, waiting = [], list(column_images)
    for message in messages:
        if message.get("tool_calls"):
            raise InputError("its chat has tool calls, which a record cannot hold.")
        content = message.get("content")
        pieces: list[str | None] = []
        for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "text" and isinstance(part.get("text"), str):
                pieces.append(part["text"])
            elif kind == "image" and message.get("role") == "user":
                embedded = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
                if embedded is None and not waiting:
                    raise InputError("its chat has more image parts than the row has images.")
                images.append(waiting.pop(0) if embedded is None else embedded)
                pieces.append(None)
            else:
                raise InputError(f"a part of its chat is neither text nor a user's image: {part!r:.60}.")
        turns.append((str(message.get("role")), pieces))
    return turns, images + waiting


def _join_pieces(turns: list[_Turn], num_images: int) -> tuple[list[str], list[str]]:
    """Each turn's text and the marks in it that stand for the images. No marks if the images simply come first."""
    num_places = sum(pieces.count(None) for _, pieces in turns)
    if num_places not in (0, num_images):
        raise InputError(
            f"its chat has places for {counted(num_places, 'image')}, but the row has {num_images}. "
            "Give one image for each place."
        )
    texts = ["".join(piece for piece in pieces if piece) for _, pieces in turns]
    first_question = next((pieces for role, pieces in turns if role == "user"), [])
    if first_question[:num_places] == [None] * num_places:
        return texts, []

    opening = "<image "
    while any(opening in text for text in texts):  # The user's own "<image 1>" must stay text.
        opening = "<" + opening
    marks = [f"{opening}{number}>" for number in range(1, num_images + 1)]
    unused = iter(marks)
    return ["".join(next(unused) if piece is None else piece for piece in pieces) for _, pieces in turns], marks
