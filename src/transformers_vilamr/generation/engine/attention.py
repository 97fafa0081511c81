"""Attention over the KV cache in a step that prefills: each request feeds any number of tokens."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from ...runtime.attention import hidden_keys
from ...runtime.cpu_attention import unfused_attention
from ...runtime.devices import upload
from ...runtime.families import LayerKind
from .cache import KeyValueCache, has_flash_attention, rounded_up
from .states import CachedRecurrence

# A CPU compiles a kernel for each length, and CUDA would copy, in every layer, a mask whose rows are not aligned.
KEY_MULTIPLE = 32
# Unfused attention pays only with this many queries, and while its scores fit in the CPU's cache.
_FEWEST_UNFUSED_QUERIES, _MOST_UNFUSED_SCORES = 12, 4_000_000
# Requests that feed up to this many tokens are padded to attend in one call.
_LONGEST_PADDED = 64
# A longer one that needs a mask attends this many queries at a time, which keeps the masks' memory linear.
_QUERIES_A_CHUNK = 256


def attend_unpadded(
    query: torch.Tensor,
    storage: torch.Tensor,
    query_bounds: torch.Tensor,
    key_counts: torch.Tensor,
    most_queries: int,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    """Flash attention is told each slot's length, so it needs neither padding nor a mask."""
    keys, values = storage.transpose(2, 3).flatten(1, 2)  # (slots * tokens, heads, head size)
    slot_bounds = torch.arange(0, len(keys) + 1, storage.shape[3], dtype=torch.int32, device=keys.device)
    return varlen_attn(  # type: ignore[return-value]
        query,
        keys,
        values,
        query_bounds,
        slot_bounds,
        max_q=most_queries,
        max_k=storage.shape[3],
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0),
        enable_gqa=True,
        seqused_k=key_counts,
    )


def attend_masked(query: torch.Tensor, storage: torch.Tensor, bias: torch.Tensor, scale: float | None) -> torch.Tensor:
    """(slots, key heads, queries, head size) -> the same. Heads that share their keys come as more queries of one."""
    keys, values = storage
    is_unfused = query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] >= _FEWEST_UNFUSED_QUERIES
    if is_unfused and query.shape[:3].numel() * keys.shape[2] <= _MOST_UNFUSED_SCORES:
        return unfused_attention(query, keys, values, bias, scale=scale)
    return F.scaled_dot_product_attention(query, keys, values, bias, scale=scale)


def as_bias(is_hidden: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)


@dataclasses.dataclass
class Span:
    """The tokens that one request feeds in a step."""

    start: int
    count: int
    reach: torch.Tensor | None = None  # See `ChatEncoder.reach`. It matters only to bidirectional layers.

    def chunks(self) -> Iterator[Span]:
        for offset in range(0, self.count, _QUERIES_A_CHUNK):
            reach = None if self.reach is None else self.reach[offset : offset + _QUERIES_A_CHUNK]
            yield Span(self.start + offset, min(_QUERIES_A_CHUNK, self.count - offset), reach)


class _Block:
    """Requests in neighbouring slots, whose queries are padded to one length and attend in one call."""

    def __init__(self, first_slot: int, spans: Sequence[Span], device: torch.device) -> None:
        self._slots = slice(first_slot, first_slot + len(spans))
        starts, counts = torch.tensor([(span.start, span.count) for span in spans]).T.unsqueeze(-1)
        columns = torch.arange(max(span.count for span in spans))
        # A padding query repeats its request's last one, and its output is dropped.
        offsets = torch.minimum(columns, counts - 1)
        query_index, real_index = counts.cumsum(0) - counts + offsets, (columns < counts).flatten().nonzero()[:, 0]
        reach = [torch.arange(one.start, one.start + one.count) if one.reach is None else one.reach for one in spans]
        self._is_padded = len(real_index) < query_index.numel()
        self._key_length = rounded_up(max(int(its_reach[-1]) for its_reach in reach) + 1, KEY_MULTIPLE)
        self._positions, self._reach, self._query_index, self._real_index = (
            upload(values, device)
            for values in (starts + offsets, torch.cat(reach)[query_index], query_index.flatten(), real_index)
        )
        self._biases: dict[tuple[LayerKind, int], torch.Tensor] = {}

    def attend(self, query: torch.Tensor, storage: torch.Tensor, scale: float | None, kind: LayerKind) -> torch.Tensor:
        """(tokens, heads, head size) -> the same"""
        storage = storage[:, self._slots, :, : self._key_length]
        _, rows, key_heads, _, head_size = storage.shape
        groups = query.shape[1] // key_heads
        query = query[self._query_index] if self._is_padded else query
        query = query.reshape(rows, -1, key_heads, groups, head_size).transpose(1, 2).flatten(2, 3)
        if (bias := self._biases.get((kind, groups))) is None:
            positions, reach = (
                one[..., None].expand(-1, -1, groups).flatten(1) for one in (self._positions, self._reach)
            )
            bias = as_bias(hidden_keys(kind, positions, reach, self._key_length), query)
            if self._positions.shape[1] <= _LONGEST_PADDED:  # All of a long prompt's masks would take its square.
                self._biases[kind, groups] = bias
        output = attend_masked(query, storage, bias, scale).unflatten(2, (-1, groups)).transpose(1, 2)
        output = output.reshape(-1, key_heads * groups, head_size)
        return output[self._real_index] if self._is_padded else output


class _LongPrompt:
    def __init__(self, slot: int, span: Span, device: torch.device) -> None:
        self._slot, self._span, self._device = slot, span, device

    @functools.cached_property
    def _chunks(self) -> list[_Block]:
        return [_Block(self._slot, [chunk], self._device) for chunk in self._span.chunks()]

    def attend(self, query: torch.Tensor, storage: torch.Tensor, scale: float | None, kind: LayerKind) -> torch.Tensor:
        count = self._span.count
        is_causal = self._span.start == 0 and not kind.is_bidirectional_in_images and count <= (kind.window or count)
        # In bfloat16, a CPU is faster with the chunks' unfused attention.
        if is_causal and not (query.is_cpu and query.dtype == torch.bfloat16):
            # Without flash attention, CUDA's only kernel for shared keys holds all the scores. So they are repeated.
            groups = query.shape[1] // storage.shape[2]
            keys, values = storage[:, self._slot, None, :, :count].repeat_interleave(groups, dim=2)
            output = F.scaled_dot_product_attention(
                query.transpose(0, 1)[None], keys, values, is_causal=True, scale=scale
            )
            return output[0].transpose(0, 1)
        parts = zip(self._chunks, query.split(_QUERIES_A_CHUNK), strict=True)
        return torch.cat([chunk.attend(queries, storage, scale, kind) for chunk, queries in parts])


class CachedAttention:
    """One step's `Attend`: stores the new keys and values, then lets each request attend to its own slot."""

    def __init__(
        self,
        cache: KeyValueCache,
        spans: Sequence[Span],
        device: torch.device,
        kinds: Sequence[LayerKind],
        recur: CachedRecurrence | None = None,
    ) -> None:
        self._cache, self._spans, self._device, self._kinds, self.recur = cache, spans, device, kinds, recur
        starts, counts = torch.tensor([(span.start, span.count) for span in spans]).T
        bounds, slots = F.pad(counts.cumsum(0), (1, 0)), torch.arange(len(spans)).repeat_interleave(counts)
        self._slots, self.needed = upload(slots, device), upload(bounds[1:] - 1, device)
        self._positions = upload(torch.arange(len(slots)) + (starts - bounds[:-1])[slots], device)
        self._bounds = upload(bounds.int(), device), upload((starts + counts).int(), device)
        self._latest: dict[LayerKind, tuple[torch.Tensor, int]] = {}  # The last keys that were stored, and their layer.

    @functools.cached_property
    def _parts(self) -> dict[_Block | _LongPrompt, int]:
        """With the number of tokens in each."""
        parts: dict[_Block | _LongPrompt, int] = {}
        by_length = itertools.groupby(
            enumerate(self._spans), lambda one: (one[1].count > 1) + (one[1].count > _LONGEST_PADDED)
        )
        for _, neighbours in by_length:
            slots, spans = zip(*neighbours, strict=True)
            if spans[0].count <= _LONGEST_PADDED:
                parts[_Block(slots[0], spans, self._device)] = sum(span.count for span in spans)
            else:
                parts |= {
                    _LongPrompt(slot, span, self._device): span.count for slot, span in zip(slots, spans, strict=True)
                }
        return parts

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, _: float
    ) -> torch.Tensor:
        kind = self._kinds[layer]
        if kind in self._latest and self._latest[kind][0] is key:
            self._cache.sources[layer] = self._latest[kind][1]
        else:
            # Under autocast, rotary embeddings leave the keys and queries in a wider type than the values.
            new = torch.cat([key.to(value.dtype), value]).permute(2, 0, 1, 3)
            self._cache.layer(layer, value)[:, self._slots, :, self._positions] = new
            self._latest[kind] = key, layer
        storage = self._cache.layers[self._latest[kind][1]][:, : len(self._spans)]
        attention = self if query.shape[2] == key.shape[2] else self._of_last_tokens
        return attention._attend(query[0].to(value.dtype).transpose(0, 1), storage, scale, kind)

    @functools.cached_property
    def _of_last_tokens(self) -> CachedAttention:
        """For the layers that store nothing, and so run only on the tokens whose logits are needed."""
        last_tokens = [Span(span.start + span.count - 1, 1) for span in self._spans]
        return CachedAttention(self._cache, last_tokens, self._device, self._kinds)

    def _attend(self, query: torch.Tensor, storage: torch.Tensor, scale: float | None, kind: LayerKind) -> torch.Tensor:
        if not kind.is_bidirectional_in_images and has_flash_attention(query.device, query.dtype, query.shape[-1]):
            longest = max(span.count for span in self._spans)
            return attend_unpadded(query, storage, *self._bounds, longest, kind.window, scale)[None]
        parts = zip(self._parts, query.split(list(self._parts.values())), strict=True)
        outputs = [part.attend(queries, storage, scale, kind) for part, queries in parts]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]
