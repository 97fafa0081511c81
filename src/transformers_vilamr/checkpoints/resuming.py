"""Resuming skips a number of steps. That lands on the right rows only if the run is laid out as before."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from transformers.trainer import TRAINER_STATE_NAME

from ..errors import InputError
from .saving import explaining_write_errors

_LAYOUT_FILE = "run_layout.json"
_FORMAT_VERSION = 1


def checkpoints(output_dir: str | Path) -> list[Path]:
    """The latest first. A copy that the user has named, such as `checkpoint-500-best`, is not one."""
    folders = [path for path in Path(output_dir).glob("checkpoint-*") if path.is_dir()]
    numbered = {int(step): path for path in folders if (step := path.name.removeprefix("checkpoint-")).isdecimal()}
    return [numbered[step] for step in sorted(numbered, reverse=True)]


def last_checkpoint(output_dir: str | Path) -> Path | None:
    """The latest one whose save was finished."""
    return next(filter(_is_finished, checkpoints(output_dir)), None)


def resolve_checkpoint(requested: str | bool | None, output_dir: str) -> str | None:
    """True stands for the last finished one. `Trainer` would take the last one, even if it is half written."""
    if requested is not True:
        return requested or None
    if not (checkpoint := last_checkpoint(output_dir)):
        raise InputError(f"'{output_dir}' holds no checkpoint to resume from.")
    return str(checkpoint)


def remove_checkpoint(checkpoint: Path) -> None:
    """The state goes first, so that what an interruption leaves does not count as finished."""
    (checkpoint / TRAINER_STATE_NAME).unlink(missing_ok=True)
    shutil.rmtree(checkpoint, ignore_errors=True)


@contextlib.contextmanager
def saving_checkpoint(checkpoint: Path, accelerator: Accelerator, is_writer: bool) -> Iterator[None]:
    """It never mixes with an earlier try at this step, and gives its space back if it fails."""
    if is_writer:
        remove_checkpoint(checkpoint)
    accelerator.wait_for_everyone()
    try:
        with explaining_write_errors(checkpoint):
            yield
    finally:
        if is_writer and not _is_finished(checkpoint):
            remove_checkpoint(checkpoint)


def save_layout(checkpoint: Path, layout: dict[str, Any]) -> None:
    content = json.dumps({"format_version": _FORMAT_VERSION, **layout}, indent=2)
    (checkpoint / _LAYOUT_FILE).write_text(content, encoding="utf-8")


def check_layout(checkpoint: Path, layout: dict[str, Any]) -> None:
    if not (checkpoint / _LAYOUT_FILE).is_file() or not _is_finished(checkpoint):
        raise InputError(f"'{checkpoint}' is not a finished checkpoint of `ViLaMRTrainer`, so it cannot be resumed.")
    saved = json.loads((checkpoint / _LAYOUT_FILE).read_text(encoding="utf-8"))
    if saved.get("format_version", _FORMAT_VERSION) > _FORMAT_VERSION:
        raise InputError(f"'{checkpoint}' was written by a newer transformers-vilamr. Upgrade to resume it.")
    for name, value in layout.items():
        if saved.get(name, value) != value:
            change = "The data differs" if name == "data" else f"The {name} is {value}, but was {saved[name]}"
            raise InputError(
                f"{change} in '{checkpoint}', so this is not the same run. "
                "Restore it, or start a new run in another folder."
            )


def _is_finished(checkpoint: Path) -> bool:
    """`Trainer` writes its state last."""
    try:
        return bool(json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()))
    except OSError, ValueError:
        return False
