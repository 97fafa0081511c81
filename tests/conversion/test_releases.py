"""Each layout that the fork writes converts, and every tensor is accounted for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from conversion.research_checkpoint import convert as convert_module
from conversion.research_checkpoint.keys import rename_key
from conversion.research_checkpoint.towers import find_conv_tower
from tests.conversion.fork import (
    CONNECTOR,
    CONVNEXT,
    VIT,
    Reference,
    edit_json,
    only,
    read_weights,
    without,
    writable_copy,
)
from transformers_vilamr.errors import InputError

SCRIPT = Path(__file__).parents[2] / "conversion" / "convert_research_checkpoint.py"
VIT_QUERY = "encoder.layers.0.self_attn.q_proj.weight"


def assert_same_as_plain_conversion(reference, checkpoint=None):
    reference.convert(checkpoint, reference.scratch / "plain")
    ours, plain = read_weights(reference.output), read_weights(reference.scratch / "plain")
    torch.testing.assert_close(ours, plain, check_dtype=False, atol=0, rtol=0)


def file_contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def lora_model(reference, **options):
    """The language model and the ViT under the fork's names, wrapped by PEFT itself."""
    fields = json.loads((reference.checkpoint / "config.json").read_text())
    del fields["model_type"]
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**fields))
    vit = hf.CLIPVisionModel(hf.CLIPVisionConfig.from_pretrained(reference.folder / "clip"))
    model.model.vision_tower = torch.nn.ModuleDict({"vision_tower": torch.nn.ModuleDict({"vision_model": vit})})
    model.load_state_dict(without(reference.weights, CONNECTOR, "model.convnext_xxl."))
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    return get_peft_model(model, config)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("model.mm_projector.proj_dn1.weight", "model.connector.vision_proj.weight"),
        ("model.layers.3.mlp.gate_proj.weight", "model.language_model.layers.3.mlp.gate_proj.weight"),
        ("base_model.model.model.mm_projector.register_token_embedding", "model.connector.prefix"),
        (f"base_model.model.{VIT}vision_model.a.base_layer.bias", "model.vision_tower.a.bias"),
        (f"{CONVNEXT}stem.0.bias", "model.conv_tower.stem.0.bias"),
        ("model.image_newline", "model.image_newline"),
    ],
)
def test_rename_key(theirs, ours):
    assert rename_key(theirs) == ours


@pytest.mark.parametrize("name", [None, "convnext_xxlarge.clip_laion2b_soup"])
def test_the_papers_conv_tower_is_known_offline(name):
    tower = find_conv_tower(name)
    assert (tower.name, tower.architecture) == ("timm/convnext_xxlarge.clip_laion2b_soup", "convnext_xxlarge")


def test_the_authors_stage_one_connector_converts(shared_data, tmp_path):
    reference = Reference(shared_data / "research-checkpoint" / "vicuna", tmp_path)
    reference.convert(reference.folder / "stage1", language_model=reference.base_model(), **reference.tower_releases())
    assert_same_as_plain_conversion(reference)


def test_every_tensor_is_used_or_listed(converted):
    [(source, report)] = json.loads((converted.output / "conversion_report.json").read_text()).items()
    assert source == "checkpoint"
    assert sorted([*report["used"], *report["unused"]]) == sorted(converted.weights)
    assert sorted(report["used"].values()) == sorted(read_weights(converted.output))
    assert len(list(converted.output.glob("*.safetensors"))) > 1


def test_tuned_towers_survive_although_their_releases_are_given(vicuna):
    tuned = {key: vicuna.weights[key] + 1 for key in (f"{VIT}vision_model.{VIT_QUERY}", f"{CONVNEXT}stem.0.bias")}
    vicuna.convert(vicuna.full_model(vicuna.weights | tuned), **vicuna.tower_releases())
    state = vicuna.load()[0].state_dict()
    for key, value in tuned.items():
        assert torch.equal(state[rename_key(key)], value.float())


def test_towers_come_from_their_releases_if_the_checkpoint_has_none(vicuna):
    checkpoint = vicuna.full_model(without(vicuna.weights, VIT, "model.convnext_xxl."))
    report = vicuna.convert(checkpoint, **vicuna.tower_releases())
    assert report["vision tower"]["unused"]["logit_scale"] == "CLIP's text side"
    assert_same_as_plain_conversion(vicuna)


def test_stage_one_connector_with_its_base(vicuna):
    vicuna.convert(vicuna.folder / "stage1", language_model=vicuna.base_model(), **vicuna.tower_releases())
    assert_same_as_plain_conversion(vicuna)
    pieces = sentencepiece.SentencePieceProcessor(str(vicuna.checkpoint / "tokenizer.model"))
    assert vicuna.load()[1].tokenizer.tokenize("A chat") == pieces.encode("A chat", out_type=str)


def test_stage_one_connector_replaces_the_one_in_its_base(vicuna):
    other = {key: value + 1 for key, value in only(vicuna.weights, CONNECTOR).items()}
    report = vicuna.convert(vicuna.folder / "stage1", language_model=vicuna.full_model(vicuna.weights | other))
    assert other.keys() <= report["language model"]["unused"].keys()
    assert_same_as_plain_conversion(vicuna)


def test_a_stale_connector_beside_a_full_model_is_listed(vicuna):
    checkpoint = vicuna.full_model(vicuna.weights)
    stale = {key: value + 1 for key, value in only(vicuna.weights, CONNECTOR).items()}
    torch.save(stale, checkpoint / "mm_projector.bin")
    assert vicuna.convert(checkpoint)["Stage I connector"]["unused"].keys() == stale.keys()
    assert_same_as_plain_conversion(vicuna)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}])
def test_adapter_with_tower_keys_equals_pefts_merge(vicuna, options):
    model = lora_model(vicuna, **options)
    connector = {key: value * 2 for key, value in only(vicuna.weights, CONNECTOR).items()}
    adapter = vicuna.adapter(model, connector)
    report = vicuna.convert(adapter, language_model=vicuna.base_model(torch.float32), **vicuna.tower_releases())
    assert sum("lora_" in key for key in report["checkpoint"]["unused"]) == 2  # The ViT's last layer.

    merged = vicuna.weights | model.merge_and_unload().state_dict() | connector
    vicuna.convert(vicuna.full_model(merged), vicuna.scratch / "merged")
    ours = read_weights(vicuna.output)
    torch.testing.assert_close(ours, read_weights(vicuna.scratch / "merged"))
    for key in (f"{VIT}vision_model.{VIT_QUERY}", "model.layers.0.mlp.down_proj.weight"):
        assert not torch.allclose(ours[rename_key(key)], vicuna.weights[key].float(), atol=1e-2)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("mid-run", "without non_lora_trainables.bin"),
        ("no connector", "No tensor was found for 9 weights"),
        ("half a pair", r"are A \(4, 96\) and B \(\)"),
        ("renamed", "unknown tensor, base_model.model.model.layers.0.mlp.down.lora_B.weight"),
        ("dora", "uses use_dora"),
    ],
)
def test_a_faulty_adapter_is_refused(vicuna, fault, message):
    adapter = vicuna.adapter(lora_model(vicuna), {} if fault == "no connector" else only(vicuna.weights, CONNECTOR))
    matrices = load_file(adapter / "adapter_model.safetensors", backend="pread")
    key = "base_model.model.model.layers.0.mlp.down_proj.lora_B.weight"
    if fault == "mid-run":
        (adapter / "non_lora_trainables.bin").unlink()
    elif fault == "dora":
        edit_json(adapter / "adapter_config.json", use_dora=True)
    elif fault == "half a pair":
        del matrices[key]
    elif fault == "renamed":
        matrices[key.replace("down_proj", "down")] = matrices.pop(key)
    save_file(matrices, adapter / "adapter_model.safetensors")
    with pytest.raises(InputError, match=message):
        vicuna.convert(adapter, language_model=vicuna.base_model(), **vicuna.tower_releases())
    assert not vicuna.output.exists()


def test_the_folders_name_changes_nothing(vicuna):
    for name in ("x", "my-lora-mpt"):
        vicuna.convert(writable_copy(vicuna.checkpoint, vicuna.scratch / name), vicuna.output / name)
    assert file_contents(vicuna.output / "x") == file_contents(vicuna.output / "my-lora-mpt")


def test_the_output_holds_no_local_path(vicuna):
    vicuna.convert(vicuna.folder / "stage1", language_model=vicuna.base_model(), **vicuna.tower_releases())
    private = str(vicuna.scratch.parent).encode()
    assert [name for name, content in file_contents(vicuna.output).items() if private in content] == []


def test_a_model_trained_on_crops_gets_crops(vicuna):
    vicuna.convert(vicuna.full_model(vicuna.weights, image_aspect_ratio="square"))
    image, clip = str(vicuna.folder / "image0.png"), hf.AutoImageProcessor.from_pretrained(vicuna.folder / "clip")
    ours = vicuna.load()[1].image_processor(image, return_tensors="pt").pixel_values
    torch.testing.assert_close(ours, clip(image, return_tensors="pt").pixel_values)


def test_tied_embeddings_and_no_prefix(vicuna):
    weights = without(vicuna.weights, "lm_head.", f"{CONNECTOR}register")
    vicuna.convert(vicuna.full_model(weights, tie_word_embeddings=True, mm_num_register_tokens=0))
    model, processor = vicuna.load()
    assert torch.equal(model.lm_head.weight[:-1], weights["model.embed_tokens.weight"].float())
    assert processor.image_seq_length == 576


@pytest.mark.parametrize(
    ("added", "removed", "config", "message"),
    [
        ({"model.image_newline": torch.ones(64)}, (), {}, "unknown tensor, model.image_newline"),
        ({}, ("model.norm.",), {}, "such as model.language_model.norm.weight"),
        ({}, (f"{CONVNEXT}stem.0.bias",), {}, "such as model.conv_tower.stem.0.bias"),
        ({}, ("model.convnext_xxl.",), {}, "names only an architecture"),
        ({"model.norm.weight": torch.ones(65)}, (), {}, r"model.norm.weight is \(65,\), not \(64,\)"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, (), {}, "is quantised"),
        ({}, (), {"mm_projector_type": "mlp2x_gelu"}, "only a ViLaMR with 'gate_mixer'"),
        ({}, (), {"image_aspect_ratio": "anyres"}, "image_aspect_ratio='anyres'"),
        ({}, (), {"model_type": "vilamr"}, "converted already"),
        ({}, (), {"mm_hidden_size": 1024}, "is 32 wide"),
        ({}, (), {"vocab_size": 400}, "tokenizer of 448 tokens"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(vicuna, added, removed, config, message):
    with pytest.raises(InputError, match=message):
        vicuna.convert(vicuna.full_model(without(vicuna.weights, *removed) | added, **config))
    assert not vicuna.output.exists()


@pytest.mark.parametrize("depth", [2, 4])
def test_a_clip_of_another_depth_is_refused(vicuna, depth):
    clip = writable_copy(vicuna.folder / "clip", vicuna.scratch / "clip")
    edit_json(clip / "config.json", num_hidden_layers=depth)
    with pytest.raises(InputError, match=f"has {depth} layers, but the weights have 3"):
        vicuna.convert(vision_tower=clip)


def test_wrong_options_name_the_remedy(vicuna, monkeypatch):
    with pytest.raises(InputError, match=r"vicuna-13b-v1\.5.*--language-model"):
        vicuna.convert(vicuna.folder / "stage1")
    with pytest.raises(InputError, match="Leave out --language-model"):
        vicuna.convert(language_model=vicuna.checkpoint)
    with pytest.raises(InputError, match="--conv-tower is the ConvNeXt"):
        vicuna.convert(conv_tower="test_convnext2")
    with pytest.raises(InputError, match="neither a folder nor a Hub id"):
        vicuna.convert(vicuna.scratch / "absent")
    monkeypatch.setattr(Path, "is_mount", lambda path: path == vicuna.output.resolve())
    with pytest.raises(InputError, match="a new folder inside it"):
        vicuna.convert()


@pytest.mark.parametrize(
    ("filename", "truncated", "message"),
    [
        ("model-00002-of-00003.safetensors", False, "has no model-00002"),
        ("model-00002-of-00003.safetensors", True, "cannot be read"),
        ("tokenizer.model", False, "has no tokenizer.json or tokenizer.model"),
        ("config.json", True, "damaged config.json"),
    ],
)
def test_an_incomplete_download_is_refused(vicuna, filename, truncated, message):
    checkpoint = writable_copy(vicuna.checkpoint, vicuna.scratch / "partial", ignore=[filename])
    if truncated:
        (checkpoint / filename).write_bytes((vicuna.checkpoint / filename).read_bytes()[:-100])
    with pytest.raises(InputError, match=message):
        vicuna.convert(checkpoint)


def test_pickled_objects_are_not_loaded(vicuna):
    stage1 = writable_copy(vicuna.folder / "stage1", vicuna.scratch / "stage1")
    torch.save({"model.mm_projector.gate.weight": Path("not a tensor")}, stage1 / "mm_projector.bin")
    with pytest.raises(InputError, match="pickled objects"):
        vicuna.convert(stage1, language_model=vicuna.checkpoint)


def test_an_interrupted_conversion_leaves_nothing(vicuna, monkeypatch):
    def stop_at_second_shard(tensors, path, metadata):
        if "00002-of" in path.name:
            raise KeyboardInterrupt
        save_file(tensors, path, metadata)

    monkeypatch.setattr(convert_module, "save_file", stop_at_second_shard)
    with pytest.raises(KeyboardInterrupt):
        vicuna.convert(output=vicuna.output / "model", max_shard_size="200KB")
    assert not list(vicuna.output.iterdir())


def test_the_script_takes_hub_ids_and_never_overwrites(vicuna):
    cache, commit = vicuna.scratch / "hub", "0" * 40
    for repository, folder in {"someone--vilamr": "checkpoint", "openai--clip-vit-large-patch14-336": "clip"}.items():
        writable_copy(vicuna.folder / folder, cache / f"models--{repository}" / "snapshots" / commit)
        (cache / f"models--{repository}" / "refs").mkdir()
        (cache / f"models--{repository}" / "refs" / "main").write_text(commit)
    command = [sys.executable, SCRIPT, "someone/vilamr", "--output", vicuna.output, "--conv-tower", "test_convnext"]
    environment = os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}

    first = subprocess.run(command, env=environment, cwd=vicuna.scratch, capture_output=True, text=True)
    assert (first.returncode, first.stderr) == (0, "")
    assert_same_as_plain_conversion(vicuna)

    written = file_contents(vicuna.output)
    second = subprocess.run(command, env=environment, cwd=vicuna.scratch, capture_output=True, text=True)
    [line] = second.stderr.splitlines()
    assert second.returncode == 1
    assert "exists already" in line
    assert file_contents(vicuna.output) == written
