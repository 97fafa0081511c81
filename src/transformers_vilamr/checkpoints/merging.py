"""Folding an adapter into its base."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from ..errors import InputError
from .loading import ADAPTER_FOLDER, Name, is_adapter, load_model, load_processor
from .saving import check_is_free, save_whole


def merge(adapter: Name, output: Name, dtype: torch.dtype | str = torch.float32) -> None:
    """
    Write an adapter and its base as one model, with its processor.

    Args:
        adapter: The adapter's folder or Hub id, or the output folder of a run that has merged its adapter already.
        output: A new or empty folder.
        dtype: Half precision halves the size, but rounds away the changes that are small beside the base's weights.
    """
    check_is_free(output)
    is_merged_run = Path(adapter, ADAPTER_FOLDER).is_dir() and not is_adapter(adapter)
    model = load_model(adapter, dtype=torch.float32) if is_merged_run else load_merged(adapter)
    save_whole(output, model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype), load_processor(adapter))


def load_merged(adapter: Name) -> PreTrainedModel:
    if not is_adapter(adapter):
        raise InputError(f"'{adapter}' is not an adapter: it has no adapter_config.json.")
    return load_model(adapter, dtype=torch.float32).merge_and_unload()
