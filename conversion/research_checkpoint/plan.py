"""Decides from names and shapes alone what becomes of each tensor, so that a mistake shows before any writing."""

import dataclasses

import torch

from transformers_vilamr import ViLaMRConfig, ViLaMRForConditionalGeneration
from transformers_vilamr.errors import InputError

from .files import StoredTensor
from .keys import FORK_CONV_TOWER, FORK_VISION_TOWER, rename_key, split_lora_name, vit_layer, why_unused
from .release import Release
from .towers import ConvTower, VisionTower

# source -> "used" -> {its key: our name}, and "unused" -> {its key: why}
Report = dict[str, dict[str, dict[str, str]]]
Shape = tuple[int, ...]

EMBEDDINGS = "model.language_model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_PREFIX = "model.connector.prefix"


@dataclasses.dataclass
class Weight:
    """How to make one tensor of the converted model."""

    shape: Shape
    stored: StoredTensor
    lora: dict[str, StoredTensor]
    lora_scale: float | None

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.stored.dtype.itemsize

    def build(self) -> torch.Tensor:
        tensor = self.stored.read()
        if self.lora and self.lora_scale is not None:
            down, up = (self.lora[matrix].read().float() for matrix in "AB")
            tensor = tensor.float().addmm_(up, down, alpha=self.lora_scale).to(tensor.dtype)
        if tensor.shape[1:] == self.shape[1:] and len(tensor) + 1 == self.shape[0]:
            # The image token's row. A mean cannot outscore the other tokens. Chunks avoid a float32 copy of it all.
            total = torch.stack([rows.float().sum(0) for rows in tensor.split(4096)]).sum(0, keepdim=True)
            tensor = torch.cat([tensor, (total / len(tensor)).to(tensor.dtype)])
        return tensor.view(self.shape)


def plan_weights(
    config: ViLaMRConfig, release: Release, vision_tower: VisionTower, conv_tower: ConvTower
) -> tuple[dict[str, Weight], Report]:
    shapes = _model_shapes(config)
    report: Report = {}
    chosen: dict[tuple[str, str | None], StoredTensor] = {}

    def record(tensor: StoredTensor, fate: str, detail: str) -> None:
        entry = report.setdefault(tensor.source, {"used": {}, "unused": {}})
        entry["used"].pop(tensor.key, None)
        entry[fate][tensor.key] = detail

    for tensor in release.stale_tensors:
        record(tensor, "unused", "from before the checkpoint's own training")
    for full_name, tensor in _named_tensors(release, vision_tower, conv_tower):
        name, matrix = split_lora_name(full_name) if release.lora_scale is not None else (full_name, None)
        if name in shapes:
            if replaced := chosen.get((name, matrix)):
                record(replaced, "unused", f"replaced from {tensor.file.name}")
            chosen[name, matrix] = tensor
            record(tensor, "used", name)
        elif reason := why_unused(name, vision_tower.config.num_hidden_layers):
            record(tensor, "unused", reason)
        else:
            raise InputError(f"The {tensor.source} has an unknown tensor, {tensor.key}. {_remedy(name)}")

    if missing := [name for name in shapes if (name, None) not in chosen]:
        raise InputError(f"No tensor was found for {len(missing)} weights, such as {missing[0]}. {_remedy(missing[0])}")
    weights = {}
    for name, shape in shapes.items():
        lora = {matrix: chosen[name, matrix] for matrix in "AB" if (name, matrix) in chosen}
        weights[name] = Weight(shape, chosen[name, None], lora, release.lora_scale)
        _check_shapes(name, weights[name], release.config["vocab_size"])
    return weights, report


def _model_shapes(config: ViLaMRConfig) -> dict[str, Shape]:
    with torch.device("meta"):
        state = ViLaMRForConditionalGeneration(config).state_dict()
    if config.tie_word_embeddings:
        del state[_HEAD]
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def _named_tensors(
    release: Release, vision_tower: VisionTower, conv_tower: ConvTower
) -> list[tuple[str, StoredTensor]]:
    """Every tensor under our name for it. Of two with the same name, the later one is the more trained."""
    named = [(rename_key(tensor.key), tensor) for tensor in release.model_tensors]
    # A tower in the checkpoint may have been tuned, so its release never replaces or completes it.
    if not any(name.startswith("model.vision_tower.") for name, _ in named):
        named += [(rename_key(FORK_VISION_TOWER + tensor.key), tensor) for tensor in vision_tower.tensors()]
    if not any(name.startswith("model.conv_tower.") for name, _ in named):
        named += [(rename_key(FORK_CONV_TOWER + tensor.key), tensor) for tensor in conv_tower.tensors()]

    # The feature layer counts from the end, so a wrong depth would pick another layer with every shape still right.
    depth = len({vit_layer(name) for name, _ in named} - {None})
    if depth != vision_tower.depth:
        raise InputError(
            f"{vision_tower.repository} has {vision_tower.depth} layers, but the weights have {depth}. "
            "Give the CLIP that the checkpoint was trained on with --vision-tower."
        )
    return named + [(rename_key(tensor.key), tensor) for tensor in release.trained_tensors]


def _check_shapes(name: str, weight: Weight, stored_vocab_size: int) -> None:
    stored_shapes = {
        _PREFIX: (1, *weight.shape),
        **dict.fromkeys([EMBEDDINGS, _HEAD], (stored_vocab_size, *weight.shape[1:])),
    }
    expected, stored = stored_shapes.get(name, weight.shape), weight.stored
    if stored.shape != expected:
        raise InputError(f"The {stored.source}'s {stored.key} is {stored.shape}, not {expected}. {_remedy(name)}")
    if not stored.dtype.is_floating_point or stored.dtype.itemsize < 2:
        raise InputError(f"The {stored.source}'s {stored.key} is quantised. Convert the unquantised weights.")
    if weight.lora:
        down, up = (weight.lora[matrix].shape if matrix in weight.lora else () for matrix in "AB")
        if not (len(down) == len(up) == 2 and down[0] == up[1] and (up[0], down[1]) == expected):
            raise InputError(
                f"The adapter's matrices for {name} are A {down} and B {up}, which do not make {expected}. "
                "Check that the adapter is complete."
            )


def _remedy(name: str) -> str:
    if name.startswith(("model.conv_tower.", "model.connector.conv_proj.")):
        return "Check that --conv-tower is the ConvNeXt that the checkpoint was trained on."
    if name.startswith("model.vision_tower."):
        return "Check that --vision-tower is the CLIP that the checkpoint was trained on."
    return "Check that the files are complete and from the ViLaMR authors' code, and that any --language-model fits."
