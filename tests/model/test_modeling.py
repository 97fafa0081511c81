import pytest
import torch
from torch.nn import functional as F

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr.model.connector import ViLaMRConnector


def test_default_config_is_the_papers_model():
    config = vilamr.ViLaMRConfig()
    with torch.device("meta"):
        model = vilamr.ViLaMRModel(config)
        pixel_values = torch.empty(1, 3, 336, 336)
        conv_inputs = []
        model.conv_tower.stem.register_forward_pre_hook(lambda _, inputs: conv_inputs.extend(inputs))
        vision, conv = model.get_tower_features(pixel_values).split(model.connector.feature_sizes, dim=-1)
        [embeddings] = model.get_image_features(pixel_values).pooler_output
    assert (vision.shape, conv.shape) == ((1, 576, 1024), (1, 576, 1536))
    assert conv_inputs[0].shape == (1, 3, 384, 384)
    assert embeddings.shape == (600, 5120)
    assert config.image_seq_length == 600
    assert round(model.language_model.num_parameters() / 1e9) == 13


def small_connector(**options):
    torch.manual_seed(0)
    config = vilamr.ViLaMRConfig(
        vision_config={"model_type": "clip_vision_model", **tiny.VIT_SHAPE},
        text_config={"model_type": "llama", **tiny.TEXT_SHAPE},
        **options,
    )
    connector = ViLaMRConnector(config, vision_size=5, conv_size=7)
    for parameter in connector.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return connector


@pytest.mark.parametrize("use_gate", [True, False])
@pytest.mark.parametrize("num_prefix_tokens", [24, 0])
def test_connector_computes_the_papers_formula(use_gate, num_prefix_tokens):
    connector = small_connector(use_gate=use_gate, num_prefix_tokens=num_prefix_tokens)
    weights = connector.state_dict()
    vit_features, conv_features = torch.randn(16, 5), torch.randn(16, 7)

    def linear(name, features):
        return features @ weights.pop(f"{name}.weight").T + weights.pop(f"{name}.bias")

    h_v, h_c = linear("vision_proj", vit_features), linear("conv_proj", conv_features)
    if use_gate:
        a = torch.sigmoid(linear("gate", torch.cat([h_v, h_c], dim=1)))
        h = (1 - a) * h_v + a * h_c
    else:
        h = (h_v + h_c) / 2
    expected = linear("output_proj", F.silu(torch.cat([weights.pop("prefix"), h]) if num_prefix_tokens else h))

    [actual] = connector(torch.cat([vit_features, conv_features], dim=1)[None])
    torch.testing.assert_close(actual, expected)
    assert len(actual) == num_prefix_tokens + 16
    assert not weights, "The connector has weights that the formula lacks."


def test_token_merge_joins_neighbouring_cells():
    merged = small_connector(spatial_merge_size=2).merge_tokens(torch.arange(16).view(1, 16, 1))
    assert merged.tolist() == [[[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]]


@pytest.mark.equivalence
@pytest.mark.parametrize("max_tiles", [1, 4])
def test_batch_with_none_one_and_several_images_equals_each_row_alone(assembled, max_tiles):
    model, processor = assembled
    processor.image_processor.max_tiles = max_tiles
    chats = [
        tiny.chat("What colour is the square?", tiny.image(0)),
        tiny.chat("Hello"),
        tiny.chat("And these?", tiny.image(1, (90, 30)), tiny.image(2), tiny.image(3, (20, 64))),
    ]
    inputs = tiny.encode(processor, chats, padding=True, padding_side="right").to(model.device)
    for logits, mask, chat in zip(model(**inputs).logits, inputs.attention_mask, chats, strict=True):
        torch.testing.assert_close(logits[mask == 1].cpu(), tiny.logits(model, processor, chat)[0], atol=1e-4, rtol=0)


@pytest.mark.equivalence
def test_every_way_to_give_an_image_agrees(assembled):
    model, processor = assembled
    inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image(0), tiny.image(1))).to(model.device)
    expected = model(**inputs).logits
    ids, pixels = inputs.input_ids, inputs.pixel_values
    for arguments in (
        {"input_ids": ids, "tower_features": model.model.get_tower_features(pixels)},
        {"input_ids": ids, "mm_encoder_outputs": {"image": model.get_image_features(pixels)}},
        {"inputs_embeds": model.get_input_embeddings()(ids), "pixel_values": pixels},
    ):
        torch.testing.assert_close(model(**arguments).logits, expected)
    assert not torch.allclose(model(ids, pixels.flip(0)).logits, expected, atol=1e-3)


def test_wrong_number_of_images_is_refused(assembled):
    model, processor = assembled
    inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image(0), tiny.image(1)))
    with pytest.raises(ValueError, match="tokens: 36, features: 18"):
        model(inputs.input_ids, inputs.pixel_values[:1])


def test_loss_is_the_cross_entropy_of_the_labelled_tokens(assembled):
    model, processor = assembled
    inputs = tiny.encode(processor, tiny.chat("What colour is the square?", tiny.image()))
    labels = inputs.input_ids.clone()
    labels[:, :-5] = -100
    outputs = model(**inputs, labels=labels)
    torch.testing.assert_close(outputs.loss, F.cross_entropy(outputs.logits[0, -6:-1], labels[0, -5:]))
    torch.testing.assert_close(model(**inputs, labels=labels, num_items_in_batch=10).loss, outputs.loss / 2)
