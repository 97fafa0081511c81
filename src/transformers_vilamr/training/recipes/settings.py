"""A recipe's settings, in TRL's own field names, from its file and from flags."""

import argparse
import dataclasses
import inspect
import math
import os
import typing
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers import HfArgumentParser
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.training_args import _convert_str_dict
from trl import ModelConfig

from ...errors import InputError, blaming_input, check_is_known
from ..configuration import LEARNING_RATES, ViLaMRTrainingConfig
from .yaml_files import read_settings, read_value


@dataclasses.dataclass
class RecipeArguments:
    """What a recipe has besides the model's and the trainer's settings. The `dataset_` names are TRL's."""

    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str | None = None
    dataset_test_split: str | None = None  # Of `eval_dataset_name`, or else of `dataset_name`.
    eval_dataset_name: str | None = None
    media_root: str | None = None
    columns: dict | str | None = None
    encoding: str | None = None
    allow_urls: bool = False
    no_images: bool = False
    image_processor_options: dict | str | None = None
    overwrite_output_dir: bool = False


@dataclasses.dataclass
class ModelArguments(ModelConfig):
    # None is the checkpoint's, or float32 where half precision is slow.
    dtype: str | None = dataclasses.field(
        default=None, metadata={"choices": ["auto", "bfloat16", "float16", "float32"]}
    )


_GROUPS = (RecipeArguments, ModelArguments, ViLaMRTrainingConfig)
_FIELDS = {field.name: field for group in _GROUPS for field in dataclasses.fields(group) if field.init}
_DECLARED_TYPES = {name: hint for group in _GROUPS for name, hint in typing.get_type_hints(group).items()}
# These are declared to take text only because a flag's value is text.
_MAPPINGS = {
    name: dict[str, str | list[str]] | None if name == "columns" else dict[str, Any] | None
    for name in _FIELDS
    if name.endswith("_kwargs") or name in ("columns", "image_processor_options")
}
_TYPES = {name: _DECLARED_TYPES[name] for name in _FIELDS} | {name: hint | str for name, hint in _MAPPINGS.items()}
_TYPES |= {"fsdp": bool | str | None, "resume_from_checkpoint": bool | str | None, "env": dict[str, str]}
_PATHS = (
    *("model_name_or_path", "dataset_name", "eval_dataset_name", "media_root"),
    *("output_dir", "feature_cache_dir", "resume_from_checkpoint"),
)
_POSITIVE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("num_train_epochs", "max_length", "lora_r", "lora_alpha"),
)
_NOT_NEGATIVE = (*LEARNING_RATES, "weight_decay", "warmup_steps", "seed", "save_steps")


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Every setting, checked: from a flag, or else from the file, or else its default."""
    from_file = read_settings(Path(path), _TYPES)
    from_file.pop("env", None)  # `vilamr train` sets these variables in its own process.
    parser = HfArgumentParser(_GROUPS, allow_abbrev=False, exit_on_error=False)
    parser.set_defaults(disable_tqdm=False)  # Or quiet logging would hide the progress bar too.
    parser.set_defaults(**from_file)
    with blaming_input("A flag cannot be read", errors=(argparse.ArgumentError,)):
        namespace, unknown = parser.parse_known_args(overrides)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
        if unknown[0].startswith("--"):
            check_is_known(name, _FIELDS)
        raise InputError(f"'{unknown[0]}' is not a flag. Write a setting as in --learning_rate 1e-4.")

    settings = vars(namespace)
    for name, value in settings.items():
        if name in _MAPPINGS and isinstance(value, str):
            settings[name] = read_value(name, value, _MAPPINGS[name])
            if settings[name] and name in ViLaMRTrainingConfig._VALID_DICT_FIELDS:
                _convert_str_dict(settings[name])  # In Transformers' own flags, "false" in quotes is false too.
        elif name == "resume_from_checkpoint" and str(value).lower() in ("true", "false"):
            settings[name] = str(value).lower() == "true"
        elif name in _PATHS and value:
            settings[name] = os.path.expanduser(value)  # noqa: PTH111
        _check_value(name, settings[name])
    for name, known in _nested_names(settings["lr_scheduler_type"]).items():
        for key in settings[name] if isinstance(settings[name], dict) else ():
            check_is_known(key, known, within=name)
    return settings


def to_arguments(settings: dict[str, Any]) -> tuple[RecipeArguments, ModelArguments, ViLaMRTrainingConfig]:
    def build(group: Any) -> Any:
        return group(**{field.name: settings[field.name] for field in dataclasses.fields(group) if field.init})

    with blaming_input("The settings cannot be used"):
        return build(RecipeArguments), build(ModelArguments), build(ViLaMRTrainingConfig)


def _check_value(name: str, value: Any) -> None:
    if value is None:
        return
    choices = [kind.value for kind in TYPE_TO_SCHEDULER_FUNCTION] if name == "lr_scheduler_type" else None
    if (choices := choices or _FIELDS[name].metadata.get("choices")) and value not in choices:
        raise InputError(f"`{name}` must be one of {', '.join(choices)}, but is {value!r:.80}.")
    if name in _POSITIVE and not 0 < value < math.inf:
        raise InputError(f"`{name}` must be above 0, but is {value}.")
    if name in _NOT_NEGATIVE and not 0 <= value < math.inf:
        raise InputError(f"`{name}` must be 0 or more, but is {value}.")


def _nested_names(scheduler: str) -> dict[str, Collection[str]]:
    """The keys of the mappings whose readers would fail only once training starts, or would not fail at all."""
    checkpointing = [*inspect.signature(checkpoint).parameters, "preserve_rng_state", "every_n_layers", "offload"]
    names: dict[str, Collection[str]] = {
        "accelerator_config": inspect.signature(AcceleratorConfig).parameters,
        "activation_checkpointing_kwargs": checkpointing,
        "gradient_checkpointing_kwargs": checkpointing,
        "dataset_kwargs": ["skip_prepare_dataset"],
    }
    parameters = inspect.signature(TYPE_TO_SCHEDULER_FUNCTION[scheduler]).parameters
    if "kwargs" not in parameters:
        names["lr_scheduler_kwargs"] = parameters.keys() - {"optimizer", "num_warmup_steps", "num_training_steps"}
    return names
