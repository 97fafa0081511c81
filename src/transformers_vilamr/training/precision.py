"""Training a model whose weights are in float16."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ..runtime.devices import has_fast_bfloat16
from .configuration import ViLaMRTrainingConfig


def scale_loss_if_needed(args: ViLaMRTrainingConfig, model: PreTrainedModel) -> None:
    """Turn on `fp16` for float16 weights on a GPU without bfloat16. Unscaled, small gradients would round to zero."""
    is_plain_float16 = model.dtype == torch.float16 and args.mixed_precision == "no"
    if is_plain_float16 and not args.use_cpu and not has_fast_bfloat16(args.device):
        args.fp16, args.mixed_precision = True, "fp16"


@contextlib.contextmanager
def casting_weights_twice(model: nn.Module) -> Iterator[None]:
    """
    For bfloat16 autocast, which would keep a cast copy of each frozen float16 weight until the backward pass.

    Converting the weights themselves would round away three bits of a model that is to stay as it is.
    """
    with contextlib.ExitStack() as undo:
        for layer in model.modules() if model.dtype == torch.float16 else ():
            # A `forward` on the instance is a device hook, and must stay.
            if type(layer) is nn.Linear and not layer.weight.requires_grad and "forward" not in vars(layer):
                vars(layer)["forward"] = functools.partial(_frozen_forward, layer)
                undo.callback(vars(layer).pop, "forward")
        yield


def _frozen_forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if not (inputs.requires_grad and torch.is_autocast_enabled(inputs.device.type)):
        return nn.Linear.forward(layer, inputs)
    tokens = inputs.reshape(-1, layer.in_features).to(torch.get_autocast_dtype(inputs.device.type))
    return _FrozenLinear.apply(tokens, layer.weight, layer.bias).view(*inputs.shape[:-1], layer.out_features)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(weight)
        return F.linear(tokens, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, torch.Tensor | None]:
        [weight] = context.saved_tensors
        return gradient @ weight.to(gradient.dtype), None, gradient.sum(0) if context.needs_input_grad[2] else None
