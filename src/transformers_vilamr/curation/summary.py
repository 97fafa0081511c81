"""The counts of a curation run, and the plan of a dry one."""

import dataclasses
from collections import Counter

from ..errors import counted
from .rows import CurationRow

_SCORE_BINS = 20


@dataclasses.dataclass(kw_only=True)
class CurationSummary:
    """
    What became of the rows. `kept`, `dropped` and `failed` add up to `rows`.

    Attributes:
        rows: How many were curated.
        beyond_limit: How many more the data has.
        dropped_for: Dropped rows, by reason.
        failed_for: Failed rows, by step and cause.
        pools: Kept rows, by pool.
        sources: For each source, its rows by status.
        labelled: For each step, the rows that have a valid result, by the model that gave it.
        benchmarks: The names of the leak check's benchmarks.
        leaks: Rows by benchmark and by what they share with it.
        score_counts: Verified rows in 20 bins of their mean score, from 0 to 1.
        calls: The calls that this run sent, by step. In a dry run, the most that it would send.
        pending: In a dry run, the rows that still need a call. They are none of the three above.
        first_prompts: In a dry run, the first prompt of each step.
    """

    rows: int = 0
    kept: int = 0
    dropped: int = 0
    failed: int = 0
    beyond_limit: int = 0
    dropped_for: Counter[str] = dataclasses.field(default_factory=Counter)
    failed_for: Counter[str] = dataclasses.field(default_factory=Counter)
    pools: Counter[str] = dataclasses.field(default_factory=Counter)
    sources: dict[str, Counter[str]] = dataclasses.field(default_factory=dict)
    labelled: dict[str, Counter[str]] = dataclasses.field(default_factory=dict)
    benchmarks: list[str] = dataclasses.field(default_factory=list)
    leaks: Counter[str] = dataclasses.field(default_factory=Counter)
    score_counts: list[int] = dataclasses.field(default_factory=lambda: [0] * _SCORE_BINS)
    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    pending: int = 0
    first_prompts: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, row: CurationRow, is_pending: bool = False) -> None:
        self.rows += 1
        for leak in row.leaks:
            self.leaks[f"{leak.benchmark}: same {leak.shares} ({'removed' if leak.removes else 'reported only'})"] += 1
        if is_pending:
            self.pending += 1
            return
        setattr(self, row.status, getattr(self, row.status) + 1)
        if row.exit:
            (self.dropped_for if row.status == "dropped" else self.failed_for)[row.exit.reason] += 1
        elif row.record["pool"]:
            self.pools[row.record["pool"]] += 1
        self.sources.setdefault(row.record["source"] or "", Counter())[row.status] += 1
        for step, notes in row.notes.items():
            self.labelled.setdefault(step, Counter())[notes[f"{step}_model"]] += 1
        if (score := row.notes.get("verify", {}).get("mean_score")) is not None:
            self.score_counts[min(int(round(score * _SCORE_BINS, 6)), _SCORE_BINS - 1)] += 1

    def __str__(self) -> str:
        total = counted(self.rows, "row") + (f" of {self.rows + self.beyond_limit:,}" if self.beyond_limit else "")
        pending = f", {self.pending:,} still to do" if self.pending else ""
        lines = [f"{total}: {self.kept:,} kept, {self.dropped:,} dropped, {self.failed:,} failed{pending}."]
        for title, counts in [
            ("Kept", self.pools),
            ("Dropped", self.dropped_for),
            ("Failed", self.failed_for),
            ("Leak check", self.leaks),
            ("Calls to send, at most" if self.pending else "Calls sent", self.calls),
        ]:
            lines += [f"{title}:", *(f"{count:>9,}  {name}" for name, count in counts.items())] if counts else []
        return "\n".join(lines)
