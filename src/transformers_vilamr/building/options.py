"""Refusing a misspelt setting, which Transformers would keep and ignore."""

import difflib
from collections.abc import Collection


def check_is_known(name: str, known: Collection[str], within: str | None = None) -> None:
    if name in known:
        return
    [nearest] = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
    if (shortened := name.partition("_")[2]) in known:  # As `torch_dtype` became `dtype`.
        nearest = shortened
    place = f" of `{within}`" if within else ""
    raise ValueError(f"`{' '.join(name.split()):.80}` is not a setting{place}. Did you mean `{nearest}`?")
