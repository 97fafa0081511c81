"""Telling whether two images are one picture, also after resizing or lossy encoding."""

import itertools

import numpy as np
from PIL import Image, ImageChops, ImageFilter

_THUMBNAIL_SIZE = (16, 16)
# Root mean square over the thumbnail, in levels out of 255.
_LOOKALIKE_DISTANCE = 5
# Past this, the smaller image has lost the digits and labels by which lookalikes differ.
_LARGEST_SCALE = 2.5
# In levels, after a blur that evens out JPEG's noise. Color needs a wider one, as JPEG stores it at half the size.
_TOLERANCE = 16
_BLUR_OF_BAND = {"Y": 1, "Cb": 3, "Cr": 3}
_FILTERS = (Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR)


def thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR), np.float32).ravel() - 128


class Lookalikes:
    """A fast search by thumbnail. What it finds may still be another table or diagram of the same design."""

    def __init__(self, thumbnails: list[np.ndarray]) -> None:
        self._thumbnails = np.array(thumbnails, np.float32).reshape(-1, 3 * _THUMBNAIL_SIZE[0] * _THUMBNAIL_SIZE[1])
        self._squares = np.square(self._thumbnails).sum(axis=1)

    def nearest_first(self, image: Image.Image) -> list[int]:
        wanted = thumbnail(image)
        squared_distances = self._squares - 2 * self._thumbnails @ wanted + wanted @ wanted
        near = np.flatnonzero(squared_distances <= _LOOKALIKE_DISTANCE**2 * wanted.size)
        return near[np.argsort(squared_distances[near], kind="stable")].tolist()


def is_same_picture(first: Image.Image, second: Image.Image) -> bool:
    """
    Whether no spot differs by more than resampling and compression explain.

    A perceptual hash would not do: it also matches two tables that differ in a digit, or two puzzles in a color.
    """
    scale = max(max(sides) / min(sides) for sides in zip(first.size, second.size, strict=True))
    if scale > _LARGEST_SCALE:
        return False
    # Shrinking makes a real difference fainter, so the tolerance shrinks too.
    tolerances = {"Y": _TOLERANCE / scale, "Cb": _TOLERANCE, "Cr": _TOLERANCE}
    # Either may have been made from the other, with any of the usual filters.
    ways = itertools.product([(first, second), (second, first)], _FILTERS)
    for (original, copy), resampling in itertools.islice(ways, 1 if scale == 1 else None):
        made, given = _blurred_bands(original.resize(copy.size, resampling)), _blurred_bands(copy)
        differences = {name: np.asarray(ImageChops.difference(made[name], given[name])) for name in made}
        if all(differences[name].max() <= tolerances[name] for name in made):
            return True
    return False


def _blurred_bands(image: Image.Image) -> dict[str, Image.Image]:
    image = image.convert("YCbCr")
    return {name: image.getchannel(name).filter(ImageFilter.GaussianBlur(blur)) for name, blur in _BLUR_OF_BAND.items()}
