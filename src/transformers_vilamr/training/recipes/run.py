"""A training run from a YAML recipe."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from transformers import set_seed
from trl import get_peft_config, get_quantization_config

from ...building.named_model import load_pretrained
from ...checkpoints.saving import finish_save
from ...data.loading import load_examples
from ...errors import InputError, blaming_input, check_is_known
from ..configuration import ViLaMRTrainingConfig
from ..trainer import ViLaMRTrainer
from .output_folder import RunFolder
from .settings import ModelArguments, RecipeArguments, read_recipe, to_arguments

# What a resumed run must share with its checkpoint, besides what the trainer itself compares.
_LAYOUT = (
    *("model_name_or_path", "model_revision", "image_processor_options"),
    *("use_peft", "lora_r", "lora_alpha", "lora_target_modules"),
)
_USUAL_MODEL_OPTIONS = ("dtype", "attn_implementation", "device_map", "revision", "trust_remote_code", "cache_dir")


def run_recipe(path: Path, overrides: Sequence[str] = ()) -> ViLaMRTrainer:
    """Train and save. A run that was interrupted goes on from its last checkpoint."""
    settings = read_recipe(path, overrides)
    recipe, model_args, args = to_arguments(settings)
    if not recipe.dataset_name:
        raise InputError(f"'{path}' names no data. Set `dataset_name` there, or pass --dataset_name FILE.")
    with args.main_process_first(local=False):
        finish_save(Path(args.output_dir))
    folder = RunFolder(Path(args.output_dir), settings, recipe.overwrite_output_dir)
    folder.check_nothing_is_lost(model_args.model_name_or_path)
    rows, held_out = _load_data(recipe.dataset_name, recipe)

    set_seed(args.seed)
    options = _model_options(model_args, args)
    model, processor = _load_model(model_args.model_name_or_path, recipe.image_processor_options, options)
    with blaming_input("The settings cannot be used"):
        if peft_config := get_peft_config(model_args):
            peft_config.revision = options["revision"]  # Otherwise the adapter would load on whatever its base becomes.
        trainer = ViLaMRTrainer(
            model, args, train_dataset=rows, eval_dataset=held_out, processing_class=processor, peft_config=peft_config
        )
    trainer.dataset_name = recipe.dataset_name
    trainer.layout |= {name: settings[name] for name in _LAYOUT}

    checkpoint = folder.checkpoint_to_resume(args.resume_from_checkpoint, trainer.layout)
    trainer.check_can_train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    if args.should_save:
        folder.begin(is_resumed=checkpoint is not None)
    if checkpoint:
        trainer.accelerator.print(f"Resuming from {checkpoint}.")
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    if args.should_save:
        folder.end()
    if held_out and args.eval_strategy == "no":
        trainer.evaluate()
    return trainer


def _load_data(train_name: str, recipe: RecipeArguments) -> tuple[datasets.Dataset, datasets.Dataset | None]:
    def load(name: str, split: str | None) -> datasets.Dataset:
        config = recipe.dataset_config if name == train_name else None
        options = {option: getattr(recipe, option) for option in ("columns", "encoding", "allow_urls")}
        return load_examples(name, recipe.media_root, config=config, split=split, **options)

    train_dataset = load(train_name, recipe.dataset_train_split)
    if not (recipe.eval_dataset_name or recipe.dataset_test_split):
        return train_dataset, None
    return train_dataset, load(recipe.eval_dataset_name or train_name, recipe.dataset_test_split)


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
    return options | given


def _load_model(name: str | None, image_options: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    try:
        return load_pretrained(name, trainable=True, image_processor_options=image_options, **options)
    except TypeError:  # What `from_pretrained` does not know, it hands to the model's constructor.
        for option in options:
            if difflib.get_close_matches(option, _USUAL_MODEL_OPTIONS, cutoff=0.8):
                check_is_known(option, _USUAL_MODEL_OPTIONS, within="model_init_kwargs")
        if unusual := sorted(options.keys() - {*_USUAL_MODEL_OPTIONS, "quantization_config"}):
            raise InputError(f"The model does not take all of {unusual} in `model_init_kwargs`. Check them.") from None
        raise
