"""`vilamr graft`, `assemble` and `merge`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..constants import DEFAULT_CONV_TOWER, DEFAULT_DONOR
from .options import DtypeName

app = typer.Typer()

Output = Annotated[Path, typer.Option(help="A new folder for the model.")]
ConvTower = Annotated[str, typer.Option(help="Hub id or folder of a timm ConvNeXt.")]
MaxTiles = Annotated[int, typer.Option(min=1, help="From 4 to 36, images are also cut into tiles.")]
Dtype = Annotated[DtypeName | None, typer.Option(help="Defaults to the source's, or to float32 where that is faster.")]
PrefixTokens = Annotated[int, typer.Option(min=0, help="Learned tokens in front of each image.")]
Gate = Annotated[bool, typer.Option(help="Mix the towers with a gate, or take their mean.")]


@app.command()
def graft(
    output: Output,
    donor: Annotated[str, typer.Argument(help="A SmolVLM or a LLaVA-1.5.")] = DEFAULT_DONOR,
    conv_tower: ConvTower = DEFAULT_CONV_TOWER,
    max_tiles: MaxTiles = 1,
    num_prefix_tokens: PrefixTokens = 0,
    gate: Gate = True,
    dtype: Dtype = None,
) -> None:
    """Make a ViLaMR that starts out equal to a trained model."""
    from ..building import graft as grafting
    from ..checkpoints.saving import check_is_free, save_whole

    check_is_free(output)
    options: dict[str, Any] = {"num_prefix_tokens": num_prefix_tokens, "use_gate": gate, "max_tiles": max_tiles}
    save_whole(output, *grafting.graft(donor, conv_tower, dtype=dtype and dtype.value, **options))
    typer.echo(f"Saved to {output}.")


@app.command()
def assemble(
    output: Output,
    language_model: Annotated[str, typer.Option(help="Hub id or folder of a causal language model.")],
    vision_tower: Annotated[str, typer.Option(help="Hub id or folder of a CLIP, SigLIP or DINOv2.")],
    conv_tower: ConvTower = DEFAULT_CONV_TOWER,
    image_size: Annotated[int | None, typer.Option(min=1, help="Defaults to the ViT's own.")] = None,
    spatial_merge_size: Annotated[int, typer.Option(min=1, help="Side of the block that becomes one token.")] = 1,
    conv_feature_norm: Annotated[bool, typer.Option(help="Standardise each channel of the conv features.")] = False,
    max_tiles: MaxTiles = 1,
    num_prefix_tokens: PrefixTokens = 24,
    gate: Gate = True,
    dtype: Dtype = None,
) -> None:
    """Make a ViLaMR from three parts, as the paper does. It needs Stage I before it can see."""
    from ..building import assemble as assembling
    from ..checkpoints.saving import check_is_free, save_whole

    check_is_free(output)
    model, processor = assembling.assemble(
        language_model,
        vision_tower,
        conv_tower,
        max_tiles=max_tiles,
        dtype=dtype and dtype.value,
        image_size=image_size,
        spatial_merge_size=spatial_merge_size,
        conv_feature_norm=conv_feature_norm,
        num_prefix_tokens=num_prefix_tokens,
        use_gate=gate,
    )
    save_whole(output, model, processor)
    typer.echo(f"Saved to {output}.")


@app.command()
def merge(
    adapter: Annotated[str, typer.Argument(help="The adapter's folder or Hub id.")],
    output: Output,
    dtype: Annotated[DtypeName, typer.Option(help="Half precision rounds small changes away.")] = DtypeName.float32,
) -> None:
    """Fold an adapter into its base."""
    from ..checkpoints import merging

    merging.merge(adapter, output, dtype.value)
    typer.echo(f"Saved to {output}.")
