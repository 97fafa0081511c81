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
    with open_file(source) as file, _naming_errors(source):
        yield _open(file), file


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
        raise InputError(f"{name_of(source)} is not an image, such as a JPEG, PNG, WebP, GIF or TIFF.") from None
    except _DECODER_ERRORS as error:
        raise InputError(f"{name_of(source)} cannot be read as an image: {str(error).strip().rstrip('.')}.") from error


def _open(file: BinaryIO) -> Image.Image:
    """Reads the header. Pillow's own limit refuses the largest phone photos, so it gives way to ours meanwhile."""
    with _pillow_limit_lock:
        usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            image = _identify(file)
            _check_pixels(image)
            if image.format == "TIFF":
                _check_one_page(image)
                image.load()  # It checks the limit again as it loads.
            return image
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


def _check_one_page(tiff: Image.Image) -> None:
    """A TIFF's later frames may also be its thumbnails or masks, which the bits 1 and 4 of their subfile type mark."""
    later_frames = itertools.islice(ImageSequence.Iterator(tiff), 1, None)
    if any(not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & 0b101 for frame in later_frames):
        raise InputError("it has several pages. Save each page as a file of its own, and list them in `images`")
    tiff.seek(0)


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
