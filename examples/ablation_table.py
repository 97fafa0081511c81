"""Runs on the same questions as a Markdown table, with paired intervals."""

from pathlib import Path

import transformers_vilamr as vilamr

PART_TAG = "part"


def ablation_table(title: str, runs: dict[str, dict[int, Path | vilamr.ScoredRun]]) -> str:
    """`runs` has each by its name and seed. The first name is the baseline, and is paired seed by seed."""
    baseline, *others = runs
    seeds = list(runs[baseline])
    comparisons = {seed: vilamr.compare([runs[name][seed] for name in runs]) for seed in seeds}
    parts = list(comparisons[seeds[0]].runs[0].scores.breakdowns[PART_TAG])

    def columns(result) -> list:
        return [result.figures["accuracy"], *(result.breakdowns[PART_TAG][part] for part in parts)]

    totals = [estimate.total for estimate in columns(comparisons[seeds[0]].runs[0].scores)]
    names = [f"{part} ({total})" for part, total in zip(["All", *parts], totals, strict=True)]
    rows = [[title, "Seed", *names, "Over all"], ["---"] * (len(names) + 3)]
    for seed in seeds:
        scores = columns(comparisons[seed].runs[0].scores)
        rows.append(
            [baseline, str(seed), *(f"{one.value:.1f} ({one.low:.0f} to {one.high:.0f})" for one in scores), ""]
        )
    for index, name in enumerate(others):
        by_seed = {seed: columns(comparisons[seed].differences[index]) for seed in seeds}
        outcome = verdict([(overall.low, overall.high) for overall, *_ in by_seed.values()])
        for seed, changes in by_seed.items():
            cells = [f"{one.value:+.1f} ({one.low:+.1f} to {one.high:+.1f})" for one in changes]
            rows.append([name, str(seed), *cells, outcome if seed == seeds[0] else ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def verdict(intervals: list[tuple[float, float]]) -> str:
    """An interval covers the choice of questions but not the seed, so an effect has to show with each of several."""
    if len(intervals) < 2:
        return "needs a second seed"
    if all(low > 0 for low, _ in intervals):
        return "**better**"
    if all(high < 0 for _, high in intervals):
        return "**worse**"
    return "no difference shown"
