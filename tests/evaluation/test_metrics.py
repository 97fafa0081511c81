# ruff: noqa: RUF001

import json
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from transformers_vilamr import score
from transformers_vilamr.errors import InputError
from transformers_vilamr.evaluation.scoring.intervals import mean_difference, mean_score
from transformers_vilamr.evaluation.scoring.mathematics import MathComparer
from transformers_vilamr.evaluation.scoring.metrics import load_metric
from transformers_vilamr.evaluation.scoring.numerals import read_number


@pytest.mark.parametrize(
    ("metric", "answer", "reference", "expected"),
    [
        ("exact", "**Yes.**", "yes", 1),
        ("exact", "cafe\u0301", "Café", 1),
        ("exact", '"Yes."', "yes", 1),
        ("exact", "not red", "red", 0),
        ("exact", "7", "007", 0),
        ("exact", "2**3", "23", 0),
        ("exact", "「ＡＢ，１」。", "ab,1", 1),
        ("numeric", "About $1,250.00.", "1250", 1),
        ("numeric", "12.51", "12.5", 0),
        ("numeric", "3 or 4", "3", None),
        ("numeric:0.01", "0.31", "0.3", 1),
        ("numeric:0.01", "0.311", "0.3", 0),
        ("numeric:5%", "-104 K", "-100", 1),
        ("numeric:5%", "106", "100", 0),
        ("f1", "The red, red fox!", "a red dog", 0.4),
        ("f1", "红色", "红", 2 / 3),
        ("f1", "A", "a", 1),
        ("f1", "the", "a", 0),
        ("mmmu", "The speed is 3.43 ft/s.", "3.429", 1),
        ("mmmu", "It weighs 5 kg, so x = 1,200", "5", 0),
        ("mmmu", "It weighs 5 kg, so x = 1,200", "1200", 1),
        ("mmmu", "The process is bacterial transformation.", "Transformation", 1),
        ("mmmu", "Acidic bond", "C", 0),
        ("mmmu", "Arrow C.", "C", 1),
    ],
)
def test_metrics(metric, answer, reference, expected):
    assert load_metric(metric)(answer, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("12 cm^2", 12),
        ("12 m²", 12),
        ("\u22123.5e-2", -0.035),
        ("-$5", -5),
        (r"$\frac{3}{4}$", 0.75),
        ("Two.", 2),
        (".5", 0.5),
        ("50%", 50),
        (r"2\frac{1}{2}", 2.5),
        (r"-2 \dfrac{1}{2}", -2.5),
        (r"45^\circ", 45),
        (r"$45^{\circ}$", 45),
        (r"\$5", 5),
        ("x = 2", 2),
        ("5 km/h", 5),
        ("一共３个", 3),
        *(
            (text, None)
            for text in ("3万", "3 Millionen", "3 lakh", "3 тыс.", "2 dozen", "超过3", "3以上", "mehr als 3")
        ),
        *((text, None) for text in (r"\frac{x}{2}", r"\frac{2}{x}", "x+2", "2 - x", r"\sin 30^\circ", "log 2", "±3")),
        ("There are 3, but I can't tell.", None),
        *((text, None) for text in ("1,5", "0,125", "1 1/2", "3-4", "10^3", "2√3", r"2\pi", "3 million", "1/0", "B12")),
        *((text, None) for text in ("not 5", "more than 5", "at least 5", "<5", "5 or more", "2 and a half", "v1.5")),
    ],
)
def test_a_number_is_read_only_if_it_is_plain(text, value):
    assert read_number(text) == value


def test_a_function_from_a_file_or_a_module(tmp_path):
    (tmp_path / "mine.py").write_text("def starts(answer, reference):\n    return answer.startswith(reference)\n")
    assert load_metric(f"{tmp_path / 'mine.py'}:starts")("cats", "cat")
    assert load_metric("operator:contains")("a cat", "cat")
    for spec, cause in [
        ("bleu", "not a metric"),
        ("numeric:0,1", "not a tolerance"),
        ("json:nope", "no function"),
        ("json.nope:load", "cannot be imported"),
        ("checks/mine:starts", "write FILE.py:starts"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load_metric(spec)


def test_a_users_metric_gets_the_answer_and_the_reference_cleaned_alike():
    seen = []
    data = [{"id": "a", "question": "How long?", "answer": "<answer>41.5</answer>", "accepted": ['"Long."']}]
    run = score(
        data,
        [{"id": "a", "text": "Answer: **41.5**."}],
        metric=lambda *texts: seen.append(texts) or texts[0] == texts[1],
    )
    assert set(seen) == {("41.5", "41.5"), ("41.5", "Long")}
    assert run.scores.accuracy == 100


@pytest.fixture(scope="module")
def math():
    return load_metric("math")


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        (r"\frac{\sqrt{5}}{4}", r"\sqrt{5}/4", 1),
        (r"\frac{\sqrt{5}}{4}", r"\sqrt{5}/2", 0),
        (r"$2\frac{1}{2}$.", "2.5", 1),
        ("2 1/2", "5/2", 1),
        (r"45^\circ", "45", 1),
        ("45°", "45", 1),
        ("2√3", r"\sqrt{12}", 1),
        (r"2\pi", "2π", 1),
        ("(x+1)^2", "x^2 + 2x + 1", 1),
        ("2x", "2", 0),
        ("2t", "2", 0),
        ("x = 3", "3", 1),
        (r"\{2, 1\}", r"\{1, 2\}", 1),
        ("(2, 1)", "(1, 2)", 0),
        (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix}1/2\\2\end{pmatrix}", 1),
        ("5!", "120", 1),
        ("5!", "5", 0),
        ("**$1,250.00**", "1250", 1),
        (r"12 \text{ cm}", "12", 1),
        ("12 cm", "12", 1),
        (r"2\sqrt{2}\,\text{cm}^2", "sqrt(8)", 1),
        ("2**3", "8", 1),
        ("50%", "0.5", 1),
        ("There are 12 apples.", r"\frac{24}{2}", 1),
        ("Two", "2", 1),
        ("0.0000001", "0.0000002", 0),
        (r"\frac{1}{10000000}", "0.0000002", 0),
        (r"\frac{1}{5000000}", "0.0000002", 1),
        ("1e-99999999999999999999999", "1", 0),
        ("3", r"3 \text{ million}", 0),
        ("Linear.", "linear", 1),
        ("east", "seat", 0),
        ("1:15 P.M.", "2:30 P.M.", 0),
        ("02:30 pm", "2:30 P.M.", 1),
        ("10:20", "1:2", 1),
        ("2020-01-05", "2019-01-04", 0),
        ("3-5", "4-6", 0),
        (r"\angle ABC", r"\angle BCA", 0),
        ("June 5", "July 5", 0),
        ("3 hours", "3 minutes", 0),
        ("3.0 hr", "3 hours", 1),
        ("about 3 hours", "3", 1),
        ("1 000", "1000", 1),
        ("3 4", "7", None),
        ("3万", "3", None),
        (r"3 \text{ million}", "3", None),
        ("3 or 4", "3", None),
        (r"\frac{1}{", "1", None),
        ("1+" * 1000 + "1", "1001", None),
    ],
)
def test_math(math, answer, reference, expected):
    assert math(answer, reference) == expected


def test_math_runs_no_code_from_a_reply(math, tmp_path):
    code = f"open('{tmp_path / 'written'}', 'w')"
    for answer in (code, f"1 + {code}", rf"\text{{{code}}} + 1", rf"\variable{{{code}}}", f"1}} {code} \\boxed{{2"):
        assert not math(answer, "x + 1")
    assert not list(tmp_path.iterdir())


def test_math_gives_up_on_an_endless_computation_on_any_thread_and_goes_on():
    comparer, handler = MathComparer(seconds=1), signal.getsignal(signal.SIGALRM)
    with ThreadPoolExecutor(2) as pool:
        verdicts = pool.map(comparer.are_equal, ["9^{9^{9^{9^9}}} + x", "1 + x", "x"], ["x + 1"] * 3)
        assert list(verdicts) == [None, True, False]
    assert signal.getsignal(signal.SIGALRM) == handler


def test_math_without_its_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InputError, match=r"transformers-vilamr\[math\]"):
        load_metric("math")


def test_math_reads_tabmwps_answers(shared_data, math):
    problems = json.loads((shared_data / "tabmwp/problems_test1k.json").read_text()).values()
    for problem in problems:
        answer, unit = problem["answer"], problem["unit"] or ""
        assert math(f"${answer}." if unit == "$" else f"{answer} {unit}", answer) == 1, problem
        assert not math(f"1{answer.lstrip('-')}", answer), problem


def test_mmmu_on_real_wrong_replies(shared_data):
    rows = json.loads((shared_data / "format-samples/mmmu_val/output.json").read_text())
    marks = {
        row["id"]: max(load_metric("mmmu")(row["response"], answer) for answer in answers)
        for row in rows
        if row["question_type"] != "multiple-choice"
        for answers in [row["answer"] if isinstance(row["answer"], list) else [row["answer"]]]
    }
    assert marks["validation_Math_15"] == marks["validation_Basic_Medical_Science_10"] == 0


def independent(values):
    return [(str(position), value) for position, value in enumerate(values)]


def test_independent_rows_give_the_textbook_intervals():
    wilson = mean_score(independent([1] * 81 + [0] * 182))
    assert (wilson.low, wilson.high) == pytest.approx((25.53, 36.62), abs=0.01)
    assert mean_score(independent([0] * 20)).high == pytest.approx(16.11, abs=0.01)
    # Bonett and Price: (p12 - p21) ± z sqrt((p12 + p21 - (p12 - p21)²) / (n + 2)), with one added to each count.
    difference = mean_difference(independent([1] * 7 + [-1] + [0] * 13))
    centre, margin = 6 / 23, 1.959964 * ((10 / 23 - (6 / 23) ** 2) / 23) ** 0.5
    assert (difference.low, difference.high) == pytest.approx((100 * (centre - margin), 100 * (centre + margin)))


@pytest.mark.parametrize("estimator", [mean_score, mean_difference])
def test_copies_of_a_row_add_no_certainty(estimator):
    rows = independent([1] * 60 + [0] * 40)
    once, copied = estimator(rows), estimator(rows * 4)
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high), abs=0.1)


def test_intervals_cover_the_truth_when_rows_share_images():
    generator, covered = random.Random(0), [0, 0]
    for _ in range(400):
        images = [(str(image), generator.choice([0.45, 0.95])) for image in range(40)]
        rows = [(name, ease) for name, ease in images for _ in range(generator.randint(1, 8))]
        scores = [(name, float(generator.random() < ease)) for name, ease in rows]
        accuracy = mean_score(scores)
        gain = mean_difference([(name, score - (generator.random() < 0.5)) for name, score in scores])
        covered = [covered[0] + (accuracy.low <= 70 <= accuracy.high), covered[1] + (gain.low <= 20 <= gain.high)]
    assert all(0.92 <= count / 400 <= 0.98 for count in covered)
