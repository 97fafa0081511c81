"""InternVL with a conv branch."""

from huggingface_hub.dataclasses import strict
from transformers import InternVLConfig, InternVLForConditionalGeneration, InternVLModel

from .grafting import GraftConfigMixin, GraftHeadMixin, GraftModelMixin


@strict
class ViLaMRInternVLConfig(GraftConfigMixin, InternVLConfig):
    model_type = "vilamr_internvl"

    @property
    def token_size(self) -> int:
        return round(self.vision_config.patch_size[0] / self.downsample_ratio)


class ViLaMRInternVLModel(GraftModelMixin, InternVLModel):
    config: ViLaMRInternVLConfig


class ViLaMRInternVLForConditionalGeneration(GraftHeadMixin, InternVLForConditionalGeneration):
    config: ViLaMRInternVLConfig
    base_model_class = ViLaMRInternVLModel
