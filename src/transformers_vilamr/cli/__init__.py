"""The `vilamr` command."""

import logging
import sys
import warnings
from typing import Any

import huggingface_hub
import torch
import transformers
import typer

from ..generation.endpoint import EndpointError
from . import asking, building, curation, data, evaluation, training

app = typer.Typer(
    help="Teach vision-language models to look before they reason.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (asking, data, training, evaluation, building, curation):
    app.add_typer(commands.app)


def main() -> None:
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(_only_slow_bars)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    try:
        app(prog_name="vilamr")
    except (ValueError, OSError, ImportError, EndpointError, torch.OutOfMemoryError) as error:
        sys.exit("Error: " + " ".join(str(error).split()))


def _only_slow_bars(make_bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return make_bar(*args, **{"delay": 3, "leave": False} | kwargs)
