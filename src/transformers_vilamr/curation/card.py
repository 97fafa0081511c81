"""The data set's card, with its plot of the scores."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import xxhash
from huggingface_hub import DatasetCardData

from ..data.sources import find_source
from ..runs.writing import replacing
from . import folder as files
from .settings import STEPS, Settings
from .summary import CurationSummary

_WORK = {
    "describe": "Described the media",
    "rewrite": "Rewrote the rationale",
    "verify": "Scored the rationale",
    "group": "Named the task type, which decides the pool",
}
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$]")


def write_card(folder: Path, summary: CurationSummary, settings: Settings) -> None:
    models = sorted({model for counts in summary.labelled.values() for model in counts})
    metadata = DatasetCardData(
        task_categories=["visual-question-answering"],
        annotations_creators=["machine-generated"] if models else None,
        tags=["vilamr", *["model-labelled"] * bool(models)],
        configs=[_config(folder)],
    )
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(folder.resolve().name)}",
        "Made with `vilamr curate` from transformers-vilamr.",
        *_labels(summary, models),
        *_counts(summary),
        *_scores(folder, summary, settings),
        *_sources(summary, settings),
        "## Use",
        '```python\ndataset = datasets.load_dataset("path/to/this/folder", split="train")\n```',
        "In a recipe for `vilamr train`, give the folder as `dataset_name`.",
    ]
    with replacing(folder / files.CARD) as partial:
        partial.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _config(folder: Path) -> dict[str, object]:
    """`datasets` caches a folder by its name and this alone, so without the digest it would load earlier rows."""
    with (folder / files.KEPT).open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    data_files = [{"split": "train", "path": files.KEPT}]
    return {"config_name": "default", "data_files": data_files, "description": f"Content {digest}"}


def _labels(summary: CurationSummary, models: list[str]) -> list[str]:
    if not models:
        return ["No model was called. The labels come from the sources, or from a rule."]
    rows = [(_WORK[step], *entry) for step in STEPS for entry in summary.labelled.get(step, {}).items()]
    kept_original = " `original_rationale` holds the source's own text." if "rewrite" in summary.labelled else ""
    return [
        f"This data set is **model-labelled**, by {' and '.join(map(_text, models))}, and no person has checked those "
        f"labels. Media, questions and answers come from the sources.{kept_original}",
        _table(["Work", "Model", "Rows"], rows),
    ]


def _counts(summary: CurationSummary) -> list[str]:
    rows = [
        ("Kept", summary.kept),
        *((f"Kept, in the {pool} pool", count) for pool, count in sorted(summary.pools.items())),
        ("Dropped", summary.dropped),
        *((f"Dropped: {reason}", count) for reason, count in summary.dropped_for.most_common()),
        ("Failed, without a verdict", summary.failed),
        *((f"Failed in {reason}", count) for reason, count in summary.failed_for.most_common()),
        ("All", summary.rows),
    ]
    limit = f" A limit left out {summary.beyond_limit:,} more." if summary.beyond_limit else ""
    checked = ", ".join(map(_text, summary.benchmarks))
    return [
        "## Counts",
        _table(["Outcome", "Rows"], rows),
        f"`{files.DROPPED}` and `{files.FAILED}` list the rows that were not kept.{limit}",
        "## Leak check",
        f"Checked against {checked}. `{files.LEAKS}` lists the overlaps." if checked else "None was run.",
        *([_table(["Overlap", "Rows"], summary.leaks.items())] if summary.leaks else []),
    ]


def _scores(folder: Path, summary: CurationSummary, settings: Settings) -> list[str]:
    if not any(summary.score_counts):
        (folder / files.PLOT).unlink(missing_ok=True)
        return []
    threshold = settings.threshold if "verify" in settings.steps else None
    _plot(folder / files.PLOT, summary.score_counts, threshold)
    seen = "the media" if settings.verify_with_image else "a description of the media"
    rule = "" if threshold is None else f" The verifier saw {seen}, and rows below {threshold:g} were dropped."
    return [
        "## Scores",
        f"`mean_score` is the mean of `faithfulness`, `relevance` and `completeness`.{rule}",
        f"![A histogram of the mean scores]({files.PLOT})",
    ]


def _sources(summary: CurationSummary, settings: Settings) -> list[str]:
    rows = []
    for name, counts in sorted(summary.sources.items()):
        source = find_source(name)
        title = f"{source.title} ({source.home})" if source else name or "unnamed"
        licence = source.licence if source else settings.licence or "not given"
        rows.append((title, licence, counts["kept"], counts["dropped"], counts["failed"]))
    return [
        "## Sources and licences",
        _table(["Source", "Licence", "Kept", "Dropped", "Failed"], rows),
        "Each row stays under its source's licence. The images may have terms of their own, and so may a model's "
        "output.",
    ]


def _plot(path: Path, counts: list[int], threshold: float | None) -> None:
    from matplotlib.figure import Figure  # Slow to import, and needed only now.
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(6, 2.8), dpi=120)
    figure.subplots_adjust(left=0.13, right=0.97, bottom=0.18, top=0.9)
    axes = figure.subplots()
    width = 1 / len(counts)
    axes.bar([index * width for index in range(len(counts))], counts, width, align="edge", edgecolor="white")
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
        axes.annotate(f"threshold {threshold:g}", (threshold, 1.02), xycoords=axes.get_xaxis_transform(), ha="center")
    axes.set(xlim=(0, 1), xlabel="Mean score", ylabel="Rows")
    axes.yaxis.set_major_locator(MaxNLocator(nbins=5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(path) as partial:
        figure.savefig(partial)


def _table(headings: list[str], rows: Iterable[Sequence[str | int]]) -> str:
    cells = [[f"{cell:,}" if isinstance(cell, int) else _text(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *cells])


def _text(text: str) -> str:
    """On one line, and with no effect in Markdown."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
