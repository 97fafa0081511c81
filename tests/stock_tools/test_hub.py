import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel
from transformers import AutoModel, AutoProcessor

from tests import tiny
from tests.stock_tools.tuning import adapted, assert_same_logits
from tests.training.runs import make_trainer
from transformers_vilamr.model.model_card import describe_parts, usage_snippet


def card_of(hub, repo_id):
    return ModelCard(hub.repos[repo_id]["README.md"].decode())


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["model first", "processor first"])
def test_pushed_model_and_processor_load_and_have_a_card(hub, assembled, order):
    for index in order:
        assembled[index].push_to_hub("model", tags=["mine"], private=True)

    loaded = AutoModel.from_pretrained("tester/model"), AutoProcessor.from_pretrained("tester/model")
    assert torch.equal(tiny.logits(*loaded), tiny.logits(*assembled))
    assert "auto_vilamr.py" in hub.repos["tester/model"]
    assert hub.private == {"tester/model"}
    card = card_of(hub, "tester/model")
    assert (card.data.tags, card.data.pipeline_tag) == (["vilamr", "mine"], "image-text-to-text")
    assert describe_parts(loaded[0].config) in card.text
    assert usage_snippet("tester/model").strip() in card.text


def test_save_pretrained_pushes(hub, assembled, tmp_path):
    for part in assembled:
        part.save_pretrained(tmp_path / "local", push_to_hub=True, repo_id="tester/model")
    shutil.rmtree(tmp_path / "local")

    loaded = AutoModel.from_pretrained("tester/model"), AutoProcessor.from_pretrained("tester/model")
    assert torch.equal(tiny.logits(*loaded), tiny.logits(*assembled))
    assert "auto_vilamr.py" in hub.repos["tester/model"]
    assert usage_snippet("tester/model").strip() in card_of(hub, "tester/model").text


def test_card_on_the_hub_is_kept(hub, assembled):
    hub.repos["tester/model"] = {"README.md": b"---\nlicense: mit\n---\nMy own words."}
    assembled[0].push_to_hub("tester/model")
    card = card_of(hub, "tester/model")
    assert (card.text, card.data.license) == ("My own words.", "mit")


def test_pushed_adapter_loads_with_its_pushed_base(hub, assembled):
    base, processor = assembled
    base.push_to_hub("tester/base")
    model = adapted("tester/base")
    model.push_to_hub("tester/adapter")
    processor.push_to_hub("tester/adapter")
    assert "model.safetensors" not in hub.repos["tester/adapter"]
    assert usage_snippet("tester/adapter").strip() in card_of(hub, "tester/adapter").text

    pushed_processor = AutoProcessor.from_pretrained("tester/adapter")
    for loaded in (
        AutoModel.from_pretrained("tester/adapter"),
        PeftModel.from_pretrained(AutoModel.from_pretrained("tester/base"), "tester/adapter"),
    ):
        assert_same_logits(tiny.logits(loaded, pushed_processor), tiny.logits(model, processor))


@pytest.mark.parametrize("on_the_hub", [{}, {"README.md": b"The repository's words."}])
def test_pushing_from_a_folder_leaves_its_readme_alone(hub, assembled, tmp_path, on_the_hub):
    hub.repos["tester/model"] = dict(on_the_hub)
    (tmp_path / "local").mkdir()
    (readme := tmp_path / "local/README.md").write_text("My private notes.")
    for part in assembled:
        part.save_pretrained(readme.parent, push_to_hub=True, repo_id="tester/model")
    assert [path.read_text() for path in readme.parent.glob("README*")] == ["My private notes."]
    assert not any(b"private notes" in content for content in hub.repos["tester/model"].values())
    assert ("The repository's words." if on_the_hub else "## Parts") in card_of(hub, "tester/model").text


@pytest.mark.parametrize("source", ["trainer", "AutoModel"])
def test_a_pushed_adapter_has_a_card_that_names_its_base(hub, assembled, tmp_path, source):
    assembled[0].push_to_hub("tester/base")
    model = make_trainer(AutoModel.from_pretrained("tester/base"), assembled[1], tmp_path, None, LoraConfig()).model
    if source == "AutoModel":
        model.save_pretrained(tmp_path / "adapter")
        model = AutoModel.from_pretrained(tmp_path / "adapter")
    model.push_to_hub("tester/adapter")
    card = card_of(hub, "tester/adapter")
    assert "adapter_config.json" in hub.repos["tester/adapter"]
    assert (card.data.base_model, card.data.base_model_relation) == ("tester/base", "adapter")
    assert "An adapter for `tester/base`" in card.text
    assert usage_snippet("tester/adapter").strip() in card.text
