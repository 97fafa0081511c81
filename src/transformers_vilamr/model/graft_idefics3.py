"""SmolVLM, rebuilt in the paper's form."""

from typing import Any

from transformers import PreTrainedModel, ProcessorMixin, SiglipVisionConfig

from .donors import Donation

_VIT_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size")


def describe_donor(donor: PreTrainedModel, processor: ProcessorMixin) -> Donation:
    vit = donor.config.vision_config
    vit_fields = {name: getattr(vit, name) for name in (*_VIT_SIZES, "patch_size", "hidden_act", "layer_norm_eps")}
    return Donation(
        projections=[donor.model.connector.modality_projection.proj],
        config_fields={
            # On square images without padding, SmolVLM's encoder computes what a SigLIP does.
            "vision_config": SiglipVisionConfig(**vit_fields, vision_use_head=False),
            "vision_final_norm": True,
            "spatial_merge_size": donor.config.scale_factor,
            "connector_hidden_act": "linear",
        },
        **describe_processor(processor),
    )


def describe_processor(processor: ProcessorMixin) -> dict[str, Any]:
    """The fields of a `Donation` that need no weights."""
    wrapper = processor.fake_image_token
    return {
        "image_processor_fields": {"fit": "stretch", "prescale_edge": processor.image_processor.size.longest_edge},
        "processor_fields": {
            "view_format": f"{wrapper}<global-img>{{tokens}}{wrapper}",
            "tile_format": f"{wrapper}<row_{{row}}_col_{{column}}>{{tokens}}",
        },
    }
