"""Writing a model folder so that an interruption never leaves half a model, or a mix of two."""

import contextlib
import os
import shutil
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from peft.utils import CONFIG_NAME as ADAPTER_CONFIG_NAME
from safetensors import SafetensorError
from transformers import PreTrainedModel, ProcessorMixin
from transformers.utils import CHAT_TEMPLATE_FILE, CONFIG_NAME, PROCESSOR_NAME

from ..model.adapter_base import BASE_RECORD, WEIGHT_FILES
from .loading import Name

# A folder loads as a model only while it has one of these.
MODEL_CONFIGS = (ADAPTER_CONFIG_NAME, CONFIG_NAME)
# An earlier model's files would be loaded in place of, or on top of, new ones that have other names.
_WEIGHTS = ("adapter_model.safetensors", BASE_RECORD, *WEIGHT_FILES)
_MODEL_FILES = (*MODEL_CONFIGS, *_WEIGHTS, "model.safetensors.index.json", PROCESSOR_NAME, CHAT_TEMPLATE_FILE)
# The stages of a save inside a folder that exists. `Trainer` pushes nothing that starts with an underscore.
_WRITING, _WRITTEN, _MOVING = "_writing", "_written", "_moving"


def check_is_free(folder: Name) -> None:
    path = Path(folder)
    finish_save(path)
    if path.exists() and (not path.is_dir() or any(entry.name != _WRITING for entry in path.iterdir())):
        raise FileExistsError(f"'{folder}' exists and is not an empty folder. Choose another, or remove it.")


def save_whole(folder: Name, model: PreTrainedModel, processor: ProcessorMixin) -> None:
    check_is_free(folder)
    with staged(Path(folder)) as staging:
        model.save_pretrained(staging)
        processor.save_pretrained(staging)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A folder to save a model in. If the block ends well, that model replaces `folder`'s, whose other files stay."""
    folder = folder.resolve()
    finish_save(folder)
    is_new = not folder.exists()
    scratch = folder.with_name(f"{_WRITING}-{folder.name}") if is_new else folder / _WRITING
    staging = scratch / folder.name  # A model's card names the folder that it is saved in.
    shutil.rmtree(scratch, ignore_errors=True)  # A kill may have left it.
    try:
        with explaining_write_errors(folder):
            staging.mkdir(parents=True)
            yield staging
            if any((folder / name).exists() for name in MODEL_CONFIGS):
                flush(staging)
            staging.rename(folder if is_new else folder / _WRITTEN)
            shutil.rmtree(scratch, ignore_errors=True)
            finish_save(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        finish_save(folder)  # Ctrl-C must not leave the move half done.


def finish_save(folder: Path) -> None:
    """Move a fully written model into place. Killed at any point, it goes on from there when it is called again."""
    written, moving = folder / _WRITTEN, folder / _MOVING
    if written.is_dir():
        for place in (folder, *(folder / path.name for path in written.iterdir() if path.is_dir())):
            remove_model(place)
        written.rename(moving)
    if moving.is_dir():
        files = [path for path in moving.rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: (path.parent == moving, path.name in MODEL_CONFIGS)):
            target = folder / path.relative_to(moving)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        shutil.rmtree(moving)


def flush(folder: Path) -> None:
    """Wait until the files are on the disk, so that a power cut cannot take both them and what they replace."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("ab") as file:
            os.fsync(file.fileno())


def remove_model(folder: Path) -> None:
    """The model's config goes first, so that the rest never loads, and the folder's other files stay."""
    for pattern in _MODEL_FILES:
        for path in folder.glob(pattern):
            path.unlink()


@contextlib.contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # tokenizers reports a failed write as a bare `Exception`, and `torch.save` as a `RuntimeError`.
        is_from_torch_save = traceback.extract_tb(error.__traceback__)[-1].filename == torch.serialization.__file__
        if not (isinstance(error, OSError | SafetensorError) or type(error) is Exception or is_from_torch_save):
            raise
        raise OSError(
            f"'{folder}' could not be saved, and what was saved before is intact. If the disk is full, free some "
            f"space and run this again. ({error})"
        ) from error
