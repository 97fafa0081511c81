"""A function that a user names on the command line or in a recipe."""

import pkgutil
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError


def load_function(spec: str) -> Callable[..., Any]:
    """From `FILE.py:FUNCTION` or `MODULE:FUNCTION`. The file or module is run."""
    place, _, name = spec.rpartition(":")
    if not place:
        raise InputError(f"'{spec}' does not name a function. Write FILE.py:FUNCTION or MODULE:FUNCTION.")
    if not place.endswith(".py"):
        try:
            names = vars(pkgutil.resolve_name(place))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"'{place}' cannot be imported ({error}). For a file, write FILE.py:{name}.") from error
    elif (path := Path(place).expanduser()).is_file():
        names = runpy.run_path(str(path))
    else:
        raise FileNotFoundError(f"'{place}' does not exist.")
    if not callable(names.get(name)):
        raise InputError(f"'{place}' has no function `{name}`.")
    return names[name]
