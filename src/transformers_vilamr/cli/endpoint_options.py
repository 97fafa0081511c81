"""The options of the commands that take an endpoint."""

import json
from typing import Annotated, Any

import typer

from ..errors import InputError
from ..generation.endpoint import Endpoint

_PANEL = "Endpoint"

EndpointUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="An OpenAI-compatible API. --model names its model.", rich_help_panel=_PANEL),
]
ApiKeyVariable = Annotated[
    str | None,
    typer.Option(help="The environment variable with its key. Defaults to VILAMR_API_KEY.", rich_help_panel=_PANEL),
]
TokenCapField = Annotated[
    str | None, typer.Option(help="max_tokens, if it does not take max_completion_tokens.", rich_help_panel=_PANEL)
]
ExtraBody = Annotated[
    str | None, typer.Option(metavar="JSON", help="More fields for each request.", rich_help_panel=_PANEL)
]


def make_endpoint(url: str | None, model: str | None, extra_body: str | None = None, **options: Any) -> Endpoint | None:
    """None without a `url`. Options that are None keep the defaults of `Endpoint`."""
    options = {name: value for name, value in (options | {"extra_body": extra_body}).items() if value is not None}
    if url is None:
        if options:
            raise InputError(f"--{next(iter(options)).replace('_', '-')} needs --endpoint.")
        return None
    if extra_body is not None:
        try:
            options["extra_body"] = {**json.loads(extra_body)}
        except ValueError, TypeError:
            raise InputError("""--extra-body must be a JSON object, such as '{"top_k": 20}'.""") from None
    return Endpoint(url, model or "", **options)
