"""
Show where a ViLaMR leans on each of its towers.

    python examples/show_gate.py outputs/puzzlevqa puzzle.png --output gate.png
"""

import argparse

import torch
from transformers import AutoModel, AutoProcessor

from transformers_vilamr.media import load_image
from transformers_vilamr.serving.gate import draw_gate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a ViLaMR's folder or Hub id")
    parser.add_argument("image")
    parser.add_argument("--output", default="gate.png")
    arguments = parser.parse_args()

    model = AutoModel.from_pretrained(arguments.model, dtype=torch.float32)
    images = AutoProcessor.from_pretrained(arguments.model).image_processor
    figure, maps = draw_gate(model, images, load_image(arguments.image))
    for name, values in maps.items():
        print(f"{name}: {values.mean():.3f} on average, from {values.min():.3f} to {values.max():.3f}")
    figure.savefig(arguments.output)


if __name__ == "__main__":
    main()
