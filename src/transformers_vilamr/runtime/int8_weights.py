"""
Kernels for bitsandbytes' int8 layers on an x86 CPU, where its own are several times slower than float32.

An image's many tokens are bound by arithmetic, so the towers' inputs are quantised too. A language model's are not:
they have outliers, and rounding them moves its predictions four times as far as rounding the towers' does.
"""

import functools
from typing import Any

import torch
from torch import nn

_FEWEST_QUANTISED_TOKENS = 32
# AVX2 adds two products in 16 bits, which overflows unless the inputs keep to 7.
_INPUT_LEVELS, _INPUT_ZERO = 63, 64


def is_int8(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Linear8bitLt" and layer.weight.dtype == torch.int8


def levels_and_scales(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights are their product, row by row. bitsandbytes moves the scales at the layer's first call."""
    largest = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    return layer.weight.data, largest.float() / 127


class Int8Forward:
    def __init__(self, layer: nn.Linear, may_round_inputs: bool) -> None:
        self._may_round_inputs = may_round_inputs
        self._levels, self._scales = levels_and_scales(layer)
        self._bias = torch.zeros(()) if layer.bias is None else layer.bias.float()

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        values = input.float()
        if not self._may_round_inputs or input.shape[:-1].numel() < _FEWEST_QUANTISED_TOKENS:
            output, scales = torch.ops.quantized.linear_dynamic_fp16(values, self._for_few), self._scales
        else:
            # Each token has a scale of its own, so it does not depend on the others.
            scales = values.abs().amax(-1, keepdim=True).clamp_(min=1e-20) / _INPUT_LEVELS
            levels = torch.addcdiv(torch.tensor(_INPUT_ZERO + 0.5), values, scales).to(torch.uint8)
            weights = (self._for_many, self._scales, torch.zeros(len(self._scales), dtype=torch.long))
            output = torch.ops.onednn.qlinear_pointwise.default(
                levels.contiguous(), 1.0, _INPUT_ZERO, *weights, None, 1.0, 0, torch.float32, "none", [], ""
            )
        return torch.addcmul(self._bias, output, scales, out=output).to(input.dtype)

    @functools.cached_property
    def _for_few(self) -> object:
        return torch.ops.quantized.linear_prepack_fp16(self._levels.float(), None)

    @functools.cached_property
    def _for_many(self) -> torch.Tensor:
        return torch.ops.onednn.qlinear_prepack(self._levels, None)
