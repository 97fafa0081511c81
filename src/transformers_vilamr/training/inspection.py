"""What `vilamr check` reports: every problem of a data set, and what training would make of it."""

import collections
import dataclasses
import heapq
import random
from typing import Any

import datasets
from transformers import AutoConfig

from ..building.graft import smolvlm_graft_processor
from ..chat.encoder import ChatEncoder
from ..chat.image_options import with_image_options
from ..chat.prompts import Prompts
from ..checkpoints.loading import find_base, is_adapter, load_processor
from ..constants import DEFAULT_DONOR
from ..data.benchmarks import load_questions
from ..data.checking import find_problems, has_any_media, leave_out_media, no_media_error
from ..data.loading import row_numbers
from ..data.problems import DataError, Problem, Problems
from ..errors import InputError, counted
from ..media import Medium
from .batches.collator import RecordCollator
from .preflight import DataSummary, RowMeasurer, summarize_rows, thinking_for

# These import trl, which the other checks need not wait for.
lazy from .configuration import ViLaMRTrainingConfig
lazy from .order.schedule import Schedule

# Tokenising takes far longer than any check, so a large data set is measured on a sample and on its longest rows.
_ROWS_SAMPLED = 2000
_LONGEST_ROWS = 20


@dataclasses.dataclass
class Inspection:
    problems: list[Problem]
    facts: dict[str, str]  # By their headings.
    plan_problem: str | None = None  # Why no rounds can be laid out.


def inspect_data(
    data: Any,
    data_options: dict[str, Any],
    model: str | None = None,
    training: dict[str, Any] | None = None,
    without_media: bool = False,
    image_options: dict[str, Any] | None = None,
) -> Inspection:
    """
    Args:
        data: What `load_questions` takes, with `data_options`.
        model: A Hub id or folder, of which only the processor and the config are read. Defaults to the SmolVLM graft.
        training: Fields of `ViLaMRTrainingConfig`. Without them, only the checks that need no model are made.
        without_media: Leave out images and audio. Otherwise a file that has none is an error.
        image_options: Settings of the image processor, under which tokens are counted.
    """
    if image_options and training is None:
        raise InputError("--image-option changes the token counts, which --no-training leaves out. Drop one of them.")
    try:
        dataset = load_questions(data, **data_options)
        problems = Problems(row_numbers(dataset))
    except DataError as error:
        dataset, problems = error.dataset, error.problems
    if without_media and not problems:
        dataset = leave_out_media(dataset)
    elif isinstance(data, str) and not problems and not has_any_media(dataset):
        raise no_media_error(data)

    if training is None:
        records = find_problems(dataset, problems)
        keys = {image.digest for record in records for image in record["images"] if isinstance(image, Medium)}
        return Inspection(list(problems), _describe(dataset, len(keys)))
    measurer = _measurer(dataset, model, training.get("max_length"), image_options)
    summary = summarize_rows(dataset, measurer, problems)
    inspection = Inspection([], _describe(dataset, len({key for keys in summary.image_keys for key in keys})))
    if any(summary.estimated_lengths):
        inspection.facts["Tokens"] = _describe_lengths(summary, measurer)
    try:
        inspection.facts["Training"] = _describe_rounds(summary, training)
    except DataError:
        summary.find_missing_pools(problems)
    except InputError as error:
        inspection.plan_problem = str(error)
    inspection.problems = list(problems)
    return inspection


def _measurer(
    dataset: datasets.Dataset, model: str | None, max_length: int | None, image_options: dict[str, Any] | None
) -> RowMeasurer:
    name = model or DEFAULT_DONOR
    try:
        processor = load_processor(name)
        base, revision = find_base(name) if is_adapter(name) else (name, None)
        config = AutoConfig.from_pretrained(base, revision=revision or "main", trust_remote_code=False)
    except OSError as error:
        raise OSError(
            f"The processor of '{name}' cannot be loaded. Give another --model, or check without one by "
            f"--no-training. {error!s:.300}"
        ) from None
    processor = with_image_options(processor if model else smolvlm_graft_processor(processor), image_options)
    encoder = ChatEncoder(processor, thinking=thinking_for(dataset, processor, None))
    return RowMeasurer(
        RecordCollator(encoder=encoder, prompts=Prompts.from_processor(processor)),
        max_length or getattr(config.get_text_config(), "max_position_embeddings", None),
    )


def _describe(dataset: datasets.Dataset, num_images: int) -> dict[str, str]:
    pools: collections.Counter[str | None] = collections.Counter()
    tags: dict[str, None] = {}
    for batch in dataset.select_columns(["pool", "tags"]).iter(10_000):
        pools.update(batch["pool"])
        tags |= {name: None for row in batch["tags"] for name in row}
    return {
        "Rows": f"{len(dataset):,}, with {counted(num_images, 'different image')}",
        "Pools": ", ".join(f"{count:,} {pool or 'without a pool'}" for pool, count in pools.most_common()),
        "Tags": f"{', '.join(tags) or 'none':.500}",
    }


def _describe_lengths(summary: DataSummary, measurer: RowMeasurer) -> str:
    def count(positions: list[int]) -> list[int]:
        return sorted(measurer.count_tokens(summary.records[position]) for position in positions)

    usable = [position for position, length in enumerate(summary.estimated_lengths) if length]
    lengths = count(random.Random(0).sample(usable, min(len(usable), _ROWS_SAMPLED)))
    longest = max(lengths[-1], *count(heapq.nlargest(_LONGEST_ROWS, usable, summary.estimated_lengths.__getitem__)))
    text = f"median {lengths[len(lengths) // 2]:,}, 95th percentile {lengths[len(lengths) * 95 // 100]:,}"
    text += f", longest {longest:,}" + (f", limit {measurer.max_length:,}" if measurer.max_length else "")
    return text + f" (from a sample of {_ROWS_SAMPLED:,} rows)" * (len(usable) > _ROWS_SAMPLED)


def _describe_rounds(summary: DataSummary, training: dict[str, Any]) -> str:
    schedule = Schedule(summary, ViLaMRTrainingConfig(**training))
    return (
        f"{schedule.summary()} That is {counted(schedule.num_steps, 'step')} of {counted(schedule.step_size, 'row')}."
    )
