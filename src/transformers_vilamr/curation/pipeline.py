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
from ..errors import InputError
from ..generation.endpoint import Endpoint, read_api_key
from ..generation.identity import model_settings
from ..generation.requests import Completion
from ..runs.fingerprints import digest
from ..runs.replies import Entry, Memo
from .prompts import with_reminder
from .replies import InvalidReply, visible_text
from .rows import CurationRow, Exit
from .settings import Settings, Step
from .steps import CALL_FOR, Call, missing_field


class StepModel:
    """The model that answers a step's calls."""

    def __init__(self, model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None) -> None:
        self.model, self.processor = model, processor
        if isinstance(model, Endpoint):
            read_api_key(model)  # A missing key shows now, and not after another model's whole pass.
            # Without its URL, since a long run's server may come back at another.
            name, self.fingerprint = model.model, digest([model.model, dict(model.extra_body)])
        elif isinstance(model, str) or processor is None:
            raise InputError("A model is an `Endpoint`, or a loaded model with its processor.")
        else:
            name, self.fingerprint = model.name_or_path, digest([model_settings(model, processor)])
        # The way to a folder on this disk is nothing to publish.
        is_path = Path(name).is_absolute() or name.startswith((".", "~")) or Path(name).is_dir()
        self.name = (Path(name).name if is_path else name) or type(model).__name__
        if getattr(model, "peft_config", None):
            self.name += " with an adapter"


@dataclasses.dataclass(frozen=True)
class OpenCall(Call):
    """A call that has no usable reply yet."""

    key: str
    is_retry: bool


@dataclasses.dataclass(kw_only=True)
class Pipeline:
    """
    Attributes:
        attempt: Names this run, and its restarts after a kill. Only failures of other attempts are tried again.
        pools: What the user's rule says, by position.
        removed: The rows that the leak check removes, by position.
    """

    records: CheckedRecords
    settings: Settings
    labellers: Mapping[Step, StepModel]
    memo: Memo
    attempt: str
    pools: Sequence[str | None]
    removed: Mapping[int, Exit]

    def start(self, position: int) -> CurationRow:
        row = CurationRow(self.records, position)
        row.exit = self.removed.get(position) or missing_field(row.record, self.settings)
        if self.pools and self.pools[position]:
            row.record["pool"] = self.pools[position]
            row.notes.pop("group", None)
        return row

    def advance(self, row: CurationRow) -> OpenCall | None:
        """Apply the saved replies, and give the call that the row needs next. None once it has reached its end."""
        while not row.exit and row.steps_done < len(self.settings.steps):
            call = CALL_FOR[self.settings.steps[row.steps_done]](row, self.settings)
            if call and (open_call := self._replay(call, row)):
                return open_call
            row.steps_done += 1
        return None

    def finished_rows(self) -> Iterator[CurationRow]:
        for position in range(len(self.records)):
            row = self.start(position)
            self.advance(row)
            yield row

    def save(self, call: OpenCall, row: CurationRow, result: Completion | Exception) -> Exit | None:
        """Keep the result of a call, and take the row past it. Gives the failure, if it is one."""
        entry: Entry = {"row": row.record["id"], "step": call.step, "model": self.labellers[call.step].name}
        if isinstance(result, Exception):
            entry["error"] = _encodable(getattr(result, "reason", str(result)))
        else:
            entry |= {"text": _encodable(result.text), "cut_off": result.finish_reason == "length"}
        self.memo.put(call.key, entry | {"attempt": self.attempt})
        failure = self._apply(call, row, entry)
        row.exit = row.exit or failure
        row.steps_done += 1
        return failure

    def _replay(self, call: Call, row: CurationRow) -> OpenCall | None:
        media_keys = row.media_keys if media_parts(call.messages) else []
        key = digest([self.labellers[call.step].fingerprint, call.step, _texts(call.messages), media_keys])
        if (entry := self.memo.get(key)) is None:
            return OpenCall(call.step, call.messages, call.apply, key, is_retry=False)
        if (failure := self._apply(call, row, entry)) is None:
            return None
        if entry["attempt"] == self.attempt:
            row.exit = failure
            return None
        messages = with_reminder(call.messages, failure.detail) if failure.reply is not None else call.messages
        return OpenCall(call.step, messages, call.apply, key, is_retry=True)

    def _apply(self, call: Call, row: CurationRow, entry: Entry) -> Exit | None:
        if "error" in entry:
            return Exit("failed", f"{call.step}: no reply", entry["error"])
        try:
            call.apply(visible_text(entry["text"], entry["cut_off"]))
        except InvalidReply as problem:
            kind = "reply cut off" if entry["cut_off"] else "invalid reply"
            return Exit("failed", f"{call.step}: {kind}", str(problem), entry["text"])
        row.notes.setdefault(call.step, {})[f"{call.step}_model"] = self.labellers[call.step].name
        return None


def _texts(messages: list[Message]) -> list[list[str]]:
    return [[message["role"], *(part.get("text") for part in message["content"])] for message in messages]


def _encodable(text: str) -> str:
    """A server may send half of a surrogate pair, which the output could not hold."""
    return text.encode(errors="replace").decode()
