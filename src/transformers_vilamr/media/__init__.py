"""Decoding media: the one way in, for the processor and the data alike."""

from ..model.image_decoding import MAX_EDGE, MAX_PIXELS, load_image
from ..model.media_files import MAX_DOWNLOAD_BYTES, MAX_FILE_BYTES, MediaSource, fetch, is_url, name_of
from .audio import MAX_AUDIO_SECONDS, load_audio, read_audio
from .medium import Kind, Medium, content_key, inspect, media_kind, to_bytes
from .origins import check_may_be_shared, note_origin

__all__ = [
    "MAX_AUDIO_SECONDS",
    "MAX_DOWNLOAD_BYTES",
    "MAX_EDGE",
    "MAX_FILE_BYTES",
    "MAX_PIXELS",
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
    "read_audio",
    "to_bytes",
]
