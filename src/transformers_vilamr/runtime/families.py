"""What the shortcuts of training and generation know of each model family."""

import dataclasses
import math

import torch
from transformers import PreTrainedModel

# The processor's output from which the Qwens number an image's tokens.
GRID = "image_grid_thw"
# Qwen3-VL also feeds earlier layers' features to its decoder, from this field of the image encoder's output.
DEEPSTACK = "deepstack_features"
_FULL, _SLIDING = "full_attention", "sliding_attention"
# Settings with which a decoder's attention is more than a softmax over the tokens that it sees.
_SPECIAL_ATTENTION = ("attn_logit_softcapping", "attention_chunk_size", "alibi", "kv_lora_rank")
# By a decoder's `model_type`: its type of recurrent layer, and that layer's name for the module with the state.
_RECURRENT = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), ("linear_attention", "linear_attn")),
    **dict.fromkeys(("lfm2", "lfm3"), ("conv", "conv")),
}


@dataclasses.dataclass(frozen=True)
class Family:
    """Models that put media features in place of placeholders, and otherwise leave the sequence to a decoder."""

    position_axes: int = 1  # Three under M-RoPE, which numbers time, height and width.
    # The types of layer in which an image's tokens all see each other, and the setting that turns that on, if any.
    bidirectional_layers: tuple[str, ...] = ()
    bidirectional_if: str | None = None
    takes_our_attention: bool = True


_PLAIN = ("vilamr", "idefics3", "smolvlm", "llava", "internvl", "lfm2_vl", "lfm3_vl", "exaone4_5", "mistral3")
_QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")
FAMILIES = {
    **dict.fromkeys((*_PLAIN, "qwen2_audio"), Family()),
    **dict.fromkeys((*_QWENS, "qwen4_exp", "glm4v", "glm4v_moe"), Family(position_axes=3)),
    "gemma3": Family(bidirectional_layers=(_FULL, _SLIDING)),
    "gemma4": Family(bidirectional_layers=(_SLIDING,), bidirectional_if="vision"),
    # Transformers masks its images in one way in `forward`, and in another when it generates with a static cache.
    "gemma4_unified": Family(takes_our_attention=False),
}


@dataclasses.dataclass(frozen=True)
class LayerKind:
    """How a decoder layer mixes its tokens. By default each attends to all earlier ones."""

    window: int | None = None
    is_bidirectional_in_images: bool = False
    recurrent_module: str | None = None


def without_adapters(model: torch.nn.Module) -> PreTrainedModel:
    """The Transformers model inside a PEFT wrapper. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]


def family_of(model: PreTrainedModel) -> Family | None:
    """A graft that subclasses its donor is of the donor's family."""
    return FAMILIES.get(without_adapters(model).config.model_type.removeprefix("vilamr_"))


def context_length(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def short_context_length(model: PreTrainedModel) -> float:
    """LongRoPE takes other frequencies for all the tokens of a call, if any of them is past this length."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def layer_kinds(model: PreTrainedModel) -> list[LayerKind] | None:
    """For each of the decoder's layers. None if several chats cannot run through the model as one sequence."""
    inner, family = without_adapters(model), family_of(model)
    if family is None or not family.takes_our_attention or not _takes_our_attention(model, inner):
        return None
    config = inner.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    is_on = family.bidirectional_if in (None, getattr(config, "use_bidirectional_attention", None))
    bidirectional = family.bidirectional_layers if is_on else ()
    kinds = {_FULL: LayerKind(None, _FULL in bidirectional), _SLIDING: LayerKind(window, _SLIDING in bidirectional)}
    if recurrent := _RECURRENT.get(config.model_type):
        kinds[recurrent[0]] = LayerKind(recurrent_module=recurrent[1])
    names = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL] * config.num_hidden_layers
    return [kinds[name] for name in names] if kinds.keys() >= set(names) else None


def num_shared_layers(model: PreTrainedModel) -> int:
    """How many of the last layers read earlier layers' keys and values, and make none."""
    return getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)


def _takes_our_attention(model: PreTrainedModel, inner: PreTrainedModel) -> bool:
    config, decoder = inner.config.get_text_config(), inner.get_decoder()
    return (
        (decoder.is_backend_compatible() or config.model_type in _RECURRENT)
        and not any(getattr(config, setting, None) for setting in _SPECIAL_ATTENTION)
        and getattr(config, "use_bidirectional_attention", None) in (None, False, "vision")
        and not any(name.endswith(".sinks") for name, _ in decoder.named_parameters())
        and len(set(getattr(inner, "hf_device_map", {}).values())) <= 1
        # An activated LoRA looks for its tokens in each call's ids, which must therefore be one whole chat.
        and not any(
            adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
            for adapter in getattr(model, "peft_config", {}).values()
        )
    )
