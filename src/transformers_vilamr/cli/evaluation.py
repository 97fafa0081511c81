"""`vilamr eval`, `score` and `compare`."""

import typer

app = typer.Typer()
