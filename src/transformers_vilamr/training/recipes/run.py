"""A training run from a YAML recipe."""

import contextlib
import dataclasses
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from transformers import Trainer, set_seed
from transformers.integrations import get_reporting_integration_callbacks
from trl import get_peft_config, get_quantization_config

from ...building.named_model import load_pretrained
from ...checkpoints.loading import find_base, is_adapter
from ...checkpoints.resuming import last_checkpoint
from ...checkpoints.saving import finish_save
from ...data.checking import has_any_media, leave_out_media, no_media_error
from ...data.loading import load_examples
from ...errors import InputError, blaming_input, check_is_known
from ..configuration import ViLaMRTrainingConfig
from ..preparation import placement
from ..trainer import ViLaMRTrainer
from .output_folder import TrainingFolder
from .settings import ModelArguments, RecipeArguments, read_recipe, to_arguments

# What a resumed run must share with its checkpoint, besides what the trainer itself compares.
_LAYOUT = [field.name for field in dataclasses.fields(ModelArguments) if field.name != "attn_implementation"]
_LAYOUT += ["image_processor_options"]
_USUAL_MODEL_OPTIONS = ("dtype", "attn_implementation", "device_map", "revision", "trust_remote_code", "cache_dir")


def run_recipe(path: Path, overrides: Sequence[str] = ()) -> ViLaMRTrainer:
    """Train and save. A run that was interrupted goes on from its last checkpoint."""
    settings = read_recipe(path, overrides)
    recipe, model_args, args = to_arguments(settings)
    if not recipe.dataset_name:
        raise InputError(f"'{path}' names no data. Set `dataset_name` there, or pass --dataset_name FILE.")
    _check_libraries(args)
    folder = TrainingFolder(args.output_dir, recipe.overwrite_output_dir)
    with folder.locked() if args.process_index == 0 else contextlib.nullcontext():
        with args.main_process_first(local=False):
            finish_save(folder.path)
        folder.check_nothing_is_lost(model_args.model_name_or_path)
        data = _load_data(recipe.dataset_name, recipe)
        options = _model_options(model_args, args)

        def make_trainer(model_name: str | None) -> ViLaMRTrainer:
            set_seed(args.seed)
            model, processor = _load_model(model_name, recipe.image_processor_options, options)
            with blaming_input("The settings cannot be used"):
                if peft_config := get_peft_config(model_args):
                    peft_config.revision = options["revision"]  # Otherwise the adapter loads on its base's latest.
                trainer = ViLaMRTrainer(model, args, **data, processing_class=processor, peft_config=peft_config)
            trainer.dataset_name = recipe.dataset_name
            trainer.layout = {name: settings[name] for name in _LAYOUT} | trainer.layout
            return trainer

        stored_model = None if model_args.model_name_or_path else _stored_model(folder)
        trainer = make_trainer(stored_model or model_args.model_name_or_path)
        checkpoint = folder.checkpoint_to_resume(args.resume_from_checkpoint, trainer.layout)
        if stored_model and not checkpoint:
            trainer = make_trainer(None)
        trainer.check_can_train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        if checkpoint:
            trainer.accelerator.print(f"Resuming from {checkpoint}.")
        with folder.running(is_resumed=checkpoint is not None) if args.should_save else contextlib.nullcontext():
            trainer.train(resume_from_checkpoint=checkpoint)
            trainer.save_model()
    if data.get("eval_dataset") and args.eval_strategy == "no":
        trainer.evaluate()
    return trainer


def _check_libraries(args: ViLaMRTrainingConfig) -> None:
    """`Trainer` looks for the libraries of its loggers and its optimizer only once the model has loaded."""
    with blaming_input("`report_to` cannot be used", errors=(ImportError, RuntimeError, ValueError)):
        for callback_class in get_reporting_integration_callbacks(args.report_to):
            callback_class()
    # A `ValueError` may only ask for the model, which some optimizers need.
    with blaming_input("`optim` cannot be used", errors=(ImportError,)), contextlib.suppress(ValueError):
        Trainer.get_optimizer_cls_and_kwargs(args)


def _stored_model(folder: TrainingFolder) -> str | None:
    """The model that an interrupted run started from. The default model may have changed since."""
    if not (checkpoint := last_checkpoint(folder.path)) or (folder.overwrite and not folder.is_started):
        return None
    return find_base(str(checkpoint))[0] if is_adapter(checkpoint) else str(checkpoint)


def _load_data(train_name: str, recipe: RecipeArguments) -> dict[str, Any]:
    """The trainer's `train_dataset` and, if the recipe has one, its `eval_dataset`."""

    def load(name: str, split: str | None) -> datasets.Dataset:
        config = recipe.dataset_config if name == train_name else None
        options = {option: getattr(recipe, option) for option in ("columns", "encoding", "allow_urls")}
        dataset = load_examples(name, recipe.media_root, config=config, split=split, **options)
        if not (recipe.no_images or has_any_media(dataset)):
            raise no_media_error(name)
        return leave_out_media(dataset) if recipe.no_images else dataset

    data = {"train_dataset": load(train_name, recipe.dataset_train_split)}
    if recipe.eval_dataset_name or recipe.dataset_test_split:
        data["eval_dataset"] = load(recipe.eval_dataset_name or train_name, recipe.dataset_test_split)
    return data


def _model_options(model_args: ModelArguments, args: ViLaMRTrainingConfig) -> dict[str, Any]:
    """It uses up `args.model_init_kwargs`, about which TRL would warn beside a loaded model."""
    if model_args.load_in_4bit:
        model_args.dtype = model_args.dtype or ("bfloat16" if args.bf16 else "float32")
    options = {
        "revision": None if model_args.model_revision == "main" else model_args.model_revision,
        "trust_remote_code": args.trust_remote_code or None,
        "dtype": model_args.dtype,
        "attn_implementation": model_args.attn_implementation,
        "quantization_config": get_quantization_config(model_args),
    }
    given, args.model_init_kwargs = args.model_init_kwargs or {}, None
    return options | placement(args) | given


def _load_model(name: str | None, image_options: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    try:
        return load_pretrained(name, trainable=True, image_processor_options=image_options, **options)
    except TypeError:  # What `from_pretrained` does not know, it hands to the model's constructor.
        for option in options:
            if difflib.get_close_matches(option, _USUAL_MODEL_OPTIONS, cutoff=0.8):
                check_is_known(option, _USUAL_MODEL_OPTIONS, within="model_init_kwargs")
        if unusual := sorted(options.keys() - {*_USUAL_MODEL_OPTIONS, "quantization_config", "runs_on"}):
            raise InputError(f"The model does not take all of {unusual} in `model_init_kwargs`. Check them.") from None
        raise
