"""A row on its way through the steps."""

import dataclasses
from typing import Any, Literal

from ..data.checking import CheckedRecords
from ..data.loading import row_numbers
from ..data.record import Record, record_media
from ..errors import row_name
from .replies import CRITERIA
from .settings import Step

type Status = Literal["kept", "dropped", "failed"]
type Overlap = Literal["image and question", "question, without an image", "question, with a similar image", "image"]

# The columns that each step adds beside the record's fields, with their types.
NOTE_COLUMNS: dict[Step, dict[str, type]] = {
    "describe": {"describe_model": str},
    "rewrite": {"original_rationale": str, "rewrite_model": str},
    "verify": {**dict.fromkeys(CRITERIA, float), "mean_score": float, "verify_model": str},
    "group": {"task_type": str, "group_model": str},
}


@dataclasses.dataclass(frozen=True)
class Exit:
    """Why a row is not kept. Rows are counted by `reason`, and `detail` is particular to this one."""

    status: Status
    reason: str
    detail: str = ""
    reply: str | None = None  # The model's reply that caused this, if one did.


@dataclasses.dataclass(frozen=True)
class Leak:
    """What a row shares with a row of a benchmark."""

    benchmark: str
    benchmark_id: str
    shares: Overlap

    @property
    def removes(self) -> bool:
        return self.shares in ("image and question", "question, without an image")


class CurationRow:
    def __init__(self, records: CheckedRecords, position: int) -> None:
        self.position = position
        self.record: Record = records[position]
        self.name = row_name(position, self.record["id"], row_numbers(records.rows)[position])
        self.notes = _take_earlier_notes(self.record["tags"])
        self.steps_done = 0
        self.leaks: list[Leak] = []
        self.exit: Exit | None = None

    @property
    def status(self) -> Status:
        return self.exit.status if self.exit else "kept"

    @property
    def media_keys(self) -> list[str]:
        """The digests of the images, and then of the clips."""
        return [medium.digest for medium in record_media(self.record)]

    def note_cells(self) -> dict[str, Any]:
        return {column: value for notes in self.notes.values() for column, value in notes.items()}


def _take_earlier_notes(tags: dict[str, str]) -> dict[Step, dict[str, Any]]:
    """When a curated set is read again, its added columns arrive as tags."""
    return {
        step: {column: kind(tags.pop(column)) for column, kind in columns.items() if column in tags}
        for step, columns in NOTE_COLUMNS.items()
        if f"{step}_model" in tags
    }
