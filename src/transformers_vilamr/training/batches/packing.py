"""A batch as one sequence without padding, in which chats about the same image share their common start."""

import dataclasses
from collections.abc import Sequence

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...chat.encoder import EncodedChat, MediaSpan, common_prefix_length
from ...runtime.cpu_attention import unfused_attention

# Unfused attention keeps its weights for the backward pass, and those grow with the square of the length.
_LONGEST_UNFUSED = 1024


@dataclasses.dataclass
class Pack:
    places: list[torch.Tensor]  # For each chat, where each of its tokens is in the pack.
    media: list[MediaSpan]  # The images that the pack holds, in order.
    length: int
    attention: PackedAttention

    def fill(self, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        """Join values that the rows have for each token, along the last dimension."""
        packed = rows[0].new_empty(*rows[0].shape[:-1], self.length)
        for places, row in zip(self.places, rows, strict=True):
            packed[..., places] = row
        return packed


def pack(chats: Sequence[EncodedChat]) -> Pack:
    """The pack is a prefix tree. Each chat adds only what follows its longest common start with an earlier one."""
    identities = [chat.identity() for chat in chats]
    # Text alone is too short to be worth sharing.
    groups: dict[object, list[int]] = {}
    for index, (chat, identity) in enumerate(zip(chats, identities, strict=True)):
        groups.setdefault(tuple(identity[: chat.media[0].end]) if chat.media else index, []).append(index)

    places: dict[int, torch.Tensor] = {}
    roots, branches, media, end = [], [], [], 0
    for members in groups.values():
        members.sort(key=identities.__getitem__)  # This puts each chat after the one that shares most with it.
        for previous, index in zip([members[0], *members], members, strict=False):
            shared = common_prefix_length(identities[previous], identities[index]) if previous != index else 0
            own = torch.arange(end, end := end + len(identities[index]) - shared)
            places[index] = torch.cat([places[previous][:shared], own]) if shared else own
            media += [span for span in chats[index].media if span.start >= shared]
            if not shared:
                roots.append(own)
            elif len(own):
                branches.append((own, places[index]))
    return Pack([places[index] for index in range(len(chats))], media, end, PackedAttention(roots, branches))


class PackedAttention:
    """
    The pack's `Attend`. One mask over the pack would cost the square of its length, so this gathers two small padded
    batches instead: the roots, which attend causally, and the branches, which also see the start that they share.
    """

    def __init__(self, roots: list[torch.Tensor], branches: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self.root_index = pad_sequence(roots, batch_first=True, padding_value=-1)
        padded_places = [self.root_index.flatten()]
        self.branch_index = self.branch_key_index = self.branch_mask = None
        if branches:
            self.branch_index = pad_sequence([own for own, _ in branches], batch_first=True, padding_value=-1)
            self.branch_key_index = pad_sequence([whole for _, whole in branches], batch_first=True, padding_value=-1)
            root_lengths = torch.tensor([len(whole) - len(own) for own, whole in branches]).view(-1, 1, 1, 1)
            queries, keys = torch.arange(self.branch_index.shape[1]), torch.arange(self.branch_key_index.shape[1])
            self.branch_mask = keys <= root_lengths + queries.unsqueeze(1)
            padded_places.append(self.branch_index.flatten())
        places = torch.cat(padded_places)
        # Takes the padded outputs back to the pack's order. The padding, at -1, sorts first and is dropped.
        self.output_index = places.argsort()[(places < 0).sum() :]

    def to(self, device: torch.device) -> PackedAttention:
        for name, value in vars(self).items():
            if value is not None:
                # Padding points at the first token. It comes last in its row, so no real query sees it.
                setattr(self, name, (value if value.dtype == torch.bool else value.clamp(min=0)).to(device))
        return self

    def __call__(
        self, _: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, dropout: float
    ) -> torch.Tensor:
        groups = query.shape[1] // key.shape[1]
        query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))

        def gather(states: torch.Tensor, index: torch.Tensor, repeats: int = 1) -> torch.Tensor:
            """(tokens, heads, head size) -> (rows, heads * repeats, tokens, head size)"""
            rows = states.index_select(0, index.flatten()).unflatten(0, index.shape)
            return (rows.repeat_interleave(repeats, dim=2) if repeats > 1 else rows).transpose(1, 2)

        def attend(queries: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
            inputs = gather(query, queries), gather(key, keys, groups), gather(value, keys, groups)
            if query.is_cpu and query.dtype == torch.bfloat16 and keys.shape[1] <= _LONGEST_UNFUSED:
                output = unfused_attention(*inputs, _as_bias(mask, query, keys.shape[1]), dropout, scale=scale)
            else:
                output = F.scaled_dot_product_attention(*inputs, mask, dropout, is_causal=mask is None, scale=scale)
            return output.transpose(1, 2).flatten(0, 1)

        outputs = attend(self.root_index, self.root_index, None)
        if self.branch_index is not None and self.branch_key_index is not None:
            outputs = torch.cat([outputs, attend(self.branch_index, self.branch_key_index, self.branch_mask)])
        return outputs.index_select(0, self.output_index).unsqueeze(0)


def _as_bias(mask: torch.Tensor | None, like: torch.Tensor, length: int) -> torch.Tensor:
    """No mask means causal."""
    mask = torch.ones(length, length, dtype=torch.bool).tril() if mask is None else mask
    return like.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
