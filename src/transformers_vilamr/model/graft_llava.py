"""LLaVA-1.5, rebuilt in the paper's form."""

from transformers import PreTrainedModel, ProcessorMixin

from .donors import Donation
from .errors import InputError
from .vision_configs import cut_at_feature_layer


def describe_donor(donor: PreTrainedModel, processor: ProcessorMixin) -> Donation:
    config, projector = donor.config, donor.model.multi_modal_projector
    design = (config.vision_config.model_type, config.vision_feature_select_strategy, type(config.vision_feature_layer))
    if design != ("clip_vision_model", "default", int):
        raise InputError(
            "Only LLaVA-1.5's design can be grafted: one layer of a CLIP, without its class token. "
            "Use `assemble` to join this model's parts."
        )
    vision_config = cut_at_feature_layer(config.vision_config, config.vision_feature_layer)
    return Donation(
        projections=[projector.linear_1, projector.linear_2],
        config_fields={"vision_config": vision_config, "connector_hidden_act": config.projector_hidden_act},
        image_processor_fields={"fit": "pad" if processor.image_processor.do_pad else "crop"},
    )
