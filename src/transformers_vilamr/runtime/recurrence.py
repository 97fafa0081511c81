"""Running a recurrent layer over a piece of each of several chats, from the states that their earlier pieces left."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

_L2_EPSILON = 1e-6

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


def delegate_recurrence(layer: int, module: nn.Module) -> Callable[..., torch.Tensor]:
    """A `forward` that leaves it to the `attend` argument to cut the sequence into its chats' pieces."""
    forward, is_delta_net = module.forward, hasattr(module, "in_proj_qkv")

    def run(pieces: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        if is_delta_net and state and pieces.is_cpu and pieces.shape[1] == 1 and not torch.is_grad_enabled():
            return _delta_net_step(module, pieces, state), state
        cache = _StateAsCache(state)
        return forward(hidden_states=pieces, cache=cache), cache.state

    def delegating_forward(hidden_states: torch.Tensor, *, attend: Any, **_: Any) -> torch.Tensor:
        return attend.recur(layer, run, hidden_states)

    return delegating_forward


def _delta_net_step(net: Any, hidden_states: torch.Tensor, state: State) -> torch.Tensor:
    """
    One token of Qwen3.5's gated delta rule, which updates `state` in place.

    Transformers has fused kernels for a GPU. Its CPU code makes eight passes over the state, and this makes three.
    """
    mixed, gate = net.in_proj_qkv(hidden_states), net.in_proj_z(hidden_states)
    strength = net.in_proj_b(hidden_states).sigmoid().view(-1, 1, 1)
    decay = (
        (-net.A_log.float().exp() * F.softplus(net.in_proj_a(hidden_states).float() + net.dt_bias)).exp().view(-1, 1, 1)
    )

    window, weight = state["conv"], net.conv1d.weight[:, 0]  # (chats, channels, taps), (channels, taps)
    taps = [*window.unbind(-1)[1:], mixed[:, 0]]
    mixed = ACT2FN[net.activation](sum(tap.float() * column for tap, column in zip(taps, weight.T, strict=True))).to(
        mixed.dtype
    )
    window.copy_(torch.stack(taps, dim=-1))

    query_and_key, value = mixed.float().split([2 * net.key_dim, net.value_dim], dim=-1)
    both = query_and_key.unflatten(-1, (2, net.num_k_heads, -1)).transpose(1, 2)
    both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + _L2_EPSILON)
    both = both.repeat_interleave(net.num_v_heads // net.num_k_heads, dim=1).flatten(0, 1)  # (chats * heads, 2, size)
    query, key = both.split(1, dim=1)
    memory = state["recurrent"].flatten(0, 1)  # (chats * heads, key size, value size)
    recalled, predicted = (both @ memory * decay).split(1, dim=1)
    correction = (value.reshape(predicted.shape) - predicted) * strength
    memory.mul_(decay).addcmul_(key.mT, correction)
    output = (recalled + (query * key).sum(-1, keepdim=True) * correction) * net.head_k_dim**-0.5
    output = net.norm(output[:, 0].to(gate.dtype), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(output.view(len(hidden_states), 1, -1))
