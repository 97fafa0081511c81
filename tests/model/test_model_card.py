import re
from pathlib import Path

from huggingface_hub import ModelCard
from transformers import AutoModel

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr.model.model_card import describe_model, describe_parts


def test_parts_name_their_sources_and_shapes():
    sources = {"language_model": "lmsys/vicuna-13b-v1.5", "vision_tower": "/home/me/clip", "conv_tower": "timm/xxl"}
    assert describe_parts(vilamr.ViLaMRConfig(source_models=sources)).splitlines()[4:] == [
        "| Language model | `lmsys/vicuna-13b-v1.5` | llama, 40 layers, width 5120, vocabulary 32001 |",
        "| ViT | `clip` | clip_vision_model, 23 layers, width 1024, grid 24 x 24 |",
        "| Conv tower | `timm/xxl` | convnext_xxlarge, 3 stages, grid 24 x 24 |",
        "| Connector |  | a gate over both towers; a view of 336 px takes 600 tokens, 24 of them prefix tokens |",
    ]


def test_graft_names_its_donor(grafted):
    assert describe_parts(grafted[0].config).count("`smolvlm`") == 3


def test_saved_model_has_a_card_whose_snippet_runs(assembled, checkpoint, tmp_path, monkeypatch, capsys):
    card = ModelCard.load(Path(checkpoint, "README.md"))
    assert card.data.pipeline_tag == "image-text-to-text"
    assert describe_parts(assembled[0].config) in card.text

    monkeypatch.chdir(tmp_path)
    tiny.image().save("photo.jpg")
    variables = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], variables)
    assert tiny.logits(variables["model"], variables["processor"]).equal(tiny.logits(*assembled))
    assert capsys.readouterr().out == variables["reply"].text + "\n"


def test_existing_readme_is_kept(checkpoint):
    readme = Path(checkpoint, "README.md")
    readme.write_text("My own words.")
    AutoModel.from_pretrained(checkpoint).save_pretrained(checkpoint)
    assert readme.read_text() == "My own words."


def test_names_in_a_card_are_text_and_hold_no_path():
    sources = {"language_model": "a`<img src=x>|\n# b", "vision_tower": "../private/clip", "conv_tower": "a/b/conv"}
    card = describe_model(vilamr.ViLaMRConfig(source_models=sources), "<b>[x](y)")
    assert "# \\<b\\>\\[x\\](y)\n" in card
    assert [line.split(" | ")[1] for line in card.splitlines() if line.startswith(("| L", "| V", "| Conv "))] == [
        r"a\`\<img src=x\>\| # b",
        "`clip`",
        "`conv`",
    ]
