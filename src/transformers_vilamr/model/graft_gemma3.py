"""Gemma 3 with a conv branch."""

import math

from huggingface_hub.dataclasses import strict
from transformers import Gemma3Config, Gemma3ForConditionalGeneration, Gemma3Model

from .grafting import GraftConfigMixin, GraftHeadMixin, GraftModelMixin


@strict
class ViLaMRGemma3Config(GraftConfigMixin, Gemma3Config):
    model_type = "vilamr_gemma3"
    # An image's tokens attend to each other. vLLM knows that of the donor only by its `model_type`.
    is_mm_prefix_lm = True

    @property
    def token_size(self) -> int:
        return self.vision_config.image_size // math.isqrt(self.mm_tokens_per_image)


class ViLaMRGemma3Model(GraftModelMixin, Gemma3Model):
    config: ViLaMRGemma3Config


class ViLaMRGemma3ForConditionalGeneration(GraftHeadMixin, Gemma3ForConditionalGeneration):
    config: ViLaMRGemma3Config
    base_model_class = ViLaMRGemma3Model
