"""Guessing a row's next tokens from n-grams, so that one step can check several."""

import collections
from collections.abc import Iterator, Sequence

_ORDERS = (6, 4, 3, 2, 1)
_LONGEST_DRAFT = 10
_LONGEST_STREAK = 3
# The table starts again at this size, which keeps memory flat however long the run.
_MAX_NGRAMS = 200_000


class Drafter:
    """Remembers which token last followed each n-gram, in any row, and how often guesses of each kind were right."""

    def __init__(self) -> None:
        self._next: dict[tuple[int, ...], tuple[int, int]] = {}  # n-gram -> (token, times in a row that it followed)
        self._hits: collections.Counter[tuple[int, int]] = collections.Counter()
        self._tries: collections.Counter[tuple[int, int]] = collections.Counter()

    def learn(self, ids: Sequence[int], start: int, *, generated: bool) -> None:
        """Take in `ids[start:]`. Only generated tokens show how good the guesses are."""
        if len(self._next) > _MAX_NGRAMS:
            self._next.clear()
        for index in range(max(start, 1), len(ids)):
            token, recent = ids[index], tuple(ids[max(index - _ORDERS[0], 0) : index])
            if generated and (guess := self._guess(recent)):
                self._tries[guess[1]] += 1
                self._hits[guess[1]] += guess[0] == token
            for order in _ORDERS:
                previous, streak = self._next.get(recent[-order:], (None, 0))
                self._next[recent[-order:]] = (token, min(streak + 1, _LONGEST_STREAK) if previous == token else 1)

    def draft(self, ids: Sequence[int], least_probability: float) -> Iterator[int]:
        """The likely continuation, for as long as all of it is right with at least this probability."""
        recent, probability = tuple(ids[-_ORDERS[0] :]), 1.0
        for _ in range(_LONGEST_DRAFT):
            if (guess := self._guess(recent)) is None:
                return
            token, kind = guess
            probability *= (self._hits[kind] + 1) / (self._tries[kind] + 2)
            if probability < least_probability:
                return
            yield token
            recent = (*recent, token)[-_ORDERS[0] :]

    def _guess(self, recent: tuple[int, ...]) -> tuple[int, tuple[int, int]] | None:
        for order in _ORDERS:
            if found := self._next.get(recent[-order:]):
                return found[0], (order, found[1])
        return None
