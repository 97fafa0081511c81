"""What DDP and FSDP2 need from the trainer, so that every rank takes part in the same exchanges in the same order."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, extract_model_from_parallel, model_has_dtensor, parse_flag_from_env
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, StateDictType
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from transformers import PreTrainedModel

from ..errors import InputError
from .configuration import ViLaMRTrainingConfig
from .preflight import DataSummary
from .trainable import find_towers


def asks_for_fsdp(args: ViLaMRTrainingConfig) -> bool:
    return bool(args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP"))


def check_not_sharded(model: nn.Module) -> None:
    if model_has_dtensor(model):
        raise InputError(
            "This model is sharded already, by `distributed_config` or by an earlier trainer, but `ViLaMRTrainer` must "
            "choose what to shard. Load it with a plain `from_pretrained`, and launch with an FSDP2 config."
        )


def check_launch(accelerator: Accelerator, args: ViLaMRTrainingConfig, data: DataSummary) -> None:
    """Refuse what would otherwise hang, lose the model, or silently run as something else."""
    parallelism = accelerator.parallelism_config
    if accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM) or (
        parallelism and parallelism.non_data_parallel_size > 1
    ):
        raise InputError(
            "`ViLaMRTrainer` does not run under DeepSpeed, Megatron-LM, or tensor, context or sequence parallelism. "
            "Launch it with DDP or FSDP2."
        )
    if accelerator.split_batches or accelerator.dispatch_batches:
        raise InputError("Each rank makes its own batches. Remove `split_batches` and `dispatch_batches`.")

    if accelerator.distributed_type == DistributedType.FSDP:
        _check_fsdp(accelerator.state.fsdp_plugin)
    elif asks_for_fsdp(args):
        raise InputError("FSDP needs GPUs and `accelerate launch`. Here it would shard nothing, so launch with DDP.")
    elif args.world_size > 1 and not (args.freeze_towers or args.ddp_find_unused_parameters or all(data.image_keys)):
        raise InputError(
            "The towers train and some rows have no image, so a rank with only text would leave the others waiting. "
            "Set `ddp_find_unused_parameters=True`."
        )


def _check_fsdp(plugin: Any) -> None:
    if plugin.fsdp_version != 2:
        raise InputError("`ViLaMRTrainer` needs FSDP2. Set `fsdp_version: 2`.")
    if plugin.state_dict_type != StateDictType.FULL_STATE_DICT:
        raise InputError(
            "With a sharded state dict, `save_model` would write nothing. Set `fsdp_state_dict_type: FULL_STATE_DICT`."
        )
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise InputError(
            "A run whose parameters are offloaded beside towers on the GPU could not be resumed. "
            "Set `fsdp_offload_params: false`."
        )


def forget_evaluation_setup(model: nn.Module) -> None:
    """Accelerate would not wrap in DDP a model that it has prepared for evaluation, and each rank would train alone."""
    for module in model.modules():  # A PEFT model also shows the attributes of the model inside.
        if vars(module).pop("_is_accelerate_prepared", False):
            extract_model_from_parallel(module, keep_fp32_wrapper=False)


def choose_fsdp_units(plugin: Any, model: PreTrainedModel, freeze_towers: bool) -> None:
    """
    Make units of the decoder's layers alone, since only they run on every rank.

    Frozen towers stay whole: they run outside the forward pass, and only on ranks that miss the feature cache. The
    connector, and towers that train, fall to the root unit.
    """
    decoder = model.get_decoder()
    classes = {type(module).__name__ for module in decoder.modules()}
    plugin.auto_wrap_policy = transformer_auto_wrap_policy
    plugin.transformer_cls_names_to_wrap = sorted(classes.intersection(decoder._no_split_modules or ()))
    plugin.ignored_modules = list(find_towers(model).values()) if freeze_towers else None


def forward_sharded(model: nn.Module, inner: PreTrainedModel, inputs: dict[str, Any]) -> Any:
    """`model(**inputs)` under FSDP, which reduces only what has a gradient, in the units whose `forward` has run."""

    def include_image_side(module: nn.Module, args: Any, embeddings: torch.Tensor) -> torch.Tensor:
        """Add a zero that depends on the towers and the connector, so that a text-only rank has their gradients too."""
        parts = [part for part in inner.base_model.children() if part is not inner.get_decoder()]
        nothing = [weight.flatten()[:0] for part in parts for weight in part.parameters() if weight.requires_grad]
        return embeddings + torch.cat(nothing).sum().to(embeddings.dtype) if nothing else embeddings

    def gather_head(module: nn.Module, args: Any, output: Any) -> None:
        """TRL's loss reads the head's weight without calling it. Each shard would get only its own rank's gradient."""
        if inputs.get("fused_lm_head"):
            inner.get_output_embeddings()(output.last_hidden_state[:, :0].detach())

    with (
        inner.get_input_embeddings().register_forward_hook(include_image_side),
        inner.base_model.register_forward_hook(gather_head),
    ):
        return model(**inputs)


@contextlib.contextmanager
def unsharded(accelerator: Accelerator, model: nn.Module, inner: PreTrainedModel) -> Iterator[None]:
    """Inside, each rank holds the whole model, and can generate for as many steps as it needs without the others."""
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not units:
        yield
        return
    plugin = accelerator.state.fsdp_plugin
    # Accelerate keeps the root and the head gathered after a forward pass, and the head may share the embeddings' unit.
    head, embeddings = inner.get_output_embeddings(), inner.get_input_embeddings()
    kept = [model, head, *([embeddings] if embeddings.weight is head.weight else [])]
    resharding = [unit for unit in units if unit not in kept]
    for unit in resharding:
        unit.set_reshard_after_forward(False, recurse=False)
    for unit in units:
        unit.unshard()
    try:
        yield
    finally:
        for unit in resharding:
            unit.set_reshard_after_forward(plugin.reshard_after_forward, recurse=False)
        for unit in units:
            unit.reshard()
