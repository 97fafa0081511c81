import io

import numpy as np
import pytest
import soundfile
from PIL import Image

from tests import tiny
from transformers_vilamr import media


def encoded(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_checked_size_is_the_decoded_size(file_format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = encoded(tiny.image(size=(40, 30)), file_format, exif=exif)
    assert (
        media.check_image(content)
        == media.load_image(content).size[::-1]
        == ((40, 30) if orientation > 4 else (30, 40))
    )


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "BMP"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_cut_file_fails_the_check(file_format, kept):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    content = encoded(noise, file_format)
    with pytest.raises(ValueError, match="image"):
        media.check_image(content[: int(kept * len(content))])


def test_a_url_is_not_fetched():
    with pytest.raises(ValueError, match="URLs are not fetched"):
        media.load_image("http://127.0.0.1/cat.png")


def test_content_key_follows_the_content_not_the_name(tmp_path):
    first, second = tmp_path / "a.png", tmp_path / "b.png"
    for path in (first, second):
        tiny.image(0).save(path)
    assert media.content_key(first) == media.content_key(second) == media.content_key(first.read_bytes())
    tiny.image(1).save(first)
    assert media.content_key(first) != media.content_key(second)


@pytest.mark.parametrize(("file_format", "rate"), [("WAV", 8000), ("FLAC", 44100), ("MP3", 22050)])
def test_stereo_audio_is_mixed_and_resampled(tmp_path, file_format, rate):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(tmp_path / "clip", np.stack([tone, tone], axis=1), rate, format=file_format)
    samples = media.load_audio(tmp_path / "clip", 16000)
    assert media.media_kind(tmp_path / "clip") == "audio"
    assert samples.shape == (16000,)
    assert np.abs(np.fft.rfft(samples)).argmax() == 440
