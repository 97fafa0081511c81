"""Gemma 4 with a conv branch. Its unified form has no ViT, and its patches are as large as its tokens."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from transformers import (
    Gemma4Config,
    Gemma4ForConditionalGeneration,
    Gemma4Model,
    Gemma4UnifiedConfig,
    Gemma4UnifiedForConditionalGeneration,
    Gemma4UnifiedModel,
)

from .errors import InputError
from .grafting import GraftConfigMixin, GraftHeadMixin, GraftModelMixin
from .patch_layouts import join_patch_rows


class Gemma4LayoutConfigMixin(GraftConfigMixin):
    @property
    def token_size(self: Any) -> int:
        return self.vision_config.patch_size * self.vision_config.pooling_kernel_size

    @functools.cached_property
    def is_mm_prefix_lm(self: Any) -> bool:
        """vLLM asks whether an image's tokens attend to each other in every layer, and either answer may be wrong."""
        if self.text_config.use_bidirectional_attention == "vision":
            raise InputError(
                "In this Gemma 4 an image's tokens attend to each other only in the sliding layers, which vLLM's "
                "Transformers back end cannot do. Serve it with `vilamr serve`."
            )
        return False


class Gemma4LayoutModelMixin(GraftModelMixin):
    def split_views(
        self, pixel_values: torch.Tensor, image_position_ids: torch.Tensor, **kwargs: Any
    ) -> Iterator[torch.Tensor]:
        # A position is (x, y), and the padding has (-1, -1).
        for patches, (columns, rows) in zip(pixel_values, (image_position_ids.amax(dim=1) + 1).tolist(), strict=True):
            yield join_patch_rows(patches, rows, columns)


@strict
class ViLaMRGemma4Config(Gemma4LayoutConfigMixin, Gemma4Config):
    model_type = "vilamr_gemma4"


class ViLaMRGemma4Model(Gemma4LayoutModelMixin, Gemma4Model):
    config: ViLaMRGemma4Config


class ViLaMRGemma4ForConditionalGeneration(GraftHeadMixin, Gemma4ForConditionalGeneration):
    config: ViLaMRGemma4Config
    base_model_class = ViLaMRGemma4Model


@strict
class ViLaMRGemma4UnifiedConfig(Gemma4LayoutConfigMixin, Gemma4UnifiedConfig):
    model_type = "vilamr_gemma4_unified"


class ViLaMRGemma4UnifiedModel(Gemma4LayoutModelMixin, Gemma4UnifiedModel):
    config: ViLaMRGemma4UnifiedConfig


class ViLaMRGemma4UnifiedForConditionalGeneration(GraftHeadMixin, Gemma4UnifiedForConditionalGeneration):
    config: ViLaMRGemma4UnifiedConfig
    base_model_class = ViLaMRGemma4UnifiedModel
