"""Questions together with the way to score them."""

import dataclasses
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets

from .. import media
from ..chat.answers import read_reference
from ..data.benchmarks import BENCHMARKS, Benchmark, load_questions
from ..data.benchmarks.mmbench import write_submission
from ..data.checking import has_any_media
from ..data.joining import Name, join, load_each, names_in
from ..data.tables.arrow import iterate_rows
from ..errors import InputError
from ..runs.writing import replacing, write_json
from .folder import REPORT, EvaluationFolder
from .judge.scores import Judgement
from .judge.verdicts import Judge, check_judgeable, judge_replies
from .report import write_report
from .results import Prediction, ScoredRow, ScoredRun
from .scoring.metrics import Metric, load_metric
from .scoring.official import RecordMetric
from .scoring.rows import JUDGE, QUESTION_GROUP, score_answer, score_row, summarize

type Data = Name | Sequence[Name] | datasets.Dataset | Iterable[Mapping[str, Any]]

_HIGHEST_MARK = 10
SHORT_ANSWER = "Answer with only a number, a word or a short phrase."
_FOR_SHORT_ANSWERS = ("exact", "numeric", "math", "relaxed", "anls", "vqa", "tabmwp", "mathvista")


class Task:
    """
    Its constructor finds the mistakes that would stop the scoring after the model has run. It opens no media.

    Attributes:
        dataset: The records.
        questions: The records without their media, so that they fit in memory.
        open_instruction: What closes an open question that is answered without reasoning, under every strategy alike.
            Defaults to the benchmark's. None leaves it to the model's prompts.
        suggested_instruction: The same for a model with no prompts of its own: what the scoring needs, if anything.
    """

    def __init__(
        self,
        data: Data,
        metric: str | Metric | None = None,
        judge: Judge | None = None,
        limit: int | None = None,
        open_instruction: str | None = None,
        **load_options: Any,
    ) -> None:
        names = names_in(data)
        self.name = ", ".join(os.fspath(name) for name in names) or "data"
        if len(names) > 1:
            parts = load_each(names, **load_options)
            self.dataset = join(parts)
        else:
            self.dataset = load_questions(names[0] if names else data, **load_options)
            parts = {self.name: self.dataset} if names else {}
        self.questions = [_without_media(record) for record in iterate_rows(self.dataset)]
        self._all_rows = len(self.questions)
        self._is_joined = len(parts) > 1
        self.files_without_media = [label for label, part in parts.items() if not has_any_media(part)]
        self.is_text_only = bool(parts) and len(self.files_without_media) == len(parts)
        self.judge = judge
        open_rows = [question for question in self.questions if not question["choices"]]
        benchmarks = {BENCHMARKS.get(source) for source in {question["source"] for question in open_rows}}
        self._choose_metric(metric, open_rows, benchmarks)
        usual = {benchmark.open_instruction if benchmark else None for benchmark in benchmarks}
        self.open_instruction = usual.pop() if open_instruction is None and len(usual) == 1 else open_instruction
        self.suggested_instruction = _instruction_for(open_rows, self.metric_name)
        if limit is not None:
            if limit < 1:
                raise InputError("`limit` must be at least 1.")
            # The sample is random because benchmarks are sorted by topic.
            keys = list(dict.fromkeys(map(question_key, self.questions)))
            self.keep(set(random.Random(0).sample(keys, min(limit, len(keys)))))

    def keep(self, keys: set[object]) -> None:
        """Narrow the task to these questions, by `question_key`."""
        kept = [position for position, question in enumerate(self.questions) if question_key(question) in keys]
        if len(kept) < len(self.questions):
            self.dataset, self.questions = self.dataset.select(kept), [self.questions[position] for position in kept]

    def score(
        self, name: str, predictions: Sequence[Prediction], settings: dict[str, Any], folder: EvaluationFolder | None
    ) -> ScoredRun:
        """`predictions` are in the order of the questions. The results and the report go to `folder`."""
        rows: list[ScoredRow] = []
        clusters: dict[object, str] = {}  # A question's rotations share one, even if each has a copy of the image.
        for question, prediction in zip(self.questions, predictions, strict=True):
            cluster = clusters.setdefault(question_key(question), prediction.media_key or question["cluster"])
            rows.append(score_row(question, prediction, self._metric, cluster))
        judgement = None
        if self.judge and folder:
            texts, tokens = [one.text for one in predictions], [one.description_tokens or 0 for one in predictions]
            judgement = judge_replies(self.judge, self.dataset, texts, folder.path / "verdicts.jsonl", tokens)
            rows = _with_marks(rows, judgement)
        scores = summarize(rows, self.metric_name)
        run = ScoredRun(
            name=name, scores=scores, rows=rows, settings=settings, judgement=judgement, examples=self.dataset
        )
        if folder:
            folder.save_results(run)
            self._write_submission(rows, folder.path)
            write_report(folder.path / REPORT, run)
        return run

    def _choose_metric(
        self, metric: str | Metric | None, open_rows: list[dict[str, Any]], benchmarks: set[Benchmark | None]
    ) -> None:
        if metric is None:
            defaults = {benchmark.metric if benchmark else "exact" for benchmark in benchmarks}
            if len(defaults) > 1 and not self.judge:
                raise InputError("The data mixes benchmarks that have different metrics. Split it, or give `metric`.")
            metric = JUDGE if self.judge else next(iter(defaults), "exact")
        elif not open_rows:
            raise InputError("`metric` scores open questions, but every row has choices. Leave it out.")
        if self.judge and metric != JUDGE:
            raise InputError("Give a `judge` or a `metric`, not both.")
        self.metric_name = metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
        self._metric = None if metric == JUDGE else load_metric(metric)

        if self._metric is None:
            if len(open_rows) < len(self.questions):
                raise InputError("A judge marks open questions, but some rows have choices. Evaluate those apart.")
            check_judgeable(self.questions)
            return
        # Some metrics ask something of every row, such as a number. A user's function may be slow, and gets one trial.
        answered = [question for question in open_rows if question["answer"] is not None]
        checks_all = self.metric_name.startswith("numeric") or isinstance(self._metric, RecordMetric)
        for question in answered if checks_all else answered[:1]:
            score_answer(read_reference(question["answer"]), question, self._metric)

    def _write_submission(self, rows: list[ScoredRow], folder: Path) -> None:
        answers = {row.id: row.answer for row in rows}
        # An upload of a part would be scored as the whole, and joined files have other ids than their publishers'.
        if len(rows) < self._all_rows or self._is_joined:
            return
        if {question["source"] for question in self.questions} <= {name for name in BENCHMARKS if "mmbench" in name}:
            with replacing(folder / "submission.xlsx") as scratch:
                write_submission(self.dataset, answers, scratch)
        elif any(row.gold is None and row.score is None for row in rows):
            write_json(folder / "submission.json", answers)


def question_key(question: Mapping[str, Any]) -> object:
    """Rows with the same key count as one question, as the rotations of an MMBench question do."""
    return question["tags"].get(QUESTION_GROUP) or (question["id"],)


def _instruction_for(open_rows: list[dict[str, Any]], metric_name: str) -> str | None:
    if not open_rows:
        return None
    # These rows are for a judge, which may be added later. It would mark down a strategy that asks for one sentence.
    if all(row["tags"].get("annotation") for row in open_rows):
        return ""
    return SHORT_ANSWER if metric_name.partition(":")[0] in _FOR_SHORT_ANSWERS else None


def _without_media(record: dict[str, Any]) -> dict[str, Any]:
    names = [cell["path"] or media.content_key(cell) for cell in (*record.pop("images"), *record.pop("audios"))]
    return record | {"cluster": "|".join(names) or f"id {record['id']}"}


def _with_marks(rows: list[ScoredRow], judgement: Judgement) -> list[ScoredRow]:
    marks = [row.reply_marks for row in judgement.rows]
    return [
        dataclasses.replace(row, score=sum(pair) / len(pair) / _HIGHEST_MARK if pair else None)
        for row, pair in zip(rows, marks, strict=True)
    ]
