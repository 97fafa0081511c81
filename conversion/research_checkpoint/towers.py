"""The towers' own releases. They give the architectures always, and the weights if the checkpoint has none."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import timm
from transformers import AutoImageProcessor, CLIPVisionConfig

from transformers_vilamr import ViLaMRImageProcessor
from transformers_vilamr.errors import InputError

from .files import MODEL_WEIGHTS, Name, Repository, StoredTensor

PAPER_VISION_TOWER = "openai/clip-vit-large-patch14-336"
PAPER_CONV_TOWER = "timm/convnext_xxlarge.clip_laion2b_soup"


class VisionTower:
    def __init__(self, name: Name | None, fork_config: dict[str, Any]) -> None:
        named = fork_config["mm_vision_tower"]
        # The releases name it by a path on the authors' disk.
        default = PAPER_VISION_TOWER if Path(named).name == Path(PAPER_VISION_TOWER).name else named
        try:
            self.repository = Repository(name or default, "vision tower")
            fields = self.repository.read_json("config.json")
        except (InputError, OSError) as error:
            raise InputError(f"{error} --vision-tower takes the folder or Hub id of the CLIP.") from None
        if fields.get("model_type") not in ("clip", "clip_vision_model"):
            raise InputError(f"{self.repository} is not a CLIP. Give '{named}' with --vision-tower.")

        self.config = CLIPVisionConfig.from_pretrained(self.repository.name)
        if self.config.hidden_size != fork_config["mm_hidden_size"]:
            raise InputError(
                f"{self.repository} is {self.config.hidden_size} wide, but the checkpoint was trained on one that is "
                f"{fork_config['mm_hidden_size']} wide. Give that one with --vision-tower."
            )
        self.depth = self.config.num_hidden_layers
        layer = fork_config["mm_vision_select_layer"]
        self.config.num_hidden_layers = layer if layer >= 0 else self.depth + 1 + layer
        if not 1 <= self.config.num_hidden_layers <= self.depth:
            raise InputError(f"{self.repository} has no layer {layer} to take features from. Check --vision-tower.")

    def image_processor(self, aspect_ratio: str) -> ViLaMRImageProcessor:
        clip = AutoImageProcessor.from_pretrained(self.repository.name, trust_remote_code=False)
        return ViLaMRImageProcessor(
            size={"height": self.config.image_size, "width": self.config.image_size},
            image_mean=clip.image_mean,
            image_std=clip.image_std,
            resample=clip.resample,
            # The fork's "square" leaves the image to CLIP's processor, which crops its centre.
            fit="pad" if aspect_ratio == "pad" else "crop",
        )

    def tensors(self) -> list[StoredTensor]:
        return self.repository.require_tensors(*MODEL_WEIGHTS)


@dataclasses.dataclass(frozen=True)
class ConvTower:
    name: str
    architecture: str
    model_args: dict[str, Any] | None = None

    def tensors(self) -> list[StoredTensor]:
        if self.name == self.architecture and not Path(self.name).is_dir():
            raise InputError(
                f"The checkpoint holds no conv tower, and '{self.name}' names only an architecture. "
                f"Give --conv-tower a folder, or a name with its weights' tag such as '{PAPER_CONV_TOWER}'."
            )
        return Repository(self.name, "conv tower").require_tensors(*MODEL_WEIGHTS)


def find_conv_tower(name: Name | None) -> ConvTower:
    """Take a folder in timm's format, a Hub id, or timm's own name, for which nothing is downloaded yet."""
    name = os.fspath(name or PAPER_CONV_TOWER).removeprefix("hf-hub:")
    architecture, _, tag = name.removeprefix("timm/").partition(".")
    if Path(name).is_dir() or not timm.is_model(architecture):
        fields = Repository(name, "conv tower").read_json("config.json")
        if not timm.is_model(fields.get("architecture", "")):
            raise InputError(f"The conv tower '{name}' is not a timm model. Give a timm ConvNeXt with --conv-tower.")
        model_args = {key: value for key, value in (fields.get("model_args") or {}).items() if key != "num_classes"}
        return ConvTower(name, fields["architecture"], model_args or None)
    return ConvTower(f"timm/{architecture}.{tag}" if tag else architecture, architecture)
