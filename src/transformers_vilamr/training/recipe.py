"""A training run from a YAML recipe, in TRL's own field names."""

import dataclasses
import difflib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import yaml
from transformers import set_seed
from trl import ModelConfig, TrlParser, get_peft_config, get_quantization_config

from ..building.loading import load_pretrained
from ..data.loading import load_examples
from .configuration import ViLaMRTrainingConfig
from .resuming import last_checkpoint
from .trainer import ViLaMRTrainer


@dataclasses.dataclass
class RecipeArguments:
    dataset_name: str | None = dataclasses.field(default=None, metadata={"help": "A file of examples."})
    eval_dataset_name: str | None = dataclasses.field(default=None, metadata={"help": "A file to evaluate on."})
    media_root: str | None = dataclasses.field(
        default=None, metadata={"help": "Where the files' relative paths start."}
    )
    image_processor_options: dict | str | None = dataclasses.field(
        default=None, metadata={"help": "The model's own resolution settings, such as `max_tiles` or `size`."}
    )
    overwrite_output_dir: bool = dataclasses.field(
        default=False, metadata={"help": "Start anew in a folder that holds a model or checkpoints."}
    )

    def __post_init__(self) -> None:
        if isinstance(self.image_processor_options, str):  # From a flag.
            self.image_processor_options = yaml.safe_load(self.image_processor_options)
        if not isinstance(self.image_processor_options, dict | None):
            raise ValueError('`image_processor_options` must be a mapping, such as "{max_tiles: 4}".')


@dataclasses.dataclass
class ModelArguments(ModelConfig):
    dtype: str | None = dataclasses.field(
        default=None, metadata={"help": "Defaults to the checkpoint's, or to float32 where half precision is slow."}
    )


class _RecipeParser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse_recipe(
    path: Path, overrides: Sequence[str] = ()
) -> tuple[RecipeArguments, ModelArguments, ViLaMRTrainingConfig]:
    parser = _RecipeParser((RecipeArguments, ModelArguments, ViLaMRTrainingConfig), allow_abbrev=False)
    parser.set_defaults(disable_tqdm=False)  # Or quiet logging would hide the progress bar too.
    try:
        *parsed, unknown = parser.parse_args_and_config(
            ["--config", str(path), *overrides], return_remaining_strings=True
        )
    except yaml.YAMLError as error:
        raise ValueError(f"'{path}' is not valid YAML: {error}") from None
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        known = [field.name for arguments in parsed for field in dataclasses.fields(arguments)]
        [nearest] = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise ValueError(f"`{name}` is not a setting. Did you mean `{nearest}`?")
    return tuple(parsed)


def run_recipe(path: Path, overrides: Sequence[str] = ()) -> ViLaMRTrainer:
    """Train and save. A run that was interrupted goes on from its last checkpoint."""
    recipe, model_args, args = parse_recipe(path, overrides)
    if recipe.dataset_name is None:
        raise ValueError(f"'{path}' names no data. Set `dataset_name` there, or pass --dataset_name FILE.")
    checkpoint = args.resume_from_checkpoint or _checkpoint_to_resume(
        Path(args.output_dir), recipe.overwrite_output_dir
    )
    train_dataset = load_examples(recipe.dataset_name, recipe.media_root)
    eval_dataset = recipe.eval_dataset_name and load_examples(recipe.eval_dataset_name, recipe.media_root)

    set_seed(args.seed)
    if model_args.load_in_4bit:
        model_args.dtype = model_args.dtype or ("bfloat16" if args.bf16 else "float32")
    options = {
        "image_processor_options": recipe.image_processor_options,
        "revision": None if model_args.model_revision == "main" else model_args.model_revision,
        "dtype": model_args.dtype,
        "attn_implementation": model_args.attn_implementation,
        "quantization_config": get_quantization_config(model_args),
    } | (args.model_init_kwargs or {})
    model, processor = load_pretrained(model_args.model_name_or_path, trainable=True, **options)
    args.model_init_kwargs = None
    trainer = ViLaMRTrainer(
        model,
        args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset or None,
        processing_class=processor,
        peft_config=get_peft_config(model_args),
    )
    trainer.dataset_name = recipe.dataset_name
    trainer.layout |= {name: getattr(model_args, name) for name in ("model_name_or_path", "use_peft", "lora_r")}
    if recipe.overwrite_output_dir and not checkpoint and trainer.is_world_process_zero():
        for old_checkpoint in Path(args.output_dir).glob("checkpoint-*"):  # A later resume could pick one.
            shutil.rmtree(old_checkpoint)
    if checkpoint:
        trainer.accelerator.print(f"Resuming from {checkpoint}.")
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    if eval_dataset and args.eval_strategy == "no":
        trainer.evaluate()
    return trainer


def _checkpoint_to_resume(output_dir: Path, overwrite: bool) -> str | None:
    if overwrite:
        return None
    if any((output_dir / name).exists() for name in ("config.json", "adapter_config.json")):
        raise ValueError(
            f"'{output_dir}' holds a model already. Choose another --output_dir, or pass --overwrite_output_dir."
        )
    checkpoint = last_checkpoint(output_dir)
    return str(checkpoint) if checkpoint else None
