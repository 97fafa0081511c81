import json
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from transformers_vilamr.runtime.devices import default_device

SIZES = [(40, 30), (31, 97), (101, 50), (64, 64), (200, 3)]


def assert_equals_donor(donor, model, processor, images, **donor_options):
    donor_model = AutoModelForImageTextToText.from_pretrained(donor, dtype=torch.float32)
    device = default_device()
    model, donor_model = model.to(device), donor_model.to(device)
    donor_processor = AutoProcessor.from_pretrained(donor)
    for conversation in [*(tiny.chat("What is it?", image) for image in images), tiny.chat("And?", *images[:2])]:
        theirs, ours = tiny.encode(donor_processor, conversation, **donor_options), tiny.encode(processor, conversation)
        assert torch.equal(ours.input_ids, theirs.input_ids)
        with torch.no_grad():
            logits = model(**ours.to(device)).logits, donor_model(**theirs.to(device)).logits
        torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def images():
    return [tiny.image(seed, size) for seed, size in enumerate(SIZES)]


@pytest.mark.equivalence
@pytest.mark.parametrize("options", [{}, {"use_gate": False}, {"conv_feature_norm": False}, {"conv_image_size": 96}])
def test_smolvlm_graft_equals_its_donor(parts, options):
    model, processor = vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=torch.float32, **options)
    assert_equals_donor(parts.smolvlm, model, processor, images(), do_image_splitting=False)


@pytest.mark.equivalence
def test_tiled_smolvlm_graft_equals_its_donor_at_the_default_resolution(parts):
    model, processor = vilamr.graft(parts.smolvlm, parts.conv_tower, max_tiles=4, dtype=torch.float32)
    assert_equals_donor(parts.smolvlm, model, processor, images())


@pytest.mark.equivalence
@pytest.mark.parametrize("pad", [False, True])
def test_llava_graft_equals_its_donor(parts, tmp_path, pad):
    donor = tiny.llava(tmp_path, pad=pad)
    model, processor = vilamr.graft(donor, parts.conv_tower, dtype=torch.float32)
    assert_equals_donor(donor, model, processor, images())


@pytest.mark.equivalence
@pytest.mark.parametrize("family", ["smolvlm", "llava"])
def test_in_bfloat16_a_graft_is_as_close_to_float32_as_its_donor(parts, device, family):
    donor, chat = getattr(parts, family), tiny.chat("What is it?", tiny.image())
    model, processor = vilamr.graft(donor, parts.conv_tower, dtype=torch.bfloat16)
    donor_processor = AutoProcessor.from_pretrained(donor, do_image_splitting=False)
    exact, rounded = (
        tiny.logits(AutoModelForImageTextToText.from_pretrained(donor, dtype=dtype).to(device), donor_processor, chat)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (tiny.logits(model.to(device), processor, chat) - exact).norm() < 2 * (rounded - exact).norm()


def test_real_smolvlm_graft_equals_its_donor(shared_data):
    donor = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model, processor = vilamr.graft(donor, dtype=torch.float32)
    assert_equals_donor(
        donor, model, processor, [tiny.Image.open(shared_data / "photos/cat.jpg")], do_image_splitting=False
    )


def test_gradients_reach_the_zeroed_conv_projection(grafted):
    model, processor = grafted
    inputs = tiny.encode(processor, tiny.chat("What is it?", tiny.image()))
    model(**inputs).logits[0, -1, 0].backward()
    assert model.model.connector.conv_proj.weight.grad.abs().max() > 0


@pytest.mark.parametrize(
    ("free", "processes", "options", "expected"),
    [(10**9, 1, {}, "meta"), (1000, 1, {}, "cpu"), (10**9, 2, {}, "cpu"), (10**9, 1, {"device": "cpu"}, "cpu")],
)
def test_a_graft_goes_to_the_gpu_unless_it_is_too_large_or_one_of_several(
    parts, monkeypatch, free, processes, options, expected
):
    monkeypatch.setattr("transformers_vilamr.runtime.devices.default_device", lambda: torch.device("meta"))
    monkeypatch.setattr("transformers_vilamr.runtime.devices.free_memory", lambda _: free)
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # `kernels` refuses the meta device.
    model, _ = vilamr.graft(parts.smolvlm, parts.conv_tower, **options)
    assert {weight.device.type for weight in model.parameters()} == {expected}


def test_unsupported_donor_gets_the_supported_ones(parts):
    with pytest.raises(ValueError, match=r"'llama' model.*SmolVLM.*LLaVA-1\.5.*Qwen3\.5.*Gemma 4.*`vilamr train`"):
        vilamr.graft(parts.language_model, parts.conv_tower)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"num_prefix_token": 4}, "Did you mean `num_prefix_tokens`"),
        ({"spatial_merge_size": 1}, "The donor decides"),
        ({"max_tiles": 100}, "between 1 and 36"),
        ({"conv_image_size": 1000}, "at most 8 times"),
        ({"conv_stack_size": 0}, "at least 1"),
        ({"conv_mean": None}, "or none of them"),
    ],
)
def test_bad_option_is_refused(parts, option, message):
    with pytest.raises(ValueError, match=message):
        vilamr.graft(parts.smolvlm, parts.conv_tower, **option)


def test_a_conv_tower_outside_timms_format_is_refused(parts):
    with pytest.raises(ValueError, match="not in timm's format"):
        vilamr.graft(parts.smolvlm, parts.vision_tower)


@pytest.mark.parametrize("option", [{"num_prefix_tokens": 4}, {"max_tiles": 4}, {"conv_image_size": 512}])
def test_a_subclassed_donor_refuses_options_of_the_papers_form(parts, option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` applies only to grafts of SmolVLM and LLaVA"):
        vilamr.graft(tiny_families.folder("qwen3_5"), parts.conv_tower, **option)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "is quantised"),
        ({"vision_config": None}, "no image encoder"),
        ({"model_type": "vilamr_gemma4"}, "has a conv tower already"),
    ],
)
def test_a_donor_that_cannot_take_a_conv_tower_is_refused(parts, tmp_path, fields, message):
    path = shutil.copytree(tiny_families.folder("gemma4"), tmp_path / "donor") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(ValueError, match=message):
        vilamr.graft(path.parent, parts.conv_tower)


def test_a_graft_takes_over_its_donors_weights_without_a_copy(parts, monkeypatch):
    donor, _ = tiny_families.build("qwen3_5_moe")
    monkeypatch.setattr("transformers_vilamr.building.graft.load_complete", lambda *_, **__: donor)
    model, _ = vilamr.graft(tiny_families.folder("qwen3_5_moe"), parts.conv_tower)
    assert all(model.get_parameter(name).data_ptr() == weight.data_ptr() for name, weight in donor.named_parameters())
