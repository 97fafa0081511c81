"""Numbering each row's tokens, which a model cannot do by itself once several rows are one sequence."""

import functools
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from .attention import without_adapters
from .devices import Tensors


def position_function(model: PreTrainedModel) -> Callable[[list[int], Tensors], torch.Tensor]:
    """Gives a row's positions: (1, tokens), or (3, tokens) for the Qwens, which number time, height and width."""
    base = without_adapters(model).base_model
    return functools.partial(_multimodal_positions, base) if hasattr(base, "get_rope_index") else _plain_positions


def _plain_positions(ids: list[int], grids: Tensors) -> torch.Tensor:
    return torch.arange(len(ids)).unsqueeze(0)


def _multimodal_positions(base: PreTrainedModel, ids: list[int], grids: Tensors) -> torch.Tensor:
    input_ids = torch.tensor([ids])
    is_image = (input_ids == base.config.image_token_id).int()
    positions, _ = base.get_rope_index(
        input_ids, mm_token_type_ids=is_image, image_grid_thw=grids.get("image_grid_thw")
    )
    return positions[:, 0]


def as_position_ids(positions: torch.Tensor) -> torch.Tensor:
    """Rows' positions, joined, in the shape that the model takes."""
    return positions if len(positions) == 1 else positions.unsqueeze(1)
