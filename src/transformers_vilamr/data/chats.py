"""Rows in the chat layouts of other tools, rewritten as a record's fields. What cannot be kept is refused by name."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, counted
from .cells import parse_literal, parse_typed, to_exact_text, to_media
from .turns import NO_TOOL_USE, ChatTurn, Place, read_turn

_WHOLE_CHATS = ("messages", "conversations", "conversation")
CHAT_COLUMNS = (*_WHOLE_CHATS, "prompt", "completion")
# A finished chat spells out its own options and reasoning, so it keeps only these of a record's other fields.
_BESIDE_A_FINISHED_CHAT = ("id", "accepted", "description", "pool", "source", "tags")

_PREFERENCES = (
    *("chosen", "rejected", "chosen_messages", "rejected_messages", "rejected_response", "rejected_images"),
    *("positive_messages", "negative_messages", "preferred_output", "non_preferred_output"),
)
_REFUSED_COLUMNS = {
    **dict.fromkeys(("tools", "functions"), NO_TOOL_USE),
    **dict.fromkeys(_PREFERENCES, "so it is preference data. Train that with `trl.DPOTrainer`."),
    "chat_template_kwargs": "but all rows share one template. In place of `enable_thinking`, set `thinking`.",
    "objects": "whose boxes each model writes in its own way. Write them into the text, where `<bbox>` stands.",
    "loss_scale": 'but a reply is either trained or not. Give those that are not `"loss": false`.',
}
_ALPACA = ["instruction", "input"]
_LLAVA_MARK = re.compile(r"\n?<image>\n?")


def is_chat(fields: Mapping[str, Any]) -> bool:
    return "question" not in fields and any(column in fields for column in CHAT_COLUMNS)


def is_empty(value: Any) -> bool:
    """Whether it is a list or an object with nothing in it, also as a sheet's cell spells one."""
    return value in ("[]", "{}") if isinstance(value, str) else isinstance(value, list | dict) and not value


def check_other_columns(fields: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    """Refuse a column that changes the prompt or the target in the tool that the row was written for."""
    for name, value in others.items():
        if name in _REFUSED_COLUMNS and not is_empty(value) and (name, str(value)[:8]) != ("loss_scale", "default"):
            problem = f"it has `{name}`, {_REFUSED_COLUMNS[name]}"
        elif name in ("label", "kto_tag") and str(value).lower() == "false" and _has_reply(fields):
            problem = f"its `{name}` is false, which marks a reply to avoid. Remove the row, or use `trl.KTOTrainer`."
        else:
            continue
        raise InputError(f"{problem} To go on without `{name}`, map it to `tags`.")


def _has_reply(fields: Mapping[str, Any]) -> bool:
    return any(column in fields for column in (*_WHOLE_CHATS, "completion"))


def gather_exchange(fields: dict[str, Any], others: dict[str, Any], has_answer: bool) -> None:
    """Rewrite Alpaca's `instruction`, `input` and `output`, or ms-swift's `query` and `response`, as a chat."""
    if _has_reply(fields):
        return
    # Beside an `answer`, a `response` is some model's earlier try.
    replies = [] if has_answer else [name for name in ("output", "response") if name in others]
    asking = [name for name in ("prompt", "instruction", "query", "input") if name in fields or name in others]
    if not asking or not (replies or asking == _ALPACA):
        return
    for what, names in (("question", [] if asking == _ALPACA else asking), ("reply", replies)):
        if len(names) > 1:
            raise InputError(
                f"it gives its {what} as `{names[0]}` and as `{names[1]}`. Keep one, or map one to `tags`."
            )
    values = {name: (fields if name in fields else others).pop(name) for name in (*asking, *replies)}
    if asking == ["prompt"]:  # It may be a list of messages.
        fields["prompt"] = values["prompt"]
    else:
        text = "\n".join(filter(None, (to_exact_text(values[name], name) for name in asking)))
        fields["prompt"] = [{"role": "user", "content": text}]
    if replies and fields.keys() & {"context", "choices", "rationale"}:  # A finished chat would leave these out.
        fields |= {"answer": values[replies[0]]} | ({} if "choices" in fields else {"instruction": ""})
    elif replies:
        fields["completion"] = [{"role": "assistant", "content": to_exact_text(values[replies[0]], replies[0])}]


def history_messages(history: Any) -> list[Mapping[str, Any]]:
    """A `history` holds messages, or pairs of a question and its reply."""
    history = parse_typed(history, "history")
    if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        return [message for pair in history for message in _exchange(*pair)]
    if not isinstance(history, list) or not all(isinstance(message, Mapping) for message in history):
        raise InputError("`history` must be a list of turns with a `role` and a `content`, or of [question, reply].")
    return history


def _exchange(question: Any, reply: Any) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def chat_to_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The last exchange becomes the question and the answer, word for word, and earlier ones the history."""
    turns = _read_turns(fields)
    _place_media(turns, "image", to_media(fields.get("images", []), "images", None), is_llava="conversations" in fields)
    _place_media(turns, "audio", to_media(fields.get("audios", []), "audios", None))
    system = turns.pop(0).text if turns[0].role == "system" else fields.get("system")
    turns = _up_to_last_trained(_alternating(turns))
    ours = _media_fields(turns, f"{fields.get('context')}{fields.get('choices')}") | {"system": system}
    if "image_marks" in fields and not ours["image_marks"]:
        ours["image_marks"] = fields["image_marks"]

    reply = turns.pop() if turns[-1].role == "assistant" else None
    ours["question"] = turns.pop().text
    ours["history"] = [
        {
            "role": turn.role,
            "content": turn.text,
            "trained": not (turn.is_prompt or turn.switched_off_by),
            "reasoning_content": turn.reasoning,
        }
        for turn in turns
    ]
    if reply:
        reasoning = reply.reasoning or fields.get("reasoning_content")
        ours |= {"instruction": "", "answer": reply.text, "reasoning_content": reasoning}
        fields = {name: fields[name] for name in _BESIDE_A_FINISHED_CHAT if name in fields}
    # A bare prompt, as for GRPO, has its options and its answer in other columns.
    return fields | {name: value for name, value in ours.items() if value is not None}


def _read_turns(fields: Mapping[str, Any]) -> list[ChatTurn]:
    names = [name for name in _WHOLE_CHATS if name in fields]
    prompt, completion = _turns_of(fields, "prompt", "user"), _turns_of(fields, "completion", "assistant")
    for turn in prompt:
        turn.is_prompt = True
    turns = [*prompt, *completion]
    if names:
        turns = _turns_of(fields, names[0], "assistant")
        if prompt and turns and turns[0].role not in ("system", prompt[-1].role):  # The chat continues the prompt.
            turns = turns if turns[0].role == "user" and _repeats(prompt, turns) else [*prompt, *turns]
        for name in (*names[1:], "prompt", "completion"):
            if not _repeats(_turns_of(fields, name, "user"), turns):
                raise InputError(f"its `{name}` is no part of its `{names[0]}`. Keep one, or map one to `tags`.")
    if not any(turn.role == "user" for turn in turns):
        raise InputError("its chat must alternate between the user and the assistant, but has no user's turn.")
    start = int(turns[0].role == "system")
    turns[start:start] = map(read_turn, history_messages(fields.get("history", [])))
    return turns


def _repeats(copies: list[ChatTurn], turns: list[ChatTurn]) -> bool:
    """Many data sets hold their chat, or a part of it, in a second column too."""
    return all(any(copy.text.strip() in turn.text for turn in turns) for copy in copies)


def _turns_of(fields: Mapping[str, Any], name: str, role: str) -> list[ChatTurn]:
    """`role` speaks if the column holds plain text."""
    if name not in fields:
        return []
    messages = parse_typed(fields[name], name) if name in _WHOLE_CHATS else fields[name]
    if isinstance(messages, str) and re.match(r"""\[\s*\{\s*["'](role|content)["']""", messages):  # A sheet's cell.
        messages = parse_literal(messages) or messages
    if isinstance(messages, str | int | float):
        return [read_turn({"role": role, "content": messages})]
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError(f"its chat, `{name}`, must be a list of messages.")
    return [read_turn(message) for entry in messages for message in _unpaired(entry)]


def _unpaired(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """ms-swift's `conversation` has a question and its reply in each entry."""
    if entry.keys() & {"role", "from", "content", "value"}:
        return [entry]
    return [{"role": role, "content": content} for role, content in sorted(entry.items(), key=_is_reply)]


def _is_reply(item: tuple[str, Any]) -> bool:
    return item[0] not in ("human", "user")


def _places(turns: list[ChatTurn], kind: str) -> list[Place]:
    return [piece for turn in turns for piece in turn.pieces if isinstance(piece, Place) and piece.kind == kind]


def _place_media(turns: list[ChatTurn], kind: str, sources: list[Any], is_llava: bool = False) -> None:
    """Give each of a column's media its place: an empty part, or a mark, or else the start of the first question."""
    if (sources or is_llava) and not _places(turns, kind):
        _split_at_marks(turns, kind, len(sources), is_llava)
    if sources and not _places(turns, kind):
        next(turn for turn in turns if turn.role == "user").pieces[:0] = [Place(kind) for _ in sources]
    if role := next((turn.role for turn in turns if turn.role != "user" and _places([turn], kind)), None):
        raise InputError(f"its chat has an {kind} in a turn of the {role}, but only a user shows one. Move it there.")
    empty = [place for place in _places(turns, kind) if place.source is None]
    if len(empty) != len(sources):
        raise InputError(
            f"its chat has places for {counted(len(empty), kind)}, but the row has {len(sources)}. Give one {kind} "
            f"for each `<{kind}>` or empty {kind} part. In a `text` part, `<{kind}>` is only text."
        )
    for place, source in zip(empty, sources, strict=True):
        place.source = source


def _split_at_marks(turns: list[ChatTurn], kind: str, num_media: int, is_llava: bool) -> None:
    mark, strings = f"<{kind}>", [turn for turn in turns if turn.is_string]
    # A mark in a reply is only text, unless the media are as many as all the marks.
    if sum(turn.text.count(mark) for turn in strings) != num_media:
        strings = [turn for turn in strings if turn.role == "user"]
    for turn in strings:
        pieces: list[str | Place] = []
        for piece in turn.pieces:
            if isinstance(piece, Place):
                pieces.append(piece)
                continue
            first, *rest = _LLAVA_MARK.split(piece) if is_llava else piece.split(mark)
            pieces += [first, *(item for text in rest for item in (Place(kind), text))]
        turn.pieces = [piece for piece in pieces if piece != ""]
        # LLaVA trains with a lone image in front of its question, wherever the file puts it.
        if is_llava and num_media == 1 and len(places := _places([turn], kind)) == 1:
            turn.pieces = [*places, "\n".join(piece for piece in turn.pieces if isinstance(piece, str))]


def _alternating(turns: list[ChatTurn]) -> list[ChatTurn]:
    """A user's turns that follow each other become one, since many chat templates take no others."""
    joined: list[ChatTurn] = []
    for turn in turns:
        if joined and joined[-1].role == turn.role == "user":
            edges = [*joined[-1].pieces[-1:], *turn.pieces[:1]]
            joined[-1].pieces += ["\n"] * all(isinstance(piece, str) for piece in edges) + turn.pieces
        elif turn.role == ("user", "assistant")[len(joined) % 2]:
            joined.append(turn)
        else:
            raise InputError(
                "its chat must alternate between the user and the assistant, after an optional system turn. Join or "
                f"move the {turn.role} turn that is out of place."
            )
    return joined


def _up_to_last_trained(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Exchanges after the last trained reply add nothing to the loss, and their replies are no references."""
    if turns[-1].role == "user" or not (key := turns[-1].switched_off_by):
        return turns
    while turns and (turns[-1].switched_off_by or turns[-1].is_prompt):
        turns = turns[:-2]
    if not turns:
        raise InputError(f"its last reply has `{key}` 0, and no earlier one is trained. Remove the row.")
    return turns


def _media_fields(turns: list[ChatTurn], other_text: str) -> dict[str, Any]:
    """The record's media. Images that do not simply open the first turn are replaced by their marks."""
    images, clips = _places(turns, "image"), _places(turns, "audio")
    first = turns[0].pieces
    opening = first[: next((index for index, piece in enumerate(first) if isinstance(piece, str) and piece), None)]
    kinds_in_front = [piece.kind for piece in opening if isinstance(piece, Place)]
    if kinds_in_front.count("audio") < len(clips):
        raise InputError("its chat has audio after some text, but audio always opens the first turn. Move it there.")

    marks: list[str] = []
    if kinds_in_front.count("image") < len(images):
        start, text = "<image ", other_text + "".join(turn.text for turn in turns)
        while start in text:  # The user's own "<image 1>" must stay text.
            start = "<" + start
        marks = [f"{start}{number}>" for number in range(1, len(images) + 1)]
        by_place = dict(zip(map(id, images), marks, strict=True))
        for turn in turns:
            turn.pieces = [by_place.get(id(piece), piece) for piece in turn.pieces]
    sources = {"images": [place.source for place in images], "audios": [place.source for place in clips]}
    return sources | {"image_marks": marks}
