"""A step in which each request feeds one token. It reads nothing back from the device, and its shapes are few."""

from collections.abc import Sequence

import torch

from ...runtime.attention import hidden_keys
from ...runtime.families import LayerKind
from ...runtime.recurrence import RunRecurrent, State
from .attention import as_bias, attend_masked, attend_unpadded
from .cache import KeyValueCache, has_flash_attention
from .states import StateCache


class DecodingLayer:
    """One layer's `Attend`. It holds only tensors and flags, so that one compiled layer serves all that are alike."""

    needed: torch.Tensor | None = None

    def __init__(self) -> None:
        self.storage = self.slots = self.positions = torch.empty(0)
        self.is_shared = False
        self.window: int | None = None
        self.bias: torch.Tensor | None = None
        self.bounds = (self.slots, self.slots)  # For flash attention, which takes them in place of a bias.
        self.state: State = {}

    def __call__(
        self, _: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, __: float
    ) -> torch.Tensor:
        storage, query = self.storage, query[0].to(value.dtype).transpose(0, 1)  # (requests, heads, head size)
        if not self.is_shared:
            storage[:, self.slots, :, self.positions] = torch.cat([key.to(value.dtype), value]).permute(2, 0, 1, 3)
        if self.bias is None:
            return attend_unpadded(query, storage[:, : len(query)], *self.bounds, 1, self.window, scale)[None]
        grouped = query.unflatten(1, (storage.shape[2], -1))
        output = attend_masked(grouped, storage[:, : len(query), :, : self.bias.shape[-1]], self.bias, scale)
        return output.flatten(1, 2)[None]

    def recur(self, _: int, run: RunRecurrent, hidden_states: torch.Tensor) -> torch.Tensor:
        output, state = run(hidden_states.transpose(0, 1), self.state)
        for name, tensor in state.items():
            if tensor is not self.state[name]:
                self.state[name].copy_(tensor)
        return output.transpose(0, 1)


class DecodingAttention:
    """The `Attend` for the first slots. `positions` says where each one's token goes, and is on the device."""

    needed: torch.Tensor | None = None

    def __init__(
        self,
        cache: KeyValueCache,
        states: StateCache,
        kinds: Sequence[LayerKind],
        positions: torch.Tensor,
        key_length: int,
    ) -> None:
        rows = len(positions)
        numbers = torch.arange(rows + 1, device=positions.device)
        slots, bounds, biases = numbers[:-1], None, dict[LayerKind, torch.Tensor]()
        self.layers = [DecodingLayer() for _ in kinds]
        for index, (layer, kind) in enumerate(zip(self.layers, kinds, strict=True)):
            if kind.recurrent_module:
                layer.state = states.read(index, slice(rows))
                continue
            layer.storage = storage = cache.layers[cache.sources.get(index, index)]
            layer.slots, layer.positions, layer.is_shared = slots, positions, index in cache.sources
            if has_flash_attention(storage.device, storage.dtype, storage.shape[-1]):
                layer.bounds = bounds = bounds or (numbers.int(), positions.int() + 1)
                layer.window = kind.window
                continue
            if kind not in biases:
                biases[kind] = as_bias(hidden_keys(kind, positions[:, None], positions[:, None], key_length), storage)
            layer.bias = biases[kind]

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        dropout: float,
    ) -> torch.Tensor:
        return self.layers[layer](layer, query, key, value, scale, dropout)

    def recur(self, layer: int, run: RunRecurrent, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.layers[layer].recur(layer, run, hidden_states)
