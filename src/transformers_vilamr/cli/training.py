"""`vilamr train`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
lazy from ..training.recipes.run import run_recipe
lazy from ..training.recipes.yaml_files import read_settings


def train(context: typer.Context, recipe: Annotated[Path, typer.Argument(help="A YAML file of settings.")]) -> None:
    """Tune a model. A flag overrides any field of the recipe, as in --learning_rate 1e-4."""
    if str(recipe).startswith("--"):  # Such as TRL's --config.
        raise InputError("Name the recipe first, without a flag: vilamr train RECIPE.yaml --learning_rate 1e-4")
    # The variables are set before torch and trl are imported, since some are read only then.
    os.environ.update(read_settings(recipe, {"env": dict[str, str]}, skip_unknown=True).get("env", {}))
    try:
        trainer = run_recipe(recipe, context.args)
    except KeyboardInterrupt:
        typer.echo("\nInterrupted. The same command goes on from the last checkpoint.", err=True)
        raise typer.Exit(130) from None
    trainer.accelerator.print(f"Saved to {trainer.args.output_dir}.")
