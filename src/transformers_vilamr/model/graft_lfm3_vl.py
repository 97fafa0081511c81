"""LFM3-VL with a conv branch."""

from huggingface_hub.dataclasses import strict
from transformers import Lfm3VlConfig, Lfm3VlForConditionalGeneration, Lfm3VlModel

from .grafting import GraftHeadMixin
from .patch_layouts import QwenLayoutConfigMixin, QwenLayoutModelMixin


@strict
class ViLaMRLfm3VlConfig(QwenLayoutConfigMixin, Lfm3VlConfig):
    model_type = "vilamr_lfm3_vl"


class ViLaMRLfm3VlModel(QwenLayoutModelMixin, Lfm3VlModel):
    config: ViLaMRLfm3VlConfig


class ViLaMRLfm3VlForConditionalGeneration(GraftHeadMixin, Lfm3VlForConditionalGeneration):
    config: ViLaMRLfm3VlConfig
    base_model_class = ViLaMRLfm3VlModel
