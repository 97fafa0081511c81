"""What the first release stored opens, resumes and compares. `write_files.py` wrote it with that release's code."""

import dataclasses
import json
import shutil
import tarfile
from pathlib import Path

import openai
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny
from tests.curation.scripted import kept
from tests.generation.mock_endpoint import MockEndpoint
from transformers_vilamr.building import named_model
from transformers_vilamr.building.named_model import load_pretrained
from transformers_vilamr.generation.identity import model_settings
from transformers_vilamr.training.recipes.run import run_recipe

URL = "http://endpoint.invalid/v1"
LIMITS = {"max_new_tokens": 5, "max_description_tokens": 6}


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("files.tar.xz")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(monkeypatch):
    """It gets every call to `URL`."""
    with MockEndpoint() as server:
        client = openai.OpenAI
        monkeypatch.setattr(openai, "OpenAI", lambda **options: client(**options | {"base_url": server.url}))
        yield server


def assert_has_logits(model, processor, name, atol=1e-5):
    expected = load_file("logits.safetensors")[name]
    torch.testing.assert_close(tiny.logits(model, processor)[0, -1], expected, atol=atol, rtol=0)


@pytest.mark.parametrize("name", ["assembled", "tuned", "tuned/adapter", "tuned/base"])
def test_a_model_gives_the_same_logits(name):
    assert_has_logits(*load_pretrained(name, dtype="float32"), name)


def test_a_tuned_graft_opens_in_auto_model_and_uses_its_conv_tower():
    model, processor = AutoModel.from_pretrained("tuned"), AutoProcessor.from_pretrained("tuned")
    assert_has_logits(model, processor, "tuned")
    for name, weight in model.named_parameters():
        if "conv_tower" in name:
            weight.data.zero_()
    with pytest.raises(AssertionError):
        assert_has_logits(model, processor, "tuned", atol=1e-3)


def test_an_adapter_merges():
    vilamr.merge("tuned/adapter", "merged")
    assert_has_logits(*load_pretrained("merged", dtype="float32"), "tuned")


@pytest.mark.parametrize("flags", [[], ["--overwrite_output_dir"]], ids=["plain", "overwriting"])
def test_an_interrupted_run_ends_as_an_unbroken_one_on_the_base_that_it_stored(flags, monkeypatch):
    """The recipe names no model, and the default one cannot be made here."""
    monkeypatch.setattr(named_model, "graft", None)
    base = {path: path.read_bytes() for path in Path("interrupted/base").iterdir()}
    assert run_recipe(Path("recipe.yaml"), flags)._initial_global_step == 2
    for name in ("interrupted", "interrupted/adapter"):
        assert_has_logits(*load_pretrained(name, dtype="float32"), "unbroken", atol=1e-3)
    assert base == {path: path.read_bytes() for path in Path("interrupted/base").iterdir()}


def built_again(folder):
    """What a script that grafts the same donor gets today: the stored weights, and the conv tower's own pixels."""
    statistics = {"pixel_mean": [0.5] * 3, "pixel_std": [0.5] * 3, "conv_mean": [0.4] * 3, "conv_std": [0.2] * 3}
    model = AutoModel.from_pretrained(folder, conv_stack_size=1, **statistics)
    model.name_or_path = ""
    return model, AutoProcessor.from_pretrained(folder)


def test_a_script_that_grafts_again_resumes_with_the_pixels_that_its_run_began_with(monkeypatch):
    monkeypatch.setattr("transformers_vilamr.training.recipes.run.load_pretrained", lambda *_, **__: again)
    again = built_again("interrupted/base")
    assert run_recipe(Path("recipe.yaml"), [])._initial_global_step == 2
    for name in ("interrupted", "interrupted/adapter"):
        assert_has_logits(*load_pretrained(name, dtype="float32"), "unbroken", atol=1e-3)


def test_the_conv_towers_pixels_alter_the_fingerprint_only_once_a_graft_is_tuned():
    for name, is_same in (("tuned/base", True), ("tuned", False)):
        stored = model_settings(AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name))
        assert (model_settings(*built_again(name))["config_digest"] == stored["config_digest"]) == is_same


def test_an_evaluation_resumes_and_compares():
    model = load_pretrained("assembled", dtype="float32")
    predictions = shutil.copytree("evaluation", Path("resumed")) / "predictions.jsonl"
    lines = predictions.read_bytes().splitlines(keepends=True)
    predictions.write_bytes(b"".join(lines[:3]))
    vilamr.evaluate(*model, "rows.jsonl", "cod", output_dir="resumed", **LIMITS)
    assert predictions.read_bytes().count(b"\n") == 6
    comparison = vilamr.compare(["evaluation", "resumed"])
    stored, resumed = ([(row.prediction.text, row.score) for row in run.rows] for run in comparison.runs)
    assert stored == resumed
    seconds = [[row.prediction.seconds for row in run.rows[:3]] for run in comparison.runs]
    assert seconds[0] == seconds[1], "A stored reply was generated again."


def test_a_new_config_field_alters_the_fingerprint_only_where_it_is_used():
    model, processor = load_pretrained("assembled", dtype="float32")
    stored = json.loads(Path("evaluation/run.json").read_text())
    assert model_settings(model, processor).items() <= stored.items()

    later = dataclasses.make_dataclass("Later", [("new_field", int, 1)], bases=(type(model.config),), kw_only=True)
    model.config.__class__, model.config.new_field = later, 1
    assert model_settings(model, processor).items() <= stored.items()
    model.config.new_field = 2
    assert model_settings(model, processor)["config_digest"] != stored["config_digest"]


def test_a_curated_folder_loads_and_is_not_paid_for_again(server, tmp_path):
    stored = kept(tmp_path / "curated")
    assert list(vilamr.load_examples("curated")["id"]) == list(stored) == [f"q{number}" for number in range(6)]
    summary = vilamr.curate(vilamr.Endpoint(URL, "mock"), None, "rows.jsonl", "curated")
    assert summary.kept == 6 and not server.requests
    for row_id, row in kept(tmp_path / "curated").items():
        assert stored[row_id].items() <= row.items()


def test_an_endpoints_cache_still_answers(server):
    endpoint = vilamr.Endpoint(URL, "mock", cache_dir="responses")
    replies = vilamr.generate(endpoint, None, vilamr.load_examples("rows.jsonl"), "cod")
    assert all(f"Q{number}?" in reply.text for number, reply in enumerate(replies))
    assert len(replies) == 6 and not server.requests
