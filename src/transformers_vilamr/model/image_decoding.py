"""Images, as a viewer shows them."""

import contextlib
import io
import itertools
import struct
import threading
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageSequence, UnidentifiedImageError

from .documents import (
    SIGNATURE_BYTES,
    count_pdf_pages,
    draw_pdf_page,
    is_pdf,
    no_such_page_error,
    several_pages_error,
    split_pages,
)
from .errors import InputError
from .media_files import MediaSource, name_of, open_file

# The largest phone photos have 200 million.
MAX_PIXELS = 250_000_000
MAX_EDGE = 100_000

# Of Pillow's other formats, some have no signature, so that any file may pass for one, and EPS runs Ghostscript.
_FORMATS = ["JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "ICO"]

END_OF_JPEG = b"\xff\xd9"
_HEIC_SIGNATURES = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
_PNG_ROTATION_TAGS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
# `ImageOps.exif_transpose` also rewrites the other tags, and fails on those that a camera wrote wrongly.
_UPRIGHT_BY = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODER_ERRORS = (OSError, SyntaxError, TypeError, ValueError, LookupError, EOFError, RuntimeError, struct.error)
_TOO_LARGE = f"is over the limit of {MAX_PIXELS // 10**6} megapixels, or of {MAX_EDGE:,} pixels a side. Scale it down."

_pillow_limit_lock = threading.Lock()


def load_image(source: MediaSource) -> Image.Image:
    """Decode an image as a viewer shows it: upright, 8-bit RGB, on white where it is transparent, and not animated."""
    if isinstance(source, Image.Image | np.ndarray):
        with _naming_errors(source):
            image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
            _check_pixels(image)
            # A TIFF that was only opened is at its first page, and would lose the others.
            if image.format == "TIFF" and getattr(image, "is_animated", False) and image.tell() == 0:
                _check_one_page(image)
            return _as_shown(image)
    with open_image(source) as (image, _):
        return _as_shown(image)


def read_checked(source: MediaSource) -> tuple[bytes, tuple[int, int]]:
    """A file's content and upright (height, width). JPEG has no checksum: only a scan finds damage in its middle."""
    with open_image(source) as (image, file):
        file.seek(0)
        content, (width, height) = file.read(), image.size
        if image.format == "PNG" and not png_may_be_rotated(content):
            image.verify()
        elif image.format in ("JPEG", "MPO"):
            image.draft(None, (1, 1))
            image.load()
            if orientation_of(image) in (5, 6, 7, 8):
                width, height = height, width
        else:  # In the other formats, only a whole decoding finds damage.
            width, height = _as_shown(image).size
    return content, (height, width)


@contextlib.contextmanager
def open_image(source: MediaSource) -> Iterator[tuple[Image.Image, BinaryIO]]:
    """The image as it is stored, and its file. Within the block, a decoder's error is an `InputError` that names it."""
    whole, pages = split_pages(source)
    with open_file(whole) as file:
        if pages is None and not _is_pdf_file(file):
            with _naming_errors(source):
                yield _open(file), file
            return
        with _naming_errors(source):
            if pages and len(pages) > 1:
                raise several_pages_error()
            page = _page_file(file, pages[0] if pages else None)
            yield _open(page), page


def page_file(source: MediaSource, number: int, named: MediaSource | None = None) -> bytes:
    """One page as an image file of its own. Errors speak of `named`, if that is where the content came from."""
    with open_file(source) as file, _naming_errors(source if named is None else named):
        return _page_file(file, number).getvalue()


def count_pages(source: MediaSource, most: int) -> int:
    """The counting stops at `most`. No page is decoded."""
    with open_file(source) as file, _naming_errors(source):
        if _is_pdf_file(file):
            return min(count_pdf_pages(file), most)
        with _own_pixel_limit():
            return sum(1 for _ in itertools.islice(_pages(_identify(file)), most))


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, in which 1 is upright."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except _DECODER_ERRORS:  # A viewer shows an image with damaged tags as it is stored.
        return 1


def png_may_be_rotated(content: bytes) -> bool:
    """A quick test, since Pillow decodes a whole PNG to look for its orientation."""
    return any(tag in content for tag in _PNG_ROTATION_TAGS)


@contextlib.contextmanager
def _naming_errors(source: MediaSource) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise InputError(f"{name_of(source)} {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name_of(source)} is not an image, such as a JPEG, PNG, WebP, TIFF or PDF.") from None
    except _DECODER_ERRORS as error:
        raise InputError(f"{name_of(source)} cannot be read as an image: {str(error).strip().rstrip('.')}.") from error


def _is_pdf_file(file: BinaryIO) -> bool:
    start = file.read(SIGNATURE_BYTES)
    file.seek(0)
    return is_pdf(start)


def _page_file(file: BinaryIO, number: int | None) -> io.BytesIO:
    """As PPM, which has no metadata, and takes no time to write or read."""
    image = draw_pdf_page(file, number) if _is_pdf_file(file) else _as_shown(_open(file, number))
    image.save(page := io.BytesIO(), format="PPM")
    page.seek(0)
    return page


def _open(file: BinaryIO, page: int | None = None) -> Image.Image:
    """Reads the header. Without a `page`, the file must have only one."""
    with _own_pixel_limit():
        image = _identify(file)
        if page or image.format == "TIFF":
            _seek_page(image, page)
        _check_pixels(image)
        if image.format == "TIFF":
            image.load()  # It checks the limit again as it loads.
        return image


@contextlib.contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Pillow's own limit refuses the largest phone photos, so it gives way to ours meanwhile."""
    with _pillow_limit_lock:
        usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = usual_limit


def _identify(file: BinaryIO) -> Image.Image:
    is_heif = file.read(12)[4:].startswith(_HEIC_SIGNATURES)
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not is_heif:
            raise
    try:
        import pillow_heif  # An extra, because its wheels are under the GPL.
    except ImportError:
        raise InputError("HEIC needs `pip install pillow-heif`") from None
    file.seek(0)
    return pillow_heif.HeifImageFile(file)  # Registering its opener would change Pillow for the whole process.


def _pages(image: Image.Image) -> Iterator[int]:
    """The frame of each page. A TIFF's later ones may be thumbnails or masks, with bit 1 or 4 in their subfile type."""
    yield 0
    if image.format == "TIFF":
        for frame in itertools.islice(ImageSequence.Iterator(image), 1, None):
            if not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & 0b101:
                yield frame.tell()


def _seek_page(image: Image.Image, number: int | None) -> None:
    frames = list(itertools.islice(_pages(image), number or 2))
    image.seek(frames[-1] if number else 0)
    if number is None and len(frames) > 1:
        raise several_pages_error()
    if number and len(frames) < number:
        raise no_such_page_error(len(frames))


def _check_one_page(tiff: Image.Image) -> None:
    has_several = len(list(itertools.islice(_pages(tiff), 2))) > 1
    tiff.seek(0)
    if has_several:
        raise InputError("it has several pages. Give its path for all of them, or its `copy()` for the first")


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_EDGE:
        raise Image.DecompressionBombError
    if not min(image.size):
        raise InputError("it has no pixels")


def _as_shown(stored: Image.Image) -> Image.Image:
    """The result has no metadata, so it passes through again without a copy. `stored` is left as it is."""
    if type(stored) is Image.Image and stored.mode == "RGB" and not stored.info and orientation_of(stored) == 1:
        return stored
    stored.load()  # This turns a TIFF, and finds a PNG's last tags.
    turn = _UPRIGHT_BY.get(orientation_of(stored))
    image = stored if turn is None else stored.transpose(turn)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Only its profile says how the inks look. RGB is left as it is stored, as it was when the towers were trained.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image is stored or image.mode != "RGB":
        image = image.convert("RGB")
    image.info = {}
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    brightest = float(levels.max())
    white = max(65535, brightest) if image.mode.startswith("I;16") or brightest > 255 else 255
    if image.mode == "F" and brightest <= 1:
        white = 1
    return Image.fromarray((levels.clip(0) * (255 / white)).round().astype(np.uint8))
