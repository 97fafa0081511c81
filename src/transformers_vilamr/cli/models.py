"""Loading a model for a command. Until then, the commands import no torch."""

import importlib
from typing import Any


def load_on_device(name: str | None, dtype: str | None = None) -> tuple[Any, Any]:
    from ..building.named_model import load_pretrained
    from ..runtime.devices import default_device

    model, processor = load_pretrained(name, dtype=dtype)
    return model.to(default_device()), processor


def register_for_function(spec: str | None) -> str | None:
    """The callback of an option that may name a user's function, which may load a ViLaMR as any script does."""
    if spec and ":" in spec and not spec.startswith("numeric:"):
        importlib.import_module("..registration", __package__)
    return spec
