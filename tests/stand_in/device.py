"""
A second device without a GPU: a backend in pure Python whose memory is the host's.

`torch.accelerator` reports it, and it refuses what CUDA refuses: mixed devices, a CPU generator and `.numpy()`.
`counting` tallies its memory, and the calls that would make the host wait for a GPU. It takes no branch that is
written for CUDA by name.

Importing it changes PyTorch for good, so it is a plugin for a process of its own: `pytest -p tests.stand_in.device`.
"""

import collections
import contextlib
import functools
import os
import traceback
import weakref
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten

# The size of their result, or the result itself, has to reach the host.
_READS_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "repeat_interleave"}
_READS_BACK |= {"_unique2", "unique_dim", "unique_consecutive"}
_TAKES_CPU_INDICES = {"index", "_index_put_impl_", "index_put_"}
_METADATA_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_METADATA_ONLY |= {"set_", "is_set_to"}
# PyTorch would otherwise break these up in a way that only its own devices can run.
_RUN_WHOLE = {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}
_AUTOCAST_DOWN = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d")
_AUTOCAST_DOWN += ("scaled_dot_product_attention",)
_AUTOCAST_UP = ("layer_norm", "softmax.int", "log_softmax.int", "pow.Tensor_Scalar", "rsqrt", "exp", "nll_loss")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


class Tally:
    def __init__(self):
        self.waits = collections.Counter()  # By the line that caused them.
        self.new_bytes = self.peak_bytes = 0  # Beyond those that were in use at the start.
        self.attention = []  # For each call, the shapes of its queries, its keys and its mask.


_tallies = []


@contextlib.contextmanager
def counting():
    _tallies.append(tally := Tally())
    try:
        yield tally
    finally:
        _tallies.remove(tally)


def _wait(kind):
    if _tallies:
        frames = (one for one in traceback.walk_stack(None) if "/torch/" not in one[0].f_code.co_filename)
        frame, line = next(one for one in frames if one[0].f_code.co_filename != __file__)
        for tally in _tallies:
            tally.waits[f"{kind} at {Path(frame.f_code.co_filename).name}:{line}"] += 1


def _account(nbytes):
    for tally in _tallies:
        tally.new_bytes += nbytes
        tally.peak_bytes = max(tally.peak_bytes, tally.new_bytes)


def _point_at(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, storage, *layout)
    return tensor


def _on_device(host, into=None):
    """The device's view of a CPU tensor's memory."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host = memory
    _account(memory.nbytes())
    weakref.finalize(storage, _account, -memory.nbytes())
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into, storage, host)


def _on_host(value):
    if isinstance(value, torch.Tensor) and value.device.type == NAME:
        return _point_at(torch.empty(0, dtype=value.dtype), value.untyped_storage().host, value)
    return torch.device("cpu") if isinstance(value, torch.device) and value.type == NAME else value


def _behave_as_cuda(name, args, kwargs):
    """Refuse the call, or count its wait, where CUDA would."""
    values = tree_leaves((args, kwargs))
    if name in _TAKES_CPU_INDICES:
        indices, values = [index for index in args[1] if index is not None], args[2:]
        if args[0].is_cpu:
            raise RuntimeError("The indices of a CPU tensor must be on the CPU.")
        is_fill = name != "index" and values[0].numel() == 1
        if any(index.dtype == torch.bool for index in indices) and not is_fill:
            _wait("read")
        elif any(index.is_cpu for index in indices):
            _wait("upload")
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dim() and (value.numel() or name != "cat"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {DEVICE} and cpu.")
        if isinstance(value, torch.Generator) and value.device.type == "cpu":
            raise RuntimeError(f"Expected a generator on {DEVICE}, but {name} got one on the CPU.")
    if name in _READS_BACK:
        _wait("read")


def _run_on_host(operator, *args, **kwargs):
    _behave_as_cuda(operator._schema.name.removeprefix("aten::"), args, kwargs)
    inputs = {}

    def lower(value):
        host = _on_host(value)
        if isinstance(value, torch.Tensor):
            inputs[id(host)] = value, host.untyped_storage().data_ptr()
        return host

    def lift(host):
        if not isinstance(host, torch.Tensor):
            return host
        if id(host) not in inputs:
            return _on_device(host)
        original, pointer = inputs[id(host)]  # It was written in place.
        is_resized = original.shape != host.shape or pointer != host.untyped_storage().data_ptr()
        return _on_device(host, original) if is_resized else original

    host_args, host_kwargs = tree_map(lower, (args, kwargs))
    host_kwargs.pop("pin_memory", None)
    if len(args) > 1 and isinstance(args[1], int | float) and str(operator._schema.arguments[1].type) == "Tensor":
        operator = operator.overloadpacket  # A number that PyTorch had wrapped in a tensor reaches Python as a number.
    with torch.no_grad():
        return tree_map(lift, operator(*host_args, **host_kwargs))


def _copy(source, target, non_blocking=False):
    # CUDA also synchronises the stream after a blocking upload.
    if (target.is_cpu or source.is_cpu) and not non_blocking:
        _wait("read" if target.is_cpu else "upload")
    with torch.no_grad():
        _on_host(target).copy_(_on_host(source))
    return target


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused call, which as on a GPU does not hold all the scores."""
    for tally in _tallies:
        tally.attention.append((query.shape, key.shape, None if attn_mask is None else attn_mask.shape))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    if dropout_p:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    options = {"attn_mask": attn_mask, "scale": scale}
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, **options)[0]


def _autocast(operator, dtype, *args, **kwargs):
    def cast(value):
        is_eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_cpu
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else value

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEY):
        return operator(*tree_map(cast, args), **tree_map(cast, kwargs))


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _register_kernels():
    """They last as long as the result."""
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in {name.removeprefix("aten::") for name in on_cpu if name.startswith("aten::")} | _RUN_WHOLE:
        if name.partition(".")[0] in _METADATA_ONLY:
            kernel = functools.partial(_operator(name).redispatch, _CPU_KEY)
        else:
            kernel = functools.partial(_run_on_host, _operator(name))
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CompositeImplicitAutograd"):
            kernels.impl(name, kernel, "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    kernels.impl("_has_compatible_shallow_copy_type", lambda self, other: True, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("scaled_dot_product_attention", _attention, key)
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, dtype in (dict.fromkeys(_AUTOCAST_DOWN) | dict.fromkeys(_AUTOCAST_UP, torch.float32)).items():
        kernels.impl(name, functools.partial(_autocast, _operator(name), dtype), "AutocastPrivateUse1")
    return kernels, fallbacks


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return contextlib.nullcontext()

    def _do_nothing(self, device=None):
        pass

    set_device = synchronize = empty_cache = _do_nothing


_setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)
_libraries = _register_kernels()
os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
os.environ["USE_HUB_KERNELS"] = "NO"  # `kernels` refuses a device that it does not know.
torch.autograd.set_multithreading_enabled(False)
torch.serialization.register_package(5, lambda storage: None, lambda storage, location: None)
# A backend in Python has no allocator to ask, no page-locked memory and only one device.
torch._C._accelerator_isAllocatorInitialized = lambda: False
torch.Tensor.pin_memory = lambda self, device=None: self
torch.accelerator.set_device_index = lambda device: None
