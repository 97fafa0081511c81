"""A thinking model's thoughts, which never count as its reply."""

import re
from typing import Any, NamedTuple

# What opens a thought, and what closes it.
MARKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "[THINK]": "[/THINK]",  # Mistral
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "to=self<|message|>": "to=user<|message|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
}
_OPENING = re.compile("|".join(map(re.escape, MARKS)))
_CLOSING = re.compile("|".join(map(re.escape, MARKS.values())))


class Split(NamedTuple):
    thoughts: str | None
    reply: str


def split_thoughts(text: str) -> Split:
    """All before the last closing mark is thought, since a prompt may hold the opening one. So is an unclosed rest."""
    *closed, rest = _CLOSING.split(text)
    reply, *unclosed = _OPENING.split(rest)
    thoughts = (_OPENING.sub("", piece).strip() for piece in (*closed, *unclosed))
    return Split("\n\n".join(filter(None, thoughts)) or None, reply.strip())


def split_reply(text: str, reasoning: str | None) -> Split:
    """In data, thoughts have their own field or, as LLaMA-Factory and ms-swift keep them, open the reply's text."""
    if not (_OPENING.match(text.lstrip()) and _CLOSING.search(text)):
        return Split(reasoning, text)
    thoughts, rest = _CLOSING.split(text, maxsplit=1)
    return Split("\n\n".join(filter(None, (reasoning, _OPENING.sub("", thoughts, count=1).strip()))), rest.lstrip())


def thoughts_and_reply(message: dict[str, Any]) -> Split:
    text = "".join(part.get("text", "") for part in message["content"])
    return split_reply(text, message.get("reasoning_content")) if message["role"] == "assistant" else Split(None, text)


def has_thoughts(messages: list[dict[str, Any]]) -> bool:
    """Whether a reply that is trained has any."""
    return any(message["trained"] and thoughts_and_reply(message).thoughts for message in messages)


def open_thought(prompt_ending: str) -> str:
    """The mark with which a generation prompt leaves a thought open, or an empty string."""
    return next((mark for mark in MARKS if prompt_ending.rstrip().endswith(mark)), "")


def has_mark(text: str) -> bool:
    return bool(_OPENING.search(text) or _CLOSING.search(text))


def starts_inside_a_thought(text: str) -> bool:
    """Whether it closes a thought that it has not opened, because its prompt did."""
    before, *after = _CLOSING.split(text, maxsplit=1)
    return bool(after) and not _OPENING.search(before)


def without_half_a_mark(text: str) -> str:
    """For a stream, whose last characters may turn out to open a thought."""
    halves = (mark[:length] for mark in MARKS for length in range(1, len(mark)))
    return text.removesuffix(max((half for half in halves if text.endswith(half)), key=len, default="")).rstrip()
