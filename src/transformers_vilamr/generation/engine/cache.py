"""The engine's KV cache: one slot for each running request, written in place."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from ...runtime.attention import hidden_keys
from ...runtime.cpu_attention import unfused_attention
from ...runtime.families import LayerKind
from .states import CachedRecurrence

# Growing copies the cache, so it happens once in this many tokens.
_GROWTH = 128
# A CPU compiles a kernel for each length, and CUDA would copy, in every layer, a mask whose rows are not aligned.
_KEY_MULTIPLE = 32
# Unfused attention pays only with this many queries, and while its scores fit in the CPU's cache.
_FEWEST_UNFUSED_QUERIES, _MOST_UNFUSED_SCORES = 12, 4_000_000
# Any number of tokens to the left, and none to the right.
_CAUSAL_WINDOW = (-1, 0)

# One row's keys and values: for each layer, (2, heads, tokens, head size).
Snapshot = dict[int, torch.Tensor]


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@functools.cache
def _has_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """It takes half precision on an Ampere GPU or a later one, and only some head sizes."""
    if device.type != "cuda" or head_size % 8:
        return False
    states = torch.empty(1, 1, 1, head_size, device=device, dtype=dtype)
    return can_use_flash_attention(SDPAParams(states, states, states, None, 0.0, False, False))


class KeyValueCache:
    def __init__(self) -> None:
        self._layers: dict[int, torch.Tensor] = {}  # (2, slots, heads, tokens, head size)

    def layer(self, index: int, like: torch.Tensor, slots: int, tokens: int) -> torch.Tensor:
        """
        The layer's storage, with room for this many slots and tokens. `like` is (..., heads, tokens, head size).

        What lies beyond them may be dropped. Otherwise one long row would lengthen every slot for good.
        """
        old = self._layers.get(index)
        old_slots, old_tokens = (0, 0) if old is None else (old.shape[1], old.shape[3])
        if old is not None and slots <= old_slots and tokens <= old_tokens:
            return old
        with_spares = slots + slots // 4
        new_slots = with_spares if slots > old_slots else min(with_spares, old_slots)
        heads, length, head_size = like.shape[-3], _rounded_up(tokens, _GROWTH), like.shape[-1]
        # Zeros, since a masked-out NaN would still poison the softmax.
        if _has_flash_attention(like.device, like.dtype, head_size):  # It needs a token's heads side by side.
            new = like.new_zeros(2, new_slots, length, heads, head_size).transpose(2, 3)
        else:
            new = like.new_zeros(2, new_slots, heads, length, head_size)
        if old is not None:
            slots, tokens = min(slots, old_slots), min(tokens, old_tokens)
            new[:, :slots, :, :tokens] = old[:, :slots, :, :tokens]
        self._layers[index] = new
        return new

    def save(self, slot: int, tokens: int) -> Snapshot:
        return {index: layer[:, slot, :, :tokens].clone() for index, layer in self._layers.items()}

    def restore(self, snapshot: Snapshot, lengths: Sequence[int]) -> None:
        """Fill the last slot in use. `lengths` gives the tokens that each slot is to hold."""
        slot, tokens = len(lengths) - 1, lengths[-1]
        for index, saved in snapshot.items():
            self.layer(index, saved, len(lengths), max(lengths))[:, slot, :, :tokens] = saved[:, :, :tokens]

    def move(self, source: int, target: int, tokens: int) -> None:
        for layer in self._layers.values():
            layer[:, target, :, :tokens] = layer[:, source, :, :tokens]


@dataclasses.dataclass
class Span:
    """The tokens that one row feeds in a step."""

    start: int
    count: int
    reach: torch.Tensor | None = None  # See `ChatEncoder.reach`. It matters only to bidirectional layers.


class _Block:
    """Rows in neighbouring slots, which attend in one call."""

    def __init__(self, first_slot: int, spans: Sequence[Span], device: torch.device) -> None:
        self.slots = slice(first_slot, first_slot + len(spans))
        self.num_tokens = sum(span.count for span in spans)
        self.key_length = _rounded_up(max(span.start + span.count for span in spans), _KEY_MULTIPLE)
        starts, counts = torch.tensor([(span.start, span.count) for span in spans]).T.unsqueeze(-1)
        columns = torch.arange(max(span.count for span in spans))
        is_real = columns < counts
        self.is_padded = not is_real.all()
        # A padding query repeats its row's last one, and its output is dropped.
        offsets = torch.minimum(columns, counts - 1)
        self.query_positions = (starts + offsets).to(device)  # (rows, queries)
        self.query_index = (counts.cumsum(0) - counts + offsets).flatten().to(device)
        self.real_index = is_real.flatten().nonzero().squeeze(1).to(device)
        self.token_slots = torch.arange(first_slot, self.slots.stop).repeat_interleave(counts[:, 0]).to(device)
        self.token_positions = (starts + offsets)[is_real].to(device)
        self.reach = self.query_positions
        if any(span.reach is not None for span in spans):
            reach = [
                torch.arange(one.start, one.start + one.count) if one.reach is None else one.reach for one in spans
            ]
            self.reach = torch.cat(reach).to(device)[self.query_index].view_as(self.query_positions)
        self._masks: dict[tuple[LayerKind, int], torch.Tensor] = {}
        self._query_bounds = F.pad(counts[:, 0].cumsum(0), (1, 0)).to(device, torch.int32)
        self._key_counts = (starts + counts)[:, 0].to(device, torch.int32)

    def attend(self, query: torch.Tensor, storage: torch.Tensor, scale: float | None, kind: LayerKind) -> torch.Tensor:
        """(tokens, heads, head size) -> the same"""
        if kind == LayerKind() and _has_flash_attention(query.device, query.dtype, query.shape[-1]):
            return self._attend_unpadded(query, storage, scale)
        return self._attend_padded(query, storage, scale, kind)

    def _attend_unpadded(self, query: torch.Tensor, storage: torch.Tensor, scale: float | None) -> torch.Tensor:
        """Flash attention is told each row's length, so it needs neither padding nor a mask."""
        keys, values = storage[:, self.slots].transpose(2, 3).flatten(1, 2)  # (slots * tokens, heads, head size)
        slot_bounds = torch.arange(0, len(keys) + 1, storage.shape[3], dtype=torch.int32, device=keys.device)
        return varlen_attn(  # type: ignore[return-value]
            query,
            keys,
            values,
            self._query_bounds,
            slot_bounds,
            max_q=self.query_positions.shape[1],
            max_k=self.key_length,
            scale=scale,
            window_size=_CAUSAL_WINDOW,
            enable_gqa=True,
            seqused_k=self._key_counts,
        )

    def _attend_padded(
        self, query: torch.Tensor, storage: torch.Tensor, scale: float | None, kind: LayerKind
    ) -> torch.Tensor:
        keys, values = storage[:, self.slots, :, : self.key_length]
        rows, key_heads, _, head_size = keys.shape
        groups = query.shape[1] // key_heads
        if self.is_padded:
            query = query[self.query_index]
        # Heads that share their keys become more queries of one head, so the keys are not repeated.
        query = query.reshape(rows, -1, key_heads, groups, head_size).transpose(1, 2).flatten(2, 3)
        mask = self._mask(query, groups, kind)
        is_unfused = query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] >= _FEWEST_UNFUSED_QUERIES
        if is_unfused and mask.numel() * key_heads <= _MOST_UNFUSED_SCORES:
            output = unfused_attention(query, keys, values, mask, scale=scale)
        else:
            output = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        output = output.unflatten(2, (-1, groups)).transpose(1, 2).reshape(-1, key_heads * groups, head_size)
        return output[self.real_index] if self.is_padded else output

    def _mask(self, query: torch.Tensor, groups: int, kind: LayerKind) -> torch.Tensor:
        if (kind, groups) not in self._masks:
            positions, reach = (one.repeat_interleave(groups, dim=1) for one in (self.query_positions, self.reach))
            is_hidden = hidden_keys(kind, positions, reach, self.key_length)
            self._masks[kind, groups] = query.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        return self._masks[kind, groups]


class CachedAttention:
    """One step's `Attend`: stores the new keys and values, then lets each request attend to its own slot."""

    def __init__(
        self,
        cache: KeyValueCache,
        blocks: Sequence[Sequence[Span]],
        device: torch.device,
        kinds: Sequence[LayerKind],
        recur: CachedRecurrence | None = None,
    ) -> None:
        self._cache, self._kinds, self.recur = cache, kinds, recur
        self._blocks: list[_Block] = []
        for spans in filter(None, blocks):
            self._blocks.append(_Block(self._blocks[-1].slots.stop if self._blocks else 0, spans, device))
        self._slots = torch.cat([block.token_slots for block in self._blocks])
        self._positions = torch.cat([block.token_positions for block in self._blocks])
        self._key_length = max(block.key_length for block in self._blocks)
        self._latest: dict[LayerKind, tuple[torch.Tensor, torch.Tensor]] = {}  # The last keys stored, and where.

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, _: float
    ) -> torch.Tensor:
        kind = self._kinds[layer]
        # Gemma 4's later layers pass an earlier layer's keys and values again, and so share its storage.
        if kind not in self._latest or self._latest[kind][0] is not key:
            storage = self._cache.layer(layer, value, self._blocks[-1].slots.stop, self._key_length)
            # Under autocast, rotary embeddings leave the keys and queries in a wider type than the values.
            storage[:, self._slots, :, self._positions] = torch.cat([key.to(value.dtype), value]).permute(2, 0, 1, 3)
            self._latest[kind] = key, storage
        storage = self._latest[kind][1]
        queries = query[0].to(value.dtype).transpose(0, 1).split([block.num_tokens for block in self._blocks])
        outputs = [block.attend(part, storage, scale, kind) for block, part in zip(self._blocks, queries, strict=True)]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).unsqueeze(0)
