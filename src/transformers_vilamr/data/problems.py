"""What is wrong with which rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import InputError, row_name

_PROBLEMS_IN_A_MESSAGE = 10


@dataclasses.dataclass(frozen=True, slots=True)
class Problem:
    row: int
    field: str | None
    message: str  # It names the row.


class Problems:
    """The first problem of each field of each row. Later ones mostly follow from it."""

    def __init__(self, row_numbers: Sequence[int]) -> None:
        self.row_numbers = row_numbers
        self._by_position: dict[int, list[Problem]] = {}

    def add(self, position: int, row_id: object, error: ValueError) -> None:
        field, number = getattr(error, "field", None), self.row_numbers[position]
        known = self._by_position.setdefault(position, [])
        if all(problem.field not in (None, field) for problem in known):
            message = f"{row_name(position, row_id, number)}: {error}".encode(errors="backslashreplace").decode()
            known.append(Problem(number, field, message))

    def __len__(self) -> int:
        """The number of rows that have a problem."""
        return len(self._by_position)

    def __iter__(self) -> Iterator[Problem]:
        return (problem for position in sorted(self._by_position) for problem in self._by_position[position])

    def raise_if_any(self, consequence: str, dataset: Any = None) -> None:
        if not self:
            return
        messages = [problem.message for problem in self]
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
