"""ViLaMR and Chain-of-Description for Transformers. Importing this package registers the Auto classes."""

from . import registration  # noqa: F401

# Lazy, so that loading a model does not pay for trl, datasets and openai.
lazy from .building.assemble import assemble
lazy from .building.graft import graft
lazy from .chat.answers import extract_choice
lazy from .chat.prompts import Prompts
lazy from .checkpoints.exporting import export
lazy from .checkpoints.merging import merge
lazy from .curation.api import curate
lazy from .curation.prompts import CurationPrompts
lazy from .curation.summary import CurationSummary
lazy from .data.benchmarks import load_benchmark
lazy from .data.checking import check_examples
lazy from .data.loading import load_examples
lazy from .data.sources import load_source, mix_sources
lazy from .data.splitting import save_splits, split_examples
lazy from .evaluation.api import evaluate, score
lazy from .evaluation.comparison import compare
lazy from .evaluation.judge.verdicts import Judge
lazy from .evaluation.report import write_report
lazy from .evaluation.results import Comparison, ScoredRun
lazy from .generation.api import describe, generate
lazy from .generation.endpoint import Endpoint, EndpointError, EndpointFatalError, EndpointRowError
lazy from .generation.strategies import Reply
lazy from .model.configuration_vilamr import ViLaMRConfig
lazy from .model.image_processing_vilamr import ViLaMRImageProcessor
lazy from .model.modeling_vilamr import ViLaMRForConditionalGeneration, ViLaMRModel
lazy from .model.processing_vilamr import ViLaMRProcessor
lazy from .registration import graft_classes
lazy from .training.configuration import ViLaMRTrainingConfig
lazy from .training.order.curriculum import CurriculumSampler
lazy from .training.trainer import ViLaMRTrainer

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
    "export",
    "extract_choice",
    "generate",
    "graft",
    "graft_classes",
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
