"""`generate` and `describe`."""

import dataclasses
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from transformers import logging
lazy import torch
lazy from transformers import PreTrainedModel, ProcessorMixin

from ..chat.messages import description_request
from ..chat.prompts import Prompts, Strategy
from ..data.checking import CheckedRecords
from ..data.record import Record, to_record
from ..errors import InputError, RowError, row_name
from .backends import open_backend, processor_for
from .endpoint import Endpoint, EndpointError
from .requests import Completion, Request, RequestQueue
from .strategies import Planner, Reply, Stage, media_identity
from .structure import Schema
lazy from ..data.loading import load_examples

Examples = Iterable[Mapping[str, Any]]

_DEFAULT_DESCRIPTION_TOKENS = 256


def generate(
    model: PreTrainedModel | Endpoint,
    processor: ProcessorMixin | None,
    examples: Examples,
    strategy: Strategy | None = None,
    *,
    max_new_tokens: int = 512,
    max_description_tokens: int = _DEFAULT_DESCRIPTION_TOKENS,
    prompts: Prompts | None = None,
    thinking: bool | None = None,
    image_options: Mapping[str, Any] | None = None,
    response_format: Mapping[str, Any] | type | None = None,
    confidence_threshold: float = 0.8,
    batch_size: int | None = None,
    seed: int | None = None,
    on_text: Callable[[Stage, str], None] | None = None,
    on_reply: Callable[[int, Reply], None] | None = None,
    on_error: Callable[[int, Exception], None] | None = None,
    **generation_options: Any,
) -> list[Reply]:
    """
    Answer each example, and return the replies in the same order.

    Args:
        model: A ViLaMR, or any Transformers model for images or audio, with or without PEFT; or an `Endpoint`.
        processor: The model's processor. None for an endpoint.
        examples: Records, as dicts or as a `datasets.Dataset`.
        strategy: `"direct"`, `"cot"` (reason first), `"cod"` (describe first), `"cod+cot"` or `"auto"`. Defaults to the
            one that the model was tuned for, or else to `"cod"`.
        max_new_tokens: The limit for each reply.
        max_description_tokens: The limit for each description.
        prompts: Defaults to the ones that the model was tuned with.
        thinking: Whether a thinking model thinks before each turn. Defaults to how it was tuned, or else to off.
        image_options: Settings of the image processor for this call, such as `{"max_tiles": 4}`.
        response_format: What the answer must follow: a JSON schema, a Pydantic class, or OpenAI's field of this name.
            The description and the reasoning stay free.
        confidence_threshold: `"auto"` keeps a direct answer that is at least this probable.
        batch_size: The most rows that run together. By default it follows the free memory, or an endpoint's
            `concurrency`.
        seed: For sampling. Defaults to a draw from PyTorch's generator, so `set_seed` works too.
        on_text: Called with `"description"` or `"reply"` and each new piece of text. For one example.
        on_reply: Called with an example's position and its reply as soon as that is complete, in any order.
        on_error: Called with an example's position and the error if that example alone cannot be answered: a
            `ValueError` from the checks, or an `EndpointRowError`. The run goes on, and the result leaves it out.
        generation_options: `logits_processor`, and fields of `GenerationConfig`. Decoding is greedy unless one of them
            asks for sampling.

    Raises:
        EndpointError: If an endpoint fails. Its `finished` holds the replies so far, by position.
    """
    records = _to_records(examples)
    if on_text and len(records) > 1:
        raise InputError("`on_text` streams one example, but there are several.")
    _check_counts(max_new_tokens=max_new_tokens, max_description_tokens=max_description_tokens, batch_size=batch_size)
    if not 0 <= confidence_threshold <= 1:
        raise InputError(f"`confidence_threshold` is a probability, so it cannot be {confidence_threshold}.")
    processor = processor_for(model, processor, image_options)
    prompts = prompts or Prompts.from_processor(processor)
    schema = Schema.read(response_format)
    replies: dict[int, Reply] = {}

    with (
        open_backend(model, processor, batch_size, generation_options | {"thinking": thinking}) as backend,
        _progress(len(records)) as bar,
    ):

        def collect(index: int, reply: Reply) -> None:
            replies[index] = reply
            if on_reply:
                on_reply(index, reply)
            bar.update()

        planner = Planner(
            records=records,
            prompts=dataclasses.replace(prompts, strategy=strategy or prompts.strategy),
            max_new_tokens=max_new_tokens,
            max_description_tokens=max_description_tokens,
            confidence_threshold=confidence_threshold,
            seed=_seed_or_draw(seed, generation_options),
            schema=schema,
            on_reply=collect,
            on_text=on_text,
            on_error=on_error,
        )
        try:
            backend.run(RequestQueue(planner.requests(planner.check(backend))))
        except EndpointError as error:
            error.finished = dict(sorted(replies.items()))
            raise
    return [replies[index] for index in sorted(replies)]


def describe(
    model: PreTrainedModel | Endpoint,
    processor: ProcessorMixin | None,
    examples: Examples,
    *,
    max_description_tokens: int = _DEFAULT_DESCRIPTION_TOKENS,
    prompts: Prompts | None = None,
    thinking: bool | None = None,
    image_options: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    **generation_options: Any,
) -> list[Record]:
    """
    The examples as records with their `description` filled in: the first turn of Chain-of-Description alone.

    Give the result to `generate` to answer with a stronger model's descriptions, or save it for another run. A
    description that a record has already is kept. The arguments are those of `generate`.
    """
    _check_counts(max_description_tokens=max_description_tokens, batch_size=batch_size)
    checked = _to_records(examples)
    records = [to_record(row, position) for position, row in enumerate(checked.rows)]
    processor = processor_for(model, processor, image_options)
    prompts = prompts or Prompts.from_processor(processor)
    seeds = random.Random(_seed_or_draw(seed, generation_options))
    with open_backend(model, processor, batch_size, generation_options | {"thinking": thinking}) as backend:
        groups: dict[object, list[int]] = {}
        for index, record in enumerate(checked):
            try:
                for error in checked.media_errors(index):
                    raise error
                if record["description"] is None and (identity := media_identity(record, with_description=False)):
                    backend.check(description_request(record, prompts), 0)
                    groups.setdefault(identity, []).append(index)
            except InputError as reason:
                raise RowError(row_name(index, record["id"]), reason) from None

        def request_for(rows: list[int]) -> Request:
            def store(completion: Completion) -> list[Request]:
                for index in rows:
                    records[index]["description"] = completion.text
                bar.update()
                return []

            record = checked[rows[0]]
            messages, name = description_request(record, prompts), row_name(rows[0], record["id"])
            return Request(messages, max_description_tokens, store, name, seeds.getrandbits(32))

        with _progress(len(groups)) as bar:
            try:
                backend.run(RequestQueue(map(request_for, groups.values())))
            except EndpointError as error:
                error.finished = {index: record for index, record in enumerate(records) if record["description"]}
                raise
    return records


def _to_records(examples: Examples) -> CheckedRecords:
    if isinstance(examples, CheckedRecords):
        return examples
    if isinstance(examples, Mapping | str):
        raise InputError("`examples` must be a list of records, or what `load_examples` returns.")
    if hasattr(examples, "features") and hasattr(examples, "__len__"):  # A `Dataset`, told without importing that.
        return CheckedRecords(load_examples(examples))
    return CheckedRecords([to_record(row, position) for position, row in enumerate(examples)])


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"`{name}` must be at least 1.")


def _seed_or_draw(seed: int | None, options: dict[str, Any]) -> int:
    if seed is not None:
        return seed
    # A greedy call, as in evaluation during training, must leave the generator as it is.
    return int(torch.randint(2**31, ())) if options else 0


def _progress(total: int) -> Any:
    return logging.tqdm(total=total, desc="Generating", delay=5, leave=False, disable=total < 2)
