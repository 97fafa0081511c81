"""The four steps. Each looks at a row, and gives the call that it needs, if any."""

import dataclasses
import statistics
from collections.abc import Callable

from ..chat.messages import Message
from ..data.record import UNDERSTANDING, Record, has_media
from . import prompts, replies
from .rows import CurationRow, Exit
from .settings import Settings, Step
from .task_types import POOL_OF_TYPE


@dataclasses.dataclass(frozen=True)
class Call:
    """What a step asks a model. The pipeline fills in its `key` in the cache, and whether it has failed before."""

    step: Step
    messages: list[Message]
    apply: Callable[[str], None]  # Changes the row as the reply says, or raises `InvalidReply` and leaves it alone.
    key: str = ""
    is_retry: bool = False


def missing_field(record: Record, settings: Settings) -> Exit | None:
    """This is checked before any call, so that no description is paid for a row that cannot be kept."""
    needed = ("question", "answer", "rationale") if {"rewrite", "verify"} & set(settings.steps) else ()
    return next((Exit("dropped", f"no {field}") for field in needed if not str(record.get(field) or "").strip()), None)


def describe(row: CurationRow, settings: Settings) -> Call | None:
    if row.record["description"] or not has_media(row.record):
        return None

    def apply(text: str) -> None:
        row.record["description"] = text

    return Call("describe", prompts.describe_messages(row.record, settings.prompts), apply)


def rewrite(row: CurationRow, settings: Settings) -> Call:
    def apply(text: str) -> None:
        reasoning, is_right = replies.read_rewrite(text, row.record)
        row.notes.setdefault("rewrite", {}).setdefault("original_rationale", row.record["rationale"])
        row.notes.pop("verify", None)  # An earlier run's scores were for another text.
        if is_right:
            row.record["rationale"] = reasoning
        else:
            row.exit = Exit("dropped", "rewrite ends in another answer", f"expected {row.record['answer']}", text)

    return Call("rewrite", prompts.rewrite_messages(row.record, settings.prompts), apply)


def verify(row: CurationRow, settings: Settings) -> Call:
    def apply(text: str) -> None:
        scores = replies.read_scores(text)
        mean = round(statistics.fmean(scores.values()), 9)  # Otherwise 0.5, 0.6 and 0.7 could fall short of 0.6.
        row.notes["verify"] = {**scores, "mean_score": mean}
        if mean < settings.threshold:
            row.exit = Exit("dropped", "score below the threshold", f"{mean:.3g} < {settings.threshold:g}")

    return Call("verify", prompts.verify_messages(row.record, settings.prompts, settings.verify_with_image), apply)


def group(row: CurationRow, settings: Settings) -> Call | None:
    if row.record["pool"]:
        return None
    if not row.record["question"].strip():  # A row without a question is a caption.
        row.record["pool"] = UNDERSTANDING
        return None

    def apply(text: str) -> None:
        task_type = replies.read_task_type(text)
        row.notes["group"] = {"task_type": task_type}
        row.record["pool"] = POOL_OF_TYPE[task_type]

    return Call("group", prompts.group_messages(row.record, settings.prompts), apply)


CALL_FOR: dict[Step, Callable[[CurationRow, Settings], Call | None]] = {
    "describe": describe,
    "rewrite": rewrite,
    "verify": verify,
    "group": group,
}
