"""A second set of modules over a model's weights, which we can set up as we need while its owner goes on using it."""

import copy
import functools
import types
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

# Their wrappers around a `forward` are for training or for speed, so a view can do without them.
_LIBRARIES = ("torch", "accelerate", "transformers", __name__.partition(".")[0])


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
        elif name.endswith("forward") and callable(value) and not _is_tied(value, module):
            value = _forward_for(view, value, module)
        vars(view)[name] = value
    view._modules |= {name: _view(child, copies) for name, child in module._modules.items() if child is not None}
    view.training, view._compiled_call_impl = False, None
    return view


def _forward_for(view: nn.Module, forward: Any, module: nn.Module) -> Any:
    """What takes the place of a `forward` that a library has set on the module itself."""
    if isinstance(forward, functools.partial) and forward.args == (module,):  # Accelerate's device hooks.
        return functools.update_wrapper(functools.partial(forward.func, view), forward)
    return types.MethodType(forward.__func__ if _is_plain_method(forward, module) else type(view).forward, view)


def _is_plain_method(forward: Any, module: nn.Module) -> bool:
    """As a Hub kernel is. A wrapper would call the original modules, whatever it is bound to."""
    return getattr(forward, "__self__", None) is module and getattr(forward, "__closure__", True) is None


def _is_tied(forward: Any, module: nn.Module) -> bool:
    """Whether a view can neither do without this `forward` nor bind it to itself, and so calls the original modules."""
    function = forward.func if isinstance(forward, functools.partial) else getattr(forward, "__func__", forward)
    if _is_plain_method(forward, module) or function is type(module).forward:
        return False
    # `functools.wraps` copies `__module__`, but not the globals.
    package = getattr(function, "__globals__", {}).get("__name__", type(function).__module__).partition(".")[0]
    # TRL wraps a model for its loss, but a lone layer to change its precision.
    return package not in _LIBRARIES and not (package == "trl" and module._modules)


def can_replace_attention(model: nn.Module) -> bool:
    """Not in a view of a model whose owner has wrapped a `forward` on the way to it, as for steering a layer."""
    return not any(
        _is_tied(value, module) and any(hasattr(inner, "layer_idx") for inner in module.modules())
        for module in getattr(model, "_orig_mod", model).modules()
        for name, value in vars(module).items()
        if name.endswith("forward") and callable(value)
    )
