"""What the machine at hand does well."""

import os
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

type Tensors = dict[str, torch.Tensor]

_CONTAINER_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def device_for(model: torch.nn.Module) -> torch.device:
    """The default device if the model fits there. Under a launcher the trainer places it, and may have to shard it."""
    device, is_launched = default_device(), int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_launched or sum(weight.nbytes for weight in model.parameters()) > free_memory(device):
        return torch.device("cpu")
    return device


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


def default_dtype(device: torch.device) -> torch.dtype | str:
    """The `dtype` to give `from_pretrained`: the checkpoint's own, unless half precision is slow on `device`."""
    return "auto" if has_fast_bfloat16(device) else torch.float32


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
