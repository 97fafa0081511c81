"""The folder of an evaluation: what was run, the replies so far, and the results."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from ..chat.prompts import STRATEGIES
from ..errors import InputError
from ..runs.folder import FORMAT_VERSION, RunFolder
from ..runs.journal import read_journal
from ..runs.writing import fields_of, replacing, to_json_line, write_json
from .results import Comparison, Prediction, ScoredRun

PREDICTIONS, REPORT, _RESULTS = "predictions.jsonl", "report.html", "results.json"
PREDICTION_READER = pydantic.TypeAdapter(Prediction)


class EvaluationFolder(RunFolder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "run.json")

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse a folder whose work came from other settings. A start that gave no reply binds nobody."""
        saved = self.read_manifest()
        if "prompts" in saved and "prompts" in settings:  # A later release may have more prompts.
            saved["prompts"] = settings["prompts"] | saved["prompts"]
        if saved.get("command") == "score" or any(one.error is None for one in self._predictions()):
            self.check_is_same_run(saved, settings)

    def claim(self, settings: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
        """Record what is run, and return that. A later run must have the same `settings`; `notes` may change."""
        self.check(settings)
        self.write_manifest({**notes, **settings})
        return self.read_manifest()

    def journal(self, rank: int) -> Path:
        """Each process writes its replies to a file of its own."""
        return self.path / (f"predictions.{rank}.jsonl" if rank else PREDICTIONS)

    def predictions(self) -> dict[str, Prediction]:
        """What any process has written, by id. A reply takes the place of a failure."""
        found: dict[str, Prediction] = {}
        for prediction in self._predictions():
            earlier = found.setdefault(prediction.id, prediction)
            if earlier.error is not None:
                found[prediction.id] = prediction
            elif prediction.error is None and prediction != earlier:
                raise InputError(f"'{self.path}' holds two replies for id '{prediction.id}'. Delete one of the lines.")
        return found

    def merge(self, predictions: Iterable[Prediction]) -> None:
        """One file takes the place of all the processes' files."""
        with replacing(self.path / PREDICTIONS) as partial, partial.open("wb") as file:
            file.writelines(map(to_json_line, predictions))
        for journal in self._other_journals():
            journal.unlink()

    def save_results(self, run: ScoredRun) -> None:
        write_json(self.path / _RESULTS, {"format_version": FORMAT_VERSION, **fields_of(run), "examples": None}, None)
        write_json(self.path / "scores.json", summary_of(run))

    def load_results(self) -> ScoredRun:
        if not self.is_started:
            raise FileNotFoundError(f"'{self.path}' is not the output folder of `vilamr eval` or `vilamr score`.")
        self.read_manifest()  # It refuses a newer format.
        try:
            run = pydantic.TypeAdapter(ScoredRun).validate_python(json.loads((self.path / _RESULTS).read_bytes()))
        except FileNotFoundError:
            raise InputError(f"The run in '{self.path}' has not finished. Repeat its command to resume it.") from None
        except ValueError:
            raise InputError(f"'{self.path / _RESULTS}' is damaged. Repeat the run's command to rewrite it.") from None
        # The first release did not count these.
        cut_off = sum(row.prediction.description_finish_reason == "length" for row in run.rows)
        scores = dataclasses.replace(run.scores, cut_off_descriptions=cut_off)
        return dataclasses.replace(run, name=str(self.path), scores=scores)

    def _other_journals(self) -> list[Path]:
        return sorted(path for path in self.path.glob("predictions.*.jsonl") if path.suffixes[0][1:].isdigit())

    def _predictions(self) -> Iterator[Prediction]:
        for path in (self.path / PREDICTIONS, *self._other_journals()):
            try:
                yield from map(PREDICTION_READER.validate_python, read_journal(path))
            except pydantic.ValidationError as error:
                field = error.errors()[0]["loc"][0]
                raise InputError(f"A line of '{path}' has no valid `{field}`. Delete it to redo its row.") from None


def strategy_folders(path: str | os.PathLike[str]) -> list[EvaluationFolder]:
    """The runs in a folder of several strategies."""
    return [folder for strategy in STRATEGIES if (folder := EvaluationFolder(Path(path, strategy))).is_started]


def summary_of(result: ScoredRun | Comparison) -> dict[str, Any]:
    """The content of `scores.json` or `comparison.json`: everything but the rows."""
    if isinstance(result, Comparison):
        differences = [dataclasses.asdict(difference) for difference in result.differences]
        runs = {run.name: summary_of(run) for run in result.runs}
        return {"runs": runs, "differences": differences, "left_out": result.left_out}
    summary = dataclasses.asdict(result.scores)
    if result.judgement:
        summary["judgement"] = dataclasses.asdict(dataclasses.replace(result.judgement, rows=[]))
        del summary["judgement"]["rows"]
    return summary
