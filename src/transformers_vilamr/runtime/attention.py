"""Running several rows through a model as one sequence without padding, with attention supplied by the caller."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

# (layer, query, key, value, scale, dropout) -> (1, tokens, heads, head size). Inputs are (1, heads, tokens, head size).
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float | None, float], torch.Tensor]

# Under this implementation a decoder builds no mask, and its attention is the `attend` argument of the forward pass.
DELEGATED = "vilamr_unpadded"
_kernel_lock = threading.RLock()


def _delegate_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float | None = None,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    return attend(module.layer_idx, query, key, value, scaling, dropout), None  # type: ignore[arg-type]


AttentionInterface.register(DELEGATED, _delegate_attention)


def swap_attention(config: PreTrainedConfig, implementation: str, only_for: str | None = None) -> str:
    """Returns the implementation that it had. The public setter would check, and change, every sub-model too."""
    previous = config._attn_implementation
    if only_for in (None, previous):
        config._attn_implementation = implementation
    return previous


@contextlib.contextmanager
def kernels_for_changing_shapes(device: torch.device) -> Iterator[None]:
    """Leaves out cuDNN's attention, which plans anew for each shape. PyTorch has only a global switch for it."""
    if device.type != "cuda":
        yield
        return
    with _kernel_lock, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@contextlib.contextmanager
def delegated_attention(model: PreTrainedModel) -> Iterator[None]:
    """For the trainer, whose model must have its own attention back between steps."""
    config = model.get_decoder().config
    previous = swap_attention(config, DELEGATED)
    try:
        with kernels_for_changing_shapes(model.device):
            yield
    finally:
        swap_attention(config, previous)
