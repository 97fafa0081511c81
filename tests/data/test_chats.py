"""Rows in the layouts of LLaMA-Factory, ms-swift and OpenAI."""

import base64
import csv
import json
import random

import datasets
import pytest

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr import media
from transformers_vilamr.chat.messages import to_messages, to_training_messages
from transformers_vilamr.data.record import history_for_digest, to_record
from transformers_vilamr.errors import InputError

PNG = media.to_bytes(tiny.image())
BASE64 = base64.b64encode(PNG).decode()


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def reply(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


def name_of(part):
    return media.name_of(part[part["type"]]).strip("'").rpartition("/")[2]


def transcript(record):
    """One line a turn, with media as [name], thoughts as (text) and a * on trained turns."""
    return [
        f"{message['role']}{'*' * message['trained']}: "
        + (f"({message['reasoning_content']})" if "reasoning_content" in message else "")
        + "".join(part["text"] if part["type"] == "text" else f"[{name_of(part)}]" for part in message["content"])
        for message in to_training_messages(record, vilamr.Prompts())
    ]


def loaded(source, **options):
    return [transcript(to_record(row, 0)) for row in vilamr.load_examples(source, **options)]


PLAIN = ["user: Q?", "assistant*: A"]
TWO_TURNS = ["system: S", "user: [a]Q?", "assistant*: A", "user: And [b]?", "assistant*: B"]
MEDIA = {"images": ["a", "b"], "system": "S"}
SHAREGPT = [
    {"from": speaker, "value": text}
    for speaker, text in zip(["human", "gpt"] * 2, ["<image>Q?", "A", "And <image>?", "B"], strict=True)
]


@pytest.mark.parametrize(
    "row",
    [
        chat(user("<image>Q?"), reply("A"), user("And <image>?"), reply("B")),
        {"conversations": SHAREGPT, "tools": ""},
        {"messages": SHAREGPT, "tools": "[]", "label": True, "loss_scale": "default", "channel": "maths"},
        {"conversation": [{"human": "<image>Q?", "assistant": "A"}, {"assistant": "B", "human": "And <image>?"}]},
        {"query": "And <image>?", "response": "B", "history": [["<image>Q?", "A"]]},
        {"instruction": "And <image>?", "input": "", "output": "B", "history": '[["<image>Q?", "A"]]'},
        {"prompt": [user("And <image>?")], "completion": "B", "history": [user("<image>Q?"), reply("A")]},
    ],
)
def test_each_layout_puts_images_at_their_marks(row):
    assert loaded([row | MEDIA]) == [TWO_TURNS]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Add.", "input": "1, 2", "output": 3}, ["user: Add.\n1, 2", "assistant*: 3"]),
        ({"input": "Q?", "output": "A", "system_prompt": "S"}, ["system: S", *PLAIN]),
        ({"prompt": "Q?", "response": "A"}, PLAIN),
        ({"instruction": "Q?", "context": "C", "response": "A"}, ["user: Context: C\n\nQ?", "assistant*: A"]),
        ({"conversations": SHAREGPT[2:], "images": ["a"]}, ["user: And [a]?", "assistant*: B"]),
        ({"conversations": SHAREGPT[2:], "image": "a"}, ["user: [a]And \n?", "assistant*: B"]),
        (chat(user("<image>\nQ?"), reply("<image>"), images=["a"]), ["user: [a]\nQ?", "assistant*: <image>"]),
        (chat(user("Is <image> SVG?"), reply("A")), ["user: Is <image> SVG?", "assistant*: A"]),
        (chat(user("<audio>Q?"), reply("A"), audios=["a"]), ["user: [a]Q?", "assistant*: A"]),
        (chat({"role": "developer", "content": "S"}, user("Q?"), reply("A"), system="T"), ["system: S", *PLAIN]),
        (chat(user("Q?", timestamp=1), reply("A", refusal=None, tool_calls=[]), prompt="Q?", completion="A"), PLAIN),
        (
            chat(user("Q?"), user("R?"), user([{"type": "image_url", "image_url": {"url": "a"}}]), reply("A")),
            ["user: Q?\nR?[a]", "assistant*: A"],
        ),
        (
            chat(
                user([{"type": "image_url", "value": "a"}, {"type": "text", "value": "Q?"}], loss_weight=0.0),
                reply([{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "A"}], loss_weight=1.0),
            ),
            ["user: [a]Q?", "assistant*: (Hm.)A"],
        ),
    ],
)
def test_a_row_trains_as_in_its_own_tool(row, expected):
    assert loaded([row]) == [expected]


@pytest.mark.parametrize("switch", [{"loss": False}, {"weight": 0}, {"loss_scale": 0.0}, {"loss_weight": 0}])
def test_a_reply_that_is_switched_off_is_not_trained(switch):
    turns = [user("R?"), reply("B", **switch), user("Q?"), reply("A"), user("<image>"), reply("C", **switch)]
    assert loaded([chat(*turns, images=["a"])]) == [["user: R?", "assistant: B", *PLAIN]]
    assert loaded([{"history": turns[:2], "question": "Q?", "instruction": "", "answer": "A"}])[0][1] == "assistant: B"
    with pytest.raises(ValueError, match=f"last reply has `{next(iter(switch))}` 0, and no earlier one is trained"):
        loaded([chat(*turns[:2])])


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_each_replys_reasoning_reaches_its_message(key, tmp_path):
    records = vilamr.load_examples(
        [chat(user("Q?"), reply("A", **{key: "Hm."}), user("R?"), reply("B", **{key: "So."}))]
    )
    [path] = vilamr.save_splits({"train": records}, tmp_path).values()
    assert loaded(path) == [["user: Q?", "assistant*: (Hm.)A", "user: R?", "assistant*: (So.)B"]]
    assert "So." not in str(to_messages(to_record(records[0], 0), vilamr.Prompts(), reason=False))


def test_a_history_without_reasoning_keeps_its_digest():
    [record] = vilamr.load_examples([chat(user("Q?"), reply("A", weight=0), user("R?"), reply("B"))])
    assert history_for_digest(record) == [user("Q?", trained=True), reply("A", trained=False)]


def test_reasoning_counts_towards_the_limit_on_text():
    with pytest.raises(ValueError, match=r"limit is 1,000,000\. Shorten its `reasoning_content`"):
        to_record(chat(user("Q?"), reply("A", reasoning_content="x" * 1_000_001)), 0)


def with_image(image_url):
    return chat(user([{"type": "image_url", "image_url": image_url}, {"type": "text", "text": "Q?"}]), reply("A"))


@pytest.mark.parametrize(
    "row",
    [
        with_image({"url": f"data:image/png;base64,{BASE64}"}),
        with_image({"url": f"data:image/png;base64,{BASE64}", "detail": "high"}),
        with_image(f"data:image/png;base64,{BASE64}"),
        chat(user("<image>Q?"), reply("A"), images=[BASE64]),
        {"image": base64.encodebytes(PNG).decode(), "question": "Q?"},
    ],
    ids=range(5),
)
def test_inline_images_are_read(row):
    assert vilamr.load_examples([row])[0]["images"] == [{"bytes": PNG, "path": None}]


def test_inline_audio_is_read():
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(b"clip").decode(), "format": "mp3"}}
    assert vilamr.load_examples([chat(user([part]), reply("A"))])[0]["audios"] == [{"bytes": b"clip", "path": None}]


def test_low_detail_shrinks_the_image_as_openai_does():
    large = base64.b64encode(media.to_bytes(tiny.image().resize((1024, 256)))).decode()
    [record] = vilamr.load_examples([with_image({"url": f"data:image/png;base64,{large}", "detail": "low"})])
    assert media.load_image(record["images"][0]).size == (512, 128)


EXCHANGE = (user("Q?"), reply("A"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(*EXCHANGE, tools=[{"name": "f"}]), "`tools`.*SFTTrainer"),
        ({"instruction": "Q?", "output": "A", "tools": '[{"name": "f"}]'}, "`tools`"),
        (chat(*EXCHANGE, functions=[{"name": "f"}]), "`functions`"),
        (chat(*EXCHANGE, chat_template_kwargs={"enable_thinking": False}), "`chat_template_kwargs`.*set `thinking`"),
        (chat(user("Q?"), reply("<bbox>"), objects={"bbox": [[1, 2]]}), "`objects`.*into the text"),
        (chat(*EXCHANGE, loss_scale="last_round"), "`loss_scale`"),
        (chat(*EXCHANGE, rejected_response="B"), "`rejected_response`.*DPOTrainer"),
        ({"instruction": "Q?", "chosen": "A", "rejected": "B"}, "`chosen`"),
        ({"input": chat(user("Q?")), "preferred_output": [reply("A")]}, "`preferred_output`"),
        (chat(*EXCHANGE, label=False), "`label` is false.*KTOTrainer"),
        ({"instruction": "Q?", "output": "A", "kto_tag": False}, "`kto_tag` is false"),
        (chat(user("<video>"), reply("A"), videos=["a.mp4"]), "has a video"),
        (chat(*EXCHANGE, picture=BASE64), "`picture` holds media"),
        (chat(*EXCHANGE, completion="B"), "`completion` is no part of its `messages`"),
        (chat(*EXCHANGE, prompt="R?"), "`prompt` is no part of its `messages`"),
        (chat(*EXCHANGE, conversations=SHAREGPT), "`conversations` is no part of its `messages`"),
        ({"query": "Q?", "input": "R?", "output": "A"}, "question as `query` and as `input`"),
        ({"query": "Q?", "output": "A", "response": "B"}, "reply as `output` and as `response`"),
        ({"query": "Q?", "response": ["A", "B"]}, "`response` must hold text"),
        (chat(user("Q?", name="Ann"), reply("A")), "`name`.*into the turn's text"),
        (chat(user("Q?"), reply(None, tool_calls=[{"function": {"name": "f"}}])), "`tool_calls`"),
        (chat(user("Q?"), reply(None, function_call={"name": "f"})), "`function_call`"),
        (chat(user("Q?"), reply(None, refusal="No.")), "`refusal`"),
        (chat(user("Q?"), {"from": "function_call", "value": "{}"}), "`function_call` turn"),
        (chat(*EXCHANGE, {"role": "tool_response", "content": "1"}, reply("B")), "`tool_response` turn"),
        (chat(user("Q?"), {"role": "Bob", "content": "A"}), "role 'Bob'"),
        (chat(user("Q?"), {"content": "A"}), "no speaker in `role`"),
        (chat(user("Q?"), reply("A", loss_scale=2.0)), "`loss_scale` 2.0"),
        (chat(user("Q?"), reply("A", loss="false")), "`loss` 'false'"),
        (chat(user("Q?"), reply("A", masked=True)), "`masked`, which is not read"),
        (chat(user("Q?", loss_weight=1.0), reply("A")), "only replies are trained"),
        (chat(user("Q?", reasoning_content="Hm."), reply("A")), "only a reply can have"),
        (chat(user("Q?", images=["a"]), reply("A")), "`images`, which belongs in its `content`"),
        (chat(*EXCHANGE, reply("B")), "Join or move the assistant turn"),
        (chat(reply("A text to pretrain on.")), "no user's turn"),
        (chat(user("<image>Q?"), reply("A"), images=["a", "b"]), "places for 1 image, but the row has 2"),
        (chat(user("<image><image>Q?"), reply("A"), images=["a"]), "places for 2 images, but the row has 1"),
        ({"conversations": SHAREGPT, "images": []}, "places for 2 images, but the row has 0"),
        (chat(user("Draw."), reply("<image>"), images=["a"]), "image in a turn of the assistant"),
        (chat(*EXCHANGE, user("<audio>"), reply("B"), audios=["a"]), "audio always opens the first turn"),
        (chat(user([{"type": "image", "image": "a", "max_pixels": 9}]), reply("A")), "`max_pixels`"),
        (with_image({"url": "a.png", "detail": "low"}), "`detail` 'low'"),
        (with_image({"url": f"data:image/png;base64,{BASE64[:101]}"}), "not valid base64"),
        (with_image({"url": "https://example.org/a.png"}), "allow_urls"),
        ({"question": "Q?", "history": [user([{"type": "image"}]), reply("A")]}, "`history` holds only text"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_a_record_cannot_hold_is_refused_by_name(row, message):
    with pytest.raises(ValueError, match=f"^Row 1: .*{message}"):
        vilamr.load_examples([row])


def test_a_column_that_is_mapped_to_tags_is_waived():
    assert loaded([chat(*EXCHANGE, tools=[{"name": "f"}])], columns={"tags": "tools"}) == [PLAIN]


LAYOUTS = ["alpaca", "conversation", "sharegpt", "swift", "openai"]
WORDS = ["a", " ", "\n", "é大", "<", ">", "<image 1>", "<<image 2>", "image", "[x]", "{", "\\n", '"', "None", "1.50"]


def random_exchanges(generator):
    """Each is (a question's pieces, the reply, whether it is trained). A number stands for that image."""
    exchanges, count = [], 0
    for _ in range(generator.randint(1, 4)):
        pieces = ["q" + "".join(generator.choices(WORDS, k=generator.randint(0, 3))) + "?"]
        for _ in range(generator.choice([0, 0, 1, 2])):
            pieces.insert(generator.randint(0, len(pieces)), None)
        pieces = [piece or (count := count + 1) for piece in pieces]
        exchanges.append((pieces, "r" + "".join(generator.choices(WORDS, k=2)) + ".", generator.random() < 0.7))
    return [*exchanges[:-1], (*exchanges[-1][:2], True)]


def written_as(layout, exchanges):
    images = [str(piece) for pieces, _, _ in exchanges for piece in pieces if isinstance(piece, int)]
    pairs = [["".join(p if isinstance(p, str) else "<image>" for p in pieces), text] for pieces, text, _ in exchanges]
    if layout == "alpaca":
        return {"instruction": pairs[-1][0], "output": pairs[-1][1], "history": pairs[:-1], "images": images}
    if layout == "conversation":
        return {"conversation": [{"human": question, "assistant": text} for question, text in pairs], "images": images}
    messages = []
    for (pieces, text, trained), (question, _) in zip(exchanges, pairs, strict=True):
        parts = [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image_url", "image_url": {"url": str(p)}}
            for p in pieces
        ]
        messages += {
            "sharegpt": [{"from": "human", "value": question}, {"from": "gpt", "value": text}],
            "swift": [user(question), reply(text, loss=trained)],
            "openai": [user(parts), reply([{"type": "text", "text": text}], weight=int(trained))],
        }[layout]
    return chat(*messages) if layout == "openai" else {"conversations": messages, "images": images}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_chats_come_out_as_they_went_in(layout, tmp_path):
    generator = random.Random(layout)
    chats = [random_exchanges(generator) for _ in range(60)]
    expected = [
        [
            line
            for pieces, text, trained in exchanges
            for line in (
                "user: " + "".join(piece if isinstance(piece, str) else f"[{piece}]" for piece in pieces),
                f"assistant{'*' * (trained or layout not in ('swift', 'openai'))}: {text}",
            )
        ]
        for exchanges in chats
    ]
    rows = [written_as(layout, exchanges) for exchanges in chats]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows({name: c if isinstance(c, str) else json.dumps(c) for name, c in row.items()} for row in rows)
    [saved] = vilamr.save_splits({"train": vilamr.load_examples(rows)}, tmp_path).values()
    for source in (tmp_path / "rows.json", tmp_path / "rows.csv", datasets.Dataset.from_list(rows), saved):
        assert loaded(source) == expected


def described(folder, rows, **entries):
    (folder / "sets").mkdir()
    (path := folder / "sets/rows.json").write_text(json.dumps(rows))
    info = {name: {"file_name": "sets/rows.json"} | entry for name, entry in entries.items()}
    (folder / "dataset_info.json").write_text(json.dumps(info | {"other": {"hf_hub_url": "a/b"}}), "utf-8-sig")
    return path


def test_dataset_info_names_the_columns_and_the_speakers(tmp_path):
    speakers = {"human": "Ann", "gpt": "user"}
    dialog = [{"who": "rules", "says": "S"}, *({"who": speakers[t["from"]], "says": t["value"]} for t in SHAREGPT)]
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "Ann", "assistant_tag": "user", "system_tag": "rules"}
    entry = {"formatting": "sharegpt", "columns": {"messages": "dialog", "images": "photos"}, "tags": tags}
    path = described(tmp_path, [{"dialog": dialog, "photos": ["a", "b"], "question": "old", "id": 7}], mine=entry)
    assert loaded(path) == [TWO_TURNS]
    [record] = vilamr.load_examples(path)
    assert (record["id"], record["tags"]) == ("7", {"unused_question": "old"})
    assert record["images"][0]["path"] == str(tmp_path / "a")


def test_dataset_info_may_describe_a_file_in_several_ways(tmp_path):
    short = {"columns": {"prompt": "question", "response": "answer"}}
    long = {"columns": {"prompt": "question", "query": "input", "response": "steps", "system": "system"}}
    row = {"question": "Q?", "input": "I", "answer": "A", "steps": "So A", "system": "S"}
    path = described(tmp_path, [row], short=short, long=long)
    assert loaded(path, config="short") == [PLAIN]
    assert loaded(path, config="long") == [["system: S", "user: Q?\nI", "assistant*: So A"]]
    assert vilamr.load_examples(path, columns={"question": "input"})[0]["question"] == "I"
    with pytest.raises(ValueError, match=r"as short, long\. Choose one with `config`"):
        loaded(path)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"ranking": True}, "`mine` sets `ranking`"),
        ({"num_samples": 5}, "`mine` sets `num_samples`"),
        ({"formatting": "chatml"}, "`formatting` 'chatml'"),
        ({"columns": {"image": "photo"}}, "`image` is not a setting.*`images`"),
        ({"columns": {"kto_tag": "good"}}, "`kto_tag` is false"),
    ],
)
def test_what_dataset_info_asks_for_and_is_not_done_is_refused(entry, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        loaded(described(tmp_path, [{"instruction": "Q?", "output": "A", "good": False}], mine=entry))


def test_a_broken_dataset_info_stops_only_the_files_that_it_names(tmp_path):
    path = described(tmp_path, [{"instruction": "Q?", "output": "A"}])
    (tmp_path / "dataset_info.json").write_text('{"a": {"file_name": "others.json"},}')
    assert loaded(path) == [PLAIN]
    (tmp_path / "dataset_info.json").write_text('{"a": {"file_name": "sets/rows.json"},}')
    with pytest.raises(ValueError, match="not valid JSON"):
        loaded(path)


def mangled(value, generator):
    """With one value somewhere inside it replaced by another of any type."""
    if isinstance(value, dict | list) and value and generator.random() < 0.8:
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = mangled(value[key], generator)
        return value
    return generator.choice([None, "", "<image>", "system", 0, 2.5, False, [], {}, [[]], [{}], [None], {"a": []}])


def test_a_mangled_row_is_read_or_refused_as_the_users_mistake():
    generator, refused = random.Random(0), 0
    for _ in range(3000):
        row = written_as(generator.choice(LAYOUTS), random_exchanges(generator))
        try:
            to_record(mangled(row | {"tools": [], "history": row.get("history", [])}, generator), 0)
        except InputError:
            refused += 1
    assert 0 < refused < 3000
