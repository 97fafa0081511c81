"""LFM2-VL with a conv branch."""

from collections.abc import Iterator
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from transformers import Lfm2VlConfig, Lfm2VlForConditionalGeneration, Lfm2VlModel

from .grafting import GraftConfigMixin, GraftHeadMixin, GraftModelMixin
from .patch_layouts import join_patch_rows


@strict
class ViLaMRLfm2VlConfig(GraftConfigMixin, Lfm2VlConfig):
    model_type = "vilamr_lfm2_vl"

    @property
    def token_size(self) -> int:
        return self.vision_config.patch_size * self.downsample_factor


class ViLaMRLfm2VlModel(GraftModelMixin, Lfm2VlModel):
    config: ViLaMRLfm2VlConfig

    def split_views(
        self, pixel_values: torch.Tensor, spatial_shapes: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Iterator[torch.Tensor]:
        for patches, (rows, columns) in zip(pixel_values, spatial_shapes.tolist(), strict=True):
            yield join_patch_rows(patches, rows, columns)


class ViLaMRLfm2VlForConditionalGeneration(GraftHeadMixin, Lfm2VlForConditionalGeneration):
    config: ViLaMRLfm2VlConfig
    base_model_class = ViLaMRLfm2VlModel
