import pytest

import transformers_vilamr as vilamr
from transformers_vilamr.chat.messages import description_request, to_messages, to_training_messages
from transformers_vilamr.data.record import to_record

PROMPTS = vilamr.Prompts(
    describe_image="Look.", direct_choice="Letter.", reason_choice="Think.", described_open="Briefly."
)


def transcript(messages):
    """One line a turn, with images as [name] and a * on trained turns."""
    return [
        f"{message['role']}{'*' * message['trained']}: "
        + "".join(part.get("text") or f"[{part.get('image')}]" for part in message["content"] if part.get("text") != "")
        for message in messages
    ]


def training_transcript(row):
    return transcript(to_training_messages(to_record(row, 0), PROMPTS))


def test_a_full_record():
    row = {"image": "a", "system": "Sys.", "context": "Ctx.", "question": "Q?", "choices": ["x", "y"], "answer": "y"}
    assert training_transcript(row) == [
        "system: Sys.",
        "user: [a]Context: Ctx.\n\nQ?\nA. x\nB. y\nLetter.",
        "assistant*: B",
    ]
    assert training_transcript(row | {"rationale": "So.", "description": "Seen.", "context": None, "system": None}) == [
        "user: [a]Look.",
        "assistant*: Seen.",
        "user: Q?\nA. x\nB. y\nThink.",
        "assistant*: So.\nAnswer: y",
    ]


@pytest.mark.parametrize(
    "change", [{"choices": ["y", "y"]}, {"choices": ["B", "A"]}, {"choices": ["x", ""]}, {"instruction": "The letter."}]
)
def test_a_rationale_ends_in_the_letter_where_the_text_would_not_do(change):
    row = {"question": "Q?", "choices": ["x", "y"], "answer": "B", "rationale": "So."}
    assert training_transcript(row | change)[-1] == "assistant*: So.\nAnswer: B"


def test_training_chat_continues_the_inference_chat():
    record = to_record({"image": "a", "question": "Q?", "answer": "x", "rationale": "So.", "description": "Seen."}, 0)
    training = to_training_messages(record, PROMPTS)
    assert training[:-1] == to_messages(record, PROMPTS, reason=True, description="Seen.")
    assert training[:1] == description_request(record, PROMPTS)


def test_a_description_alone_teaches_the_first_turn():
    assert training_transcript({"image": "a", "description": "Seen."}) == ["user: [a]Look.", "assistant*: Seen."]


def test_a_blank_question_beside_a_description_is_no_question():
    caption = {"image": "a.png", "description": "A cat."}
    blank, absent = (to_record(row, 0) for row in (caption | {"question": " "}, caption))
    assert to_training_messages(blank, PROMPTS) == to_training_messages(absent, PROMPTS)


def test_marks_place_images_and_unplaced_ones_come_first():
    row = {
        "images": ["a", "b", "c"],
        "image_marks": ["<1>", "<2>", "<3>"],
        "question": "<2> or <1> or <2>?",
        "answer": "x",
    }
    assert training_transcript(row)[0] == "user: [c][b] or [a] or [b]?"
    assert training_transcript(row | {"description": "Seen."})[::2] == [
        "user: <1>[a]<2>[b]<3>[c]Look.",
        "user: <2> or <1> or <2>?\nBriefly.",
    ]


def llava(*values, **fields):
    return {
        "conversations": [{"from": ("human", "gpt")[index % 2], "value": value} for index, value in enumerate(values)]
    } | fields


def turn(role, *parts):
    return {
        "role": role,
        "content": [{"type": "text", "text": part, "image": None} if isinstance(part, str) else part for part in parts],
    }


IMAGE = {"type": "image", "text": None}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            llava("Q?\n<image>", "A <image>", "More?", "B", image="a"),
            ["user: [a]Q?", "assistant*: A <image>", "user: More?", "assistant*: B"],
        ),
        (
            llava("<image>\nQ?", "A", "And <image>?", "B", image=["a", "b"]),
            ["user: [a]Q?", "assistant*: A", "user: And [b]?", "assistant*: B"],
        ),
        (
            {"images": ["a"], "messages": [turn("user", "<image>?"), turn("assistant", "A")]},
            ["user: [a]<image>?", "assistant*: A"],
        ),
        (
            {
                "images": ["a"],
                "messages": [
                    turn("system", "S"),
                    turn("user", "<image 1> ", IMAGE, {"type": "image", "image": "b"}),
                    turn("assistant", "A"),
                ],
            },
            ["system: S", "user: <image 1> [a][b]", "assistant*: A"],
        ),
        (
            {
                "image": "a",
                "prompt": [turn("user", IMAGE, "Q?"), turn("assistant", "A"), turn("user", "R?")],
                "completion": [turn("assistant", "B")],
            },
            ["user: [a]Q?", "assistant: A", "user: R?", "assistant*: B"],
        ),
        ({"prompt": "Q?", "completion": "A"}, ["user: Q?", "assistant*: A"]),
    ],
)
def test_chats_are_kept_word_for_word(row, expected):
    assert training_transcript(row) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (llava("<image>\nQ?", "A"), "places for 1 image, but the row has 0"),
        ({"messages": [turn("user", IMAGE, "Q?"), turn("assistant", "A")]}, "places for 1 image, but the row has 0"),
        ({"messages": [turn("user", {"type": "video"}), turn("assistant", "A")]}, "`video` part"),
        ({"messages": [turn("user", {"type": "file"}), turn("assistant", "A")]}, "neither text nor"),
        ({"messages": [turn("assistant", "A"), turn("assistant", "A")]}, "must alternate"),
    ],
)
def test_a_chat_that_would_lose_something_is_refused(row, message):
    with pytest.raises(ValueError, match=message):
        to_record(row, 0)


def test_llava_rows_may_share_an_id():
    assert list(vilamr.load_examples([llava("Q?", "A", id="x")] * 2)["id"]) == ["x", "x#2"]


def test_a_bare_prompt_keeps_its_choices_and_its_answer():
    row = {"choices": ["x", "y"], "answer": "y", "context": "Ctx."}
    assert to_record(row | {"prompt": "Q?"}, 0) == to_record(row | {"question": "Q?"}, 0)
