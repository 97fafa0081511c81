"""What an evaluation yields. Plain data: figures are in percent, and differences in percentage points."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..generation.strategies import Reply
from .judge.scores import Judgement

ACCURACY = "accuracy"


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Prediction:
    """
    A line of `predictions.jsonl`: the fields of a `Reply` that scoring needs. Other tools give only `id` and `text`.

    Attributes:
        strategy: The path that was taken, which under `auto` differs from row to row.
        seconds: The time since the process's previous reply. Rows run together, so only sums mean anything.
        media_key: A digest of the row's media, which copies of a file share.
        error: Why there is no reply: the model refused the row, or a file of predictions lacks it.
    """

    id: str
    text: str
    description: str | None = None
    strategy: str | None = None
    new_tokens: int | None = None
    description_tokens: int | None = None
    finish_reason: str | None = None
    description_finish_reason: str | None = None
    confidence: float | None = None
    seconds: float | None = None
    media_key: str | None = None
    error: str | None = None
    thoughts: str | None = None
    image_tokens: int | None = None

    @classmethod
    def from_reply(cls, reply: Reply, **fields: Any) -> Self:
        return cls(**{name: value for name, value in vars(reply).items() if name in cls.__dataclass_fields__} | fields)


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class ScoredRow:
    """
    Attributes:
        gold: The right answer; a letter if there are choices. None if it is hidden.
        tags: The labels that scores are broken down by, with the row's `pool` and `source`.
        question_group: Rows that share it count as one question, which is right only if they all are.
        cluster: Rows that share it are about the same media or question, so intervals do not take them as independent.
        answer: What was read from the reply; a letter if there are choices. None if it is unreadable.
        score: From 0 to 1. None if the answer is hidden, or the judge gave no verdict.
    """

    id: str
    question: str
    context: str | None
    choices: list[str]
    gold: str | None
    tags: dict[str, str]
    question_group: str | None
    cluster: str
    prediction: Prediction
    answer: str | None
    score: float | None


@dataclasses.dataclass(frozen=True, slots=True)
class Estimate:
    """A figure over `total` rows or questions, with its 95% interval."""

    value: float
    low: float
    high: float
    total: int


# By a tag's name, and then by its value.
Breakdowns = dict[str, dict[str, Estimate]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classes:
    """
    Attributes:
        recall: For each class that is the right answer somewhere.
        balanced_accuracy: The mean of the recalls.
        confusion: Rows by right class, and then by answered class, "(other)" or "(unreadable)". Zeros are left out.
    """

    recall: dict[str, Estimate]
    balanced_accuracy: float
    confusion: dict[str, dict[str, int]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Baseline:
    """The accuracy of always giving the commonest right answer."""

    answer: str
    accuracy: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    """Means for a row, but `seconds` is for the run, summed over its processes. None where a file does not tell."""

    new_tokens: float | None
    description_tokens: float | None
    image_tokens: float | None = None
    seconds: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores:
    """
    The content of `scores.json`.

    Attributes:
        accuracy: The mean score of the rows. None if the answers are hidden, or are for a judge.
        total: All rows.
        unparsed: Rows with no readable answer. They are wrong.
        failed: Those of them that have no reply at all.
        cut_off: Replies that reached the token limit.
        cut_off_descriptions: Rows whose description reached its own limit.
        unscored: Rows that have no score, and so are in no figure.
        metric: What scored the rows without choices.
        figures: `"accuracy"`, and the protocol's own: `"circular"`, or `"Q->A"`, `"QA->R"` and `"Q->AR"`. Judged
            rows have only `"mark"`, the replies' mean mark as a share of the highest.
        headline: The figure to quote, which is also the one that is broken down. None if there are no figures.
        paths: How many rows took each strategy.
    """

    accuracy: float | None
    total: int
    unparsed: int
    failed: int
    cut_off: int
    cut_off_descriptions: int = 0
    unscored: int
    metric: str
    figures: dict[str, Estimate]
    headline: str | None
    breakdowns: Breakdowns
    classes: Classes | None
    majority_baseline: Baseline | None
    cost: Cost
    paths: dict[str, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredRun:
    """
    Attributes:
        name: Short, and unique within a comparison.
        settings: What was run, as in `run.json`. Values are JSON, and may be nested.
        judgement: The audio judge's marks and ratios.
        examples: The records in the order of `rows`, for their media, which may be absent from this machine. None for
            a run that was read from its folder.
    """

    name: str
    scores: Scores
    rows: list[ScoredRow] = dataclasses.field(repr=False)
    settings: dict[str, Any] = dataclasses.field(repr=False)
    judgement: Judgement | None = dataclasses.field(default=None, repr=False)
    examples: Sequence[Mapping[str, Any]] | None = dataclasses.field(default=None, repr=False, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """
    `run` minus `baseline`, paired row by row.

    Attributes:
        figures: By the names in `Scores.figures`.
        breakdowns: Of the headline figure.
        better: The rows that `run` scores higher.
        worse: The rows that it scores lower.
    """

    run: str
    baseline: str
    figures: dict[str, Estimate]
    breakdowns: Breakdowns
    better: int
    worse: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """
    Runs on the same rows, in the same order. Each later run has a difference from the first.

    Attributes:
        left_out: By a run's name, how many of its rows another run lacks. They are in none of the figures.
    """

    runs: list[ScoredRun]
    differences: list[Difference]
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)
