"""Finished work by key: in a journal that outlives the run, with an index on disk so that memory stays flat."""

import json
import sqlite3
from pathlib import Path
from typing import Any

from .journal import Journal, read_journal

Entry = dict[str, Any]


class Memo:
    """A later entry takes the place of an earlier one with its key. Unless `writable`, the file is left as it is."""

    def __init__(self, path: Path, writable: bool) -> None:
        self._index = sqlite3.connect("")  # A temporary file, which SQLite removes.
        self._index.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, entry TEXT)")
        for entry in read_journal(path):
            self._add_to_index(entry)
        self._journal = Journal(path) if writable else None

    def get(self, key: str) -> Entry | None:
        found = self._index.execute("SELECT entry FROM entries WHERE key = ?", [key]).fetchone()
        return json.loads(found[0]) if found else None

    def put(self, key: str, entry: Entry) -> None:
        entry = {"key": key, **entry}
        if self._journal:
            self._journal.append(entry)
        self._add_to_index(entry)

    def close(self) -> None:
        if self._journal:
            self._journal.close()
        self._index.close()

    def _add_to_index(self, entry: Entry) -> None:
        self._index.execute("REPLACE INTO entries VALUES (?, ?)", [entry.get("key"), json.dumps(entry)])
