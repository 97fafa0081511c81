"""From the scores of rows to the figures that a benchmark's protocol asks for."""

import collections
from collections.abc import Callable, Sequence

from ..results import ACCURACY, Breakdowns, Estimate, ScoredRow
from .intervals import Observation

# The positions of rows that count as one question.
Unit = list[int]
Estimator = Callable[[Sequence[Observation]], Estimate]

_VCR_TASKS = ("Q->A", "QA->R")
# A tag with more distinct values than this is free text, so scores are not broken down by it.
_MAX_CATEGORIES = 100


def figure_units(rows: Sequence[ScoredRow], judged: bool) -> dict[str, list[Unit]]:
    """For each figure, the units that it averages. The last figure is the headline."""
    singles = [[position] for position in range(len(rows))]
    if judged:
        return {"mark": singles}
    groups: dict[str | int, Unit] = {}
    for position, row in enumerate(rows):
        groups.setdefault(row.question_group or position, []).append(position)
    if len(groups) == len(rows):
        return {ACCURACY: singles}
    if {row.tags.get("task") for row in rows} != set(_VCR_TASKS):
        return {ACCURACY: singles, "circular": list(groups.values())}
    by_task = {task: [unit for unit in singles if rows[unit[0]].tags["task"] == task] for task in _VCR_TASKS}
    return {ACCURACY: singles, **by_task, "Q->AR": list(groups.values())}


def unit_score(rows: Sequence[ScoredRow], unit: Unit) -> float | None:
    """A question is right only if all of its rows are."""
    scores = [score for position in unit if (score := rows[position].score) is not None]
    return min(scores) if len(scores) == len(unit) else None


def estimate_figures(
    rows: Sequence[ScoredRow], judged: bool, value_of: Callable[[Unit], float | None], estimator: Estimator
) -> tuple[dict[str, Estimate], Breakdowns]:
    """Each figure, and the headline by tag. Units with no value are left out."""
    figures, headline = {}, []
    for name, units in figure_units(rows, judged).items():
        valued = [(unit, (rows[unit[0]].cluster, value)) for unit in units if (value := value_of(unit)) is not None]
        if valued:
            figures[name], headline = estimator([observation for _, observation in valued]), valued

    by_tag: dict[str, dict[str, list[Observation]]] = collections.defaultdict(dict)
    for (first, *others), observation in headline:
        for tag, label in rows[first].tags.items():
            if not others or all(rows[other].tags.get(tag) == label for other in others):
                by_tag[tag].setdefault(label, []).append(observation)
    return figures, {
        tag: {label: estimator(observations) for label, observations in sorted(by_label.items())}
        for tag, by_label in by_tag.items()
        if len(by_label) <= _MAX_CATEGORIES and min(map(len, by_label.values())) < len(headline)
    }
