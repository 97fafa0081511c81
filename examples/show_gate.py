"""
Show where a ViLaMR leans on each of its towers.

    python examples/show_gate.py outputs/puzzlevqa puzzle.png --output gate.png
"""

import argparse
import math

import torch
from matplotlib.figure import Figure
from transformers import AutoModel, AutoProcessor

import transformers_vilamr as vilamr
from transformers_vilamr.media import load_image


@torch.no_grad()
def conv_maps(model: vilamr.ViLaMRForConditionalGeneration, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
    """For each token of one view, from 0 (all ViT) to 1 (all ConvNeXt)."""
    connector = model.model.connector
    vision, conv = connector.project(model.model.get_tower_features(pixel_values))
    gate = connector.conv_share(vision, conv)
    # An open gate lets nothing through if the conv projection is near zero, as a new graft's is.
    from_vision, from_conv = ((1 - gate) * vision).norm(dim=-1), (gate * conv).norm(dim=-1)
    maps = {"Gate": gate.mean(-1), "ConvNeXt's share of the token": from_conv / (from_vision + from_conv)}
    side = math.isqrt(vision.shape[1])
    return {name: values.view(side, side) for name, values in maps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a ViLaMR's folder or Hub id")
    parser.add_argument("image")
    parser.add_argument("--output", default="gate.png")
    arguments = parser.parse_args()

    model = AutoModel.from_pretrained(arguments.model, dtype=torch.float32)
    images = AutoProcessor.from_pretrained(arguments.model).image_processor
    pixel_values = images(load_image(arguments.image), max_tiles=1, return_tensors="pt")["pixel_values"]
    # Drawn as the towers get it, padded or stretched, so that the cells line up.
    seen = pixel_values[0].permute(1, 2, 0) * torch.tensor(images.image_std) + torch.tensor(images.image_mean)

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, 2), conv_maps(model, pixel_values).items(), strict=True):
        axes.imshow(seen.clamp(0, 1), extent=(0, 1, 0, 1))
        overlay = axes.imshow(values, extent=(0, 1, 0, 1), alpha=0.6, cmap="coolwarm")
        axes.set(title=name, xticks=[], yticks=[])
        figure.colorbar(overlay, label="0 is all ViT, 1 is all ConvNeXt")
        print(f"{name}: {values.mean():.3f} on average, from {values.min():.3f} to {values.max():.3f}")
    figure.savefig(arguments.output)


if __name__ == "__main__":
    main()
