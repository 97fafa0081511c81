"""The states of the recurrent layers: one slot for each running request, as in the KV cache."""

import dataclasses
from collections.abc import Sequence

import torch
from torch.nn import functional as F

from ...runtime.devices import upload
from ...runtime.recurrence import RunRecurrent, State

# One request's states after some number of tokens, by layer.
type Checkpoint = dict[int, State]


class StateCache:
    def __init__(self) -> None:
        self._layers: dict[int, State] = {}
        self._slots = 0

    def resize(self, slots: int, in_use: int) -> None:
        self._slots = slots
        for state in self._layers.values():
            for name, old in state.items():
                state[name] = F.pad(old[:in_use], (0, 0) * (old.ndim - 1) + (0, slots - in_use))

    def restore(self, slot: int, checkpoint: Checkpoint | None) -> None:
        """Start a request in this slot. Without a checkpoint it starts from zeros."""
        for tensor in self._tensors():
            tensor[slot] = 0
        for layer, state in (checkpoint or {}).items():
            self.write(layer, slice(slot, slot + 1), state)

    def save(self, slot: int) -> Checkpoint:
        return {layer: self.copy(layer, slot) for layer in self._layers}

    def move(self, source: int, target: int) -> None:
        for tensor in self._tensors():
            tensor[target] = tensor[source]

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for state in self._layers.values() for tensor in state.values()]

    def copy(self, layer: int, slot: int) -> State:
        return {name: tensor[slot, None].clone() for name, tensor in self._layers[layer].items()}

    def read(self, layer: int, slots: slice | torch.Tensor) -> State:
        return {name: tensor[slots] for name, tensor in self._layers.get(layer, {}).items()}

    def write(self, layer: int, slots: slice | torch.Tensor, state: State) -> None:
        stored = self._layers.setdefault(layer, {})
        for name, tensor in state.items():
            if name not in stored:
                stored[name] = tensor.new_zeros(self._slots, *tensor.shape[1:])
            stored[name][slots] = tensor


@dataclasses.dataclass
class Piece:
    """Tokens of one request that a recurrent layer reads in one call."""

    slot: int
    tokens: range  # Their places in the step's sequence.
    checkpoint: Checkpoint | None = None  # If given, it is filled with the states after them.


class CachedRecurrence:
    """One step's way through a recurrent layer. Pieces of one length run together, since padding would alter states."""

    def __init__(self, cache: StateCache, pieces: Sequence[Sequence[Piece]], device: torch.device) -> None:
        self._cache = cache
        groups: dict[tuple[int, int], list[Piece]] = {}
        for its_pieces in pieces:
            for order, piece in enumerate(its_pieces):
                groups.setdefault((order, len(piece.tokens)), []).append(piece)
        self._groups = [groups[key] for key in sorted(groups)]
        self._indexes = [upload([list(one.tokens) for one in group], device) for group in self._groups]
        self._slots = [_slots_of(group, device) for group in self._groups]

    def __call__(self, layer: int, run: RunRecurrent, hidden_states: torch.Tensor) -> torch.Tensor:
        outputs = torch.empty_like(hidden_states)
        for group, index, slots in zip(self._groups, self._indexes, self._slots, strict=True):
            output, state = run(hidden_states[0, index], self._cache.read(layer, slots))
            outputs[0, index] = output.to(outputs.dtype)
            self._cache.write(layer, slots, state)
            for piece in (piece for piece in group if piece.checkpoint is not None):
                piece.checkpoint[layer] = self._cache.copy(layer, piece.slot)  # type: ignore[index]
        return outputs


def _slots_of(group: list[Piece], device: torch.device) -> slice | torch.Tensor:
    """A slice where it can be, which reads the states without a copy."""
    first, last = group[0].slot, group[-1].slot
    return slice(first, last + 1) if last - first == len(group) - 1 else upload([one.slot for one in group], device)
