"""`vilamr train`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def train(context: typer.Context, recipe: Annotated[Path, typer.Argument(help="A YAML file of settings.")]) -> None:
    """Tune a model. A flag overrides any field of the recipe, as in --learning_rate 1e-4."""
    from ..training.recipe import run_recipe  # It imports trl, which `ask` need not wait for.

    trainer = run_recipe(recipe, context.args)
    trainer.accelerator.print(f"Saved to {trainer.args.output_dir}.")
