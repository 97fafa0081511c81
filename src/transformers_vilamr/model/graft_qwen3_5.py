"""Qwen3.5 with a conv branch."""

from huggingface_hub.dataclasses import strict
from transformers import (
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5Model,
    Qwen3_5MoeConfig,
    Qwen3_5MoeForConditionalGeneration,
    Qwen3_5MoeModel,
)

from .grafting import GraftHeadMixin
from .patch_layouts import QwenLayoutConfigMixin, QwenLayoutModelMixin


@strict
class ViLaMRQwen3_5Config(QwenLayoutConfigMixin, Qwen3_5Config):
    model_type = "vilamr_qwen3_5"


class ViLaMRQwen3_5Model(QwenLayoutModelMixin, Qwen3_5Model):
    config: ViLaMRQwen3_5Config


class ViLaMRQwen3_5ForConditionalGeneration(GraftHeadMixin, Qwen3_5ForConditionalGeneration):
    config: ViLaMRQwen3_5Config
    base_model_class = ViLaMRQwen3_5Model


@strict
class ViLaMRQwen3_5MoeConfig(QwenLayoutConfigMixin, Qwen3_5MoeConfig):
    model_type = "vilamr_qwen3_5_moe"


class ViLaMRQwen3_5MoeModel(QwenLayoutModelMixin, Qwen3_5MoeModel):
    config: ViLaMRQwen3_5MoeConfig


class ViLaMRQwen3_5MoeForConditionalGeneration(GraftHeadMixin, Qwen3_5MoeForConditionalGeneration):
    config: ViLaMRQwen3_5MoeConfig
    base_model_class = ViLaMRQwen3_5MoeModel
