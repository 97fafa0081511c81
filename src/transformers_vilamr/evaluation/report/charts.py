"""What each chart shows. Their size is bounded, since a user's tag or task may have thousands of values."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from ..results import Breakdowns, Classes, Difference, Estimate

_MAX_LINES = 40
_MAX_CLASSES = 24


@dataclasses.dataclass(frozen=True)
class Chart:
    """For each label, an estimate from each series, on an axis from `low` to `high`."""

    title: str
    lines: dict[str, list[Estimate | None]]
    left_out: int
    low: float
    high: float

    def position(self, value: float) -> float:
        """Where a value lies on the axis, in percent of its length."""
        return round(100 * (min(max(value, self.low), self.high) - self.low) / (self.high - self.low), 2)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Counts by right class and by answer. `rest` has each row's count in the columns that are left out."""

    columns: list[str]
    rows: dict[str, list[int]]
    rest: dict[str, int]
    left_out: int


def breakdown_charts(breakdowns: Sequence[Breakdowns]) -> list[Chart]:
    """A chart for each tag, with a series for each of `breakdowns`."""
    tags = dict.fromkeys(tag for series in breakdowns for tag in series)
    return [_chart(tag, [series.get(tag, {}) for series in breakdowns]) for tag in tags]


def difference_charts(differences: Sequence[Difference]) -> list[Chart]:
    """Charts of paired differences. They share one axis, with zero in the middle."""
    overall = _chart("overall", [difference.figures for difference in differences])
    by_tag = breakdown_charts([difference.breakdowns for difference in differences])
    charts = [chart for chart in (overall, *by_tag) if chart.lines]
    estimates = [estimate for chart in charts for line in chart.lines.values() for estimate in line if estimate]
    furthest = max((max(-estimate.low, estimate.high) for estimate in estimates), default=0)
    reach = 10 * max(math.ceil(furthest / 10), 1)
    return [dataclasses.replace(chart, low=-reach, high=reach) for chart in charts]


def confusion_matrix(classes: Classes) -> Matrix:
    confusion = classes.confusion
    shown = _largest({name: sum(answers.values()) for name, answers in confusion.items()}, _MAX_CLASSES)
    others = collections.Counter[str]()
    for name in shown:
        others.update({answer: count for answer, count in confusion[name].items() if answer not in shown})
    columns = shown + _largest(others, max(_MAX_CLASSES - len(shown), 2))
    rows = {name: [confusion[name].get(column, 0) for column in columns] for name in shown}
    rest = {name: sum(confusion[name].values()) - sum(counts) for name, counts in rows.items()}
    return Matrix(columns, rows, rest if any(rest.values()) else {}, len(confusion) - len(shown))


def _chart(title: str, series: Sequence[Mapping[str, Estimate]]) -> Chart:
    totals = {label: estimate.total for estimates in series for label, estimate in estimates.items()}
    lines = {label: [estimates.get(label) for estimates in series] for label in _largest(totals, _MAX_LINES)}
    return Chart(title, lines, len(totals) - len(lines), 0, 100)


def _largest(sizes: Mapping[str, int], count: int) -> list[str]:
    """The `count` names with the largest sizes, in their original order."""
    kept = set(sorted(sizes, key=lambda name: -sizes[name])[:count])
    return [name for name in sizes if name in kept]
