"""ViLaMR and Chain-of-Description for Transformers. Importing this package registers the Auto classes."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .building.assemble import assemble
    from .building.graft import graft
    from .building.merge import merge
    from .curation.api import curate
    from .curation.prompts import CurationPrompts
    from .curation.summary import CurationSummary
    from .data.answers import extract_choice
    from .data.benchmarks import load_benchmark
    from .data.checking import check_examples
    from .data.loading import load_examples
    from .data.prompts import Prompts
    from .data.sources import load_source, mix_sources
    from .data.splitting import save_splits, split_examples
    from .evaluation.api import evaluate, score
    from .evaluation.comparison import compare
    from .evaluation.judge import Judge
    from .evaluation.report import write_report
    from .evaluation.results import Comparison, ScoredRun
    from .generation.api import describe, generate
    from .generation.endpoint import Endpoint, EndpointError, EndpointFatalError, EndpointRowError
    from .generation.strategies import Reply
    from .model.configuration_vilamr import ViLaMRConfig
    from .model.image_processing_vilamr import ViLaMRImageProcessor
    from .model.modeling_vilamr import ViLaMRForConditionalGeneration, ViLaMRModel
    from .model.processing_vilamr import ViLaMRProcessor
    from .training.configuration import ViLaMRTrainingConfig
    from .training.curriculum import CurriculumSampler
    from .training.trainer import ViLaMRTrainer

__all__ = [
    "Comparison",
    "CurationPrompts",
    "CurationSummary",
    "CurriculumSampler",
    "Endpoint",
    "EndpointError",
    "EndpointFatalError",
    "EndpointRowError",
    "Judge",
    "Prompts",
    "Reply",
    "ScoredRun",
    "ViLaMRConfig",
    "ViLaMRForConditionalGeneration",
    "ViLaMRImageProcessor",
    "ViLaMRModel",
    "ViLaMRProcessor",
    "ViLaMRTrainer",
    "ViLaMRTrainingConfig",
    "assemble",
    "check_examples",
    "compare",
    "curate",
    "describe",
    "evaluate",
    "extract_choice",
    "generate",
    "graft",
    "load_benchmark",
    "load_examples",
    "load_source",
    "merge",
    "mix_sources",
    "save_splits",
    "score",
    "split_examples",
    "write_report",
]

# Imported on first use, so that loading a model does not pay for trl, datasets and openai.
_LAZY_NAMES = {
    "Comparison": ".evaluation.results",
    "CurationPrompts": ".curation.prompts",
    "CurationSummary": ".curation.summary",
    "CurriculumSampler": ".training.curriculum",
    "Endpoint": ".generation.endpoint",
    "EndpointError": ".generation.endpoint",
    "EndpointFatalError": ".generation.endpoint",
    "EndpointRowError": ".generation.endpoint",
    "Judge": ".evaluation.judge",
    "Prompts": ".data.prompts",
    "Reply": ".generation.strategies",
    "ScoredRun": ".evaluation.results",
    "ViLaMRConfig": ".model.configuration_vilamr",
    "ViLaMRForConditionalGeneration": ".model.modeling_vilamr",
    "ViLaMRImageProcessor": ".model.image_processing_vilamr",
    "ViLaMRModel": ".model.modeling_vilamr",
    "ViLaMRProcessor": ".model.processing_vilamr",
    "ViLaMRTrainer": ".training.trainer",
    "ViLaMRTrainingConfig": ".training.configuration",
    "assemble": ".building.assemble",
    "check_examples": ".data.checking",
    "compare": ".evaluation.comparison",
    "curate": ".curation.api",
    "describe": ".generation.api",
    "evaluate": ".evaluation.api",
    "extract_choice": ".data.answers",
    "generate": ".generation.api",
    "graft": ".building.graft",
    "load_benchmark": ".data.benchmarks",
    "load_examples": ".data.loading",
    "load_source": ".data.sources",
    "merge": ".building.merge",
    "mix_sources": ".data.sources",
    "save_splits": ".data.splitting",
    "score": ".evaluation.api",
    "split_examples": ".data.splitting",
    "write_report": ".evaluation.report",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_NAMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Registering takes seconds, for torch. The `vilamr` command leaves it until it loads a model, and often it loads none.
if not sys.argv or Path(sys.argv[0]).name not in ("vilamr", "vilamr.exe"):
    importlib.import_module(".model", __name__)
