"""What the trainer adds around TRL's loss: the head on labelled positions only, and the loss of each pool."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from ..data.record import POOLS


@contextlib.contextmanager
def scoring_only(model: PreTrainedModel, places: torch.Tensor) -> Iterator[None]:
    """Inside, the base model returns only these places of the flattened batch. A shared place may recur."""

    def select(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        hidden_states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = hidden_states.index_select(0, places.to(hidden_states.device)).unsqueeze(0)

    with model.base_model.register_forward_hook(select):
        yield


class PoolLosses:
    def __init__(self, device: torch.device) -> None:
        # Summed loss and number of tokens, for each pool and for rows without one.
        self._totals = torch.zeros(2, len(POOLS) + 1, device=device)

    def add(self, log_probs: torch.Tensor, pools: torch.Tensor) -> None:
        losses = -log_probs.detach().float().to(self._totals.device)
        self._totals.index_add_(1, pools, torch.stack([losses, torch.ones_like(losses)]))

    def collect(self, accelerator: Accelerator) -> dict[str, float]:
        """The mean over all ranks' tokens since the last call."""
        losses, counts = accelerator.reduce(self._totals, "sum").tolist()
        self._totals.zero_()
        return {f"loss/{pool}": loss / count for pool, loss, count in zip(POOLS, losses, counts, strict=False) if count}
