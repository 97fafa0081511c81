"""`vilamr ask`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..chat.prompts import Strategy
from ..errors import printable
from ..media import media_kind, pages_of
from .options import ImageOptions, ModelOptions, Thinking, given, option
lazy from ..building.named_model import load_on_device
lazy from ..generation.api import generate


def ask(
    files: Annotated[list[Path], typer.Argument(help="Images, PDFs, pages as in report.pdf#page=3, or audio clips.")],
    question: str,
    image_options: ImageOptions,
    loading: ModelOptions,
    model: Annotated[str | None, option("Hub id or folder. Defaults to the SmolVLM graft.")] = None,
    strategy: Annotated[Strategy | None, option("Defaults to the model's own, or to cod.")] = None,
    choice: Annotated[list[str] | None, option("An option to choose from. Repeat it for each.")] = None,
    thinking: Thinking = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 512,
    max_description_tokens: Annotated[int, typer.Option(min=1)] = 256,
    as_json: Annotated[bool, option("Print the whole reply as JSON.", "--json")] = False,
) -> None:
    """Answer a question about an image, showing the description and then the answer as they come."""
    example: dict[str, Any] = {"question": question, "choices": choice, "images": [], "audios": []}
    for source in (page for file in files for page in pages_of(file)):
        example[f"{media_kind(source)}s"].append(source)
    loaded, processor = load_on_device(model, **loading)
    stages: list[str] = []

    def show(stage: str, text: str) -> None:
        if stage not in stages:
            heading = "Description: " if stage == "description" else "Reply: "
            typer.secho("\n\n" * bool(stages) + heading, nl=False, bold=True)
            stages.append(stage)
        typer.echo(printable(text, keep="\n\t"), nl=False)

    options = given(max_new_tokens=max_new_tokens, max_description_tokens=max_description_tokens, thinking=thinking)
    options |= given(image_options=image_options)
    [reply] = generate(loaded, processor, [example], strategy, on_text=None if as_json else show, **options)
    typer.echo(printable(json.dumps(dataclasses.asdict(reply), ensure_ascii=False)) if as_json else "")
    if reply.finish_reason == "length":
        typer.echo(f"The reply was cut off after {reply.new_tokens} tokens. Raise --max-new-tokens.", err=True)
