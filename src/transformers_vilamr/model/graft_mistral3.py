"""Mistral 3 with a conv branch."""

from collections.abc import Iterator
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from transformers import Mistral3Config, Mistral3ForConditionalGeneration, Mistral3Model

from .grafting import GraftConfigMixin, GraftHeadMixin, GraftModelMixin


@strict
class ViLaMRMistral3Config(GraftConfigMixin, Mistral3Config):
    model_type = "vilamr_mistral3"

    @property
    def token_size(self) -> int:
        return self.vision_config.patch_size * self.spatial_merge_size


class ViLaMRMistral3Model(GraftModelMixin, Mistral3Model):
    config: ViLaMRMistral3Config

    def split_views(
        self, pixel_values: torch.Tensor, image_sizes: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Iterator[torch.Tensor]:
        # The images are padded to the largest one.
        for padded, (height, width) in zip(pixel_values, torch.as_tensor(image_sizes).tolist(), strict=True):
            yield padded[:, :height, :width]


class ViLaMRMistral3ForConditionalGeneration(GraftHeadMixin, Mistral3ForConditionalGeneration):
    config: ViLaMRMistral3Config
    base_model_class = ViLaMRMistral3Model
