"""Qwen2.5-VL with a conv branch."""

from huggingface_hub.dataclasses import strict
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration, Qwen2_5_VLModel

from .grafting import GraftHeadMixin
from .patch_layouts import QwenLayoutConfigMixin, QwenLayoutModelMixin


@strict
class ViLaMRQwen2_5_VLConfig(QwenLayoutConfigMixin, Qwen2_5_VLConfig):
    model_type = "vilamr_qwen2_5_vl"


class ViLaMRQwen2_5_VLModel(QwenLayoutModelMixin, Qwen2_5_VLModel):
    config: ViLaMRQwen2_5_VLConfig


class ViLaMRQwen2_5_VLForConditionalGeneration(GraftHeadMixin, Qwen2_5_VLForConditionalGeneration):
    config: ViLaMRQwen2_5_VLConfig
    base_model_class = ViLaMRQwen2_5_VLModel
