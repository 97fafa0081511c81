"""`vilamr check` and `split`."""

import typer

app = typer.Typer()
