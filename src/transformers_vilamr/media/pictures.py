"""Telling whether two images are one picture, also after resizing or lossy encoding."""

import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from ..model.image_decoding import load_image
from .medium import Medium, content_key

_THUMBNAIL_SIZE = (16, 16)
# Root mean square over the thumbnail, in levels out of 255.
_LOOKALIKE_DISTANCE = 5
# Past this, the smaller image has lost the digits and labels by which lookalikes differ.
_LARGEST_SCALE = 2.5
# In levels, after a blur that evens out JPEG's noise. Color needs a wider one, as JPEG stores it at half the size.
_TOLERANCE = 16
_KIND_TOLERANCE = 24
_BLUR_OF_BAND = {"Y": 1, "Cb": 3, "Cr": 3}
_FILTERS = (Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR)
# Tables and diagrams have lookalikes by the thousand, but a copy is among the very nearest.
MOST_COMPARED = 4
# In levels. A copy's mean brightness moves by less than this.
_BRIGHTNESS_SHIFT = 2
_LONGEST_COMPARED_EDGE = 1024
# Few of either, since each may hold a large photograph.
_MOST_THREADS, _IMAGES_PER_CHUNK = 8, 128


def thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR), np.float32).ravel() - 128


class Lookalikes:
    """A fast search by thumbnail. What it finds may still be another table or diagram of the same design."""

    def __init__(self, thumbnails: list[np.ndarray] | np.ndarray) -> None:
        self._thumbnails = np.array(thumbnails, np.float32).reshape(-1, 3 * _THUMBNAIL_SIZE[0] * _THUMBNAIL_SIZE[1])
        self._squares = np.square(self._thumbnails).sum(axis=1)

    def nearest_first(self, image: Image.Image) -> list[int]:
        return next(self.near_each(thumbnail(image)[None], slice(0, None))).tolist()

    def near_each(self, wanted: np.ndarray, searched: slice) -> Iterator[np.ndarray]:
        """For each of the `wanted` thumbnails, the numbers of its lookalikes among the `searched`, nearest first."""
        wanted = wanted.astype(np.float32)
        products = wanted @ self._thumbnails[searched].T
        for its_products, square in zip(products, np.square(wanted).sum(axis=1), strict=True):
            squared_distances = self._squares[searched] - 2 * its_products + square
            near = np.flatnonzero(squared_distances <= _LOOKALIKE_DISTANCE**2 * wanted.shape[1])
            yield searched.start + near[np.argsort(squared_distances[near], kind="stable")]


def is_same_picture(first: Image.Image, second: Image.Image, tolerance: int = _TOLERANCE) -> bool:
    """
    Whether no spot differs by more than resampling and compression explain.

    A perceptual hash would not do: it also matches two tables that differ in a digit, or two puzzles in a color.
    """
    scale = max(max(sides) / min(sides) for sides in zip(first.size, second.size, strict=True))
    if scale > _LARGEST_SCALE:
        return False
    # Shrinking makes a real difference fainter, so the tolerance shrinks too.
    tolerances = {"Y": tolerance / scale, "Cb": tolerance, "Cr": tolerance}
    # Either may have been made from the other, with any of the usual filters.
    ways = itertools.product([(first, second), (second, first)], _FILTERS)
    for (original, copy), resampling in itertools.islice(ways, 1 if scale == 1 else None):
        made, given = _blurred_bands(original.resize(copy.size, resampling)), _blurred_bands(copy)
        differences = {name: np.asarray(ImageChops.difference(made[name], given[name])) for name in made}
        if all(differences[name].max() <= tolerances[name] for name in made):
            return True
    return False


class _Sketch(NamedTuple):
    thumbnail: np.ndarray
    pixels_digest: str
    lossless_size: int  # Equal for PNG files of one size, and 0 for any other file.


def find_copies(count: int, image_at: Callable[[int], Medium]) -> Iterator[tuple[int, int]]:
    """
    Pairs of numbers below `count` whose images may be one picture. Images are fetched as needed, and not kept.

    This is for keeping copies together, where a wrong match does little harm. So it is kinder than `is_same_picture`.
    """
    thumbnails = np.empty((count, 3 * _THUMBNAIL_SIZE[0] * _THUMBNAIL_SIZE[1]), np.int8)
    lossless_sizes = np.zeros(count, np.int64)
    first_with_pixels: dict[str, int] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        sketches = pool.map(_sketch, map(image_at, range(count)), buffersize=_IMAGES_PER_CHUNK)
        for number, sketch in enumerate(sketches):
            thumbnails[number], lossless_sizes[number] = sketch.thumbnail, sketch.lossless_size
            if (first := first_with_pixels.setdefault(sketch.pixels_digest, number)) != number:
                yield first, number

        distinct = np.fromiter(first_with_pixels.values(), np.int64)
        pairs = sorted(set(_lookalike_pairs(distinct, thumbnails, lossless_sizes)))
        images = ((image_at(first), image_at(second)) for first, second in pairs)
        yield from itertools.compress(pairs, pool.map(_may_be_copies, images, buffersize=_IMAGES_PER_CHUNK))


def _sketch(medium: Medium) -> _Sketch:
    image = load_image(content := medium.read())
    is_png = isinstance(content, bytes) and content.startswith(b"\x89PNG")
    return _Sketch(thumbnail(image), content_key(image), (image.width << 32 | image.height) if is_png else 0)


def _lookalike_pairs(
    numbers: np.ndarray, thumbnails: np.ndarray, lossless_sizes: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Each of these images with its nearest lookalikes. Only those of about its own brightness are searched."""
    brightness = thumbnails.mean(axis=1)
    numbers = numbers[np.argsort(brightness[numbers], kind="stable")]
    brightness, searched = brightness[numbers], Lookalikes(thumbnails[numbers])
    for start in range(0, len(numbers), _IMAGES_PER_CHUNK):
        chunk = slice(start, start + _IMAGES_PER_CHUNK)
        limits = brightness[chunk][[0, -1]] + [-_BRIGHTNESS_SHIFT, _BRIGHTNESS_SHIFT]
        window = slice(*np.searchsorted(brightness, limits))
        for number, near in zip(numbers[chunk], searched.near_each(thumbnails[numbers[chunk]], window), strict=True):
            others = numbers[near]
            # Two PNG files of one size were neither resized nor compressed, so a copy would have the same pixels.
            is_told_apart = (lossless_sizes[others] == lossless_sizes[number]) & (lossless_sizes[number] > 0)
            for other in others[(others != number) & ~is_told_apart][:MOST_COMPARED]:
                yield int(min(number, other)), int(max(number, other))


def _may_be_copies(pair: tuple[Medium, Medium]) -> bool:
    first, second = (load_image(medium.read()) for medium in pair)
    sides = np.minimum(first.size, second.size)
    # Halving evens out what an unknown resampling filter has done.
    scale = min(1 if first.size == second.size else 0.5, _LONGEST_COMPARED_EDGE / sides.max())
    size = tuple(np.ceil(sides * scale).astype(int).tolist())
    first, second = (image.resize(size, Image.Resampling.BILINEAR) for image in (first, second))
    return is_same_picture(first, second, tolerance=_KIND_TOLERANCE)


def _blurred_bands(image: Image.Image) -> dict[str, Image.Image]:
    image = image.convert("YCbCr")
    return {name: image.getchannel(name).filter(ImageFilter.GaussianBlur(blur)) for name, blur in _BLUR_OF_BAND.items()}
