"""Scoring replies: each row, and then the whole."""

import collections
import numbers
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ...chat.answers import clean_answer, read_answer, read_reference
from ...chat.json_answers import are_equal, extract_object, to_object
from ...data.record import BROKEN_ANSWER, LETTERS
from ...errors import InputError
from ..results import ACCURACY, Cost, Prediction, ScoredRow, Scores
from .classes import summarize_classes
from .figures import estimate_figures, unit_score
from .intervals import mean_score
from .metrics import LITERAL_METRICS, Metric, exact_match
from .official import RecordMetric

JUDGE = "judge"
QUESTION_GROUP = "question_group"
_NOT_FOR_BREAKDOWNS = (QUESTION_GROUP, "annotation")


def score_answer(answer: str, record: Mapping[str, Any], metric: Metric | RecordMetric) -> float | None:
    """From 0 to 1, against the best of the record's right answers. None if the metric cannot read the answer."""
    references = [record["answer"], *record["accepted"]]
    if record["choices"]:
        return float(answer in references or record["choices"][LETTERS.index(answer)] in record["accepted"])
    try:
        if isinstance(metric, RecordMetric):
            return metric.score(answer, record)
        scores = [score for reference in references if (score := _against(reference, answer, metric)) is not None]
    except ValueError as error:
        raise InputError(f"The row with id '{record['id']}': {error}") from error
    for score in scores:
        if not isinstance(score, numbers.Real | np.bool_) or not 0 <= float(score) <= 1:
            raise InputError(f"The metric gave {score!r:.60} for id '{record['id']}', not a number from 0 to 1.")
    return float(max(scores)) if scores else None


def _against(reference: str, answer: str, metric: Metric) -> float | None:
    if (expected := to_object(reference)) is None:
        return metric(answer, read_reference(reference))
    return float(are_equal(to_object(answer), expected)) if metric is exact_match else metric(answer, reference)


def score_row(
    record: Mapping[str, Any], prediction: Prediction, metric: Metric | RecordMetric | None, cluster: str
) -> ScoredRow:
    """Without a `metric` the answer is only read."""
    answer, score = _answer_in(prediction, record), None
    if metric and record["answer"] is not None:
        score = None if answer is None else score_answer(answer, record, metric)
        if score is None:
            answer, score = None, 0.0
        elif answer and metric in LITERAL_METRICS and answer != prediction.text.strip():
            # In "So the answer is **5.2**." the markup and the stop may belong to the sentence.
            score = max(score, score_answer(clean_answer(answer), record, metric) or 0.0)
    elif BROKEN_ANSWER in record["tags"] and record["answer"] is None:
        score = 0.0
    tags = {"pool": record["pool"], "source": record["source"], **record["tags"]}
    return ScoredRow(
        id=record["id"],
        question=record["question"],
        context=record["context"],
        choices=record["choices"],
        gold=record["answer"],
        tags={name: label for name, label in tags.items() if label and name not in _NOT_FOR_BREAKDOWNS},
        question_group=record["tags"].get(QUESTION_GROUP),
        cluster=cluster,
        prediction=prediction,
        answer=answer,
        score=score,
    )


def summarize(rows: Sequence[ScoredRow], metric_name: str) -> Scores:
    judged = metric_name == JUDGE
    figures, breakdowns = estimate_figures(rows, judged, lambda unit: unit_score(rows, unit), mean_score)
    classes, baseline = (None, None) if judged else summarize_classes(rows)
    replies = [row.prediction for row in rows if row.prediction.error is None]

    def known(field: str) -> list[float]:
        return [value for reply in replies if (value := getattr(reply, field)) is not None]

    def mean(field: str) -> float | None:
        return fmean(values) if (values := known(field)) else None

    seconds = known("seconds")
    return Scores(
        accuracy=figures[ACCURACY].value if ACCURACY in figures else None,
        total=len(rows),
        unparsed=sum(row.answer is None for row in rows),
        failed=len(rows) - len(replies),
        cut_off=sum(reply.finish_reason == "length" for reply in replies),
        cut_off_descriptions=sum(reply.description_finish_reason == "length" for reply in replies),
        unscored=sum(row.score is None for row in rows),
        metric=metric_name,
        figures=figures,
        headline=next(reversed(figures), None),
        breakdowns=breakdowns,
        classes=classes,
        majority_baseline=baseline,
        cost=Cost(
            new_tokens=mean("new_tokens"),
            description_tokens=mean("description_tokens"),
            image_tokens=mean("image_tokens"),
            seconds=sum(seconds) if seconds else None,
        ),
        paths=dict(collections.Counter(reply.strategy for reply in replies if reply.strategy)),
    )


def _answer_in(prediction: Prediction, record: Mapping[str, Any]) -> str | None:
    """The strategy matters only if the reply was cut off, so other tools' replies are read as our own are."""
    if prediction.error is not None:
        return None
    if prediction.finish_reason == "length" and (prediction.strategy or "").endswith("cot"):
        return None  # The reasoning has reached no conclusion, whatever it weighed on the way.
    if to_object(record["answer"]) is not None:
        return extract_object(prediction.text)
    answer = read_answer(prediction.text, record["choices"], reasoned=False)
    # A reference from which no answer can be read counts as a whole, and so does a reply that repeats it.
    return (
        record["answer"] if answer is None and prediction.text == record["answer"] and not record["choices"] else answer
    )
