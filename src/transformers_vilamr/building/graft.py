"""A ViLaMR that starts out computing exactly what a trained VLM computes."""

import copy
import importlib
import os
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText

from ..checkpoints.loading import Name, load_complete, load_processor, loading
from ..constants import DEFAULT_CONV_TOWER, DEFAULT_DONOR
from ..errors import InputError
from ..model.configuration_vilamr import ViLaMRConfig
from ..model.connector import ViLaMRConnector
from ..model.donors import DONOR_FAMILIES
from ..model.image_processing_vilamr import ViLaMRImageProcessor
from ..model.modeling_vilamr import ViLaMRForConditionalGeneration
from ..model.processing_vilamr import ViLaMRProcessor
from ..runtime.devices import default_device, default_dtype
from .parts import check_config_options, join_parts, load_conv_tower


def graft(
    donor: Name = DEFAULT_DONOR,
    conv_tower: Name = DEFAULT_CONV_TOWER,
    *,
    max_tiles: int = 1,
    dtype: torch.dtype | str | None = None,
    **config_options: Any,
) -> tuple[ViLaMRForConditionalGeneration, ViLaMRProcessor]:
    """
    Add a conv tower and a gate to a trained VLM without changing its outputs, so that it needs no Stage I.

    Args:
        donor: Hub id or folder of a SmolVLM or a LLaVA-1.5.
        conv_tower: Hub id or folder of a timm ConvNeXt.
        max_tiles: With 4 or more, images are also cut into at most this many tiles. SmolVLM's own default is 16.
        dtype: Defaults to the donor's, or to float32 where half precision is slow.
        config_options: Fields of `ViLaMRConfig`. With `num_prefix_tokens`, the outputs are no longer the donor's.
    """
    check_config_options(config_options)
    with loading(donor):
        model_type = AutoConfig.from_pretrained(donor, trust_remote_code=False).model_type
    if model_type not in DONOR_FAMILIES:
        known = ", ".join(DONOR_FAMILIES.values())
        raise InputError(f"'{donor}' is a '{model_type}' model, which cannot be grafted. These can: {known}.")
    conv = load_conv_tower(conv_tower)
    donor_model = load_complete(AutoModelForImageTextToText, donor, dtype=dtype or default_dtype(default_device()))
    donor_processor = load_processor(donor)
    family = importlib.import_module(f"..model.graft_{model_type}", __package__)
    donation = family.describe_donor(donor_model, donor_processor)
    if fixed := sorted(config_options.keys() & {"spatial_merge_size", "image_size", *donation.config_fields}):
        raise InputError(f"The donor decides `{fixed[0]}`. Use `assemble` to choose it.")

    text_config = copy.deepcopy(donor_model.config.text_config)
    text_config.tie_word_embeddings = donor_model.lm_head.weight is donor_model.get_input_embeddings().weight
    fields = {
        "num_prefix_tokens": 0,
        "conv_feature_norm": True,  # Raw ConvNeXt features are large enough to swamp the donor's in a few steps.
        "image_token_id": donor_model.config.image_token_id,
        "source_models": {"donor": os.fspath(donor), "conv_tower": os.fspath(conv_tower)},
    }
    config = ViLaMRConfig(
        text_config=text_config, **(fields | donation.config_fields | conv.config_fields | config_options)
    )
    vit, language_model = donor_model.get_encoder("image"), donor_model.get_decoder()
    model = join_parts(config, vit, conv, language_model, donor_model.lm_head, donor_model.generation_config)
    _imitate_projector(model.model.connector, donation.projections)

    source = donor_processor.image_processor
    image_processor = ViLaMRImageProcessor(
        size={"height": config.image_size, "width": config.image_size},
        resample=source.resample,
        image_mean=source.image_mean,
        image_std=source.image_std,
        max_tiles=max_tiles,
        **donation.image_processor_fields,
    )
    return model, ViLaMRProcessor(
        image_processor,
        donor_processor.tokenizer,
        donor_processor.chat_template,
        image_seq_length=config.image_seq_length,
        image_token=donor_processor.image_token,
        **donation.processor_fields,
    )


@torch.no_grad()
def _imitate_projector(connector: ViLaMRConnector, projections: list[nn.Linear]) -> None:
    """A zero gate halves each tower. With the conv side zero and the ViT side doubled, the donor's features remain."""
    for name, parameter in connector.named_parameters():
        if name != "prefix":
            parameter.zero_()
    nn.init.eye_(connector.output_proj.weight)  # It stays so for a donor with a single projection.
    for source, target, scale in zip(projections, [connector.vision_proj, connector.output_proj], [2, 1], strict=False):
        for name, parameter in source.named_parameters():
            target.get_parameter(name).copy_(scale * parameter.float())
