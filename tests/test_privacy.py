"""Nothing private is sent to an endpoint, or written to what is made to be shared."""

import dataclasses
import io
import json
import zipfile

import numpy as np
import pytest
import soundfile
from peft import LoraConfig
from transformers import AutoModel

import transformers_vilamr as vilamr
from tests import tiny
from tests.curation.scripted import script
from tests.generation.mock_endpoint import MockEndpoint
from tests.hub_stand_in import hub_stand_in
from tests.training.runs import make_trainer

ROW = {"question": "What?", "answer": "red", "rationale": "It is."}


@pytest.fixture
def server():
    with MockEndpoint() as server:
        server.respond = script()
        server.endpoint = vilamr.Endpoint(server.url, "mock", verify_media=False)
        yield server


@pytest.fixture
def receive(tmp_path, monkeypatch):
    """Writes a data file that names this image, beside a private folder and the working directory."""
    for folder in ("received", "private", "work"):
        (tmp_path / folder).mkdir()
        tiny.image().save(tmp_path / folder / "photo.png")
    (tmp_path / "received/link.png").symlink_to(tmp_path / "private/photo.png")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))

    def receive(image, row=ROW, field="image"):
        (tmp_path / "received/rows.jsonl").write_text(json.dumps(row | {field: image.format(tmp_path)}))
        return tmp_path / "received/rows.jsonl"

    return receive


@pytest.mark.parametrize("image", ["../private/photo.png", "{}/private/photo.png", "~/private/photo.png", "link.png"])
def test_a_data_file_cannot_send_or_publish_a_file_from_elsewhere(receive, server, tmp_path, monkeypatch, image):
    data, out = receive(image), tmp_path / "out"
    reloaded = vilamr.load_examples(list(vilamr.load_examples(data).select([0])))
    for send in [
        lambda: vilamr.curate(server.endpoint, None, data, out),
        lambda: vilamr.curate(None, None, reloaded, out, steps=[]),
        lambda: vilamr.generate(server.endpoint, None, reloaded),
        lambda: vilamr.describe(server.endpoint, None, reloaded),
        lambda: vilamr.evaluate(server.endpoint, None, data),
    ]:
        with pytest.raises(ValueError, match=r"lies outside .* set VILAMR_ALLOW_MEDIA_FROM="):
            send()
    assert not server.requests and not out.exists()
    vilamr.score(data, [{"text": "red"}], output_dir=tmp_path / "scored")
    assert '"images":[]' in (tmp_path / "scored/report.html").read_text()

    monkeypatch.setenv("VILAMR_ALLOW_MEDIA_FROM", str(tmp_path / "private"))
    assert vilamr.curate(server.endpoint, None, data, out, steps="describe").kept == 1


def test_nor_can_a_benchmarks_file(receive, server):
    row = {"question_id": 1, "question": "What?", "choice": ["red", "green"], "answer": 0}
    with pytest.raises(ValueError, match="lies outside"):
        vilamr.evaluate(server.endpoint, None, receive("../private/photo.png", row, "img_dir"))


def test_media_in_the_files_folder_the_media_root_or_the_working_directory_are_sent(receive, server, tmp_path):
    for image, root in [("photo.png", None), ("../work/photo.png", None), ("photo.png", tmp_path / "private")]:
        assert vilamr.generate(server.endpoint, None, vilamr.load_examples(receive(image), root))
    assert vilamr.generate(server.endpoint, None, [ROW | {"images": [str(tmp_path / "private/photo.png")]}])


@pytest.mark.parametrize(("format", "subtype"), [("WAV", "PCM_24"), ("WAV", "FLOAT"), ("FLAC", None), ("MP3", None)])
def test_a_curated_clip_keeps_its_sound_and_loses_its_tags(tmp_path, format, subtype):
    with soundfile.SoundFile(tmp_path / "clip", "w", 16_000, 2, subtype, format=format) as sound:
        sound.artist = "A Secret Name"
        sound.write(np.random.default_rng(0).uniform(-0.3, 0.3, (4000, 2)))
    assert b"A Secret Name" in (tmp_path / "clip").read_bytes()
    vilamr.curate(None, None, [ROW | {"audios": [str(tmp_path / "clip")]}], tmp_path / "out", steps=[])
    assert b"A Secret Name" not in (tmp_path / "out/train.parquet").read_bytes()
    samples, rate = soundfile.read(io.BytesIO(vilamr.load_examples(tmp_path / "out")[0]["audios"][0]["bytes"]))
    np.testing.assert_allclose(samples, soundfile.read(tmp_path / "clip")[0], atol=1e-4 if format == "MP3" else 0)
    assert rate == 16_000


def test_a_curated_folder_does_not_say_where_a_file_went_missing(receive, server, tmp_path):
    rows = [ROW | {"images": [str(tmp_path / folder / "photo.png")]} for folder in ("work", "private")]
    tiny.image(1).save(tmp_path / "private/photo.png")
    respond = server.respond
    server.respond = lambda request: (tmp_path / "private/photo.png").unlink(missing_ok=True) or respond(request)
    assert vilamr.curate(server.endpoint, None, rows, tmp_path / "out", steps="describe", batch_size=1).failed == 1
    assert "'photo.png' does not exist" in (tmp_path / "out/failed.jsonl").read_text()
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_a_report_shows_no_local_path(receive, checkpoint, assembled, tmp_path):
    data = receive("photo.png")
    run = vilamr.evaluate(AutoModel.from_pretrained(checkpoint), assembled[1], data, max_new_tokens=1)
    (tmp_path / "replies.jsonl").write_text('{"text": "red"}')
    scored = vilamr.score(data, tmp_path / "replies.jsonl")
    failed = dataclasses.replace(scored.rows[0].prediction, error=f"'{tmp_path}/it.png' is damaged.")
    scored.rows[0] = dataclasses.replace(scored.rows[0], prediction=failed)
    vilamr.compare([run, scored], report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert tmp_path.name not in page
    assert all(name in page for name in ("rows.jsonl", "replies.jsonl", "checkpoint", "it.png"))


@pytest.mark.parametrize("kind", ["unsaved base", "local base", "no adapter"])
def test_a_pushed_model_holds_no_local_path(grafted, tmp_path, kind):
    model, processor = grafted
    if kind == "local base":
        model = AutoModel.from_pretrained(tiny.save(tmp_path / "model", model, processor))
    settings = {"push_to_hub": True, "hub_model_id": "tester/tuned", "feature_cache_dir": str(tmp_path / "cache")}
    with hub_stand_in(tmp_path / "hub-cache") as hub:
        adapter = None if kind == "no adapter" else LoraConfig()
        make_trainer(model, processor, tmp_path / "out", None, adapter, **settings).push_to_hub()
        files = hub.repos["tester/tuned"]
    for name, content in files.items():
        if name.endswith(".bin"):
            archive = zipfile.ZipFile(io.BytesIO(content))
            content = b"".join(map(archive.read, archive.namelist()))
        assert tmp_path.parent.name.encode() not in content, name
    assert json.loads(files["config.json"])["source_models"] == {"donor": "smolvlm", "conv_tower": "conv"}
    if adapter:
        vilamr.merge(tmp_path / "out/adapter", tmp_path / "merged")
