"""Changing how a processor sizes images, for training and generation alike."""

import copy
from collections.abc import Mapping
from typing import Any

from huggingface_hub.dataclasses import validate_typed_dict
from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from transformers import BaseImageProcessor, ProcessorMixin
from transformers.processing_utils import ImagesKwargs

from ..errors import InputError, blaming_input, check_is_known
from ..media import inspect
from ..model.image_processing_vilamr import ViLaMRImageProcessor
from .media_inputs import CALL_OPTIONS, MediaProcessor

# The weights were built for these, or the processor needs them as they are.
_FIXED = {
    *("patch_size", "encoder_patch_size", "temporal_patch_size", "merge_size", "pooling_kernel_size"),
    *("downsample_factor", "max_image_size", "crop_size", "conv_scale", "image_seq_length"),
    *("do_resize", "do_center_crop", "data_format", "return_row_col_info"),
}
_BAD_VALUE = (ValueError, TypeError, ArithmeticError, LookupError, RuntimeError, StrictDataclassError)


def with_image_options(
    processor: ProcessorMixin, options: Mapping[str, Any] | None, within: str = "image_options"
) -> ProcessorMixin:
    """
    A copy of the processor whose image processor has these settings, which `save_pretrained` keeps.

    A mapping such as `size` keeps the entries that it does not name. Errors call the options by the name `within`.
    """
    if not options:
        return processor
    if not isinstance(options, Mapping):
        raise InputError(f"`{within}` must be a mapping, such as {{'max_tiles': 4}}.")
    if (image_processor := getattr(processor, "image_processor", None)) is None:
        raise InputError(f"`{within}` has `{next(iter(options))}`, but this model takes no images. Leave it out.")

    settings = image_processor.to_dict()
    usable = _usable_options(image_processor.valid_kwargs.__annotations__, settings)
    changes = {name: _completed(value, settings.get(name)) for name, value in options.items()}
    for name, value in changes.items():
        if name not in image_processor.valid_kwargs.__annotations__:
            check_is_known(str(name), usable, within)
        if name not in usable and value != settings.get(name):
            own = [f"`{one}`" for one in usable if one == "size" or one not in ImagesKwargs.__annotations__]
            problem = (
                f"is fixed by this model at {settings[name]}" if name in settings else "does nothing for this model"
            )
            raise InputError(f"In `{within}`, `{name}` {problem}. Its own options are: {', '.join(own) or 'none'}.")
    if overruled := {name: changes[name] for name in changes.keys() & getattr(processor, "images_kwargs", {})}:
        changes[CALL_OPTIONS] = settings.get(CALL_OPTIONS, {}) | overruled

    processor = copy.copy(processor)
    with blaming_input(f"`{within}` cannot be {dict(options)!r:.200}", errors=_BAD_VALUE):
        processor.image_processor = type(image_processor).from_dict(settings | changes)
        validate_typed_dict(image_processor.valid_kwargs, {name: changes[name] for name in options})
        _check_limits(options, processor.image_processor, within)
        MediaProcessor(processor).prepare(inspect("image", Image.new("RGB", (96, 64))))
    return processor


def _usable_options(known: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """Every image processor accepts all of `ImagesKwargs`, but reads only those for which it has a value."""
    unread = ImagesKwargs.__annotations__.keys() - settings.keys()
    view_size = ["size"] if "height" in settings.get("size", ()) else []
    return [name for name in known if name not in {*_FIXED, *unread, *view_size}]


def _completed(value: Any, present: Any) -> Any:
    are_alike = isinstance(value, Mapping) and isinstance(present, dict)
    return present | dict(value) if are_alike else value


def _check_limits(options: Mapping[str, Any], image_processor: BaseImageProcessor, within: str) -> None:
    """Refuse the values that an image processor would take without complaint, but not as they were meant."""
    for name, value in options.items():
        if name.startswith(("min_", "max_")) and isinstance(value, int) and value < 1:
            raise InputError(f"In `{within}`, `{name}` must be at least 1.")
    if isinstance(image_processor, ViLaMRImageProcessor) and options.get("max_tiles") in (2, 3):
        raise InputError(f"In `{within}`, `max_tiles` does nothing below 4, the smallest grid. Give 1, or 4 or more.")
    settings = image_processor.to_dict()
    fewest, most = map(settings.get("size", {}).get, ("shortest_edge", "longest_edge"))
    if "merge_size" in settings and fewest and most and fewest > most:
        raise InputError(
            f"With `{within}`, an image would have at least {fewest:,} pixels (`shortest_edge`) and at most {most:,} "
            "(`longest_edge`). Both are areas for this model: for 512 by 512 pixels, give 262144."
        )
