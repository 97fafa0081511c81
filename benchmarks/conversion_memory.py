"""Peak memory of the converter on synthetic checkpoints of growing size, with the layers of the released 13B model."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "conversion" / "convert_research_checkpoint.py"
HIDDEN, INTERMEDIATE, VOCABULARY = 5120, 13824, 32000
# The towers are small stand-ins. The real ones would add shards, but no tensor larger than a layer's.
CONV_TOWER, VIT_WIDTH, CONV_WIDTH = "test_convnext", 32, 48

Shapes = dict[str, tuple[int, ...]]


def shard_shapes(num_layers: int, layers_per_shard: int, tower_shapes: Shapes) -> Iterator[Shapes]:
    connector = {"proj_dn1": VIT_WIDTH, "proj_dn2": CONV_WIDTH, "gate": 2 * HIDDEN, "proj_up": HIDDEN}
    yield {
        **tower_shapes,
        **{f"model.mm_projector.{name}.weight": (HIDDEN, width) for name, width in connector.items()},
        **{f"model.mm_projector.{name}.bias": (HIDDEN,) for name in connector},
        "model.mm_projector.register_token_embedding": (1, 24, HIDDEN),
        "model.embed_tokens.weight": (VOCABULARY, HIDDEN),
        "model.norm.weight": (HIDDEN,),
        "lm_head.weight": (VOCABULARY, HIDDEN),
    }
    layer: Shapes = {
        **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"},
        **{f"mlp.{name}_proj": (INTERMEDIATE, HIDDEN) for name in ("gate", "up")},
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
    }
    for first in range(0, num_layers, layers_per_shard):
        indexes = range(first, min(first + layers_per_shard, num_layers))
        yield {f"model.layers.{index}.{name}.weight": shape for index in indexes for name, shape in layer.items()}


def write_checkpoint(root: Path, num_layers: int, layers_per_shard: int, pickled: bool) -> None:
    # Imported here, in a worker: a child's peak memory counts from its parent's, so the parent must stay small.
    import timm
    import torch
    import transformers as hf
    from safetensors.torch import save_file

    vit_config = hf.CLIPVisionConfig(hidden_size=VIT_WIDTH, num_attention_heads=2, image_size=336, patch_size=14)
    vit_config.intermediate_size = VIT_WIDTH
    vit_config.save_pretrained(root / "clip")
    hf.CLIPImageProcessor().save_pretrained(root / "clip")
    towers = {
        "model.vision_tower.vision_tower.vision_model": hf.CLIPVisionModel(vit_config),
        "model.convnext_xxl.visual.trunk": timm.create_model(CONV_TOWER),
    }
    shapes = {
        f"{name}.{key}": tuple(value.shape) for name in towers for key, value in towers[name].state_dict().items()
    }

    folder = root / "checkpoint"
    pieces = ["<unk>", "<s>", "</s>", "▁", "A"]
    hf.LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}).save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"piece{index}": index for index in range(len(pieces), VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {
        "model_type": "llava_llama",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": num_layers,
        "num_attention_heads": 40,
        "mm_projector_type": "gate_mixer",
        "mm_num_register_tokens": 24,
        "mm_hidden_size": VIT_WIDTH,
        "mm_vision_select_layer": -2,
        "mm_vision_tower": str(root / "clip"),
        "vision_tower_mix": True,
    }
    (folder / "config.json").write_text(json.dumps(config))

    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shard_shapes(num_layers, layers_per_shard, shapes), start=1):
        filename = f"{stem}-{number:05d}.{suffix}"
        save = torch.save if pickled else save_file
        save({key: torch.ones(shape, dtype=torch.bfloat16) for key, shape in shard.items()}, folder / filename)
        weight_map |= dict.fromkeys(shard, filename)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def measure(root: Path) -> tuple[float, float]:
    """Peak resident gigabytes and seconds of one conversion. Mapped pages of files count too."""
    command = [sys.executable, str(SCRIPT), f"{root}/checkpoint", f"--output={root}/out", f"--conv-tower={CONV_TOWER}"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The conversion failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 6, 12], help="0.63 GB each; the 13B model has 40")
    parser.add_argument("--layers-per-shard", type=int, default=2)
    parser.add_argument("--pickled", action="store_true", help="write .bin shards, as Vicuna's own release has")
    parser.add_argument("--scratch", help="a folder on a disk with room for twice the largest checkpoint")
    args = parser.parse_args()

    print("| Layers | Checkpoint (GB) | Shards | Peak memory (GB) | Peak / checkpoint | Seconds |\n" + "|---" * 6 + "|")
    for num_layers in args.layers:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            root = Path(scratch)
            with ProcessPoolExecutor(1) as worker:
                worker.submit(write_checkpoint, root, num_layers, args.layers_per_shard, args.pickled).result()
            sizes = [file.stat().st_size / 1e9 for file in (root / "checkpoint").glob("*model-*")]
            peak, seconds = measure(root)
        size = sum(sizes)
        print(
            f"| {num_layers} | {size:.1f} | {len(sizes)} | {peak:.2f} | {peak / size:.2f} | {seconds:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
