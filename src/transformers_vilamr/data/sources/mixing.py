"""Several sources as one data set."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import datasets

from ...errors import InputError
from ..loading import load_examples
from ..tables.arrow import iterate_rows


def mix_sources(
    sources: Iterable[datasets.Dataset],
    *,
    where: Callable[[dict[str, Any]], bool] | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
) -> datasets.Dataset:
    """
    Join data sets of records, in their order. Each id gains its row's `source` in front, as in "vcr/train-7".

    Args:
        sources: From `load_source` or `load_examples`.
        where: Keeps the records for which it is true.
        sizes: The most rows to keep of each named source. They are drawn at random, from those that `where` keeps.
        seed: Decides the draw. A source's draw does not depend on what it is mixed with.
    """
    parts, sizes = [load_examples(source) for source in sources], sizes or {}

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        return enumerate(itertools.chain.from_iterable(map(iterate_rows, parts)))

    positions: dict[str | None, list[int]] = {}
    for position, record in records():
        of_its_source = positions.setdefault(record["source"], [])
        if where is None or where(record):
            of_its_source.append(position)
    for name, size in sizes.items():
        if name not in positions:
            raise InputError(f"`sizes` names '{name}', but the sources are: {', '.join(map(str, positions))}.")
        if size < 0:
            raise InputError(f"The size of '{name}' is {size}, but cannot be negative.")
        positions[name] = random.Random(f"{seed}/{name}").sample(positions[name], min(size, len(positions[name])))
    if not (kept := set(itertools.chain.from_iterable(positions.values()))):
        raise InputError("No row is left to mix. Loosen `where` or `sizes`.")
    return load_examples(
        record | {"id": f"{record['source']}/{record['id']}"} if record["source"] else record
        for position, record in records()
        if position in kept
    )
