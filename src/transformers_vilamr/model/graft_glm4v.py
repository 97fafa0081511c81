"""GLM-4V with a conv branch."""

from huggingface_hub.dataclasses import strict
from transformers import (
    Glm4vConfig,
    Glm4vForConditionalGeneration,
    Glm4vModel,
    Glm4vMoeConfig,
    Glm4vMoeForConditionalGeneration,
    Glm4vMoeModel,
)

from .grafting import GraftHeadMixin
from .patch_layouts import QwenLayoutConfigMixin, QwenLayoutModelMixin


@strict
class ViLaMRGlm4vConfig(QwenLayoutConfigMixin, Glm4vConfig):
    model_type = "vilamr_glm4v"


class ViLaMRGlm4vModel(QwenLayoutModelMixin, Glm4vModel):
    config: ViLaMRGlm4vConfig


class ViLaMRGlm4vForConditionalGeneration(GraftHeadMixin, Glm4vForConditionalGeneration):
    config: ViLaMRGlm4vConfig
    base_model_class = ViLaMRGlm4vModel


@strict
class ViLaMRGlm4vMoeConfig(QwenLayoutConfigMixin, Glm4vMoeConfig):
    model_type = "vilamr_glm4v_moe"


class ViLaMRGlm4vMoeModel(QwenLayoutModelMixin, Glm4vMoeModel):
    config: ViLaMRGlm4vMoeConfig


class ViLaMRGlm4vMoeForConditionalGeneration(GraftHeadMixin, Glm4vMoeForConditionalGeneration):
    config: ViLaMRGlm4vMoeConfig
    base_model_class = ViLaMRGlm4vMoeModel
