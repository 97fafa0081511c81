"""Choosing the back end for a model."""

import contextlib
from typing import Any

lazy from transformers import PreTrainedModel, ProcessorMixin

from .endpoint import Endpoint
from .requests import Backend

# A local model does not pay for importing `openai`, nor an endpoint for `torch`.
lazy from ..runtime.families import layer_kinds
lazy from ..runtime.image_features import log_missing_shortcuts
lazy from .endpoint.backend import EndpointBackend
lazy from .engine.sampling import is_supported
lazy from .engine.scheduler import Engine
lazy from .local import LocalModel
lazy from .plain import PlainBackend


def open_backend(
    model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None, batch_size: int | None, options: dict[str, Any]
) -> contextlib.AbstractContextManager[Backend]:
    """`options` are `thinking` and fields of `GenerationConfig`."""
    if isinstance(model, Endpoint):
        return contextlib.closing(EndpointBackend(model, options, batch_size))
    settings = {name: value for name, value in options.items() if name != "thinking"}
    local = LocalModel(model, processor, settings, options.get("thinking"))
    log_missing_shortcuts(local.model)
    if (kinds := layer_kinds(local.model)) and is_supported(local.config):
        return contextlib.nullcontext(Engine(local, kinds, batch_size))
    return contextlib.nullcontext(PlainBackend(local, batch_size))
