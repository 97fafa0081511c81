"""Scored runs on synthetic rows, for the report's tests."""

import dataclasses

from transformers_vilamr.data.record import to_record
from transformers_vilamr.evaluation.judge import scores as judge_scores
from transformers_vilamr.evaluation.results import Prediction, ScoredRun
from transformers_vilamr.evaluation.scoring.metrics import load_metric
from transformers_vilamr.evaluation.scoring.rows import score_row, summarize


def scored_run(examples, replies, name="run", **settings):
    """A reply is its text, or the fields of a `Prediction`."""
    records = [to_record(example, position) for position, example in enumerate(examples)]
    fields = [{"text": reply} if isinstance(reply, str) else reply for reply in replies]
    rows = [
        score_row(record, Prediction(id=record["id"], **reply), load_metric("exact"), record["id"])
        for record, reply in zip(records, fields, strict=True)
    ]
    return ScoredRun(name=name, scores=summarize(rows, "exact"), rows=rows, settings=settings, examples=records)


def judged_run(marks, text="Speech"):
    """The reference gets 8, and each reply its mark. None is a failed verdict. `text` fills every name and reason."""
    run = scored_run([{"question": "Who?", "answer": "A man."}] * len(marks), ["A dog."] * len(marks))
    rows, verdicts = [], []
    for row, mark in zip(run.rows, marks, strict=True):
        verdict = {"reference_marks": (8, 8), "reply_marks": (mark, mark)} if mark else {"failure": text}
        verdicts.append(
            judge_scores.JudgedRow(id=row.id, group=text, task="", description_tokens=7, audio_seconds=2, **verdict)
        )
        rows.append(dataclasses.replace(row, score=mark and mark / 10))
    judgement = judge_scores.summarize(text, verdicts)
    return dataclasses.replace(run, rows=rows, scores=summarize(rows, "judge"), judgement=judgement)


def pets(count, **fields):
    """The answer is always "cat". Even rows are indoors."""
    places = ["indoors", "outdoors"]
    common = {"choices": ["cat", "dog"], "answer": "A", **fields}
    return [
        {"id": f"q{index}", "question": f"Pet {index}?", "tags": {"place": places[index % 2]}, **common}
        for index in range(count)
    ]
