"""Importing this module tells Transformers and PEFT about ViLaMR."""

import functools
from typing import Any

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from .model.configuration_vilamr import ViLaMRConfig
from .model.donors import DONOR_FAMILIES, GRAFT_PREFIX, SUBCLASSED_FAMILIES
from .model.image_processing_vilamr import ViLaMRImageProcessor
from .model.modeling_vilamr import ViLaMRForConditionalGeneration
from .model.processing_vilamr import ViLaMRProcessor

# The connector is among the targets because PEFT's defaults cannot name `modules_to_save`, and a graft's conv
# projection starts at zero: left frozen, the conv tower would never count.
DEFAULT_LORA_TARGETS = (
    r"(.*\.)?(language_model\..*\.(\w+_proj|c_attn|c_fc|fc[12]|fc_in|fc_out|dense\w*|query_key_value)"
    r"|connector\.(\w+_proj|gate))"
)

# Qwen4's indexer only selects tokens, so it gets no gradient.
GRAFT_LORA_TARGETS = (
    r"(.*\.)?((language|text)_model\.(?!.*indexer).*\.(\w+_proj|in_proj_\w+|w[123])|conv_gate\.(conv_proj|gate))"
)


@functools.cache
def graft_classes(model_type: str) -> tuple[type[PreTrainedConfig], type[PreTrainedModel]]:
    """The config class and the generating class of the graft with this `model_type`, such as "vilamr_qwen3_5"."""
    module = DONOR_FAMILIES[model_type.removeprefix(GRAFT_PREFIX)].load()
    heads = [value for value in vars(module).values() if hasattr(value, "base_model_class")]
    [head] = [head for head in heads if head.config_class.model_type == model_type]
    _register_model(head)
    return head.config_class, head


class _UnloadedGraftConfig(PreTrainedConfig):
    """Holds a graft's place in `AutoConfig`, so that a family's code is imported only when it is first used."""

    def __new__(cls, **fields: Any) -> Any:
        config_class, _ = graft_classes(cls.model_type)
        return config_class(**fields)


def _register_model(model_class: type[PreTrainedModel]) -> None:
    config_class = model_class.config_class
    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    for auto_class in (AutoModel, AutoModelForImageTextToText, AutoModelForMultimodalLM):
        auto_class.register(config_class, model_class)


def _register_with_peft(model_type: str, lora_targets: str) -> None:
    TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[model_type] = lora_targets
    # PEFT saves DoRA's magnitudes without their `.weight`, and `load_adapter` would find no place for them.
    dora_magnitudes = WeightRenaming(r"(lora_magnitude_vector\.[^.]+)$", r"\1.weight")
    register_checkpoint_conversion_mapping(model_type, [dora_magnitudes], overwrite=True)


_register_model(ViLaMRForConditionalGeneration)
AutoImageProcessor.register(ViLaMRConfig, image_processor_classes={"torchvision": ViLaMRImageProcessor})
AutoProcessor.register(ViLaMRConfig, ViLaMRProcessor)
_register_with_peft(ViLaMRConfig.model_type, DEFAULT_LORA_TARGETS)
for graft_type in (GRAFT_PREFIX + donor_type for family in SUBCLASSED_FAMILIES for donor_type in family.model_types):
    AutoConfig.register(graft_type, type("UnloadedGraftConfig", (_UnloadedGraftConfig,), {"model_type": graft_type}))
    _register_with_peft(graft_type, GRAFT_LORA_TARGETS)
