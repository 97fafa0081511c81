"""Writing a new model folder: never over another, and never half of one."""

import tempfile
from pathlib import Path

from transformers import PreTrainedModel, ProcessorMixin

from .parts import Name


def check_is_free(folder: Name) -> None:
    path = Path(folder)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"'{folder}' exists and is not an empty folder. Choose another, or remove it.")


def save_whole(folder: Name, model: PreTrainedModel, processor: ProcessorMixin) -> None:
    path = Path(folder).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as scratch:
        partial = Path(scratch, path.name)
        model.save_pretrained(partial)
        processor.save_pretrained(partial)
        partial.rename(path)
