"""Stopping a run whose loss or weights are no longer finite, before it saves over anything."""

from typing import Any

import torch
from accelerate import Accelerator
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerControl, TrainerState

from ..errors import InputError


class DivergedError(InputError):
    """Every rank raises it in the same step."""


class DivergenceCheck(TrainerCallback):
    """
    All ranks decide together, once in each optimiser step, so that none is left waiting for another.

    It leaves the gradients alone: under fp16 they overflow now and then, and the scaler skips that step.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._losses: list[torch.Tensor] = []

    def add(self, loss: torch.Tensor) -> torch.Tensor:
        """Note a batch's loss, without waiting for the device."""
        self._losses.append(loss)
        return loss

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        losses, self._losses = self._losses, []
        if self._are_finite(losses):
            return
        if state.global_step == 0:
            raise DivergedError(
                "The first loss is not finite, so nothing was trained. Check the model's weights, and if it runs in "
                "float16, use bfloat16 or float32."
            )
        raise _diverged(f"the loss of step {state.global_step + 1:,} is")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if control.should_save or control.should_evaluate:
            self.on_epoch_end(args, state, control, **kwargs)

    def on_epoch_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """A step with a finite loss can still ruin the weights, and they may be saved before the next loss shows it."""
        trained = [weight.detach() for weight in kwargs["model"].parameters() if weight.requires_grad]
        if not self._are_finite([weight.to_local() if isinstance(weight, DTensor) else weight for weight in trained]):
            raise _diverged(f"the weights after step {state.global_step:,} are")

    def _are_finite(self, tensors: list[torch.Tensor]) -> bool:
        device = self._accelerator.device
        failures = torch.stack([~tensor.isfinite().all().to(device) for tensor in tensors]).sum()
        return not self._accelerator.reduce(failures, "sum").item()


def _diverged(what: str) -> DivergedError:
    return DivergedError(
        f"Training has diverged: {what} not finite. What was saved before is intact. Lower `learning_rate`, or use "
        "`bf16` in place of `fp16`."
    )
