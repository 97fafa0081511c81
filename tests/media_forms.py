"""The forms in which users hold an image."""

import base64
import io

import datasets
from PIL import ExifTags, Image

# How each EXIF orientation stores an upright picture.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def data_set_cell(path, decode):
    features = datasets.Features(image=datasets.Image(decode=decode))
    return datasets.Dataset.from_dict({"image": [{"bytes": path.read_bytes(), "path": None}]}, features)[0]["image"]


SOURCES = {
    "path": lambda path: path,
    "name": str,
    "bytes": lambda path: path.read_bytes(),
    "base64": lambda path: "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode(),
    "PIL": lambda path: Image.open(io.BytesIO(path.read_bytes())),
    "cell": lambda path: data_set_cell(path, decode=True),
    "raw cell": lambda path: data_set_cell(path, decode=False),
}


def exif_of(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def encoded(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()
