"""A chat as the text to train on, in which each reply follows the prompt that generation would give it."""

import itertools
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import InputError
from .messages import Message
from .template import ChatTemplate
from .thoughts import thoughts_and_reply

# Marks places in a text while it passes through a template. No user's text holds it.
EDGE = uuid.uuid4().hex


class TrainingText(NamedTuple):
    text: str  # It ends with a reply.
    replies: list[range]  # Of each trained reply's characters, with its stop token if the template writes one.
    messages: list[Message]


def texts_to_train(template: ChatTemplate, messages: list[Message]) -> Iterator[TrainingText]:
    """
    The whole chat, and then a text of its own for each reply that the template rewrites once the chat has gone on.

    Qwen3.5's, for one, drops earlier thoughts, even the empty one that its generation prompt ends in. That is looked
    for in replies with thoughts, and in the first, which is CoD's description. The others train as they are rendered:
    a text for each would take the square of a long chat's length.
    """
    *earlier, last = [index for index, message in enumerate(messages) if message["trained"]]
    messages = messages[: last + 1]
    text, last_reply = _ending_in_a_reply(template, messages)
    replies, rewritten, plain = [last_reply], [], []
    for index in earlier:
        if index != earlier[0] and not thoughts_and_reply(messages[index]).thoughts:
            plain.append(index)
            continue
        own_text, reply = _ending_in_a_reply(template, messages[: index + 1])
        if text.startswith(own_text):
            replies.append(reply)
        else:
            rewritten.append(TrainingText(own_text, [reply], messages[: index + 1]))
    replies += _find_replies(template, messages[:last], set(plain), text) if plain else []
    yield TrainingText(text, sorted(replies, key=lambda reply: reply.start), messages)
    yield from rewritten


def _ending_in_a_reply(template: ChatTemplate, messages: list[Message]) -> tuple[str, range]:
    prompt = template.render(messages[:-1], add_generation_prompt=True)
    text = prompt + template.render_reply(messages[-1])
    return text, range(len(prompt), len(text))


def _find_replies(template: ChatTemplate, messages: list[Message], indexes: set[int], text: str) -> list[range]:
    def with_edges(message: Message) -> Message:
        [part] = message["content"]
        words = thoughts_and_reply(message).reply.strip()
        before, _, after = part["text"].rpartition(words) if words else ("", "", part["text"])
        return message | {"content": [part | {"text": f"{before}{EDGE}{words}{EDGE}{after}"}]}

    marked = [with_edges(message) if index in indexes else message for index, message in enumerate(messages)]
    *pieces, _ = template.render(marked, add_generation_prompt=True).split(EDGE)
    if len(pieces) != 2 * len(indexes) or not text.startswith("".join(pieces)):
        raise InputError("the chat template rewrites earlier turns, so the replies in it cannot be found.")
    replies = []
    for start, end in itertools.batched(itertools.accumulate(map(len, pieces)), 2, strict=True):
        start -= len(template.reply_opening) if text.endswith(template.reply_opening, 0, start) else 0
        end = text.index(template.stop_token, end) + len(template.stop_token) if template.closes_replies else end
        replies.append(range(start, end))
    return replies
