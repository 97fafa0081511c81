"""What a release holds: a full model, a Stage I connector or a LoRA adapter. Its files tell, never its name."""

import dataclasses
import math
from typing import Any

from transformers_vilamr.errors import InputError

from .files import MODEL_WEIGHTS, Name, Repository, StoredTensor

# The settings of the fork that ViLaMR implements, each with the value that the fork assumes if it is absent.
_SUPPORTED: dict[str, tuple[list[object], object]] = {
    "model_type": (["llava_llama"], None),
    "mm_projector_type": (["gate_mixer"], "linear"),
    "vision_tower_mix": ([True], False),
    "mm_use_im_start_end": ([False], False),
    "mm_vision_select_feature": (["patch"], "patch"),
    "mm_patch_merge_type": (["flat"], "flat"),
    "image_aspect_ratio": (["pad", "square"], "square"),
}
_REQUIRED = ("vocab_size", "mm_vision_tower", "mm_hidden_size", "mm_vision_select_layer", "mm_num_register_tokens")
_LORA_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out")


@dataclasses.dataclass(frozen=True)
class Release:
    """
    Attributes:
        config: The fork's config.json.
        repositories: The checkpoint, then its base if it has one.
        model_tensors: The full model, or else the base.
        trained_tensors: What a Stage I connector or an adapter puts on top of them.
        stale_tensors: A Stage I connector that was left beside a later model.
        lora_scale: The factor on `B @ A`. None unless it is an adapter.
    """

    config: dict[str, Any]
    repositories: list[Repository]
    model_tensors: list[StoredTensor]
    trained_tensors: list[StoredTensor]
    stale_tensors: list[StoredTensor]
    lora_scale: float | None = None


def open_release(name: Name, language_model: Name | None) -> Release:
    checkpoint = Repository(name, "checkpoint")
    is_adapter = checkpoint.find("adapter_config.json") is not None
    if is_adapter and not checkpoint.find("non_lora_trainables.bin"):
        raise InputError(
            f"{checkpoint} is a LoRA adapter without non_lora_trainables.bin, which holds its trained connector. "
            "The fork writes that file only when a run ends: convert the final folder, not a checkpoint-N."
        )
    config = _read_config(checkpoint)
    model_tensors = checkpoint.tensors(*MODEL_WEIGHTS)
    stage1 = [dataclasses.replace(t, source="Stage I connector") for t in checkpoint.tensors("mm_projector.bin")]

    if model_tensors:
        if is_adapter:
            raise InputError(f"{checkpoint} holds both a full model and an adapter. Move one of them elsewhere.")
        if language_model is not None:
            raise InputError(f"{checkpoint} holds its own language model. Leave out --language-model.")
        return Release(config, [checkpoint], model_tensors, [], stage1)

    if not (is_adapter or stage1):
        raise InputError(f"{checkpoint} has no model weights, mm_projector.bin or adapter. Check that it is complete.")
    if language_model is None:
        kind = "a LoRA adapter" if is_adapter else "a Stage I connector"
        raise InputError(
            f"{checkpoint} is {kind}, and needs the model that it was trained on "
            f"('{config.get('_name_or_path', 'not named')}'). Give its folder or Hub id with --language-model."
        )
    lora_scale = _read_lora_scale(checkpoint) if is_adapter else None
    base = Repository(language_model, "language model")
    model_tensors = base.require_tensors(*MODEL_WEIGHTS)
    if not is_adapter:
        return Release(config, [checkpoint, base], model_tensors, stage1, [])

    trained = checkpoint.tensors("non_lora_trainables.bin")
    trained += checkpoint.require_tensors("adapter_model.safetensors", "adapter_model.bin")
    return Release(config, [checkpoint, base], model_tensors, trained, stage1, lora_scale)


def _read_config(checkpoint: Repository) -> dict[str, Any]:
    config = checkpoint.read_json("config.json")
    if config.get("model_type") == "vilamr":
        raise InputError(f"{checkpoint} is converted already. Load it with `AutoModel.from_pretrained`.")
    for setting, (supported, default) in _SUPPORTED.items():
        if config.setdefault(setting, default) not in supported:
            raise InputError(
                f"{checkpoint} has {setting}={config[setting]!r}, but only a ViLaMR with "
                f"{' or '.join(map(repr, supported))} converts."
            )
    if missing := [setting for setting in _REQUIRED if setting not in config]:
        raise InputError(f"{checkpoint} lacks `{missing[0]}` in its config.json. Restore the file that the fork wrote.")
    return config


def _read_lora_scale(checkpoint: Repository) -> float:
    config = checkpoint.read_json("adapter_config.json")
    variants = [option for option in _LORA_VARIANTS if config.get(option)]
    if variants or config.get("peft_type") != "LORA":
        raise InputError(
            f"{checkpoint} uses {variants[0] if variants else config.get('peft_type')}, but only plain LoRA converts. "
            "Merge the adapter in the fork, and convert the result."
        )
    return config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
