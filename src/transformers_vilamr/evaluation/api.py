"""`evaluate` and `score`."""

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

lazy from transformers import PreTrainedModel, ProcessorMixin

from ..chat.prompts import Prompts, Strategy
from ..errors import InputError, counted
from ..generation.endpoint import Endpoint
from ..runs.fingerprints import digest
from .folder import EvaluationFolder
from .judge.verdicts import Judge
from .pairing import Predictions, pair_predictions
from .results import Comparison, Prediction, ScoredRun
from .scoring.metrics import Metric
from .task import Data, Task, question_key
lazy from .processes import Processes  # These two import torch, which `score` need not wait for.
lazy from .run import Evaluation

Folder = str | os.PathLike[str]


def evaluate(
    model: PreTrainedModel | Endpoint,
    processor: ProcessorMixin | None,
    data: Data,
    strategy: Strategy | Sequence[Strategy] | None = None,
    *,
    output_dir: Folder | None = None,
    source: Folder | None = None,
    media_root: Folder | None = None,
    metric: str | Metric | None = None,
    judge: Judge | None = None,
    without_media: bool = False,
    limit: int | None = None,
    keep_going: bool = False,
    prompts: Prompts | None = None,
    image_options: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    **generate_options: Any,
) -> ScoredRun | Comparison:
    """
    Answer each row of `data`, and score the replies. Under `accelerate launch`, every process makes this call.

    Args:
        model: As for `generate`.
        processor: The model's processor. None for an endpoint.
        data: A benchmark's name, or anything that `load_examples` reads. A list of names and files is scored as one
            data set, with a breakdown by file.
        strategy: As for `generate`. With several, the result is their `Comparison`.
        output_dir: Takes the replies as they come, then the scores and the report. The same call resumes from it.
        source: A local copy of the benchmark, or another Hub id for it.
        media_root: Where the data's relative paths start.
        metric: For open questions: `"exact"`, `"numeric"`, `"numeric:0.01"`, `"numeric:5%"`, `"math"`, `"f1"`,
            `"relaxed"`, `"anls"`, `"vqa"`, or a function of the answer and a reference that gives 0 to 1. Defaults to
            the benchmark's own, or to `"exact"`.
        judge: Marks the replies in the place of a metric, as for AIR-Bench.
        without_media: Leave out images and audio, to see what the text alone gives away.
        limit: Take a fixed random sample of this many questions.
        keep_going: Count a row that a local model cannot take, such as one longer than its context, as failed and
            wrong. Otherwise it is an error.
        prompts: As for `generate`. By default a benchmark's open questions close as its protocol asks.
        image_options: As for `generate`. A run resumes only with the same ones.
        batch_size: As for `generate`. It may change when a run resumes.
        generate_options: The other arguments of `generate`. Here `seed` defaults to 0, so that sampling resumes too.
    """
    strategies = [strategy] if isinstance(strategy, str) else list(strategy or ())
    if output_dir is None and Processes().count > 1:
        raise InputError("Several processes need an `output_dir` that they all see.")
    task = Task(data, metric, judge, limit, source=source, media_root=media_root)
    options = {"without_media": without_media, "keep_going": keep_going, "batch_size": batch_size, **generate_options}
    options["image_options"] = image_options
    with contextlib.nullcontext(output_dir) if output_dir is not None else tempfile.TemporaryDirectory() as folder:
        return Evaluation(task, Path(folder).expanduser(), strategies, **options).run(model, processor, prompts)


def score(
    data: Data,
    predictions: Predictions,
    *,
    output_dir: Folder | None = None,
    metric: str | Metric | None = None,
    judge: Judge | None = None,
    missing: Literal["error", "wrong", "skip"] = "error",
    ignore_extra: bool = False,
    reply_column: str | None = None,
    **load_options: Any,
) -> ScoredRun:
    """
    Score replies that exist already. It needs neither a model nor the media.

    Args:
        data: As for `evaluate`.
        predictions: A file or rows, each with the question's `id` and the reply's `text`; or a run's folder.
        output_dir: Takes the scores and the report, and can be given to `compare`.
        metric: As for `evaluate`.
        judge: As for `evaluate`. It needs an `output_dir` for its verdicts.
        missing: What becomes of a question with no prediction.
        ignore_extra: Whether to pass over predictions whose ids the data lacks.
        reply_column: The field that holds the reply, if its name is not a usual one.
        load_options: For reading `data`, such as `source`, a local copy of a benchmark.
    """
    if missing not in ("error", "wrong", "skip"):
        raise InputError(f"`missing` is '{missing}', but must be 'error', 'wrong' or 'skip'.")
    if judge and output_dir is None:
        raise InputError("A judge needs an output folder, so that no verdict is paid for twice.")
    task = Task(data, metric, judge, **load_options)
    paired = pair_predictions(task.questions, predictions, reply_column, ignore_extra)
    found = {prediction.id: prediction for prediction in paired if prediction}
    unanswered = [question for question in task.questions if question["id"] not in found]
    if unanswered and missing == "error":
        raise InputError(
            f"The predictions leave out {len(unanswered):,} of {counted(len(paired), 'row')}, such as id "
            f"'{unanswered[0]['id']}'. Complete the file, or set --missing to wrong or skip."
        )
    if missing == "skip":  # The whole question goes: some of its rotations are easier than all.
        task.keep(set(map(question_key, task.questions)) - set(map(question_key, unanswered)))
    if not (found and task.questions):
        raise InputError("The predictions answer no whole question of the data. Check that the files belong together.")
    replies = [
        found.get(question["id"]) or Prediction(id=question["id"], text="", error="There is no prediction.")
        for question in task.questions
    ]

    name = os.fspath(predictions) if isinstance(predictions, str | os.PathLike) else "predictions"
    notes = {"data": task.name, "predictions": name, "skipped_rows": len(paired) - len(replies)}
    if output_dir is None:
        return task.score(name, replies, notes, None)
    settings = {
        "command": "score",
        "data_digest": digest([[(question["id"], question["question"]) for question in task.questions]]),
        "predictions_digest": digest([[reply.text for reply in replies]]),
    }
    folder = EvaluationFolder(output_dir)
    with folder.locked():
        return task.score(name, replies, folder.claim(settings, notes), folder)
