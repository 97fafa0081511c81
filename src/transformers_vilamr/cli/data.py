"""`vilamr check` and `split`."""

from pathlib import Path
from typing import Annotated

import typer

from ..data.problems import one_message_per_cause
from ..errors import InputError, counted, printable
from .options import DataOptions, ImageOptions, given, option
lazy from ..data.benchmarks import load_questions
lazy from ..data.splitting import BY_MEDIA, DEFAULT_SIZES, save_splits, split_examples, split_paths
lazy from ..training.inspection import inspect_data

Data = Annotated[str, typer.Argument(help="A file, a folder, a Hub id or a benchmark's name.")]


def check(
    data: Annotated[list[str], typer.Argument(help="Files, folders, Hub ids or benchmarks. Each is checked apart.")],
    reading: DataOptions,
    image_options: ImageOptions,
    training: Annotated[bool, option("Without it, only the checks that eval and curate make.")] = True,
    without_media: Annotated[bool, option("Leave out images and audio, or allow none.", "--no-images")] = False,
    model: Annotated[str | None, option("Whose tokens to count. Defaults to the SmolVLM graft.")] = None,
    max_length: Annotated[int | None, option("Defaults to the model's context.", min=1)] = None,
    curriculum: Annotated[bool, option("Without it, data with pools trains in ordinary epochs.")] = True,
    reasoning_ratio: Annotated[list[float] | None, option("A round's share of reasoning rows. Repeatable.")] = None,
    round_size: Annotated[int | None, option("Defaults to enough for every row to be seen.", min=1)] = None,
    batch_size: Annotated[int, option("Rows in a step, over all devices.", min=1)] = 8,
) -> None:
    """List every problem in the data, and show its pools, token lengths and training rounds."""
    settings = given(max_length=max_length, curriculum=curriculum, per_device_train_batch_size=batch_size)
    settings |= given(reasoning_ratios=reasoning_ratio, round_size=round_size)

    def check_one(name: str) -> None:
        found = inspect_data(name, reading, model, settings if training else None, without_media, image_options)
        messages = one_message_per_cause(found.problems) + list(filter(None, [found.plan_problem]))
        for message in messages:
            typer.echo(printable(message))
        facts = (printable(f"{heading:<9} {fact}") for heading, fact in found.facts.items())
        typer.echo("\n" * bool(messages) + "\n".join(facts))
        if messages:
            hint = " If it is not for training, as with audio or hidden answers, add --no-training."
            hint *= training and any(problem.field in (None, "answer", "audios") for problem in found.problems)
            raise InputError(f"'{name}' has {counted(len(messages), 'problem')}, listed above.{hint}")
        typer.echo("No problems.")

    if len(data) == 1:
        check_one(data[0])
        return
    failed = []
    for position, name in enumerate(data):
        typer.secho("\n" * bool(position) + printable(name), bold=True)
        try:
            check_one(name)
        except (InputError, OSError) as error:  # The files after it are still checked.
            typer.echo(printable(error))
            failed.append(f"'{name}'")
    if failed:
        raise InputError(f"{len(failed)} of {len(data)} files did not pass: {', '.join(failed)}. See above.")


def split(
    data: Data,
    output: Annotated[Path, option("The folder for train.jsonl and the others.")],
    reading: DataOptions,
    size: Annotated[list[str] | None, option("NAME=SHARE, for each split. Defaults to train=0.9, test=0.1.")] = None,
    by: Annotated[list[str] | None, option("What no two splits share: image (default) or a tag. Repeatable.")] = None,
    seed: int = 0,
) -> None:
    """Write splits that share no image, or no value of a tag."""
    sizes = dict(map(_parse_size, size)) if size else DEFAULT_SIZES
    if any(text.endswith("%") for text in size or ()) and abs(sum(sizes.values()) - 1) > 0.02:
        raise InputError(f"The sizes add up to {sum(sizes.values()):.0%}. Give percentages that add up to 100%.")
    split_paths(output, list(sizes))
    splits = split_examples(load_questions(data, **reading), sizes, by=by or BY_MEDIA, seed=seed)
    total = sum(map(len, splits.values()))
    for name, path in save_splits(splits, output).items():
        typer.echo(f"{path}: {len(splits[name]):,} of {total:,} rows ({len(splits[name]) / total:.0%})")


def _parse_size(text: str) -> tuple[str, float]:
    name, _, share = text.partition("=")
    try:
        return name, float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
    except ValueError:
        raise InputError(f"--size takes NAME=SHARE, as in test=0.2, but got '{text}'.") from None
