import itertools
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import transformers_vilamr as vilamr
from tests.curation.test_leaks import jpeg, table
from tests.data.tables import save
from transformers_vilamr import media
from transformers_vilamr.cli import app
from transformers_vilamr.data.splitting import save_splits, split_examples


def picture(number):
    return media.to_bytes(Image.new("L", (2, 2), number))


def contents(dataset, field="images"):
    return {media.content_key(cell) for cells in dataset[field] for cell in cells}


@pytest.mark.parametrize("seed", range(5))
def test_splits_hold_every_row_once_and_share_no_image(seed):
    generator = random.Random(seed)
    images = [generator.sample(range(200), generator.choice([0, 1, 1, 1, 2])) for _ in range(200)]
    rows = vilamr.load_examples({"question": "Q?", "images": list(map(picture, numbers))} for numbers in images)
    sizes = {"train": 6, "val": 2, "test": 2}
    splits = split_examples(rows, sizes, seed=seed)
    assert sorted(itertools.chain(*(split["id"] for split in splits.values()))) == sorted(rows["id"])
    assert all(not contents(one) & contents(other) for one, other in itertools.combinations(splits.values(), 2))
    assert [len(split) for split in splits.values()] == pytest.approx([120, 40, 40], abs=5)
    assert list(split_examples(rows, sizes, seed=seed)["test"]["id"]) == list(splits["test"]["id"])
    assert list(split_examples(rows, sizes, seed=seed + 1)["test"]["id"]) != list(splits["test"]["id"])


def test_resized_and_compressed_copies_stay_together_and_lookalikes_do_not():
    def copies(image):
        small = image.resize((image.width // 3, image.height // 3))
        return [image, jpeg(image), image.resize((400, 300)), jpeg(small, 90), jpeg(image.resize((224, 224)))]

    tables = [table(color=color) for color in ("orange", "blue", "green", "red")]
    rows = [{"id": f"{n}-{k}", "image": copy} for n, one in enumerate(tables) for k, copy in enumerate(copies(one))]
    splits = split_examples(rows, dict.fromkeys("abcd", 1))
    assert sorted("".join(name[0] for name in split["id"]) for split in splits.values()) == [n * 5 for n in "0123"]
    assert len(split_examples([{"image": jpeg(table(number))} for number in ("38", "33")])["test"]) == 1


def test_by_tag_and_by_both():
    rows = [
        {"question": "Q?", "image": picture(n % 3), "Topic": ["maths", "Maths ", "art", "art"][n % 4]}
        for n in range(12)
    ]
    splits = split_examples(rows, by="topic")
    topics = [{tags["topic"].strip().lower() for tags in split["tags"]} for split in splits.values()]
    assert sorted(map(sorted, topics)) == [["art"], ["maths"]]
    with pytest.raises(ValueError, match="1 group, too few for 2 splits"):
        split_examples(rows, by=["topic", "images"])
    with pytest.raises(ValueError, match=r"rows 1-12: it has no `topik` to split by. It has: topic"):
        split_examples(rows, by="topik")
    with pytest.raises(ValueError, match="plain name"):
        split_examples(rows, {"train": 1, "../test": 1})


def test_embedded_media_and_every_field_survive_saving(tmp_path):
    clip = {"array": np.linspace(0, 1, 80), "sampling_rate": 8000}
    chat = [{"role": role, "content": "Größe\u2028"} for role in ("user", "assistant") * 2]
    rows = [
        {"messages": chat, "image": picture(1)},
        {"question": "Q?", "audio": clip, "A": "B", "B": "A", "answer": "B"},
    ]
    splits = split_examples(rows)
    save_splits(splits, tmp_path / "out")
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    for name, split in splits.items():
        loaded, media_fields = vilamr.load_examples(f"{moved}/{name}.jsonl"), ["images", "audios"]
        assert loaded.remove_columns(media_fields).to_list() == split.remove_columns(media_fields).to_list()
        assert all(contents(loaded, field) == contents(split, field) for field in media_fields)


def test_the_command_writes_files_that_load_and_overwrites_nothing(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(8):  # Each picture is there under two names.
        (tmp_path / f"data/{number}.png").write_bytes(picture(number % 4))
    sheet = save(tmp_path / "data/t.csv", [{"Foto": f"{number}.png", "question": "Q?"} for number in range(8)])
    (tmp_path / "deep/er").mkdir(parents=True)
    (output := tmp_path / "link").symlink_to(tmp_path / "deep/er")
    arguments = ["split", str(sheet), "--output", str(output), "--column", "image=Foto"]
    arguments += ["--size", "train=75%", "--size", "test=0.25"]
    assert "test.jsonl: 2 of 8 rows (25%)" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
    train, test = (vilamr.load_examples(output / f"{name}.jsonl") for name in ("train", "test"))
    assert (len(contents(train)), len(contents(test)), contents(train) & contents(test)) == (3, 1, set())

    with pytest.raises(ValueError, match="add up to 2075%"):
        CliRunner().invoke(app, [*arguments[:-1], "test=20"], catch_exceptions=False)
    before = (output / "test.jsonl").read_bytes()
    (output / "train.jsonl").unlink()
    with pytest.raises(FileExistsError):
        CliRunner().invoke(app, [*arguments, "--seed", "1"], catch_exceptions=False)
    assert [path.read_bytes() for path in output.iterdir()] == [before]
