"""Putting an image back together from the patches that a donor's processor cut it into."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from .grafting import GraftConfigMixin, GraftModelMixin


def join_patch_rows(patches: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """(patches row by row and then padding, side * side * 3) -> (3, height, width)"""
    side = math.isqrt(patches.shape[-1] // 3)
    grid = patches[: rows * columns].reshape(rows, columns, side, side, 3)
    return grid.permute(4, 0, 2, 1, 3).reshape(3, rows * side, columns * side)


class QwenLayoutConfigMixin(GraftConfigMixin):
    """For the families that cut images as Qwen2-VL does."""

    @property
    def token_size(self: Any) -> int:
        return self.vision_config.patch_size * self.vision_config.spatial_merge_size


class QwenLayoutModelMixin(GraftModelMixin):
    """All images share one list of patches, in which the patches of one token are neighbours."""

    def split_views(
        self, pixel_values: torch.Tensor, image_grid_thw: torch.Tensor, **kwargs: Any
    ) -> Iterator[torch.Tensor]:
        side, merge = self.config.vision_config.patch_size, self.config.vision_config.spatial_merge_size
        grids = image_grid_thw.tolist()
        for patches, (steps, rows, columns) in zip(pixel_values.split(list(map(math.prod, grids))), grids, strict=True):
            # A patch holds a few frames of a video, or as many copies of an image. The first one serves.
            blocks = patches.reshape(steps, rows // merge, columns // merge, merge, merge, 3, -1, side, side)
            frames = blocks.select(6, 0).permute(0, 5, 1, 3, 6, 2, 4, 7)
            yield from frames.reshape(steps, 3, rows * side, columns * side)
