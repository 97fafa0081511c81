"""`score` and `compare`. All rows are synthetic, except the released predictions."""

import csv
import gzip
import json
import operator
import random

import openpyxl
import pytest

from transformers_vilamr.evaluation.api import score
from transformers_vilamr.evaluation.comparison import compare
from transformers_vilamr.evaluation.report.terminal import notes


def questions(answers, **fields):
    return [
        {"id": f"q{number}", "question": "Which?", "answer": answer, **fields} for number, answer in enumerate(answers)
    ]


def replies(texts):
    return [{"id": f"q{number}", "text": text} for number, text in enumerate(texts)]


def released(shared_data, name):
    folder = shared_data / "released-predictions" / name
    return folder / "questions.json.gz", folder / "predictions.jsonl.gz"


@pytest.mark.parametrize(
    ("name", "total", "unparsed", "figures"),
    [
        ("gd_vcr", 886, 0, {"accuracy": 87.92}),
        ("geoqa", 754, 1, {"accuracy": 64.85}),
        ("mm_bench", 4329, 0, {"accuracy": 75.98, "circular": 63.14}),
        ("wemath", 1740, 5, {"accuracy": 36.03}),
    ],
)
def test_released_predictions(shared_data, name, total, unparsed, figures):
    scores = score(*released(shared_data, name)).scores
    assert {name: round(figure.value, 2) for name, figure in scores.figures.items()} == figures
    assert (scores.total, scores.unparsed, scores.headline) == (total, unparsed, list(figures)[-1])
    assert scores.figures[scores.headline].total == (1164 if name == "mm_bench" else total)


def test_repeated_ids_are_paired_only_where_that_is_safe(shared_data):
    data, path = released(shared_data, "wemath")
    rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    with pytest.raises(ValueError, match="in their order"):
        score(data, rows[::-1])
    last_of_each_id = {row["question_id"]: row for row in rows}
    with pytest.raises(ValueError, match="another's `prompt`"):
        score(data, last_of_each_id.values(), missing="skip")


def test_refusals_are_wrong_and_counted():
    scores = score(questions("AB" * 50, choices=["x", "y"]), replies(["I cannot help with that."] * 100)).scores
    assert (scores.accuracy, scores.total, scores.unparsed) == (0, 100, 100)


def test_no_id_is_lost_silently():
    data, given = questions(["a", "b", "c", "d"]), replies(["a", "b", "x", "d"])
    assert score(data, given[::-1]).scores.accuracy == 75
    for predictions, cause in [
        (given[:3], "leave out 1 of 4 rows, such as id 'q3'"),
        ([*given, given[0]], "repeat the id 'q0'"),
        ([*given, {"id": "z", "text": "a"}], "lacks the id 'z'"),
        ([{"text": "a"}] * 4, "has no `id`"),
        (data, "has no `text`"),
        ([row | {"response": "a"} for row in given], "both `text` and `response`"),
    ]:
        with pytest.raises(ValueError, match=cause):
            score(data, predictions)
    wrong, skipped = (score(data, given[:3], missing=missing) for missing in ("wrong", "skip"))
    assert (wrong.scores.accuracy, wrong.scores.total, wrong.scores.failed) == (50, 4, 1)
    assert (skipped.scores.total, skipped.settings["skipped_rows"]) == (3, 1)
    assert score(data, [*given, {"id": "z", "text": "a"}], ignore_extra=True).scores.total == 4
    assert score([{"id": 7, "question": "?", "answer": "a"}], [{"index": 7.0, "text": "a"}]).scores.accuracy == 100
    assert score([{"question": "?", "answer": "a"}], [{"mine": "a"}], reply_column="Mine").scores.accuracy == 100


def test_texts_that_look_like_missing_values_survive(tmp_path):
    texts = ["None", "NA", "null", "007", "x" * 40_000, ""]
    with (tmp_path / "replies.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["ID", "Prediction"], *([row["id"], row["text"]] for row in replies(texts))])
    first = score(questions([*texts[:5], "y"]), tmp_path / "replies.csv", output_dir=tmp_path / "run")
    assert [row.score for row in first.rows] == [1, 1, 1, 1, 1, 0]
    reloaded = compare([first, tmp_path / "run"]).runs[1]
    assert (reloaded.rows, reloaded.scores) == (first.rows, first.scores)


def grouped(tags):
    data = questions("A" * len(tags), choices=["x", "y"])
    return [row | {"tags": row_tags} for row, row_tags in zip(data, tags, strict=True)]


def test_a_circular_question_needs_every_rotation():
    data = grouped([{"question_group": name, "category": name.upper()} for name in "ppqqq"])
    scores = score(data, replies("AAAAB")).scores
    assert (scores.accuracy, scores.figures["circular"].value, scores.headline) == (80, 50, "circular")
    assert {name: one.value for name, one in scores.breakdowns["category"].items()} == {"P": 100, "Q": 0}
    assert len({row.cluster for row in score(data, replies("AAAAB")).rows}) == 2
    assert score(data, replies("AAAA"), missing="skip").scores.total == 2


def test_vcr_has_three_figures():
    data = grouped([{"question_group": name, "task": task} for name in "pqrs" for task in ("Q->A", "QA->R")])
    scores = score(data, replies("AAABABBA")).scores
    assert [scores.figures[name].value for name in ("Q->A", "QA->R", "Q->AR")] == [75, 50, 25]
    assert (scores.headline, scores.breakdowns) == ("Q->AR", {})


def test_mmmu_rows_take_its_rule_on_the_final_answer():
    data = questions(["24/7", "5", "5"], source="mmmu", accepted=["3.429"])
    run = score(data, replies(["It slides at 3.43 ft/s.", "The side is 5.\nAnswer: 25", "Answer: 5 cm"]))
    assert ([row.score for row in run.rows], run.scores.metric) == ([1, 0, 1], "mmmu")


def test_hidden_answers_give_a_submission_and_no_score(tmp_path):
    data = [{"id": number, "question": "?", "choices": ["x", "y"], "source": "mmbench_test"} for number in (7, 8)]
    given = [{"id": 7, "text": "Answer: y"}, {"id": 8, "text": "No idea."}]
    scores = score(data, given, output_dir=tmp_path / "mmbench").scores
    assert (scores.accuracy, scores.figures, scores.unscored, scores.unparsed) == (None, {}, 2, 1)
    header, *rows = openpyxl.load_workbook(tmp_path / "mmbench/submission.xlsx").active.values
    assert [(row[0], row[header.index("prediction")]) for row in rows] == [(7, "B"), (8, None)]
    score([row | {"source": None} for row in data], given, output_dir=tmp_path / "own")
    assert json.loads((tmp_path / "own/submission.json").read_text()) == {"7": "B", "8": None}


def test_classes_follow_the_text_wherever_the_options_stand():
    golds = ["ok", "ok", "ok", "crack"]
    data = [row | {"choices": ["ok", "crack"][:: (-1) ** number]} for number, row in enumerate(questions(golds))]
    scores = score(data, replies(["A", "B", "?", "B"])).scores
    assert scores.classes.confusion == {"crack": {"ok": 1}, "ok": {"(unreadable)": 1, "ok": 2}}
    assert scores.classes.recall["ok"].value == pytest.approx(200 / 3)
    assert scores.classes.balanced_accuracy == pytest.approx(100 / 3)
    assert (scores.majority_baseline.answer, scores.majority_baseline.accuracy) == ("ok", 75)
    open_scores = score(questions(golds), replies(["OK.", "fine", "Crack", "crack"])).scores
    assert open_scores.classes.confusion == {"crack": {"crack": 1}, "ok": {"(other)": 1, "crack": 1, "ok": 1}}
    assert score(questions("abcd"), replies("abcd")).scores.classes is None


def test_users_metrics():
    data, given = questions(["10", "20", "30"]), replies(["10.4 mm", "It is thin.\nAnswer: 22", "29 or 30"])
    scores = score(data, given, metric="numeric:0.5").scores
    assert (round(scores.accuracy), scores.unparsed) == (33, 1)
    assert score(data, given, metric=lambda answer, reference: 0.5).scores.accuracy == 50
    for rows, metric, cause in [
        (data, lambda answer, reference: 7, "from 0 to 1"),
        (data, lambda answer, reference: float("nan"), "from 0 to 1"),
        (questions(["1", "many", "3"]), "numeric", "id 'q1'.*not one plain number"),
        (questions("AAA", choices=["x", "y"]), "f1", "every row has choices"),
    ]:
        with pytest.raises(ValueError, match=cause):
            score(rows, given, metric=metric)


def test_rows_about_one_image_widen_the_interval():
    data, given = questions("a" * 40), replies("a" * 20 + "b" * 20)
    apart, shared = (
        score([row | {"image": f"absent-{number // size}.png"} for number, row in enumerate(data)], given).scores
        for size in (1, 10)
    )
    assert apart.accuracy == shared.accuracy
    assert shared.figures["accuracy"].low < apart.figures["accuracy"].low - 15


def test_compare_pairs_by_id(tmp_path):
    data = [
        row | {"tags": {"difficulty": "easy" if number < 20 else "hard"}}
        for number, row in enumerate(questions("a" * 40))
    ]
    score(data, replies("a" * 20 + "b" * 20), output_dir=tmp_path / "before/run")
    score(data[::-1], replies("b" + "a" * 39), output_dir=tmp_path / "after/run")
    [difference] = compare([tmp_path / "before/run", tmp_path / "after/run"]).differences
    assert (difference.baseline, difference.run, difference.better, difference.worse) == (
        "before/run",
        "after/run",
        20,
        1,
    )
    easy, hard = difference.breakdowns["difficulty"].values()
    assert (difference.figures["accuracy"].value, easy.value, hard.value) == (47.5, -5, 100)
    assert easy.low < 0 < easy.high and hard.low > 0


def test_compare_refuses_runs_that_do_not_pair(tmp_path):
    run = score(questions("ab"), replies("ab"))
    for other, cause in [
        (score([questions("a")[0] | {"id": "z"}], [{"id": "z", "text": "a"}]), "no question in common"),
        (score(questions("ac"), replies("ab")), "answer of id 'q1'"),
        (score(questions("ab"), replies("ab"), metric="f1"), "'exact' and by 'f1'"),
        (tmp_path, "not the output folder"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause):
            compare([run, other])


def test_compare_takes_the_whole_questions_that_the_runs_share(tmp_path):
    data = [row | {"tags": {"question_group": number // 2}} for number, row in enumerate(questions("a" * 8))]
    few, many = score(data[:5], replies("abbba")), score(data[::-1], replies("aaabbbbb"))
    comparison = compare([few, many], report=tmp_path / "report.html")
    expected = compare([score(data[:4], replies("abbb")), score(data[:4], replies("aaab"))])
    assert [run.scores for run in comparison.runs] == [run.scores for run in expected.runs]
    assert comparison.differences == expected.differences
    assert list(comparison.left_out.values()) == [1, 4]
    assert "Only the 4 rows that all runs share are compared. Left out: 4." in notes(comparison)[-1]
    assert "the rows that all runs share" in (tmp_path / "report.html").read_text()


def test_a_scored_folder_is_not_overwritten_by_other_replies(tmp_path):
    score(questions("ab"), replies("ab"), output_dir=tmp_path)
    with pytest.raises(ValueError, match="differs in its predictions"):
        score(questions("ab"), replies("ba"), output_dir=tmp_path)
    assert json.loads((tmp_path / "scores.json").read_text())["accuracy"] == 100


WHOLE_REPLIES = [
    "<think>One and two. The answer is 4? No.</think><answer>3</answer>",
    r"So \boxed{3}.",
    "I count them.\nAnswer: 3",
    "Look closely. The answer is 3.",
    "There are 3 cats. They sleep.",
]


@pytest.mark.parametrize("metric", ["exact", "numeric", "f1", "mmmu", "math", operator.eq])
def test_a_chat_row_scores_full_marks_against_itself_by_either_command(metric):
    turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": text}] for text in WHOLE_REPLIES]
    data = [{"id": str(number), "messages": messages} for number, messages in enumerate(turns)]
    for ours in ({}, *({"strategy": strategy, "finish_reason": "stop"} for strategy in ("direct", "cot"))):
        given = [{"id": str(number), "text": text, **ours} for number, text in enumerate(WHOLE_REPLIES)]
        assert score(data, given, metric=metric).scores.accuracy == 100
    short = [{"id": str(number), "text": "3"} for number in range(4)]
    assert score(data[:4], short, metric=metric).scores.accuracy == 100


def test_any_text_equals_itself_and_is_read_alike_under_every_strategy():
    generator = random.Random(0)
    pieces = [
        "Answer:",
        "the answer is",
        "I doubt",
        r"\boxed{",
        "}",
        "<answer>",
        "</answer>",
        "3",
        "cat",
        ".",
        "\n",
        "**",
    ]
    texts = [f"So {' '.join(generator.choices(pieces, k=6))} 1" for _ in range(300)]
    data = [{"id": str(number), "question": "What?", "answer": text} for number, text in enumerate(texts)]
    for said in (texts, texts[::-1]):
        runs = [
            score(data, [{"id": str(number), "text": text, **ours} for number, text in enumerate(said)])
            for ours in ({}, *({"strategy": name, "finish_reason": "stop"} for name in ("direct", "cod", "cot")))
        ]
        assert len({tuple((row.answer, row.score) for row in run.rows) for run in runs}) == 1
        assert said is not texts or runs[0].scores.accuracy == 100


def test_another_tools_reply_that_doubts_its_answer_has_none():
    [row] = score(
        [{"question": "How many?", "answer": "3"}], [{"text": "Maybe the answer is 3."}], metric="numeric"
    ).rows
    assert (row.answer, row.score) == (None, 0)
