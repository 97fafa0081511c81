"""Encoding images ahead of the forward pass, through Transformers' `get_image_features` and `mm_encoder_outputs`."""

import dataclasses
import inspect
import itertools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F
from transformers import PreTrainedModel, logging
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .devices import Tensors, upload
from .families import DEEPSTACK, family_of, layer_kinds, without_adapters

logger = logging.get_logger(__name__)

# An image's tokens are under the first name if the model lists them, and under the second if it stacks its views.
_LISTED, _STACKED = "pooler_output", "stacked_pooler_output"


def takes_encoded_images(model: PreTrainedModel) -> bool:
    """An encoder that returns more fields than the usual ones may need them, and we could not join those."""
    inner = without_adapters(model)
    encode = getattr(inner.base_model, "get_image_features", None)
    if encode is None or "mm_encoder_outputs" not in inspect.signature(inner.base_model.forward).parameters:
        return False
    return bool(family_of(model)) or BaseModelOutputWithPooling in typing.get_args(
        inspect.signature(encode).return_annotation
    )


def log_missing_shortcuts(model: PreTrainedModel) -> None:
    missing = ["packing and the generation engine"] * (layer_kinds(model) is None)
    if hasattr(model.config, "vision_config") and not takes_encoded_images(model):
        missing.append("the feature cache and one encoding for each image")
    if missing:
        logger.warning_once(f"This {model.config.model_type} model runs without {', or '.join(missing)}.")


def encode_images(
    model: PreTrainedModel, images: Sequence[Tensors], encode: Callable[..., Any] | None = None
) -> list[Tensors]:
    """The features of each image, from the processor's tensors for it. `encode` replaces `get_image_features`."""
    # On a CPU a batch is no faster, and takes more memory. An unknown model's output could not be split up again.
    if len(images) > 1 and (model.device.type == "cpu" or family_of(model) is None):
        return [encode_images(model, [image], encode)[0] for image in images]
    encode, inputs = encode or model.base_model.get_image_features, to_model(concatenate(images), model)
    names = inputs.keys() & inspect.signature(model.base_model.get_image_features).parameters
    output = encode(**{name: inputs[name] for name in names}, return_dict=True)
    entries = output.pooler_output
    # There is an entry for each image, or else for each of its views.
    counts = [len(entries) // len(images)] * len(images)
    if len(images) not in (1, len(entries)):
        counts = [len(image["pixel_values"]) for image in images]
    layers = {f"{DEEPSTACK}.{index}": layer for index, layer in enumerate(getattr(output, DEEPSTACK, None) or [])}
    fields = {_STACKED if isinstance(entries, torch.Tensor) else _LISTED: entries} | layers
    return [
        {
            name: values[start:end] if name == _STACKED else torch.cat(values[start:end])
            for name, values in fields.items()
        }
        for start, end in itertools.pairwise([0, *itertools.accumulate(counts)])
    ]


def as_encoder_output(images: Sequence[Tensors], device: torch.device) -> BaseModelOutputWithPooling:
    """What `get_image_features` would give for all these images at once."""

    def gather(name: str) -> list[torch.Tensor]:
        return [image[name].to(device) for image in images]

    output = _EncoderOutput(pooler_output=gather(_LISTED) if _LISTED in images[0] else torch.cat(gather(_STACKED)))
    output.deepstack_features = [gather(f"{DEEPSTACK}.{layer}") for layer in range(len(images[0]) - 1)] or None
    return output


@dataclasses.dataclass
class _EncoderOutput(BaseModelOutputWithPooling):
    deepstack_features: list[list[torch.Tensor]] | None = None


def to_model(inputs: Tensors, model: PreTrainedModel) -> Tensors:
    moved = {name: upload(tensor, model.device) for name, tensor in inputs.items()}
    return {name: tensor.to(model.dtype) if tensor.is_floating_point() else tensor for name, tensor in moved.items()}


def concatenate(tensors: Sequence[Tensors]) -> Tensors:
    """Join several media's tensors. Zeros fill in where one has fewer tiles or frames, as processors do."""
    joined = {}
    for key in dict.fromkeys(key for medium in tensors for key in medium):
        values = [medium[key] for medium in tensors if key in medium]
        shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
        joined[key] = torch.cat([_pad_to(value, shape) for value in values])
    return joined


def _pad_to(value: torch.Tensor, trailing_shape: list[int]) -> torch.Tensor:
    missing = [size - present for size, present in zip(trailing_shape, value.shape[1:], strict=True)]
    return F.pad(value, [amount for size in reversed(missing) for amount in (0, size)]) if any(missing) else value
