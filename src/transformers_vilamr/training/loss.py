"""What the trainer adds around TRL's loss: the head on labelled positions only, and the loss of each pool."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from ..data.record import POOLS

_LOSS_INPUTS = ("labels", "shift_labels", "fused_lm_head")
# Few enough for their logits to stay in the processor's cache.
_TOKENS_PER_CHUNK = 32


@contextlib.contextmanager
def scoring_only(model: PreTrainedModel, places: torch.Tensor) -> Iterator[None]:
    """Inside, the base model returns only these places of the flattened batch. A shared place may recur."""

    def select(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        hidden_states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = hidden_states.index_select(0, places.to(hidden_states.device)).unsqueeze(0)

    with model.base_model.register_forward_hook(select):
        yield


def score_with_own_head(model: torch.nn.Module, inputs: dict[str, Any]) -> FusedCausalLMOutput:
    """What TRL's fused head returns. That one is fast only with Triton: on a CPU it takes four times as long."""
    model_inputs = {name: value for name, value in inputs.items() if name not in _LOSS_INPUTS}
    logits, [labels] = model(**model_inputs).logits[0], inputs["shift_labels"]
    chunks = []
    for chunk, targets in zip(logits.split(_TOKENS_PER_CHUNK), labels.split(_TOKENS_PER_CHUNK), strict=True):
        log_probs = chunk.log_softmax(-1, dtype=torch.float32)
        with torch.no_grad():
            entropy, is_top1 = -torch.linalg.vecdot(log_probs.exp(), log_probs), log_probs.argmax(-1) == targets
        chunks.append((log_probs.gather(1, targets.unsqueeze(1)).squeeze(1), entropy, is_top1))
    log_probs, entropy, is_top1 = (torch.cat(values).unsqueeze(0) for values in zip(*chunks, strict=True))
    return FusedCausalLMOutput(
        log_probs=log_probs, entropy=entropy, is_top1=is_top1, label_mask=torch.ones_like(is_top1)
    )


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
