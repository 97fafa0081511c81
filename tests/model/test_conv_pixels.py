"""What the conv tower sees in the paper's form."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny

OWN_STATISTICS = ("pixel_mean", "pixel_std", "conv_mean", "conv_std")


def build(parts, source, **options):
    if source == "assembled":
        model, processor = vilamr.assemble(parts.language_model, parts.vision_tower, parts.conv_tower, **options)
    else:
        model, processor = vilamr.graft(getattr(parts, source), parts.conv_tower, **options)
    return model.cpu().float(), processor


@torch.no_grad()
def conv_inputs_and_features(model, processor, image):
    seen = []
    pixel_values = processor.image_processor(image, return_tensors="pt")["pixel_values"]
    with model.model.conv_tower.stem.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        features = model.model.get_tower_features(pixel_values)
    return seen[0], features[..., -model.model.conv_tower.hidden_size :]


@pytest.mark.parametrize("source", ["smolvlm", "llava", "assembled"])
def test_the_conv_tower_gets_its_own_normalisation(parts, source):
    image = Image.new("RGB", (40, 40), (250, 120, 10))
    [seen], _ = conv_inputs_and_features(*build(parts, source), image)
    torch.testing.assert_close(seen, tiny.as_imagenet_input(image, seen.shape[1:]), atol=1e-4, rtol=0)


def test_a_config_without_statistics_passes_the_vits_pixels(parts):
    model, processor = build(parts, "smolvlm", conv_image_size=32, **dict.fromkeys(OWN_STATISTICS))
    seen, _ = conv_inputs_and_features(model, processor, tiny.image())
    assert torch.equal(seen, processor.image_processor(tiny.image(), return_tensors="pt")["pixel_values"])
    assert "conv_scale" not in processor.image_processor.to_dict()  # It would alter stored fingerprints.


@pytest.mark.parametrize("source", ["smolvlm", "llava", "assembled"])
def test_a_larger_conv_view_shows_what_the_vit_cannot_see_in_as_many_tokens(parts, source):
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (128, 64))).convert("RGB")
    model, processor = build(parts, source, conv_image_size=128)
    [seen], _ = conv_inputs_and_features(model, processor, stripes)
    torch.testing.assert_close(seen, tiny.as_imagenet_input(stripes, (128, 128)), atol=1e-4, rtol=0)

    ours, usual = (tiny.encode(one, tiny.chat("?", stripes)) for one in (processor, build(parts, source)[1]))
    assert torch.equal(ours.input_ids, usual.input_ids)
    assert torch.equal(ours.pixel_values[:, :3], usual.pixel_values)


@pytest.mark.parametrize("source", ["smolvlm", "llava", "assembled"])
def test_larger_tiles_and_views_show_the_same_regions(parts, source):
    image = Image.radial_gradient("L").resize((150, 70)).convert("RGB")
    usual, _ = conv_inputs_and_features(*build(parts, source, max_tiles=4), image)
    larger, _ = conv_inputs_and_features(*build(parts, source, max_tiles=4, conv_image_size=128), image)
    assert len(larger) == 3
    assert (torch.nn.functional.avg_pool2d(larger, 2) - usual).abs().mean() < 0.03


def test_pooling_keeps_every_conv_cell(parts):
    model, processor = build(parts, "smolvlm", conv_image_size=128)
    seen, [features] = conv_inputs_and_features(model, processor, tiny.image(0, (128, 128)))
    [cells] = model.model.conv_tower.stages(model.model.conv_tower.stem(seen))
    # The second cell of the grid's first row holds the third and fourth of ConvNeXt's first two rows.
    torch.testing.assert_close(features[1], cells[:, :2, 2:4].flatten())


def test_a_larger_conv_view_survives_saving(parts, tmp_path):
    model, processor = build(parts, "smolvlm", conv_image_size=96)
    torch.nn.init.normal_(model.model.connector.conv_proj.weight)
    folder = tiny.save(tmp_path, model, processor)
    reloaded = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    torch.testing.assert_close(tiny.logits(*reloaded), tiny.logits(model, processor))
    assert reloaded[1].image_processor.conv_scale == 3
