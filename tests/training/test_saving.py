import re
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, TrainerCallback

import transformers_vilamr as vilamr
from tests import tiny
from tests.hub_stand_in import TOKEN, hub_stand_in
from tests.training.runs import make_trainer

RELOAD = """
import sys, torch, transformers_vilamr
from transformers import AutoModel, AutoProcessor
from tests import tiny
for folder in sys.argv[1:]:
    model = AutoModel.from_pretrained(folder)
    assert type(model).__name__ == "ViLaMRForConditionalGeneration"
    torch.save(tiny.logits(model, AutoProcessor.from_pretrained(folder)), folder + ".pt")
"""


def train(model, processor, folder, lora=True, **settings):
    trainer = make_trainer(
        model, processor, folder, peft_config=LoraConfig() if lora else None, learning_rate=1e-2, **settings
    )
    trainer.train()
    return trainer


def logits_of(folder):
    return tiny.logits(AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_reloaded_equals_saved_in_a_new_process_after_a_move(parts, checkpoint, tmp_path, pytestconfig):
    def graft():
        return vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=torch.float32)

    runs = {
        "merged": (*graft(), True),
        "full": (*graft(), False),
        "adapter": (AutoModel.from_pretrained(checkpoint), AutoProcessor.from_pretrained(checkpoint), True),
    }
    expected = {}
    for name, (model, processor, lora) in runs.items():
        before = tiny.logits(model, processor)
        trainer = train(model, processor, tmp_path / "out", lora)
        trainer.save_model()
        expected[name] = tiny.logits(trainer.model, processor)
        assert not torch.allclose(expected[name], before, atol=1e-2)
        assert (tmp_path / "out/adapter_config.json").exists() == (name == "adapter")
        (tmp_path / "out").rename(tmp_path / name)

    subprocess.run(
        [sys.executable, "-c", RELOAD, *(tmp_path / name for name in runs)], check=True, cwd=pytestconfig.rootpath
    )
    for name in runs:
        assert_same(torch.load(tmp_path / f"{name}.pt"), expected[name])
    vilamr.merge(tmp_path / "merged/adapter", tmp_path / "again")
    assert_same(logits_of(tmp_path / "again"), expected["merged"])


def test_merging_a_bfloat16_model_keeps_small_changes(parts, tmp_path):
    model, processor = vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=torch.bfloat16)
    trainer = make_trainer(model, processor, tmp_path, peft_config=LoraConfig(), learning_rate=1e-4)
    trainer.train()
    trainer.save_model()
    layer = model.model.language_model.layers[0].mlp.up_proj
    merged = AutoModel.from_pretrained(tmp_path).model.language_model.layers[0].mlp.up_proj
    change = merged.weight - layer.base_layer.weight.cpu()
    assert (change - layer.get_delta_weight("default").cpu()).norm() < 0.01 * change.norm()


def test_a_mid_run_checkpoint_loads_with_its_connector_and_holds_no_base(grafted, tmp_path):
    model, processor = grafted
    recorded = []

    class Record(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            recorded.append(tiny.logits(model, processor))

    train(
        model,
        processor,
        tmp_path,
        max_steps=2,
        save_strategy="steps",
        save_steps=1,
        trainer_options={"callbacks": [Record()]},
    )
    assert not torch.allclose(*recorded)
    assert_same(logits_of(tmp_path / "checkpoint-1"), recorded[0])
    assert not (tmp_path / "checkpoint-1/model.safetensors").exists()


@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen2_5_vl", "qwen3_vl"])
def test_a_stock_model_merges_into_its_own_architecture(stock_models, tmp_path, family):
    folder = stock_models(family)
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    trainer = train(model, processor, tmp_path / "out")
    trainer.save_model()
    vilamr.merge(tmp_path / "out", tmp_path / "merged")
    assert type(AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")) is type(model)
    assert_same(logits_of(tmp_path / "merged"), tiny.logits(trainer.model, processor))
    assert not torch.allclose(logits_of(tmp_path / "merged"), logits_of(folder), atol=1e-2)


def test_merge_takes_the_folder_of_a_fresh_grafts_run(grafted, checkpoint, tmp_path):
    trainer = train(*grafted, tmp_path / "out")
    trainer.save_model()
    vilamr.merge(tmp_path / "out", tmp_path / "merged")
    assert_same(logits_of(tmp_path / "merged"), tiny.logits(trainer.model, grafted[1]))
    assert not any(path.is_dir() for path in (tmp_path / "merged").iterdir())
    with pytest.raises(ValueError, match="is not an adapter"):
        vilamr.merge(checkpoint, tmp_path / "other")


def test_merge_refuses_an_adapter_that_does_not_fit_and_an_occupied_folder(checkpoint, tmp_path):
    train(AutoModel.from_pretrained(checkpoint), None, tmp_path / "out").save_model()
    with pytest.raises(FileExistsError, match="not an empty folder"):
        vilamr.merge(tmp_path / "out", checkpoint)
    path = tmp_path / "out/adapter_model.safetensors"
    save_file({name.replace("layers.1.", "blocks.1."): tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ValueError, match=r"layers\.1\."):
        vilamr.merge(tmp_path / "out", tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_an_adapter_never_lands_beside_another_model(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "other")
    for folder, message in (
        (checkpoint, "holds the model that is being tuned"),
        (tmp_path / "other", "holds a whole model"),
    ):
        with pytest.raises(ValueError, match=message):
            train(AutoModel.from_pretrained(checkpoint), None, folder)


@pytest.mark.parametrize("base", ["unsaved", "local", "hub", "no adapter"])
def test_what_is_pushed_loads_without_the_local_folders(grafted, tmp_path, monkeypatch, base):
    model, processor = grafted
    with hub_stand_in(tmp_path / "hub-cache") as hub:
        if base == "local":
            model = AutoModel.from_pretrained(tiny.save(tmp_path / "local/base-model", model, processor))
        elif base == "hub":
            model.push_to_hub("tester/base")
            model = AutoModel.from_pretrained("tester/base")
        settings = {"push_to_hub": True, "hub_model_id": "tester/tuned", "save_strategy": "steps", "save_steps": 4}
        settings["hub_token"] = TOKEN
        prompts = vilamr.Prompts(reason_choice="Think it through.")
        trainer = train(
            model,
            processor,
            tmp_path / "local/out",
            base != "no adapter",
            trainer_options={"prompts": prompts},
            **settings,
        )
        trainer.push_to_hub(dataset_name="tester/puzzles")
        saved = [path.read_bytes() for path in (tmp_path / "local/out").rglob("training_args.bin")]
        assert trainer.args.hub_token == TOKEN
        assert saved
        assert not any(TOKEN.encode() in content for content in [*saved, *hub.repos["tester/tuned"].values()])
        shutil.rmtree(tmp_path / "local")

        assert_same(logits_of("tester/tuned"), tiny.logits(trainer.model, processor))
        assert ("adapter_config.json" in hub.repos["tester/tuned"]) == (base == "hub")
        card = hub.repos["tester/tuned"]["README.md"].decode()
        assert all(
            text in card
            for text in ("## Parts", "40%, 60%, 80% reasoning", "12 rows about 5 images from `tester/puzzles`")
        )
        assert str(tmp_path) not in card

        monkeypatch.chdir(tmp_path)
        tiny.image().save("photo.jpg")
        exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], scope := {})
        assert scope["reply"].strategy == "cot"
        assert vilamr.Prompts.from_processor(scope["processor"]).reason_choice == "Think it through."


@pytest.mark.parametrize("family", ["untied", "tied", "qwen3_vl"])
def test_an_adapter_with_added_tokens_loads_and_merges(parts, stock_models, tmp_path, family):
    if family == "qwen3_vl":
        folder = stock_models(family)
    else:
        language_model = tiny.language_model(tmp_path / "lm", tie_word_embeddings=family == "tied")
        built = vilamr.assemble(language_model, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
        folder = tiny.save(tmp_path / "saved", *built)
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    processor.tokenizer.add_tokens(["<left>", "<right>"])
    model.resize_token_embeddings(model.get_input_embeddings().num_embeddings + 2, mean_resizing=False)
    rows = [{"image": tiny.image(), "question": "Where?", "answer": "<left>"}]
    lora = LoraConfig(modules_to_save=["embed_tokens", "lm_head"])
    settings = {"learning_rate": 1e-2, "max_steps": 2, "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer(model, processor, tmp_path / "out", rows, lora, **settings)
    trainer.train()
    trainer.save_model()

    expected = tiny.logits(trainer.model, processor)
    vilamr.merge(tmp_path / "out/checkpoint-2", tmp_path / "merged")
    for name in ("out", "merged"):
        assert_same(logits_of(tmp_path / name), expected)
        assert "<left>" in AutoProcessor.from_pretrained(tmp_path / name).tokenizer.get_vocab()


def test_an_adapter_that_peft_saved_with_added_tokens_merges(checkpoint, tmp_path):
    base, processor = AutoModel.from_pretrained(checkpoint), AutoProcessor.from_pretrained(checkpoint)
    base.resize_token_embeddings(base.get_input_embeddings().num_embeddings + 2, mean_resizing=False)
    model = get_peft_model(base, LoraConfig(init_lora_weights=False, modules_to_save=["embed_tokens", "lm_head"]))
    model.save_pretrained(tmp_path / "adapter")
    vilamr.merge(tmp_path / "adapter", tmp_path / "merged")
    assert_same(logits_of(tmp_path / "merged"), tiny.logits(model, processor))
