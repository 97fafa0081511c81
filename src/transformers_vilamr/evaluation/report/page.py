"""Filling in the page. The figures and charts are plain HTML, and only the list of examples needs a script."""

import base64
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from ...errors import without_folders
from ...runs.writing import replacing
from ..results import Comparison, ScoredRun
from .charts import breakdown_charts, confusion_matrix, difference_charts
from .thumbnails import make_thumbnails

_PAGE_SIZE = 20
_PREDICTION_FIELDS = ("text", "description", "strategy", "new_tokens", "finish_reason", "description_finish_reason")
_NAMED_BY_PATH = ("data", "model", "predictions")


def write_report(
    path: str | os.PathLike[str], result: ScoredRun | Comparison, *, thumbnail_seconds: float | None = None
) -> None:
    """
    Write `result` to `path` as one HTML file.

    Args:
        thumbnail_seconds: How long to spend on thumbnails. By default 2% of the runs' time, from 0.1 to 1 second.
    """
    comparison = _public(result if isinstance(result, Comparison) else Comparison(runs=[result], differences=[]))
    runs, templates = comparison.runs, _templates()
    thumbnails = make_thumbnails(runs, _PAGE_SIZE, thumbnail_seconds)
    script = templates.get_template("examples.js.jinja").render()
    page = templates.get_template("page.html.jinja").render(
        runs=runs,
        differences=comparison.differences,
        left_out=comparison.left_out,
        difference_charts=difference_charts(comparison.differences),
        breakdowns=breakdown_charts([run.scores.breakdowns for run in runs]),
        matrices=[(run, confusion_matrix(run.scores.classes)) for run in runs if run.scores.classes],
        has_cost=any(run.scores.paths or any(dataclasses.astuple(run.scores.cost)) for run in runs),
        settings=_settings_table(runs),
        thumbnails=thumbnails,
        examples=_columns(runs) | {"pageSize": _PAGE_SIZE, "media": thumbnails.by_row, "images": thumbnails.images},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replacing(Path(path)) as scratch:
        # A reply may hold half a surrogate pair, which UTF-8 cannot.
        scratch.write_bytes(page.encode(errors="backslashreplace"))


def _public(comparison: Comparison) -> Comparison:
    """The page is made to be shared, so files and folders go by their last names."""
    names = _shortest_names([run.name for run in comparison.runs])
    runs = []
    for run in comparison.runs:
        paths = {key: _last_name(run.settings[key]) for key in _NAMED_BY_PATH if run.settings.get(key)}
        judgement = run.judgement and dataclasses.replace(run.judgement, judge=_last_name(run.judgement.judge))
        runs.append(dataclasses.replace(run, name=names[run.name], settings=run.settings | paths, judgement=judgement))
    left_out = {names[name]: count for name, count in comparison.left_out.items()}
    return dataclasses.replace(comparison, runs=runs, left_out=left_out)


def _last_name(name: str) -> str:
    """Only a path is cut. A Hub id or a name such as "a/b" shows no place on this disk."""
    is_path = re.fullmatch(r"(?:[A-Za-z]:|~|\.\.?)?[/\\].*|[\w.-]+(?:[/\\][\w .-]+){2,}", name)
    return Path(name).name if is_path else name


def _shortest_names(names: list[str]) -> dict[str, str]:
    """Each path keeps as many of its last names as it takes to tell the runs apart."""
    for length in itertools.count(1):
        short = {name: name if _last_name(name) == name else "/".join(Path(name).parts[-length:]) for name in names}
        if len(set(short.values())) == len(short) or length > max(map(len, names)):
            break
    return short


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    templates.filters["number"] = lambda value, spec=",": "\N{EN DASH}" if value is None else format(value, spec)
    return templates


def _columns(runs: Sequence[ScoredRun]) -> dict[str, Any]:
    """The examples as a list for each field, which is smaller and quicker to read than an object for each row."""
    rows = runs[0].rows
    tag_names = dict.fromkeys(name for row in rows for name in row.tags)
    return {
        **_by_field(rows, "id", "context", "question", "choices", "gold"),
        "tags": [{"name": name, "values": [row.tags.get(name) for row in rows]} for name in tag_names],
        "runs": [
            {"name": run.name, "verdict": _verdicts(run)}
            | _by_field(run.rows, "answer", "score")
            | _by_field([row.prediction for row in run.rows], *_PREDICTION_FIELDS)
            | {"error": [row.prediction.error and without_folders(row.prediction.error) for row in run.rows]}
            for run in runs
        ],
    }


def _by_field(rows: Sequence[object], *fields: str) -> dict[str, list[Any]]:
    return {field: [getattr(row, field) for row in rows] for field in fields}


def _verdicts(run: ScoredRun) -> list[dict[str, Any]] | None:
    if run.judgement is None:
        return None
    by_id = {row.id: row for row in run.judgement.rows}
    return [
        {"failure": row.failure}
        if row.failure
        else {"reply": fmean(row.reply_marks), "reference": fmean(row.reference_marks)}
        for row in (by_id[scored.id] for scored in run.rows)
    ]


def _settings_table(runs: Sequence[ScoredRun]) -> dict[str, list[str]]:
    """Each setting's value in each run, or just one value if they agree."""
    flat = [dict(_flatten(run.settings)) for run in runs]
    table = {name: [settings.get(name, "") for settings in flat] for names in flat for name in names}
    return {name: values if len(set(values)) > 1 else values[:1] for name, values in table.items()}


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
