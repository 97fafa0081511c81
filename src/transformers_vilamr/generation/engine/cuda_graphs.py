"""Decoding steps as CUDA graphs. Launched one by one, a step's kernels leave a GPU idle for most of the time."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# Capturing costs about as much as this many replays save.
_STEPS_BEFORE_CAPTURE = 3
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

# The step's inputs and the number of keys to read -> its logits.
type Decode = Callable[[torch.Tensor, int], torch.Tensor]


def row_bucket(rows: int) -> int:
    """1, 2, 4, 8, and then multiples of 16. A GPU takes hardly longer for the rows that fill up a bucket."""
    return 1 << (rows - 1).bit_length() if rows <= 16 else -(-rows // 16) * 16


def has_hooks(model: nn.Module) -> bool:
    """A captured or compiled step would not call them. Transformers' own only record outputs."""
    hooks = (
        hook for one in model.modules() for hook in (*one._forward_hooks.values(), *one._forward_pre_hooks.values())
    )
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _loops_over_experts(tokens: torch.Tensor) -> bool:
    """Unless it has bfloat16 on Hopper or Blackwell, a grouped product reads each expert's number of tokens back."""
    if not tokens.is_cuda or tokens.dtype != torch.bfloat16:
        return True
    return torch.cuda.get_device_capability(tokens.device)[0] not in (9, 10)


class _WatchForHostWork(TorchDispatchMode):
    """Notes what a graph cannot hold, such as a dynamic rotary embedding's look at the positions."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **kwargs or {})
        tensors = [one for one in (*args, output) if isinstance(one, torch.Tensor)]
        waits = operator.overloadpacket in (aten.item, aten.is_nonzero) or not _READS_VALUES.isdisjoint(operator.tags)
        if operator is aten.index.Tensor:  # Its shape depends on the values only if an index is a mask.
            waits = any(index is not None and (index.dtype == torch.bool or index.is_cpu) for index in args[1])
        elif operator.overloadpacket in (aten.to, aten._to_copy, aten.copy_):
            waits = len({one.device for one in tensors}) > 1
        elif operator is aten._grouped_mm.default:
            waits = _loops_over_experts(args[0])
        self.found |= (waits or operator is aten.lift_fresh.default) and any(one.is_cuda for one in tensors)
        return output


class CudaGraphs:
    """One for each shape that recurs. They hold the caches' addresses, so they must be cleared when those change."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._is_capturable: bool | None = None
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]] = {}
        self._steps: collections.Counter[object] = collections.Counter()
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, decode: Decode, inputs: torch.Tensor, key_length: int) -> torch.Tensor:
        shape = (inputs.shape, key_length)
        if shape in self._graphs:
            graph, its_inputs, logits = self._graphs[shape]
            its_inputs.copy_(inputs)
            graph.replay()
            return logits
        self._steps[shape] += 1
        if self._steps[shape] < _STEPS_BEFORE_CAPTURE or self._is_capturable is False:
            return decode(inputs, key_length)
        if self._is_capturable is None:
            with _WatchForHostWork() as watch:
                logits = decode(inputs, key_length)
            self._is_capturable = not watch.found
            return logits
        return self._decode_and_capture(decode, inputs, key_length)

    def _decode_and_capture(self, decode: Decode, inputs: torch.Tensor, key_length: int) -> torch.Tensor:
        """The step runs on the capturing stream first, which sets up cuBLAS there. Capturing itself runs nothing."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes far longer.
        with torch.cuda.stream(self._stream):
            logits = decode(inputs, key_length)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                its_logits = decode(inputs, key_length)
            finally:
                graph.capture_end()
        current.wait_stream(self._stream)
        self._graphs[inputs.shape, key_length] = graph, inputs, its_logits
        return logits
