"""An append-only JSON Lines file, which a long run writes as it goes and reads back to resume."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ..errors import InputError


def read_journal(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The finished entries, in order. A missing file has none. Another process may be writing meanwhile."""
    if not Path(path).exists():
        return
    with Path(path).open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.isspace():
                continue
            entry = _parse(line)
            if entry is not None:
                yield entry
            elif line.endswith(b"\n"):
                raise InputError(f"Line {number} of {path} is not a JSON object. Delete that line to redo its work.")
            else:  # The last line was cut by a kill, or is still being written.
                return


class Journal:
    """Appends entries, each of which outlives a kill as soon as `append` returns. A file has one writer at a time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._file = Path(path).open("a+b")  # noqa: SIM115
        self._file.seek(0)
        line = b"\n"
        for line in self._file:  # noqa: B007
            pass
        if line.endswith(b"\n"):
            return
        if _parse(line) is None:
            self._file.truncate(self._file.tell() - len(line))
        else:
            self._file.write(b"\n")

    def append(self, entry: Mapping[str, Any]) -> None:
        # Half a surrogate pair, which UTF-8 cannot hold, becomes its JSON escape.
        self._file.write(json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) else None
