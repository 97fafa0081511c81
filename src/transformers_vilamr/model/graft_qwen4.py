"""Qwen4 with a conv branch."""

from huggingface_hub.dataclasses import strict
from transformers import (
    Qwen4Config,
    Qwen4ExpConfig,
    Qwen4ExpForConditionalGeneration,
    Qwen4ExpModel,
    Qwen4ForConditionalGeneration,
    Qwen4Model,
    Qwen4MoeConfig,
    Qwen4MoeForConditionalGeneration,
    Qwen4MoeModel,
)

from .grafting import GraftHeadMixin
from .patch_layouts import QwenLayoutConfigMixin, QwenLayoutModelMixin


@strict
class ViLaMRQwen4Config(QwenLayoutConfigMixin, Qwen4Config):
    model_type = "vilamr_qwen4"


class ViLaMRQwen4Model(QwenLayoutModelMixin, Qwen4Model):
    config: ViLaMRQwen4Config


class ViLaMRQwen4ForConditionalGeneration(GraftHeadMixin, Qwen4ForConditionalGeneration):
    config: ViLaMRQwen4Config
    base_model_class = ViLaMRQwen4Model


@strict
class ViLaMRQwen4MoeConfig(QwenLayoutConfigMixin, Qwen4MoeConfig):
    model_type = "vilamr_qwen4_moe"


class ViLaMRQwen4MoeModel(QwenLayoutModelMixin, Qwen4MoeModel):
    config: ViLaMRQwen4MoeConfig


class ViLaMRQwen4MoeForConditionalGeneration(GraftHeadMixin, Qwen4MoeForConditionalGeneration):
    config: ViLaMRQwen4MoeConfig
    base_model_class = ViLaMRQwen4MoeModel


@strict
class ViLaMRQwen4ExpConfig(QwenLayoutConfigMixin, Qwen4ExpConfig):
    model_type = "vilamr_qwen4_exp"


class ViLaMRQwen4ExpModel(QwenLayoutModelMixin, Qwen4ExpModel):
    config: ViLaMRQwen4ExpConfig


class ViLaMRQwen4ExpForConditionalGeneration(GraftHeadMixin, Qwen4ExpForConditionalGeneration):
    config: ViLaMRQwen4ExpConfig
    base_model_class = ViLaMRQwen4ExpModel
