"""Digests of what replies depend on. They follow content, never a name or a path."""

import json
from collections.abc import Iterable
from typing import Any

import xxhash
lazy import torch
lazy from transformers import PreTrainedModel, ProcessorMixin

# What PEFT keeps outside the weights.
_ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")


def digest(values: Iterable[Any]) -> str:
    hasher = xxhash.xxh3_128()
    for value in values:
        hasher.update(json.dumps(value, sort_keys=True, default=str).encode() + b"\n")
    return hasher.hexdigest()


def model_fingerprint(model: PreTrainedModel, processor: ProcessorMixin | None) -> dict[str, str]:
    """Equal for models that give the same replies."""
    configs = [model.config.to_dict(), model.generation_config.to_dict()]
    adapters = [[getattr(module, name, None) for name in _ADAPTER_STATE] for module in _adapter_layers(model)]
    settings = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights_digest": digest([*_weight_digests(model), adapters]),
        "config_digest": digest(map(_public, configs)),
    }
    if processor is not None:
        parts = [_public(json.loads(processor.to_json_string())), processor.chat_template]
        settings["processor_digest"] = digest([*parts, getattr(processor, "tokenizer", processor).get_vocab()])
    return settings


def _weight_digests(model: torch.nn.Module) -> Iterable[str]:
    import torch  # Scoring and endpoints need only the other digests, and do not wait for these.
    from accelerate.utils import align_module_device

    for module in model.modules():
        with align_module_device(module):  # Offloaded weights are not in the module.
            for weight in (*module.parameters(recurse=False), *_saved_buffers(module)):
                content = weight.data.cpu().contiguous().flatten().view(torch.uint8).numpy()
                yield xxhash.xxh3_128_hexdigest(content.data)


def _saved_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    """The others are caches, which change as the model runs."""
    buffers = module.named_buffers(recurse=False)
    return [buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set]


def _adapter_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if hasattr(module, "adapter_layer_names")]


def _public(config: Any) -> Any:
    """Without where and by which version it was loaded."""
    if not isinstance(config, dict):
        return config
    kept = (name for name in config if not str(name).startswith("_") and name != "transformers_version")
    return {str(name): _public(config[name]) for name in kept}
