"""The audio judge's marks as the table of the Chain-of-Description paper."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from statistics import fmean

# AIR-Bench weighs the tasks of this group equally, and pools the rows of the others.
_MEAN_OF_TASKS = "Mixed"
_MIN_CLIPS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class JudgedRow:
    """Each pair of marks is (with the reference shown first, with the reply shown first). A failed row has none."""

    id: str
    group: str
    task: str
    clip: str = ""  # Equal for rows about one clip. Empty if that is not known.
    reference_marks: tuple[int, ...] = ()
    reply_marks: tuple[int, ...] = ()
    failure: str | None = None
    description_tokens: int = 0
    audio_seconds: float | None = None  # Measured only if the model described the clip.


@dataclasses.dataclass(frozen=True, kw_only=True)
class JudgeScore:
    """
    Mean marks from 1 to 10, and reply / reference in percent. They are None until every part has a judged row.

    Attributes:
        failed: Rows without a verdict in both orders. They count in `total`, and in no mark.
        interval: Of `ratio`, at 95%. None with fewer than three clips, or if all rows have the same ratio.
        ratio_by_order: With the reference shown first, and with the reply shown first.
    """

    name: str
    total: int
    failed: int
    reference: float | None = None
    reply: float | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    ratio_by_order: tuple[float, float] | None = None
    description_tokens_per_second: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Judgement:
    """`overall` weighs the groups equally, as AIR-Bench's leaderboard does."""

    judge: str
    overall: JudgeScore
    groups: list[JudgeScore]
    rows: list[JudgedRow]


# Rows that are pooled, and the weight of their mean.
_Part = tuple[list[JudgedRow], float]


def summarize(judge: str, rows: Sequence[JudgedRow]) -> Judgement:
    groups: dict[str, dict[str, list[JudgedRow]]] = collections.defaultdict(dict)
    for row in rows:
        groups[row.group].setdefault(row.task if row.group == _MEAN_OF_TASKS else "", []).append(row)
    parts = {name: [(pooled, 1 / len(group)) for pooled in group.values()] for name, group in groups.items()}
    all_parts = [(pooled, weight / len(parts)) for group in parts.values() for pooled, weight in group]
    scores = [_score(name, group) for name, group in parts.items()]
    return Judgement(judge=judge, overall=_score("Average", all_parts), groups=scores, rows=list(rows))


def _score(name: str, parts: list[_Part]) -> JudgeScore:
    rows = [row for pooled, _ in parts for row in pooled]
    failed, density = sum(row.failure is not None for row in rows), _tokens_per_second(rows)
    counts = JudgeScore(name=name, total=len(rows), failed=failed, description_tokens_per_second=density)
    parts = [([row for row in pooled if row.failure is None], weight) for pooled, weight in parts]
    if not all(pooled for pooled, _ in parts):
        return counts

    def mean(mark: Callable[[JudgedRow], float]) -> float:
        return sum(weight * fmean(map(mark, pooled)) for pooled, weight in parts)

    def ratio_in(order: int) -> float:
        return 100 * mean(lambda row: row.reply_marks[order]) / mean(lambda row: row.reference_marks[order])

    reference, reply = mean(lambda row: fmean(row.reference_marks)), mean(lambda row: fmean(row.reply_marks))
    return dataclasses.replace(
        counts,
        reference=reference,
        reply=reply,
        ratio=100 * reply / reference,
        interval=_interval(parts, reference, reply / reference),
        ratio_by_order=(ratio_in(0), ratio_in(1)),
    )


def _interval(parts: list[_Part], reference: float, ratio: float) -> tuple[float, float] | None:
    """The delta method for a ratio of weighted means. Rows about one clip form a cluster."""
    variances = []
    for pooled, weight in parts:
        residuals = [fmean(row.reply_marks) - ratio * fmean(row.reference_marks) for row in pooled]
        mean, by_clip = fmean(residuals), collections.defaultdict[str | int, float](float)
        for position, (row, residual) in enumerate(zip(pooled, residuals, strict=True)):
            by_clip[row.clip or position] += (residual - mean) * weight / len(pooled)
        if (count := len(by_clip)) < _MIN_CLIPS:
            return None
        variances.append((sum(total**2 for total in by_clip.values()) * count / (count - 1), count - 1))
    spread = sum(variance for variance, _ in variances)
    if spread < 1e-12:  # Marks that all agree give no estimate of their spread.
        return None
    # Welch and Satterthwaite's degrees of freedom.
    degrees = spread**2 / sum(variance**2 / own_degrees for variance, own_degrees in variances)
    margin = _t_95(degrees) * math.sqrt(spread) / reference
    return 100 * max(ratio - margin, 0), 100 * (ratio + margin)


def _t_95(degrees: float) -> float:
    """The 97.5% quantile of Student's t as a series in 1 / degrees, within 1% from two degrees of freedom on."""
    return 1.95996 + 2.37227 / degrees + 2.82250 / degrees**2 + 2.55585 / degrees**3 + 1.58953 / degrees**4


def _tokens_per_second(rows: list[JudgedRow]) -> float | None:
    described = [row for row in rows if row.description_tokens]
    if not described or any(row.audio_seconds is None for row in described):
        return None
    return sum(row.description_tokens for row in described) / sum(row.audio_seconds or 0 for row in described)
