"""SmolVLM2 with a conv branch."""

from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration, SmolVLMModel

from .grafting import GraftConfigMixin, GraftHeadMixin, GraftModelMixin


@strict
class ViLaMRSmolVLMConfig(GraftConfigMixin, SmolVLMConfig):
    model_type = "vilamr_smolvlm"

    @property
    def token_size(self) -> int:
        return self.vision_config.patch_size * self.scale_factor


class ViLaMRSmolVLMModel(GraftModelMixin, SmolVLMModel):
    config: ViLaMRSmolVLMConfig

    def split_views(self, pixel_values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        views = pixel_values.flatten(0, 1)
        # Rows with fewer views are padded with zeros. Like the donor, keep the first view if all of them are.
        is_real = views.flatten(1).any(dim=1)
        is_real[0] |= ~is_real.any()
        return views[is_real]


class ViLaMRSmolVLMForConditionalGeneration(GraftHeadMixin, SmolVLMForConditionalGeneration):
    config: ViLaMRSmolVLMConfig
    base_model_class = ViLaMRSmolVLMModel
