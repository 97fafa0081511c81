"""Qwen3-VL with a conv branch. Its DeepStack features reach the decoder unchanged."""

from huggingface_hub.dataclasses import strict
from transformers import (
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLModel,
    Qwen3VLMoeConfig,
    Qwen3VLMoeForConditionalGeneration,
    Qwen3VLMoeModel,
)

from .grafting import GraftHeadMixin
from .patch_layouts import QwenLayoutConfigMixin, QwenLayoutModelMixin


@strict
class ViLaMRQwen3VLConfig(QwenLayoutConfigMixin, Qwen3VLConfig):
    model_type = "vilamr_qwen3_vl"


class ViLaMRQwen3VLModel(QwenLayoutModelMixin, Qwen3VLModel):
    config: ViLaMRQwen3VLConfig


class ViLaMRQwen3VLForConditionalGeneration(GraftHeadMixin, Qwen3VLForConditionalGeneration):
    config: ViLaMRQwen3VLConfig
    base_model_class = ViLaMRQwen3VLModel


@strict
class ViLaMRQwen3VLMoeConfig(QwenLayoutConfigMixin, Qwen3VLMoeConfig):
    model_type = "vilamr_qwen3_vl_moe"


class ViLaMRQwen3VLMoeModel(QwenLayoutModelMixin, Qwen3VLMoeModel):
    config: ViLaMRQwen3VLMoeConfig


class ViLaMRQwen3VLMoeForConditionalGeneration(GraftHeadMixin, Qwen3VLMoeForConditionalGeneration):
    config: ViLaMRQwen3VLMoeConfig
    base_model_class = ViLaMRQwen3VLMoeModel
