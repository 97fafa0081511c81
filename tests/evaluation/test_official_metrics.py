"""
Each expected value is the official script's, or None where that picks a number or asks a language model.

The scripts are those in lmms-eval 0.7.3, and PromptPG's for TabMWP.
"""

import pytest

from transformers_vilamr import score
from transformers_vilamr.errors import InputError
from transformers_vilamr.evaluation.scoring.metrics import load_metric
from transformers_vilamr.evaluation.scoring.rows import score_answer


def score_of(metric, answer, reference, accepted=(), **tags):
    record = {"id": "1", "choices": [], "answer": reference, "accepted": list(accepted), "tags": tags}
    return score_answer(answer, record, load_metric(metric))


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("105", "100", 1),
        ("105.01", "100", 0),
        ("-5.2", "-5", 1),
        ("5%", "0.05", 1),
        ("5%", "5", 0),
        ("5%%", "5%", 1),
        ("0", "0", 1),
        ("0.0", "0", 0),
        ("1,000", "1000", 0),
        ("1e3", "1000", 1),
        ("2019", "2020", 1),
        ("14.", "14", 1),
        ("YES", "yes", 1),
        ("Yes.", "Yes", 0),
        ("nan", "nan", 0),
    ],
)
def test_relaxed_accuracy(answer, reference, expected):
    assert score_of("relaxed", answer, reference) == expected


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("ITC Limited", ["itc limited"], 1),
        ("abxy", ["abcd"], 0.5),
        ("abxyz", ["abcde"], 0),
        ("a    x", ["a b"], 5 / 6),
        ("straße", ["strase"], 6 / 7),
        ("pari", ["London", "Paris"], 0.8),
        ("", [""], 1),
    ],
)
def test_anls(answer, references, expected):
    assert score_of("anls", answer, references[0], references[1:]) == pytest.approx(expected)


@pytest.mark.parametrize(("agreeing", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_leaves_each_person_out_in_turn(agreeing, expected):
    votes = ["cat"] * agreeing + ["dog"] * (10 - agreeing)
    assert score_of("vqa", "cat", votes[-1], votes) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "given", "expected"),
    [
        ("The Two cats.", "2 cats", 1),
        ("none", "0", 1),
        ("eleven", "11", 0),
        ("dont", "don't", 1),
        ("couldnt've", "couldn't've", 1),
        ("im", "i'm", 0),
        ("hes", "he's", 0),
        ("joe's", "joe 's", 1),
        ("1,000", "1000", 1),
        ("1.5", "15", 0),
        ("u.s.a.", "usa", 1),
        ("coca-cola", "coca cola", 1),
        ("coca-cola - zero", "cocacola 0", 1),
        ("10:30", "10 30", 0),
        ("x" + "." * 32, "x", 1),
        ("x" + "." * 33, "x", 0),
    ],
)
def test_vqa_accuracy_normalises_both_sides(answer, given, expected):
    assert score_of("vqa", answer, given, [given] * 10) == score_of("vqa", given, answer, [answer] * 10) == expected


def test_vqa_refuses_a_row_that_cannot_reach_full_marks():
    rows = [{"question": "Q?", "answer": "a", "accepted": ["a"] * count} for count in (10, 3)]
    with pytest.raises(InputError, match=r"row-2.*at least 4 people, but it has 3"):
        score(rows, [], metric="vqa")


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("1000", "1,000", 1),
        ("0.75", "3/4", 1),
        ("0.333", "1/3", 1),
        ("0.33", "1/3", 0),
        ("56.4564", "56.456", 1),
        ("$56.4", "56.40", 1),
        ("\u22123", "-3", 1),
        ("3", "-3", 0),
        ("-1.5", "-3/2", 1),
        (r"$\frac{16}{95}$", "16/95", 1),
        ("14 minutes.", "14", 1),
        ("2 + 3 = $5.00", "5", 1),
        ("7:25 P.M.", "7:25 p.m.", 1),
        ("3 or 4", "4", None),
    ],
)
def test_tabmwp(answer, reference, expected):
    assert score_of("tabmwp", answer, reference) == expected


@pytest.mark.parametrize(
    ("kind", "precision", "answer", "reference", "expected"),
    [
        ("integer", "", "3.9", "3", 1),
        ("integer", "", "-3.9", "-3", 1),
        ("integer", "", "1e2", "100", 1),
        ("float", "1", "1.25", "1.2", 1),
        ("float", "1", "1", "1.0", 1),
        ("float", "2", "2.675", "2.67", 1),
        ("float", "2", "0.54", "0.5", 0),
        ("float", "1", "-0.04", "0.0", 0),
        ("list", "", "[2014, 2016]", "[2014, 2016]", 1),
        ("list", "", "[2014,2016]", "[2014, 2016]", 0),
        ("integer", "", "3 or 4", "3", None),
    ],
)
def test_mathvista(kind, precision, answer, reference, expected):
    assert score_of("mathvista", answer, reference, answer_type=kind, precision=precision) == expected


@pytest.mark.parametrize(("metric", "reference"), [("relaxed", "5.2"), ("anls", "Paris"), ("anls", "ITC Ltd.")])
def test_the_stop_of_a_sentence_is_no_part_of_the_answer_that_it_states(metric, reference):
    reply = f"I read it. So the answer is **{reference}**." if reference[-1] != "." else f"Answer: {reference}"
    assert score([{"question": "Q?", "answer": reference}], [{"text": reply}], metric=metric).scores.accuracy == 100


def test_a_bare_reply_is_scored_letter_for_letter():
    run = score([{"question": "Q?", "answer": "Paris"}], [{"text": "Paris."}], metric="anls")
    assert run.scores.accuracy == pytest.approx(100 * 5 / 6)
