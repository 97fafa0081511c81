"""Every file that is made here is synthetic."""

import io
import random
import struct
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
from PIL import ExifTags, Image
from transformers.image_utils import load_image as transformers_load_image

from tests import tiny
from tests.media_forms import SOURCES, STORED_AS, encoded, exif_of
from transformers_vilamr import ViLaMRImageProcessor, media
from transformers_vilamr.model import media_files


def inspect_image(source):
    return media.inspect("image", source)


def test_a_medium_gives_only_the_content_that_was_checked(tmp_path):
    tiny.image(1).save(path := tmp_path / "photo.webp")
    medium = inspect_image(path)
    assert medium.read() == path.read_bytes()
    tiny.image(2).save(path)
    with pytest.raises(ValueError, match=r"photo\.webp' has changed"):
        medium.read()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_checked_size_is_the_decoded_size(file_format, orientation):
    content = encoded(tiny.image(size=(40, 30)), file_format, exif=exif_of(orientation))
    assert (
        inspect_image(content).size
        == media.load_image(content).size[::-1]
        == ((40, 30) if orientation > 4 else (30, 40))
    )


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "BMP"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_cut_file_fails_the_check(file_format, kept):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    content = encoded(noise, file_format)
    with pytest.raises(ValueError, match="image"):
        inspect_image(content[: int(kept * len(content))])


def test_a_url_is_not_fetched(site):
    with pytest.raises(ValueError, match="URLs are not fetched"):
        media.load_image(f"{site}/photo")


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


@pytest.mark.parametrize("file_format", ["JPEG", "MPO", "WEBP", "AVIF", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_phone_photo_is_upright_and_the_same_in_every_form(tmp_path, file_format, orientation):
    if file_format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()  # For the forms that the test itself opens.
    upright = tiny.image(size=(96, 64))
    stored = upright.transpose(STORED_AS[orientation]) if orientation > 1 else upright
    options = {"save_all": True, "append_images": [tiny.image(1)]} if file_format == "MPO" else {}
    content = encoded(stored, file_format, exif=exif_of(orientation).tobytes(), **options)
    # A motion photo has its video after the picture.
    (path := tmp_path / "IMG_0001.JPG").write_bytes(content + b"ftypmp42" * (file_format == "JPEG"))

    shown = np.asarray(media.load_image(path))
    assert np.abs(shown - np.asarray(upright, dtype=int)).mean() < 12
    for name, form in SOURCES.items():
        if name != "base64":
            assert np.array_equal(media.load_image(form(path)), shown), name
            medium = inspect_image(form(path))
            assert (medium.digest, medium.size) == (media.content_key(form(path)), (64, 96))
    assert np.array_equal(media.load_image(media.load_image(path)), shown)


def test_heic_without_its_library_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        media.load_image(b"\0\0\0\x18ftypheic" + bytes(100))


def test_a_photo_whose_other_tags_are_malformed_is_still_turned():
    # The orientation, and a resolution that is text where it should be a fraction.
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    content = encoded(tiny.image(), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    assert media.load_image(content).size == inspect_image(content).size[::-1] == (30, 40)


def test_the_callers_image_is_left_as_it_is():
    image = Image.open(io.BytesIO(encoded(tiny.image(), "JPEG", exif=exif_of(6))))
    assert media.load_image(image).size == media.load_image(image).size == (30, 40)
    assert (image.size, image.getexif()[274]) == ((40, 30), 6)


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(file_format):
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    content = encoded(frames[0], file_format, save_all=True, append_images=frames[1:], lossless=True)
    for source in (content, Image.open(io.BytesIO(content))):
        assert media.load_image(source).getcolors() == [(64, (255, 0, 0))]


def test_a_tiff_with_several_pages_is_no_single_image_but_a_page_or_one_with_a_thumbnail_is():
    pages = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue", "white")]
    content = encoded(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    with pytest.raises(ValueError, match="several pages"):
        media.load_image(content)
    with pytest.raises(ValueError, match="several pages"):
        media.load_image(Image.open(io.BytesIO(content)))
    (chosen := Image.open(io.BytesIO(content))).seek(1)
    assert media.load_image(chosen).getcolors() == [(64, (0, 0, 255))]

    (thumbnail := Image.new("RGB", (2, 2))).encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    content = encoded(pages[0], "TIFF", save_all=True, append_images=[thumbnail])
    assert media.load_image(content).getcolors() == [(64, (255, 0, 0))]


@pytest.mark.parametrize(
    "mode", ["1", "L", "P", "PA", "LA", "La", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV", "LAB", "I", "F"]
)
def test_every_mode_keeps_black_and_white(mode):
    board = Image.fromarray(np.eye(4, dtype=np.uint8) * 255)
    image = board.convert({"La": "LA", "RGBa": "RGBA"}.get(mode, "RGB")).convert(mode)
    assert np.abs(np.asarray(media.load_image(image), dtype=int) - np.asarray(board.convert("RGB"))).max() <= 1


def cmyk_profile(grey):
    """A synthetic press whose every mix of some of its inks prints this grey."""
    ramp, corners = bytes(range(256)), bytes([255, 128, 128] + [grey, 128, 128] * 14 + [0, 128, 128])
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_goes_through_its_profile_and_a_broken_profile_is_ignored():
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    for profile, colour in ((cmyk_profile(128), (119, 119, 119)), (b"broken", (255, 0, 0))):
        content = encoded(red, "JPEG", icc_profile=profile)
        for source in (content, Image.open(io.BytesIO(content))):
            assert media.load_image(source).getpixel((0, 0)) == pytest.approx(colour, abs=3)


def test_an_rgb_profile_changes_nothing_as_in_transformers(shared_data):
    for photo in (shared_data / "photos").glob("*.jpg"):
        assert np.array_equal(media.load_image(photo), transformers_load_image(str(photo)))


def png_header(width, height):
    content = bytearray(encoded(Image.new("L", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize("size", [(16_000, 16_000), (60_000, 60_000), (1, 100_001)])
@pytest.mark.parametrize("read", [media.load_image, inspect_image, media.media_kind])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(size, read):
    with pytest.raises(ValueError, match="over the limit of 250 megapixels"):
        read(png_header(*size))


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_within_the_limit_and_pillows_own_is_left_alone():
    usual_limit, content = Image.MAX_IMAGE_PIXELS, bytearray(encoded(tiny.image(), "JPEG", exif=exif_of(6)))
    frame = content.index(b"\xff\xc0")
    content[frame + 5 : frame + 9] = struct.pack(">HH", 12_240, 16_320)
    assert inspect_image(bytes(content)).size == (16_320, 12_240)
    assert usual_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("read", [media.load_image, media.read_audio, media.content_key, inspect_image])
def test_too_large_a_file_is_refused_unread(tmp_path, read):
    with (tmp_path / "film.jpg").open("wb") as file:
        file.truncate(media.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match=r"film\.jpg' is over the limit of 2,000 MB"):
        read(tmp_path / "film.jpg")


def sound_file(samples, rate, file_format="WAV", subtype=None):
    soundfile.write(buffer := io.BytesIO(), samples, rate, subtype, format=file_format)
    return buffer.getvalue()


@pytest.mark.parametrize(("rate", "seconds", "minutes"), [(16_000, 7201, 120), (192_000, 3601, 60)])
def test_too_long_a_clip_is_refused_from_the_header(rate, seconds, minutes):
    content = bytearray(sound_file(np.zeros(100), rate, "FLAC"))
    content[22:26] = struct.pack(">I", rate * seconds)
    with pytest.raises(ValueError, match=f"over the limit of {minutes} minutes"):
        media.read_audio(bytes(content))


@pytest.mark.parametrize(
    ("file_format", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "ULAW", 8000, 1),
        ("WAV", "FLOAT", 11_025, 2),
        ("WAVEX", "PCM_24", 192_000, 6),
        ("FLAC", "PCM_24", 96_000, 2),
        ("MP3", None, 48_000, 2),
        ("OGG", "OPUS", 48_000, 1),
        ("AIFF", None, 44_100, 2),
    ],
)
def test_a_clip_sounds_the_same_however_it_is_stored(tmp_path, file_format, subtype, rate, channels):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)

    content = sound_file(np.stack([tone(rate)] * channels, axis=1), rate, file_format, subtype)
    (path := tmp_path / "clip.txt").write_bytes(content)
    samples = media.load_audio(path, 16_000)
    assert np.abs(samples - tone(16_000))[800:-800].max() < 0.05
    for source in (content, {"bytes": content, "path": "clip.wav"}, {"bytes": None, "path": str(path)}):
        assert np.array_equal(media.load_audio(source, 16_000), samples)


def test_decoded_audio_may_be_integers_and_have_its_channels_either_way():
    left = np.arange(-400, 400, dtype=np.int16) * 80
    expected, _ = media.read_audio(sound_file(np.stack([left, 0 * left], axis=1), 8000))
    for array in (np.stack([left, 0 * left]), np.stack([left, 0 * left], axis=1), (left / 65536).tolist()):
        assert np.array_equal(media.read_audio({"array": array, "sampling_rate": 8000})[0], expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (sound_file(np.zeros(0), 8000), "holds no sound"),
        (sound_file(np.full(8, np.nan), 8000, subtype="FLOAT"), "not numbers"),
        (b"\0\0\0\x1cftypM4A " + bytes(100), "such as WAV, FLAC, MP3 or Ogg"),
        (np.zeros(8), "needs its rate"),
        ({"array": [0.0], "sampling_rate": 0}, "needs its rate"),
        ({"array": [1000, -1000], "sampling_rate": 8000}, "16- or 32-bit integers"),
    ],
    ids=range(6),
)
def test_unusable_audio_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        media.read_audio(source)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "WAV", "FLAC"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_refused_by_the_check_or_loads_at_the_checked_size(kind):
    is_audio, generator = kind in ("WAV", "FLAC"), random.Random(0)
    sound = sound_file(np.sin(np.arange(500)), 8000, kind) if is_audio else encoded(tiny.image(), kind, exif=exif_of(6))
    for _ in range(100):
        content = bytearray(sound)
        content[generator.randrange(len(content))] = generator.choice([0, 255, generator.randrange(256)])
        try:
            checked = (media.read_audio if is_audio else inspect_image)(bytes(content))
        except ValueError as error:
            assert str(error).startswith("The embedded file")
        else:
            assert checked[0].ndim == 1 if is_audio else media.load_image(bytes(content)).size[::-1] == checked.size


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path[1:].partition("?")[0]
        status, headers = {
            "photo": (200, {}),
            "moved": (302, {"Location": "/photo"}),
            "to-a-file": (302, {"Location": "file:///photo.png"}),
            "huge": (200, {"Content-Length": 10**12}),
            "cut": (200, {"Content-Length": 10**4}),
        }.get(name, (404, {}))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(encoded(tiny.image(), "PNG"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetch_follows_redirects_and_serves_the_processor(site):
    assert media.fetch(f"{site}/moved") == encoded(tiny.image(), "PNG")
    assert np.array_equal(ViLaMRImageProcessor().fetch_images(f"{site}/photo"), tiny.image())


@pytest.mark.parametrize(
    ("name", "limits", "message"),
    [
        ("gone", {}, "the server answered 404"),
        ("to-a-file", {}, "cannot be downloaded"),
        ("cut", {}, "cannot be downloaded"),
        ("huge", {}, "over the limit of 250 MB"),
        ("photo", {"MAX_DOWNLOAD_BYTES": 10}, "over the limit"),
        ("photo", {"_DOWNLOAD_SECONDS": -1}, "it takes over"),
    ],
)
def test_a_failed_download_is_named_without_its_secrets(site, monkeypatch, name, limits, message):
    for limit in limits.items():
        monkeypatch.setattr(media_files, *limit)
    with pytest.raises(ValueError, match=f"/{name}' .*{message}") as error:
        media.fetch(f"{site}/{name}?key=secret")
    assert "secret" not in str(error.value)


def test_fetch_takes_only_http(tmp_path):
    tiny.image().save(tmp_path / "photo.png")
    with pytest.raises(ValueError, match="not an http or https URL"):
        media.fetch((tmp_path / "photo.png").as_uri())
