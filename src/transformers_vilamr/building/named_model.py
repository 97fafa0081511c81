"""The model that a command or a recipe names, or else the default graft."""

from typing import Any

from transformers import PreTrainedModel, ProcessorMixin

from ..chat.image_options import with_image_options
from ..checkpoints.loading import Name, load_model, load_processor
from ..errors import InputError
from ..runtime.devices import default_device
from .graft import graft


def load_pretrained(
    name: Name | None, *, trainable: bool = False, image_processor_options: dict[str, Any] | None = None, **options: Any
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """The model and its processor. Without a name it is the default model, the SmolVLM graft."""
    options = {option: value for option, value in options.items() if value is not None}
    if name is not None:
        model = load_model(name, trainable=trainable, **options)
        processor = load_processor(name, options.get("revision"), options.get("trust_remote_code", False))
    elif unusable := sorted(options.keys() - {"dtype"}):
        raise InputError(
            f"`{unusable[0]}` needs a saved model. Run `vilamr graft --output DIR` and name DIR as the model."
        )
    else:
        model, processor = graft(device="cpu", **options)
    return model, with_image_options(processor, image_processor_options, within="image_processor_options")


def load_on_device(name: Name | None, dtype: str | None = None) -> tuple[PreTrainedModel, ProcessorMixin]:
    model, processor = load_pretrained(name, dtype=dtype)
    return model.to(default_device()), processor
