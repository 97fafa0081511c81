"""Choosing the back end for a model."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel, ProcessorMixin

from . import sampling
from .endpoint import Endpoint
from .engine import Engine
from .local import LocalModel
from .plain import PlainBackend
from .turns import Backend
from .unpadded import can_run_unpadded


def open_backend(
    model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None, batch_size: int | None, options: dict[str, Any]
) -> contextlib.AbstractContextManager[Backend]:
    if isinstance(model, Endpoint):
        from .endpoint_backend import EndpointBackend  # A local model does not pay for importing `openai`.

        return contextlib.closing(EndpointBackend(model, options, batch_size))
    return _open_local_backend(model, processor, batch_size, options)


def model_fingerprint(model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None) -> str:
    """
    Equal for two models only if one's replies can stand in for the other's.

    An endpoint's model goes by its name, since a server may come back at another address. A local one goes by its
    weights, since its folder may have been written anew.
    """
    if isinstance(model, Endpoint):
        return xxhash.xxh3_128_hexdigest(json.dumps([model.model, dict(model.extra_body)], sort_keys=True).encode())
    settings = processor and [processor.to_json_string(), processor.chat_template]
    digest = xxhash.xxh3_128(json.dumps(settings).encode())
    for name, tensor in model.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


@contextlib.contextmanager
def _open_local_backend(
    model: PreTrainedModel, processor: ProcessorMixin | None, batch_size: int | None, options: dict[str, Any]
) -> Iterator[Backend]:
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
