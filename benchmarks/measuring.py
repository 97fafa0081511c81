"""Timing a job in a process of its own, so that each side has its own peak memory and no warm caches."""

import contextlib
import dataclasses
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import datasets
import torch
import transformers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclasses.dataclass
class Measurement:
    seconds: float = 0.0
    peak_gb: float = 0.0  # Of the GPU if there is one, or else of the process.
    result: Any = None


@contextlib.contextmanager
def measured() -> Iterator[Measurement]:
    measurement, on_gpu = Measurement(), DEVICE.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    yield measurement
    if on_gpu:
        torch.cuda.synchronize()
    measurement.seconds = time.perf_counter() - start
    peak_bytes = (
        torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    measurement.peak_gb = peak_bytes / 1e9


def in_own_process(job: Callable[..., Measurement], *arguments: Any) -> Measurement | None:
    """None if the job runs out of GPU memory."""
    context = multiprocessing.get_context("forkserver")
    # Preloading saves each job its imports. On a GPU some of them initialise CUDA, which does not survive a fork.
    context.set_forkserver_preload(["transformers_vilamr.training.trainer", "timm"] if DEVICE.type == "cpu" else [])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_quietly, job, *arguments).result()


def _quietly(job: Callable[..., Measurement], *arguments: Any) -> Measurement | None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with contextlib.redirect_stdout(None), contextlib.suppress(torch.OutOfMemoryError):
        return job(*arguments)
    return None


def print_setting() -> None:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{name}, {torch.get_num_threads()} threads, {versions}", file=sys.stderr)
