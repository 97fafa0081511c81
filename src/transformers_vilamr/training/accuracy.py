"""Evaluation during training: how often the generated answers are right."""

import collections
from statistics import fmean

import datasets
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import PreTrainedModel, ProcessorMixin

from ..data.tables.arrow import iterate_rows
from ..evaluation.results import Prediction
from ..evaluation.scoring.classes import summarize_classes
from ..evaluation.scoring.metrics import load_metric
from ..evaluation.scoring.rows import score_row
from ..generation.api import generate
from .preflight import taught_strategy


def generated_accuracy(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    dataset: datasets.Dataset,
    max_new_tokens: int,
    metric: str = "exact",
) -> dict[str, float]:
    """Overall and for each pool. Each rank answers its share, and each row is asked as it would be trained."""
    state, score_answer = PartialState(), load_metric(metric)
    share = dataset.select(range(state.process_index, len(dataset), state.num_processes))
    by_strategy = collections.defaultdict(list)
    for record in iterate_rows(share):
        if record["answer"] is not None and record["question"]:
            by_strategy[taught_strategy(record)].append(record | {"description": None})

    rows = []
    for strategy, records in by_strategy.items():
        limits = {"max_new_tokens": max_new_tokens, "max_description_tokens": max_new_tokens}
        replies = generate(model, processor, records, strategy, **limits)  # type: ignore[arg-type]
        for record, reply in zip(records, replies, strict=True):
            rows.append(score_row(record, Prediction.from_reply(reply), score_answer, cluster=record["id"]))
    rows = gather_object(rows)

    scores = collections.defaultdict(list)
    for row in rows:
        for name in ("accuracy", f"accuracy/{row.tags['pool']}") if "pool" in row.tags else ("accuracy",):
            scores[name].append(row.score or 0.0)
    figures = {name: fmean(values) for name, values in scores.items()}
    classes, _ = summarize_classes(rows)
    return figures | ({"balanced_accuracy": classes.balanced_accuracy / 100} if classes else {})
