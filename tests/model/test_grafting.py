"""Grafts by subclass, for every family, on tiny random models of the real classes."""

import functools
import inspect
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModel

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from transformers_vilamr.model.donors import SUBCLASSED_FAMILIES

MODEL_TYPES = [model_type for family in SUBCLASSED_FAMILIES for model_type in family.model_types]
ONE = tiny.chat("What is it?", tiny.image(0, (70, 110)))
SEVERAL = tiny.chat("Which is larger?", tiny.image(1, (300, 200)), tiny.image(2, (64, 64)), tiny.image(3, (60, 170)))

RELOAD = """
import sys
import torch
from transformers import AutoModel, AutoProcessor
from tests import tiny

assert "transformers_vilamr" not in sys.modules
for index, folder in enumerate(sys.argv[1:]):
    model = AutoModel.from_pretrained(folder, trust_remote_code=True)
    if index == 0:
        assert "transformers.models.gemma4.modeling_gemma4" not in sys.modules, "One family imported another."
    processor = AutoProcessor.from_pretrained(folder)
    torch.save(tiny.logits(model, processor), f"{folder}/logits.pt")
"""


@pytest.fixture(scope="module")
def tuned(parts):
    """By `model_type`, a graft whose conv branch is not zero. Tests share it, and leave it as it is."""
    return functools.cache(lambda model_type: tiny_families.tuned_graft(model_type, parts.conv_tower))


def image_inputs(model, processor, image):
    inputs = tiny.encode(processor, tiny.chat("?", image))
    return {
        name: inputs[name] for name in inspect.signature(model.model.get_image_features).parameters if name in inputs
    }


@pytest.mark.equivalence
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_new_graft_equals_its_donor(parts, device, model_type):
    donor, donor_processor = tiny_families.build(model_type)
    donor = donor.to(device)
    model, processor = vilamr.graft(tiny_families.folder(model_type), parts.conv_tower, dtype=torch.float32)
    assert isinstance(model, type(donor)) and type(processor) is type(donor_processor)
    assert model.config.model_type == f"vilamr_{model_type}"
    assert model.config.text_config._experts_implementation == donor.config.text_config._experts_implementation

    for conversation in (tiny.chat("No image."), ONE, SEVERAL):
        expected = tiny.logits(donor, donor_processor, conversation)
        torch.testing.assert_close(tiny.logits(model, processor, conversation), expected, atol=1e-4, rtol=0)
    batch = tiny.encode(processor, [ONE, SEVERAL], padding=True, padding_side="left").to(device)
    assert torch.equal(*(one.generate(**batch, max_new_tokens=3, do_sample=False) for one in (model, donor)))


def test_every_family_reloads_in_a_new_process_without_the_import(tuned, tmp_path):
    folders = [tiny.save(tmp_path / model_type, *tuned(model_type)) for model_type in MODEL_TYPES]
    result = subprocess.run([sys.executable, "-c", RELOAD, *folders], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for model_type in MODEL_TYPES:
        reloaded = torch.load(tmp_path / model_type / "logits.pt")
        torch.testing.assert_close(reloaded, tiny.logits(*tuned(model_type)), atol=1e-4, rtol=0)
        assert (reloaded - tiny.logits(*tiny_families.build(model_type))).abs().max() > 0.05


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_a_painted_patch_changes_the_conv_features_of_the_tokens_there(tuned, model_type):
    model, processor = tuned(model_type)
    # A small square left of the middle and near the bottom, so that any transposition or flip would miss it.
    plain = tiny.image(4, (128, 96)).point(lambda value: 112 + value // 8)
    painted = plain.copy()
    painted.paste("red", (38, 76, 56, 92))
    inputs = [image_inputs(model, processor, image) for image in (plain, painted)]
    before, after = (torch.cat(list(model.model.get_tower_features(**one).pooler_output)) for one in inputs)

    *_, view = model.model.split_views(**inputs[1])  # Tiles come before the whole view.
    rows, columns = (side // model.config.token_size for side in view.shape[1:])
    there = {y * rows // 96 * columns + x * columns // 128 for y in range(76, 92) for x in range(38, 56)}
    donor_change, conv_change = (after - before)[-rows * columns :].split(model.model.conv_gate.feature_sizes, dim=-1)
    for change in (conv_change, donor_change):  # The donor's own tokens show that the two are in the same order.
        assert change.norm(dim=-1).argmax().item() in there


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_the_conv_tower_sees_the_image_in_its_own_normalisation(tuned, model_type):
    model, processor = tuned(model_type)
    # Red grows to the right and green downwards, so that a misplaced pixel shows.
    ramp = Image.linear_gradient("L").resize((96, 96))
    image = Image.merge("RGB", [ramp.transpose(Image.Transpose.TRANSPOSE), ramp, Image.new("L", ramp.size, 200)])
    seen = []
    with model.model.conv_tower.stem.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0])):
        model.model.get_image_features(**image_inputs(model, processor, image))
    expected = tiny.as_imagenet_input(image, seen[-1].shape[1:])
    torch.testing.assert_close(seen[-1], expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_tower_features_stand_in_for_the_pixels_and_generate_uses_the_branch(tuned, model_type):
    model, processor = tuned(model_type)
    inputs = tiny.encode(processor, SEVERAL)
    expected = model(**inputs).logits
    generated = model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    torch.testing.assert_close(generated.logits[0], expected[:, -1], atol=1e-4, rtol=0)

    names = inspect.signature(model.model.get_image_features).parameters
    features = model.model.get_tower_features(**{name: inputs[name] for name in names if name in inputs})
    del inputs["pixel_values"]
    torch.testing.assert_close(model(**inputs, tower_features=features).logits, expected)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_bare_lora_config_reaches_the_decoder_and_the_zeroed_gate(parts, model_type):
    model, processor = vilamr.graft(tiny_families.folder(model_type), parts.conv_tower, dtype=torch.float32)
    decoder = set(model.get_decoder().parameters())
    model = get_peft_model(model.cpu(), LoraConfig())
    model(**tiny.encode(processor, ONE)).logits[0, -1, 9].backward()

    trained = {weight for weight in model.parameters() if weight.requires_grad}
    gate = model.get_base_model().model.conv_gate
    assert all(weight.grad is not None for weight in trained)  # DDP would wait for one that gets none.
    assert trained - set(gate.parameters()) == set(model.get_decoder().parameters()) - decoder != set()
    assert gate.conv_proj.lora_B["default"].weight.grad.abs().max() > 0


@torch.no_grad()
def test_a_qwen_graft_takes_videos(parts):
    donor, processor = tiny_families.build("qwen3_vl")
    model, _ = vilamr.graft(tiny_families.folder("qwen3_vl"), parts.conv_tower, dtype=torch.float32)
    frames = [tiny.image(seed, (96, 64)) for seed in range(4)]
    video = processor.video_processor([frames], do_sample_frames=False, return_tensors="pt")
    ours, theirs = (one.model.get_video_features(**video).pooler_output for one in (model.cpu(), donor))
    torch.testing.assert_close(list(ours), list(theirs))


def test_in_half_precision_only_the_gate_stays_float32(tuned, tmp_path):
    model, processor = tuned("qwen3_5")
    half = AutoModel.from_pretrained(tiny.save(tmp_path, model), dtype=torch.bfloat16)
    in_float32 = {name.split(".")[1] for name, weight in half.named_parameters() if weight.dtype == torch.float32}
    assert in_float32 == {"conv_gate"}
    expected = tiny.logits(model, processor)
    assert (tiny.logits(half, processor).float() - expected).norm() < 0.15 * expected.norm()
