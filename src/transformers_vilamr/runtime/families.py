"""What the shortcuts of training and generation know of each model family."""

import dataclasses

import torch
from transformers import PreTrainedModel

# The processor's output from which the Qwens number an image's tokens.
GRID = "image_grid_thw"
# Qwen3-VL also feeds earlier layers' features to its decoder, from this field of the image encoder's output.
DEEPSTACK = "deepstack_features"
# Settings with which a decoder's attention is more than a softmax over all earlier tokens.
_SPECIAL_ATTENTION = ("sliding_window", "attn_logit_softcapping", "attention_chunk_size", "alibi", "kv_lora_rank")


@dataclasses.dataclass(frozen=True)
class Family:
    """Models that put media features in place of placeholders, and otherwise leave the sequence to a decoder."""

    position_axes: int = 1  # Three under M-RoPE, which numbers time, height and width.


FAMILIES = {
    **dict.fromkeys(("vilamr", "idefics3", "smolvlm", "llava", "qwen2_audio"), Family()),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), Family(position_axes=3)),
}


def without_adapters(model: torch.nn.Module) -> PreTrainedModel:
    """The Transformers model inside a PEFT wrapper. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]


def family_of(model: PreTrainedModel) -> Family | None:
    """A graft that subclasses its donor is of the donor's family."""
    return FAMILIES.get(without_adapters(model).config.model_type.removeprefix("vilamr_"))


def context_length(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def can_run_unpadded(model: PreTrainedModel) -> bool:
    """Whether several rows can be one sequence, with attention that we supply."""
    inner = without_adapters(model)
    text_config = inner.config.get_text_config()
    return (
        family_of(model) is not None
        and inner.get_decoder().is_backend_compatible()
        and set(getattr(text_config, "layer_types", None) or []) <= {"full_attention"}
        and not any(getattr(text_config, setting, None) for setting in _SPECIAL_ATTENTION)
        and len(set(getattr(inner, "hf_device_map", {}).values())) <= 1
        and not any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())
    )
