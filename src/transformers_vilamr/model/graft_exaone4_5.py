"""EXAONE 4.5 with a conv branch."""

from huggingface_hub.dataclasses import strict
from transformers import Exaone4_5_Config, Exaone4_5_ForConditionalGeneration, Exaone4_5_Model

from .grafting import GraftHeadMixin
from .patch_layouts import QwenLayoutConfigMixin, QwenLayoutModelMixin


@strict
class ViLaMRExaone4_5_Config(QwenLayoutConfigMixin, Exaone4_5_Config):
    model_type = "vilamr_exaone4_5"


class ViLaMRExaone4_5_Model(QwenLayoutModelMixin, Exaone4_5_Model):
    config: ViLaMRExaone4_5_Config


class ViLaMRExaone4_5_ForConditionalGeneration(GraftHeadMixin, Exaone4_5_ForConditionalGeneration):
    config: ViLaMRExaone4_5_Config
    base_model_class = ViLaMRExaone4_5_Model
