"""Releases in the layouts of the authors' fork, made from one full checkpoint."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoProcessor

from conversion.research_checkpoint.convert import convert

VIT = "model.vision_tower.vision_tower."
CONVNEXT = "model.convnext_xxl.visual.trunk."
CONNECTOR = "model.mm_projector."
IMAGE_ID = -200  # Where the fork splices in the image's features.


def read_weights(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def only(weights, prefix):
    return {key: value for key, value in weights.items() if key.startswith(prefix)}


def without(weights, *prefixes):
    return {key: value for key, value in weights.items() if not key.startswith(prefixes)}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def writable_copy(source, folder, ignore=()):
    folder.mkdir(parents=True)
    for file in source.iterdir():
        if not any(file.match(pattern) for pattern in ignore):
            shutil.copyfile(file, folder / file.name)
    return folder


class Reference:
    """A full checkpoint with its CLIP and its expected outputs, and variants of it under `scratch`."""

    def __init__(self, folder, scratch):
        self.folder, self.scratch = folder, scratch
        self.checkpoint = folder / "checkpoint"
        self.output = scratch / "out"
        self.weights = read_weights(self.checkpoint)
        self.cases = json.loads((folder / "cases.json").read_text())

    def convert(self, checkpoint=None, output=None, **options):
        defaults = {"vision_tower": self.folder / "clip", "conv_tower": "test_convnext"}
        return convert(checkpoint or self.checkpoint, output or self.output, **defaults | options)

    def load(self):
        model, info = AutoModel.from_pretrained(self.output, dtype=torch.float32, output_loading_info=True)
        assert not any(info.values())
        return model, AutoProcessor.from_pretrained(self.output)

    def full_model(self, weights, name="variant", **config):
        folder = writable_copy(self.checkpoint, self.scratch / name, ignore=["model*"])
        save_file(weights, folder / "model.safetensors")
        edit_json(folder / "config.json", **config)
        return folder

    def base_model(self, dtype=torch.bfloat16):
        """As Vicuna is released: pickled shards that hold the rotary buffers too."""
        folder = writable_copy(self.checkpoint, self.scratch / "base", ignore=["model*"])
        edit_json(folder / "config.json", model_type="llama")
        weights = without(self.weights, "model.vision_tower.", "model.convnext_xxl.", CONNECTOR)
        weights = {key: value.to(dtype) for key, value in weights.items()}
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        weight_map = {key: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, key in enumerate(weights)}
        for shard in set(weight_map.values()):
            torch.save({key: weights[key] for key in weights if weight_map[key] == shard}, folder / shard)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return folder

    def tower_releases(self):
        """The options that name both towers' own releases, which hold the checkpoint's weights."""
        clip = writable_copy(self.folder / "clip", self.scratch / "clip", ignore=["model*"])
        weights = {key.removeprefix(VIT): value.float() for key, value in only(self.weights, VIT).items()}
        weights |= {"logit_scale": torch.ones(()), "text_model.final_layer_norm.weight": torch.ones(4)}
        weights["vision_model.embeddings.position_ids"] = torch.arange(577)[None]
        torch.save(weights, clip / "pytorch_model.bin")
        vision_config = json.loads((clip / "config.json").read_text())
        (clip / "config.json").write_text(json.dumps({"model_type": "clip", "vision_config": vision_config}))

        convnext = self.scratch / "convnext"
        convnext.mkdir()
        weights = {key.removeprefix(CONVNEXT): value for key, value in only(self.weights, CONVNEXT).items()}
        save_file(weights, convnext / "model.safetensors")
        (convnext / "config.json").write_text(json.dumps({"architecture": "test_convnext"}))
        return {"vision_tower": clip, "conv_tower": convnext}

    def adapter(self, peft_model, connector):
        """As the fork's training script ends a LoRA run: no tokenizer, and the connector in a file of its own."""
        folder = self.scratch / "adapter"
        peft_model.save_pretrained(folder, save_embedding_layers=False)
        shutil.copyfile(self.checkpoint / "config.json", folder / "config.json")
        trainables = {f"base_model.model.{key}": value for key, value in connector.items()}
        torch.save(trainables, folder / "non_lora_trainables.bin")
        return folder
