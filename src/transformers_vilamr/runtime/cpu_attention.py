"""Attention in bfloat16 on a CPU, where PyTorch's fused kernel gains nothing from that type."""

from typing import Any

import torch
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from .attention import swap_attention

_IMPLEMENTATION = "vilamr_head_by_head"
# Within this range, one head's scores are worth a call and still fit in the processor's cache.
_TOKENS = range(256, 2049)


def unfused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None = None,
    dropout: float = 0.0,
    *,
    scale: float | None,
) -> torch.Tensor:
    """Two plain products, which take half the fused kernel's time but hold all the scores."""
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    if bias is not None:
        scores += bias
    return F.dropout(scores.softmax(-1), dropout) @ value


def _attend_head_by_head(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or value.dtype != torch.bfloat16 or key.shape[2] not in _TOKENS or module.training:
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **kwargs)
    output = value.new_empty(query.transpose(1, 2).shape)
    for image in range(query.shape[0]):
        for head in range(query.shape[1]):
            one_head = query[image, head], key[image, head], value[image, head]
            output[image, :, head] = unfused_attention(*one_head, scale=scaling)
    return output, None


AttentionInterface.register(_IMPLEMENTATION, _attend_head_by_head)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)


def use_fast_vision_attention(view: PreTrainedModel) -> None:
    """It changes the config, so it is for an `inference_view`."""
    config = getattr(view.config, "vision_config", None)
    if view.device.type == "cpu" and config is not None:
        swap_attention(config, _IMPLEMENTATION, only_for="sdpa")
