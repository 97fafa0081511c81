"""What the machine at hand does well."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
lazy from transformers import PreTrainedConfig

type Tensors = dict[str, torch.Tensor]

_CONTAINER_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")
# Decoders whose activations are known to exceed float16's range, by the start of their `model_type`.
_OVERFLOW_IN_FLOAT16 = ("gemma", "glm", "plamo")


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def is_launched() -> bool:
    """Whether this is one of several processes, as under `accelerate launch`."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def device_for(*parts: torch.nn.Module) -> torch.device:
    """The default device if the parts fit there. Under a launcher the trainer places a model, and may shard it."""
    device = default_device()
    if is_launched() or sum(weight.nbytes for part in parts for weight in part.parameters()) > free_memory(device):
        return torch.device("cpu")
    return device


def device_map_for(device: torch.device | str) -> torch.device | None:
    """
    The `device_map` that loads a model straight onto `device`, for which Transformers then picks its fused kernels.

    For the CPU it is None. A model that was mapped there would keep the CPU's kernels after a move to a GPU.
    """
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:  # The threads that load weights have their own current device.
        return torch.device("cuda", torch.cuda.current_device())
    return None if device.type == "cpu" else device


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """A blocking copy would make the host wait for all the work that the device has queued."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return False


def default_dtype(device: torch.device, read_config: Callable[[], PreTrainedConfig]) -> torch.dtype | str:
    """The `dtype` to give `from_pretrained`: the checkpoint's own, unless that is slow on `device`."""
    # A Mac's GPU shares the machine's memory, and gains more from half the bytes than it loses where it emulates them.
    if has_fast_bfloat16(device) or device.type == "mps":
        return "auto"
    if device.type != "cuda":
        return torch.float32
    # The T4 and the V100 have only float16.
    config = read_config()
    text_config = config.get_text_config()
    stored = config.dtype or text_config.dtype
    is_in_range = stored == torch.bfloat16 and not text_config.model_type.startswith(_OVERFLOW_IN_FLOAT16)
    return torch.float16 if stored == torch.float16 or is_in_range else torch.float32


def free_memory(device: torch.device) -> int:
    """Bytes that tensors on `device` can still take."""
    if device.type != "cuda":
        return min(psutil.virtual_memory().available, _container_limit() - psutil.Process().memory_info().rss)
    unused_by_allocator = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_by_allocator


def _container_limit() -> int:
    """psutil sees the whole machine, but a container is killed at its own limit."""
    try:
        return int(_CONTAINER_LIMIT_FILE.read_text())
    except OSError, ValueError:  # No container, or "max".
        return sys.maxsize
