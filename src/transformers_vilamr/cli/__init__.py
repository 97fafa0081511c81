"""The `vilamr` command. Each subcommand's imports are lazy, so that none waits for another's libraries."""

import logging
import os
import sys
import warnings

import typer
lazy import huggingface_hub
lazy import transformers

from ..errors import InputError, printable
from ..generation.endpoint import EndpointError
from .asking import ask
from .building import assemble, export, graft, merge
from .curation import curate
from .data import check, split
from .evaluation import compare, evaluate, score
from .options import with_option_groups
from .serving import serve
from .training import train

app = typer.Typer(
    help="Teach vision-language models to look before they reason.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (ask, serve, check, split, score, compare, graft, assemble, merge, export, curate):
    app.command()(with_option_groups(command))
app.command("eval")(with_option_groups(evaluate))
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(train)


def main() -> None:
    quiet_libraries()
    try:
        app(prog_name="vilamr")
    except Exception as error:
        # An `OSError` comes from the user's machine: a missing file, a full disk, no network. torch's class for a full
        # device is matched by name, so that reporting an error does not import torch.
        if not (isinstance(error, InputError | OSError | EndpointError) or type(error).__name__ == "OutOfMemoryError"):
            raise
        sys.exit("Error: " + printable(" ".join(str(error).split())))


def quiet_libraries() -> None:
    """Keep other libraries' warnings and brief progress bars off the screen. It changes the whole process."""
    # tqdm and `datasets` read these when they are imported, also in dataloader workers.
    os.environ.setdefault("TQDM_DELAY", "3")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    logging.getLogger().setLevel(logging.ERROR)
    logging.getLogger("transformers_vilamr").setLevel(logging.WARNING)
    huggingface_hub.logging.set_verbosity_error()
    transformers.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{"delay": 3, "leave": False} | kwargs))
    if not sys.warnoptions:  # PYTHONWARNINGS brings them back.
        warnings.simplefilter("ignore")
