"""A record as chat messages. Training and generation share this, so their prompts cannot drift apart."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..data.cells import LETTERS
from ..data.record import Record, has_media, has_question, is_caption
from ..errors import FieldError
from ..media import Medium, inspect
from .answers import extract_choice
from .prompts import Prompts

Message = dict[str, Any]
Part = dict[str, Any]


def to_messages(record: Record, prompts: Prompts, *, reason: bool, description: str | None = None) -> list[Message]:
    """The chat up to the question. With a `description`, it opens with the first turn of Chain-of-Description."""
    turns = [
        _message(turn["role"], turn["content"], turn["trained"], turn["reasoning_content"])
        for turn in record["history"]
    ]
    turns.append(_message("user", _question_text(record, prompts, reason, description is not None)))
    if description is None:
        return [*_system(record), *_with_media(record, turns)]
    return [*description_request(record, prompts), _message("assistant", description), *turns]


def description_request(record: Record, prompts: Prompts) -> list[Message]:
    """The first turn of Chain-of-Description. It holds nothing of the question."""
    requests = [prompts.describe_image] * bool(record["images"]) + [prompts.describe_audio] * bool(record["audios"])
    # Each image follows its mark, by which the question will refer to it.
    turn = _message("user", "".join(record["image_marks"]) + " ".join(requests))
    return [*_system(record), *_with_media(record, [turn], keep_marks=True)]


def json_request(messages: list[Message], reasoning: str) -> list[Message]:
    """The turn after the reasoning, whose reply is held to a schema."""
    return [*messages, _message("assistant", reasoning), _message("user", "Give the final answer as JSON.")]


def to_training_messages(record: Record, prompts: Prompts) -> list[Message]:
    """The chat with the replies to learn. A row with a description and no question teaches describing alone."""
    description, rationale, answer = record["description"], record["rationale"], record["answer"]
    if description and not has_media(record):
        raise FieldError("it has a `description`, but no image or audio to describe.", "images")
    if description and is_caption(record) and not record["question"].strip():
        return [*description_request(record, prompts), _message("assistant", description)]
    if answer is None:
        raise FieldError("it has no `answer` to train on. If a column has it, use --column answer=NAME.", "answer")
    if not has_question(record):
        raise FieldError("it has no `question`. A caption without one goes in `description`.", "question")
    reply = rationale + _conclusion(answer, record, prompts) if rationale else answer
    messages = to_messages(record, prompts, reason=rationale is not None, description=description)
    return [*messages, _message("assistant", reply, reasoning=record["reasoning_content"])]


def media_parts(messages: Sequence[Message]) -> list[Part]:
    return [part for message in messages for part in message["content"] if part["type"] != "text"]


def media_of(messages: Sequence[Message]) -> list[Medium]:
    return [inspect(part["type"], part[part["type"]]) for part in media_parts(messages)]


def _message(role: str, text: str, trained: bool = True, reasoning: str | None = None) -> Message:
    message = {"role": role, "content": [{"type": "text", "text": text}], "trained": trained and role == "assistant"}
    return message | {"reasoning_content": reasoning} if reasoning else message


def _system(record: Record) -> list[Message]:
    return [_message("system", record["system"])] if record["system"] else []


def _question_text(record: Record, prompts: Prompts, reason: bool, described: bool) -> str:
    instruction = record["instruction"]
    if instruction is None and record["choices"]:
        instruction = prompts.reason_choice if reason else prompts.direct_choice
    elif instruction is None:
        instruction = prompts.reason_open if reason else prompts.described_open if described else prompts.direct_open
    options = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, record["choices"], strict=False)]
    context = f"Context: {record['context']}\n" if record["context"] else ""
    return "\n".join(line for line in (context, record["question"], *options, instruction) if line)


def _conclusion(answer: str, record: Record, prompts: Prompts) -> str:
    # A record with its own instruction keeps the letter, since that instruction may ask for it.
    if record["choices"] and prompts.answer_in_words and record["instruction"] is None:
        in_words = prompts.answer_prefix + record["choices"][LETTERS.index(answer)]
        if extract_choice(in_words, record["choices"]) == answer:  # Options may repeat, or look like letters.
            return in_words
    return prompts.answer_prefix + answer


def _with_media(record: Record, turns: list[Message], keep_marks: bool = False) -> list[Message]:
    """Put each image where its mark stands. Audio, and images that no mark places, open the first turn."""
    images = [{"type": "image", "image": source} for source in record["images"]]
    if marked := dict(zip(record["image_marks"], images, strict=False)):
        for turn in turns:
            if turn["role"] == "user":
                turn["content"] = list(_split_at_marks(turn["content"][0]["text"], marked, keep_marks))
        placed = {id(part) for part in media_parts(turns)}
        images = [image for image in images if id(image) not in placed]
    turns[0]["content"][:0] = [*images, *({"type": "audio", "audio": source} for source in record["audios"])]
    return turns


def _split_at_marks(text: str, marked: dict[str, Part], keep_marks: bool) -> Iterator[Part]:
    marks = "|".join(map(re.escape, sorted(marked, key=len, reverse=True)))
    for index, piece in enumerate(re.split(f"({marks})", text)):
        is_mark = index % 2 == 1
        if piece and (keep_marks or not is_mark):
            yield {"type": "text", "text": piece}
        if is_mark:
            yield marked[piece]
