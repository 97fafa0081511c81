"""What can be known before any call: whether the steps suit the data, and how many calls they need."""

from collections.abc import Callable, Mapping

from ..data.cells import to_media
from ..data.checking import CheckedRecords
from ..data.record import POOLS, Record, has_media
from ..errors import InputError
from .pipeline import Pipeline, StepModel
from .prompts import as_text
from .rows import CurationRow
from .settings import Settings, Step
from .steps import CALL_FOR, missing_field
from .summary import CurationSummary

Rule = Callable[[Record], str | None]


def check_steps(
    records: CheckedRecords, settings: Settings, labellers: Mapping[Step, StepModel], rule: Rule | None
) -> list[str | None]:
    """Refuse a run that could not end well. Gives each row's pool according to `rule`."""
    pools: list[str | None] = []
    is_blind = "verify" in settings.steps and "describe" not in settings.steps and not settings.verify_with_image
    usable, lack = 0, None
    for position in range(len(records)):
        row = CurationRow(records, position)
        pools.append(_pool_by_rule(rule, CurationRow(records, position)) if rule else None)
        if lack := missing_field(row.record, settings):
            continue
        usable += 1
        if is_blind and has_media(row.record) and not row.record["description"]:
            raise InputError(
                f"{row.name} has no `description`, so the verifier would know nothing of its media. Add the step "
                "'describe', or set `verify_with_image`."
            )
        row.record["pool"] = pools[-1] or row.record["pool"]
        for step in settings.steps:
            if step not in labellers and CALL_FOR[step](row, settings):
                raise InputError(f"{row.name} needs a model for the step '{step}'. Name one, or leave the step out.")
    if lack and not usable:
        raise InputError(
            f"No row can be rewritten or verified: the last has {lack.reason}. Name the column that holds it, or run "
            "only 'describe' and 'group'."
        )
    return pools


def plan(pipeline: Pipeline, summary: CurationSummary) -> None:
    """Count the calls as if every new reply were valid and every row passed."""
    counted: set[str] = set()
    for position in range(len(pipeline.records)):
        row = pipeline.start(position)
        if (call := pipeline.advance(row)) is None:
            summary.add(row)
            continue
        summary.rows += 1
        summary.pending += 1
        while call:
            if call.key not in counted:
                counted.add(call.key)
                summary.calls[call.step] += 1
                if call.step not in summary.first_prompts:
                    summary.first_prompts[call.step] = as_text(call.messages)
            # The key keeps apart the later calls that these replies would go into.
            if call.step == "describe":
                row.record["description"] = f"(the description, {call.key})"
            elif call.step == "rewrite":
                row.record["rationale"] = f"(the rewrite, {call.key})"
            row.steps_done += 1
            call = pipeline.advance(row)


def _pool_by_rule(rule: Rule, row: CurationRow) -> str | None:
    """`row` is the rule's own, in case it changes it."""
    for field in ("images", "audios"):
        row.record[field] = to_media([medium.source for medium in row.record[field]], field, None)  # type: ignore
    try:
        pool = rule(row.record)
    except Exception as error:
        raise InputError(f"{row.name}: the rule raised {error!r}.") from error
    if pool not in (None, *POOLS):
        raise InputError(f"{row.name}: the rule gave {pool!r:.60}. It must give {POOLS[0]!r}, {POOLS[1]!r} or None.")
    return pool
