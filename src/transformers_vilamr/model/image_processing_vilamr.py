"""Image processor for ViLaMR."""

import base64
import functools
import math
import os
import re
from typing import Any, Literal

import torch
from PIL import Image
from torch.nn import functional as F
from transformers import BatchFeature
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, PILImageResampling, SizeDict
from transformers.processing_utils import ImagesKwargs, Unpack

from .documents import split_pages
from .errors import InputError
from .image_decoding import load_image, page_file
from .media_files import fetch, is_url, name_of
from .remote_code import IMAGE_PROCESSOR_AUTO_MAP, InstalledCodeMixin, write_auto_module

# SmolVLM has position tokens for a grid of 6 by 6.
MAX_TILES = 36
MAX_CONV_SCALE = 8
# Padding a thin image to a square takes memory quadratic in its length, so longer images are shrunk first.
_LONGEST_SQUARED_EDGE = 8192
_BASE64_IMAGE = re.compile(r"(data:image/[^,]+,)?[A-Za-z0-9+/\s]{40,}=*\s*")


class ViLaMRImageProcessorKwargs(ImagesKwargs, total=False):  # type: ignore[call-arg]
    """
    fit (`str`, *optional*, defaults to `"pad"`):
        How an image becomes square: `"pad"` with the mean colour as in the paper, `"crop"` the centre, or `"stretch"`.
    max_tiles (`int`, *optional*, defaults to 1):
        With 4 or more, the image is also cut into at most this many tiles, which come before the whole view.
    prescale_edge (`int`, *optional*):
        Without tiles, scale the longest edge to this length before anything else, as SmolVLM does.
    conv_scale (`int`, *optional*, defaults to 1):
        With 2 or more, each view is made again from the original image, this many times as large, for the conv tower.
    """

    fit: Literal["pad", "crop", "stretch"]
    max_tiles: int
    prescale_edge: int | None
    conv_scale: int | None


class ViLaMRImageProcessor(InstalledCodeMixin, TorchvisionBackend):
    """
    Turns images into square views, which both towers read from `pixel_values`.

    A larger view for the conv tower is folded into further channels of that tensor, because trainers and servers
    pass on only the inputs whose names they know.
    """

    valid_kwargs = ViLaMRImageProcessorKwargs
    model_input_names = ["pixel_values"]

    size = {"height": 336, "width": 336}
    resample = PILImageResampling.BICUBIC
    image_mean = OPENAI_CLIP_MEAN
    image_std = OPENAI_CLIP_STD
    do_resize = True
    do_rescale = True
    do_normalize = True
    do_convert_rgb = True
    fit = "pad"
    max_tiles = 1
    prescale_edge = None
    conv_scale = None

    def __init__(self, **kwargs: Unpack[ViLaMRImageProcessorKwargs]) -> None:
        super().__init__(**kwargs)
        self.auto_map = dict(IMAGE_PROCESSOR_AUTO_MAP)
        if self.fit not in ("pad", "crop", "stretch"):
            raise InputError(f"`fit` must be 'pad', 'crop' or 'stretch', but is {self.fit!r}.")
        _check_max_tiles(self.max_tiles)
        _check_conv_scale(self.conv_scale)

    def fetch_images(self, images: Any) -> Any:
        """Accept the usual paths, URLs and base64, but decode transparent and 16-bit images correctly."""
        if isinstance(images, list | tuple):
            return [self.fetch_images(image) for image in images]
        if is_url(images):
            url, pages = split_pages(images)
            if pages and len(pages) > 1:
                raise InputError(f"{name_of(images)} names several pages, where one image is needed. List each.")
            images = page_file(fetch(str(url)), pages[0], named=images) if pages else fetch(images)
        elif isinstance(images, str) and _BASE64_IMAGE.fullmatch(images) and not os.path.isfile(images):  # noqa: PTH113
            images = base64.b64decode(images.rpartition(",")[2])
        if isinstance(images, str | os.PathLike | bytes | dict | Image.Image):
            return load_image(images)
        return super().fetch_images(images)

    def get_tile_grid(self, height: int, width: int, max_tiles: int | None = None) -> tuple[int, int]:
        """Rows and columns of tiles for an image of this size, or (0, 0) if it gets only the whole view."""
        max_tiles = self.max_tiles if max_tiles is None else max_tiles
        _check_max_tiles(max_tiles)
        if max_tiles < 4:
            return 0, 0
        side = self.size["height"]
        height, width = _scale_longest_edge(height, width, math.isqrt(max_tiles) * side)
        return math.ceil(height / side), math.ceil(width / side)

    def _preprocess(
        self,
        images: list[torch.Tensor],
        do_resize: bool,
        size: SizeDict,
        resample: PILImageResampling,
        do_rescale: bool,
        rescale_factor: float,
        do_normalize: bool,
        image_mean: tuple[float, ...],
        image_std: tuple[float, ...],
        fit: str,
        max_tiles: int,
        prescale_edge: int | None,
        conv_scale: int | None,
        return_tensors: str | None,
        **kwargs: Any,
    ) -> BatchFeature:
        _check_conv_scale(conv_scale)
        sizes = [image.shape[-2:] for image in images]
        grids = [self.get_tile_grid(height, width, max_tiles) if do_resize else (0, 0) for height, width in sizes]

        def make_views(side: int, prescale_edge: int | None) -> torch.Tensor:
            cut = functools.partial(self._cut, side, fit, prescale_edge, resample, image_mean)
            views = [view for group in map(cut, images, grids, strict=True) for view in group] if do_resize else images
            return self.rescale_and_normalize(
                torch.stack(views), do_rescale, rescale_factor, do_normalize, image_mean, image_std
            )

        pixel_values = make_views(size.height, prescale_edge)
        if do_resize and conv_scale and conv_scale > 1:
            larger = make_views(conv_scale * size.height, prescale_edge=None)
            pixel_values = torch.cat([pixel_values, F.pixel_unshuffle(larger, conv_scale)], dim=1)
        return BatchFeature({"pixel_values": pixel_values, "tile_grids": grids}, tensor_type=return_tensors)

    def _cut(
        self,
        side: int,
        fit: str,
        prescale_edge: int | None,
        resample: PILImageResampling,
        mean: tuple[float, ...],
        image: torch.Tensor,
        tile_grid: tuple[int, int],
    ) -> list[torch.Tensor]:
        """The image's tiles, if it has any, and then its whole view."""
        rows, columns = tile_grid
        tiles = []
        if rows:
            canvas = self._prescale(image, max(rows, columns) * side, resample)
            canvas = self.resize(canvas, SizeDict(height=rows * side, width=columns * side), resample)
            tiles = [tile for row in canvas.split(side, dim=1) for tile in row.split(side, dim=2)]
            # SmolVLM takes its whole view from the canvas; the other fits need the image's own proportions.
            image = canvas if fit == "stretch" else image
        elif prescale_edge:
            image = self._prescale(image, prescale_edge, resample)
        return [*tiles, self._fit(image, fit, SizeDict(height=side, width=side), resample, mean)]

    def _prescale(self, image: torch.Tensor, edge: int, resample: PILImageResampling) -> torch.Tensor:
        height, width = _scale_longest_edge(image.shape[-2], image.shape[-1], edge)
        return self.resize(image, SizeDict(height=height, width=width), resample)

    def _fit(
        self, image: torch.Tensor, fit: str, size: SizeDict, resample: PILImageResampling, mean: tuple[float, ...]
    ) -> torch.Tensor:
        if fit == "crop":
            shortest = min(image.shape[-2:])
            # Enlarging all of a thin image only to keep its centre would take memory without bound.
            kept = [min(edge, shortest * _LONGEST_SQUARED_EDGE // size.height) for edge in image.shape[-2:]]
            image = self.center_crop(image, SizeDict(height=kept[0], width=kept[1]))
            return self.center_crop(self.resize(image, SizeDict(shortest_edge=size.height), resample), size)
        if fit == "pad":
            if max(image.shape[-2:]) > _LONGEST_SQUARED_EDGE:
                image = self._prescale(image, _LONGEST_SQUARED_EDGE, resample)
            image = _pad_to_square(image, mean)
        return self.resize(image, size, resample)

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        write_auto_module(save_directory)
        return super().save_pretrained(os.fspath(save_directory), push_to_hub=push_to_hub, **kwargs)


def _check_max_tiles(max_tiles: int) -> None:
    if max_tiles not in range(1, MAX_TILES + 1):
        raise InputError(f"`max_tiles` must be between 1 and {MAX_TILES}, but is {max_tiles}.")


def _check_conv_scale(conv_scale: int | None) -> None:
    if conv_scale is not None and conv_scale not in range(1, MAX_CONV_SCALE + 1):
        raise InputError(f"`conv_scale` must be between 1 and {MAX_CONV_SCALE}, but is {conv_scale}.")


def _scale_longest_edge(height: int, width: int, edge: int) -> tuple[int, int]:
    """Keep the proportions, with the shorter edge rounded up to an even length as SmolVLM rounds it."""
    aspect_ratio = width / height
    shorter = int(edge / aspect_ratio if width >= height else edge * aspect_ratio)
    shorter = max(shorter + shorter % 2, 1)
    return (shorter, edge) if width >= height else (edge, shorter)


def _pad_to_square(image: torch.Tensor, mean: tuple[float, ...]) -> torch.Tensor:
    height, width = image.shape[-2:]
    side = max(height, width)
    colour = torch.tensor(mean, device=image.device) * (255 if image.max() > 1 or not image.is_floating_point() else 1)
    square = colour.to(image.dtype).view(-1, 1, 1).expand(len(image), side, side).clone()
    top, left = (side - height) // 2, (side - width) // 2
    square[:, top : top + height, left : left + width] = image
    return square
