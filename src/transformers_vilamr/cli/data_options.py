"""The options for reading data, which every command that takes a table shares."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypedDict

import typer

from ..errors import InputError

_option = functools.partial(typer.Option, rich_help_panel="Reading the data")


class DataOptions(TypedDict, total=False):
    """The arguments of `load_examples` that the user gave."""

    media_root: Path
    columns: dict[str, list[str]]
    config: str
    split: str
    encoding: str
    allow_urls: bool


def _gather(
    media_root: Annotated[
        Path | None, _option(help="Where relative paths start. Defaults to the data's folder.")
    ] = None,
    column: Annotated[
        list[str] | None, _option(metavar="FIELD=NAME", help="Your column for a field, as question=Frage. Repeatable.")
    ] = None,
    config: Annotated[str | None, _option(help="The configuration of a data set on the Hub.")] = None,
    split: Annotated[str | None, _option(help="The split of a data set, or the sheet of a workbook.")] = None,
    encoding: Annotated[str | None, _option(help="Of a text file, such as cp1252. Detected by default.")] = None,
    allow_urls: Annotated[bool, _option("--allow-urls", help="Download the media that rows name by URL.")] = False,
) -> dict[str, Any]:
    columns: dict[str, list[str]] = {}
    for pair in column or []:
        field, _, name = pair.partition("=")
        if not (field and name):
            raise InputError(f"--column takes FIELD=NAME, as in question=Frage, but got '{pair}'.")
        columns.setdefault(field, []).append(name)
    options = {"media_root": media_root, "columns": columns, "config": config, "split": split, "encoding": encoding}
    return {name: value for name, value in (options | {"allow_urls": allow_urls}).items() if value}


def with_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options to a command, which gets them as its parameter `data_options`."""
    own, shared = inspect.signature(command).parameters, inspect.signature(_gather).parameters

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        data_options = _gather(**{name: arguments.pop(name) for name in shared})
        command(**arguments, data_options=data_options)

    parameters = [parameter for name, parameter in {**own, **shared}.items() if name != "data_options"]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options
