"""The folder of a run: what was run, the replies so far, and the results."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from ..chat.prompts import STRATEGIES
from ..errors import InputError
from ..runs.journal import Journal, read_journal
from ..runs.writing import replacing
from .results import Comparison, Prediction, ScoredRun

FORMAT_VERSION = 1
PREDICTIONS, REPORT = "predictions.jsonl", "report.html"
_SETTINGS, _RESULTS = "run.json", "results.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_started(self) -> bool:
        return (self.path / _SETTINGS).is_file()

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse a folder whose work came from other settings."""
        if not self.is_started:
            check_is_empty(self.path)
            return
        saved = self._read(_SETTINGS)
        changed = [name for name, value in json.loads(json.dumps(settings)).items() if saved.get(name) != value]
        # A start that failed before its first reply binds nobody.
        if changed and (saved.get("command") == "score" or any(one.error is None for one in self._predictions())):
            name, remedy = changed[0], "Choose another output folder, or restore what has changed."
            if name.endswith("_digest") or isinstance(settings[name], dict):
                difference = f"differs in its {name.removesuffix('_digest')}"
            else:
                difference = f"has `{name}` {saved.get(name)!r:.100}, not {settings[name]!r:.100}"
            raise InputError(f"'{self.path}' holds a run that {difference}. {remedy}")

    def claim(self, settings: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
        """Record what is run, and return that. A later run must have the same `settings`; `notes` may change."""
        self.check(settings)
        content = json.loads(json.dumps({"format_version": FORMAT_VERSION, **notes, **settings}))
        write_json(self.path / _SETTINGS, content)
        return content

    def journal(self, rank: int) -> Journal:
        return Journal(self.path / (f"predictions.{rank}.jsonl" if rank else PREDICTIONS))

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
        with replacing(self.path / PREDICTIONS) as scratch, Journal(scratch) as journal:
            for prediction in predictions:
                journal.append(fields_of(prediction))
        for part in self._parts():
            part.unlink()

    def save_results(self, run: ScoredRun) -> None:
        results = {"format_version": FORMAT_VERSION, **fields_of(run), "examples": None}
        write_json(self.path / _RESULTS, results, indent=None)
        write_json(self.path / "scores.json", summary_of(run))

    def load_results(self) -> ScoredRun:
        if not self.is_started:
            raise FileNotFoundError(f"'{self.path}' is not the output folder of `vilamr eval` or `vilamr score`.")
        if not (self.path / _RESULTS).is_file():
            raise InputError(f"The run in '{self.path}' has not finished. Repeat its command to resume it.")
        try:
            return pydantic.TypeAdapter(ScoredRun).validate_python(self._read(_RESULTS) | {"name": str(self.path)})
        except pydantic.ValidationError:
            raise InputError(f"'{self.path / _RESULTS}' is damaged. Repeat the run's command to rewrite it.") from None

    def _parts(self) -> list[Path]:
        return sorted(path for path in self.path.glob("predictions.*.jsonl") if path.suffixes[0][1:].isdigit())

    def _predictions(self) -> Iterator[Prediction]:
        adapter = pydantic.TypeAdapter(Prediction)
        for path in (self.path / PREDICTIONS, *self._parts()):
            try:
                yield from map(adapter.validate_python, read_journal(path))
            except pydantic.ValidationError as error:
                field = error.errors()[0]["loc"][0]
                raise InputError(f"A line of '{path}' has no valid `{field}`. Delete it to redo its row.") from None

    def _read(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_bytes())
            version = content["format_version"]
        except ValueError, KeyError, TypeError:
            raise InputError(f"'{self.path / name}' is damaged, or is not ours. Choose another folder.") from None
        if version != FORMAT_VERSION:
            raise InputError(
                f"'{self.path}' has format {version}, but this transformers-vilamr reads {FORMAT_VERSION}. Upgrade it."
            )
        return content


def strategy_folders(path: Path) -> list[RunFolder]:
    """The runs in a folder of several strategies."""
    return [folder for strategy in STRATEGIES if (folder := RunFolder(path / strategy)).is_started]


def check_is_empty(path: Path) -> None:
    """Hidden files, such as our lock, do not count, nor do empty folders."""
    files = (file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
    if path.is_file() or any(files):
        raise FileExistsError(f"'{path}' holds something other than this run. Choose a new or empty output folder.")


def summary_of(result: ScoredRun | Comparison) -> dict[str, Any]:
    """The content of `scores.json` or `comparison.json`: everything but the rows."""
    if isinstance(result, Comparison):
        differences = [dataclasses.asdict(difference) for difference in result.differences]
        return {"runs": {run.name: summary_of(run) for run in result.runs}, "differences": differences}
    summary = dataclasses.asdict(result.scores)
    if result.judgement:
        summary["judgement"] = dataclasses.asdict(dataclasses.replace(result.judgement, rows=[]))
        del summary["judgement"]["rows"]
    return summary


def fields_of(instance: Any) -> dict[str, Any]:
    """`dataclasses.asdict` without its slow copying."""
    return {name: getattr(instance, name) for name in instance.__dataclass_fields__}


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    text = json.dumps(content, indent=indent, ensure_ascii=False, default=fields_of)
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
