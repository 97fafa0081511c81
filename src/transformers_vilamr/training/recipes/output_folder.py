"""What `vilamr train` does with an output folder that is not empty: resume, refuse, or start anew."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...checkpoints import resuming
from ...checkpoints.loading import ADAPTER_FOLDER, BASE_FOLDER
from ...checkpoints.saving import MODEL_CONFIGS
from ...errors import InputError
from ...runs.folder import RunFolder
from ..divergence import DivergedError

# Where the checkpoints that a run overwrites wait until it has saved its model, and where its own go if it diverges.
_EARLIER, _DIVERGED = "_earlier", "diverged"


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
        is_own = checkpoint and requested is None and self.is_started and resuming.is_of_run(checkpoint, layout)
        return str(checkpoint) if is_own else None

    @contextlib.contextmanager
    def running(self, is_resumed: bool) -> Iterator[None]:
        """Around training and saving. If the run diverges, the checkpoints that it was to overwrite come back."""
        earlier = self.path / _EARLIER
        if self.overwrite and not is_resumed:  # A later resume must not pick a checkpoint of another run.
            if not earlier.exists():
                _move_checkpoints(self.path, earlier)
            for checkpoint in resuming.checkpoints(self.path):
                resuming.remove_checkpoint(checkpoint)
        self.manifest.touch()
        try:
            yield
        except DivergedError:
            if earlier.exists():
                _move_checkpoints(self.path, self.path / _DIVERGED)
                _move_checkpoints(earlier, self.path)
                earlier.rmdir()
                self.manifest.unlink()
            raise
        shutil.rmtree(earlier, ignore_errors=True)
        self.manifest.unlink(missing_ok=True)


def _move_checkpoints(source: Path, target: Path) -> None:
    for checkpoint in resuming.checkpoints(source):
        target.mkdir(exist_ok=True)
        resuming.remove_checkpoint(target / checkpoint.name)
        checkpoint.rename(target / checkpoint.name)
