"""tests/model/test_standing_alone.py loads exports where the package is absent."""

import json

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor, GenerationConfig
from typer.testing import CliRunner

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.stock_tools.tuning import adapted, arguments, assert_other_logits, assert_same_logits
from transformers_vilamr.chat.encoder import ChatEncoder
from transformers_vilamr.chat.image_options import with_image_options
from transformers_vilamr.chat.prompts import choose_thinking, store_thinking
from transformers_vilamr.checkpoints import exporting
from transformers_vilamr.cli import app
from transformers_vilamr.errors import InputError


def logits_of(folder):
    return tiny.logits(AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder))


def assert_is_private(folder, *paths):
    for file in folder.iterdir():
        assert not any(str(path).encode() in file.read_bytes() for path in paths), file.name


def test_an_adapter_is_merged_and_loads_with_the_package_as_any_checkpoint(checkpoint, tmp_path):
    model, output = adapted(checkpoint), tmp_path / "export"
    model.save_pretrained(tmp_path / "adapter")
    result = CliRunner().invoke(app, ["export", str(tmp_path / "adapter"), "--output", str(output)])
    assert result.exit_code == 0, result.output

    expected = tiny.logits(model, processor := AutoProcessor.from_pretrained(output))
    assert_other_logits(expected, logits_of(checkpoint))
    for is_trusted in (False, True):
        loaded = AutoModel.from_pretrained(output, trust_remote_code=is_trusted)
        assert type(loaded) is vilamr.ViLaMRForConditionalGeneration
        assert_same_logits(tiny.logits(loaded, processor), expected)
    assert_is_private(output, tmp_path.parent)
    assert "vllm serve export --host 127.0.0.1 --trust-remote-code" in (output / "README.md").read_text()

    loaded.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/config.json").read_text().count("ViLaMRModel") == 0


def test_a_trainers_folder_keeps_its_prompts_and_an_unfinished_one_names_its_checkpoint(grafted, tmp_path):
    model, processor = grafted
    rows = [{"images": [tiny.image()], "question": "Why?", "answer": "So."}]
    vilamr.Prompts(describe_image="Look.").store_in(processor)
    args = arguments(
        vilamr.ViLaMRTrainingConfig, tmp_path / "run", curriculum=False, max_steps=1, save_strategy="epoch"
    )
    trainer = vilamr.ViLaMRTrainer(
        model, args=args, train_dataset=vilamr.load_examples(rows), processing_class=processor, peft_config=LoraConfig()
    )
    trainer.train()
    with pytest.raises(InputError, match="checkpoint-1"):
        vilamr.export(tmp_path / "run", tmp_path / "early")
    trainer.save_model()

    for source in ("run", "run/checkpoint-1"):
        vilamr.export(tmp_path / source, output := tmp_path / "exports" / source.replace("/", "-"))
        assert_same_logits(logits_of(output), tiny.logits(trainer.model, processor))
        assert vilamr.Prompts.from_processor(AutoProcessor.from_pretrained(output)).describe_image == "Look."
        assert '"describe_image": "Look."' in (output / "README.md").read_text()
        assert_is_private(output, tmp_path.parent)
        assert all(path.is_file() for path in output.iterdir())


def test_a_stock_models_adapter_becomes_a_plain_model_that_stops_where_its_template_does(tmp_path):
    model, processor = tiny_families.build("qwen3_vl")
    model.generation_config.eos_token_id = 7
    model.config.text_config.name_or_path = str(tmp_path / "language-model")
    base = tiny.save(tmp_path / "base", model, processor)
    (model := AutoModelForImageTextToText.from_pretrained(base)).add_adapter(
        LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    vilamr.export(tiny.save(tmp_path / "adapter", model), output := tmp_path / "export")

    assert_same_logits(logits_of(output), tiny.logits(model, processor))
    assert not list(output.glob("*.py")) and "auto_map" not in json.loads((output / "config.json").read_text())
    assert "remote" not in (output / "README.md").read_text()
    assert GenerationConfig.from_pretrained(output).eos_token_id == [7, processor.tokenizer.eos_token_id]
    assert_is_private(output, tmp_path.parent)


@pytest.mark.parametrize("thinking", [False, True])
def test_thinking_becomes_the_templates_default_and_can_still_be_switched(parts, tmp_path, thinking):
    model, processor = tiny_families.tuned_graft("qwen3_5", parts.conv_tower)
    processor.chat_template = tiny_families.real_template("qwen3_5_nothink" if thinking else "qwen3_5_think")
    store_thinking(processor, thinking)
    vilamr.export(tiny.save(tmp_path / "model", model, processor), output := tmp_path / "export")
    exported = AutoProcessor.from_pretrained(output)

    def prompt(processor, **options):
        return processor.apply_chat_template(tiny.chat("Why?"), add_generation_prompt=True, **options)

    assert prompt(exported) == prompt(processor, enable_thinking=thinking) != prompt(processor)
    assert prompt(exported, enable_thinking=not thinking) == prompt(processor)
    assert choose_thinking(exported, None) is thinking
    assert [path.name for path in output.glob("graft_*")] == ["graft_qwen3_5.py"]
    assert not (output / "processing_vilamr.py").exists()
    assert "vllm serve" not in (output / "README.md").read_text()  # vLLM has no cache for its recurrent layers.


@pytest.mark.parametrize(
    ("model_type", "options"), [("gemma3", {"do_pan_and_scan": True}), ("internvl", {"crop_to_patches": False})]
)
def test_a_resolution_that_the_processor_would_overrule_holds_in_stock_calls(parts, tmp_path, model_type, options):
    model, stock = tiny_families.tuned_graft(model_type, parts.conv_tower)
    processor, chat = with_image_options(stock, options), tiny.chat("Why?", tiny.image(size=(900, 300)))
    vilamr.export(tiny.save(tmp_path / "model", model, processor), output := tmp_path / "export")

    encoder = ChatEncoder(processor)
    exported, untuned = (tiny.encode(one, chat).input_ids[0] for one in (AutoProcessor.from_pretrained(output), stock))
    assert exported.tolist() == encoder.prompt(chat, encoder.media.prepare).ids != untuned.tolist()
    assert getattr(AutoConfig.from_pretrained(output), "is_mm_prefix_lm", False) == (model_type == "gemma3")


def test_a_gemma_4_whose_image_mask_vllm_cannot_make_stops_it(parts, tmp_path):
    for name, options in {"small": {}, "large": {"like_the_large_ones": True, "template": "gemma4_v10"}}.items():
        graft = tiny_families.tuned_graft("gemma4", parts.conv_tower, **options)
        vilamr.export(tiny.save(tmp_path / "saved" / name, *graft), tmp_path / name)
        assert ("vllm serve" in (tmp_path / name / "README.md").read_text()) == (name == "small")
    assert not AutoConfig.from_pretrained(tmp_path / "small").is_mm_prefix_lm
    with pytest.raises(InputError, match="vilamr serve"):
        hasattr(AutoConfig.from_pretrained(tmp_path / "large"), "is_mm_prefix_lm")


def test_a_whole_model_keeps_its_precision_unless_told(checkpoint, tmp_path):
    vilamr.export(checkpoint, tmp_path / "half", "bfloat16")
    vilamr.export(tmp_path / "half", tmp_path / "again")
    model = AutoModel.from_pretrained(tmp_path / "again")
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert torch.equal(model.model.connector.prefix, AutoModel.from_pretrained(checkpoint).model.connector.prefix)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(checkpoint, tmp_path, monkeypatch):
    (mine := tmp_path / "mine").mkdir()
    (mine / "README.md").write_text("Mine.")
    for output in (mine, mine / "README.md", checkpoint):
        with pytest.raises(FileExistsError):
            vilamr.export(checkpoint, output)
    for name, error in ((tmp_path / "absent", FileNotFoundError), (mine, InputError)):
        with pytest.raises(error, match=name.name):
            vilamr.export(name, tmp_path / "export")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(exporting, "_card", interrupt)
    with pytest.raises(KeyboardInterrupt):
        vilamr.export(checkpoint, tmp_path / "export")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "mine"]
    assert (mine / "README.md").read_text() == "Mine."
