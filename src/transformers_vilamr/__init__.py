"""ViLaMR and Chain-of-Description for Transformers. Importing this package registers the Auto classes."""

import importlib
from typing import TYPE_CHECKING, Any

from .model.configuration_vilamr import ViLaMRConfig
from .model.image_processing_vilamr import ViLaMRImageProcessor
from .model.modeling_vilamr import ViLaMRForConditionalGeneration, ViLaMRModel
from .model.processing_vilamr import ViLaMRProcessor
from .model.registration import register

if TYPE_CHECKING:
    from .building.assemble import assemble
    from .building.graft import graft
    from .building.merge import merge
    from .data.answers import extract_choice
    from .data.loading import load_examples
    from .data.prompts import Prompts
    from .generation.api import describe, generate
    from .generation.endpoint import Endpoint, EndpointError, EndpointFatalError, EndpointRowError
    from .generation.strategies import Reply
    from .training.configuration import ViLaMRTrainingConfig
    from .training.curriculum import CurriculumSampler
    from .training.trainer import ViLaMRTrainer

__all__ = [
    "CurriculumSampler",
    "Endpoint",
    "EndpointError",
    "EndpointFatalError",
    "EndpointRowError",
    "Prompts",
    "Reply",
    "ViLaMRConfig",
    "ViLaMRForConditionalGeneration",
    "ViLaMRImageProcessor",
    "ViLaMRModel",
    "ViLaMRProcessor",
    "ViLaMRTrainer",
    "ViLaMRTrainingConfig",
    "assemble",
    "describe",
    "extract_choice",
    "generate",
    "graft",
    "load_examples",
    "merge",
]

# Imported on first use, so that loading a model does not pay for trl, datasets and openai.
_LAZY_NAMES = {
    "CurriculumSampler": ".training.curriculum",
    "Endpoint": ".generation.endpoint",
    "EndpointError": ".generation.endpoint",
    "EndpointFatalError": ".generation.endpoint",
    "EndpointRowError": ".generation.endpoint",
    "Prompts": ".data.prompts",
    "Reply": ".generation.strategies",
    "ViLaMRTrainer": ".training.trainer",
    "ViLaMRTrainingConfig": ".training.configuration",
    "assemble": ".building.assemble",
    "describe": ".generation.api",
    "extract_choice": ".data.answers",
    "generate": ".generation.api",
    "graft": ".building.graft",
    "load_examples": ".data.loading",
    "merge": ".building.merge",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_NAMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register()
