"""A ViLaMR from three pretrained parts, as the paper builds it."""

import copy
import os
from typing import Any

import torch
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from ..checkpoints.loading import Name, dtype_for, load_complete, loading
from ..constants import DEFAULT_CONV_TOWER
from ..errors import InputError
from ..model.configuration_vilamr import ViLaMRConfig
from ..model.image_processing_vilamr import ViLaMRImageProcessor
from ..model.modeling_vilamr import ViLaMRForConditionalGeneration
from ..model.processing_vilamr import ViLaMRProcessor
from ..model.vision_configs import cut_at_feature_layer
from ..runtime.devices import default_device
from .parts import check_config_options, conv_scale, join_parts, load_conv_tower
from .templates import template_with_images

_IMAGE_TOKEN = "<image>"


def assemble(
    language_model: Name,
    vision_tower: Name,
    conv_tower: Name = DEFAULT_CONV_TOWER,
    *,
    vision_feature_layer: int = -2,
    max_tiles: int = 1,
    dtype: torch.dtype | str | None = None,
    **config_options: Any,
) -> tuple[ViLaMRForConditionalGeneration, ViLaMRProcessor]:
    """
    Join a causal language model, a ViT and a ConvNeXt. The connector is new, so the result needs Stage I to see.

    Args:
        language_model: Hub id or folder of any causal language model.
        vision_tower: Hub id or folder of a CLIP, SigLIP or DINOv2.
        conv_tower: Hub id or folder of a timm ConvNeXt.
        vision_feature_layer: Index into the ViT's hidden states. Later layers are dropped.
        max_tiles: With 4 or more, images are also cut into at most this many tiles.
        dtype: Defaults to the language model's, or to float32 where half precision is slow.
        config_options: Fields of `ViLaMRConfig`, such as `num_prefix_tokens`, `use_gate` or `spatial_merge_size`.
    """
    check_config_options(config_options)
    dtype = dtype or dtype_for(language_model, default_device())
    with loading(vision_tower):
        stored = AutoConfig.from_pretrained(vision_tower, trust_remote_code=False)
        vision_config = cut_at_feature_layer(getattr(stored, "vision_config", stored), vision_feature_layer)
        source_processor = AutoImageProcessor.from_pretrained(vision_tower, trust_remote_code=False)
    conv = load_conv_tower(conv_tower)
    # The whole checkpoint is mapped, and `join_parts` takes the weights that it needs. Loading only those would make
    # Transformers print a report of all the others.
    whole = load_complete(AutoModel, vision_tower, dtype="auto", trust_remote_code=False)
    vit = getattr(whole, "vision_model", whole)
    lm = load_complete(AutoModelForCausalLM, language_model, dtype=dtype, trust_remote_code=False)

    with loading(language_model):
        tokenizer = AutoTokenizer.from_pretrained(language_model, trust_remote_code=False)
    tokenizer.add_special_tokens({"extra_special_tokens": [_IMAGE_TOKEN]}, replace_extra_special_tokens=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if len(tokenizer) > lm.get_input_embeddings().num_embeddings:
        lm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        _set_last_row_to_mean(lm)
    generation_config = copy.deepcopy(lm.generation_config)
    generation_config.pad_token_id = tokenizer.pad_token_id

    names = {"language_model": language_model, "vision_tower": vision_tower, "conv_tower": conv_tower}
    input_size = source_processor.crop_size if source_processor.do_center_crop else source_processor.size
    config_options["image_size"] = config_options.get("image_size") or input_size.height or input_size.shortest_edge
    fields = {
        "image_token_id": tokenizer.convert_tokens_to_ids(_IMAGE_TOKEN),
        "lm_head_bias": lm.get_output_embeddings().bias is not None,
        "source_models": {part: os.fspath(name) for part, name in names.items()},
    }
    fields |= conv.config_fields(source_processor.image_mean, source_processor.image_std)
    text_config = copy.deepcopy(lm.config)  # A config resets the attention of the configs inside it.
    config = ViLaMRConfig(vision_config=vision_config, text_config=text_config, **(fields | config_options))
    image_processor = ViLaMRImageProcessor(
        size={"height": config.image_size, "width": config.image_size},
        image_mean=source_processor.image_mean,
        image_std=source_processor.image_std,
        max_tiles=max_tiles,
        conv_scale=conv_scale(config),
    )
    model = join_parts(config, vit, conv, lm.base_model, lm.get_output_embeddings(), generation_config)
    _check_same_text_logits(model, lm)
    return model, ViLaMRProcessor(
        image_processor, tokenizer, template_with_images(tokenizer), image_seq_length=config.image_seq_length
    )


@torch.no_grad()
def _set_last_row_to_mean(lm: PreTrainedModel) -> None:
    """A mean row cannot outscore the other tokens, so adding the image token leaves the model's replies alone."""
    head = lm.get_output_embeddings()
    for weight in (lm.get_input_embeddings().weight, head.weight, head.bias):
        if weight is not None:
            weight[-1] = weight[:-1].mean(0)


@torch.no_grad()
def _check_same_text_logits(model: ViLaMRForConditionalGeneration, lm: PreTrainedModel) -> None:
    """Some language models do more in their head than ours repeats. They must not be changed silently."""
    input_ids = torch.arange(1, 5).unsqueeze(0)
    ours, theirs = model(input_ids).logits.float(), lm(input_ids).logits.float()
    if ours.shape != theirs.shape or (ours - theirs).norm() > 0.02 * theirs.norm():
        raise InputError(
            f"{type(lm).__name__} computes its logits in a way that ViLaMR does not reproduce. "
            "Choose another language model."
        )
