"""A function that a user names on the command line or in a recipe."""

import importlib
import pkgutil
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError, blaming_input


def load_function(spec: str) -> Callable[..., Any]:
    """From `FILE.py:FUNCTION` or `MODULE:FUNCTION`. The file or module is run."""
    place, _, name = spec.rpartition(":")
    if not place:
        raise InputError(f"'{spec}' does not name a function. Write FILE.py:FUNCTION or MODULE:FUNCTION.")
    # The `vilamr` command defers registration, but the user's code may load a ViLaMR as any script does.
    importlib.import_module("..registration", __package__)
    if place.endswith(".py"):
        if not (path := Path(place).expanduser()).is_file():
            raise FileNotFoundError(f"'{place}' does not exist.")
        names = runpy.run_path(str(path))
    else:
        remedy = f"For a file, write FILE.py:{name}."
        with blaming_input(f"'{place}' cannot be imported", remedy, (ImportError, AttributeError, ValueError)):
            names = vars(pkgutil.resolve_name(place))
    if not callable(names.get(name)):
        raise InputError(f"'{place}' has no function `{name}`.")
    return names[name]
