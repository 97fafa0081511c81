"""Importing this module tells Transformers and PEFT about ViLaMR."""

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoProcessor,
)
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from .model.configuration_vilamr import ViLaMRConfig
from .model.image_processing_vilamr import ViLaMRImageProcessor
from .model.modeling_vilamr import ViLaMRForConditionalGeneration
from .model.processing_vilamr import ViLaMRProcessor

# The connector is among the targets because PEFT's defaults cannot name `modules_to_save`, and a graft's conv
# projection starts at zero: left frozen, the conv tower would never count.
DEFAULT_LORA_TARGETS = (
    r"(.*\.)?(language_model\..*\.(\w+_proj|c_attn|c_fc|fc[12]|fc_in|fc_out|dense\w*|query_key_value)"
    r"|connector\.(\w+_proj|gate))"
)

AutoConfig.register(ViLaMRConfig.model_type, ViLaMRConfig)
for auto_class in (AutoModel, AutoModelForImageTextToText, AutoModelForMultimodalLM):
    auto_class.register(ViLaMRConfig, ViLaMRForConditionalGeneration)
AutoImageProcessor.register(ViLaMRConfig, image_processor_classes={"torchvision": ViLaMRImageProcessor})
AutoProcessor.register(ViLaMRConfig, ViLaMRProcessor)
TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[ViLaMRConfig.model_type] = DEFAULT_LORA_TARGETS
# PEFT saves DoRA's magnitudes without their `.weight`, and `load_adapter` would find no place for them.
dora_magnitudes = WeightRenaming(r"(lora_magnitude_vector\.[^.]+)$", r"\1.weight")
register_checkpoint_conversion_mapping(ViLaMRConfig.model_type, [dora_magnitudes], overwrite=True)
