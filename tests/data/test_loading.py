import json

import datasets
import pytest
from PIL import Image

import transformers_vilamr as vilamr
from tests import tiny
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
        ({"images": ["a", "b"], "image_marks": ["<1>"]}, "a different string for each of its 2 images"),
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
