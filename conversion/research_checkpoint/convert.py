"""The conversion from start to end."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import LlamaConfig, PreTrainedConfig, logging

from transformers_vilamr import ViLaMRConfig, ViLaMRForConditionalGeneration, ViLaMRProcessor
from transformers_vilamr.errors import InputError

from .files import Name
from .plan import EMBEDDINGS, Report, Weight, plan_weights
from .prompting import IMAGE_TOKEN, RELEASED_PROMPTS, build_generation_config, load_tokenizer
from .release import open_release
from .towers import VisionTower, find_conv_tower


def convert(
    checkpoint: Name,
    output: Name,
    *,
    language_model: Name | None = None,
    vision_tower: Name | None = None,
    conv_tower: Name | None = None,
    max_shard_size: int | str = "1GB",
) -> Report:
    """Write a self-contained checkpoint to the new folder `output`. One of its shards is in memory at a time."""
    output = Path(output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"'{output}' exists already. Remove it, or choose another --output.")
    if output.is_mount():  # Such as a container's volume. The finished folder could not be renamed to it.
        raise InputError(f"'{output}' is a mount point. Give --output a new folder inside it.")

    release = open_release(checkpoint, language_model)
    vit, convnext = VisionTower(vision_tower, release.config), find_conv_tower(conv_tower)
    text_config = _text_config(release.config)
    tokenizer = load_tokenizer(release.repositories, text_config)
    text_config.vocab_size = max(text_config.vocab_size, len(tokenizer))
    config = ViLaMRConfig(
        architectures=[ViLaMRForConditionalGeneration.__name__],
        text_config=text_config,
        vision_config=vit.config,
        conv_architecture=convnext.architecture,
        conv_model_args=convnext.model_args,
        num_prefix_tokens=release.config["mm_num_register_tokens"],
        image_token_id=tokenizer.convert_tokens_to_ids(IMAGE_TOKEN),
        source_models={
            "language_model": _public_name(language_model or Path(release.config.get("_name_or_path", "llama")).name),
            "vision_tower": _public_name(vit.repository.name),
            "conv_tower": _public_name(convnext.name),
        },
    )
    processor = ViLaMRProcessor(
        vit.image_processor(release.config["image_aspect_ratio"]),
        tokenizer,
        tokenizer.chat_template,
        image_seq_length=config.image_seq_length,
    )
    RELEASED_PROMPTS.store_in(processor)

    weights, report = plan_weights(config, release, vit, convnext)
    config.dtype = text_config.dtype = vit.config.dtype = weights[EMBEDDINGS].stored.dtype
    with _all_or_nothing(output) as folder:
        for part in (config, processor, build_generation_config(tokenizer, text_config)):
            part.save_pretrained(folder)
        _write_json(folder / "conversion_report.json", report)
        _write_shards(folder, weights, max_shard_size)
    return report


def _public_name(name: Name) -> str:
    """A Hub id as it is, but only the last part of a folder's path, since the converted model may be published."""
    return Path(name).resolve().name if Path(name).is_dir() else os.fspath(name)


def _text_config(fork_config: dict[str, Any]) -> LlamaConfig:
    """The fork's config is a Llama's, with its own settings mixed in."""
    llama_fields, common_fields = (
        {field.name for field in dataclasses.fields(config_class)} for config_class in (LlamaConfig, PreTrainedConfig)
    )
    kept = (llama_fields - common_fields) | {"rope_theta", "rope_scaling"}
    # A run that is saved midway has the cache off, which would make generation slow.
    return LlamaConfig(**{name: value for name, value in fork_config.items() if name in kept} | {"use_cache": True})


@contextlib.contextmanager
def _all_or_nothing(output: Path) -> Iterator[Path]:
    """A folder that becomes `output` if the block ends well, and is removed if not."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.unfinished-", dir=output.parent) as staging:
        folder = Path(staging, output.name)  # The temporary folder itself is private to its owner.
        folder.mkdir()
        yield folder
        folder.rename(output)


def _write_shards(folder: Path, weights: dict[str, Weight], max_shard_size: int | str) -> None:
    split = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda weight: weight.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    needed, free = split.metadata["total_size"], shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(
            f"The model takes {needed / 1e9:.1f} GB, but --output is on a disk with {free / 1e9:.1f} GB free."
        )
    for filename, names in logging.tqdm(split.filename_to_tensors.items(), desc="Writing shards", disable=None):
        try:
            save_file({name: weights[name].build() for name in names}, folder / filename, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{filename} could not be written: {error}") from None
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
