"""Loading pretrained parts, and joining their weights into one model."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import timm
import torch
from transformers import GenerationConfig, PreTrainedModel

from ..checkpoints.loading import Name
from ..errors import InputError, blaming_input, check_is_known
from ..model.configuration_vilamr import ViLaMRConfig
from ..model.connector import ViLaMRConnector
from ..model.modeling_vilamr import ViLaMRForConditionalGeneration

Weights = dict[str, torch.Tensor]


@dataclasses.dataclass
class ConvTower:
    """A pretrained ConvNeXt, and the `ViLaMRConfig` fields that rebuild it."""

    model: timm.models.ConvNeXt
    config_fields: dict[str, Any]


def load_conv_tower(name: Name) -> ConvTower:
    """Load a ConvNeXt by Hub id, by timm's own name for it, or from a folder in timm's format."""
    name = os.fspath(name).removeprefix("hf-hub:")
    is_local = Path(name).is_dir()
    name = name if is_local or "/" in name else f"timm/{name}"
    problem = f"The conv tower must be a timm ConvNeXt, but '{name}' is not in timm's format"
    with blaming_input(problem, errors=(KeyError, ValueError)):
        model = timm.create_model(f"{'local-dir' if is_local else 'hf-hub'}:{name}", pretrained=True)
    if not isinstance(model, timm.models.ConvNeXt):
        raise InputError(f"The conv tower must be a timm ConvNeXt, but '{name}' is a {type(model).__name__}.")
    model_args = {key: value for key, value in model.pretrained_model_args.items() if key != "num_classes"} or None
    return ConvTower(model, {"conv_architecture": model.pretrained_cfg["architecture"], "conv_model_args": model_args})


def check_config_options(options: dict[str, Any]) -> None:
    for option in options:
        check_is_known(option, [field.name for field in dataclasses.fields(ViLaMRConfig)], within="ViLaMRConfig")


def join_parts(
    config: ViLaMRConfig,
    vision_tower: PreTrainedModel,
    conv_tower: ConvTower,
    language_model: PreTrainedModel,
    lm_head: torch.nn.Module,
    generation_config: GenerationConfig,
) -> ViLaMRForConditionalGeneration:
    """Build a model that takes over the parts' weights, with a freshly initialised connector."""
    parts = {
        "model.vision_tower": vision_tower,
        "model.conv_tower": conv_tower.model,
        "model.connector": _initial_connector(config, vision_tower.config.hidden_size, conv_tower),
        "model.language_model": language_model,
        "lm_head": lm_head,
    }
    weights = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()}
    with torch.device("meta"):
        needed = ViLaMRForConditionalGeneration(config).state_dict()
    model = ViLaMRForConditionalGeneration.from_pretrained(
        None, config=config, state_dict={key: weights[key] for key in needed}, dtype=language_model.dtype
    )
    # The model exists nowhere yet, so no adapter may name it as its base.
    model.name_or_path = model.config.name_or_path = ""
    model.generation_config = generation_config
    model.generation_config._from_model_config = False  # Otherwise a reload drops the fields that users add to it.
    # A generated placeholder would have no image behind it.
    model.generation_config.suppress_tokens = [*(generation_config.suppress_tokens or []), config.image_token_id]
    return model


def _initial_connector(config: ViLaMRConfig, vision_size: int, conv_tower: ConvTower) -> ViLaMRConnector:
    conv_size = conv_tower.model.feature_info[config.conv_num_stages - 1]["num_chs"]
    connector = ViLaMRConnector(config, vision_size, conv_size)
    if connector.prefix is not None:
        torch.nn.init.trunc_normal_(connector.prefix, std=config.initializer_range)
    return connector
