"""Decoding media: the one way in, for the processor and the data alike."""

from ..model.documents import MAX_PAGE_PIXELS, PAGE_DPI, without_pages
from ..model.image_decoding import MAX_EDGE, MAX_PIXELS, load_image
from ..model.media_files import MAX_DOWNLOAD_BYTES, MAX_FILE_BYTES, MediaSource, fetch, is_url, name_of
from .audio import MAX_AUDIO_SECONDS, load_audio, read_audio
from .medium import Kind, Medium, content_key, inspect, media_kind, to_bytes
from .origins import check_may_be_shared, note_origin
from .pages import MAX_PAGES, pages_of

__all__ = [
    "MAX_AUDIO_SECONDS",
    "MAX_DOWNLOAD_BYTES",
    "MAX_EDGE",
    "MAX_FILE_BYTES",
    "MAX_PAGES",
    "MAX_PAGE_PIXELS",
    "MAX_PIXELS",
    "PAGE_DPI",
    "Kind",
    "MediaSource",
    "Medium",
    "check_may_be_shared",
    "content_key",
    "fetch",
    "inspect",
    "is_url",
    "load_audio",
    "load_image",
    "media_kind",
    "name_of",
    "note_origin",
    "pages_of",
    "read_audio",
    "to_bytes",
    "without_pages",
]
