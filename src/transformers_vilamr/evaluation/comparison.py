"""Paired differences between runs on the same rows."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError, counted
from .folder import EvaluationFolder, strategy_folders
from .report import write_report
from .results import Comparison, Difference, ScoredRow, ScoredRun
from .scoring.figures import Unit, estimate_figures, unit_score
from .scoring.intervals import mean_difference
from .scoring.rows import JUDGE


def compare(
    runs: Sequence[ScoredRun | str | os.PathLike[str]], *, report: str | os.PathLike[str] | None = None
) -> Comparison:
    """
    Compare each later run with the first, row by row.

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
    baseline, *others = _with_unique_names(loaded)
    others = [_aligned(run, baseline) for run in others]
    comparison = Comparison(runs=[baseline, *others], differences=[_difference(run, baseline) for run in others])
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


def _aligned(run: ScoredRun, baseline: ScoredRun) -> ScoredRun:
    """The run with its rows in the baseline's order, if they are the same questions under the same rule."""
    both = f"'{baseline.name}' and '{run.name}'"
    by_id, ids = {row.id: row for row in run.rows}, [row.id for row in baseline.rows]
    if unshared := sorted(by_id.keys() ^ set(ids)):
        raise InputError(
            f"{both} do not have the same rows: they differ in {counted(len(unshared), 'id')}, such as "
            f"'{unshared[0]}'. Evaluate both on the same data."
        )
    for row in baseline.rows:
        if _question(by_id[row.id]) != _question(row):
            raise InputError(f"{both} differ in the question or answer of id '{row.id}'. Use the same data for both.")
    if _rule(baseline) != _rule(run):
        raise InputError(f"{both} were scored by {_rule(baseline)} and by {_rule(run)}. Score both in the same way.")
    if list(by_id) == ids:
        return run
    return dataclasses.replace(run, rows=[by_id[row_id] for row_id in ids], examples=baseline.examples)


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
