"""Dealing each step's rows out to the ranks, so that none waits for another."""

import itertools
from collections.abc import Iterator, Sequence

from torch.utils.data import Sampler

from .curriculum import EpochSampler


class BalancedSampler(Sampler[int]):
    """The same rows in each step as `order` gives, in batches of similar token counts that keep groups whole."""

    def __init__(self, order: EpochSampler, lengths: Sequence[int], batch_size: int, step_size: int) -> None:
        self.order = order
        self.lengths = lengths
        self.batch_size = batch_size
        self.step_size = step_size

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[int]:
        rows = iter(self.order)
        while step := list(itertools.islice(rows, self.step_size)):
            yield from step if len(step) % self.batch_size or len(step) == self.batch_size else self._balanced(step)

    def _balanced(self, step: list[int]) -> Iterator[int]:
        def key(row: int) -> object:
            return row if self.order.group_keys[row] is None else (self.order.group_keys[row],)

        groups = [list(group) for _, group in itertools.groupby(step, key)]
        batches: list[list[int]] = [[] for _ in range(len(step) // self.batch_size)]
        for group in sorted(groups, key=lambda group: (len(group), self._tokens(group)), reverse=True):
            while group:
                with_room = [batch for batch in batches if len(batch) < self.batch_size]
                fitting = [batch for batch in with_room if len(batch) + len(group) <= self.batch_size]
                batch = min(fitting or with_room, key=self._tokens)
                room = self.batch_size - len(batch)
                batch += group[:room]
                group = group[room:]
        # Accelerate deals neighbouring batches to different ranks, so those should be the most alike.
        return itertools.chain.from_iterable(sorted(batches, key=self._tokens))

    def _tokens(self, rows: list[int]) -> int:
        return sum(self.lengths[row] for row in rows)
