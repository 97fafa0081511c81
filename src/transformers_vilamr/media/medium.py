"""An image or a clip, known by its content whatever its name or form."""

import contextlib
import dataclasses
import hashlib
import io
from typing import Literal

import numpy as np
import soundfile
import xxhash
from PIL import Image

from ..errors import InputError
from ..model.documents import split_pages
from ..model.image_decoding import load_image, page_file, read_checked
from ..model.media_files import MediaSource, name_of, open_file
from .audio import open_sound, read_audio

type Kind = Literal["image", "audio"]


@dataclasses.dataclass(frozen=True, slots=True)
class Medium:
    """A source that has been checked, with what the check found."""

    kind: Kind
    source: MediaSource
    digest: str
    size: tuple[int, int]  # An image's upright (height, width), or (1, samples) for a clip.

    def read(self) -> MediaSource:
        """What to decode. Results are kept under the digest, so a file that has changed since is refused."""
        if _is_decoded(self.source):
            return self.source
        whole, pages = split_pages(self.source)
        with open_file(whole) as file:
            content = file.read()
        if _key_of_pages(content_key(content), pages) != self.digest:
            raise InputError(f"{name_of(self.source)} has changed since it was checked. Run again.")
        return page_file(content, pages[0], named=self.source) if pages else content


def inspect(kind: Kind, source: MediaSource | Medium) -> Medium:
    """Check a source, from one read of its file."""
    if isinstance(source, Medium):
        return source
    if kind == "audio":
        return Medium(kind, source, content_key(source), (1, len(read_audio(source)[0])))
    if _is_decoded(source):
        image = load_image(source)
        return Medium(kind, source, content_key(image), image.size[::-1])
    content, size = read_checked(source)
    # A page comes as PPM, but is known by its document.
    return Medium(kind, source, content_key(source if content.startswith(b"P6") else content), size)


def media_kind(source: MediaSource) -> Kind:
    """By content, not by name. A file that is neither raises the image's error."""
    with contextlib.suppress(InputError), open_sound(source):
        return "audio"
    return inspect("image", source).kind


def content_key(source: MediaSource) -> str:
    """A digest of the content, so that copies share a key and an overwritten file gets a new one."""
    if isinstance(source, Image.Image):
        source = np.asarray(load_image(source))
    elif isinstance(source, dict) and "array" in source:
        samples, sampling_rate = read_audio(source)
        source = np.append(samples, np.float64(sampling_rate))
    if isinstance(source, np.ndarray):
        return xxhash.xxh3_128_hexdigest(f"{source.shape}{source.dtype}".encode() + source.tobytes())
    whole, pages = split_pages(source)
    with open_file(whole) as file:
        return _key_of_pages(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest(), pages)


def _key_of_pages(file_key: str, pages: range | None) -> str:
    """Not by their pixels, which depend on the machine's fonts and on PDFium's version."""
    return xxhash.xxh3_128_hexdigest(f"{file_key}#page={pages[0]}-{pages[-1]}".encode()) if pages else file_key


def to_bytes(source: MediaSource) -> bytes:
    """Decoded media as a lossless file: PNG or WAV."""
    buffer = io.BytesIO()
    if isinstance(source, dict):
        soundfile.write(buffer, *read_audio(source), format="WAV", subtype="FLOAT")
    else:
        load_image(source).save(buffer, format="PNG", compress_level=1)
    return buffer.getvalue()


def _is_decoded(source: MediaSource) -> bool:
    return isinstance(source, Image.Image | np.ndarray) or (isinstance(source, dict) and "array" in source)
