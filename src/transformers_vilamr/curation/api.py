"""`curate`."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import datasets
from transformers import logging
lazy from transformers import PreTrainedModel, ProcessorMixin

from ..data.benchmarks import load_questions
from ..data.cells import to_media
from ..data.checking import CheckedRecords, check_examples
from ..data.loading import load_examples
from ..data.record import POOLS, Record, has_media, record_media
from ..errors import InputError, RowError
from ..generation.backends import processor_for
from ..generation.endpoint import Endpoint, EndpointError
from ..media import check_may_be_shared
from ..runs.folder import RunFolder
from ..runs.journal import ReplyCache
from .calling import HopelessStep, make_calls
from .card import write_card
from .inputs import short_names
from .leaks import find_leaks
from .output import write_rows
from .pipeline import Pipeline, StepModel
from .prompts import CurationPrompts
from .rows import CurationRow
from .settings import STEPS, Settings, Step
from .steps import CALL_FOR, missing_field
from .summary import CurationSummary

type Rule = Callable[[Record], str | None]


def curate(
    model: PreTrainedModel | Endpoint | None,
    processor: ProcessorMixin | None,
    examples: Any,
    output_dir: str | os.PathLike[str],
    *,
    steps: Step | Iterable[Step] = STEPS,
    threshold: float = 0.6,
    verify_with_image: bool = False,
    rule: Rule | None = None,
    leak_check: str | Iterable[str] | Mapping[str, Any] = (),
    describer: Endpoint | tuple[PreTrainedModel, ProcessorMixin] | None = None,
    keep_descriptions: bool = True,
    licence: str | None = None,
    prompts: CurationPrompts | None = None,
    limit: int | None = None,
    dry_run: bool = False,
    max_new_tokens: int = 1024,
    temperature: float = 0.0,
    thinking: bool | None = None,
    image_options: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
) -> CurationSummary:
    """
    Make chain-of-thought training data from raw rationales, and write it to `output_dir` with its card.

    Every reply is saved there as it comes. Another call with that folder sends only what is new or has failed.

    Args:
        model: An `Endpoint`, or a local model that `generate` takes. None if no step needs one.
        processor: The local model's processor. None for an endpoint.
        examples: Whatever `load_examples` reads, such as the result of `load_source` or `mix_sources`.
        output_dir: A new or empty folder, or that of an earlier run.
        steps: Any of `"describe"`, `"rewrite"`, `"verify"` and `"group"`. They always run in this order.
        threshold: The lowest mean score that `verify` keeps.
        verify_with_image: Whether the verifier sees the media, and not only their description.
        rule: For `group`: takes a record, and gives `"understanding"`, `"reasoning"`, or None to ask the model.
        leak_check: Benchmarks by name or file, or a mapping from names to their records.
        describer: Another model for `describe`, so that `model` need only read text.
        keep_descriptions: Whether the output holds the descriptions. Training on them teaches Chain-of-Description.
        licence: What the card gives for rows that come from no known source.
        prompts: Each step's task, in other words.
        limit: Curate only so many rows: the first of each source, in equal shares.
        dry_run: Check the data and count the calls, but send and write nothing.
        max_new_tokens: The limit for each reply.
        temperature: Above 0, replies are sampled. Saved ones stay valid, so this can give failed rows a new draw.
        thinking: As for `generate`. Thoughts are never written to the data.
        image_options: As for `generate`, for the models that see the images. A folder takes only the same ones again.
        batch_size: The most calls at a time. By default it follows the free memory, or an endpoint's `concurrency`.

    Raises:
        EndpointFatalError: If the endpoint fails as a whole. The replies so far are saved, and so is an earlier output.
    """
    settings = Settings(
        steps=(steps,) if isinstance(steps, str) else tuple(steps),
        threshold=threshold,
        verify_with_image=verify_with_image,
        keep_descriptions=keep_descriptions,
        licence=licence,
        prompts=prompts or CurationPrompts(),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        thinking=thinking,
        batch_size=batch_size,
    )
    if rule and "group" not in settings.steps:
        raise InputError("A `rule` takes effect in the step 'group'. Add that step, or leave the rule out.")
    models = _step_models(settings, model, processor, describer, image_options)
    to_check_against = _by_name(leak_check)
    folder = check_output(output_dir, examples, *to_check_against.values())

    whole = load_examples(examples)
    dataset = whole if limit is None else _first_rows(whole, limit)
    # With a description, an image alone becomes a caption.
    records = check_examples(dataset, needs_question=settings.steps not in [("describe",), ("describe", "group")])
    pools = [_pool_by_rule(rule, CurationRow(records, position)) if rule else None for position in range(len(records))]
    _check_steps(records, settings, models, pools)
    benchmarks = {name: load_questions(questions) for name, questions in to_check_against.items()}
    summary = CurationSummary(beyond_limit=len(whole) - len(dataset), benchmarks=list(benchmarks))

    journal = folder.path / "calls.jsonl"
    with contextlib.ExitStack() as stack:
        if not dry_run:
            stack.enter_context(folder.locked())
        manifest = folder.read_manifest()
        if settings.steps_with_media & models.keys():
            sizing = {"image_options": image_options or None}
            if journal.is_file() and journal.stat().st_size:  # A start that made no call binds nobody.
                folder.check_is_same_run(manifest, sizing)
            manifest |= sizing
        if not dry_run:
            folder.write_manifest(manifest)
        # Only a run that ends by itself counts. After a kill, the restart is the same run, and repeats no failure.
        manifest["runs"] = manifest.get("runs", 0) + 1
        attempt = f"run {manifest['runs']}, {max_new_tokens} tokens, temperature {temperature:g}"
        cache = stack.enter_context(contextlib.closing(ReplyCache(journal, writable=not dry_run)))
        pipeline = Pipeline(records, settings, models, cache, attempt, pools, find_leaks(records, benchmarks, cache))
        if dry_run:
            pipeline.plan(summary)
            return summary
        try:
            summary.calls = make_calls(pipeline)
        except EndpointError, HopelessStep:
            folder.write_manifest(manifest)
            raise
        rows = logging.tqdm(pipeline.finished_rows(), total=len(dataset), desc="Writing", delay=2, leave=False)
        write_rows(folder.path, rows, summary, keep_descriptions)
        write_card(folder.path, summary, settings)
        folder.write_manifest(manifest | {"steps": settings.steps, "threshold": threshold, **vars(summary)})
    return summary


def check_output(output_dir: str | os.PathLike[str], *inputs: object) -> RunFolder:
    """Refuse a folder that holds other things than an earlier run, or that holds one of the inputs."""
    folder = RunFolder(output_dir, "curation.json")
    folder.read_manifest()
    for path in (Path(data).expanduser() for data in inputs if isinstance(data, str | os.PathLike)):
        if path.exists() and path.resolve().is_relative_to(folder.path.resolve()):  # It may be a name or a Hub id.
            raise InputError(f"The output would replace its own input '{path}'. Choose another output folder.")
    return folder


def _step_models(
    settings: Settings,
    model: PreTrainedModel | Endpoint | None,
    processor: ProcessorMixin | None,
    describer: Endpoint | tuple[PreTrainedModel, ProcessorMixin] | None,
    image_options: Mapping[str, Any] | None,
) -> dict[Step, StepModel]:
    def for_steps(
        steps: list[Step], model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None
    ) -> dict[Step, StepModel]:
        if settings.steps_with_media.intersection(steps):
            processor = processor_for(model, processor, image_options)
        return dict.fromkeys(steps, StepModel(model, processor, settings.thinking))

    own_steps = [step for step in settings.steps if describer is None or step != "describe"]
    models = {} if model is None else for_steps(own_steps, model, processor)
    if describer is not None:
        if "describe" not in settings.steps:
            raise InputError("A describer takes effect in the step 'describe'. Add that step, or leave it out.")
        models |= for_steps(["describe"], *describer if isinstance(describer, tuple) else (describer, None))
    if image_options and not settings.steps_with_media & models.keys():
        raise InputError(
            f"The image option `{next(iter(image_options))}` takes effect in the step 'describe', and with "
            "`verify_with_image`. Leave it out."
        )
    return models


def _check_steps(
    records: CheckedRecords, settings: Settings, models: Mapping[Step, StepModel], pools: list[str | None]
) -> None:
    """Refuse, before any call, a run whose steps do not suit its data, or whose media are not its data's own."""
    is_blind = "verify" in settings.steps and "describe" not in settings.steps and not settings.verify_with_image
    usable, lack = 0, None
    for position, pool in enumerate(pools):
        row = CurationRow(records, position)
        for medium in record_media(row.record):  # The output embeds it, even if no step sends it.
            try:
                check_may_be_shared(medium.source)
            except InputError as reason:
                raise RowError(row.name, reason) from None
        if lack := missing_field(row.record, settings):
            continue
        usable += 1
        if is_blind and has_media(row.record) and not row.record["description"]:
            raise InputError(
                f"{row.name} has no `description`, so the verifier would know nothing of its media. Add the step "
                "'describe', or set `verify_with_image`."
            )
        row.record["pool"] = pool or row.record["pool"]
        for step in settings.steps:
            if step not in models and CALL_FOR[step](row, settings):
                raise InputError(f"{row.name} needs a model for the step '{step}'. Name one, or leave the step out.")
    if lack and not usable:
        raise InputError(
            f"No row can be rewritten or verified: the last has {lack.reason}. Name the column that holds it, or run "
            "only 'describe' and 'group'."
        )


def _pool_by_rule(rule: Rule, row: CurationRow) -> str | None:
    """The rule gets a row of its own, since it may change it, with the media as `load_examples` gives them."""
    for field in ("images", "audios"):
        row.record[field] = to_media([medium.source for medium in row.record[field]], field, None)  # type: ignore
    try:
        pool = rule(row.record)
    except Exception as error:
        raise InputError(f"{row.name}: the rule raised {error!r}.") from error
    if pool not in (None, *POOLS):
        raise InputError(f"{row.name}: the rule gave {pool!r:.60}. It must give {POOLS[0]!r}, {POOLS[1]!r} or None.")
    return pool


def _first_rows(dataset: datasets.Dataset, limit: int) -> datasets.Dataset:
    """The sources take turns, so a trial sees each of them, and a larger limit holds the rows of a smaller one."""
    if limit < 1:
        raise InputError("`limit` must be at least 1.")
    positions = collections.defaultdict(list)
    for position, source in enumerate(dataset.with_format("arrow")["source"].to_pylist()):
        positions[source].append(position)
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*positions.values()))
    return dataset.select(sorted(itertools.islice((row for row in in_turns if row is not None), limit)))


def _by_name(leak_check: str | Iterable[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(leak_check, Mapping):
        return leak_check
    names = [leak_check] if isinstance(leak_check, str | os.PathLike) else list(leak_check)
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError("`leak_check` needs a name for these rows, as in {'my test set': rows}.")
    return dict(zip(short_names(names), names, strict=True))
