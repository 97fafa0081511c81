"""The two image encoders, each cut off at the layer whose features are used."""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, PreTrainedModel
from transformers import initialization as init

from .configuration_vilamr import ViLaMRConfig
from .errors import InputError


def build_vision_tower(config: ViLaMRConfig) -> PreTrainedModel:
    """A ViT whose `last_hidden_state` is the feature layer, and which has no unused weights."""
    tower = AutoModel.from_config(config.vision_config)
    if not config.vision_final_norm:
        final_norm = "post_layernorm" if hasattr(tower, "post_layernorm") else "layernorm"
        setattr(tower, final_norm, nn.Identity())
    return tower


def init_bare_conv_parameters(module: nn.Module) -> None:
    """Initialise timm's bare parameters, which Transformers leaves as raw memory when a checkpoint lacks them."""
    from timm.layers.grn import GlobalResponseNorm
    from timm.models.convnext import ConvNeXtBlock

    if isinstance(module, ConvNeXtBlock) and module.gamma is not None:
        init.constant_(module.gamma, 1e-6)
    elif isinstance(module, GlobalResponseNorm):
        init.zeros_(module.weight)
        init.zeros_(module.bias)


class ViLaMRConvTower(nn.Module):
    """The first stages of a timm ConvNeXt, under timm's own parameter names."""

    def __init__(self, config: ViLaMRConfig) -> None:
        import timm  # Slow to import, and not needed until a model is built.

        super().__init__()
        convnext = timm.create_model(config.conv_architecture, num_classes=0, **(config.conv_model_args or {}))
        if not isinstance(convnext, timm.models.ConvNeXt):
            raise InputError(f"The conv tower must be a timm ConvNeXt, and '{config.conv_architecture}' is not one.")
        self.stem = convnext.stem
        self.stages = convnext.stages[: config.conv_num_stages]

        last_stage = convnext.feature_info[config.conv_num_stages - 1]
        self.hidden_size = last_stage["num_chs"]
        self.grid_size = config.grid_size
        self.image_size = config.conv_image_size or config.grid_size * last_stage["reduction"]

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """(views, 3, side, side), as the ViT gets them -> (views, cells, channels)"""
        if pixel_values.shape[-1] != self.image_size:
            pixel_values = F.interpolate(pixel_values.float(), size=self.image_size, mode="bicubic")
        # Each block permutes to channels-last for its MLP, which is free when the memory is laid out so already.
        pixel_values = pixel_values.to(self.stem[0].weight.dtype, memory_format=torch.channels_last)
        features = self.stages(self.stem(pixel_values))
        if features.shape[-1] != self.grid_size:
            resampled = F.interpolate(features.float(), size=self.grid_size, mode="bilinear", antialias=True)
            features = resampled.to(features.dtype)
        return features.flatten(2).transpose(1, 2)
