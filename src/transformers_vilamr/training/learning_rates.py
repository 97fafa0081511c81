"""The rate at which each part of a model trains."""

import torch
from torch import nn

from ..runtime.families import without_adapters
from .configuration import ViLaMRTrainingConfig
from .trainable import find_connector

_ADAPTER_RATE, _FULL_RATE, _STAGE_ONE_RATE, _CONNECTOR_RATE_BESIDE_ADAPTER = 4e-4, 5e-5, 2e-3, 3e-5


def fill_in_learning_rates(args: ViLaMRTrainingConfig, model: nn.Module, has_adapter: bool) -> None:
    if args.learning_rate is None:
        without_adapter = _STAGE_ONE_RATE if args.freeze_language_model else _FULL_RATE
        args.learning_rate = _ADAPTER_RATE if has_adapter else without_adapter
    conv_rate = args.connector_learning_rate
    if args.connector_learning_rate is None:
        args.connector_learning_rate = _CONNECTOR_RATE_BESIDE_ADAPTER if has_adapter else args.learning_rate
        # A graft's conv projection starts at zero, as an adapter does, and would stay near it at the connector's rate.
        # Raw features are too large for a higher one.
        is_normalized = find_connector(model) and without_adapters(model).config.conv_feature_norm
        conv_rate = args.learning_rate if is_normalized else args.connector_learning_rate
    if args.conv_learning_rate is None:
        args.conv_learning_rate = conv_rate


def split_off_connector(optimizer: torch.optim.Optimizer, model: nn.Module, args: ViLaMRTrainingConfig) -> None:
    """Move the connector's parameters into groups with their own rates. They keep their weight decay."""
    if not (connector := find_connector(model)):
        return
    rates = {
        parameter: args.conv_learning_rate if "conv_proj." in name else args.connector_learning_rate
        for name, parameter in connector.named_parameters()
    }
    groups = []
    for group in optimizer.param_groups:
        by_rate: dict[float | None, list[nn.Parameter]] = {group["lr"]: []}  # The logs show the first group's rate.
        for parameter in group["params"]:
            by_rate.setdefault(rates.get(parameter, group["lr"]), []).append(parameter)
        groups += [group | {"params": members, "lr": rate} for rate, members in by_rate.items() if members]
    optimizer.param_groups[:] = groups
