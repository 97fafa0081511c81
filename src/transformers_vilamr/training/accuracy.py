"""Evaluation during training: how often the generated answers are right."""

import collections
from statistics import fmean

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import PreTrainedModel, ProcessorMixin

from ..chat.prompts import Strategy
from ..data.checking import CheckedRecords
from ..data.record import has_question
from ..evaluation.results import Prediction
from ..evaluation.scoring.classes import summarize_classes
from ..evaluation.scoring.metrics import load_metric
from ..evaluation.scoring.rows import score_row
from ..generation.api import generate
from .preflight import taught_strategy


def generated_accuracy(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    records: CheckedRecords,
    max_new_tokens: int,
    metric: str = "exact",
) -> dict[str, float]:
    """Overall and for each pool. Each rank answers its share, and each row is asked as it would be trained."""
    state, score_answer = PartialState(), load_metric(metric)
    by_strategy: dict[Strategy, dict[int, dict[str, None]]] = collections.defaultdict(dict)
    for position in range(state.process_index, len(records), state.num_processes):
        if (record := records[position])["answer"] is not None and has_question(record):
            by_strategy[taught_strategy(record)][position] = {"description": None}

    rows = []
    for strategy, changes in by_strategy.items():
        share = records.select(changes)
        limits = {"max_new_tokens": max_new_tokens, "max_description_tokens": max_new_tokens}
        replies = generate(model, processor, share, strategy, **limits)  # type: ignore[arg-type]
        for record, reply in zip(share, replies, strict=True):
            rows.append(score_row(record, Prediction.from_reply(reply), score_answer, cluster=record["id"]))
    rows = gather_object(rows)

    scores = collections.defaultdict(list)
    for row in rows:
        for name in ("accuracy", f"accuracy/{row.tags['pool']}") if "pool" in row.tags else ("accuracy",):
            scores[name].append(row.score or 0.0)
    figures = {name: fmean(values) for name, values in scores.items()}
    classes, _ = summarize_classes(rows)
    return figures | ({"balanced_accuracy": classes.balanced_accuracy / 100} if classes else {})
