"""Append-only JSON Lines files, which a long run writes as it goes and reads back to resume."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from .writing import to_json_line

type Entry = dict[str, Any]


def read_journal(path: str | os.PathLike[str]) -> Iterator[Entry]:
    """The finished entries, in order. A missing file has none. Another process may be writing meanwhile."""
    if not Path(path).exists():
        return
    with Path(path).open("rb") as file:
        for number, line in enumerate(file, start=1):
            if (entry := _parse(line)) is not None:
                yield entry
            elif not line.endswith(b"\n"):  # The last line was cut by a kill, or is still being written.
                return
            elif not line.isspace():
                raise InputError(f"Line {number} of {path} is not a JSON object. Delete that line to redo its work.")


def append_entry(path: str | os.PathLike[str], entry: object) -> None:
    """Add a dict or a dataclass, which outlives a kill as soon as this returns. A line that a kill cut is dropped."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.seek(0)
            last_line = next(line for line in file if not line.endswith(b"\n"))
            if _parse(last_line) is None:
                file.truncate(file.tell() - len(last_line))
            else:
                file.write(b"\n")
        file.write(to_json_line(entry))


class ReplyCache:
    """
    A model's replies by key, so that none is paid for twice. A later entry takes the place of an earlier one.

    Threads may share it. Its index is in a temporary file, so memory does not grow with the number of replies.

    Args:
        path: A journal. Or a folder, which then has a journal for each key, so that processes can share it too.
        writable: If false, new entries last only until `close`.
    """

    def __init__(self, path: Path, writable: bool = True) -> None:
        self._path, self._is_folder, self._writable = path, path.is_dir(), writable
        self._lock = threading.Lock()
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, entry TEXT)")
        for entry in () if self._is_folder else read_journal(path):
            self._add_to_index(entry)

    def get(self, key: str) -> Entry | None:
        if self._is_folder:
            return next(reversed(list(read_journal(self._journal_of(key)))), None)
        with self._lock:
            found = self._index.execute("SELECT entry FROM entries WHERE key = ?", [key]).fetchone()
        return json.loads(found[0]) if found else None

    def put(self, key: str, entry: Entry) -> None:
        with self._lock:
            if self._writable:
                append_entry(self._journal_of(key), {"key": key, **entry})
            if not self._is_folder:
                self._add_to_index({"key": key, **entry})

    def close(self) -> None:
        self._index.close()

    def _journal_of(self, key: str) -> Path:
        return self._path / f"{key}.json" if self._is_folder else self._path

    def _add_to_index(self, entry: Entry) -> None:
        self._index.execute("REPLACE INTO entries VALUES (?, ?)", [entry.get("key"), json.dumps(entry)])


def _parse(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) else None
