import json

import datasets
import numpy as np
import pytest
from PIL import Image

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr import media
from transformers_vilamr.media import load_image

ROWS = [
    {"question": "No image? Größe 大", "answer": 7, "tags": {"topic": "count"}},
    {
        "id": 5,
        "image": "a.png",
        "question": "One?",
        "options": ["None", "NA", "007"],
        "answer": "007",
        "pool": " Reasoning",
    },
    {"images": ["a.png", "sub/b.png"], "question": "Two?", "choices": [1, 2], "answer": "b", "tags": {"level": 3}},
]
AS_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        AS_LINES.encode(),
        AS_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        AS_LINES.encode("utf-16"),
        json.dumps(ROWS).encode(),
        b"\n  " + json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    ],
)
def test_each_way_of_saving_gives_the_same_records(tmp_path, content):
    (tmp_path / "rows.json").write_bytes(content)
    records = vilamr.load_examples(tmp_path / "rows.json")
    assert list(records["id"]) == ["row-1", "5", "row-3"]
    assert list(records["answer"]) == ["7", "C", "B"]
    assert list(records["choices"]) == [[], ["None", "NA", "007"], ["1", "2"]]
    assert list(records["pool"]) == [None, "reasoning", None]
    assert list(records["tags"]) == [{"topic": "count"}, {}, {"level": "3"}]
    assert records[0]["question"] == "No image? Größe 大"
    assert [image["path"] for image in records[2]["images"]] == [str(tmp_path / "a.png"), str(tmp_path / "sub/b.png")]
    assert vilamr.load_examples(records).to_list() == records.to_list()


def test_a_data_sets_images_keep_their_pixels_and_order():
    clear = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    rows = [{"question": str(index), "image": image} for index, image in enumerate([tiny.image(), clear, None])]
    records = vilamr.load_examples(datasets.Dataset.from_list(rows).select([2, 1, 0]))
    assert list(records["question"]) == ["2", "1", "0"]
    assert records[0]["images"] == []
    assert load_image(records[1]["images"][0]).getpixel((0, 0)) == (255, 255, 255)
    assert load_image(records[2]["images"][0]).tobytes() == tiny.image().tobytes()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"imgaes": ["a.png"]}, "`imgaes`"),
        ({"image_path": "a.png"}, "`image_path` holds media"),
        ({"video": "a.mp4"}, "has a video"),
        ({"rationle": "x"}, "Rename it to `rationale`"),
        ({"image": "a.png", "images": ["b.png"]}, "gives `images` twice"),
        ({"choices": ["x", "y"], "answer": "C"}, "neither a choice's letter nor its text"),
        ({"choices": ["x", "y"], "answer": 1}, "could count from 0 or from 1"),
        ({"choices": ["x", "x"], "answer": "x"}, "fits several choices"),
        ({"choices": "x, y"}, "`choices` must be a list"),
        ({"pool": "reason"}, "its `pool` is 'reason'"),
        ({"images": [None]}, "must be a path"),
        ({"images": ["a", "b"], "image_marks": ["<1>"]}, r"a different string for each image \(2\)"),
        ({"history": [{"role": "assistant", "content": "x"}]}, "must alternate"),
        ({"id": "row-1"}, "same id as row 1"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, message):
    with pytest.raises(ValueError, match=f"Row 2.*{message}"):
        vilamr.load_examples([{"question": "Fine?"}, {"question": "Bad?"} | row])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"question": "a"}\n\n{"question": }\n', "not valid JSON at line 3"),
        (b'[\n{"question": "a"},\n{"question" "b"}]', "not valid JSON at line 3"),
        ('{"question": "Größe"}'.encode("cp1252"), "not Unicode text"),
        (b"[" * 100_000, "nested too deeply"),
        (b'["a"]', "Row 1: it is a str"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        vilamr.load_examples(tmp_path / "rows.jsonl")


def load_one(row, **options):
    [record] = vilamr.load_examples([{"question": "Q?"} | row], **options)
    return record


@pytest.mark.parametrize(
    "options",
    [
        '["it\'s", "1.50", "None"]',
        '["it\'s", 1.50, "None"]',
        """ ["it's", '1.50', 'None'] """,
        """["it's" '1.50'\n 'None']""",
        '{"A": "it\'s", "B": "1.50", "C": "None"}',
        np.array(["it's", "1.50", "None"]),
    ],
)
def test_options_in_one_cell(options):
    assert load_one({"options": options})["choices"] == ["it's", "1.50", "None"]


@pytest.mark.parametrize("answer", ["B", "b", " (B) ", "B.", "b) a dog", "a dog", "A  Dog"])
def test_ways_to_write_an_answer(answer):
    assert load_one({"choices": ["a cat", "a dog"], "answer": answer})["answer"] == "B"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": ["a cat", "a dog"], "answer": "A. a dog"}, "neither a choice's letter nor its text"),
        ({"choices": ["x", "y", float("nan")]}, "`choices` has a missing value"),
        ({"choices": "[cat, dog]"}, "`choices` cannot be read"),
        ({"choices": r'["\frac{1}{2}", "1"]'}, "backslash that would be lost"),
        ({"A": "x", "B": "", "C": "z", "answer": "C"}, "number 2 of its `choices` is empty"),
        ({"B": "y", "C": "z"}, "number 1 of its `choices` is empty"),
        ({"A": "x", "B": "y", "choices": ["x", "y"]}, "gives `choices` twice"),
        ({"choices": ["the", "a"], "answer": "a"}, "one choice's letter and another's text"),
        ({"candidates": ["x", "y"], "answer": "B"}, "no `choices`. Map `candidates`"),
        ({"optoins": ["x", "y"]}, "Rename it to `choices`"),
        ({"image": "https://user:key@example.org/a.png"}, "'https://example.org/a.png' is a URL.*`allow_urls`"),
    ],
)
def test_a_cell_that_could_be_misread_is_refused(row, message):
    with pytest.raises(ValueError, match=f"^Row 1: .*{message}"):
        load_one(row)


def test_a_bare_number_in_a_sheet_needs_its_meaning(tmp_path):
    (path := tmp_path / "t.csv").write_text("question,A,B,C,answer\nQ?,2,3,4,2\n")
    with pytest.raises(ValueError, match=r"Row 2: .*could count from 0 or from 1, or be the text"):
        vilamr.load_examples(path)
    for meaning, letter in {"answer_as_text": "A", "answer_from_1": "B", "answer_from_0": "C"}.items():
        assert vilamr.load_examples(path, columns={meaning: "answer"})[0]["answer"] == letter
    path.write_text("question,A,B,C,answer\nQ?,2,3,4,4\nQ?,0,1,2,0\n")
    assert list(vilamr.load_examples(path)["answer"]) == ["C", "A"]


def test_a_letter_among_options_that_are_letters_needs_its_meaning(tmp_path):
    (path := tmp_path / "t.csv").write_text("question,A,B,C,answer\nQ?,B,C,A,B\nQ?,c,a,b,a\nQ?,A,B,C,C\n")
    with pytest.raises(ValueError, match=r"^2 rows .*`answer_as_letter` or `answer_as_text`"):
        vilamr.load_examples(path)
    for meaning, letters in {"answer_as_letter": "BAC", "answer_as_text": "ABC"}.items():
        assert "".join(vilamr.load_examples(path, columns={meaning: "answer"})["answer"]) == letters


def test_an_index_that_pandas_made_a_float():
    assert load_one({"choices": ["x", "y"], "answer_from_0": 1.0})["answer"] == "B"


def test_keywords_and_a_prompt_beside_the_question_become_tags():
    for keywords in ("pets, cats", ["pets", "cats"]):
        assert load_one({"tags": keywords, "prompt": "P"})["tags"] == {"tags": "pets, cats", "prompt": "P"}


def test_a_prompt_keeps_its_history_and_may_repeat_the_messages():
    chat = [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "So."}]
    repeated, later = vilamr.load_examples([{"prompt": "Q?", "messages": chat}, {"prompt": "R?", "history": chat}])
    assert repeated == vilamr.load_examples([{"messages": chat}])[0]
    assert [turn["content"] for turn in later["history"]] == ["Q?", "So."]


def test_users_own_columns(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "Mein Quiz\nFoto;Frage;Eins;Zwei;Lösung;question\na.png;Was?;x;y;y;old\n", "utf-8"
    )
    columns = {"image": "foto", "question": "Frage", "choices": ["Eins", "Zwei"], "answer": "Lösung"}
    plain = {"image": "a.png", "question": "Was?", "choices": ["x", "y"], "answer": "B", "tags": {"question": "old"}}
    assert vilamr.load_examples(path, columns=columns).to_list() == vilamr.load_examples([plain], tmp_path).to_list()
    with pytest.raises(ValueError, match=r"no column `fragen`. It has: Foto, Frage"):
        vilamr.load_examples(path, columns=columns | {"question": "Fragen"})
    with pytest.raises(ValueError, match=r"`Frage` is not a field.*The field comes first"):
        vilamr.load_examples(path, columns={"Frage": "question"})


def test_other_columns_become_tags():
    row = {"Grade Level": 3, "x": 1, "y": 2, "question_id": 9, "boxes": [[1]], "tags": {"topic": "a"}, "answers": "b"}
    tags = load_one(row, columns={"tags": "answers"})["tags"]
    assert tags == {"grade_level": "3", "x": "1", "y": "2", "question_id": "9", "topic": "a", "answers": "b"}


def test_an_empty_instruction_counts_only_where_a_cell_can_be_absent(tmp_path):
    (tmp_path / "t.csv").write_text("question,instruction\nQ?,\n")
    assert vilamr.load_examples(tmp_path / "t.csv")[0]["instruction"] is None
    assert load_one({"instruction": ""})["instruction"] == ""


def test_urls_are_fetched_once_and_only_when_allowed(monkeypatch):
    fetched = []
    monkeypatch.setattr(media, "fetch", lambda url: fetched.append(url) or media.to_bytes(tiny.image()))
    rows = [{"question": "Q?", "image": "https://example.org/a.png"}] * 2
    with pytest.raises(ValueError, match="allow_urls"):
        vilamr.load_examples(rows)
    assert fetched == []
    records = vilamr.load_examples(rows, allow_urls=True)
    assert fetched == ["https://example.org/a.png"]
    assert load_image(records[1]["images"][0]).tobytes() == tiny.image().tobytes()


def test_a_reply_of_weight_zero_is_not_trained():
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "No.", "weight": 0}]
    [record] = vilamr.load_examples([{"messages": [*chat, chat[0], chat[1] | {"weight": 1}]}])
    assert record["history"][1] == {"role": "assistant", "content": "No.", "trained": False, "reasoning_content": None}
    with pytest.raises(ValueError, match="last reply has `weight` 0"):
        vilamr.load_examples([{"messages": chat}])
    with pytest.raises(ValueError, match="last reply has `weight` 0"):
        vilamr.load_examples([{"messages": json.dumps([chat[0], chat[1] | {"weight": 0.0}])}])
