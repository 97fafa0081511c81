"""Tensors on disk, under a budget, shared between ranks and between runs."""

import contextlib
import logging
import math
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load, save

from ...runs.writing import PARTIAL_PREFIX, replacing
from ...runtime.devices import Tensors

logger = logging.getLogger(__name__)

_SUFFIX = ".features"
# Checkpoints need the disk more than the cache does.
_DISK_LEFT_FREE = 10 * 2**30
_ABANDONED_AFTER_SECONDS = 3600
_MOST_QUEUED_BYTES = 256 * 2**20


def default_directory() -> Path:
    # Where `cached_assets_path` would put it. That function also makes the folder, and fails on a read-only disk.
    usual = Path(constants.HF_ASSETS_CACHE, "transformers_vilamr", "features", "default")
    return Path(os.environ.get("VILAMR_FEATURE_CACHE") or usual).expanduser()


class FeatureCache:
    """
    When it is full, entries that this run has not used make way. The run's own stay: each epoch visits them all, so
    evicting the least recently used would leave no hits.

    A cache that cannot be written is only read, which costs the time to encode the other images again.
    """

    def __init__(self, directory: Path, budget_bytes: int) -> None:
        self.directory = directory
        self.budget_bytes = budget_bytes
        self._is_writable = True
        with self._writing():
            self._take_stock()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._is_writable = False
            logger.warning(
                f"Training goes on without writing to the feature cache in '{self.directory}': "
                f"{error.strerror or error}. To cache the images' features, choose another `feature_cache_dir`."
            )

    def _take_stock(self) -> None:
        directory = self.directory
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
        with contextlib.suppress(OSError):  # It marks the entry as used. Another user's entry can only be read.
            os.utime(path)
        try:
            return load(path.read_bytes())
        except OSError, SafetensorError:
            return None

    def put(self, key: str, tensors: Tensors) -> None:
        if not self._is_writable:
            return
        content = save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()})
        with self._writing():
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
            ledger = self._ledger.read_bytes()  # A kill or a power cut may have left it without a number.
            used = int(ledger) if ledger.isdigit() else self.budget_bytes
            limit = min(self.budget_bytes, used + shutil.disk_usage(self.directory).free - _DISK_LEFT_FREE)
            while used + size > limit and self._evictable:
                last_used, path = self._evictable.pop()
                with contextlib.suppress(FileNotFoundError, PermissionError):  # It is gone, or is another user's.
                    if (stat := path.stat()).st_mtime_ns == last_used:
                        path.unlink()
                        used -= stat.st_size
            fits = used + size <= limit
            self._ledger.write_text(str(used + size * fits))
            return fits


class CacheWriter:
    """
    Writes to a cache on another thread, so that a step waits neither for the copy from the device nor for the disk.

    Queued entries stay on their device. Past `most_bytes` of them, `put` waits for the oldest.
    """

    def __init__(self, cache: FeatureCache, most_bytes: int = _MOST_QUEUED_BYTES) -> None:
        self._cache, self._most_bytes = cache, most_bytes
        self._thread = ThreadPoolExecutor(1)
        self._queued: dict[str, tuple[Tensors, Future[None]]] = {}

    def get(self, key: str) -> Tensors | None:
        return self._queued[key][0] if key in self._queued else self._cache.get(key)

    def put(self, key: str, tensors: Tensors) -> None:
        self._queued[key] = tensors, self._thread.submit(self._cache.put, key, tensors)
        self.drain(self._most_bytes)

    def flush(self) -> None:
        self.drain(0)

    def drain(self, most_bytes: float = math.inf) -> None:
        """Free the entries that are written, and wait until the others take at most this much."""
        queued_bytes = sum(tensor.nbytes for tensors, _ in self._queued.values() for tensor in tensors.values())
        for key, (tensors, write) in list(self._queued.items()):
            if queued_bytes <= most_bytes and not write.done():
                return
            del self._queued[key]
            write.result()
            queued_bytes -= sum(tensor.nbytes for tensor in tensors.values())
