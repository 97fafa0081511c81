"""Linear layers whose weights stay in oneDNN's own layout. A CPU would otherwise rearrange them at every call."""

import torch
from torch import nn
from torch.nn import functional as F

from .devices import free_memory, has_fast_bfloat16

# Packing costs about as much as this many small calls save, so a short job is left alone.
_CALLS_BEFORE_PACKING = 8
_TOKENS_PER_SMALL_CALL = 128
# The packed weights are a second copy.
_SHARE_OF_MEMORY = 0.25
# oneDNN compiles a kernel for each number of tokens, and keeps it. Padding leaves few such numbers.
_TOKEN_MULTIPLE = 16


class _PackedForward:
    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._calls = 0
        self._weight: torch.Tensor | None = None

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        tokens = input.shape[:-1].numel()
        self._calls += 1 + tokens // _TOKENS_PER_SMALL_CALL
        if self._calls <= _CALLS_BEFORE_PACKING or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return nn.Linear.forward(self._layer, input)
        if self._weight is None:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._layer.weight, _TOKEN_MULTIPLE)
        if tokens > _TOKEN_MULTIPLE and (padding := -tokens % _TOKEN_MULTIPLE):
            output = self._packed(F.pad(input.reshape(tokens, -1), (0, 0, 0, padding)))
            return output[:tokens].view(*input.shape[:-1], -1)
        return self._packed(input)

    def _packed(self, input: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(input, self._weight, self._layer.bias, "none", [], "")


def pack_weights(view: nn.Module) -> None:
    """It changes the layers, so it is for an `inference_view`, and the weights must stay as they are."""
    for layer in _packable_layers(view):
        layer.forward = _PackedForward(layer)  # type: ignore[method-assign]


def _packable_layers(model: nn.Module) -> list[nn.Linear]:
    cpu = torch.device("cpu")
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not (has_onednn and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return []
    dtypes = (torch.float32, torch.bfloat16) if has_fast_bfloat16(cpu) else (torch.float32,)
    # Quantised, sharded and offloaded layers have a class, a weight or a `forward` of their own.
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and "forward" not in vars(layer)
        if layer.weight.device == cpu and layer.weight.dtype in dtypes
    ]
    return layers if sum(layer.weight.nbytes for layer in layers) <= _SHARE_OF_MEMORY * free_memory(cpu) else []
