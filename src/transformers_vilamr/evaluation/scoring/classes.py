"""A task seen as classification: recall for each class, the confusion matrix and the majority baseline."""

import collections
from collections.abc import Sequence
from statistics import fmean

from ...chat.answers import comparable, read_reference
from ...data.record import LETTERS
from ..results import Baseline, Classes, ScoredRow
from .intervals import Observation, mean_score

UNREADABLE, OTHER = "(unreadable)", "(other)"
_MAX_CLASSES = 100


def summarize_classes(rows: Sequence[ScoredRow]) -> tuple[Classes | None, Baseline | None]:
    """
    The classes are the answers' texts if those recur, or else the letters. Free-form answers have only a baseline.
    """
    spellings: dict[str, str] = {}

    def text_of(row: ScoredRow, answer: str) -> str:
        """A class keeps the spelling in which it first appears."""
        text = row.choices[LETTERS.index(answer)] if row.choices else read_reference(answer)
        return spellings.setdefault(comparable(text), text.strip())

    answered = [(row, row.gold, row.score) for row in rows if row.gold is not None and row.score is not None]
    if not answered:
        return None, None
    golds = [text_of(row, gold) for row, gold, _ in answered]
    options = {frozenset(row.choices) for row, _, _ in answered}
    share_choices = all(options) and len(options) == 1
    by_text = share_choices or 1 < len(set(golds)) <= min(_MAX_CLASSES, len(golds) / 2)
    if by_letter := all(options) and not by_text:
        golds = [gold for _, gold, _ in answered]
    [(commonest, count)] = collections.Counter(golds).most_common(1)
    baseline = Baseline(answer=commonest, accuracy=100 * count / len(golds))
    if not (by_text or by_letter):
        return None, baseline

    scores: dict[str, list[Observation]] = {name: [] for name in sorted(set(golds))}
    confusion = {name: collections.Counter[str]() for name in scores}
    for (row, _, score), gold in zip(answered, golds, strict=True):
        scores[gold].append((row.cluster, score))
        if row.answer is None:
            given = UNREADABLE
        else:
            given = gold if score == 1 else row.answer if by_letter else text_of(row, row.answer)
            given = given if given in scores or share_choices or by_letter else OTHER
        confusion[gold][given] += 1
    recall = {name: mean_score(observations) for name, observations in scores.items()}
    balanced_accuracy = fmean(estimate.value for estimate in recall.values())
    counts = {name: dict(sorted(answers.items())) for name, answers in confusion.items()}
    return Classes(recall=recall, balanced_accuracy=balanced_accuracy, confusion=counts), baseline
