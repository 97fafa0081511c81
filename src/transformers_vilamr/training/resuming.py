"""Resuming skips a number of steps. That lands on the right rows only if the run is laid out as before."""

import json
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

_LAYOUT_FILE = "run_layout.json"


def last_checkpoint(output_dir: str | Path) -> Path | None:
    """The latest one whose save was finished. `Trainer` writes its state last."""
    finished = [path.parent for path in Path(output_dir).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")]
    numbered = {int(step): path for path in finished if (step := path.name.removeprefix("checkpoint-")).isdigit()}
    return numbered[max(numbered)] if numbered else None


def save_layout(checkpoint: Path, layout: dict[str, Any]) -> None:
    (checkpoint / _LAYOUT_FILE).write_text(json.dumps(layout, indent=2), encoding="utf-8")


def check_layout(checkpoint: Path, layout: dict[str, Any]) -> None:
    if not (checkpoint / _LAYOUT_FILE).is_file():
        raise ValueError(f"'{checkpoint}' is not a checkpoint of `ViLaMRTrainer`, so it cannot be resumed.")
    saved = json.loads((checkpoint / _LAYOUT_FILE).read_text(encoding="utf-8"))
    for name, value in layout.items():
        if saved.get(name, value) != value:
            change = "The data differs" if name == "data" else f"The {name} is {value}, but was {saved[name]}"
            raise ValueError(
                f"{change} in '{checkpoint}', so this is not the same run. "
                "Restore it, or start a new run in another folder."
            )
