"""
A lone request's decoding step through `torch.compile`, on a CPU. Half of that step's eager time is overhead.

Each decoder layer is compiled by itself, so layers that are alike share one compilation, which PyTorch keeps on disk.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...runtime.int8_weights import is_int8, levels_and_scales
from ...runtime.packed_weights import float16_scale, is_plain_linear
from .decoding import DecodingAttention

# By then a job has spent about as long on overhead as compiling takes.
STEPS_BEFORE_COMPILING = 2000


class _MatrixVector(nn.Module):
    """A linear layer for one token, as a sum of products. The compiler fuses the widening of the weights into it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # PEFT reads the weight, and casts inputs to its type.
        self.values, self.scales = layer.weight.data, torch.tensor(1.0)
        if is_int8(layer):
            levels, self.scales = levels_and_scales(layer)
            self.values = levels.half()  # On AVX2 the compiled code widens int8 eight times slower than float16.
        elif self.values.dtype == torch.float32 and (scale := float16_scale(self.values)):
            self.values, self.scales = (self.values * scale).half(), torch.tensor(1 / scale)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = (input.float()[..., None, :] * self.values.float()).sum(-1) * self.scales
        return (output if self.bias is None else output + self.bias).to(input.dtype)


def _call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _with_its_own_cache(
    forward: Callable[..., Any], index: int, *args: Any, attend: DecodingAttention, **kwargs: Any
) -> Any:
    its_own = attend.layers[index]
    if its_own.bias is not None:
        torch._dynamo.maybe_mark_dynamic(its_own.bias, 3)
        torch._dynamo.maybe_mark_dynamic(its_own.storage, [1, 3])
    return forward(*args, attend=its_own, **kwargs)


def compile_layers(view: PreTrainedModel) -> None:
    """It changes the modules, so it is for an `inference_view`."""
    compiled = torch.compile(_call, fullgraph=True)
    for index, layer in enumerate(view.get_decoder().layers):
        if "forward" in vars(layer):  # The compiled call would go past it.
            continue
        for parent in list(layer.modules()):
            for name, child in parent.named_children():
                if is_int8(child) or is_plain_linear(child):
                    setattr(parent, name, _MatrixVector(child))
        layer.forward = functools.partial(_with_its_own_cache, functools.partial(compiled, layer), index)
