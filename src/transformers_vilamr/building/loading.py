"""Getting a model from what a user names: a checkpoint, an adapter, or nothing."""

import os
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from transformers import AutoModelForMultimodalLM, AutoProcessor, PreTrainedModel, ProcessorMixin
from transformers.utils import PROCESSOR_NAME, find_adapter_config_file, has_file

from ..hardware import default_device, default_dtype
from .graft import graft
from .options import check_is_known
from .parts import Name, load_complete

BASE_FOLDER, ADAPTER_FOLDER = "base", "adapter"


def load_pretrained(
    name: Name | None, *, trainable: bool = False, image_processor_options: dict[str, Any] | None = None, **options: Any
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """The model and its processor. Without a name it is the default model, the SmolVLM graft."""
    options = {option: value for option, value in options.items() if value is not None}
    if name is not None:
        model = load_model(name, trainable=trainable, **options)
        processor = load_processor(name, options.get("revision"), options.get("trust_remote_code", False))
    elif unusable := sorted(options.keys() - {"dtype"}):
        raise ValueError(
            f"`{unusable[0]}` needs a saved model. Run `vilamr graft --output DIR` and name DIR as the model."
        )
    else:
        model, processor = graft(**options)

    if image_processor_options:
        image_processor = processor.image_processor
        for option in image_processor_options:
            check_is_known(option, image_processor.valid_kwargs.__annotations__, within="image_processor_options")
        processor.image_processor = type(image_processor).from_dict(image_processor.to_dict() | image_processor_options)
    return model, processor


def load_model(name: Name, *, trainable: bool = False, **options: Any) -> PreTrainedModel:
    """A checkpoint, or an adapter on its base. A weight that is missing or does not fit is an error."""
    name = os.fspath(name)
    options = {option: value for option, value in options.items() if value is not None}
    options = {"dtype": default_dtype(default_device()), "trust_remote_code": False} | options
    if not Path(name).exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise FileNotFoundError(f"The model folder '{name}' does not exist.")
    if not is_adapter(name, options.get("revision")):
        return load_complete(AutoModelForMultimodalLM, name, **options)

    revision = options.pop("revision", None)
    base_name, base_revision = find_base(name, revision)
    base = load_complete(AutoModelForMultimodalLM, base_name, revision=base_revision or "main", **options)
    # By default PEFT only warns when a key does not match, and the result is just the base.
    try:
        return PeftModel.from_pretrained(
            base, name, is_trainable=trainable, revision=revision, torch_device="cpu", strict_adapter_check="error"
        )
    except RuntimeError as error:
        if "loading" not in str(error):
            raise
        raise ValueError(f"The adapter '{name}' does not fit its base. {error!s:.600}") from error


def load_processor(name: Name, revision: str | None = None, trust_remote_code: bool = False) -> ProcessorMixin:
    """PEFT's own `save_pretrained` writes no processor, so an adapter may have only its base's."""
    name = os.fspath(name)
    if is_adapter(name, revision) and not has_file(name, PROCESSOR_NAME, revision=revision):
        name, revision = find_base(name, revision)
    return AutoProcessor.from_pretrained(name, revision=revision or "main", trust_remote_code=trust_remote_code)


def is_adapter(name: Name, revision: str | None = None) -> bool:
    return find_adapter_config_file(os.fspath(name), revision=revision) is not None


def find_base(adapter: str, revision: str | None = None) -> tuple[str, str | None]:
    """The name of the adapter's base, and the base's own revision if the adapter records one."""
    config = PeftConfig.from_pretrained(adapter, revision=revision)
    base = config.base_model_name_or_path
    if not base:
        raise ValueError(f"The adapter '{adapter}' names no base. Save the model first, and adapt the saved one.")
    # A run folder keeps its base beside its adapters, wherever it has been moved.
    folder = Path(adapter).resolve()
    is_in_run_folder = folder.name == ADAPTER_FOLDER or folder.name.startswith("checkpoint-")
    if is_in_run_folder and Path(base).name == BASE_FOLDER and (folder.parent / BASE_FOLDER).is_dir():
        return str(folder.parent / BASE_FOLDER), None
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise FileNotFoundError(f"The adapter's base '{base}' is gone. Correct the path in its adapter_config.json.")
    return base, config.revision
