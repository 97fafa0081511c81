"""What a medium holds, whatever its name or form."""

import contextlib
import hashlib
import io
from typing import Literal

import numpy as np
import soundfile
import xxhash
from PIL import Image

from ..model.image_decoding import check_image, load_image, read_checked
from ..model.media_files import MediaSource, open_file
from .audio import open_sound, read_audio


def media_kind(source: MediaSource) -> Literal["image", "audio"]:
    """By content, not by name. A file that is neither raises the image's error."""
    with contextlib.suppress(ValueError), open_sound(source):
        return "audio"
    check_image(source)
    return "image"


def content_key(source: MediaSource) -> str:
    """A digest of the content, so that copies share a key and an overwritten file gets a new one."""
    if isinstance(source, Image.Image):
        source = np.asarray(load_image(source))
    elif isinstance(source, dict) and "array" in source:
        samples, sampling_rate = read_audio(source)
        source = np.append(samples, sampling_rate)
    if isinstance(source, np.ndarray):
        return xxhash.xxh3_128_hexdigest(f"{source.shape}{source.dtype}".encode() + source.tobytes())
    with open_file(source) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def inspect_image(source: MediaSource) -> tuple[str, tuple[int, int]]:
    """`content_key` and `check_image` from one read. For use before a long run, it also looks inside JPEGs."""
    if isinstance(source, Image.Image | np.ndarray):
        return content_key(source), check_image(source)
    content, size = read_checked(source, scans_jpeg=True)
    return content_key(content), size


def to_bytes(source: MediaSource) -> bytes:
    """Decoded media as a lossless file: PNG or WAV."""
    buffer = io.BytesIO()
    if isinstance(source, dict):
        soundfile.write(buffer, *read_audio(source), format="WAV", subtype="FLOAT")
    else:
        load_image(source).save(buffer, format="PNG", compress_level=1)
    return buffer.getvalue()
