import pytest
import torch
from peft import LoraConfig, PeftModel, prepare_model_for_kbit_training
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoProcessor,
    BitsAndBytesConfig,
    CLIPVisionConfig,
    CLIPVisionModel,
)
from trl import SFTConfig, SFTTrainer

import transformers_vilamr as vilamr
from tests import tiny
from tests.stock_tools.tuning import arguments, assert_other_logits, assert_same_logits, data, logged, reply


def relative_error(actual, expected):
    return (actual.float() - expected).norm() / expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_a_float32_connector(assembled, checkpoint, tmp_path, dtype):
    reference, processor = assembled
    model = AutoModel.from_pretrained(checkpoint, dtype=dtype)
    for name, parameter in model.named_parameters():
        assert parameter.dtype == (torch.float32 if ".connector." in name else dtype), name
    logits = tiny.logits(model, processor)
    assert relative_error(logits, tiny.logits(reference, processor)) < 0.1
    assert torch.equal(tiny.logits(AutoModel.from_pretrained(tiny.save(tmp_path / "half", model)), processor), logits)


@pytest.mark.parametrize("on_disk", [("vision_tower", "conv_tower", "connector"), ("language_model",), "auto"])
def test_offloaded_model_computes_the_same(assembled, checkpoint, tmp_path, on_disk):
    reference, processor = assembled
    if on_disk == "auto":
        options = {"device_map": "auto", "max_memory": {"cpu": reference.get_memory_footprint() * 2 // 3}}
    else:
        places = {f"model.{name}": "disk" if name in on_disk else "cpu" for name, _ in reference.model.named_children()}
        options = {"device_map": places | {"lm_head": "cpu"}}
    model = AutoModel.from_pretrained(checkpoint, offload_folder=tmp_path / "offload", **options)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}

    inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image()))
    assert_same_logits(model(**inputs).logits, reference(**inputs).logits)
    assert torch.equal(model.generate(**inputs, max_new_tokens=4), reference.generate(**inputs, max_new_tokens=4))


@pytest.mark.parametrize("family", ["clip", "siglip", "dinov2"])
def test_eager_and_sdpa_attention_agree(parts, tmp_path, family):
    vision_tower = tiny.vision_tower(tmp_path / family, family)
    model, processor = vilamr.assemble(parts.language_model, vision_tower, parts.conv_tower, dtype=torch.float32)
    folder = tiny.save(tmp_path / "saved", model)
    eager, sdpa = (AutoModel.from_pretrained(folder, attn_implementation=name) for name in ("eager", "sdpa"))
    for part in ("vision_tower", "language_model"):
        used = [getattr(each.model, part).config._attn_implementation for each in (eager, sdpa)]
        assert used == ["eager", "sdpa"]
    assert_same_logits(tiny.logits(eager, processor), tiny.logits(sdpa, processor))

    inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image()))
    length = inputs.input_ids.shape[1]
    assert [maps.shape for maps in eager(**inputs, output_attentions=True).attentions] == [(1, 4, length, length)] * 2


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_recomputes_and_gives_the_same_gradients(assembled, use_reentrant):
    model, processor = assembled
    inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image()))
    calls = []
    for layers in (model.model.language_model.layers, model.model.vision_tower.encoder.layers):
        layers[0].mlp.register_forward_pre_hook(lambda module, _: calls.append(module))

    def gradients():
        calls.clear()
        model.train().zero_grad()
        model(**inputs, labels=inputs.input_ids, use_cache=False).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    expected = gradients()
    assert len(calls) == 2
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.testing.assert_close(gradients(), expected)
    assert len(calls) == 4


@pytest.mark.parametrize("tied", [False, True])
def test_resized_embeddings_keep_the_old_logits_and_reload(parts, tmp_path, tied):
    folder = tiny.language_model(tmp_path / "lm", tie_word_embeddings=tied)
    model, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    before = tiny.logits(model, processor)
    processor.tokenizer.add_tokens(["<box>", "</box>"])
    model.resize_token_embeddings(len(processor.tokenizer))
    after = tiny.logits(model, processor)
    assert after.shape[-1] == before.shape[-1] + 2
    assert_same_logits(after[..., :-2], before)

    saved = tiny.save(tmp_path / "saved", model, processor)
    reloaded, chat = AutoModel.from_pretrained(saved), tiny.chat("<box></box>", tiny.image())
    assert torch.equal(
        tiny.logits(reloaded, AutoProcessor.from_pretrained(saved), chat), tiny.logits(model, processor, chat)
    )
    assert (reloaded.lm_head.weight is reloaded.get_input_embeddings().weight) == tied


def test_qlora_learns_and_reloads(parts, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    # On a CPU, bitsandbytes needs widths that are multiples of 32.
    torch.manual_seed(0)
    vit = CLIPVisionModel(CLIPVisionConfig(**tiny.VIT_SHAPE | {"hidden_size": 64, "intermediate_size": 64}))
    vision_tower = tiny.save(tmp_path / "vit", vit, AutoImageProcessor.from_pretrained(parts.vision_tower))
    conv_tower = tiny.conv_tower(tmp_path / "conv", dims=[64] * 4)
    folder = tiny.language_model(tmp_path / "lm", hidden_size=64, intermediate_size=128, initializer_range=0.1)
    reference, processor = vilamr.assemble(folder, vision_tower, conv_tower, dtype=torch.float32)
    checkpoint = tiny.save(tmp_path / "checkpoint", reference, processor)

    def load():
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return AutoModel.from_pretrained(checkpoint, quantization_config=quantization)

    model = load()
    assert type(model.model.language_model.layers[0].mlp.up_proj) is bitsandbytes.nn.Linear4bit
    assert type(model.model.connector.conv_proj) is torch.nn.Linear

    trainer = SFTTrainer(
        prepare_model_for_kbit_training(model),
        arguments(SFTConfig, tmp_path / "adapter", max_steps=8),
        train_dataset=data({"completion": reply("red")}, {"completion": reply("red")}),
        processing_class=processor,
        peft_config=LoraConfig(),
    )
    trainer.train()
    trainer.save_model()
    assert logged(trainer, "loss")[-1] < 0.9 * logged(trainer, "loss")[0]

    untuned = tiny.logits(load(), processor)
    assert relative_error(untuned, tiny.logits(reference, processor)) < 0.5
    reloaded = tiny.logits(PeftModel.from_pretrained(load(), tmp_path / "adapter"), processor)
    assert relative_error(reloaded, tiny.logits(trainer.model, processor)) < 0.03
    assert_other_logits(reloaded, untuned)
