"""Getting a model from what a user names: a checkpoint, an adapter, or nothing."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForMultimodalLM, AutoProcessor, PreTrainedModel, ProcessorMixin
from transformers.utils import PROCESSOR_NAME, find_adapter_config_file, has_file

from .. import registration  # noqa: F401 (The `vilamr` command has deferred it.)
from ..errors import InputError, blaming_input, counted
from ..model.adapter_base import check_base
from ..runtime.devices import default_device, default_dtype

Name = str | os.PathLike[str]

BASE_FOLDER, ADAPTER_FOLDER = "base", "adapter"
_ADAPTER_ERRORS = (RuntimeError, SafetensorError)
_CONFIG_OPTIONS = {"revision", "trust_remote_code", "cache_dir", "token", "local_files_only", "subfolder"}


def loading(name: Name) -> contextlib.AbstractContextManager[None]:
    """Within the block, a library's complaint about the files of the model `name` is the user's mistake."""
    return blaming_input(f"'{name}' cannot be loaded", errors=(ValueError, ImportError, StrictDataclassError))


def dtype_for(name: Name, device: torch.device, **options: Any) -> torch.dtype | str:
    """The `dtype` in which this checkpoint runs best on `device`. `options` are those of `from_pretrained`."""
    options = {"trust_remote_code": False} | {option: options[option] for option in options.keys() & _CONFIG_OPTIONS}
    with loading(name):
        return default_dtype(device, lambda: AutoConfig.from_pretrained(name, **options))


def load_complete(auto_class: Any, name: Name, **kwargs: Any) -> PreTrainedModel:
    """`from_pretrained`, except that a missing or misshapen weight is an error that names it."""
    # Transformers' own error for a wrong shape only points to a report that the commands do not show.
    options = kwargs | {"output_loading_info": True, "ignore_mismatched_sizes": True}
    damaged = blaming_input(f"The weights of '{name}' are damaged", "Copy or download them again.", (SafetensorError,))
    with damaged, loading(name):
        model, report = auto_class.from_pretrained(name, **options)
    remedy = "Check that its weights are complete, and belong to its config.json."
    if missing := sorted(report["missing_keys"]):
        lacking = f"{counted(len(missing), 'weight')} of a {type(model).__name__}"
        raise InputError(f"'{name}' lacks {lacking}, such as {missing[0]}. {remedy}")
    if report["mismatched_keys"]:
        key, stored, expected = min(report["mismatched_keys"])
        raise InputError(f"In '{name}', {key} has the shape {tuple(stored)}, not {tuple(expected)}. {remedy}")
    return model


def load_model(
    name: Name, *, trainable: bool = False, runs_on: torch.device | None = None, **options: Any
) -> PreTrainedModel:
    """
    A checkpoint, or an adapter on its base. A weight that is missing or does not fit is an error.

    Without a `dtype` it gets the one that suits `runs_on`, or else the default device. `device_map` places it.
    """
    name = os.fspath(name)
    options = {option: value for option, value in options.items() if value is not None}
    options = {"trust_remote_code": False} | options
    check_exists(name)
    if not is_adapter(name, options.get("revision")):
        return _load_checkpoint(name, runs_on, **options)

    revision = options.pop("revision", None)
    base_name, base_revision = find_base(name, revision)
    base = _load_checkpoint(base_name, runs_on, revision=base_revision or "main", **options)
    check_base(name, revision, base_name, base_revision, **options)
    # By default PEFT only warns when a key does not match, and the result is just the base. The adapter is read on the
    # CPU, so a `RuntimeError` here is about its keys or shapes.
    with loading(name), blaming_input(f"The adapter '{name}' does not fit its base", errors=_ADAPTER_ERRORS):
        _make_room_for_added_tokens(base, load_peft_weights(name, device="cpu", revision=revision))
        return PeftModel.from_pretrained(
            base, name, is_trainable=trainable, revision=revision, torch_device="cpu", strict_adapter_check="error"
        )


def check_exists(name: Name) -> None:
    """A name that cannot be a Hub id must be on the disk."""
    name = os.fspath(name)
    if not Path(name).exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise FileNotFoundError(f"The model folder '{name}' does not exist.")


def _load_checkpoint(name: str, runs_on: torch.device | None, **options: Any) -> PreTrainedModel:
    options["dtype"] = options.get("dtype") or dtype_for(name, runs_on or default_device(), **options)
    return load_complete(AutoModelForMultimodalLM, name, **options)


def _make_room_for_added_tokens(base: PreTrainedModel, adapter_weights: dict[str, Any]) -> None:
    """An adapter that holds both embedding matrices whole may have been tuned with a larger vocabulary."""
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    keys = [f"base_model.model.{name}.weight" for name, module in base.named_modules() if module in layers]
    if all(key in adapter_weights for key in keys) and (size := len(adapter_weights[keys[0]])) != len(layers[0].weight):
        base.resize_token_embeddings(size, mean_resizing=False)


def load_processor(name: Name, revision: str | None = None, trust_remote_code: bool = False) -> ProcessorMixin:
    """PEFT's own `save_pretrained` writes no processor, so an adapter may have only its base's."""
    name = os.fspath(name)
    if is_adapter(name, revision) and not has_file(name, PROCESSOR_NAME, revision=revision):
        name, revision = find_base(name, revision)
    with loading(name):
        return AutoProcessor.from_pretrained(name, revision=revision or "main", trust_remote_code=trust_remote_code)


def is_adapter(name: Name, revision: str | None = None) -> bool:
    with loading(name):
        return find_adapter_config_file(os.fspath(name), revision=revision) is not None


def find_base(adapter: str, revision: str | None = None) -> tuple[str, str | None]:
    """The name of the adapter's base, and the base's own revision if the adapter records one."""
    with loading(adapter):
        config = PeftConfig.from_pretrained(adapter, revision=revision)
    base = config.base_model_name_or_path
    if not base:
        raise InputError(f"The adapter '{adapter}' names no base. Save the model first, and adapt the saved one.")
    # A run folder keeps its base beside its adapters, wherever it has been moved.
    folder = Path(adapter).resolve()
    is_in_run_folder = folder.name == ADAPTER_FOLDER or folder.name.startswith("checkpoint-")
    if is_in_run_folder and Path(base).name == BASE_FOLDER and (folder.parent / BASE_FOLDER).is_dir():
        return str(folder.parent / BASE_FOLDER), None
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise FileNotFoundError(f"The adapter's base '{base}' is gone. Correct the path in its adapter_config.json.")
    return base, config.revision
