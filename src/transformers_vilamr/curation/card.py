"""The data set's card, with its plot of the scores."""

from pathlib import Path

import jinja2
from huggingface_hub import DatasetCardData
lazy from matplotlib.figure import Figure

from ..data.sources import find_source
from ..media import content_key
from ..model.markdown import plain_text
from ..runs.writing import replacing
from .output import KEPT
from .settings import Settings
from .summary import CurationSummary


def write_card(folder: Path, summary: CurationSummary, settings: Settings) -> None:
    models = sorted({model for counts in summary.labelled.values() for model in counts})
    # `datasets` caches a folder by its name and its config, so without a digest there it would load earlier rows.
    content = f"Content {content_key(folder / KEPT)}"
    metadata = DatasetCardData(
        task_categories=["visual-question-answering"],
        annotations_creators=["machine-generated"] if models else None,
        tags=["vilamr", "model-labelled"] if models else ["vilamr"],
        configs=[{"config_name": "default", "data_files": [{"split": "train", "path": KEPT}], "description": content}],
    )
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True)
    environment.filters |= {"text": plain_text, "number": "{:,}".format}
    values = {"metadata": metadata.to_yaml(), "folder_name": folder.resolve().name, "find_source": find_source}
    card = environment.get_template("card.md.jinja").render(values, models=models, summary=summary, settings=settings)
    if any(summary.score_counts):
        _plot(folder / "scores.png", summary.score_counts, settings.threshold if "verify" in settings.steps else None)
    else:
        (folder / "scores.png").unlink(missing_ok=True)
    with replacing(folder / "README.md") as partial:
        partial.write_text(card + "\n")


def _plot(path: Path, counts: list[int], threshold: float | None) -> None:
    figure = Figure(figsize=(6, 2.8), dpi=120)
    figure.subplots_adjust(left=0.13, right=0.97, bottom=0.18, top=0.9)
    axes = figure.subplots()
    width = 1 / len(counts)
    axes.bar([index * width for index in range(len(counts))], counts, width, align="edge", edgecolor="white")
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
        axes.annotate(f"threshold {threshold:g}", (threshold, 1.02), xycoords=axes.get_xaxis_transform(), ha="center")
    axes.set(xlim=(0, 1), xlabel="Mean score", ylabel="Rows")
    axes.locator_params("y", nbins=5, integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(path) as partial:
        figure.savefig(partial)
