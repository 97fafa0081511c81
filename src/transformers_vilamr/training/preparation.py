"""What `ViLaMRTrainer` makes of its arguments."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, ProcessorMixin, TrainingArguments, set_seed

from ..chat.encoder import ChatEncoder
from ..chat.prompts import Prompts
from ..checkpoints.loading import load_model, load_processor
from ..data.loading import load_examples
from ..runtime.devices import device_map_for
from ..runtime.families import family_of, layer_kinds, num_shared_layers, without_adapters
from ..runtime.image_features import log_missing_shortcuts, takes_encoded_images
from .batches.collator import RecordCollator
from .batches.feature_cache import FeatureCache, default_directory
from .batches.frozen_towers import FrozenTowers, features_fingerprint
from .configuration import ViLaMRTrainingConfig
from .distributed import asks_for_fsdp


class _UnsavedToken(str):
    """Pickles as None. `Trainer` pickles its settings into training_args.bin, which it also pushes to the Hub."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


class _UnsavedPath(str):
    """Pickles as its last name, which keeps this disk's folders out of training_args.bin."""

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (Path(self).name,)

    def __deepcopy__(self, memo: object) -> str:
        return self


def copy_config(args: TrainingArguments | None) -> ViLaMRTrainingConfig:
    """A copy, since the trainer fills in what depends on the model."""
    if args is None:
        return ViLaMRTrainingConfig()
    if isinstance(args, ViLaMRTrainingConfig):
        config = copy.copy(args)
    else:
        # The `gradient_checkpointing` fields are old names, whose values `args` has already passed on to the new ones.
        names = [field.name for field in dataclasses.fields(args) if field.init]
        config = ViLaMRTrainingConfig(
            **{name: getattr(args, name) for name in names if not name.startswith("gradient_checkpointing")}
        )
    config.hub_token = args.hub_token and _UnsavedToken(args.hub_token)
    for name, value in vars(config).items():
        if type(value) is str and Path(value).is_absolute():
            setattr(config, name, _UnsavedPath(value))
    return config


def placement(args: ViLaMRTrainingConfig) -> dict[str, Any]:
    """The options of `load_model` that put a model on this rank's device. FSDP moves only each rank's shards."""
    return {"runs_on": args.device, "device_map": None if asks_for_fsdp(args) else device_map_for(args.device)}


def load_named_model(
    name: str | Path, processor: ProcessorMixin | None, args: ViLaMRTrainingConfig, quantization_config: Any
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """It uses up `args.model_init_kwargs`, about which TRL would warn beside a loaded model."""
    set_seed(args.seed)
    options = {"quantization_config": quantization_config, "trust_remote_code": args.trust_remote_code}
    options |= placement(args) | (args.model_init_kwargs or {})
    args.model_init_kwargs = None
    processor = processor or load_processor(name, options.get("revision"), options["trust_remote_code"])
    return load_model(name, trainable=True, **options), processor


def load_eval_examples(source: Any) -> Any:
    if isinstance(source, dict):
        return {name: load_examples(dataset) for name, dataset in source.items()}
    return None if source is None else load_examples(source)


def build_input_pipeline(
    model: PreTrainedModel, processor: ProcessorMixin, prompts: Prompts, args: ViLaMRTrainingConfig, needs_padding: bool
) -> tuple[RecordCollator, FrozenTowers | None]:
    """The collator and, where the towers can run ahead of the forward pass, what turns its images into features."""
    inner, family = without_adapters(model), family_of(model)
    collator = RecordCollator(
        encoder=ChatEncoder(processor, family, args.thinking),
        prompts=prompts,
        plain_captions=args.plain_captions,
        layer_kinds=layer_kinds(model) if args.pack_rows and not needs_padding else None,
        has_shared_layers=bool(num_shared_layers(model)),
    )
    log_missing_shortcuts(model)
    if not (args.freeze_towers and takes_encoded_images(model)):
        return collator, None
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
    if args.feature_cache_gb > 0:
        directory = Path(args.feature_cache_dir or default_directory())
        collator.cache = FeatureCache(directory, int(args.feature_cache_gb * 1e9))
        collator.fingerprint = features_fingerprint(inner, processor, dtype)
    return collator, FrozenTowers(inner, collator.cache, dtype)
