"""The model that a command or a recipe names, or else the default graft."""

from typing import Any, Literal

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel, ProcessorMixin

from ..chat.image_options import with_image_options
from ..checkpoints.loading import Name, dtype_for, load_model, load_processor
from ..constants import DEFAULT_DONOR
from ..errors import InputError, blaming_input
from ..runtime.devices import default_device, device_map_for, is_launched
from .graft import graft

# The values of `device_map` with which Accelerate spreads a model over the GPUs, and then over the CPU's memory.
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")
# On a GPU, inputs above it stay in 16 bits. This is the default of `BitsAndBytesConfig`.
_OUTLIER_THRESHOLD = 6.0


def load_pretrained(
    name: Name | None,
    *,
    trainable: bool = False,
    image_processor_options: dict[str, Any] | None = None,
    runs_on: torch.device | None = None,
    **options: Any,
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """The model and its processor. Without a name it is the default model, the SmolVLM graft."""
    options = {option: value for option, value in options.items() if value is not None}
    if name is not None:
        model = load_model(name, trainable=trainable, runs_on=runs_on, **options)
        processor = load_processor(name, options.get("revision"), options.get("trust_remote_code", False))
    elif unusable := sorted(options.keys() - {"dtype", "device_map"}):
        raise _needs_saved_model(f"`{unusable[0]}`")
    else:
        device = options.pop("device_map", "cpu")
        if device in _SPREADING or isinstance(device, dict):
            raise _needs_saved_model("Spreading over several devices")
        model, processor = graft(device=device, **options)
    return model, with_image_options(processor, image_processor_options, within="image_processor_options")


def load_on_device(
    name: Name | None,
    dtype: str | None = None,
    device_map: str | None = None,
    load_in_4bit: bool = False,
    quantize: Literal["int8"] | None = None,
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """A command's model, ready to generate. The options are its flags."""
    if device_map and is_launched():
        raise InputError("Under a launcher each process has a GPU of its own. Remove --device-map, or run one process.")
    if load_in_4bit and quantize:
        raise InputError("--load-in-4bit and --quantize exclude each other. Choose one.")
    if load_in_4bit and name is None:
        raise _needs_saved_model("--load-in-4bit")
    device = default_device() if device_map is None or device_map in _SPREADING else _named_device(device_map)
    is_spread = device_map in _SPREADING and name is not None  # The default model fits on any GPU.
    options: dict[str, Any] = {"dtype": dtype, "device_map": device_map if is_spread else device_map_for(device)}
    if name is None and device != default_device():
        options["dtype"] = dtype or dtype_for(DEFAULT_DONOR, device)
    if quantize and name is not None:
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
        options["device_map"] = options["device_map"] or device
    if load_in_4bit:
        # These are the QLoRA recipe's settings. Without a map, bitsandbytes would take the GPU.
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options["device_map"] = options["device_map"] or device
    try:
        model, processor = load_pretrained(name, runs_on=device, **options)
    except torch.OutOfMemoryError as error:
        remedy = "Spread it with --device-map auto" if load_in_4bit else "Use --load-in-4bit or --device-map auto"
        raise InputError(f"The model does not fit in the memory of {device}. {remedy}.") from error
    if quantize and name is None:
        _quantize_default_model(model)
    for layer in model.modules():
        # The model's dtype is known only now. bitsandbytes would compute in float32, which is several times slower.
        if load_in_4bit and hasattr(layer, "compute_dtype"):
            layer.compute_dtype = model.dtype
    return model, processor


def _quantize_default_model(model: Any) -> None:
    """Transformers quantises only as it loads, and this model is made in memory. As there, the connector is spared."""
    with blaming_input("--quantize needs bitsandbytes", "Run `pip install bitsandbytes`."):
        from bitsandbytes.nn import Int8Params, Linear8bitLt

    for part in (model.model.vision_tower, model.model.conv_tower, model.get_decoder()):
        for name, layer in list(part.named_modules()):
            if type(layer) is torch.nn.Linear:
                small = Linear8bitLt(
                    layer.in_features,
                    layer.out_features,
                    has_fp16_weights=False,
                    threshold=_OUTLIER_THRESHOLD,
                    device="meta",
                )
                small.weight = Int8Params(layer.weight.data.cpu(), requires_grad=False)
                small.bias = layer.bias
                part.set_submodule(name, small.to(model.device).eval())  # Moving it quantises it.
    model.is_quantized = True


def _named_device(name: str) -> torch.device:
    accelerator = default_device().type
    gpus = [] if accelerator == "cpu" else [f"{accelerator}:{n}" for n in range(torch.accelerator.device_count())]
    known = list(dict.fromkeys(["cpu", accelerator, *gpus]))
    device = f"{accelerator}:{name}" if name.isdecimal() else name
    if device not in known:
        raise InputError(f"--device-map is '{name}', but this machine takes {', '.join([*known, *_SPREADING])}.")
    return torch.device(device)


def _needs_saved_model(what: str) -> InputError:
    return InputError(f"{what} needs a saved model. Run `vilamr graft --output DIR` and name DIR as the model.")
