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

_IMPLEMENTATION = "vilamr_unpadded"
# Models known to put media features in place of placeholders, and otherwise to leave the sequence to a causal decoder.
_MODEL_TYPES = {"vilamr", "idefics3", "smolvlm", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen2_audio"}
# Settings with which a decoder's attention is more than a softmax over all earlier tokens.
_SPECIAL_ATTENTION = ("sliding_window", "attn_logit_softcapping", "attention_chunk_size", "alibi", "kv_lora_rank")
# cuDNN plans anew for each shape, and here the shapes change at every step.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_switch_lock = threading.RLock()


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


AttentionInterface.register(_IMPLEMENTATION, _delegate_attention)


def without_adapters(model: torch.nn.Module) -> PreTrainedModel:
    """The Transformers model inside a PEFT wrapper. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]


def is_known_family(model: PreTrainedModel) -> bool:
    return without_adapters(model).config.model_type in _MODEL_TYPES


def can_run_unpadded(model: PreTrainedModel) -> bool:
    inner = without_adapters(model)
    text_config = inner.config.get_text_config()
    return (
        is_known_family(model)
        and inner.get_decoder()._supports_attention_backend
        and set(getattr(text_config, "layer_types", None) or []) <= {"full_attention"}
        and not any(getattr(text_config, setting, None) for setting in _SPECIAL_ATTENTION)
        and len(set(getattr(inner, "hf_device_map", {}).values())) <= 1
        and not any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())
    )


@contextlib.contextmanager
def attention_switched(config: PreTrainedConfig, implementation: str) -> Iterator[None]:
    with _switch_lock:
        previous, config._attn_implementation = config._attn_implementation, implementation
        try:
            yield
        finally:
            config._attn_implementation = previous


@contextlib.contextmanager
def delegated_attention(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the decoder builds no mask, and its attention is the `attend` argument of the forward pass."""
    with attention_switched(without_adapters(model).get_decoder().config, _IMPLEMENTATION), sdpa_kernel(_KERNELS):
        yield
