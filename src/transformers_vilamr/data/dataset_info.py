"""LLaMA-Factory's `dataset_info.json`, which names the columns and the speakers of the data files around it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from ..errors import InputError, check_is_known
from .chats import CHAT_COLUMNS
from .columns import ANSWER_FIELDS, Mapped
from .tables.table import Table, plain_name

_FILE_NAME = "dataset_info.json"
# An entry's `file_name` may lead into subfolders.
_FOLDERS_SEARCHED = 3
# For each key of an entry's `columns`, the name under which the column is read.
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_COLUMNS |= {name: name for name in ("messages", "history", "system", "tools", "chosen", "rejected", "kto_tag")}
_COLUMNS |= {name: name for name in ("images", "videos", "audios")}
_USUAL_COLUMNS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output"},
    "sharegpt": {"messages": "conversations"},
    "openai": {"messages": "messages"},
}
_ROLE_TAGS = {f"{role}_tag": role for role in ("user", "assistant", "system", "observation", "function")}
_KEY_TAGS = {"role_tag": "role", "content_tag": "content"}
_REFUSED_SETTINGS = {
    "ranking": "so it is preference data. Train that with `trl.DPOTrainer`",
    "num_samples": "but every row of a file is read. Remove that, and draw the rows with `vilamr split`",
}
_DIALOGUE_FIELDS = ("question", *ANSWER_FIELDS, *CHAT_COLUMNS)
# LLaMA-Factory reads none of these unless the entry names it, so they become tags.
_TEXT_COLUMNS = {*_DIALOGUE_FIELDS, "instruction", "input", "output", "query", "response", "history", "tools"}
_TEXT_COLUMNS |= {"system", "system_prompt", "chosen", "rejected", "label", "kto_tag"}


def read_as_described(table: Table, path: Path, mapped: Mapped, name: str | None) -> tuple[Table, Path] | None:
    """
    The rows as an entry describes them, and the folder in which their paths start. None if no entry names `path`.

    `name` chooses among several entries. A user's own mapping of the question or the reply takes an entry's place.
    """
    if any(field in _DIALOGUE_FIELDS for _, field in mapped):
        return None
    path = path.absolute()
    for folder in path.parents[:_FOLDERS_SEARCHED]:
        if entries := _entries_for(path, folder / _FILE_NAME):
            entry = _choose(entries, name, folder / _FILE_NAME)
            rows = ((number, entry.rewrite(row) if isinstance(row, dict) else row) for number, row in table.rows)
            return dataclasses.replace(table, rows=rows, parts=(*table.parts, "config")), folder
    return None


def _entries_for(path: Path, file: Path) -> dict[str, dict[str, Any]]:
    """Other tools write files of this name too, with no such entries."""
    if not file.is_file():
        return {}
    try:
        entries = json.loads(content := file.read_bytes())
    except ValueError as error:
        if path.name.encode() not in content:
            return {}
        raise InputError(f"'{file}' describes this data, but is not valid JSON: {error}. Correct it.") from None
    places = (path.resolve(), path.parent.resolve())  # An entry may name a folder of files.
    return {
        name: entry
        for name, entry in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(entry, dict) and "file_name" in entry
        if (file.parent / str(entry["file_name"])).resolve() in places
    }


@dataclasses.dataclass
class _Entry:
    columns: dict[str, str]  # From the file's name for a column to ours.
    keys: dict[str, str]  # The same for a message's keys,
    roles: dict[str, str]  # and for its speakers.

    def rewrite(self, row: dict[str, Any]) -> dict[str, Any]:
        cells = {self.columns[column]: value for column, value in row.items() if column in self.columns}
        for column in (column for column in row if column not in self.columns):
            is_unused = plain_name(column) in _TEXT_COLUMNS or column in cells
            cells[f"unused_{column}" if is_unused else column] = row[column]
        if isinstance(cells.get("messages"), list):
            cells["messages"] = [self._message(message) for message in cells["messages"]]
        return cells

    def _message(self, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        message = {self.keys.get(key, key): value for key, value in message.items()}
        return {
            key: self.roles.get(str(value), value) if key in ("role", "from") else value
            for key, value in message.items()
        }


def _choose(entries: dict[str, dict[str, Any]], name: str | None, file: Path) -> _Entry:
    if name is None and all(entry == next(iter(entries.values())) for entry in entries.values()):
        name = next(iter(entries))
    if name not in entries:
        raise InputError(f"'{file}' describes this data as {', '.join(entries):.200}. Choose one with `config`.")
    entry, place = entries[name], f"In '{file}', `{name}`"
    for setting, reason in _REFUSED_SETTINGS.items():
        if entry.get(setting):
            raise InputError(f"{place} sets `{setting}`, {reason}.")
    if (layout := str(entry.get("formatting", "alpaca"))) not in _USUAL_COLUMNS:
        raise InputError(f"{place} has the `formatting` '{layout:.60}'. Give one of {', '.join(_USUAL_COLUMNS)}.")
    columns, tags = entry.get("columns", _USUAL_COLUMNS[layout]), entry.get("tags", {})
    for setting, given, known in (("columns", columns, _COLUMNS), ("tags", tags, _ROLE_TAGS | _KEY_TAGS)):
        if not isinstance(given, dict):
            raise InputError(f"{place} must give its `{setting}` as an object.")
        for key in given:
            check_is_known(key, known, within=f"{setting}` in `{file}")
    if not columns.keys() & _USUAL_COLUMNS[layout].keys():
        columns = _USUAL_COLUMNS[layout] | columns
    return _Entry(
        columns={str(column): _COLUMNS[key] for key, column in columns.items() if column},
        keys={str(tags[tag]): key for tag, key in _KEY_TAGS.items() if tag in tags},
        roles={str(tags[tag]): role for tag, role in _ROLE_TAGS.items() if tag in tags},
    )
