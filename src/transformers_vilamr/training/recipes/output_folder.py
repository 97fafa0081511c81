"""What `vilamr train` does with an output folder that is not empty: resume, refuse, or start anew."""

import hashlib
from pathlib import Path
from typing import Any

from ...checkpoints import resuming
from ...checkpoints.loading import ADAPTER_FOLDER, BASE_FOLDER
from ...checkpoints.saving import MODEL_CONFIGS
from ...errors import InputError

# There from the first step until the model is saved. It holds a digest of the settings, since they may hold a key.
_UNFINISHED_FILE = "_unfinished"


class RunFolder:
    def __init__(self, path: Path, settings: object, overwrite: bool) -> None:
        self.path = path
        self.overwrite = overwrite
        self._digest = hashlib.sha256(repr(settings).encode()).hexdigest()
        self._mark = path / _UNFINISHED_FILE
        self._is_this_run = self._mark.is_file() and self._mark.read_text() == self._digest

    def check_nothing_is_lost(self, model: str | None) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"'{self.path}' is a file. Choose another --output_dir.")
        checkpoints = resuming.checkpoints(self.path)
        if model and Path(model).resolve() in map(Path.resolve, checkpoints):
            raise InputError(
                f"The model '{model}' is a checkpoint that this run could delete. Choose another --output_dir."
            )
        if self.overwrite or self._is_this_run:
            return
        remedy = "Choose another --output_dir, or pass --overwrite_output_dir."
        if any((self.path / name).exists() for name in MODEL_CONFIGS):
            raise InputError(f"'{self.path}' holds a model already. {remedy}")
        if not (self._mark.exists() or resuming.last_checkpoint(self.path)):
            for name in ("README.md", BASE_FOLDER, ADAPTER_FOLDER, *(path.name for path in checkpoints)):
                if (self.path / name).exists():
                    raise InputError(f"'{self.path / name}' could be overwritten. {remedy}")

    def checkpoint_to_resume(self, requested: str | bool | None, layout: dict[str, Any]) -> str | None:
        checkpoint = resuming.last_checkpoint(self.path)
        if isinstance(requested, str):
            if checkpoint and not self.overwrite:  # This folder's checkpoints may be another run's.
                resuming.check_layout(checkpoint, layout)
            return requested
        if checkpoint is None:
            return None
        if requested is False and not self.overwrite:
            raise InputError(
                f"'{self.path}' holds checkpoints. Remove `resume_from_checkpoint: false` to go on from them, "
                "or pass --overwrite_output_dir."
            )
        if requested or not self.overwrite:
            return str(checkpoint)
        # The wish to overwrite is about what was there before, not about this run's own progress.
        if requested is False or not self._is_this_run:
            return None
        try:
            resuming.check_layout(checkpoint, layout)
        except ValueError:  # The same settings, but the data has changed.
            return None
        return str(checkpoint)

    def begin(self, is_resumed: bool) -> None:
        if self.overwrite and not is_resumed:
            for checkpoint in resuming.checkpoints(self.path):  # A later resume could pick one.
                resuming.remove_checkpoint(checkpoint)
        if not self._is_this_run:
            self.path.mkdir(parents=True, exist_ok=True)
            self._mark.write_text(self._digest)

    def end(self) -> None:
        self._mark.unlink(missing_ok=True)
