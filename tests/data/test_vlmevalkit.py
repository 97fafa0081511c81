import base64

import pandas as pd
import pytest

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr import media

FILES = [media.to_bytes(tiny.image(seed)) for seed in range(2)]
FIRST, SECOND = (base64.b64encode(file).decode() for file in FILES)


def load(folder, rows, name="set.tsv", **options):
    pd.DataFrame(rows).to_csv(folder / name, sep="\t", index=False)
    return vilamr.load_examples(folder / name, **options)


def test_images_hints_and_options(tmp_path):
    question = {"question": "Q?", "A": "B", "B": "A", "answer": "B", "l2-category": "logic"}
    rows = [
        question | {"index": 1000005, "image": "5.0", "hint": "Look."},
        question | {"index": 5.0, "image": FIRST, "image_path": "5.png", "C": "None"},
        question | {"index": 6, "image": [SECOND, FIRST], "question": "Which is <image 2>?", "A": "<image 1>"},
    ]
    records = load(tmp_path, rows)
    assert list(records["id"]) == ["1000005", "5", "6"]
    assert [[cell["bytes"] for cell in cells] for cells in records["images"]] == [FILES[:1], FILES[:1], FILES[::-1]]
    assert list(records["context"]) == ["Look.", None, None]
    assert list(records["choices"]) == [["B", "A"], ["B", "A", "None"], ["<image 1>", "A"]]
    assert list(records["answer"]) == ["B"] * 3
    assert list(records["image_marks"]) == [[], [], ["<image 1>", "<image 2>"]]
    assert records[0]["tags"] == {"l2_category": "logic"}


def test_paths_and_lists_of_answers(tmp_path):
    rows = [
        {"index": 0, "image_path": "a.png", "question": "Q?", "answer": ["it's", "no", "no"]},
        {"index": 1, "image_path": ["a.png", "b.png"], "question": "Q?", "answer": "[1, 2]"},
    ]
    first, second = load(tmp_path, rows)
    assert (first["answer"], first["accepted"], second["answer"]) == ("no", ["it's", "no"], "[1, 2]")
    assert [cell["path"] for cell in second["images"]] == [str(tmp_path / "a.png"), str(tmp_path / "b.png")]


def test_a_list_of_images_may_be_longer_than_a_rows_text(tmp_path):
    large = base64.b64encode(FILES[0] + bytes(400_000)).decode()
    assert len(load(tmp_path, [{"index": 0, "image": [large, large], "question": "Q?"}])[0]["images"]) == 2


def test_the_users_own_mapping_wins(tmp_path):
    rows = [{"index": 0, "image": FIRST, "question": "Q?", "hint": "Look.", "A": "x", "B": "y", "answer": 1}]
    [record] = load(tmp_path, rows, columns={"tags": "hint", "answer_from_0": "answer"})
    assert (record["context"], record["tags"], record["answer"]) == (None, {"hint": "Look."}, "B")


def test_an_ordinary_table_with_an_index_is_read_as_any_other(tmp_path):
    [record] = load(tmp_path, [{"index": 3, "image": "a.png", "question": "Q?", "hint": "Look."}])
    assert (record["id"], record["tags"]) == ("row-1", {"index": "3", "hint": "Look."})


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": "9"}, "no row with that `index` holds an image"),
        ({"image": FIRST[:101]}, "not valid base64"),
        ({"question": ["Q?", "R?"], "answer": ["A", "B"]}, "a list of turns"),
    ],
)
def test_a_bad_row_is_named(tmp_path, cells, message):
    row = {"index": 0, "image": FIRST, "question": "Q?", "answer": "A"}
    with pytest.raises(ValueError, match=f"^Row 3: .*{message}"):
        load(tmp_path, [row, row | {"index": 1} | cells])
