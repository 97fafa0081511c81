"""What each supported VLM gives to a graft."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel, ProcessorMixin, SiglipVisionConfig

from ..errors import InputError
from ..model.vision_configs import cut_at_feature_layer


@dataclasses.dataclass
class Donation:
    vision_tower: PreTrainedModel
    language_model: PreTrainedModel
    first_projection: nn.Linear
    last_projection: nn.Linear | None
    config_fields: dict[str, Any]
    image_processor_fields: dict[str, Any]
    processor_fields: dict[str, Any]


def _from_smolvlm(donor: PreTrainedModel, processor: ProcessorMixin) -> Donation:
    vit = donor.config.vision_config
    shared_fields = (
        *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
        *("image_size", "patch_size", "hidden_act", "layer_norm_eps"),
    )
    wrapper = processor.fake_image_token
    return Donation(
        vision_tower=donor.model.vision_model,
        language_model=donor.model.text_model,
        first_projection=donor.model.connector.modality_projection.proj,
        last_projection=None,
        config_fields={
            # On whole squares, SmolVLM's encoder is a SigLIP.
            "vision_config": SiglipVisionConfig(
                **{name: getattr(vit, name) for name in shared_fields}, vision_use_head=False
            ),
            "vision_final_norm": True,
            "spatial_merge_size": donor.config.scale_factor,
            "connector_hidden_act": "linear",
        },
        image_processor_fields={"fit": "stretch", "prescale_edge": processor.image_processor.size.longest_edge},
        processor_fields={
            "view_format": f"{wrapper}<global-img>{{tokens}}{wrapper}",
            "tile_format": f"{wrapper}<row_{{row}}_col_{{column}}>{{tokens}}",
        },
    )


def _from_llava(donor: PreTrainedModel, processor: ProcessorMixin) -> Donation:
    config, projector = donor.config, donor.model.multi_modal_projector
    is_clip = config.vision_config.model_type == "clip_vision_model"
    if not (
        is_clip and config.vision_feature_select_strategy == "default" and type(config.vision_feature_layer) is int
    ):
        raise InputError(
            "Only LLaVA-1.5's design can be grafted: one layer of a CLIP, without its class token. "
            "Use `assemble` to join this model's parts."
        )
    return Donation(
        vision_tower=donor.model.vision_tower,
        language_model=donor.model.language_model,
        first_projection=projector.linear_1,
        last_projection=projector.linear_2,
        config_fields={
            "vision_config": cut_at_feature_layer(config.vision_config, config.vision_feature_layer),
            "connector_hidden_act": config.projector_hidden_act,
        },
        image_processor_fields={"fit": "pad" if processor.image_processor.do_pad else "crop"},
        processor_fields={},
    )


# By `model_type`.
DONORS: dict[str, Callable[[PreTrainedModel, ProcessorMixin], Donation]] = {
    "idefics3": _from_smolvlm,
    "llava": _from_llava,
}
