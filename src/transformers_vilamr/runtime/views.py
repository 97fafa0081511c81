"""A second set of modules over a model's weights, which we can set up as we need while its owner goes on using it."""

import copy
import functools
import types
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def inference_view[M: nn.Module](model: M) -> M:
    """It is in evaluation mode and shares the model's parameters, but its configs, hooks and attributes are copies."""
    return _view(getattr(model, "_orig_mod", model), {})  # `torch.compile` keeps the model there.


def _view[M: nn.Module](module: M, copies: dict[int, Any]) -> M:
    if id(module) in copies:
        return copies[id(module)]
    view = copies[id(module)] = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, PreTrainedConfig):
            value = copy.deepcopy(value, copies)
        elif isinstance(value, dict) and name != "_parameters":  # FSDP swaps the parameters in that one.
            value = value.copy()
        elif name.endswith("forward") and callable(value):
            value = _forward_for(view, value, module)
        vars(view)[name] = value
    view._modules |= {name: _view(child, copies) for name, child in module._modules.items() if child is not None}
    view.training, view._compiled_call_impl = False, None
    return view


def _forward_for(view: nn.Module, forward: Any, module: nn.Module) -> Any:
    """What takes the place of a `forward` that a library has set on the module itself."""
    if isinstance(forward, functools.partial) and forward.args == (module,):  # Accelerate's device hooks.
        return functools.update_wrapper(functools.partial(forward.func, view), forward)
    # A Hub kernel is a plain function. The wrappers of TRL, autocast and the compiler would call the original modules.
    is_plain = isinstance(forward, types.MethodType) and getattr(forward, "__closure__", True) is None
    return types.MethodType(forward.__func__ if is_plain else type(view).forward, view)
