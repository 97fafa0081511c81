"""Running a recurrent layer over a piece of each of several chats, from the states that their earlier pieces left."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

# By name, tensors with a row for each chat. A chat that starts here has zeros, and if all do it may be empty.
type State = dict[str, torch.Tensor]
# (chats, tokens, hidden) and the state before them -> the layer's output, and the state after them.
type RunRecurrent = Callable[[torch.Tensor, State], tuple[torch.Tensor, State]]


class _StateAsCache:
    """What such a layer calls on Transformers' `Cache`. That one writes in place, which gradients cannot pass."""

    def __init__(self, state: State) -> None:
        self.state = dict(state)

    def get_conv_state(self, *_: Any, **__: Any) -> torch.Tensor | None:
        return self.state.get("conv")

    def get_recurrent_state(self, *_: Any, **__: Any) -> torch.Tensor | None:
        return self.state.get("recurrent")

    def update_conv_state(self, new: torch.Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> torch.Tensor:
        whole = torch.cat([self.state["conv"], new], -1) if "conv" in self.state else F.pad(new, (conv_kernel_size, 0))
        self.state["conv"] = whole[..., -conv_kernel_size:]
        return whole

    def update_recurrent_state(self, recurrent: torch.Tensor, *_: Any, **__: Any) -> None:
        self.state["recurrent"] = recurrent

    def _nothing(self, *_: Any) -> int:
        return 0

    # It keeps no past states and no count of tokens.
    get_recurrent_states_to_keep = is_recording_past = increase_count = _nothing


def delegate_recurrence(layer: int, forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A `forward` that leaves it to the `attend` argument to cut the sequence into its chats' pieces."""

    def run(pieces: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        cache = _StateAsCache(state)
        return forward(hidden_states=pieces, cache=cache), cache.state

    def delegating_forward(hidden_states: torch.Tensor, *, attend: Any, **_: Any) -> torch.Tensor:
        return attend.recur(layer, run, hidden_states)

    return delegating_forward
