import pytest
import torch
from peft import AutoPeftModel, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel

import transformers_vilamr as vilamr
from tests import tiny
from tests.stock_tools.tuning import adapted, adapted_parts, assert_other_logits, assert_same_logits

ADAPTERS = {
    "default": {},
    "all-linear": {"target_modules": "all-linear"},
    "DoRA": {"use_dora": True},
    "causal LM": {"task_type": "CAUSAL_LM"},
    "whole connector": {"target_modules": r".*language_model.*_proj", "modules_to_save": ["connector"]},
}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2"])
def test_bare_config_adapts_every_linear_layer_of_the_lm_and_the_connector(parts, tmp_path, model_type):
    folder = tiny.language_model(tmp_path, model_type, head_dim=8)
    base, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    linear_layers = {
        name
        for name, module in base.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and name.startswith(("model.language", "model.connector"))
    }
    model = get_peft_model(base, LoraConfig())
    assert set(model.targeted_module_names) == linear_layers

    model(**tiny.encode(processor, tiny.chat("Hello", tiny.image()))).logits.square().sum().backward()
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if "lora_B" in name)


def test_all_linear_reaches_the_towers_unless_they_are_excluded(checkpoint):
    everything = {"vision_tower", "conv_tower", "connector", "language_model"}
    assert adapted_parts(adapted(checkpoint, target_modules="all-linear")) == everything
    confined = adapted(checkpoint, target_modules="all-linear", exclude_modules=r".*_tower\..*")
    assert adapted_parts(confined) == {"connector", "language_model"}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapter_reloads_and_merges(assembled, checkpoint, tmp_path, kind):
    base, processor = assembled
    model = adapted(checkpoint, **ADAPTERS[kind])
    expected = tiny.logits(model, processor)
    assert_other_logits(expected, tiny.logits(base, processor))
    folder = tiny.save(tmp_path / "adapter", model)

    with_load_adapter = AutoModel.from_pretrained(checkpoint)
    with_load_adapter.load_adapter(folder)
    for loaded in (
        with_load_adapter,
        AutoModel.from_pretrained(folder),
        PeftModel.from_pretrained(AutoModel.from_pretrained(checkpoint), folder),
        AutoModel.from_pretrained(tiny.save(tmp_path / "saved again", with_load_adapter)),
        AutoModel.from_pretrained(tiny.save(tmp_path / "merged", model.merge_and_unload())),
    ):
        assert_same_logits(tiny.logits(loaded, processor), expected)


def test_hotswap_replaces_the_adapter(assembled, checkpoint, tmp_path):
    first, second = adapted(checkpoint, seed=0), adapted(checkpoint, seed=1)
    model = AutoModel.from_pretrained(tiny.save(tmp_path / "first", first))
    model.load_adapter(tiny.save(tmp_path / "second", second), adapter_name="default", hotswap=True)
    assert_same_logits(tiny.logits(model, assembled[1]), tiny.logits(second, assembled[1]))


def test_adapter_on_the_embeddings_reloads(assembled, checkpoint, tmp_path):
    """PEFT then saves the base's embeddings too, which must not count as weights without a place."""
    model = adapted(checkpoint, target_modules=["embed_tokens", "lm_head"])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    loaded = AutoModel.from_pretrained(tmp_path / "adapter")
    assert_same_logits(tiny.logits(loaded, assembled[1]), tiny.logits(model, assembled[1]))


def test_auto_peft_model_needs_our_package_allowed(assembled, checkpoint, tmp_path):
    model = adapted(checkpoint)
    loaded = AutoPeftModel.from_pretrained(
        tiny.save(tmp_path / "adapter", model), import_allowlist=["transformers_vilamr"]
    )
    assert_same_logits(tiny.logits(loaded, assembled[1]), tiny.logits(model, assembled[1]))


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("kind", ["default", "whole connector"])
def test_adapters_switch(assembled, checkpoint, tmp_path, kind):
    base, processor = assembled
    adapters = {name: adapted(checkpoint, seed, **ADAPTERS[kind]) for seed, name in enumerate(["first", "second"])}
    expected = {name: tiny.logits(model, processor) for name, model in adapters.items()}
    assert_other_logits(*expected.values())
    first, second = (tiny.save(tmp_path / name, model) for name, model in adapters.items())

    wrapped = PeftModel.from_pretrained(AutoModel.from_pretrained(checkpoint), first, adapter_name="first")
    native = AutoModel.from_pretrained(checkpoint)
    native.load_adapter(first, adapter_name="first")
    for model in (wrapped, native):
        model.load_adapter(second, adapter_name="second")
        for name in ("second", "first"):
            model.set_adapter(name)
            assert_same_logits(tiny.logits(model, processor), expected[name])

    native.disable_adapters()
    assert_same_logits(tiny.logits(native, processor), tiny.logits(base, processor))
    with wrapped.disable_adapter():
        assert_same_logits(tiny.logits(wrapped, processor), tiny.logits(base, processor))


def test_whole_connector_keeps_its_precision_in_a_half_precision_model(checkpoint, tmp_path):
    model = adapted(checkpoint, dtype=torch.bfloat16, **ADAPTERS["whole connector"])
    loaded = AutoModel.from_pretrained(tiny.save(tmp_path / "adapter", model), dtype=torch.bfloat16)
    saved, reloaded = (each.model.connector.modules_to_save["default"] for each in (model.get_base_model(), loaded))
    assert saved.prefix.dtype == torch.float32
    torch.testing.assert_close(reloaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_adapter_with_a_renamed_key_is_refused(checkpoint, tmp_path):
    folder = tiny.save(tmp_path / "adapter", adapted(checkpoint))
    weights = {key: value.clone() for key, value in load_file(f"{folder}/adapter_model.safetensors").items()}
    key = "base_model.model.model.connector.conv_proj.lora_B.weight"
    weights[key.replace("connector", "projector")] = weights.pop(key)
    save_file(weights, f"{folder}/adapter_model.safetensors")

    names_both = r"(?s)projector\.conv_proj\.lora_B.*connector\.conv_proj\.lora_B"
    with pytest.raises(ValueError, match=names_both):
        AutoModel.from_pretrained(folder)
    with pytest.raises(ValueError, match=names_both):
        AutoModel.from_pretrained(checkpoint).load_adapter(folder)
    with pytest.raises(RuntimeError, match=r"projector\.conv_proj\.lora_B"):
        PeftModel.from_pretrained(AutoModel.from_pretrained(checkpoint), folder, strict_adapter_check="error")
