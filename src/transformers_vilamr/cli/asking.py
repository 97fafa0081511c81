"""`vilamr ask`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..media import media_kind
from .models import load_on_device
from .options import StrategyName

app = typer.Typer()


@app.command()
def ask(
    files: Annotated[list[Path], typer.Argument(help="Images or audio clips.")],
    question: str,
    model: Annotated[str | None, typer.Option(help="Hub id or folder. Defaults to the SmolVLM graft.")] = None,
    strategy: Annotated[StrategyName | None, typer.Option(help="Defaults to the model's own, or to cod.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="An option to choose from. Repeat it for each.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 512,
    max_description_tokens: Annotated[int, typer.Option(min=1)] = 256,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole reply as JSON.")] = False,
) -> None:
    """Answer a question about an image, showing the description and then the answer as they come."""
    example: dict[str, Any] = {"question": question, "choices": choice, "images": [], "audios": []}
    for file in files:
        example[f"{media_kind(file)}s"].append(file)
    loaded, processor = load_on_device(model)
    from ..generation.api import generate  # Only now, so that a mistaken file is refused at once.

    stages: list[str] = []

    def show(stage: str, text: str) -> None:
        if stage not in stages:
            heading = "Description: " if stage == "description" else "Reply: "
            typer.secho("\n\n" * bool(stages) + heading, nl=False, bold=True)
            stages.append(stage)
        typer.echo(text, nl=False)

    [reply] = generate(
        loaded,
        processor,
        [example],
        strategy and strategy.value,  # type: ignore[arg-type]
        max_new_tokens=max_new_tokens,
        max_description_tokens=max_description_tokens,
        on_text=None if as_json else show,
    )
    typer.echo(json.dumps(dataclasses.asdict(reply), ensure_ascii=False) if as_json else "")
    if reply.finish_reason == "length":
        typer.echo(f"The reply was cut off after {reply.new_tokens} tokens. Raise --max-new-tokens.", err=True)
