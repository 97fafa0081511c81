"""The stock tools on grafts by subclass. The families differ little here, so each tool meets one or two."""

import math

import pytest
import torch
from peft import LoraConfig, prepare_model_for_kbit_training
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig, pipeline
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.stock_tools.tuning import adapted, arguments, assert_other_logits, assert_same_logits, data, logged, reply


@pytest.fixture
def saved(parts, tmp_path):
    return lambda model_type: tiny.save(tmp_path / "graft", *tiny_families.tuned_graft(model_type, parts.conv_tower))


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options), AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4"])
def test_the_pipeline_equals_generate(saved, model_type):
    model, processor = load(folder := saved(model_type))
    chat, options = tiny.chat("What is it?", tiny.image()), {"max_new_tokens": 4, "do_sample": False}
    inputs = tiny.encode(processor, chat)
    expected = model.generate(**inputs, **options)[0]
    [output] = pipeline("image-text-to-text", folder)(text=chat, generate_kwargs=options, return_tensors=True)
    assert output["generated_token_ids"].tolist() == expected.tolist()


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4"])
def test_sft_with_a_bare_lora_config_teaches_the_conv_branch_and_merges(parts, tmp_path, model_type):
    fresh, processor = vilamr.graft(tiny_families.folder(model_type), parts.conv_tower, dtype=torch.float32)
    trainer = SFTTrainer(
        tiny.save(tmp_path / "graft", fresh, processor),
        arguments(SFTConfig, tmp_path / "adapter", max_steps=3),
        train_dataset=data({"completion": reply("red")}, {"completion": reply("blue")}),
        peft_config=LoraConfig(),
    )
    trainer.train()
    trainer.save_model()
    vilamr.merge(tmp_path / "adapter", tmp_path / "merged")

    expected = tiny.logits(trainer.model, processor)
    assert_other_logits(expected, tiny.logits(fresh, processor))
    assert_same_logits(tiny.logits(*load(tmp_path / "adapter")), expected)
    merged, _ = load(tmp_path / "merged")
    assert_same_logits(tiny.logits(merged, processor), expected)
    assert merged.model.conv_gate.conv_proj.weight.abs().max() > 0


def test_dpo_starts_level_with_its_reference_and_learns(saved, tmp_path):
    rows = data(*[{"chosen": reply("red"), "rejected": reply("blue")}] * 2)
    trainer = DPOTrainer(
        saved("qwen3_vl"), args=arguments(DPOConfig, tmp_path / "out", max_steps=2), train_dataset=rows
    )
    trainer.train()
    first, second = logged(trainer, "loss")
    assert first == pytest.approx(math.log(2), abs=1e-3) and second < first


def test_grpo_moves_the_gate(saved, tmp_path):
    options = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 4, "max_steps": 1}
    trainer = GRPOTrainer(
        saved("qwen3_vl"),
        lambda completions, **_: [float(index % 2) for index in range(len(completions))],
        arguments(GRPOConfig, tmp_path / "out", **options),
        train_dataset=data({}, {}),
    )
    before = trainer.model.model.conv_gate.gate.weight.clone()
    trainer.train()
    assert not torch.equal(trainer.model.model.conv_gate.gate.weight, before)


def test_qlora_leaves_the_gate_unquantised_and_learns(tmp_path, monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    # On a CPU, bitsandbytes needs widths that are multiples of 32.
    monkeypatch.setitem(tiny_families.TEXT, "intermediate_size", 64)
    config, processor = tiny_families.qwen("qwen3_vl", "qwen3_vl", vision={"hidden_size": 32, "intermediate_size": 64})
    config.text_config.num_key_value_heads = 4
    torch.manual_seed(0)
    donor = tiny.save(tmp_path / "donor", AutoModelForImageTextToText.from_config(config), processor)
    folder = tiny.save(tmp_path / "graft", *vilamr.graft(donor, tiny.conv_tower(tmp_path / "conv", dims=[64] * 4)))

    model = AutoModel.from_pretrained(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    assert type(model.get_decoder().layers[0].mlp.up_proj) is bitsandbytes.nn.Linear4bit
    assert type(model.model.conv_gate.conv_proj) is torch.nn.Linear
    trainer = SFTTrainer(
        prepare_model_for_kbit_training(model),
        arguments(SFTConfig, tmp_path / "adapter", max_steps=4),
        train_dataset=data({"completion": reply("red")}, {"completion": reply("red")}),
        processing_class=processor,
        peft_config=LoraConfig(),
    )
    trainer.train()
    assert logged(trainer, "loss")[-1] < 0.9 * logged(trainer, "loss")[0]


def test_offloading_changes_nothing(saved, tmp_path):
    model, processor = load(folder := saved("lfm2_vl"))
    device_map = {f"model.{name}": "cpu" for name, _ in model.model.named_children()} | {"lm_head": "cpu"}
    device_map |= {"model.conv_tower": "disk", "model.conv_gate": "disk"}
    offloaded = AutoModel.from_pretrained(folder, device_map=device_map, offload_folder=tmp_path / "offload")
    assert_same_logits(tiny.logits(offloaded, processor), tiny.logits(model, processor))


def test_a_pushed_graft_and_its_dora_adapter_load(hub, parts):
    base, processor = tiny_families.tuned_graft("qwen3_5_moe", parts.conv_tower)
    for part in (base, processor):
        part.push_to_hub("tester/base")
    model = adapted("tester/base", use_dora=True)
    model.push_to_hub("tester/adapter")

    assert b"| Conv tower |" in hub.repos["tester/base"]["README.md"]
    assert_same_logits(tiny.logits(*load("tester/base")), tiny.logits(base, processor))
    loaded = AutoModel.from_pretrained("tester/adapter")
    assert_same_logits(tiny.logits(loaded, processor), tiny.logits(model, processor))
