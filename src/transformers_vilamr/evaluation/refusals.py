"""The rows that a local model cannot take, such as those longer than its context."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import datasets
from transformers import PreTrainedModel, ProcessorMixin

from ..data.record import row_name, to_record
from ..data.tables.arrow import iterate_rows
from ..generation.backends import open_backend
from ..generation.endpoint import Endpoint
from ..generation.strategies import Planner


def find_refusals(
    model: PreTrainedModel | Endpoint,
    processor: ProcessorMixin | None,
    examples: datasets.Dataset,
    options: Mapping[str, Any],
) -> dict[int, str]:
    """By position, why `generate` would refuse each row with these `options`."""
    if isinstance(model, Endpoint):  # It refuses rows as they come.
        return {}
    prompts = dataclasses.replace(options["prompts"], strategy=options["strategy"])
    limits = {name: options[name] for name in ("max_new_tokens", "max_description_tokens", "confidence_threshold")}
    refusals = {}
    with open_backend(model, processor, None, {}) as backend:
        for position, row in enumerate(iterate_rows(examples)):
            record = to_record(row, position)
            try:
                Planner(records=[record], prompts=prompts, seed=0, on_reply=lambda *_: None, **limits).check(backend)
            except ValueError as error:
                reason = str(error).removeprefix(row_name(0, record["id"]))
                refusals[position] = f"Row id '{record['id']}'{reason}"
    return refusals
