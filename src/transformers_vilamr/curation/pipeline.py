"""
Taking a row through the steps as far as the saved replies reach.

A row's state is never stored. It follows from the row and the replies, so a restart, a new threshold, a dry run and
the writing of the output are all the same replay.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

lazy from transformers import PreTrainedModel, ProcessorMixin

from ..chat.messages import Message, media_parts
from ..data.checking import CheckedRecords
from ..errors import InputError, without_folders
from ..generation.endpoint import Endpoint, read_api_key
from ..generation.identity import model_settings
from ..generation.requests import Completion
from ..runs.fingerprints import digest
from ..runs.journal import Entry, ReplyCache
from .leaks import Leaks
from .prompts import as_text, with_reminder
from .replies import InvalidReply, visible_text
from .rows import CurationRow, Exit
from .settings import Settings, Step
from .steps import CALL_FOR, Call, missing_field
from .summary import CurationSummary


class StepModel:
    """The model that answers a step's calls."""

    def __init__(
        self, model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None, thinking: bool | None
    ) -> None:
        self.model, self.processor = model, processor
        if isinstance(model, Endpoint):
            read_api_key(model)  # A missing key shows now, and not after another model's whole pass.
            # The fingerprint leaves out the URL, since a long run's server may come back at another.
            name, self.fingerprint = model.model, digest([model.model, dict(model.extra_body), *{thinking} - {None}])
        elif isinstance(model, str) or processor is None:
            raise InputError("A model is an `Endpoint`, or a loaded model with its processor.")
        else:
            name, self.fingerprint = model.name_or_path, digest([model_settings(model, processor, thinking)])
        # The card is published, so it must not show where a folder lies on this disk.
        is_path = Path(name).is_absolute() or name.startswith((".", "~")) or Path(name).is_dir()
        self.name = (Path(name).name if is_path else name) or type(model).__name__
        if getattr(model, "peft_config", None):
            self.name += " with an adapter"


@dataclasses.dataclass
class Pipeline:
    """
    Attributes:
        attempt: Names this run, and its restarts after a kill. Only failures of other attempts are tried again.
        pools: The pool that the user's rule gives each row.
    """

    records: CheckedRecords
    settings: Settings
    models: Mapping[Step, StepModel]
    cache: ReplyCache
    attempt: str
    pools: Sequence[str | None]
    leaks: Leaks

    def start(self, position: int) -> CurationRow:
        row = CurationRow(self.records, position)
        row.exit, row.leaks = missing_field(row.record, self.settings), self.leaks.get(position, [])
        for leak in row.leaks:
            if leak.removes:
                row.exit = Exit("dropped", f"also in {leak.benchmark}", f"as '{leak.benchmark_id}'")
        if self.pools[position]:
            row.record["pool"] = self.pools[position]
            row.notes.pop("group", None)
        return row

    def advance(self, row: CurationRow) -> Call | None:
        """Apply the saved replies, and give the call that the row needs next. None once it has reached its end."""
        while not row.exit and row.steps_done < len(self.settings.steps):
            call = CALL_FOR[self.settings.steps[row.steps_done]](row, self.settings)
            if call and (open_call := self._replay(call, row)):
                return open_call
            row.steps_done += 1
        return None

    def finished_rows(self) -> Iterator[CurationRow]:
        for row in map(self.start, range(len(self.records))):
            self.advance(row)
            yield row

    def plan(self, summary: CurationSummary) -> None:
        """Count the calls that a run would send if every new reply were valid and every row passed."""
        counted: set[str] = set()
        for row in map(self.start, range(len(self.records))):
            summary.add(row, is_pending=self.advance(row) is not None)
            while call := self.advance(row):
                if call.step not in summary.first_prompts:
                    summary.first_prompts[call.step] = as_text(call.messages)
                summary.calls[call.step] += call.key not in counted
                counted.add(call.key)
                # The key keeps apart the later calls that these replies would go into.
                if call.step == "describe":
                    row.record["description"] = f"(the description, {call.key})"
                elif call.step == "rewrite":
                    row.record["rationale"] = f"(the rewrite, {call.key})"
                row.steps_done += 1

    def save(self, call: Call, row: CurationRow, result: Completion | Exception) -> Exit | None:
        """Keep the result of a call, and take the row past it. Gives the failure, if it is one."""
        entry: Entry = {"row": row.record["id"], "step": call.step, "model": self.models[call.step].name}
        if isinstance(result, Exception):
            entry["error"] = _encodable(without_folders(getattr(result, "reason", str(result))))
        else:
            entry |= {"text": _encodable(result.text), "cut_off": result.finish_reason == "length"}
        self.cache.put(call.key, entry | {"attempt": self.attempt})
        failure = self._apply(call, row, entry)
        row.exit = row.exit or failure
        row.steps_done += 1
        return failure

    def _replay(self, call: Call, row: CurationRow) -> Call | None:
        media_keys = row.media_keys if media_parts(call.messages) else []
        key = digest([self.models[call.step].fingerprint, call.step, _texts(call.messages), media_keys])
        if (entry := self.cache.get(key)) is None:
            return dataclasses.replace(call, key=key)
        if (failure := self._apply(call, row, entry)) is None:
            return None
        if entry["attempt"] == self.attempt:
            row.exit = failure
            return None
        messages = with_reminder(call.messages, failure.detail) if failure.reply is not None else call.messages
        return dataclasses.replace(call, messages=messages, key=key, is_retry=True)

    def _apply(self, call: Call, row: CurationRow, entry: Entry) -> Exit | None:
        if "error" in entry:
            return Exit("failed", f"{call.step}: no reply", entry["error"])
        try:
            call.apply(visible_text(entry["text"], entry["cut_off"]))
        except InvalidReply as problem:
            kind = "reply cut off" if entry["cut_off"] else "invalid reply"
            return Exit("failed", f"{call.step}: {kind}", str(problem), entry["text"])
        row.notes.setdefault(call.step, {})[f"{call.step}_model"] = self.models[call.step].name
        return None


def _texts(messages: list[Message]) -> list[list[str]]:
    return [[message["role"], *(part.get("text") for part in message["content"])] for message in messages]


def _encodable(text: str) -> str:
    """A server may send half of a surrogate pair, which the output could not hold."""
    return text.encode(errors="replace").decode()
