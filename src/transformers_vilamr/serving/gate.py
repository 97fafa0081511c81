"""Where in an image a ViLaMR leans on each of its towers."""

import inspect

import torch
from matplotlib.figure import Figure
from PIL import Image
from transformers import BaseImageProcessor, PreTrainedModel

from ..model.modeling_vilamr import ViLaMRModel
from ..runtime.families import without_adapters


def has_gate(model: PreTrainedModel) -> bool:
    return without_adapters(model).config.model_type.startswith("vilamr")


@torch.no_grad()
def draw_gate(
    model: PreTrainedModel, processor: BaseImageProcessor, image: Image.Image
) -> tuple[Figure, dict[str, torch.Tensor]]:
    """The overlays, and each one's values by its name."""
    view, *tokens = (one.float().cpu() for one in _project_whole_view(without_adapters(model), processor, image))
    # Drawn as the towers get it, padded or stretched, so that the cells line up.
    seen = view.permute(1, 2, 0)
    if processor.do_normalize:
        seen = seen * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    extent, maps = (0, view.shape[2], 0, view.shape[1]), _conv_maps(*tokens)

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, 2), maps.items(), strict=True):
        axes.imshow(seen.clamp(0, 1), extent=extent)
        overlay = axes.imshow(values, extent=extent, alpha=0.6, cmap="coolwarm")
        axes.set(title=name, xticks=[], yticks=[])
        figure.colorbar(overlay, label="0 is all ViT, 1 is all ConvNeXt")
    return figure, maps


def _project_whole_view(
    model: PreTrainedModel, processor: BaseImageProcessor, image: Image.Image
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The view of the whole image as the towers get it, and its (rows, columns, hidden) of ViT, conv and gate."""
    base = model.model
    if isinstance(base, ViLaMRModel):
        connector, token_size = base.connector, model.config.vision_config.patch_size * model.config.spatial_merge_size
        pixel_values = processor(image, max_tiles=1, return_tensors="pt").to(model.device, model.dtype)["pixel_values"]
        view, features = pixel_values[0, :3], base.get_tower_features(pixel_values)
    else:
        connector, token_size = base.conv_gate, model.config.token_size
        inputs = processor(image, return_tensors="pt").to(model.device, model.dtype)
        inputs = {
            name: inputs[name] for name in inspect.signature(base.get_image_features).parameters if name in inputs
        }
        *_, view = base.split_views(**inputs)  # Tiles come before the whole view.
        features = torch.cat(list(base.get_tower_features(**inputs).pooler_output))
    rows, columns = (side // token_size for side in view.shape[1:])
    vision, conv = (
        tokens.flatten(0, -2)[-rows * columns :].unflatten(0, (rows, columns)) for tokens in connector.project(features)
    )
    return view, vision, conv, connector.conv_share(vision, conv)


def _conv_maps(vision: torch.Tensor, conv: torch.Tensor, gate: torch.Tensor) -> dict[str, torch.Tensor]:
    """For each token, from 0 (all ViT) to 1 (all ConvNeXt)."""
    # An open gate lets nothing through if the conv projection is near zero, as a new graft's is.
    from_vision, from_conv = ((1 - gate) * vision).norm(dim=-1), (gate * conv).norm(dim=-1)
    return {"Gate": gate.mean(-1), "ConvNeXt's share of the token": from_conv / (from_vision + from_conv)}
