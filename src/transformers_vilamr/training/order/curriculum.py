"""The order of the rows: rounds that move from understanding to reasoning, or ordinary epochs."""

import itertools
import math
import random
from collections.abc import Hashable, Iterator, Sequence

from torch.utils.data import Sampler

from ...data.record import POOLS, REASONING, UNDERSTANDING
from ...errors import InputError, counted, row_name

DEFAULT_RATIOS = (0.4, 0.6, 0.8)

Group = list[int]


def check_ratios(ratios: Sequence[float]) -> None:
    is_list = isinstance(ratios, list | tuple) and len(ratios) > 0
    if not is_list or not all(isinstance(ratio, int | float) and 0 <= ratio <= 1 for ratio in ratios):
        raise InputError(f"`reasoning_ratios` must list a share from 0 to 1 for each round, but is {ratios!r}.")


class EpochSampler(Sampler[int]):
    """
    Every row once, shuffled, with rows about the same images drawn together.

    Args:
        group_keys: For each row, a value that is equal for rows with the same images, or None.
        max_group_size: The most rows that are drawn together.
        seed: With `epoch`, it decides the order.
    """

    def __init__(self, group_keys: Sequence[Hashable], max_group_size: int = 1, seed: int = 0) -> None:
        self.group_keys = group_keys
        self.max_group_size = max_group_size
        self.seed = seed
        self.epoch = 0

    def __len__(self) -> int:
        return len(self.group_keys)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._shuffled_groups(range(len(self)), self._generator()))

    def _generator(self) -> random.Random:
        return random.Random(f"{self.seed} {self.epoch}")

    def _shuffled_groups(self, rows: Sequence[int], generator: random.Random) -> list[Group]:
        groups: list[Group] = []
        open_groups: dict[Hashable, Group] = {}
        for row in generator.sample(rows, len(rows)):
            key = self.group_keys[row]
            if key is None or key not in open_groups or len(open_groups[key]) == self.max_group_size:
                groups.append([])
                open_groups[key] = groups[-1]
            open_groups[key].append(row)
        generator.shuffle(groups)  # Or else large groups would tend to come first.
        return groups


class CurriculumSampler(EpochSampler):
    """
    The row indexes of all rounds, as one flat epoch. No row repeats before its pool is used up.

    Args:
        pools: `"understanding"` or `"reasoning"` for each row.
        reasoning_ratios: The share of reasoning rows in each round.
        round_size: Rows in a round. Defaults to the reasoning pool divided by the largest ratio, as in the paper, or
            to more if some rows would otherwise never be seen.
        seed: Decides the order.
        multiple_of: The round size is raised to a multiple of this, so that no step straddles two rounds.
        group_keys: As for `EpochSampler`. Groups form within a pool.
        max_group_size: As for `EpochSampler`.
    """

    def __init__(
        self,
        pools: Sequence[str | None],
        reasoning_ratios: Sequence[float] = DEFAULT_RATIOS,
        round_size: int | None = None,
        seed: int = 0,
        *,
        multiple_of: int = 1,
        group_keys: Sequence[Hashable] | None = None,
        max_group_size: int = 1,
    ) -> None:
        super().__init__(group_keys or [None] * len(pools), max_group_size, seed)
        check_ratios(reasoning_ratios)
        if round_size is not None and (not isinstance(round_size, int) or round_size < 1):
            raise InputError(f"`round_size` must be a whole number of at least 1, but is {round_size!r}.")
        self.reasoning_ratios = list(reasoning_ratios)
        self.rows: dict[str, list[int]] = {pool: [] for pool in POOLS}
        for index, pool in enumerate(pools):
            if pool not in self.rows:
                raise InputError(
                    f"{row_name(index)} has the `pool` {pool!r}. A curriculum needs '{UNDERSTANDING}' or "
                    f"'{REASONING}' in every row."
                )
            self.rows[pool].append(index)
        for pool, share in self._total_shares().items():
            if share and not self.rows[pool]:
                raise InputError(
                    f"The {pool} pool is empty, so the rounds cannot be filled. Add such rows, or set "
                    "`curriculum=False` to train in ordinary epochs."
                )
            if self.rows[pool] and not share:
                raise InputError(f"With `reasoning_ratios={self.reasoning_ratios}`, no {pool} row would be seen.")
        self.round_size = math.ceil((round_size or self._smallest_full_round()) / multiple_of) * multiple_of

    def __len__(self) -> int:
        return self.round_size * len(self.reasoning_ratios)

    def __iter__(self) -> Iterator[int]:
        generator = self._generator()
        stacks: dict[str, list[Group]] = {pool: [] for pool in POOLS}
        for counts in self.round_counts():
            drawn = {pool: self._draw(pool, count, stacks[pool], generator) for pool, count in counts.items()}
            # Only the pools' turns are shuffled: each keeps its order, so a repeat never overtakes an unseen row.
            turns = [pool for pool, groups in drawn.items() for _ in groups]
            generator.shuffle(turns)
            groups = {pool: iter(groups) for pool, groups in drawn.items()}
            for pool in turns:
                yield from next(groups[pool])

    def round_counts(self, round_size: int | None = None) -> list[dict[str, int]]:
        """How many rows each round takes from each pool."""
        size = round_size or self.round_size
        reasoning_counts = [math.floor(ratio * size + 0.5) for ratio in self.reasoning_ratios]
        return [{UNDERSTANDING: size - count, REASONING: count} for count in reasoning_counts]

    def coverage(self, round_size: int | None = None) -> dict[str, int]:
        """How many different rows of each pool are seen."""
        rounds = self.round_counts(round_size)
        return {pool: min(len(rows), sum(counts[pool] for counts in rounds)) for pool, rows in self.rows.items()}

    def summary(self) -> str:
        seen = ", ".join(
            f"{count:,} of {counted(len(self.rows[pool]), f'{pool} row')}" for pool, count in self.coverage().items()
        )
        shares = ", ".join(f"{ratio:.0%}" for ratio in self.reasoning_ratios)
        rounds = f"{counted(len(self.reasoning_ratios), 'round')} of {counted(self.round_size, 'row')}"
        return f"{rounds}, with {shares} reasoning. That covers {seen}."

    def _total_shares(self) -> dict[str, float]:
        ratios = self.reasoning_ratios
        return {UNDERSTANDING: sum(1 - ratio for ratio in ratios), REASONING: sum(ratios)}

    def _smallest_full_round(self) -> int:
        shares = self._total_shares() | {REASONING: max(self.reasoning_ratios)}
        size = max(math.ceil(round(len(self.rows[pool]) / share, 6)) for pool, share in shares.items() if share)
        while sum(self.coverage(size).values()) < len(self.group_keys):  # Rounding the shares can leave a row out.
            size += 1
        return size

    def _draw(self, pool: str, count: int, stack: list[Group], generator: random.Random) -> list[Group]:
        groups = []
        while count:
            if not stack:
                stack += self._shuffled_groups(self.rows[pool], generator)
            group = stack.pop()
            if len(group) > count:
                stack.append(group[count:])
                group = group[:count]
            groups.append(group)
            count -= len(group)
        return groups
