"""Getting at the bytes of an image or clip, within limits."""

import io
import os
import re
import time
from typing import Any

import httpx2
import numpy as np
from PIL import Image

from .errors import InputError

# A path, a file's bytes, decoded media, or a data set's {"bytes", "path"} cell.
MediaSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | dict[str, Any]

# Room for a 200-megapixel photo as a 16-bit TIFF, and for two hours of stereo WAV.
MAX_FILE_BYTES = 2_000_000_000
# A download is held in memory, and may not state its size.
MAX_DOWNLOAD_BYTES = 250_000_000
_DOWNLOAD_SECONDS = 300
_SILENCE_SECONDS = 30
_URL_SECRETS = re.compile(r"(?<=://)[^/]*@|[?#].*", re.DOTALL)
_LONGEST_NAME = 300


def is_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def name_of(source: MediaSource) -> str:
    """How a message names it. A URL's password and query are left out, since they may hold a key."""
    path = source.get("path") if isinstance(source, dict) else source
    if not isinstance(path, str | os.PathLike):
        return "The embedded file"
    name = _URL_SECRETS.sub("", str(path)) if is_url(path) else os.fspath(path)
    return f"'{name}'" if len(name) <= _LONGEST_NAME else f"'{name[:60]}...{name[-60:]}'"


def open_file(source: MediaSource) -> io.BufferedReader | io.BytesIO:
    """A path or embedded bytes as a stream. A URL, a missing file or too large a one is an `InputError`."""
    content: object = source
    if isinstance(source, dict):
        content = source.get("path") if source.get("bytes") is None else source["bytes"]
    if isinstance(content, bytes):
        _check_size(source, len(content), MAX_FILE_BYTES)
        return io.BytesIO(content)
    if not isinstance(content, str | os.PathLike):
        raise InputError(f"Expected a path, bytes or decoded media, but got {type(content).__name__}.")
    if is_url(content):
        raise InputError(
            f"{name_of(source)} is a URL, and URLs are not fetched unasked. Download it and give its path, "
            "or load the data with `allow_urls`."
        )
    # A `Path` would cost more than the header of a small image, and raises for a name that is too long.
    if not os.path.isfile(content):  # noqa: PTH113
        raise InputError(f"{name_of(source)} does not exist, or is not a file.")
    _check_size(source, os.path.getsize(content), MAX_FILE_BYTES)  # noqa: PTH202
    try:
        return open(content, "rb")  # noqa: PTH123
    except OSError as error:
        raise InputError(f"{name_of(source)} cannot be opened: {error.strerror}.") from error


def fetch(url: str) -> bytes:
    """Download a file over http or https. Any failure is an `InputError` that names the URL."""
    if not is_url(url):
        raise InputError(f"{name_of(url)} is not an http or https URL.")
    deadline, content = time.monotonic() + _DOWNLOAD_SECONDS, io.BytesIO()
    # Media are compressed already, and a compressed reply could unpack to any size.
    headers = {"Accept-Encoding": "identity"}
    try:
        with httpx2.stream("GET", url, headers=headers, follow_redirects=True, timeout=_SILENCE_SECONDS) as response:
            if not response.is_success:
                raise InputError(f"{name_of(url)} cannot be downloaded: the server answered {response.status_code}.")
            _check_size(url, int(response.headers.get("Content-Length", 0)), MAX_DOWNLOAD_BYTES)
            for chunk in response.iter_raw():
                content.write(chunk)
                _check_size(url, content.tell(), MAX_DOWNLOAD_BYTES)
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout(f"it takes over {_DOWNLOAD_SECONDS} s")
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise InputError(f"{name_of(url)} cannot be downloaded: {str(error).rstrip('.')}.") from None
    return content.getvalue()


def _check_size(source: MediaSource, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{name_of(source)} is over the limit of {limit / 1e6:,.0f} MB. Use a smaller copy.")
