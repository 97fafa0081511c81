"""An image as the file that an endpoint is sent: what a viewer shows, and nothing else of the original."""

import io
import threading
from typing import Any

from ... import media
from ...media.metadata import without_metadata

# Hosted APIs refuse much larger ones.
_LARGEST_FILE_BYTES = 3_000_000
# Tables and diagrams have fewer, and PNG packs them fast. On a photo it takes ten times JPEG's time and bytes.
_MOST_COLORS_OF_A_DRAWING = 2**14
_PNG: dict[str, Any] = {"format": "PNG", "compress_level": 1}
_JPEGS: list[dict[str, Any]] = [{"format": "JPEG", "quality": 95}, {"format": "JPEG", "quality": 80}]

# Every call has a thread, and a decoded phone photo takes about 100 MB.
_decoding = threading.Semaphore(8)


def to_image_file(source: media.MediaSource) -> tuple[bytes, str]:
    """The content and its MIME type."""
    bare = without_metadata(source)
    if bare and bare.is_plain and len(bare.content) <= _LARGEST_FILE_BYTES:
        return bare.content, bare.mime_type
    with _decoding:
        image = media.load_image(source)  # It has no metadata for Pillow to copy.
        for options in [_PNG, *_JPEGS] if image.getcolors(_MOST_COLORS_OF_A_DRAWING) else _JPEGS:
            image.save(file := io.BytesIO(), **options)
            if file.tell() <= _LARGEST_FILE_BYTES:
                break
    return file.getvalue(), f"image/{options['format'].lower()}"
