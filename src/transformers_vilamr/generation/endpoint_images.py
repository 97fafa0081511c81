"""An image as the file that an endpoint is sent: what a viewer shows, and nothing else of the original."""

import io
import re

import numpy as np
from PIL import ExifTags, Image

from .. import media
from ..media.files import open_file

# A phone photo takes tens of megabytes as a PNG, which hosted APIs refuse.
_LARGEST_FILE_BYTES = 3_000_000
_JPEG_START, _JPEG_END, _SCAN_START = b"\xff\xd8\xff", b"\xff\xd9", b"\xff\xda"
_METADATA_OR_END = re.compile(rb"\xff[\xe0-\xef\xfe\xd9]")
# Two headers of fixed length that say how the colors are stored.
_COLOR_HEADERS = (b"\xff\xe0\x00\x10JFIF\x00", b"\xff\xee\x00\x0eAdobe")


def to_image_file(source: media.MediaSource) -> tuple[bytes, str]:
    """The content and its MIME type."""
    if content := _bare_jpeg(source):
        return content, "image/jpeg"
    image, file = media.load_image(source), io.BytesIO()
    image.info = {}  # Pillow would copy a comment or a colour profile.
    image.save(file, format="PNG", compress_level=1)
    if file.tell() <= _LARGEST_FILE_BYTES:
        return file.getvalue(), "image/png"
    file = io.BytesIO()
    image.save(file, format="JPEG", quality=95)
    return file.getvalue(), "image/jpeg"


def _bare_jpeg(source: media.MediaSource) -> bytes | None:
    """
    An upright RGB JPEG without its metadata, or None for any other image.

    It has the same pixels as a PNG would, in a fraction of the time and the bytes. Pillow cannot copy a JPEG's data.
    """
    if isinstance(source, Image.Image | np.ndarray):
        return None
    with open_file(source) as file:
        content = file.read(_LARGEST_FILE_BYTES + 1)
    if not content.startswith(_JPEG_START) or len(content) > _LARGEST_FILE_BYTES:
        return None
    media.inspect_image(source)  # Damage is an error here as well.
    image = Image.open(io.BytesIO(content))
    if image.mode != "RGB" or image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        return None

    kept, start = [content[:2]], 2
    while not content.startswith(_SCAN_START, start):
        segment = content[start : start + 2 + int.from_bytes(content[start + 2 : start + 4])]
        if not re.match(rb"\xff[\xc0-\xfe]", segment):
            return None
        if segment.startswith(_COLOR_HEADERS) or not _METADATA_OR_END.match(segment):
            kept.append(segment)
        start += len(segment)
    # Metadata may also stand between the scans, and anything may follow the end.
    end = _METADATA_OR_END.search(content, start)
    return b"".join([*kept, content[start : end.end()]]) if end and end[0] == _JPEG_END else None
