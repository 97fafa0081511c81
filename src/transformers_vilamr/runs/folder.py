"""The output folder of a training, an evaluation or a curation run: its lock and its manifest."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from ..errors import InputError
from .writing import write_json

FORMAT_VERSION = 1
_LOCK = "_lock"  # `Trainer` pushes nothing that starts with an underscore.


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes and threads out. It can be nested, and the system releases it if the process dies."""
    if folder.is_file():
        raise InputError(f"'{folder}' is a file. Choose another output folder.")
    lock = filelock.FileLock(folder.resolve() / _LOCK, is_singleton=True)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(f"Another run is writing to '{folder}'. Wait for it, or choose another folder.") from None
    with held:
        try:
            yield
        finally:
            if lock.lock_counter == 1 and os.name == "posix":  # On Windows, filelock removes the file itself.
                Path(lock.lock_file).unlink(missing_ok=True)


class RunFolder:
    """One run at a time writes to it. The manifest, a JSON file, marks the folder as ours and says what was run."""

    def __init__(self, path: str | os.PathLike[str], manifest: str) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / manifest

    @property
    def is_started(self) -> bool:
        return self.manifest.is_file()

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return locked(self.path)

    def check_is_empty(self) -> None:
        """Hidden files, the lock and empty folders do not count."""
        names = (file.name for file in self.path.rglob("*") if file.is_file())
        if self.path.is_file() or any(name != _LOCK and not name.startswith(".") for name in names):
            raise FileExistsError(f"'{self.path}' holds something other than this run. Choose a new or empty folder.")

    def read_manifest(self) -> dict[str, Any]:
        """It is empty for a new folder. A folder that holds other files is refused."""
        if not self.is_started:
            self.check_is_empty()
            return {}
        try:
            content = json.loads(self.manifest.read_bytes())
            is_newer = content["format_version"] > FORMAT_VERSION
        except ValueError, KeyError, TypeError:
            raise InputError(f"'{self.manifest}' is damaged. Restore it, or choose another folder.") from None
        if is_newer:
            raise InputError(f"'{self.path}' was written by a newer transformers-vilamr. Upgrade to read it.")
        return content

    def write_manifest(self, content: Mapping[str, Any]) -> None:
        write_json(self.manifest, {"format_version": FORMAT_VERSION, **content})

    def check_is_same_run(self, saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Refuse the first of `settings` that has another value in `saved`, the manifest."""
        for name, value in json.loads(json.dumps(settings)).items():
            if saved.get(name) == value:
                continue
            if name.endswith("_digest") or name == "data" or isinstance(value, dict):
                difference = f"differs in its {name.removesuffix('_digest')}"
            else:
                difference = f"has `{name}` {saved.get(name)!r:.100}, not {value!r:.100}"
            raise InputError(
                f"'{self.path}' holds a run that {difference}. Restore what has changed, or choose another folder."
            )
