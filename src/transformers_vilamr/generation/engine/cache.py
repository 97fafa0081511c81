"""The engine's KV cache: one slot for each running request, written in place."""

import functools
import math
import mmap
from collections.abc import Sequence

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention

# One request's keys and values: for each layer, (2, heads, tokens, head size).
type Snapshot = dict[int, torch.Tensor]


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@functools.cache
def has_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """It takes half precision on an Ampere GPU or a later one, and only some head sizes."""
    if device.type != "cuda" or head_size % 8:
        return False
    states = torch.empty(1, 1, 1, head_size, device=device, dtype=dtype)
    return can_use_flash_attention(SDPAParams(states, states, states, None, 0.0, False, False))


class KeyValueCache:
    """A request's room is reserved as it joins, so no step allocates any, and the tensors keep their addresses."""

    def __init__(self) -> None:
        self.slots = self.tokens = 0
        self.layers: dict[int, torch.Tensor] = {}  # (2, slots, heads, tokens, head size)
        # Gemma 4's later layers reuse an earlier layer's keys and values. This gives that layer for each of them.
        self.sources: dict[int, int] = {}

    def resize(self, slots: int, tokens: int, lengths: Sequence[int]) -> None:
        """`lengths` gives the tokens that the slots in use hold."""
        self.slots, self.tokens = slots, tokens
        kept = (slice(None), slice(len(lengths)), slice(None), slice(max(lengths, default=0)))
        for index, old in self.layers.items():
            self.layers[index] = self._zeros(old)
            self.layers[index][kept] = old[kept]

    def layer(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """A layer's shape is known only once it has run. `like` is (..., heads, tokens, head size)."""
        if index not in self.layers:
            self.layers[index] = self._zeros(like)
        return self.layers[index]

    def _zeros(self, like: torch.Tensor) -> torch.Tensor:
        """Zeros, since a masked-out NaN would still poison the softmax."""
        heads, head_size = like.shape[-3], like.shape[-1]
        if has_flash_attention(like.device, like.dtype, head_size):  # It needs a token's heads side by side.
            return like.new_zeros(2, self.slots, self.tokens, heads, head_size).transpose(2, 3)
        shape = (2, self.slots, heads, self.tokens, head_size)
        if not like.is_cpu:
            return like.new_zeros(shape)
        # The system gives these pages as they are first written, so room that no reply uses takes no memory.
        pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=like.dtype).view(shape)

    def save(self, slot: int, tokens: int) -> Snapshot:
        return {index: layer[:, slot, :, :tokens].clone() for index, layer in self.layers.items()}

    def restore(self, slot: int, snapshot: Snapshot, tokens: int) -> None:
        for index, saved in snapshot.items():
            self.layer(index, saved)[:, slot, :, :tokens] = saved[:, :, :tokens]

    def move(self, source: int, target: int, tokens: int) -> None:
        for layer in self.layers.values():
            layer[:, target, :, :tokens] = layer[:, source, :, :tokens]

    def clear(self, slot: int, tokens: int) -> None:
        for layer in self.layers.values():
            layer[:, slot, :, :tokens] = 0
