"""The model that a command or a recipe names, or else the default graft."""

from typing import Any

from transformers import PreTrainedModel, ProcessorMixin

from ..checkpoints.loading import Name, load_model, load_processor
from ..errors import InputError, blaming_input, check_is_known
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

    if image_processor_options:
        image_processor = processor.image_processor
        for option in image_processor_options:
            check_is_known(option, image_processor.valid_kwargs.__annotations__, within="image_processor_options")
        with blaming_input("`image_processor_options` cannot be used"):
            settings = image_processor.to_dict() | image_processor_options
            processor.image_processor = type(image_processor).from_dict(settings)
    return model, processor


def load_on_device(name: Name | None, dtype: str | None = None) -> tuple[PreTrainedModel, ProcessorMixin]:
    model, processor = load_pretrained(name, dtype=dtype)
    return model.to(default_device()), processor
