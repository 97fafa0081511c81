"""How a decoder's layers mix the tokens of a pack, so that each chat gets what it would alone."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...runtime.attention import hidden_keys
from ...runtime.cpu_attention import unfused_attention
from ...runtime.families import LayerKind
from ...runtime.recurrence import RunRecurrent, State
from .packing import Pack

# Unfused attention keeps its weights for the backward pass, and those grow with the square of the length.
_LONGEST_UNFUSED = 1024
# CUDA would copy, in every layer, a mask whose rows are not aligned.
_MASK_ALIGNMENT = 16


def _padded(places: Sequence[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(list(places), batch_first=True, padding_value=-1)


def _order_of(indexes: Sequence[torch.Tensor]) -> torch.Tensor:
    """Takes padded outputs back to the pack's order. The padding, at -1, sorts first and is dropped."""
    places = torch.cat([index.flatten() for index in indexes])
    return places.argsort()[(places < 0).sum() :]


class _Block:
    """Chats whose own tokens attend in one call. Padding comes last in its row, so no real query sees it."""

    def __init__(self, packed: Pack, chats: list[int], reach: torch.Tensor | None) -> None:
        self.queries = _padded([packed.places[chat][packed.shared[chat] :] for chat in chats])
        self.keys = _padded([packed.places[chat] for chat in chats])
        starts = torch.tensor([[packed.shared[chat]] for chat in chats])
        self.starts_at_zero = not starts.any()
        self.positions = starts + torch.arange(self.queries.shape[1])
        self.reach = self.positions if reach is None else reach[self.queries].maximum(self.positions)
        self._biases: dict[LayerKind, torch.Tensor] = {}
        self._grouped_biases: dict[tuple[LayerKind, int], torch.Tensor] = {}

    def is_causal(self, kind: LayerKind) -> bool:
        is_windowed = kind.window is not None and kind.window < self.keys.shape[1]
        return self.starts_at_zero and not is_windowed and not kind.is_bidirectional_in_images

    def bias(self, kind: LayerKind, like: torch.Tensor) -> torch.Tensor:
        if kind not in self._biases:
            # A padding query past its row's keys sees the last of them, since seeing none would give NaN.
            positions = self.positions.clamp(max=self.keys.shape[1] - 1)
            hidden = hidden_keys(kind, positions, self.reach, self.keys.shape[1])
            self._biases[kind] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._biases[kind]

    def grouped_bias(self, kind: LayerKind, like: torch.Tensor, groups: int) -> torch.Tensor:
        """With each query's row `groups` times."""
        if (kind, groups) not in self._grouped_biases:
            bias, keys = self.bias(kind, like), self.keys.shape[1]
            aligned = F.pad(bias, (0, -keys % _MASK_ALIGNMENT))
            self._grouped_biases[kind, groups] = aligned.repeat(1, 1, groups, 1)[..., :keys]
        return self._grouped_biases[kind, groups]


def _attend_on_accelerator(
    block: _Block,
    kind: LayerKind,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    dropout: float,
) -> torch.Tensor:
    """Heads share their keys and values, since repeated ones would be kept for each layer's backward pass."""
    groups = query.shape[1] // key.shape[1]
    if not block.is_causal(kind):
        # No fused kernel takes both a mask and shared keys, so the heads of a group become more queries of one head.
        grouped = query.unflatten(1, (-1, groups)).flatten(2, 3)
        bias = block.grouped_bias(kind, query, groups)
        output = F.scaled_dot_product_attention(grouped, key, value, bias, dropout, scale=scale)
        return output.unflatten(2, (groups, -1)).flatten(1, 2)
    # Without flash attention, CUDA's only kernel for shared keys holds all the scores.
    if query.is_cuda and not can_use_flash_attention(SDPAParams(query, key, value, None, dropout, True, True)):
        key, value = (states.repeat_interleave(groups, dim=1) for states in (key, value))
    is_shared = key.shape[1] < query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, None, dropout, True, scale=scale, enable_gqa=is_shared)


class _Segments(NamedTuple):
    """Runs of the pack's tokens that a recurrent layer reads in one call."""

    places: torch.Tensor  # (segments, tokens)
    parents: list[int]  # For each, the place of the token before it in its chat, or -1.
    ends: list[int]  # For each, the place of its last token.


class PackedAttention:
    """
    The pack's `Attend`. One mask over the pack would cost the square of its length, so this gathers two small padded
    batches instead: the chats that start a tree, and the branches, which also see the start that they share.
    """

    def __init__(self, packed: Pack, kinds: Sequence[LayerKind], reach: torch.Tensor | None = None) -> None:
        """`reach` has, for each of the pack's tokens, the last position that it sees in a bidirectional layer."""
        self.kinds = kinds
        self.needed: torch.Tensor | None = None
        adding = [chat for chat, places in enumerate(packed.places) if len(places) > packed.shared[chat]]
        by_role = ([chat for chat in adding if bool(packed.shared[chat]) == shares] for shares in (False, True))
        self.blocks = [_Block(packed, chats, reach) for chats in by_role if chats]
        self.order = _order_of([block.queries for block in self.blocks])
        self.segments = _cut_into_segments(packed, adding) if any(kind.recurrent_module for kind in kinds) else []
        self.segment_order = _order_of([segments.places for segments in self.segments] or [self.order])

    def to(self, device: torch.device) -> Self:
        for owner in (self, *self.blocks):
            tensors = {name: value for name, value in vars(owner).items() if isinstance(value, torch.Tensor)}
            vars(owner).update({name: tensor.clamp(min=0).to(device) for name, tensor in tensors.items()})
        self.segments = [one._replace(places=one.places.clamp(min=0).to(device)) for one in self.segments]
        return self

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        dropout: float,
    ) -> torch.Tensor:
        if self.needed is not None and query.shape[2] < key.shape[2]:
            # Attention is a small part of a layer, so the other queries are simply zero.
            query = query.new_zeros(*query.shape[:2], *key.shape[2:]).index_copy(2, self.needed, query)
            return self(layer, query, key, value, scale, dropout).index_select(1, self.needed)
        repeats, kind = query.shape[1] // key.shape[1] if query.is_cpu else 1, self.kinds[layer]
        query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))

        def gather(states: torch.Tensor, index: torch.Tensor, repeats: int = 1) -> torch.Tensor:
            """(tokens, heads, head size) -> (chats, heads * repeats, tokens, head size)"""
            rows = states.index_select(0, index.flatten()).unflatten(0, index.shape)
            return (rows.repeat_interleave(repeats, dim=2) if repeats > 1 else rows).transpose(1, 2)

        def attend(block: _Block) -> torch.Tensor:
            inputs = gather(query, block.queries), gather(key, block.keys, repeats), gather(value, block.keys, repeats)
            if not query.is_cpu:
                output = _attend_on_accelerator(block, kind, *inputs, scale, dropout)
            elif query.dtype == torch.bfloat16 and block.keys.shape[1] <= _LONGEST_UNFUSED:
                output = unfused_attention(*inputs, block.bias(kind, query), dropout, scale=scale)
            else:
                bias = None if block.is_causal(kind) else block.bias(kind, query)
                output = F.scaled_dot_product_attention(*inputs, bias, dropout, is_causal=bias is None, scale=scale)
            return output.transpose(1, 2).flatten(0, 1)

        outputs = [attend(block) for block in self.blocks]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.order).unsqueeze(0)

    def recur(self, layer: int, run: RunRecurrent, hidden_states: torch.Tensor) -> torch.Tensor:
        outputs, after = [], dict[int, State]()  # The state after each segment, by the place of its last token.
        for index, parents, ends in self.segments:
            before = [after[parent] for parent in parents if parent >= 0]
            state = {name: torch.cat([one[name] for one in before]) for name in (before[0] if before else ())}
            output, state = run(hidden_states[0].index_select(0, index.flatten()).unflatten(0, index.shape), state)
            after |= {end: {name: rows[row, None] for name, rows in state.items()} for row, end in enumerate(ends)}
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.segment_order).unsqueeze(0)


def _cut_into_segments(packed: Pack, chats: list[int]) -> list[_Segments]:
    """Parents come first. Padding would alter a state, so only the segments that nothing follows are padded."""
    parent_of = {
        chat: int(packed.places[chat][packed.shared[chat] - 1]) if packed.shared[chat] else -1 for chat in chats
    }
    forks, depths = set(parent_of.values()), {-1: 0}
    groups: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
    for chat in sorted(chats, key=lambda chat: int(packed.places[chat][-1])):
        parent, first, last = parent_of[chat], *packed.places[chat][[packed.shared[chat], -1]].tolist()
        ends = sorted({fork for fork in forks if first <= fork < last} | {last})
        for before, end in itertools.pairwise([first - 1, *ends]):
            depths[end] = depths[parent] + 1
            groups.setdefault((depths[end], end - before if end in forks else 0), []).append((parent, before + 1, end))
            parent = end
    segments = []
    for key in sorted(groups):
        parents, starts, ends = map(list, zip(*groups[key], strict=True))
        index = _padded([torch.arange(start, end + 1) for start, end in zip(starts, ends, strict=True)])
        # A layer takes a single token for a decoding step, whose kernels have no backward pass.
        segments.append(_Segments(F.pad(index, (0, 1), value=-1) if index.shape[1] == 1 else index, parents, ends))
    return segments
