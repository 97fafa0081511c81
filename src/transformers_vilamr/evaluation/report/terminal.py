"""Scores and comparisons as tables for a terminal."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from ...chat.answers import comparable, read_reference
from ...data.record import BROKEN_ANSWER
from ...errors import counted
from ..judge.scores import Judgement
from ..results import Comparison, Estimate, ScoredRow, ScoredRun
from ..scoring.rows import JUDGE

# Longer tables are in `scores.json` and the report.
_MAX_LINES = 32
_MAX_MATRIX_COLUMNS = 8


def tables(result: ScoredRun | Comparison) -> Iterator[RenderableType]:
    """The main figures come last, where a terminal leaves them in view."""
    return _comparison(result) if isinstance(result, Comparison) else _run(result)


def notes(result: ScoredRun | Comparison) -> list[str]:
    """What a reader must know before trusting the figures."""
    if isinstance(result, Comparison):
        shared = counted(len(result.runs[0].rows), "row")
        lines = [f"{run.name}: {note}" for run in result.runs for note in _notes(run)]
        lines += [
            f"{name}: Only the {shared} that all runs share are compared. Left out: {count:,}."
            for name, count in result.left_out.items()
        ]
        return [_text(line).plain for line in lines]
    return [_text(note).plain for note in _notes(result)]


def _run(run: ScoredRun) -> Iterator[RenderableType]:
    scores = run.scores
    if scores.cost.image_tokens:
        yield _text(f"Image tokens a row: {_number(scores.cost.image_tokens)}")
    if run.judgement:
        yield _judgement(run.judgement)
    if run.judgement or not scores.figures:
        return
    for tag, estimates in scores.breakdowns.items():
        if len(estimates) <= _MAX_LINES:
            yield _estimates(tag, str(scores.headline), estimates)
    if (classes := scores.classes) and len(classes.recall) <= _MAX_LINES:
        given = sorted({name for counts in classes.confusion.values() for name in counts})
        given = given if len(given) <= _MAX_MATRIX_COLUMNS else []
        lines = [
            [name, f"{recall.value:.1f}", recall.total, *(classes.confusion[name].get(other, 0) for other in given)]
            for name, recall in classes.recall.items()
        ]
        yield _table(["right answer", "recall", "n", *(f"as {name:.20}" for name in given)], lines)
    yield _estimates("", "%", dict(reversed(scores.figures.items())), decimals=2)
    if baseline := scores.majority_baseline:
        yield _text(f"Always answering '{baseline.answer:.40}' has an accuracy of {baseline.accuracy:.2f}.")
    yield _text(f"Rows with no readable answer, which count as wrong: {scores.unparsed} of {scores.total}.")


def _comparison(comparison: Comparison) -> Iterator[RenderableType]:
    runs, differences = comparison.runs, comparison.differences
    baseline = runs[0]
    for tag, estimates in baseline.scores.breakdowns.items():
        if len(estimates) <= _MAX_LINES:
            changes = [difference.breakdowns.get(tag, {}) for difference in differences]
            lines = [
                [label, estimate.total, f"{estimate.value:.1f}", *(_change(one.get(label)) for one in changes)]
                for label, estimate in estimates.items()
            ]
            yield _table([tag, "n", *(run.name for run in runs)], lines)
    costs = [
        [run.name, run.scores.total, run.scores.unparsed, *map(_number, dataclasses.astuple(run.scores.cost))]
        for run in runs
    ]
    yield _table(["run", "rows", "unreadable", "reply tokens", "description tokens", "image tokens", "seconds"], costs)
    for figure in baseline.scores.figures:
        changes_by_run = ["", *(_change(difference.figures.get(figure)) for difference in differences)]
        lines = [
            [run.name, *(_estimate(run.scores.figures[figure]) if figure in run.scores.figures else ["-"] * 3), change]
            for run, change in zip(runs, changes_by_run, strict=True)
        ]
        yield _table(["run", figure, "95% interval", "n", "paired difference"], lines)
    for run in runs:
        if run.judgement:
            yield _judgement(run.judgement, run.name)
    if baseline.scores.figures:
        yield _text(f"Differences are in points from {baseline.name}. * marks a 95% interval that leaves out 0.")


def _notes(run: ScoredRun) -> Iterator[str]:
    scores = run.scores
    if skipped := run.settings.get("skipped_rows"):
        yield f"Left out for want of predictions: {counted(skipped, 'row')}."
    if error := next((row.prediction.error for row in run.rows if row.prediction.error), None):
        retry = " Repeat the command to try again." if "endpoint" in run.settings else ""
        yield f"Without a reply, and so wrong: {counted(scores.failed, 'row')}.{retry} The first: {error:.300}"
    if broken := [row.id for row in run.rows if BROKEN_ANSWER in row.tags]:
        yield f"Published with an answer that is none of the options, and so wrong: id {', '.join(broken)}."
    if scores.cut_off:
        yield f"Replies that were cut off: {scores.cut_off:,}. Raise --max-new-tokens, with a new output folder."
    if cut_off := scores.cut_off_descriptions:
        yield f"Descriptions that were cut off: {cut_off:,}. Raise --max-description-tokens, with a new output folder."
    if scores.metric == "exact" and (wordy := sum(map(_is_wordy, run.rows))):
        yield (
            f"In {counted(wordy, 'wrong answer')}, the right one stands among other words. If that should count, "
            "ask for short answers with `eval --open-instruction`, or choose another --metric."
        )
    if run.judgement:
        if failed := run.judgement.overall.failed:
            yield f"The judge gave no verdict on {counted(failed, 'row')}. Repeat the command to try again."
    elif scores.metric == JUDGE:
        yield "These replies need a judge. Repeat the command with --judge-endpoint and --judge-model."
    elif scores.unscored:
        yield (
            f"With a hidden answer, and so no score: {scores.unscored:,} of {counted(scores.total, 'row')}. Unreadable "
            f"replies: {scores.unparsed:,}. With --output, a run on all the rows writes the submission file. "
            "If the answers are in a column of another name, add --column answer=NAME."
        )


def _is_wordy(row: ScoredRow) -> bool:
    if row.choices or row.score or row.answer is None or row.gold is None:
        return False
    return f" {comparable(read_reference(row.gold))} " in f" {comparable(row.answer).replace(', ', ' ')} "


def _judgement(judgement: Judgement, title: str = "group") -> Table:
    lines = []
    for score in (*judgement.groups, judgement.overall):
        marks = [_number(score.reference, 2), _number(score.reply, 2), _number(score.ratio)]
        interval = "{:.1f} to {:.1f}".format(*score.interval) if score.interval else "-"
        density = _number(score.description_tokens_per_second)
        lines.append([score.name, score.total, score.failed, *marks, interval, density])
    return _table([title, "n", "failed", "reference", "reply", "ratio", "95% interval", "tokens/audio s"], lines)


def _estimates(title: str, figure: str, estimates: dict[str, Estimate], decimals: int = 1) -> Table:
    lines = [[name, *_estimate(estimate, decimals)] for name, estimate in estimates.items()]
    return _table([title, figure, "95% interval", "n"], lines)


def _estimate(estimate: Estimate, decimals: int = 2) -> list[object]:
    return [_number(estimate.value, decimals), f"{estimate.low:.1f} to {estimate.high:.1f}", estimate.total]


def _change(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    mark = "*" if estimate.low > 0 or estimate.high < 0 else ""
    return f"{mark}{estimate.value:+.1f} ({estimate.low:+.1f},{estimate.high:+.1f})"


def _number(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _table(headers: Sequence[str], lines: Iterable[Sequence[object]]) -> Table:
    columns = [Column(_text(header), justify="right", overflow="fold") for header in headers]
    columns[0].justify = "left"
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for line in lines:
        table.add_row(*map(_text, line))
    return table


def _text(value: object) -> Text:
    """Users' text as plain text, so that neither rich's markup nor terminal control codes in it take effect."""
    return Text("".join(letter if letter.isprintable() else " " for letter in str(value)))
