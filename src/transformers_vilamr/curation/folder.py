"""The output folder: whose it is, and how many runs have ended in it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..runs.writing import lock, replacing

FORMAT_VERSION = 1
MANIFEST, JOURNAL, CARD, PLOT = "curation.json", "calls.jsonl", "README.md", "scores.png"
KEPT, DROPPED, FAILED, LEAKS = "train.parquet", "dropped.jsonl", "failed.jsonl", "leaks.jsonl"


def read_manifest(folder: Path) -> dict[str, Any]:
    """That of a new folder if there is none yet. A folder with other things in it is refused."""
    if not (folder / MANIFEST).is_file():
        if folder.exists() and (not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir())):
            raise FileExistsError(f"'{folder}' is neither empty nor the output of `curate`. Choose another folder.")
        return {"format_version": FORMAT_VERSION, "runs": 0}
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, manifest["runs"] = int(manifest["format_version"]), int(manifest["runs"])
    except ValueError, KeyError, TypeError:
        raise InputError(
            f'\'{folder / MANIFEST}\' is damaged. Put {{"format_version": {FORMAT_VERSION}, "runs": 0}} in it to go on.'
        ) from None
    if version != FORMAT_VERSION:
        raise InputError(f"'{folder}' has format {version}, not {FORMAT_VERSION}. Upgrade transformers-vilamr.")
    return manifest


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    with replacing(folder / MANIFEST) as partial:
        partial.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Two runs in one folder would each pay for the same calls."""
    with lock(folder):
        write_manifest(folder, read_manifest(folder))
        yield
