"""The `vilamr` command. Each subcommand imports what it runs on, so that none waits for another's libraries."""

import logging
import sys
import warnings
from typing import Any

import huggingface_hub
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
    except Exception as error:
        is_out_of_memory = type(error).__name__ == "OutOfMemoryError"  # By name, since the class is torch's.
        if not (is_out_of_memory or isinstance(error, ValueError | OSError | ImportError | EndpointError)):
            raise
        sys.exit("Error: " + " ".join(str(error).split()))


def _only_slow_bars(make_bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return make_bar(*args, **{"delay": 3, "leave": False} | kwargs)
