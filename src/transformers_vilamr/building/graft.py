"""A ViLaMR that starts out computing exactly what a trained VLM computes."""

import copy
import dataclasses
import os
from typing import Any, cast

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)

from ..checkpoints.loading import Name, load_complete, load_processor, loading
from ..constants import DEFAULT_CONV_TOWER, DEFAULT_DONOR
from ..errors import InputError
from ..model.configuration_vilamr import ConvBranchConfigMixin, ViLaMRConfig
from ..model.connector import ViLaMRConnector, ViLaMRConvGate
from ..model.donors import DONOR_FAMILIES, GRAFT_PREFIX, SUBCLASSED_FAMILIES
from ..model.graft_idefics3 import describe_processor
from ..model.image_processing_vilamr import ViLaMRImageProcessor
from ..model.processing_vilamr import ViLaMRProcessor
from ..registration import graft_classes
from ..runtime.devices import default_device, default_dtype, device_for
from .parts import ConvTower, check_config_options, conv_scale, join_parts, load_conv_tower, model_with_weights


def graft(
    donor: Name = DEFAULT_DONOR,
    conv_tower: Name = DEFAULT_CONV_TOWER,
    *,
    max_tiles: int = 1,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    **config_options: Any,
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """
    Add a conv tower and a gate to a trained VLM without changing its outputs, so that it needs no Stage I.

    Args:
        donor: Hub id or folder of a model of any family in docs/models.md, such as Qwen3.5, Gemma 4 or SmolVLM.
        conv_tower: Hub id or folder of a timm ConvNeXt.
        max_tiles: With 4 or more, a graft of SmolVLM or LLaVA-1.5 also cuts images into at most this many tiles.
            The other families keep their donor's processor, with its own settings.
        dtype: Defaults to the donor's, unless that is slow on this machine.
        device: Defaults to the GPU, if there is one with room for the model and the script runs as one process.
        config_options: Fields of `ViLaMRConfig`. With `num_prefix_tokens`, the outputs are no longer the donor's.
    """
    check_config_options(config_options)
    with loading(donor):
        donor_config = AutoConfig.from_pretrained(donor, trust_remote_code=False)
    _check_can_be_grafted(donor, donor_config)
    is_subclassed = DONOR_FAMILIES[donor_config.model_type] in SUBCLASSED_FAMILIES
    if is_subclassed:
        config_options = _subclass_options(config_options | {"max_tiles": max_tiles})
    sources = {"donor": os.fspath(donor), "conv_tower": os.fspath(conv_tower)}
    config_options.setdefault("source_models", sources)

    conv = load_conv_tower(conv_tower)
    processor = load_processor(donor)
    dtype = dtype or default_dtype(default_device(), lambda: donor_config)
    # The donor's files are only mapped. Its weights go to the device as the graft takes them over.
    model = load_complete(AutoModelForImageTextToText, donor, dtype=dtype)
    device = device_for(model, conv.model) if device is None else device
    if is_subclassed:
        return _graft_by_subclass(model, processor, conv, config_options, device), processor
    return _graft_in_paper_form(model, processor, conv, max_tiles, config_options, device)


def _check_can_be_grafted(name: Name, config: PreTrainedConfig) -> None:
    if isinstance(config, ConvBranchConfigMixin):
        raise InputError(f"'{name}' has a conv tower already. Use it as it is, or graft its donor.")
    if config.model_type not in DONOR_FAMILIES:
        known = ", ".join(dict.fromkeys(family.name for family in DONOR_FAMILIES.values()))
        raise InputError(
            f"'{name}' is a '{config.model_type}' model, which cannot be grafted. These can: {known}. "
            "`vilamr train` tunes any other vision-language model as it is."
        )
    if config.vision_config is None:
        raise InputError(f"'{name}' has no image encoder. Graft a model of its family that takes images.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"'{name}' is quantised. Graft its unquantised form, save that, and quantise it on loading.")


def _subclass_options(options: dict[str, Any]) -> dict[str, Any]:
    """Only the conv branch can be chosen. Settings of the paper's form pass if they ask for what happens anyway."""
    allowed = {field.name for field in dataclasses.fields(ConvBranchConfigMixin)}
    implied = {"max_tiles": 1, "num_prefix_tokens": 0, "conv_feature_norm": True}
    for name, value in options.items():
        if name not in allowed and value != implied.get(name):
            raise InputError(
                f"`{name}` applies only to grafts of SmolVLM and LLaVA-1.5. This family keeps its own image tokens, "
                "and its image processor's settings decide the resolution for both towers."
            )
    return {name: value for name, value in options.items() if name in allowed}


def _graft_by_subclass(
    donor: PreTrainedModel,
    processor: ProcessorMixin,
    conv: ConvTower,
    options: dict[str, Any],
    device: torch.device | str,
) -> PreTrainedModel:
    config_class, model_class = graft_classes(GRAFT_PREFIX + donor.config.model_type)
    source = processor.image_processor
    statistics = (source.image_mean, source.image_std) if source.do_normalize else (0, 1)
    inherited = {name: value for name, value in donor.config.to_dict().items() if name != "model_type"}
    config = config_class(**inherited | conv.config_fields(*statistics) | options)
    config.architectures = [model_class.__name__]
    config.conv_stack_size = conv.stack_size(config, config.token_size)

    gate = ViLaMRConvGate(config, conv.hidden_size(config)).state_dict(prefix="model.conv_gate.")
    weights = donor.state_dict() | conv.model.state_dict(prefix="model.conv_tower.")
    weights |= {key: value.zero_() for key, value in gate.items()}
    model = model_with_weights(model_class, config, weights, donor.dtype, device)
    model.generation_config = donor.generation_config
    return model


def _graft_in_paper_form(
    donor_model: PreTrainedModel,
    donor_processor: ProcessorMixin,
    conv: ConvTower,
    max_tiles: int,
    config_options: dict[str, Any],
    device: torch.device | str,
) -> tuple[PreTrainedModel, ViLaMRProcessor]:
    donation = DONOR_FAMILIES[donor_model.config.model_type].load().describe_donor(donor_model, donor_processor)
    if fixed := sorted(config_options.keys() & {"spatial_merge_size", "image_size", *donation.config_fields}):
        raise InputError(f"The donor decides `{fixed[0]}`. Use `assemble` to choose it.")

    text_config = copy.deepcopy(donor_model.config.text_config)
    text_config.tie_word_embeddings = donor_model.lm_head.weight is donor_model.get_input_embeddings().weight
    fields = {
        "num_prefix_tokens": 0,
        "conv_feature_norm": True,  # Raw ConvNeXt features are large enough to swamp the donor's in a few steps.
        "image_token_id": donor_model.config.image_token_id,
    }
    source = donor_processor.image_processor
    fields |= donation.config_fields | conv.config_fields(source.image_mean, source.image_std)
    config = ViLaMRConfig(text_config=text_config, **(fields | config_options))
    image_fields = donation.image_processor_fields | {"max_tiles": max_tiles, "conv_scale": conv_scale(config)}
    sizes = cast(int, config.image_size), config.image_seq_length
    processor = _paper_form_processor(donor_processor, *sizes, image_fields, donation.processor_fields)
    vit, language_model = donor_model.get_encoder("image"), donor_model.get_decoder()
    model = join_parts(config, vit, conv, language_model, donor_model.lm_head, donor_model.generation_config, device)
    _imitate_projector(model.model.connector, donation.projections)
    return model, processor


def smolvlm_graft_processor(donor_processor: ProcessorMixin) -> ViLaMRProcessor:
    """The processor that `graft` makes for a SmolVLM, without loading any weights."""
    sizes = donor_processor.image_processor.max_image_size["longest_edge"], donor_processor.image_seq_len
    return _paper_form_processor(donor_processor, *sizes, **describe_processor(donor_processor))


def _paper_form_processor(
    donor_processor: ProcessorMixin,
    image_size: int,
    image_seq_length: int,
    image_processor_fields: dict[str, Any],
    processor_fields: dict[str, Any],
) -> ViLaMRProcessor:
    source = donor_processor.image_processor
    image_processor = ViLaMRImageProcessor(
        size={"height": image_size, "width": image_size},
        resample=source.resample,
        image_mean=source.image_mean,
        image_std=source.image_std,
        **image_processor_fields,
    )
    return ViLaMRProcessor(
        image_processor,
        donor_processor.tokenizer,
        donor_processor.chat_template,
        image_seq_length=image_seq_length,
        image_token=donor_processor.image_token,
        **processor_fields,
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
