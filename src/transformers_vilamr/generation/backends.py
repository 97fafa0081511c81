"""Choosing the back end for a model."""

import contextlib
from collections.abc import Mapping
from typing import Any

lazy from transformers import PreTrainedModel, ProcessorMixin

from ..errors import InputError
from .endpoint import Endpoint
from .requests import Backend

# A local model does not pay for importing `openai`, nor an endpoint for `torch`.
lazy from ..chat.image_options import with_image_options
lazy from ..runtime.families import layer_kinds
lazy from ..runtime.image_features import log_missing_shortcuts
lazy from .endpoint.backend import EndpointBackend
lazy from .engine.sampling import is_supported
lazy from .engine.scheduler import Engine
lazy from .local import LocalModel
lazy from .plain import PlainBackend


def processor_for(
    model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None, image_options: Mapping[str, Any] | None
) -> ProcessorMixin | None:
    """The processor that a call with these `image_options` uses. The caller's own stays as it is."""
    if not image_options:
        return processor
    if isinstance(model, Endpoint):
        raise InputError(
            f"The image option `{next(iter(image_options))}` is for a local model. An endpoint's server sizes images "
            "itself: set that there, or through `extra_body`."
        )
    return with_image_options(processor, image_options)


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
