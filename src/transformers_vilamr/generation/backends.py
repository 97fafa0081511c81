"""Choosing the back end for a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

lazy from transformers import PreTrainedModel, ProcessorMixin

from .endpoint import Endpoint
from .requests import Backend


def open_backend(
    model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None, batch_size: int | None, options: dict[str, Any]
) -> contextlib.AbstractContextManager[Backend]:
    """`options` are fields of `GenerationConfig`. Inside, a local model is in evaluation mode."""
    if isinstance(model, Endpoint):
        from .endpoint.backend import EndpointBackend  # A local model does not pay for importing `openai`.

        return contextlib.closing(EndpointBackend(model, options, batch_size))
    return _open_local_backend(model, processor, batch_size, options)


@contextlib.contextmanager
def _open_local_backend(
    model: PreTrainedModel, processor: ProcessorMixin | None, batch_size: int | None, options: dict[str, Any]
) -> Iterator[Backend]:
    from ..runtime.attention import can_run_unpadded
    from .engine import sampling  # Nor does an endpoint pay for importing `torch`.
    from .engine.scheduler import Engine
    from .local import LocalModel
    from .plain import PlainBackend

    local = LocalModel(model, processor, options)
    training_modules = [module for module in model.modules() if module.training]
    model.eval()
    try:
        if can_run_unpadded(model) and sampling.is_supported(local.config):
            yield Engine(local, batch_size)
        else:
            yield PlainBackend(local, batch_size)
    finally:
        for module in training_modules:
            module.training = True
