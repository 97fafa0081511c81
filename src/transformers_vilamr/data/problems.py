"""What is wrong with which rows."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..errors import InputError, printable, row_name

_PROBLEMS_IN_A_MESSAGE, _RANGES_IN_A_MESSAGE = 10, 30
_ROWS_TO_JOIN = 3


@dataclasses.dataclass(frozen=True, slots=True)
class Problem:
    row: int
    field: str | None
    message: str  # It names the row.
    reason: str  # What rows with the same cause have in common.


def one_message_per_cause(problems: Iterable[Problem]) -> list[str]:
    """The messages in order, except that a reason which several rows share is given once, with all their numbers."""
    problems = list(problems)
    rows = collections.defaultdict(list)
    for problem in problems:
        rows[problem.reason].append(problem.row)
    shared = {why: f"Each of rows {_ranges(its)}: {why}" for why, its in rows.items() if len(its) >= _ROWS_TO_JOIN}
    return list(dict.fromkeys(shared.get(problem.reason, problem.message) for problem in problems))


def _ranges(numbers: list[int]) -> str:
    """As in "2-5, 9"."""
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_RANGES_IN_A_MESSAGE])
    unlisted = sum(map(len, runs[_RANGES_IN_A_MESSAGE:]))
    return f"{listed} and {unlisted:,} more" if unlisted else listed


class Problems:
    """The first problem of each field of each row. Later ones mostly follow from it."""

    def __init__(self, row_numbers: Sequence[int]) -> None:
        self.row_numbers = row_numbers
        self._by_position: dict[int, list[Problem]] = {}

    def add(self, position: int, row_id: object, error: ValueError) -> None:
        field, number = getattr(error, "field", None), self.row_numbers[position]
        known = self._by_position.setdefault(position, [])
        if all(problem.field not in (None, field) for problem in known):
            message = f"{row_name(position, row_id, number)}: {printable(error)}"
            known.append(Problem(number, field, message, printable(getattr(error, "summary", None) or error)))

    def __len__(self) -> int:
        """The number of rows that have a problem."""
        return len(self._by_position)

    def __iter__(self) -> Iterator[Problem]:
        return (problem for position in sorted(self._by_position) for problem in self._by_position[position])

    def raise_if_any(self, consequence: str, dataset: Any = None) -> None:
        if not self:
            return
        messages = one_message_per_cause(self)
        count = [f"{len(self):,} rows {consequence}."] if len(self) > 1 else []
        hidden = len(messages) - _PROBLEMS_IN_A_MESSAGE
        rest = [f"And {hidden:,} more, which `vilamr check` lists."] if hidden > 0 else []
        error = DataError(" ".join([*count, *messages[:_PROBLEMS_IN_A_MESSAGE], *rest]))
        error.problems, error.dataset = self, dataset
        raise error


class DataError(InputError):
    """Its message names the first problems, and `problems` holds them all."""

    problems: Problems
    dataset: Any  # From loading: the rows without their bad fields, so that the rest of them can be checked.
