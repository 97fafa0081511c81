"""
Linear layers on an x86 CPU, with a copy of their weights in the layout of a faster kernel.

Decoding is bound by reading the weights. Most are stored in 16 bits, so FBGEMM can read them as such and still compute
in float32. Others go to oneDNN, which would otherwise rearrange them at every call.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from .devices import free_memory, has_fast_bfloat16
from .int8_weights import Int8Forward, is_int8

# Packing costs about as much as this many calls of one token save, so a short job is left alone.
_CALLS_BEFORE_PACKING = 12
_TOKENS_WORTH_A_CALL = 128
# The packed weights are a second copy.
_SHARE_OF_MEMORY = 0.25
# oneDNN compiles a kernel for each number of tokens, and keeps it. Padding leaves few such numbers.
_TOKEN_MULTIPLE = 16
# Layers of one module that take the same input, and so can be one call.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)

type _Kernel = Callable[[torch.Tensor], torch.Tensor]


class _PackedLayers:
    """The first of them to be called computes the outputs of all."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self._parameters = [(layer.weight, layer.bias) for layer in layers]
        self._sizes = [layer.out_features for layer in layers]
        self._calls = 0
        self._kernel: _Kernel | None = None
        self._input: torch.Tensor | None = None
        self._outputs: dict[int, torch.Tensor] = {}

    def forward(self, index: int, input: torch.Tensor) -> torch.Tensor:
        if input is not self._input or index not in self._outputs:
            if self._kernel is None:
                self._calls += 1 + input.shape[:-1].numel() // _TOKENS_WORTH_A_CALL
                if self._calls <= _CALLS_BEFORE_PACKING * len(self._sizes) or torch.is_autocast_enabled("cpu"):
                    return F.linear(input, *self._parameters[index])
                self._kernel = _pack(*zip(*self._parameters, strict=True))
            if len(self._sizes) == 1:
                return self._kernel(input)
            self._input, self._outputs = input, dict(enumerate(self._kernel(input).split_with_sizes(self._sizes, -1)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._input = None
        return output


def _pack(weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor]) -> _Kernel:
    weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    bias = None if biases[0] is None else torch.cat(list(biases))
    if weight.dtype == torch.bfloat16 or (scale := float16_scale(weight)) is None:
        return functools.partial(_onednn_linear, torch.ops.mkldnn._reorder_linear_weight(weight, _TOKEN_MULTIPLE), bias)
    linear, prepack = torch.ops.quantized.linear_dynamic_fp16, torch.ops.quantized.linear_prepack_fp16
    if scale == 1:
        packed = prepack(weight, bias)
        return lambda input: linear(input, packed)
    packed = prepack(weight * scale, None if bias is None else bias * scale)
    return lambda input: linear(input, packed).div_(scale)


def float16_scale(weight: torch.Tensor) -> float | None:
    """
    A power of two times which float16 holds these weights, or None if they have more bits.

    It holds bfloat16 too, but for the last bits of the tiniest weights, which float32's sums round away anyway.
    """
    largest = max(abs(float(extreme)) for extreme in weight.aminmax())
    if not 0 < largest < math.inf:
        return None
    scale = 1.0 if 2**-3 <= largest < 2**15 else 2.0 ** -math.frexp(largest)[1]
    for rows in weight.split(256):  # A few at a time stay in the processor's cache.
        rows = rows * scale
        if (rows.half() - rows).abs_().amax() > 2**-22 * largest * scale:
            return None
    return scale


def _onednn_linear(weight: torch.Tensor, bias: torch.Tensor | None, input: torch.Tensor) -> torch.Tensor:
    tokens = input.shape[:-1].numel()
    if tokens > _TOKEN_MULTIPLE and (padding := -tokens % _TOKEN_MULTIPLE):
        output = _onednn_linear(weight, bias, F.pad(input.reshape(tokens, -1), (0, 0, 0, padding)))
        return output[:tokens].view(*input.shape[:-1], -1)
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


def pack_weights(view: nn.Module) -> None:
    """It changes the layers, so it is for an `inference_view` without gradients, whose weights stay as they are."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not (has_onednn and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return
    int8_layers: Any = [layer for layer in view.modules() if is_int8(layer) and layer.weight.is_cpu]
    in_decoder = set(view.get_decoder().modules() if isinstance(view, PreTrainedModel) else ())
    for layer in int8_layers:
        layer.forward = Int8Forward(layer, may_round_inputs=layer not in in_decoder)
    # PEFT takes such an adapter out of a layer's weights at its next call, when a sibling may have packed them.
    if any(getattr(layer, "merged_adapters", None) and layer.disable_adapters for layer in view.modules()):
        return
    remaining = set(_packable_layers(view))
    groups: list[list[Any]] = []
    for module in view.modules():
        children = {name: getattr(child, "base_layer", child) for name, child in module.named_children()}
        for names in _SIBLINGS:
            group = [children[name] for name in names if children.get(name) in remaining]
            if len({(layer.in_features, layer.weight.dtype, layer.bias is None) for layer in group}) == 1:
                groups.append(group)
                remaining -= set(group)
    for group in [*groups, *([layer] for layer in remaining)]:
        packed = _PackedLayers(group)
        for index, layer in enumerate(group):
            layer.forward = functools.partial(packed.forward, index)


def is_plain_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Quantised, sharded and offloaded layers have a class, a weight or a `forward` of their own."""
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and "forward" not in vars(layer)


def _packable_layers(model: nn.Module) -> list[nn.Linear]:
    cpu = torch.device("cpu")
    dtypes = (torch.float32, torch.bfloat16) if has_fast_bfloat16(cpu) else (torch.float32,)
    layers = [
        layer
        for layer in model.modules()
        if is_plain_linear(layer) and layer.weight.device == cpu and layer.weight.dtype in dtypes
    ]
    return layers if sum(layer.weight.nbytes for layer in layers) <= _SHARE_OF_MEMORY * free_memory(cpu) else []
