"""
Show where a ViLaMR leans on each of its towers.

    python examples/show_gate.py outputs/puzzlevqa puzzle.png --output gate.png
"""

import argparse
import inspect

import torch
from matplotlib.figure import Figure
from PIL import Image
from transformers import AutoModel, AutoProcessor, BaseImageProcessor, PreTrainedModel

import transformers_vilamr as vilamr
from transformers_vilamr.media import load_image


@torch.no_grad()
def project_whole_view(
    model: PreTrainedModel, processor: BaseImageProcessor, image: Image.Image
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The view of the whole image as the towers get it, and its (rows, columns, hidden) of ViT, conv and gate."""
    base = model.model
    if isinstance(base, vilamr.ViLaMRModel):
        connector, token_size = base.connector, model.config.vision_config.patch_size * model.config.spatial_merge_size
        pixel_values = processor(image, max_tiles=1, return_tensors="pt")["pixel_values"]
        view, features = pixel_values[0, :3], base.get_tower_features(pixel_values)
    else:
        connector, token_size = base.conv_gate, model.config.token_size
        inputs = processor(image, return_tensors="pt")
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


def conv_maps(vision: torch.Tensor, conv: torch.Tensor, gate: torch.Tensor) -> dict[str, torch.Tensor]:
    """For each token, from 0 (all ViT) to 1 (all ConvNeXt)."""
    # An open gate lets nothing through if the conv projection is near zero, as a new graft's is.
    from_vision, from_conv = ((1 - gate) * vision).norm(dim=-1), (gate * conv).norm(dim=-1)
    return {"Gate": gate.mean(-1), "ConvNeXt's share of the token": from_conv / (from_vision + from_conv)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a ViLaMR's folder or Hub id")
    parser.add_argument("image")
    parser.add_argument("--output", default="gate.png")
    arguments = parser.parse_args()

    model = AutoModel.from_pretrained(arguments.model, dtype=torch.float32)
    images = AutoProcessor.from_pretrained(arguments.model).image_processor
    view, vision, conv, gate = project_whole_view(model, images, load_image(arguments.image))
    # Drawn as the towers get it, padded or stretched, so that the cells line up.
    seen = view.permute(1, 2, 0)
    if images.do_normalize:
        seen = seen * torch.tensor(images.image_std) + torch.tensor(images.image_mean)
    extent = (0, view.shape[2], 0, view.shape[1])

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, 2), conv_maps(vision, conv, gate).items(), strict=True):
        axes.imshow(seen.clamp(0, 1), extent=extent)
        overlay = axes.imshow(values, extent=extent, alpha=0.6, cmap="coolwarm")
        axes.set(title=name, xticks=[], yticks=[])
        figure.colorbar(overlay, label="0 is all ViT, 1 is all ConvNeXt")
        print(f"{name}: {values.mean():.3f} on average, from {values.min():.3f} to {values.max():.3f}")
    figure.savefig(arguments.output)


if __name__ == "__main__":
    main()
