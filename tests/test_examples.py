import importlib
import json
import sys
from pathlib import Path

import pytest

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr.training.recipes.run import run_recipe

EXAMPLES = Path(__file__).parents[1] / "examples"
FAMILIES = {"color_grid": 3, "color_hexagon": 1, "polygon_sides_color": 3, "shape_reflect": 2}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def puzzles(tmp_path):
    """Synthetic rows in PuzzleVQA's layout. Each family's last row repeats its first image."""
    (folder := tmp_path / "puzzlevqa").mkdir()
    for number, (family, lists) in enumerate(FAMILIES.items()):
        rows = []
        for index in range(5):
            tiny.image(10 * number + index % 4).save(folder / f"{family}{index}.png")
            text = {"question": "Which?", "caption": family + f" ['{index}']" * lists, "deduction": "So red."}
            rows.append({"image": f"{family}{index}.png", "options": ["red", "blue"], "answer": "red", **text})
        (folder / f"{family}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_puzzlevqa_splits_share_no_image_and_suit_the_recipe(example, puzzles, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(puzzles), "--output", str(tmp_path / "splits"), "--validation"])
    example("puzzlevqa").main()
    splits = [(tmp_path / f"splits/{name}.jsonl").read_text().splitlines() for name in ("train", "validation", "test")]
    images = [{Path(json.loads(line)["images"][0]).read_bytes() for line in lines} for lines in splits]
    assert [len(split) for split in images] == [10, 2, 4]
    assert len(set().union(*images)) == 16

    without_pools = tmp_path / "plain.jsonl"
    without_pools.write_text(json.dumps({"image": "puzzlevqa/color_grid0.png", "question": "Which?", "answer": "Red"}))
    for data in (tmp_path / "splits/train.jsonl", without_pools):
        flags = {"dataset_name": data, "model_name_or_path": checkpoint, "output_dir": tmp_path / data.stem}
        overrides = [f"--{name}={value}" for name, value in (flags | {"max_steps": 1}).items()]
        assert run_recipe(EXAMPLES / "recipes/puzzlevqa.yaml", overrides).state.global_step == 1


def test_fresh_puzzles_are_new_and_follow_their_rule(example, puzzles):
    draw = example("fresh_puzzles").draw_fresh_puzzles
    train, _ = example("puzzlevqa").read_puzzles(puzzles)
    first = draw(train, 2)
    second = draw(train + first, 2)  # With the same seed, so it meets each of the first again.
    assert len({puzzle["caption"] for puzzle in first + second}) == 20
    for puzzle in first + second:
        cells = puzzle["caption"].replace("?", puzzle["answer"]).split("'")[1::2]
        assert puzzle["answer"] in puzzle["options"] and len(set(puzzle["options"])) == 4
        assert sorted(map(cells.count, set(cells))) == ([1, 4, 4] if len(cells) == 9 else [2, 2, 2])


def test_an_interrupted_ablation_ends_as_an_unbroken_one(example, puzzles, parts, tmp_path, monkeypatch):
    ablations = example("ablations")
    monkeypatch.setattr(ablations, "TOKEN_LIMITS", {"max_new_tokens": 3, "max_description_tokens": 3})
    options = {"donor": parts.smolvlm, "conv_tower": parts.conv_tower}
    unbroken, broken = (ablations.Study(puzzles, tmp_path / name, 3, 1, options) for name in "ab")
    unbroken.run("full", 0, ["CoT", "CoD*"])
    unbroken.run("no conv tower", 0, ["CoT"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(vilamr, "evaluate", lambda *args, **kwargs: 1 / 0)
        broken.run("full", 0, ["CoT"])
    broken.run("full", 0, ["CoT"])
    monkeypatch.setattr(vilamr, "graft", None)
    broken.run("full", 0, ["CoT"])  # What is finished is not tuned again.

    folders = [broken.folder("full", 0), unbroken.folder("full", 0), unbroken.folder("no conv tower", 0)]
    resumed, full, without_conv = (
        json.loads((folder / "run.json").read_text())["weights_digest"] for folder in folders
    )
    assert resumed == full != without_conv
    replies = (unbroken.folder("full", 0, "CoD*") / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["description"] for line in replies] == [row["description"] for row in unbroken.questions()]
    table = example("ablation_table").ablation_table("Run", {"a": {0: folders[0]}, "b": {0: folders[1]}})
    assert "All (9)" in table and "| b | 0 | +0.0 (" in table


def test_a_caption_is_right_only_if_the_reply_opens_with_it(example, tmp_path):
    replies = ["Two ['red', '?']. So blue.\nAnswer: blue", "Two ['?', 'red']. So red.", "Two"]
    lines = [json.dumps({"id": str(number), "text": text}) for number, text in enumerate(replies)]
    (tmp_path / "predictions.jsonl").write_text("\n".join(lines))
    run = example("ablations").score_captions(tmp_path, [{"description": "Two ['red', '?'].", "tags": {}}] * 3)
    assert [row.score for row in run.rows] == [1, 0, 0]


@pytest.mark.parametrize(
    ("intervals", "verdict"),
    [
        ([(1, 5)], "second seed"),
        ([(1, 5), (2, 3)], "better"),
        ([(-5, -1)] * 2, "worse"),
        ([(1, 5), (-1, 3)], "no diff"),
    ],
)
def test_an_effect_needs_every_seed(example, intervals, verdict):
    assert verdict in example("ablation_table").verdict(intervals)
