"""Loading an adapter on the weights that it was tuned on. On any others it would answer wrongly, with no error."""

import contextlib
import importlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME, cached_file, find_adapter_config_file

from .errors import InputError

# It lies beside adapter_config.json, in which PEFT would warn about an unknown key.
BASE_RECORD = "base_fingerprint.json"
WEIGHT_FILES = ("model.safetensors", "model-[0-9]*-of-*[0-9].safetensors")
_HUB_OPTIONS = ("cache_dir", "token", "local_files_only")


def tensor_digest(tensor: torch.Tensor) -> str:
    xxhash = importlib.import_module("xxhash")  # An exported model must load without it.
    return xxhash.xxh3_128_hexdigest(tensor.data.cpu().contiguous().flatten().view(torch.uint8).numpy().data)


def saved_weights_digest(name: str | os.PathLike[str], revision: str | None = None, **hub_options: Any) -> str | None:
    """
    A digest of a saved model's weights, in a folder or in the Hub's cache. None if it has no safetensors there.

    It is of the files, so it is the same in whichever precision the model is loaded. Names and shards do not count.
    """
    try:
        config = cached_file(name, CONFIG_NAME, revision=revision, **hub_options | {"local_files_only": True})
    except OSError:
        return None
    digests: list[str] = []
    for path in (path for pattern in WEIGHT_FILES if config for path in Path(config).parent.glob(pattern)):
        with safe_open(path, "pt") as file:
            digests += (tensor_digest(file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
    return tensor_digest(torch.tensor(list("".join(sorted(digests)).encode()), dtype=torch.uint8)) if digests else None


def recorded_base_digest(adapter: str | os.PathLike[str], revision: str | None = None, **hub_options: Any) -> Any:
    """None for an adapter that records none, as those of other trainers and of the first release do."""
    with contextlib.suppress(OSError):
        if record := cached_file(adapter, BASE_RECORD, revision=revision, **hub_options):
            return json.loads(Path(record).read_bytes()).get("weights_digest")
    return None


def check_base(adapter: str, revision: str | None, base: str, base_revision: str | None, **options: Any) -> None:
    """Refuse a base whose weights have changed. `options` are those of `from_pretrained`."""
    hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
    recorded = recorded_base_digest(adapter, revision, **hub_options)
    if recorded and saved_weights_digest(base, base_revision, **hub_options) not in (recorded, None):
        raise InputError(
            f"The adapter '{adapter}' was tuned on other weights than '{base}' has now. Restore them, or name their "
            f"folder or `revision` in its adapter_config.json. To use it on these anyway, delete its {BASE_RECORD}."
        )


class AdapterBaseMixin:
    """Given an adapter, Transformers loads whatever its base has become, even if the adapter names a revision."""

    @classmethod
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name, load = pretrained_model_name_or_path, super().from_pretrained  # type: ignore[misc]
        hub_options = {option: kwargs[option] for option in _HUB_OPTIONS if option in kwargs}
        # An Auto class has found the adapter already, and passes its base as the name.
        adapter_kwargs = {"revision": kwargs.get("revision")} | (kwargs.get("adapter_kwargs") or {})
        adapter = adapter_kwargs.setdefault("_adapter_model_path", None if kwargs.get("_from_auto") else name)
        revision, subfolder = adapter_kwargs["revision"], adapter_kwargs.get("subfolder") or kwargs.get("subfolder")
        if adapter is None or subfolder or Path(adapter, CONFIG_NAME).exists():
            return load(name, *args, **kwargs)
        if not (file := find_adapter_config_file(os.fspath(adapter), revision=revision, **hub_options)):
            return load(name, *args, **kwargs)

        adapter_config = json.loads(Path(file).read_bytes())
        base, base_revision = adapter_config["base_model_name_or_path"], adapter_config.get("revision")
        if base_revision and kwargs.get("_from_auto"):
            latest, pinned = (
                cls.config_class.from_pretrained(base, revision=one, **hub_options)
                for one in (kwargs.get("revision"), base_revision)
            )
            _carry_over(kwargs["config"], latest, pinned)
            kwargs["config"] = pinned
        model = load(base, *args, **kwargs | {"revision": base_revision, "adapter_kwargs": adapter_kwargs})
        check_base(os.fspath(adapter), revision, base, base_revision, **hub_options)
        return model


def _carry_over(given: PreTrainedConfig, saved: PreTrainedConfig, target: PreTrainedConfig) -> None:
    """Copy the settings that a caller passed to `from_pretrained`, which the Auto class has put in `given`."""
    for name, value in vars(given).items():
        if isinstance(value, PreTrainedConfig):
            _carry_over(value, getattr(saved, name), getattr(target, name))
        elif value != getattr(saved, name, None):
            setattr(target, name, value)
