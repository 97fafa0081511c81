"""The two image encoders, each cut off at the layer whose features are used."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, PreTrainedModel
from transformers import initialization as init

from .configuration_vilamr import PIXEL_STATISTICS, ViLaMRConfig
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

    def __init__(self, config: Any) -> None:
        import timm  # Slow to import, and not needed until a model is built.

        super().__init__()
        convnext = timm.create_model(config.conv_architecture, num_classes=0, **(config.conv_model_args or {}))
        if not isinstance(convnext, timm.models.ConvNeXt):
            raise InputError(f"The conv tower must be a timm ConvNeXt, and '{config.conv_architecture}' is not one.")
        self.stem = convnext.stem
        self.stages = convnext.stages[: config.conv_num_stages]

        last_stage = convnext.feature_info[config.conv_num_stages - 1]
        self.stride = last_stage["reduction"]
        self.stack_size = config.conv_stack_size or 1
        self.hidden_size = last_stage["num_chs"] * self.stack_size**2
        self.image_size = getattr(config, "conv_image_size", None)
        self.statistics = [getattr(config, name) for name in PIXEL_STATISTICS if config.conv_mean]

    def forward(self, pixel_values: torch.Tensor, grid_shape: tuple[int, int]) -> torch.Tensor:
        """(views, 3, height, width), normalised as for the ViT -> (views, rows * columns of the grid, channels)"""
        cells = tuple(side * self.stack_size for side in grid_shape)
        size = (self.image_size,) * 2 if self.image_size else tuple(side * self.stride for side in cells)
        if pixel_values.shape[-2:] != size:
            # A model without its own statistics was trained without antialiasing too.
            antialias = bool(self.statistics) and pixel_values.shape[-1] > size[-1]
            pixel_values = F.interpolate(pixel_values.float(), size=size, mode="bicubic", antialias=antialias)
        if self.statistics:
            mean, std, conv_mean, conv_std = torch.tensor(self.statistics, device=pixel_values.device)[..., None, None]
            pixel_values = torch.addcmul((mean - conv_mean) / conv_std, pixel_values.float(), std / conv_std)
        # Each block permutes to channels-last for its MLP, which is free when the memory is laid out so already.
        pixel_values = pixel_values.to(self.stem[0].weight.dtype, memory_format=torch.channels_last)
        features = self.stages(self.stem(pixel_values))
        if features.shape[-2:] != cells:
            features = F.interpolate(features.float(), size=cells, mode="bilinear", antialias=True).to(features.dtype)
        if self.stack_size > 1:  # An average would dilute a detail that fills one cell.
            features = F.pixel_unshuffle(features, self.stack_size)
        return features.flatten(2).transpose(1, 2)
