"""Evaluation during training: how often the generated answers are right."""

import collections

import datasets
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import PreTrainedModel, ProcessorMixin

from ..data.loading import iterate_rows
from ..data.record import Record
from ..generation.api import generate
from .preflight import taught_strategy


def generated_accuracy(
    model: PreTrainedModel, processor: ProcessorMixin, dataset: datasets.Dataset, max_new_tokens: int
) -> dict[str, float]:
    """Overall and for each pool. Each rank answers its share, and each row is asked as it would be trained."""
    state = PartialState()
    share = dataset.select(range(state.process_index, len(dataset), state.num_processes))
    by_strategy = collections.defaultdict(list)
    for record in iterate_rows(share):
        if record["answer"] is not None and record["question"]:
            by_strategy[taught_strategy(record)].append(record | {"description": None})

    results = []
    for strategy, records in by_strategy.items():
        limits = {"max_new_tokens": max_new_tokens, "max_description_tokens": max_new_tokens}
        replies = generate(model, processor, records, strategy, **limits)  # type: ignore[arg-type]
        results += [(row["pool"], _is_right(reply.answer, row)) for row, reply in zip(records, replies, strict=True)]

    marks = collections.defaultdict(list)
    for pool, is_right in gather_object(results):
        for name in ("accuracy", f"accuracy/{pool}") if pool else ("accuracy",):
            marks[name].append(is_right)
    return {name: sum(values) / len(values) for name, values in marks.items()}


def _is_right(answer: str | None, record: Record) -> bool:
    def comparable(text: str | None) -> str:
        return " ".join((text or "").casefold().split()).rstrip(".")

    return answer is not None and comparable(answer) in map(comparable, [record["answer"], *record["accepted"]])
