"""Paired differences between runs on the same rows."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import datasets

from ..errors import InputError
from .folder import EvaluationFolder, strategy_folders
from .judge.scores import summarize as summarize_verdicts
from .report import write_report
from .results import Comparison, Difference, ScoredRow, ScoredRun
from .scoring.figures import Unit, estimate_figures, unit_score
from .scoring.intervals import mean_difference
from .scoring.rows import JUDGE, summarize


def compare(
    runs: Sequence[ScoredRun | str | os.PathLike[str]], *, report: str | os.PathLike[str] | None = None
) -> Comparison:
    """
    Compare each later run with the first, row by row, on the rows that all of them have.

    Args:
        runs: Results of `evaluate` or `score`, or their folders. A folder of several strategies stands for all.
        report: A new HTML file to write.
    """
    if report is not None and Path(report).exists():
        raise FileExistsError(f"'{report}' exists. Choose another name for the report, or remove it.")
    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    loaded: list[ScoredRun] = []
    for run in runs:
        if isinstance(run, ScoredRun):
            loaded.append(run)
        else:
            loaded += [folder.load_results() for folder in strategy_folders(run) or [EvaluationFolder(run)]]
    if len(loaded) < 2:
        raise InputError("A comparison needs at least two runs.")
    named = _with_unique_names(loaded)
    for run in named[1:]:
        _check_is_comparable(run, named[0])
    ids = _shared_ids(named)
    baseline, *others = (_narrowed(run, ids) for run in named)
    comparison = Comparison(
        runs=[baseline, *others],
        differences=[_difference(run, baseline) for run in others],
        left_out={run.name: len(run.rows) - len(ids) for run in named if len(run.rows) > len(ids)},
    )
    if report is not None:
        write_report(report, comparison)
    return comparison


def _with_unique_names(runs: list[ScoredRun]) -> list[ScoredRun]:
    """Paths lose the folders that they all start with, and equal names get a number."""
    paths = [Path(run.name).parts for run in runs]
    shared = 0
    while all(len(parts) > shared + 1 and parts[shared] == paths[0][shared] for parts in paths):
        shared += 1
    names = ["/".join(parts[shared:]) if shared else run.name for run, parts in zip(runs, paths, strict=True)]
    return [
        dataclasses.replace(run, name=name if names.count(name) == 1 else f"{name} ({number})")
        for number, (run, name) in enumerate(zip(runs, names, strict=True), start=1)
    ]


def _check_is_comparable(run: ScoredRun, baseline: ScoredRun) -> None:
    """An id that both have must be the same question, scored by the same rule."""
    both, by_id = f"'{baseline.name}' and '{run.name}'", {row.id: row for row in run.rows}
    for row in baseline.rows:
        if _question(by_id.get(row.id, row)) != _question(row):
            raise InputError(f"{both} differ in the question or answer of id '{row.id}'. Use the same data for both.")
    if _rule(baseline) != _rule(run):
        raise InputError(f"{both} were scored by {_rule(baseline)} and by {_rule(run)}. Score both in the same way.")


def _shared_ids(runs: list[ScoredRun]) -> list[str]:
    """In the first run's order. A question goes whole, since some of its rotations are easier than all."""
    shared = set.intersection(*({row.id for row in run.rows} for run in runs))
    partial = {row.question_group for run in runs for row in run.rows if row.id not in shared} - {None}
    if ids := [row.id for row in runs[0].rows if row.id in shared and row.question_group not in partial]:
        return ids
    raise InputError("The runs have no question in common. Evaluate them on the same data.")


def _narrowed(run: ScoredRun, ids: list[str]) -> ScoredRun:
    """The run with these rows only, in this order, and with their scores."""
    position_of = {row.id: position for position, row in enumerate(run.rows)}
    if list(position_of) == ids:
        return run
    positions = [position_of[row_id] for row_id in ids]
    rows, judgement = [run.rows[position] for position in positions], run.judgement
    if judgement:
        judgement = summarize_verdicts(judgement.judge, [judgement.rows[position] for position in positions])
    examples = run.examples
    if isinstance(examples, datasets.Dataset):  # Its media need not fit in memory.
        examples = examples.select(positions)
    elif examples is not None:
        examples = [examples[position] for position in positions]
    scores = summarize(rows, run.scores.metric)
    return dataclasses.replace(run, rows=rows, scores=scores, judgement=judgement, examples=examples)


def _question(row: ScoredRow) -> tuple[object, ...]:
    return row.question, row.choices, row.gold, row.question_group


def _rule(run: ScoredRun) -> str:
    return f"the judge '{run.judgement.judge}'" if run.judgement else f"'{run.scores.metric}'"


def _difference(run: ScoredRun, baseline: ScoredRun) -> Difference:
    def change(unit: Unit) -> float | None:
        before, after = unit_score(baseline.rows, unit), unit_score(run.rows, unit)
        return None if before is None or after is None else after - before

    figures, breakdowns = estimate_figures(baseline.rows, baseline.scores.metric == JUDGE, change, mean_difference)
    changes = [change([position]) or 0 for position in range(len(run.rows))]
    return Difference(
        run=run.name,
        baseline=baseline.name,
        figures=figures,
        breakdowns=breakdowns,
        better=sum(value > 0 for value in changes),
        worse=sum(value < 0 for value in changes),
    )
