"""A task seen as classification: recall for each class, the confusion matrix and the majority baseline."""

import collections
from collections.abc import Callable, Sequence
from statistics import fmean

from ...chat.answers import comparable
from ...data.record import LETTERS
from ..results import Baseline, Classes, ScoredRow
from .intervals import Observation, mean_score

UNREADABLE, OTHER = "(unreadable)", "(other)"
_MOST_CLASSES = 100

# The class of a row's right or given answer.
ClassOf = Callable[[ScoredRow, str], str]


def summarize_classes(rows: Sequence[ScoredRow]) -> tuple[Classes | None, Baseline | None]:
    """
    The classes are the answers' texts if those recur, and else the letters. Free-form answers have only a baseline.
    """
    answered = [(row, row.gold, row.score) for row in rows if row.gold is not None and row.score is not None]
    if not answered:
        return None, None
    label = _by_text()
    golds = [label(row, gold) for row, gold, _ in answered]
    options = {frozenset(row.choices) for row, _, _ in answered}
    have_choices, share_choices = all(options), all(options) and len(options) == 1
    are_classes = share_choices or 1 < len(set(golds)) <= min(_MOST_CLASSES, len(golds) / 2)
    if have_choices and not are_classes:
        label, golds = _by_letter, [gold for _, gold, _ in answered]
    [(commonest, count)] = collections.Counter(golds).most_common(1)
    baseline = Baseline(answer=commonest, accuracy=100 * count / len(golds))
    if not (are_classes or have_choices):
        return None, baseline

    scores: dict[str, list[Observation]] = {name: [] for name in sorted(set(golds))}
    confusion: dict[str, collections.Counter[str]] = {name: collections.Counter() for name in scores}
    for (row, _, score), gold in zip(answered, golds, strict=True):
        scores[gold].append((row.cluster, score))
        if row.answer is None:
            given = UNREADABLE
        elif (given := gold if score == 1 else label(row, row.answer)) not in scores:
            given = given if share_choices or label is _by_letter else OTHER
        confusion[gold][given] += 1
    recall = {name: mean_score(observations) for name, observations in scores.items()}
    return Classes(
        recall=recall,
        balanced_accuracy=fmean(estimate.value for estimate in recall.values()),
        confusion={name: dict(sorted(counts.items())) for name, counts in confusion.items()},
    ), baseline


def _by_text() -> ClassOf:
    """A class keeps the spelling in which it first appears."""
    spellings: dict[str, str] = {}

    def label(row: ScoredRow, answer: str) -> str:
        text = row.choices[LETTERS.index(answer)] if row.choices else answer
        return spellings.setdefault(comparable(text), text.strip())

    return label


def _by_letter(row: ScoredRow, answer: str) -> str:
    return answer
