"""What `vilamr train` does with an output folder that is not empty: resume, refuse, or start anew."""

import contextlib
from pathlib import Path
from typing import Any

from ...checkpoints import resuming
from ...checkpoints.loading import ADAPTER_FOLDER, BASE_FOLDER
from ...checkpoints.saving import MODEL_CONFIGS
from ...errors import InputError
from ...runs.folder import RunFolder


class TrainingFolder(RunFolder):
    """Its manifest only marks a run whose model is not saved yet. Each checkpoint has one with the settings."""

    def __init__(self, path: str, overwrite: bool) -> None:
        super().__init__(path, "_unfinished")
        self.overwrite = overwrite

    def check_nothing_is_lost(self, model: str | None) -> None:
        checkpoints = resuming.checkpoints(self.path)
        if model and Path(model).resolve() in map(Path.resolve, checkpoints):
            raise InputError(f"The model '{model}' is a checkpoint that this run could delete. Change --output_dir.")
        can_resume = resuming.last_checkpoint(self.path) is not None
        if self.overwrite or (self.is_started and can_resume):
            return
        remedy = "Choose another --output_dir, or pass --overwrite_output_dir."
        if any((self.path / name).exists() for name in MODEL_CONFIGS):
            raise InputError(f"'{self.path}' holds a model already. {remedy}")
        for path in (*(self.path / name for name in ("README.md", BASE_FOLDER, ADAPTER_FOLDER)), *checkpoints):
            if path.exists() and not (self.is_started or can_resume):
                raise InputError(f"'{path}' could be overwritten. {remedy}")

    def checkpoint_to_resume(self, requested: str | bool | None, layout: dict[str, Any]) -> str | None:
        checkpoint = resuming.last_checkpoint(self.path)
        if isinstance(requested, str):
            if checkpoint and not self.overwrite:  # This folder's checkpoints may be another run's.
                resuming.check_layout(checkpoint, layout)
            return requested
        if checkpoint and requested is False and not self.overwrite:
            raise InputError(
                f"'{self.path}' holds checkpoints. Remove `resume_from_checkpoint: false` to go on from them, "
                "or pass --overwrite_output_dir."
            )
        if checkpoint and (requested or not self.overwrite):
            return str(checkpoint)
        # The wish to overwrite is about what was there before, not about an unfinished run's own progress.
        if checkpoint and requested is None and self.is_started:
            with contextlib.suppress(InputError):
                resuming.check_layout(checkpoint, layout)
                return str(checkpoint)
        return None

    def begin(self, is_resumed: bool) -> None:
        if self.overwrite and not is_resumed:
            for checkpoint in resuming.checkpoints(self.path):  # A later resume could pick one.
                resuming.remove_checkpoint(checkpoint)
        self.manifest.touch()
