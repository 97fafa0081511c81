import pytest
import timm
import torch
from torchvision.transforms.functional import normalize
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny

LANGUAGE_MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None},
    "gemma3_text": {"head_dim": 8, "sliding_window": 8},
    "gpt2": {},
    "phi": {},
    "granite": {"logits_scaling": 4.0},
}


@pytest.mark.parametrize("model_type", LANGUAGE_MODELS)
def test_any_language_model_keeps_its_text_logits_and_reloads(parts, tmp_path, model_type):
    folder = tiny.language_model(tmp_path / "lm", model_type, **LANGUAGE_MODELS[model_type])
    model, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    expected = tiny.logits(AutoModelForCausalLM.from_pretrained(folder), processor, tiny.chat("Hello"))
    torch.testing.assert_close(tiny.logits(model, processor, tiny.chat("Hello"))[..., : expected.shape[-1]], expected)

    saved = tiny.save(tmp_path / "saved", model, processor)
    reloaded = AutoModel.from_pretrained(saved)
    assert torch.equal(tiny.logits(reloaded, AutoProcessor.from_pretrained(saved)), tiny.logits(model, processor))
    assert (reloaded.lm_head.weight is reloaded.get_input_embeddings().weight) == model.config.tie_word_embeddings


@pytest.mark.parametrize("family", ["clip", "siglip", "dinov2"])
def test_tower_features_are_the_pretrained_ones(parts, tmp_path, family):
    folder = tiny.vision_tower(tmp_path / family, family)
    model, processor = vilamr.assemble(parts.language_model, folder, parts.conv_tower, dtype=torch.float32)
    model = AutoModel.from_pretrained(tiny.save(tmp_path / "saved", model))
    pixel_values = processor.image_processor(tiny.image(), return_tensors="pt").pixel_values

    source = AutoModel.from_pretrained(folder)
    vit = getattr(source, "vision_model", source)(pixel_values, output_hidden_states=True).hidden_states[-2]
    convnext = timm.create_model(f"local-dir:{parts.conv_tower}", pretrained=True)
    statistics = {name: convnext.pretrained_cfg[name] for name in ("mean", "std")}
    own = processor.image_processor(tiny.image(), do_normalize=False, return_tensors="pt").pixel_values
    enlarged = torch.nn.functional.interpolate(normalize(own, **statistics), size=64, mode="bicubic")
    [conv] = convnext.forward_intermediates(enlarged, indices=[2], intermediates_only=True)

    expected = torch.cat([vit[:, -16:], conv.flatten(2).transpose(1, 2)], dim=-1)
    torch.testing.assert_close(model.model.get_tower_features(pixel_values), expected)


@pytest.mark.parametrize("family", ["clip", "siglip", "dinov2"])
def test_no_weight_is_unused(parts, tmp_path, family):
    model, processor = vilamr.assemble(parts.language_model, tiny.vision_tower(tmp_path, family), parts.conv_tower)
    model(**tiny.encode(processor, tiny.chat("Hello", tiny.image()))).logits.sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, 24 + 16),
        ({"num_prefix_tokens": 0, "use_gate": False}, 16),
        ({"spatial_merge_size": 2, "conv_feature_norm": True}, 24 + 4),
        ({"image_size": 56, "conv_image_size": 80}, 24 + 49),
        ({"conv_num_stages": 2, "conv_image_size": 96}, 24 + 16),
    ],
)
def test_processor_and_model_agree_on_the_token_count(parts, options, tokens):
    model, processor = vilamr.assemble(parts.language_model, parts.vision_tower, parts.conv_tower, **options)
    inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image(size=(33, 71))))
    assert (inputs.input_ids == model.config.image_token_id).sum() == tokens
    assert model(**inputs).image_outputs.pooler_output[0].shape == (tokens, 32)


def test_model_without_a_chat_template_gets_one_with_a_single_bos(parts, tmp_path):
    folder = tiny.language_model(tmp_path, tokenizer=tiny.sentencepiece_tokenizer())
    _, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower)
    conversation = tiny.chat("Hello", tiny.image())
    text = processor.apply_chat_template(conversation, add_generation_prompt=True)
    assert text == "<s>USER: <image>\nHello\nASSISTANT:"
    [ids] = tiny.encode(processor, conversation).input_ids.tolist()
    assert ids == processor(text=text, images=tiny.image()).input_ids[0]
    assert ids.count(processor.tokenizer.bos_token_id) == 1


def test_wrong_parts_are_named(parts):
    with pytest.raises(ValueError, match="must be a CLIP, a SigLIP or a DINOv2"):
        vilamr.assemble(parts.language_model, parts.language_model, parts.conv_tower)
    with pytest.raises(ValueError, match="does not divide"):
        vilamr.assemble(parts.language_model, parts.vision_tower, parts.conv_tower, spatial_merge_size=3)
