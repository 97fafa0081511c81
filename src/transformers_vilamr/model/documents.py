"""Naming a page, as in "report.pdf#page=3", and drawing the pages of a PDF."""

import contextlib
import math
import os
import re
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from PIL import Image

from .errors import InputError
from .media_files import MediaSource, name_of

# Ten-point text is then about 20 pixels high, and an A4 page has 2.2 million.
PAGE_DPI = 150
# A larger page is drawn at a lower resolution. A2 still fits.
MAX_PAGE_PIXELS = 16_000_000
_LONGEST_PAGE_EDGE = 20_000
_POINTS_PER_INCH = 72

_FRAGMENT = re.compile(r"#page=([^#/\\]*)\Z", re.IGNORECASE)
_PAGES = re.compile(r"([1-9][0-9]{0,3})(?:[-\u2013]([1-9][0-9]{0,3}))?")
_PDF_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*%PDF-")
SIGNATURE_BYTES = 32

# PDFium must never be called from two threads at once, even for different files.
_pdfium_lock = threading.Lock()


def split_pages(source: MediaSource) -> tuple[MediaSource, range | None]:
    """The whole file, and the pages that its path names, counting from 1. A file that has that very name is meant."""
    path = source.get("path") if isinstance(source, dict) and source.get("bytes") is None else source
    if not isinstance(path, str | os.PathLike):
        return source, None
    path = os.fspath(path)
    if "#" not in path or not (fragment := _FRAGMENT.search(path)) or os.path.isfile(path):  # noqa: PTH113
        return source, None
    numbers = _PAGES.fullmatch(fragment[1].strip())
    if not (numbers and (pages := range(int(numbers[1]), int(numbers[2] or numbers[1]) + 1))):
        raise InputError(f"{name_of(source)} names no page. Write #page=3 or #page=3-5, with numbers from 1 to 9999.")
    return path[: fragment.start()], pages


def without_pages(path: str) -> str:
    """The path of the file itself, whether or not the pages are well written."""
    return path if "#" not in path or os.path.isfile(path) else _FRAGMENT.sub("", path)  # noqa: PTH113


def is_pdf(start: bytes) -> bool:
    return _PDF_START.match(start) is not None


def count_pdf_pages(file: BinaryIO) -> int:
    with _open_pdf(file) as document:
        return len(document)


def draw_pdf_page(file: BinaryIO, number: int | None) -> Image.Image:
    """As a viewer shows it, with its annotations and filled fields. Without a `number` it must be the only page."""
    with _open_pdf(file) as document:
        if number is None and len(document) > 1:
            raise several_pages_error()
        if (number or 1) > len(document):
            raise no_such_page_error(len(document))
        page = document[(number or 1) - 1]
        width, height = page.get_size()
        # One pixel is spared on each side, since the sides are rounded up.
        fitting = math.sqrt(MAX_PAGE_PIXELS / (width * height)) - 1 / min(width, height)
        scale = min(PAGE_DPI / _POINTS_PER_INCH, fitting, _LONGEST_PAGE_EDGE / max(width, height))
        with contextlib.closing(page.render(scale=scale)) as bitmap:
            return bitmap.to_pil().convert("RGB")  # A copy, which outlasts PDFium's buffer.


def several_pages_error() -> InputError:
    return InputError(
        "it has several pages, where one image is needed. Choose one, as in report.pdf#page=1. In a row's `images`, a "
        "name that ends in .pdf, .tif or .tiff stands for all of its pages"
    )


def no_such_page_error(count: int) -> InputError:
    return InputError(f"its last page is {count}")


@contextlib.contextmanager
def _open_pdf(file: BinaryIO) -> Iterator[Any]:
    try:
        import pypdfium2  # In a `try`, so that an export loads where it is absent.
    except ImportError:
        raise InputError("PDF needs `pip install pypdfium2`") from None
    # PDFium would mend a file that is cut short, and draw what is lost as blank pages.
    file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
    if b"%%EOF" not in file.read().rstrip(b"\0\r\n ")[-1024:]:
        raise InputError("its end is missing. Get a whole copy")
    file.seek(0)
    with _pdfium_lock:
        try:
            document = pypdfium2.PdfDocument(file)
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise InputError("it needs a password. Save a copy without one") from None
            raise
        with document:
            if document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:  # Its only page says "Please wait".
                raise InputError("it is a dynamic XFA form, whose pages are not stored. Print it to a new PDF")
            document.init_forms()
            yield document
