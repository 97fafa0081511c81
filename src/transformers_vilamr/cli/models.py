"""Loading a model for a command. Until then, the commands import no torch."""

import importlib
from typing import Any

from ..data.garbage import without_full_collections


@without_full_collections()  # Each would walk all that has been imported so far.
def load_on_device(name: str | None, dtype: str | None = None) -> tuple[Any, Any]:
    from ..building.loading import load_pretrained
    from ..hardware import default_device

    model, processor = load_pretrained(name, dtype=dtype)
    return model.to(default_device()), processor


def register_for_function(spec: str | None) -> str | None:
    """The callback of an option that may name a user's function, which may load a ViLaMR as any script does."""
    if spec and ":" in spec and not spec.startswith("numeric:"):
        importlib.import_module("..model", __package__)
    return spec
