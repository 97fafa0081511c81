"""A batch as one sequence without padding, in which chats about the same image share their common start."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence

import torch

from ...chat.encoder import EncodedChat, MediaSpan
from ...chat.template import common_prefix_length


@dataclasses.dataclass
class Pack:
    places: list[torch.Tensor]  # For each chat, where each of its tokens is in the pack.
    shared: list[int]  # For each chat, how many of its first tokens an earlier chat has put there.
    media: list[MediaSpan]  # The images that the pack holds, in order.
    length: int

    def fill(self, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        """Join values that the chats have for each token, along the last dimension."""
        packed = rows[0].new_empty(*rows[0].shape[:-1], self.length)
        for places, row in zip(self.places, rows, strict=True):
            packed[..., places] = row
        return packed


def pack(chats: Sequence[EncodedChat], branch_points: Sequence[Sequence[int]] | None = None) -> Pack:
    """
    The pack is a prefix tree. Each chat adds only what follows its longest common start with an earlier one.

    Args:
        branch_points: For each chat, in order, the only lengths at which it may part from another. By default, any.
    """
    identities = [chat.identity() for chat in chats]
    # Text alone is too short to be worth sharing.
    groups: dict[object, list[int]] = {}
    for index, (chat, identity) in enumerate(zip(chats, identities, strict=True)):
        groups.setdefault(tuple(identity[: chat.media[0].end]) if chat.media else index, []).append(index)

    packed = Pack([torch.empty(0, dtype=torch.long)] * len(chats), [0] * len(chats), [], 0)
    for members in groups.values():
        members.sort(key=identities.__getitem__)  # This puts each chat after the one that shares most with it.
        for previous, index in itertools.pairwise([members[0], *members]):
            shared = common_prefix_length(identities[previous], identities[index]) if previous != index else 0
            if branch_points and shared < len(identities[index]):
                shared = [0, *branch_points[index]][bisect.bisect(branch_points[index], shared)]
            own = torch.arange(packed.length, packed.length + len(identities[index]) - shared)
            packed.places[index], packed.shared[index] = torch.cat([packed.places[previous][:shared], own]), shared
            packed.media += [span for span in chats[index].media if span.start >= shared]
            packed.length += len(own)
    return packed
