"""Keeping Python's garbage collector from making a pass over many rows quadratic."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**30


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """A full collection comes every few thousand rows and walks all that is kept so far. Young objects still go."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
