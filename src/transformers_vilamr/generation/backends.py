"""Choosing the back end for a model."""

import contextlib
import dataclasses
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
lazy from ..runtime.views import can_replace_attention
lazy from .endpoint.backend import EndpointBackend
lazy from .engine.backend import EngineBackend
lazy from .engine.sampling import sampling_of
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
    """`options` are `thinking`, `logits_processor` and fields of `GenerationConfig`."""
    if isinstance(model, Endpoint):
        return contextlib.closing(EndpointBackend(model, options, batch_size))
    settings = {name: value for name, value in options.items() if name != "thinking"}
    local = LocalModel(model, processor, settings, options.get("thinking"))
    log_missing_shortcuts(local.model)
    engine = engine_for(local, batch_size)
    return contextlib.nullcontext(EngineBackend(engine) if engine else PlainBackend(local, batch_size))


def engine_for(local: LocalModel, batch_size: int | None = None, prefix_bytes: float | None = None) -> Engine | None:
    """None if the engine cannot run this model, or cannot apply its options."""
    kinds, sampling = layer_kinds(local.model), sampling_of(local.config)
    if kinds is None or sampling is None or not can_replace_attention(local.model):
        return None
    sampling = dataclasses.replace(sampling, logits_processors=local.logits_processors)
    return Engine(local, kinds, sampling, batch_size, prefix_bytes)
