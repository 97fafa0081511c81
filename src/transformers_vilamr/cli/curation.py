"""`vilamr curate`."""

import typer

app = typer.Typer()
