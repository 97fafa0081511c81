"""`vilamr graft`, `assemble`, `merge` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from ..constants import DEFAULT_CONV_TOWER, DEFAULT_DONOR
from .options import DtypeName, given, option
lazy from ..building import assemble as assembling
lazy from ..building import graft as grafting
lazy from ..checkpoints import exporting, merging
lazy from ..checkpoints.saving import check_is_free, save_whole

Output = Annotated[Path, option("A new folder for the model.")]
ConvTower = Annotated[str, option("Hub id or folder of a timm ConvNeXt.")]
MaxTiles = Annotated[int, option("From 4 to 36, images are also cut into tiles.", min=1)]
Dtype = Annotated[DtypeName | None, option("Defaults to the source's, or to float32 where that is faster.")]
PrefixTokens = Annotated[int, option("Learned tokens in front of each image.", min=0)]
ConvImageSize = Annotated[int | None, option("The side at which the conv tower sees the image.", min=1)]
Gate = Annotated[bool, option("Mix the towers with a gate, or take their mean.")]


def graft(
    output: Output,
    donor: Annotated[str, typer.Argument(help="A Qwen, Gemma, InternVL, LFM, SmolVLM or other VLM.")] = DEFAULT_DONOR,
    conv_tower: ConvTower = DEFAULT_CONV_TOWER,
    conv_image_size: ConvImageSize = None,
    max_tiles: MaxTiles = 1,
    num_prefix_tokens: PrefixTokens = 0,
    gate: Gate = True,
    dtype: Dtype = None,
) -> None:
    """Make a ViLaMR that starts out equal to a trained model."""
    check_is_free(output)
    options = given(num_prefix_tokens=num_prefix_tokens, use_gate=gate, max_tiles=max_tiles)
    options |= given(conv_image_size=conv_image_size)
    save_whole(output, *grafting.graft(donor, conv_tower, dtype=dtype, device="cpu", **options))
    typer.echo(f"Saved to {output}.")


def assemble(
    output: Output,
    language_model: Annotated[str, option("Hub id or folder of a causal language model.")],
    vision_tower: Annotated[str, option("Hub id or folder of a CLIP, SigLIP or DINOv2.")],
    conv_tower: ConvTower = DEFAULT_CONV_TOWER,
    image_size: Annotated[int | None, option("Defaults to the ViT's own.", min=1)] = None,
    conv_image_size: ConvImageSize = None,
    spatial_merge_size: Annotated[int, option("Side of the block that becomes one token.", min=1)] = 1,
    conv_feature_norm: Annotated[bool, option("Standardise each channel of the conv features.")] = False,
    max_tiles: MaxTiles = 1,
    num_prefix_tokens: PrefixTokens = 24,
    gate: Gate = True,
    dtype: Dtype = None,
) -> None:
    """Make a ViLaMR from three parts, as the paper does. It needs Stage I before it can see."""
    check_is_free(output)
    options = given(num_prefix_tokens=num_prefix_tokens, use_gate=gate, max_tiles=max_tiles)
    options |= given(conv_image_size=conv_image_size)
    options |= given(image_size=image_size, spatial_merge_size=spatial_merge_size, conv_feature_norm=conv_feature_norm)
    save_whole(output, *assembling.assemble(language_model, vision_tower, conv_tower, dtype=dtype, **options))
    typer.echo(f"Saved to {output}.")


def merge(
    adapter: Annotated[str, typer.Argument(help="The adapter's folder or Hub id.")],
    output: Output,
    dtype: Annotated[DtypeName, option("Half precision rounds small changes away.")] = "float32",
) -> None:
    """Fold an adapter into its base."""
    merging.merge(adapter, output, dtype)
    typer.echo(f"Saved to {output}.")


def export(
    model: Annotated[str, typer.Argument(help="A model, an adapter or a trainer's folder, or a Hub id.")],
    output: Output,
    dtype: Annotated[DtypeName | None, option("Defaults to the model's own, or to float32 for an adapter.")] = None,
) -> None:
    """Write a whole model that Transformers and vLLM load without this package."""
    exporting.export(model, output, dtype)
    typer.echo(f"Saved to {output}. Its README.md says how to serve it.")
