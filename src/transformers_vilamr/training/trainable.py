"""Which parts of a model train, and in what precision."""

import copy
import re

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import InputError
from ..model.grafting import GraftHeadMixin
from ..model.modeling_vilamr import ViLaMRPreTrainedModel
from ..runtime.devices import free_memory
from ..runtime.families import without_adapters
from .configuration import ViLaMRTrainingConfig


def connector_name(model: nn.Module) -> str | None:
    """The base model's child that holds the gate, if this is a ViLaMR. A donor's projector counts as a tower."""
    inner = without_adapters(model)
    if isinstance(inner, GraftHeadMixin):
        return "conv_gate"
    return "connector" if isinstance(inner, ViLaMRPreTrainedModel) else None


def find_connector(model: nn.Module) -> nn.Module | None:
    name = connector_name(model)
    return without_adapters(model).base_model.get_submodule(name) if name else None


def find_towers(model: nn.Module) -> dict[str, nn.Module]:
    """By name, what lies between the pixels and the connector."""
    inner = without_adapters(model)
    decoder = inner.get_decoder()
    return {
        name: module
        for name, module in inner.base_model.named_children()
        if module is not decoder and name != connector_name(model)
    }


def connector_parameters(model: nn.Module) -> list[nn.Parameter]:
    connector = find_connector(model)
    return [weight for weight in connector.parameters() if weight.requires_grad] if connector else []


def check_has_no_loose_adapter(model: nn.Module) -> None:
    if not isinstance(model, PeftModel) and any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise InputError(
            "This model has an adapter inside it, which would not train. Pass the adapter's folder as `model` to go on "
            "with it, or start from a fresh or a merged model."
        )


def confine_adapter(config: PeftConfig, model: PreTrainedModel, args: ViLaMRTrainingConfig) -> PeftConfig:
    """A copy that adapts the language model, leaves frozen towers alone, and trains the connector whole."""
    config = copy.deepcopy(config)
    connector = connector_name(model)
    if connector and connector not in (config.modules_to_save or []):
        config.modules_to_save = [*(config.modules_to_save or []), connector]
    if not hasattr(config, "target_modules"):
        return config

    untouched = [*(find_towers(model) if args.freeze_towers else []), *([connector] if connector else [])]
    outside = rf"{model.base_model_prefix}\.({'|'.join(untouched)})\..*"
    if config.target_modules in (None, "all-linear"):
        names = [
            name
            for name, module in model.base_model.named_modules(prefix=model.base_model_prefix)
            # A sparse attention's indexer only selects tokens. It gets no gradient, for which DDP would wait.
            if isinstance(module, nn.Linear | Conv1D) and not re.fullmatch(outside, name) and ".indexer." not in name
        ]
        # One pattern for all the layers of a stack.
        patterns = {re.sub(r"\.\d+(?=\\\.)", r".\\d+", re.escape(name)) for name in names}
        config.target_modules = "|".join(sorted(patterns))
    else:
        # Names match by their last part, and the ViT has a `q_proj` too.
        excluded = config.exclude_modules or []
        patterns = {excluded} if isinstance(excluded, str) else {rf"(.*\.)?{re.escape(name)}" for name in excluded}
        config.exclude_modules = "|".join([outside, *sorted(patterns)])
    return config


def freeze_and_upcast(model: nn.Module, args: ViLaMRTrainingConfig, has_adapter: bool) -> None:
    if args.freeze_language_model:
        if has_adapter or not connector_name(model):
            raise InputError("`freeze_language_model` trains a ViLaMR's connector alone. It takes no adapter.")
        for module in (model.get_decoder(), model.get_output_embeddings()):  # type: ignore[operator]
            module.requires_grad_(False)
    if not has_adapter:
        # An earlier stage may have frozen a whole part. A part that is only partly frozen is the user's choice.
        language_model = [] if args.freeze_language_model else [model.get_decoder(), model.get_output_embeddings()]  # type: ignore[operator]
        for modules in (language_model, [] if args.freeze_towers else list(find_towers(model).values())):
            if not any(weight.requires_grad for module in modules for weight in module.parameters()):
                nn.ModuleList(modules).requires_grad_(True)
    if args.freeze_towers:
        for tower in find_towers(model).values():
            tower.requires_grad_(False)
    # Small updates round away in half precision. All of the model changes, since a checkpoint has one dtype.
    if not has_adapter and not (args.freeze_language_model and args.freeze_towers):
        model.float()
    # A CPU's autocast cannot mix float16 with its bfloat16.
    unmixable = [
        weight for weight in model.parameters() if args.use_cpu and args.bf16 and weight.dtype == torch.float16
    ]
    for parameter in [*connector_parameters(model), *unmixable]:
        parameter.data = parameter.data.float()
    for module in model.modules():
        # In evaluation mode, bitsandbytes would repack a CPU's 4-bit weights in place, into a form that cannot train.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def needs_checkpointing(model: PreTrainedModel, batch_tokens: int, args: ViLaMRTrainingConfig, shards: int) -> bool:
    """Whether the largest batch's activations might not fit beside a rank's share of the model's state."""
    config = model.config.get_text_config()
    inner_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    value_bytes = 2 if args.bf16 or args.fp16 else model.dtype.itemsize
    activations = batch_tokens * config.num_hidden_layers * (20 * config.hidden_size + 5 * inner_size) * value_bytes
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    # FSDP moves the weights only as it shards them, and leaves gradients whole while they accumulate.
    weights_to_come = sum(weight.nbytes for weight in model.parameters() if weight.device.type != args.device.type)
    gradients = 4 * trained / (shards if args.gradient_accumulation_steps == 1 else 1)
    state = gradients + (8 * trained + weights_to_come) / shards
    if not args.freeze_towers:
        activations *= 2
    return activations + state > 0.8 * free_memory(torch.device(args.device))
