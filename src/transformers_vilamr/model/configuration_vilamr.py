"""ViLaMR model configuration."""

import copy
import dataclasses
import os
import re
from pathlib import Path
from typing import Any, cast

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .errors import InputError
from .remote_code import IS_EXPORTED, MODEL_AUTO_MAP, InstalledCodeMixin, write_auto_module

# How the ViT's pixels are normalised, and how the conv tower's should be.
PIXEL_STATISTICS = ("pixel_mean", "pixel_std", "conv_mean", "conv_std")


@dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=True)
class ConvBranchConfigMixin(InstalledCodeMixin):
    """The fields that the paper's form and the grafts by subclass share. `ViLaMRConfig` describes them."""

    conv_architecture: str = "convnext_xxlarge"
    conv_model_args: dict | None = None
    conv_num_stages: int = 3
    conv_stack_size: int | None = None
    pixel_mean: list[float] | None = None
    pixel_std: list[float] | None = None
    conv_mean: list[float] | None = None
    conv_std: list[float] | None = None
    use_gate: bool = True
    source_models: dict | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)  # type: ignore[misc]
        if not IS_EXPORTED:  # An export keeps its own, in which `AutoModel` is headless.
            self.auto_map = dict(MODEL_AUTO_MAP)
        if not 1 <= self.conv_num_stages <= 4:
            raise InputError(f"A ConvNeXt has 4 stages, so `conv_num_stages` cannot be {self.conv_num_stages}.")
        if self.conv_stack_size is not None and self.conv_stack_size < 1:
            raise InputError(f"`conv_stack_size` must be at least 1, but is {self.conv_stack_size}.")
        if len({getattr(self, name) is None for name in PIXEL_STATISTICS}) > 1:
            raise InputError("Give all of `pixel_mean`, `pixel_std`, `conv_mean` and `conv_std`, or none of them.")

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        write_auto_module(save_directory, self.model_type)
        shared = copy.copy(self)
        if self.source_models:  # A folder's path is private. A Hub id stays whole.
            shared.source_models = {
                part: name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists() else Path(name).name
                for part, name in self.source_models.items()
            }
        PreTrainedConfig.save_pretrained(shared, os.fspath(save_directory), push_to_hub=push_to_hub, **kwargs)


@strict
class ViLaMRConfig(ConvBranchConfigMixin, PreTrainedConfig):
    r"""
    Configuration of a ViLaMR. The defaults are the paper's 13B model: CLIP ViT-L/14, ConvNeXt-XXL and Vicuna-13B.

    Args:
        vision_config (`PreTrainedConfig` or `dict`, *optional*):
            The ViT: CLIP, SigLIP or DINOv2. Its last layer is the feature layer.
        text_config (`PreTrainedConfig` or `dict`, *optional*):
            The language model.
        image_size (`int`, *optional*):
            Side of the square that the ViT sees. Defaults to the ViT's own.
        vision_final_norm (`bool`, *optional*, defaults to `False`):
            Whether the ViT's features pass through its final layer norm.
        conv_architecture (`str`, *optional*, defaults to `"convnext_xxlarge"`):
            Name of a ConvNeXt in timm.
        conv_model_args (`dict`, *optional*):
            Further arguments for `timm.create_model`.
        conv_num_stages (`int`, *optional*, defaults to 3):
            How many stages of the ConvNeXt are kept. The last one gives the features.
        conv_image_size (`int`, *optional*):
            Side of the square that the ConvNeXt sees. Defaults to the size at which its grid equals the ViT's.
        conv_stack_size (`int`, *optional*, defaults to 1):
            Side of the block of ConvNeXt cells under one cell of the grid. Their channels are stacked, not averaged.
        pixel_mean, pixel_std (`list[float]`, *optional*):
            How the image processor normalises `pixel_values`.
        conv_mean, conv_std (`list[float]`, *optional*):
            The normalisation that the ConvNeXt was trained with. Without it, it gets `pixel_values` as they are.
        conv_feature_norm (`bool`, *optional*, defaults to `False`):
            Whether the connector standardises each channel of the conv features over the cells of a view.
        spatial_merge_size (`int`, *optional*, defaults to 1):
            Side of the block of grid cells that becomes one token.
        num_prefix_tokens (`int`, *optional*, defaults to 24):
            Learned tokens in front of each image. 0 is the paper's "no prefix" ablation.
        use_gate (`bool`, *optional*, defaults to `True`):
            Whether a gate mixes the towers. `False`, the paper's "no gate" ablation, takes their mean.
        connector_hidden_act (`str`, *optional*, defaults to `"silu"`):
            Activation before the connector's last projection.
        image_token_id (`int`, *optional*, defaults to 32000):
            The placeholder token that image features replace.
        lm_head_bias (`bool`, *optional*, defaults to `False`):
            Whether the language model's head has a bias.
        initializer_range (`float`, *optional*, defaults to 0.02):
            Standard deviation of the connector's initial weights.
        source_models (`dict[str, str]`, *optional*):
            The pretrained model behind each part, for the model card. Nothing is loaded from these names.
    """

    model_type = "vilamr"

    sub_configs_defaults = {
        "vision_config": SubConfigSpec(
            config_class=AutoConfig,
            model_type="clip_vision_model",
            init_kwargs={
                "hidden_size": 1024,
                "intermediate_size": 4096,
                "num_hidden_layers": 23,
                "num_attention_heads": 16,
                "image_size": 336,
                "patch_size": 14,
            },
        ),
        "text_config": SubConfigSpec(
            config_class=AutoConfig,
            model_type="llama",
            init_kwargs={
                "vocab_size": 32001,
                "hidden_size": 5120,
                "intermediate_size": 13824,
                "num_hidden_layers": 40,
                "num_attention_heads": 40,
                "max_position_embeddings": 4096,
                "rms_norm_eps": 1e-5,
            },
        ),
    }

    vision_config: dict | PreTrainedConfig | None = None
    text_config: dict | PreTrainedConfig | None = None
    image_size: int | None = None
    vision_final_norm: bool = False
    conv_image_size: int | None = None
    conv_feature_norm: bool = False
    spatial_merge_size: int = 1
    num_prefix_tokens: int = 24
    connector_hidden_act: str = "silu"
    image_token_id: int = 32000
    lm_head_bias: bool = False
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.tie_word_embeddings = getattr(self.text_config, "tie_word_embeddings", False)
        self.image_size = self.image_size or cast(PreTrainedConfig, self.vision_config).image_size

        if self.spatial_merge_size < 1 or self.grid_size % self.spatial_merge_size:
            raise InputError(
                f"`spatial_merge_size={self.spatial_merge_size}` does not divide the ViT's grid of {self.grid_size} "
                "cells a side. Change it, or `image_size`."
            )
        if self.num_prefix_tokens < 0:
            raise InputError(f"`num_prefix_tokens` cannot be negative, but is {self.num_prefix_tokens}.")

    @property
    def grid_size(self) -> int:
        """Cells a side in both towers' feature grids."""
        return self.image_size // cast(PreTrainedConfig, self.vision_config).patch_size

    @property
    def image_seq_length(self) -> int:
        """Tokens that one view of an image takes, the prefix included."""
        return self.num_prefix_tokens + (self.grid_size // self.spatial_merge_size) ** 2
