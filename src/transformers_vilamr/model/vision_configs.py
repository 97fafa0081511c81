"""Configs of the ViTs that can be a vision tower."""

from transformers import AutoConfig, PreTrainedConfig

from .errors import InputError

# Per type of ViT, the settings that leave out weights which ViLaMR never uses.
_UNUSED_PARTS_OFF: dict[str, dict[str, bool]] = {
    "clip_vision_model": {},
    "siglip_vision_model": {"vision_use_head": False},
    "dinov2": {"use_mask_token": False},
}
# DINOv2 derives these from its depth.
_PER_LAYER_FIELDS = ("stage_names", "out_features", "out_indices", "_out_features", "_out_indices")


def cut_at_feature_layer(config: PreTrainedConfig, feature_layer: int) -> PreTrainedConfig:
    """The config of the same ViT, ending at the layer that gives `hidden_states[feature_layer]`."""
    if config.model_type not in _UNUSED_PARTS_OFF:
        raise InputError(f"The vision tower must be a CLIP, a SigLIP or a DINOv2, but it is a '{config.model_type}'.")
    depth = config.num_hidden_layers
    num_layers = feature_layer if feature_layer >= 0 else depth + 1 + feature_layer
    if not 1 <= num_layers <= depth:
        raise InputError(f"The ViT has {depth} layers, so `vision_feature_layer` cannot be {feature_layer}.")
    fields = {name: value for name, value in config.to_dict().items() if name not in _PER_LAYER_FIELDS}
    return AutoConfig.for_model(**fields | _UNUSED_PARTS_OFF[config.model_type] | {"num_hidden_layers": num_layers})
