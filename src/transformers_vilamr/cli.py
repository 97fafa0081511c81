"""The `vilamr` command."""

import dataclasses
import enum
import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import huggingface_hub
import torch
import transformers
import typer

from .building import graft as grafting
from .building import merge as merging
from .building.loading import load_pretrained
from .building.output import check_is_free, save_whole
from .building.parts import DEFAULT_CONV_TOWER
from .data.prompts import STRATEGIES
from .generation.api import generate
from .hardware import default_device
from .media import media_kind

app = typer.Typer(
    help="Teach vision-language models to look before they reason.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

StrategyName = enum.StrEnum("StrategyName", {name: name for name in STRATEGIES})  # type: ignore[misc]
DtypeName = enum.StrEnum("DtypeName", ["float32", "bfloat16", "float16"])

Output = Annotated[Path, typer.Option(help="A new folder for the model.")]
ConvTower = Annotated[str, typer.Option(help="Hub id or folder of a timm ConvNeXt.")]
MaxTiles = Annotated[int, typer.Option(min=1, max=36, help="With 4 or more, images are also cut into tiles.")]
Dtype = Annotated[DtypeName | None, typer.Option(help="Defaults to the source's, or to float32 where that is faster.")]
PrefixTokens = Annotated[int, typer.Option(min=0, help="Learned tokens in front of each image.")]
Gate = Annotated[bool, typer.Option(help="Mix the towers with a gate, or take their mean.")]


@app.command()
def ask(
    files: Annotated[list[Path], typer.Argument(help="Images or audio clips.")],
    question: str,
    model: Annotated[str | None, typer.Option(help="Hub id or folder. Defaults to the SmolVLM graft.")] = None,
    strategy: Annotated[StrategyName | None, typer.Option(help="Defaults to the model's own, or to cod.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="An option to choose from. Repeat it for each.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 512,
    max_description_tokens: Annotated[int, typer.Option(min=1)] = 256,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole reply as JSON.")] = False,
) -> None:
    """Answer a question about an image, showing the description and then the answer as they come."""
    example: dict[str, Any] = {"question": question, "choices": choice, "images": [], "audios": []}
    for file in files:
        example[f"{media_kind(file)}s"].append(file)
    loaded, processor = load_pretrained(model)
    stages: list[str] = []

    def show(stage: str, text: str) -> None:
        if stage not in stages:
            heading = "Description: " if stage == "description" else "Reply: "
            typer.secho("\n\n" * bool(stages) + heading, nl=False, bold=True)
            stages.append(stage)
        typer.echo(text, nl=False)

    [reply] = generate(
        loaded.to(default_device()),
        processor,
        [example],
        strategy and strategy.value,  # type: ignore[arg-type]
        max_new_tokens=max_new_tokens,
        max_description_tokens=max_description_tokens,
        on_text=None if as_json else show,
    )
    typer.echo(json.dumps(dataclasses.asdict(reply), ensure_ascii=False) if as_json else "")
    if reply.finish_reason == "length":
        typer.echo(f"The reply was cut off after {reply.new_tokens} tokens. Raise --max-new-tokens.", err=True)


@app.command()
def graft(
    output: Output,
    donor: Annotated[str, typer.Argument(help="A SmolVLM or a LLaVA-1.5.")] = grafting.DEFAULT_DONOR,
    conv_tower: ConvTower = DEFAULT_CONV_TOWER,
    max_tiles: MaxTiles = 1,
    num_prefix_tokens: PrefixTokens = 0,
    gate: Gate = True,
    dtype: Dtype = None,
) -> None:
    """Make a ViLaMR that starts out equal to a trained model."""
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
    conv_feature_norm: Annotated[bool, typer.Option(help="Normalise the conv features.")] = False,
    max_tiles: MaxTiles = 1,
    num_prefix_tokens: PrefixTokens = 24,
    gate: Gate = True,
    dtype: Dtype = None,
) -> None:
    """Make a ViLaMR from three parts, as the paper does. It needs Stage I before it can see."""
    from .building import assemble as assembling  # It imports trl, which `ask` need not wait for.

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


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def train(context: typer.Context, recipe: Annotated[Path, typer.Argument(help="A YAML file of settings.")]) -> None:
    """Tune a model. A flag overrides any field of the recipe, as in --learning_rate 1e-4."""
    from .training.recipe import run_recipe  # It imports trl, which `ask` need not wait for.

    trainer = run_recipe(recipe, context.args)
    trainer.accelerator.print(f"Saved to {trainer.args.output_dir}.")


@app.command()
def merge(
    adapter: Annotated[str, typer.Argument(help="The adapter's folder or Hub id.")],
    output: Output,
    dtype: Annotated[DtypeName, typer.Option(help="Half precision rounds small changes away.")] = DtypeName.float32,
) -> None:
    """Fold an adapter into its base."""
    merging.merge(adapter, output, dtype.value)
    typer.echo(f"Saved to {output}.")


def main() -> None:
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(_only_slow_bars)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    try:
        app(prog_name="vilamr")
    except (ValueError, OSError, ImportError, torch.OutOfMemoryError) as error:
        sys.exit("Error: " + " ".join(str(error).split()))


def _only_slow_bars(make_bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return make_bar(*args, **{"delay": 3, "leave": False} | kwargs)


if __name__ == "__main__":
    main()
