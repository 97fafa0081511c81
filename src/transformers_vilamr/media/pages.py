"""A PDF or a TIFF as its pages, each of which is an image like any other."""

import os
from collections.abc import Callable

from ..errors import InputError
from ..model.documents import SIGNATURE_BYTES, is_pdf, split_pages
from ..model.image_decoding import count_pages, page_file
from ..model.media_files import MediaSource, is_url, name_of
from .medium import to_bytes

MAX_PAGES = 256
# Other files are not opened as the rows are read. A document under another name is refused when it is checked.
_SUFFIXES = (".pdf", ".tif", ".tiff")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def pages_of(source: MediaSource, fetch: Callable[[str], bytes] | None = None) -> list[MediaSource]:
    """
    The images that a source stands for: paths with `#page=`, or PNG files if the document has no path.

    Anything else is returned as it is. So is a file that cannot be read, since the checks say why, and scoring needs no
    media. A URL is downloaded with `fetch`, if that is given.
    """
    if is_url(source) and fetch is None:
        return [source]
    whole, pages = split_pages(source)
    if fetch and isinstance(whole, str) and is_url(whole):
        whole = fetch(whole)
    if pages is None and not (pages := _all_pages(whole)):
        return [whole]
    if len(pages) > MAX_PAGES:
        raise InputError(
            f"{name_of(source)} has more pages than the limit of {MAX_PAGES}. Choose some, as in report.pdf#page=1-20."
        )
    if isinstance(whole, bytes):
        return [to_bytes(page_file(whole, number, named=source)) for number in pages]
    return [f"{whole}#page={number}" for number in pages]


def _all_pages(source: MediaSource) -> range | None:
    """None for an ordinary image. A TIFF of one page is one, so that its path and its digest are its own."""
    if isinstance(source, bytes):
        is_rendered = is_pdf(source[:SIGNATURE_BYTES])
        if not (is_rendered or source.startswith(_TIFF_SIGNATURES)):
            return None
    elif isinstance(source, str | os.PathLike) and (name := os.fspath(source).lower()).endswith(_SUFFIXES):
        is_rendered = name.endswith(".pdf")
    else:
        return None
    try:
        count = count_pages(source, most=MAX_PAGES + 1)
    except InputError:
        return None
    return range(1, count + 1) if is_rendered or count > 1 else None
