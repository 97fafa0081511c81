"""An evaluation: checking the data and the folder, generating what is missing, and scoring."""

import collections
import contextlib
import dataclasses
import importlib.metadata
import inspect
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, ProcessorMixin

from ..chat.prompts import Prompts, Strategy
from ..data.checking import check_examples, leave_out_media, no_media_error
from ..data.record import history_for_digest
from ..errors import InputError, RowError, counted
from ..generation.api import generate
from ..generation.backends import processor_for
from ..generation.endpoint import Endpoint
from ..generation.identity import model_settings
from ..generation.strategies import Reply, media_identity
from ..runs.fingerprints import digest
from ..runs.journal import append_entry
from ..runs.writing import write_json
from .comparison import compare
from .folder import REPORT, EvaluationFolder, strategy_folders, summary_of
from .processes import Processes
from .report import write_report
from .results import Comparison, Prediction, ScoredRun
from .task import SHORT_ANSWER, Task

# What a model is shown, besides the media. Answers and tags can be corrected without generating again.
_INPUT_FIELDS = ("id", "question", "context", "system", "instruction", "history", "choices", "description")
_DESCRIPTION_FIELDS = ("description_tokens", "description_finish_reason")
# Spelt out in the record of a run, so that it does not matter whether a caller gives them.
_GENERATE_DEFAULTS = {"seed": 0} | {
    name: inspect.signature(generate).parameters[name].default
    for name in ("max_new_tokens", "max_description_tokens", "confidence_threshold")
}
_PLAIN = str | int | float | list | tuple | dict | None
_LIBRARIES = ("transformers-vilamr", "transformers", "torch")


class Evaluation:
    """Making one does every check that needs no model, so that a mistake shows before the model loads."""

    def __init__(
        self,
        task: Task,
        output_dir: Path,
        strategies: Sequence[Strategy],
        *,
        without_media: bool = False,
        keep_going: bool = False,
        batch_size: int | None = None,
        thinking: bool | None = None,
        image_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """No `strategies` means the model's own. `options` are the other arguments of `generate`."""
        if len(set(strategies)) < len(strategies):
            raise InputError("A strategy is named twice.")
        if unrecordable := [name for name, value in options.items() if not isinstance(value, _PLAIN)]:
            raise InputError(f"`{unrecordable[0]}` is not a plain value, so a run cannot record it. Leave it out.")
        if task.files_without_media and not without_media:
            raise no_media_error(task.files_without_media[0])
        without_media &= not task.is_text_only  # With nothing to leave out, it is an ordinary run.
        self.task, self.output_dir, self.without_media, self.batch_size = task, output_dir, without_media, batch_size
        self.keep_going, self.image_options = keep_going, image_options or None
        self.strategies = [Prompts(strategy=strategy).strategy for strategy in strategies]  # It checks the name.
        named = {name: options.pop(name, None) for name in _GENERATE_DEFAULTS}
        named = _GENERATE_DEFAULTS | {name: value for name, value in named.items() if value is not None}
        self.options = named | options | {"thinking": thinking}
        self.processes = Processes()

        self._records = check_examples(leave_out_media(task.dataset) if without_media else task.dataset)
        self._media_keys: list[str | None] = []
        self._settings = {"command": "eval", "without_media": without_media, "rows": len(task.questions)}
        self._settings |= {"data_digest": digest(self._read_inputs()), **named, "generation_options": options}
        self._settings["image_options"] = self.image_options
        self.processes.on_main(lambda: self._check_folders(self._settings))

    def run(
        self,
        model: PreTrainedModel | Endpoint,
        processor: ProcessorMixin | None,
        prompts: Prompts | None = None,
        model_name: str | None = None,
    ) -> ScoredRun | Comparison:
        processor = processor_for(model, processor, self.image_options)
        prompts = prompts or self.processes.on_main(lambda: self._default_prompts(processor))
        options: dict[str, Any] = self.options | {"prompts": prompts, "batch_size": self.batch_size}
        generate(model, processor, [], **options)  # A mistaken option must not be recorded.
        wording = {name: text for name, text in dataclasses.asdict(prompts).items() if name != "strategy"}
        settings = self._settings | {"prompts": wording, "thinking": None}
        settings |= model_settings(model, processor, options["thinking"])
        notes = {"data": self.task.name, **_describe_model(model, model_name), "processes": self.processes.count}
        notes |= {
            "batch_size": self.batch_size,
            "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        }

        with contextlib.ExitStack() as stack:
            self.processes.on_main(lambda: stack.enter_context(EvaluationFolder(self.output_dir).locked()))
            self.processes.on_main(lambda: self._check_folders(settings))
            runs = [
                self._run_strategy(model, processor, strategy, options, settings | {"strategy": strategy}, notes)
                for strategy in self.strategies or [prompts.strategy]
            ]
            if len(runs) == 1:
                return runs[0]
            comparison = compare(runs)
            self.processes.on_main(lambda: self._save_comparison(comparison))
            return comparison

    def _default_prompts(self, processor: ProcessorMixin | None) -> Prompts:
        """The model's own, with open questions closed as the user, the benchmark or the scoring asks."""
        own = Prompts.from_processor(processor)

        def closed_with(text: str | None) -> Prompts:
            return own if text is None else dataclasses.replace(own, direct_open=text, described_open=text)

        if self.task.open_instruction is not None or Prompts.are_stored_in(processor):
            return closed_with(self.task.open_instruction)
        # A run keeps the default that it began with, so that it can be resumed and scored anew with another metric.
        [folder, *_] = strategy_folders(self.output_dir) or [EvaluationFolder(self.output_dir)]
        if folder.predictions():
            recorded = folder.read_manifest().get("prompts", {})
            for prompts in map(closed_with, (None, "", SHORT_ANSWER)):
                if all(recorded.get(name) == getattr(prompts, name) for name in ("direct_open", "described_open")):
                    return prompts
        return closed_with(self.task.suggested_instruction)

    def _read_inputs(self) -> Iterator[object]:
        for record in self._records:
            identity = media_identity(record, with_description=True)
            self._media_keys.append(identity and digest([identity]))  # type: ignore[arg-type]
            inputs = {**record, "history": history_for_digest(record)}
            yield [inputs[field] for field in _INPUT_FIELDS], identity

    def _folder(self, strategy: Strategy) -> EvaluationFolder:
        has_subfolders = len(self.strategies) > 1 or strategy_folders(self.output_dir)
        return EvaluationFolder(self.output_dir / strategy if has_subfolders else self.output_dir)

    def _check_folders(self, settings: Mapping[str, Any]) -> None:
        """Strategies may be added to a folder of several, but all of its runs share their other settings."""
        if folders := strategy_folders(self.output_dir):
            for folder in folders:
                folder.check(settings)
        elif len(self.strategies) > 1:
            EvaluationFolder(self.output_dir).check_is_empty()
        else:
            strategy = {"strategy": self.strategies[0]} if self.strategies else {}
            EvaluationFolder(self.output_dir).check({**settings, **strategy})

    def _run_strategy(
        self,
        model: PreTrainedModel | Endpoint,
        processor: ProcessorMixin | None,
        strategy: Strategy,
        options: dict[str, Any],
        settings: dict[str, Any],
        notes: dict[str, Any],
    ) -> ScoredRun:
        folder = self.processes.on_main(lambda: self._folder(strategy))
        recorded, earlier = self.processes.on_main(lambda: (folder.claim(settings, notes), folder.predictions()))
        finished = {row_id: prediction for row_id, prediction in earlier.items() if prediction.error is None}
        if self.processes.rank == 0:
            total = len(self.task.questions)
            print(f"{strategy}: {total - len(finished):,} of {counted(total, 'row')} to answer.", file=sys.stderr)
        if positions := self._own_share(finished):
            journal = folder.journal(self.processes.rank)
            self._answer(model, processor, positions, finished, journal, {"strategy": strategy, **options})
        run = self.processes.on_main(lambda: self._finish(strategy, folder, recorded))
        return dataclasses.replace(run, examples=self.task.dataset)

    def _own_share(self, finished: Mapping[str, Prediction]) -> list[int]:
        """Rows about the same media stay together, so that it is read and described once."""
        groups = collections.defaultdict(list)
        for position, question in enumerate(self.task.questions):
            if question["id"] not in finished:
                groups[self._media_keys[position] or position].append(position)
        return self.processes.share_of(list(groups.values()))

    def _answer(
        self,
        model: PreTrainedModel | Endpoint,
        processor: ProcessorMixin | None,
        positions: list[int],
        finished: Mapping[str, Prediction],
        journal: Path,
        options: dict[str, Any],
    ) -> None:
        # A run that stopped between two questions about an image goes on with the description that it had.
        described = {one.media_key: one for one in finished.values() if one.description_tokens and one.description}
        donors = {position: described.get(self._media_keys[position]) for position in positions}
        examples = self._records.select(
            {position: {"description": donor.description} if donor else {} for position, donor in donors.items()}
        )
        last_reply = time.perf_counter()

        def on_reply(index: int, reply: Reply) -> None:
            nonlocal last_reply
            now, position = time.perf_counter(), positions[index]
            fields = {"seconds": round(now - last_reply, 6), "media_key": self._media_keys[position]}
            if donors[position] and reply.description is not None:
                fields |= {name: getattr(donors[position], name) for name in _DESCRIPTION_FIELDS}
            append_entry(journal, Prediction.from_reply(reply, **fields))
            last_reply = now

        def on_error(index: int, error: Exception) -> None:
            row_id, media_key = self.task.questions[positions[index]]["id"], self._media_keys[positions[index]]
            reason = str(error)
            if isinstance(error, RowError):  # It counts the rows of this process's share.
                reason = f"Row id '{row_id}': {error.reason}"
                if not self.keep_going:
                    raise InputError(f"{reason} Or set --keep-going, to count such rows as wrong.") from None
            append_entry(journal, Prediction(id=row_id, text="", media_key=media_key, error=reason))

        generate(model, processor, examples, on_reply=on_reply, on_error=on_error, **options)

    def _finish(self, strategy: Strategy, folder: EvaluationFolder, settings: dict[str, Any]) -> ScoredRun:
        found, ids = folder.predictions(), [question["id"] for question in self.task.questions]
        if extra := sorted(row_id for row_id in found.keys() - set(ids) if found[row_id].error is None):
            raise InputError(f"'{folder.path}' has a reply for id '{extra[0]}', which the data lacks. Delete its line.")
        if lost := [row_id for row_id in ids if row_id not in found]:
            raise OSError(f"'{folder.path}' lacks {counted(len(lost), 'answered row')}. Every process must see it.")
        predictions = [found[row_id] for row_id in ids]
        folder.merge(predictions)
        if all(prediction.error for prediction in predictions):
            raise InputError(f"No row was answered. {predictions[0].error}")
        name = f"{strategy} without media" if self.without_media else strategy
        return dataclasses.replace(self.task.score(name, predictions, settings, folder), examples=None)

    def _save_comparison(self, comparison: Comparison) -> None:
        write_json(self.output_dir / "comparison.json", summary_of(comparison))
        write_report(self.output_dir / REPORT, comparison)


def _describe_model(model: PreTrainedModel | Endpoint, name: str | None) -> dict[str, Any]:
    if isinstance(model, Endpoint):
        return {"model": model.model}
    return {"model": name or model.name_or_path or type(model).__name__, "device": model.device.type}
