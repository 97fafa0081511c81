"""Decoding media: the one way in, for the processor and the data alike."""

import contextlib
import io
import os
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import soundfile
import soxr
import xxhash
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

# A path, a file's bytes, decoded media, or a data set's {"bytes", "path"} cell.
MediaSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | dict[str, Any]

_END_OF_JPEG = b"\xff\xd9"
_PNG_ROTATION_TAGS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def load_image(source: MediaSource) -> Image.Image:
    """Decode an image as a viewer shows it: upright, 8-bit RGB, and on white where it is transparent."""
    try:
        if isinstance(source, Image.Image):
            return _as_shown(source)
        if isinstance(source, np.ndarray):
            return _as_shown(Image.fromarray(source))
        with _open(source) as file:
            return _as_shown(Image.open(file))
    except UnidentifiedImageError as error:
        raise ValueError(f"{name_of(source)} is not an image, or its format is unknown to Pillow.") from error
    except (OSError, SyntaxError, TypeError, Image.DecompressionBombError) as error:
        raise ValueError(f"{name_of(source)} cannot be read as an image: {error}.") from error


def check_image(source: MediaSource) -> tuple[int, int]:
    """The upright (height, width) of an image that `load_image` can read. Sound JPEGs and PNGs are not decoded."""
    if not isinstance(source, Image.Image | np.ndarray):
        with _open(source) as file, contextlib.suppress(OSError, SyntaxError, Image.DecompressionBombError):
            content = file.read()
            image = Image.open(io.BytesIO(content))
            if image.format == "PNG" and not any(tag in content for tag in _PNG_ROTATION_TAGS):
                image.verify()
                return image.height, image.width
            if image.format == "JPEG" and content.endswith(_END_OF_JPEG):
                is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                return image.size if is_on_its_side else (image.height, image.width)
    width, height = load_image(source).size
    return height, width


def media_kind(source: MediaSource) -> Literal["image", "audio"]:
    """By content, not by name. A file that is neither raises the image's error."""
    with _open(source) as file, contextlib.suppress(soundfile.LibsndfileError):
        soundfile.info(file)
        return "audio"
    check_image(source)
    return "image"


def load_audio(source: MediaSource, sampling_rate: int) -> np.ndarray:
    """Decode a clip to mono float32 samples at `sampling_rate`."""
    samples, source_rate = read_audio(source)
    return soxr.resample(samples, source_rate, sampling_rate)


def read_audio(source: MediaSource) -> tuple[np.ndarray, int]:
    """Mono float32 samples, and their rate."""
    if isinstance(source, dict) and "array" in source:
        samples, sampling_rate = np.asarray(source["array"], dtype=np.float32), source["sampling_rate"]
    elif isinstance(source, Image.Image | np.ndarray):
        raise ValueError('Decoded audio needs its rate: give {"array": samples, "sampling_rate": rate}.')
    else:
        try:
            with _open(source) as file:
                samples, sampling_rate = soundfile.read(file, dtype="float32")
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{name_of(source)} cannot be read as audio: {error.error_string}") from error
    if not samples.size:
        raise ValueError(f"{name_of(source)} holds no sound.")
    # Libraries disagree on whether channels come first, but there are always fewer channels than samples.
    return samples if samples.ndim == 1 else samples.mean(axis=int(np.argmin(samples.shape))), sampling_rate


def to_bytes(source: MediaSource) -> bytes:
    """Decoded media as a lossless file: PNG or WAV."""
    buffer = io.BytesIO()
    if isinstance(source, dict):
        soundfile.write(buffer, *read_audio(source), format="WAV", subtype="FLOAT")
    else:
        load_image(source).save(buffer, format="PNG", compress_level=1)
    return buffer.getvalue()


def content_key(source: MediaSource) -> str:
    """A digest of the content, so that copies share a key and an overwritten file gets a new one."""
    if isinstance(source, Image.Image):
        source = np.asarray(load_image(source))
    elif isinstance(source, dict) and "array" in source:
        samples, sampling_rate = read_audio(source)
        source = np.append(samples, sampling_rate)
    if isinstance(source, np.ndarray):
        return xxhash.xxh3_128_hexdigest(f"{source.shape}{source.dtype}".encode() + source.tobytes())
    with _open(source) as file:
        return xxhash.xxh3_128_hexdigest(file.read())


def name_of(source: MediaSource) -> str:
    path = source.get("path") if isinstance(source, dict) else source
    return f"'{os.fspath(path)}'" if isinstance(path, str | os.PathLike) else "The embedded file"


def _open(source: MediaSource) -> BinaryIO:
    if isinstance(source, dict):
        source = source["path"] if source.get("bytes") is None else source["bytes"]
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"Expected a path, bytes or decoded media, but got {type(source).__name__}.")
    if os.fspath(source).startswith(("http://", "https://")):
        raise ValueError(f"{name_of(source)} is a URL, and URLs are not fetched. Download it and give its path.")
    if not Path(source).is_file():
        raise ValueError(f"{name_of(source)} does not exist, or is not a file.")
    try:
        return Path(source).open("rb")
    except OSError as error:
        raise ValueError(f"{name_of(source)} cannot be opened: {error.strerror}.") from error


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        levels = np.asarray(image, dtype=np.float32)
        brightest = levels.max()
        white = 65535 if image.mode.startswith("I;16") or brightest > 255 else 255
        if image.mode == "F" and brightest <= 1:
            white = 1
        image = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
