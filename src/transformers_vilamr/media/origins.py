"""
Which media may leave this machine, or enter a file that is made to be shared.

A data file may come from someone else, and can name any file on this disk. Media that a caller passes in Python are
the caller's own choice, and are not checked.
"""

import collections
import os
from pathlib import Path

from huggingface_hub import constants

from ..errors import InputError
from ..model.documents import without_pages
from ..model.media_files import MediaSource, name_of

_ALLOWED_VARIABLE = "VILAMR_ALLOW_MEDIA_FROM"
# For each folder of media, the data files that name a file in it, each with its own folders. It is kept apart from the
# rows, which users filter, mix and copy, and by folder, so that it stays small and loading touches no file.
_origins: dict[str, dict[str, tuple[Path, ...]]] = collections.defaultdict(dict)


def note_origin(path: str, data_file: str, own_folders: tuple[Path, ...]) -> None:
    """Remember that `data_file` names this medium. Its `own_folders` are where it lies and its media root."""
    _origins[os.path.dirname(path)][data_file] = own_folders  # noqa: PTH120 (`Path` would slow the loading.)


def check_may_be_shared(source: MediaSource) -> None:
    """Refuse a file that a data file reaches outside its own folders, by its path or through a link."""
    path = source.get("path") if isinstance(source, dict) and source.get("bytes") is None else source
    if not isinstance(path, str) or not (origins := _origins.get(os.path.dirname(path))):  # noqa: PTH120
        return
    allowed = filter(None, os.environ.get(_ALLOWED_VARIABLE, "").split(os.pathsep))
    # What is downloaded or unpacked lies in Hugging Face's caches.
    caches = [constants.HF_HUB_CACHE, os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME, "datasets")]
    real, anywhere = Path(without_pages(path)).resolve(), [Path(), *allowed, *caches]
    for data_file, own_folders in list(origins.items()):
        if not any(real.is_relative_to(Path(folder).expanduser().resolve()) for folder in (*own_folders, *anywhere)):
            raise InputError(
                f"{name_of(path)} lies outside the folder of '{data_file}', the media root and the working directory, "
                f"so it is not sent or shared. If it should be, set {_ALLOWED_VARIABLE}={real.parent}."
            )
