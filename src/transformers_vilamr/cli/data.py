"""`vilamr check` and `split`."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError, counted
from .data_options import DataOptions, with_data_options

app = typer.Typer()

Data = Annotated[str, typer.Argument(help="A file, a folder, a Hub id or a benchmark's name.")]


@app.command()
@with_data_options
def check(
    data: Data,
    data_options: DataOptions,
    training: Annotated[bool, typer.Option(help="Without it, only the checks that eval and curate make.")] = True,
    model: Annotated[str | None, typer.Option(help="Whose tokens to count. Defaults to the SmolVLM graft.")] = None,
    max_length: Annotated[int | None, typer.Option(min=1, help="Defaults to the model's context.")] = None,
    curriculum: Annotated[bool, typer.Option(help="Without it, data with pools trains in ordinary epochs.")] = True,
    reasoning_ratio: Annotated[
        list[float] | None, typer.Option(help="A round's share of reasoning rows. Repeat it for each round.")
    ] = None,
    round_size: Annotated[int | None, typer.Option(min=1, help="Defaults to enough for every row to be seen.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in a step, over all devices.")] = 8,
) -> None:
    """List every problem in the data, and show its pools, token lengths and training rounds."""
    from ..training.inspection import inspect_data  # It imports `datasets`, which `ask` need not wait for.

    settings = {
        "max_length": max_length,
        "curriculum": curriculum,
        "reasoning_ratios": reasoning_ratio,
        "round_size": round_size,
        "per_device_train_batch_size": batch_size,
    }
    found = inspect_data(data, dict(data_options), model, settings if training else None)
    messages = [problem.message for problem in found.problems] + list(filter(None, [found.plan_problem]))
    for message in messages:
        typer.echo(_printable(message))
    typer.echo("\n" * bool(messages) + "\n".join(_printable(f"{name:<9} {fact}") for name, fact in found.facts.items()))
    if messages:
        hint = " If it is not for training, as with audio or hidden answers, add --no-training."
        raise InputError(f"'{data}' has {counted(len(messages), 'problem')}, listed above.{hint if training else ''}")
    typer.echo("No problems.")


def _printable(text: str) -> str:
    """A cell's line breaks and terminal codes are shown, not obeyed."""
    return text if text.isprintable() else "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in text)


@app.command("split")
@with_data_options
def split_data(
    data: Data,
    output: Annotated[Path, typer.Option(help="The folder for train.jsonl and the others.")],
    data_options: DataOptions,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SHARE", help="Repeat it for each split. Defaults to train=0.9 and test=0.1."),
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(help="What no two splits share: image (the default) or a tag. Repeatable.")
    ] = None,
    seed: int = 0,
) -> None:
    """Write splits that share no image, or no value of a tag."""
    from ..data.benchmarks import load_questions
    from ..data.splitting import BY_MEDIA, DEFAULT_SIZES, save_splits, split_examples, split_paths

    sizes = dict(map(_parse_size, size)) if size else DEFAULT_SIZES
    if any(text.endswith("%") for text in size or ()) and abs(sum(sizes.values()) - 1) > 0.02:
        raise InputError(f"The sizes add up to {sum(sizes.values()):.0%}. Give percentages that add up to 100%.")
    split_paths(output, list(sizes))
    splits = split_examples(load_questions(data, **data_options), sizes, by=by or BY_MEDIA, seed=seed)
    total = sum(map(len, splits.values()))
    for name, path in save_splits(splits, output).items():
        typer.echo(f"{path}: {len(splits[name]):,} of {total:,} rows ({len(splits[name]) / total:.0%})")


def _parse_size(text: str) -> tuple[str, float]:
    name, _, share = text.partition("=")
    try:
        return name, float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
    except ValueError:
        raise InputError(f"--size takes NAME=SHARE, as in test=0.2, but got '{text}'.") from None
