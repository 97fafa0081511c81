"""What the trainer adds around TRL's loss: the head on labelled positions only, and each token counted once."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from ..chat.encoder import IGNORED
from ..data.record import POOLS

_LOSS_INPUTS = ("labels", "shift_labels", "fused_lm_head")
_OVERALL_MEANS = ("loss", "entropy", "mean_token_accuracy")
# Few enough for their logits to stay in the CPU's cache.
_TOKENS_PER_CHUNK = 32


@contextlib.contextmanager
def scoring_only(model: PreTrainedModel, places: torch.Tensor) -> Iterator[None]:
    """Inside, the base model returns only these places of the flattened batch. Rows that share a prefix repeat one."""

    def select(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        hidden_states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = hidden_states.index_select(0, places.to(hidden_states.device)).unsqueeze(0)

    with model.base_model.register_forward_hook(select):
        yield


def score_with_own_head(model: torch.nn.Module, inputs: dict[str, Any]) -> FusedCausalLMOutput:
    """What TRL's fused head returns. That one is fast only with Triton: on a CPU it takes four times as long."""
    model_inputs = {name: value for name, value in inputs.items() if name not in _LOSS_INPUTS}
    logits, [labels] = model(**model_inputs).logits[0], inputs["shift_labels"]
    chunks, label_mask = [], (labels != IGNORED).unsqueeze(0)
    for chunk, targets in zip(logits.split(_TOKENS_PER_CHUNK), labels.clamp(0).split(_TOKENS_PER_CHUNK), strict=True):
        log_probs = chunk.log_softmax(-1, dtype=torch.float32)
        with torch.no_grad():
            entropy, is_top1 = -torch.linalg.vecdot(log_probs.exp(), log_probs), log_probs.argmax(-1) == targets
        chunks.append((log_probs.gather(1, targets.unsqueeze(1)).squeeze(1), entropy, is_top1))
    log_probs, entropy, is_top1 = (torch.cat(values) * label_mask for values in zip(*chunks, strict=True))
    return FusedCausalLMOutput(log_probs=log_probs, entropy=entropy, is_top1=is_top1, label_mask=label_mask)


def without_repeated_rows(batch: dict[str, Any], accelerator: Accelerator, num_rows: int, size: int) -> dict[str, Any]:
    """
    The batch that a loader of `num_rows` rows has just given, with no labels on the rows that only fill it up.

    Accelerate repeats rows until every rank has a last batch of `size`, and those would count twice.
    """
    left_over = num_rows % (size * accelerator.num_processes)
    if not (left_over and accelerator.even_batches and accelerator.gradient_state.end_of_dataloader):
        return batch
    num_real = max(left_over - accelerator.process_index * size, 0)
    is_real = batch["label_rows"] < num_real
    # `labels` holds the same labels in the same order, in a padded batch with gaps between them.
    counts = (batch["labels"] != IGNORED).flatten().cumsum(0).view_as(batch["labels"])
    return batch | {
        "labels": batch["labels"].where(counts <= is_real.sum(), IGNORED),
        "shift_labels": batch["shift_labels"].where(is_real, IGNORED),
        "label_pools": batch["label_pools"][is_real],
    }


class TokenMeans:
    """Means over all ranks' labelled tokens. A mean of batches' means would depend on the batch size."""

    def __init__(self, device: torch.device) -> None:
        # The summed loss and the number of tokens, for each pool and for rows without one.
        self._by_pool = torch.zeros(2, len(POOLS) + 1, device=device)
        self._overall = torch.zeros(len(_OVERALL_MEANS), device=device)

    def add(self, loss: torch.Tensor, outputs: FusedCausalLMOutput, pools: torch.Tensor) -> None:
        """`loss` is the batch's mean, with whatever TRL's settings add to it, such as label smoothing."""
        if len(pools):
            losses = -outputs.log_probs.detach()[outputs.label_mask].float().to(self._by_pool.device)
            self._by_pool.index_add_(1, pools, torch.stack([losses, torch.ones_like(losses)]))
            sums = (loss * len(pools), outputs.entropy.sum(), outputs.is_top1.sum())
            self._overall += torch.stack([value.detach().to(self._overall) for value in sums])

    def collect(self, accelerator: Accelerator) -> tuple[dict[str, float], dict[str, float]]:
        """Since the last call: the loss of each pool, and the overall means. The latter hold only in evaluation."""
        losses, counts = accelerator.reduce(self._by_pool, "sum").tolist()
        overall = (accelerator.reduce(self._overall, "sum") / sum(counts)).tolist()
        self._by_pool.zero_()
        self._overall.zero_()
        pools = zip(POOLS, losses, counts, strict=False)
        by_pool = {f"loss/{pool}": loss / count for pool, loss, count in pools if count}
        return by_pool, dict(zip(_OVERALL_MEANS, overall, strict=True))
