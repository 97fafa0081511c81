import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoModel, AutoProcessor

from tests import tiny
from tests.stock_tools.tuning import adapted, assert_same_logits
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

    pushed_processor = AutoProcessor.from_pretrained("tester/adapter")
    for loaded in (
        AutoModel.from_pretrained("tester/adapter"),
        PeftModel.from_pretrained(AutoModel.from_pretrained("tester/base"), "tester/adapter"),
    ):
        assert_same_logits(tiny.logits(loaded, pushed_processor), tiny.logits(model, processor))
