"""
Digests of what a result depends on. They follow content, never a name or a path.

Users' run folders hold them, so a change to how one is computed stops those runs from resuming.
"""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash
lazy import torch
lazy from accelerate.utils import align_module_device
lazy from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

lazy from ..model.adapter_base import tensor_digest

# What PEFT keeps outside the weights.
_ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")
# The fields that `ViLaMRConfig` had in the first release. Never add to them.
_FIRST_FIELDS = {
    *("vision_config", "text_config", "image_size", "vision_final_norm", "conv_architecture", "conv_model_args"),
    *("conv_num_stages", "conv_image_size", "conv_feature_norm", "spatial_merge_size", "num_prefix_tokens", "use_gate"),
    *("connector_hidden_act", "image_token_id", "lm_head_bias", "initializer_range", "source_models"),
    "tie_word_embeddings",
}


def digest(values: Iterable[Any]) -> str:
    hasher = xxhash.xxh3_128()
    for value in values:
        hasher.update(json.dumps(value, sort_keys=True, default=str).encode() + b"\n")
    return hasher.hexdigest()


def model_fingerprint(model: PreTrainedModel, processor: ProcessorMixin | None) -> dict[str, str]:
    """Equal for models that give the same replies."""
    settings = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights_digest": weights_digest(model),
        "config_digest": digest(map(_public, [_used_fields(model), model.generation_config.to_dict()])),
    }
    if processor is not None:
        parts = [_public(json.loads(processor.to_json_string())), processor.chat_template]
        settings["processor_digest"] = digest([*parts, getattr(processor, "tokenizer", processor).get_vocab()])
    return settings


def weights_digest(model: torch.nn.Module) -> str:
    """A digest of the weights of a model or of one of its parts, with the state of its adapters."""
    return digest([*map(tensor_digest, _weights(model)), _adapter_states(model)])


def weights_stamp(model: torch.nn.Module) -> str:
    """
    A quick sign, within one process, of a change to the weights or the adapters.

    PyTorch counts writes, but not those through `.data`, which merging an adapter makes. So it also samples the values:
    each matrix's first row and first column, one of which any edit of a whole row or column touches.
    """
    weights = [weight for weight in model.parameters() if weight.numel()]
    writes = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    matrices = [torch.atleast_2d(weight.data[(0,) * (weight.ndim - 2)]) for weight in weights]
    # Weights in 4 bits are stored as one long column.
    edges = [edge for one in matrices for edge in ((one[0], one[:, 0]) if one.shape[1] > 1 else (one[:8, 0],))]
    samples = torch.cat([edge.float() for edge in edges])
    return digest([writes, xxhash.xxh3_128_hexdigest(samples.cpu().numpy()), _adapter_states(model)])


def _adapter_states(model: torch.nn.Module) -> list[list[Any]]:
    layers = [module for module in model.modules() if hasattr(module, "adapter_layer_names")]
    return [[getattr(layer, name, None) for name in _ADAPTER_STATE] for layer in layers]


def _weights(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The parameters, and the buffers that are saved. Other buffers are caches, which change as the model runs."""
    for module in model.modules():
        with align_module_device(module):  # Offloaded weights are not in the module.
            yield from module.parameters(recurse=False)
            buffers = module.named_buffers(recurse=False)
            yield from (buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set)


def _used_fields(model: PreTrainedModel) -> dict[str, Any]:
    """A field that a later release added is left out while it has its default, so old models keep their digests."""
    config = model.config
    known = _FIRST_FIELDS | PreTrainedConfig.__dataclass_fields__.keys()
    fields = dataclasses.fields(config) if config.model_type == "vilamr" else ()
    unused = {one.name for one in fields if one.name not in known and getattr(config, one.name) == one.default}
    if fields and _ignores_conv_tower(model):  # The default model's replies do not depend on the conv tower's input.
        unused |= {"conv_stack_size", "pixel_mean", "pixel_std", "conv_mean", "conv_std"}
    return {name: value for name, value in config.to_dict().items() if name not in unused}


def _ignores_conv_tower(model: PreTrainedModel) -> bool:
    """True of a graft that is not tuned. A weight that is offloaded counts as tuned."""
    return not any(weight.is_meta or weight.any() for name, weight in model.named_parameters() if "conv_proj." in name)


def _public(config: Any) -> Any:
    """The config without the entries that say where, and by which version, it was loaded."""
    if not isinstance(config, dict):
        return config
    kept = (name for name in config if not str(name).startswith("_") and name != "transformers_version")
    return {str(name): _public(config[name]) for name in kept}
