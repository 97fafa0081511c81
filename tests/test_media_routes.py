"""Whichever way an image takes, a model or an endpoint gets what a viewer shows. The images are synthetic."""

import io

import datasets
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny
from tests.generation import mock_endpoint as mock
from tests.media_forms import SOURCES, STORED_AS, encoded, exif_of
from tests.training.runs import make_trainer

FORMS = [form for name, form in SOURCES.items() if name != "base64"]


def on_its_side(orientation):
    stored = tiny.image().transpose(STORED_AS[orientation]) if orientation > 1 else tiny.image()
    return encoded(stored, "PNG", exif=exif_of(orientation))


def awkward_images():
    """Each file's content, and what it shows."""
    grey = tiny.image().convert("L")
    ink = Image.merge("LA", [Image.new("L", grey.size), grey.point(lambda level: 255 - level)])
    return [
        (on_its_side(6), tiny.image()),
        (encoded(ink, "PNG"), grey),
        (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG"), grey),
        *((encoded(image, "PNG"), image) for image in (tiny.image(size=size) for size in ((1, 1), (3, 3), (90, 1)))),
    ]


@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen3_vl"])
def test_a_stock_model_gets_the_same_pixels_from_generate_and_the_trainer(stock_models, tmp_path, family):
    folder = stock_models(family)
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    rows, expected = [], []
    for index, (content, shown) in enumerate(awkward_images()):
        (path := tmp_path / f"{index}.png").write_bytes(content)
        rows += [{"image": form(path), "question": "Why?", "answer": "So."} for form in FORMS]
        expected += [processor.image_processor([[shown.convert("RGB")]], return_tensors="pt").pixel_values] * len(FORMS)

    seen = []
    model.model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["pixel_values"]), with_kwargs=True)
    for row in rows:
        vilamr.generate(model, processor, [row], "direct", max_new_tokens=1)
    torch.testing.assert_close(seen, expected, atol=0, rtol=0, check_device=False)

    trainer = make_trainer(model, processor, tmp_path / "out", rows, feature_cache_gb=0)
    seen = [trainer.data_collator([row])["images"][0].pixels["pixel_values"] for row in trainer.train_dataset]
    torch.testing.assert_close(seen, expected, atol=0, rtol=0)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with mock.MockEndpoint() as server:
        yield server


def ask(server, examples):
    vilamr.generate(vilamr.Endpoint(server.url, "mock", verify_media=False), None, examples, "direct")


def test_an_endpoint_gets_every_orientation_upright_from_every_form(server, tmp_path):
    for orientation in range(1, 9):
        (tmp_path / f"{orientation}.png").write_bytes(on_its_side(orientation))
    paths = sorted(tmp_path.glob("*.png"))
    ask(server, [{"images": [form(path) for path in paths], "question": "Why?"} for form in FORMS])
    column = datasets.Dataset.from_dict({"image": list(map(str, paths)), "question": ["Why?"] * 8})
    ask(server, column.cast_column("image", datasets.Image()))
    sent = [image.tobytes() for request in server.requests for image in mock.images(request)]
    assert sent == [tiny.image().tobytes()] * 8 * (len(FORMS) + 1)


def matlab_file():
    soundfile.write(buffer := io.BytesIO(), np.ones(100), 8000, format="MAT5")
    return buffer.getvalue()


@pytest.mark.parametrize("field", ["images", "audios"])
def test_a_file_that_only_looks_like_a_medium_is_never_sent(server, tmp_path, field):
    files = {
        "text.jpg": b"private",
        "unicode.mp3": ("private " * 5000).encode("utf-16"),
        "measurements.wav": matlab_file(),
        "page.png": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n(private) show\n",
        "signature.png": b"\x89PNG\r\n\x1a\nprivate",
        "empty.wav": b"",
        "camera.raw": b"private",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        for source in (tmp_path / name, content):
            with pytest.raises(ValueError, match=r"is not an image|cannot be read as"):
                ask(server, [{"question": "Fine?"}, {field: [source], "question": "Why?"}])
    assert not server.requests


def test_what_rides_along_in_an_image_file_is_not_sent(server):
    ask(server, [{"image": encoded(tiny.image(), "JPEG", comment="private") + b"private", "question": "Why?"}])
    [sent] = mock.images(server.requests[0])
    assert b"private" not in sent.fp.getvalue()
