"""The gate between the two towers: inside GateMLP, the paper's connector, or alone after a donor's projector."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from .configuration_vilamr import ViLaMRConfig

# The default model's conv projection has 6,144 inputs, and its donor's tokens have a root mean square of about 5.
_REFERENCE_INPUTS_PER_TOKEN_RMS = 1200


class GatedMix(nn.Module):
    """Mixes two sets of tokens channel by channel. Without a gate, it takes their mean."""

    gate: nn.Linear | None

    def conv_share(self, vision: torch.Tensor, conv: torch.Tensor) -> torch.Tensor:
        if self.gate is None:
            return torch.full_like(conv, 0.5)
        return torch.sigmoid(self.gate(torch.cat([vision, conv], dim=-1)))

    def mix(self, vision: torch.Tensor, conv: torch.Tensor) -> torch.Tensor:
        conv_share = self.conv_share(vision, conv)
        return (1 - conv_share) * vision + conv_share * conv


class ViLaMRConnector(GatedMix):
    """Mixes the towers' features with a gate, channel by channel, and puts learned prefix tokens in front."""

    def __init__(self, config: ViLaMRConfig, vision_size: int, conv_size: int) -> None:
        super().__init__()
        hidden_size = config.get_text_config().hidden_size
        self.feature_sizes = [vision_size, conv_size]
        self.grid_size = config.grid_size
        self.merge_size = config.spatial_merge_size
        self.normalizes_conv = config.conv_feature_norm
        self.stack_size = config.conv_stack_size or 1

        self.vision_proj = nn.Linear(vision_size * self.merge_size**2, hidden_size)
        self.conv_proj = nn.Linear(conv_size * self.merge_size**2, hidden_size)
        self.gate = nn.Linear(2 * hidden_size, hidden_size) if config.use_gate else None
        self.prefix = (
            nn.Parameter(torch.empty(config.num_prefix_tokens, hidden_size)) if config.num_prefix_tokens else None
        )
        self.act = ACT2FN[config.connector_hidden_act]
        self.output_proj = nn.Linear(hidden_size, hidden_size)

    def merge_tokens(self, features: torch.Tensor) -> torch.Tensor:
        """(views, cells, channels) -> (views, cells / merge², channels * merge²)"""
        blocks = (self.grid_size // self.merge_size, self.merge_size)
        features = features.unflatten(1, blocks * 2).transpose(2, 3)  # (views, rows, columns, merge, merge, channels)
        return features.flatten(3).flatten(1, 2)

    def project(self, tower_features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(views, cells, ViT channels + conv channels) -> each tower's (views, tokens, hidden)"""
        # The connector stays in float32 inside a half-precision model.
        vision, conv = tower_features.to(self.output_proj.bias.dtype).split(self.feature_sizes, dim=-1)
        if self.normalizes_conv:
            # Standardise each channel over the view's cells. One channel of a ConvNeXt can be hundreds of times as
            # large as the others, so a norm across the channels would erase the rest.
            conv = F.layer_norm(conv.mT, [self.grid_size**2]).mT
            # Stacked cells are much alike, so the projection would otherwise grow that many times as fast.
            conv = conv / self.stack_size**2 if self.stack_size > 1 else conv
        return self.vision_proj(self.merge_tokens(vision)), self.conv_proj(self.merge_tokens(conv))

    def forward(self, tower_features: torch.Tensor) -> torch.Tensor:
        """(views, cells, ViT channels + conv channels) -> (views, prefix + tokens, hidden)"""
        mixed = self.mix(*self.project(tower_features))
        if self.prefix is not None:
            mixed = torch.cat([self.prefix.to(mixed).expand(len(mixed), -1, -1), mixed], dim=1)
        # A text-only batch has no views. On a GPU the activation may be a Hub kernel, which cannot launch on nothing.
        return self.output_proj(self.act(mixed) if len(mixed) else mixed)


class ViLaMRConvGate(GatedMix):
    """`2 * (1 - a) * donor + a * conv`. With zero weights `a` is a half, and the donor's tokens pass unchanged."""

    def __init__(self, config: Any, conv_size: int) -> None:
        super().__init__()
        hidden_size = config.get_text_config().hidden_size
        self.feature_sizes = [hidden_size, conv_size]
        self.conv_proj = nn.Linear(conv_size, hidden_size)
        self.gate = nn.Linear(2 * hidden_size, hidden_size) if config.use_gate else None

    def project(self, tower_features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(tokens, hidden + conv channels) -> each side's (tokens, hidden)"""
        donor, conv = tower_features.to(self.conv_proj.bias.dtype).split(self.feature_sizes, dim=-1)
        # Under Adam a projection's output grows with its number of inputs, and donors differ in their tokens' size.
        # This scale lets the conv side gain on any donor as it does on the default model, at the same learning rate.
        token_rms = donor.detach().square().mean(dim=-1, keepdim=True).sqrt()
        return 2 * donor, token_rms * (_REFERENCE_INPUTS_PER_TOKEN_RMS / conv.shape[-1]) * self.conv_proj(conv)

    def forward(self, tower_features: torch.Tensor) -> torch.Tensor:
        return self.mix(*self.project(tower_features))
