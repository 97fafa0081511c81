"""Loading pretrained parts, and joining their weights into one model."""

import copy
import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import timm
import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..checkpoints.loading import Name
from ..errors import InputError, blaming_input, check_is_known
from ..model.configuration_vilamr import ViLaMRConfig
from ..model.connector import ViLaMRConnector
from ..model.image_processing_vilamr import MAX_CONV_SCALE
from ..model.modeling_vilamr import ViLaMRForConditionalGeneration
from ..runtime.devices import device_map_for

Weights = dict[str, torch.Tensor]


@dataclasses.dataclass
class ConvTower:
    """A pretrained ConvNeXt, and the arguments with which timm rebuilds it."""

    model: timm.models.ConvNeXt
    architecture: str
    model_args: dict[str, Any] | None

    def config_fields(self, mean: Sequence[float] | float, std: Sequence[float] | float) -> dict[str, Any]:
        """The fields that rebuild it, and that turn pixels with this normalisation into those it was trained on."""
        own = self.model.pretrained_cfg
        statistics = {"pixel_mean": mean, "pixel_std": std, "conv_mean": own["mean"], "conv_std": own["std"]}
        return {"conv_architecture": self.architecture, "conv_model_args": self.model_args} | {
            name: torch.tensor(values, dtype=torch.float64).expand(3).tolist() for name, values in statistics.items()
        }

    def hidden_size(self, config: Any) -> int:
        """The conv channels under one cell of the grid."""
        return self.model.feature_info[config.conv_num_stages - 1]["num_chs"] * (config.conv_stack_size or 1) ** 2

    def stack_size(self, config: Any, pixels_per_cell: float) -> int:
        """The config's own, or else the smallest that keeps all conv cells under a grid cell of this size."""
        stride = self.model.feature_info[config.conv_num_stages - 1]["reduction"]
        return config.conv_stack_size or math.ceil(pixels_per_cell / stride)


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
    return ConvTower(model, model.pretrained_cfg["architecture"], model_args)


def check_config_options(options: dict[str, Any]) -> None:
    for option in options:
        check_is_known(option, [field.name for field in dataclasses.fields(ViLaMRConfig)], within="ViLaMRConfig")


def conv_scale(config: ViLaMRConfig) -> int | None:
    """The image processor's setting that lets the conv tower see `conv_image_size` pixels of the original."""
    scale = (config.conv_image_size or 0) / cast(int, config.image_size)
    if scale > MAX_CONV_SCALE:
        raise InputError(f"`conv_image_size` can be at most {MAX_CONV_SCALE} times the ViT's {config.image_size}.")
    return math.ceil(scale) if scale > 1 else None


def join_parts(
    config: ViLaMRConfig,
    vision_tower: PreTrainedModel,
    conv_tower: ConvTower,
    language_model: PreTrainedModel,
    lm_head: torch.nn.Module,
    generation_config: GenerationConfig,
    device: torch.device | str = "cpu",
) -> ViLaMRForConditionalGeneration:
    """Build a model that takes over the parts' weights, with a freshly initialised connector."""
    # Without `conv_image_size`, the conv tower's input is sized to give one cell under each of the ViT's.
    config.conv_stack_size = conv_tower.stack_size(config, (config.conv_image_size or 1) / config.grid_size)
    parts = {
        "model.vision_tower": vision_tower,
        "model.conv_tower": conv_tower.model,
        "model.connector": _initial_connector(config, vision_tower.config.hidden_size, conv_tower),
        "model.language_model": language_model,
        "lm_head": lm_head,
    }
    weights = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()}
    model = model_with_weights(ViLaMRForConditionalGeneration, config, weights, language_model.dtype, device)
    model.generation_config = generation_config
    model.generation_config._from_model_config = False  # Otherwise a reload drops the fields that users add to it.
    # A generated placeholder would have no image behind it.
    model.generation_config.suppress_tokens = [*(generation_config.suppress_tokens or []), config.image_token_id]
    return model


def model_with_weights(
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig,
    weights: Weights,
    dtype: torch.dtype,
    device: torch.device | str,
) -> Any:
    """A model that takes over those of the weights that it needs. It copies them only to another device."""
    with torch.device("meta"):
        needed = model_class(copy.deepcopy(config)).state_dict()
    state_dict = {key: weights[key] for key in needed}
    model = model_class.from_pretrained(
        None, config=config, state_dict=state_dict, dtype=dtype, device_map=device_map_for(device)
    )
    # The model exists nowhere yet, so no adapter may name it as its base.
    model.name_or_path = model.config.name_or_path = ""
    return model


def _initial_connector(config: ViLaMRConfig, vision_size: int, conv_tower: ConvTower) -> ViLaMRConnector:
    connector = ViLaMRConnector(config, vision_size, conv_tower.hidden_size(config))
    if connector.prefix is not None:
        torch.nn.init.trunc_normal_(connector.prefix, std=config.initializer_range)
    return connector
