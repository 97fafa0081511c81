"""
An image file without its metadata, which may say where, when and by whom it was taken.

The compressed pixels are copied, which Pillow cannot do. That loses nothing, and is far faster than encoding anew.
"""

import re
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..model.image_decoding import END_OF_JPEG, open_image, orientation_of, png_may_be_rotated
from ..model.media_files import MediaSource

_SCAN_START = b"\xff\xda"
_METADATA_OR_END = re.compile(rb"\xff[\xe0-\xef\xfe\xd9]")
# Two headers of fixed length that say how the colors are stored.
_COLOR_HEADERS = (b"\xff\xe0\x00\x10JFIF\x00", b"\xff\xee\x00\x0eAdobe")
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")


class BareFile(NamedTuple):
    content: bytes
    mime_type: str
    # Upright, opaque, and 8-bit RGB or grey, so that even a careless reader sees what `load_image` gives.
    is_plain: bool


def without_metadata(source: MediaSource) -> BareFile | None:
    """A copy from which `load_image` gives the same pixels, or None if those would have to be encoded anew."""
    if isinstance(source, Image.Image | np.ndarray):
        return None
    with open_image(source) as (image, file):
        file.seek(0)
        content = file.read()
        if content[8:16] in (b"WEBPVP8 ", b"WEBPVP8L"):  # Only WebP's extended form has room for metadata.
            return BareFile(content[: 8 + int.from_bytes(content[4:8], "little")], "image/webp", False)
        is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
        if image.format in ("JPEG", "MPO") and image.mode != "CMYK":  # Inks need their profile.
            orientation = orientation_of(image)
            bare = _bare_jpeg(content, orientation)
            return BareFile(bare, "image/jpeg", is_plain and orientation == 1) if bare else None
        if image.format == "PNG" and (not png_may_be_rotated(content) or orientation_of(image) == 1):
            return BareFile(_bare_png(content), "image/png", is_plain)
    return None


def _bare_jpeg(content: bytes, orientation: int) -> bytes | None:
    kept, start = [content[:2]], 2
    if orientation in range(2, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = int(orientation)
        tags = exif.tobytes()
        kept.append(b"\xff\xe1" + (2 + len(tags)).to_bytes(2) + tags)
    while not content.startswith(_SCAN_START, start):
        segment = content[start : start + 2 + int.from_bytes(content[start + 2 : start + 4])]
        if not re.match(rb"\xff[\xc0-\xfe]", segment):
            return None
        if segment.startswith(_COLOR_HEADERS) or not _METADATA_OR_END.match(segment):
            kept.append(segment)
        start += len(segment)
    # Metadata may also stand between the scans, and anything may follow the end.
    end = _METADATA_OR_END.search(content, start)
    return b"".join([*kept, content[start : end.end()]]) if end and end[0] == END_OF_JPEG else None


def _bare_png(content: bytes) -> bytes:
    kept, start = [content[:8]], 8
    while (kind := content[start + 4 : start + 8]) not in (b"IEND", b""):
        end = start + 12 + int.from_bytes(content[start : start + 4])  # Its length, kind, data and checksum.
        if kind in _PNG_PIXEL_CHUNKS:
            kept.append(content[start:end])
        start = end
    return b"".join([*kept, content[start : start + 12]])
