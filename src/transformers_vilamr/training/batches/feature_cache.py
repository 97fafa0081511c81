"""Tensors on disk, under a budget, shared between ranks and between runs."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from filelock import FileLock
from huggingface_hub import cached_assets_path
from safetensors import SafetensorError
from safetensors.torch import load, save

from ...runs.writing import PARTIAL_PREFIX, replacing
from ...runtime.devices import Tensors

_SUFFIX = ".features"
# Checkpoints need the disk more than the cache does.
_DISK_LEFT_FREE = 10 * 2**30
_ABANDONED_AFTER_SECONDS = 3600


def default_directory() -> Path:
    return Path(os.environ.get("VILAMR_FEATURE_CACHE") or cached_assets_path("transformers_vilamr", "features"))


class FeatureCache:
    """When it is full, entries that this run has not used make way. Its own stay: a cycle would evict them all."""

    def __init__(self, directory: Path, budget_bytes: int) -> None:
        self.directory = directory
        self.budget_bytes = budget_bytes
        directory.mkdir(parents=True, exist_ok=True)
        with self._lock():
            for partial in directory.glob(f"{PARTIAL_PREFIX}*"):
                with contextlib.suppress(FileNotFoundError):
                    if partial.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                        partial.unlink()
            entries = {path: path.stat() for path in directory.glob(f"*{_SUFFIX}")}
            self._evictable = sorted(((stat.st_mtime_ns, path) for path, stat in entries.items()), reverse=True)
            # Counting anew also corrects what a killed writer left in the ledger.
            self._ledger.write_text(str(sum(stat.st_size for stat in entries.values())))

    def get(self, key: str) -> Tensors | None:
        path = self.directory / f"{key}{_SUFFIX}"
        try:
            os.utime(path)
            return load(path.read_bytes())
        except OSError, SafetensorError:
            return None

    def put(self, key: str, tensors: Tensors) -> None:
        content = save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()})
        with contextlib.suppress(OSError):  # A full disk costs only the time to encode the image again.
            if self._reserve(len(content)):
                with replacing(self.directory / f"{key}{_SUFFIX}", is_shared=True) as partial:
                    partial.write_bytes(content)

    @property
    def _ledger(self) -> Path:
        return self.directory / "bytes-used"

    def _lock(self) -> FileLock:
        return FileLock(self.directory / "lock")

    def _reserve(self, size: int) -> bool:
        with self._lock():
            used = int(self._ledger.read_text() or self.budget_bytes)  # Empty if its writer was killed.
            limit = min(self.budget_bytes, used + shutil.disk_usage(self.directory).free - _DISK_LEFT_FREE)
            while used + size > limit and self._evictable:
                last_used, path = self._evictable.pop()
                with contextlib.suppress(FileNotFoundError):
                    if (stat := path.stat()).st_mtime_ns == last_used:
                        path.unlink()
                        used -= stat.st_size
            fits = used + size <= limit
            self._ledger.write_text(str(used + size * fits))
            return fits
