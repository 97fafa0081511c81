"""The files of a folder or a Hub repository, and their tensors, read one at a time."""

import dataclasses
import json
import os
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import cached_file

from transformers_vilamr.errors import InputError

Name = str | os.PathLike[str]

MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on the disk."""

    source: str
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> torch.Tensor:
        # No file stays mapped: its pages would count as this process's memory until it is closed.
        if self.file.suffix == ".safetensors":
            with safe_open(self.file, "pt", backend="pread") as tensors:
                return tensors.get_tensor(self.key)
        tensor = torch.load(self.file, map_location="cpu", weights_only=True, mmap=True)[self.key]
        return tensor.detach().clone(memory_format=torch.contiguous_format)


class Repository:
    """A folder or a Hub id. Only the files that are asked for are downloaded."""

    def __init__(self, name: Name, role: str) -> None:
        self.name = os.fspath(name)
        self.role = role
        if not (Path(name).is_dir() or _HUB_ID.fullmatch(self.name)):
            raise InputError(f"{self} is neither a folder nor a Hub id. Check the path.")

    def __str__(self) -> str:
        return f"The {self.role} '{self.name}'"

    def find(self, filename: str) -> Path | None:
        path = cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        if Path(self.name).is_dir():
            raise InputError(f"{self} has no {filename}. Check that it is the right folder, and complete.")
        raise InputError(f"{self} is no folder, and the Hub gave no {filename} for it. Check the name and the network.")

    def read_json(self, filename: str) -> dict[str, Any]:
        try:
            return json.loads(self.require(filename).read_text())
        except json.JSONDecodeError as error:
            raise InputError(f"{self} has a damaged {filename} ({error}). Download it again.") from None

    def tensors(self, *filenames: str) -> list[StoredTensor]:
        """The tensors under the first of these names that exists, as one file or as shards. Empty if none does."""
        for filename in filenames:
            if file := self.find(filename):
                return _list_tensors(file, self.role)
            if self.find(index := f"{filename}.index.json"):
                shards = sorted(set(self.read_json(index)["weight_map"].values()))
                return [tensor for shard in shards for tensor in _list_tensors(self.require(shard), self.role)]
        return []

    def require_tensors(self, *filenames: str) -> list[StoredTensor]:
        if tensors := self.tensors(*filenames):
            return tensors
        raise InputError(f"{self} has no weights ({' or '.join(filenames)}). Check that it is complete.")


def _list_tensors(file: Path, source: str) -> list[StoredTensor]:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt", backend="pread") as tensors:
                headers = {key: tensors.get_slice(key) for key in tensors.offset_keys()}
                return [
                    StoredTensor(source, file, key, tuple(header.get_shape()), str_to_torch_dtype[header.get_dtype()])
                    for key, header in headers.items()
                ]
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(f"{file} holds pickled objects, which could run code. Save its tensors alone.") from None
    except (SafetensorError, RuntimeError, OSError) as error:
        raise InputError(f"{file} cannot be read ({error!s:.100}). If it is damaged, download it again.") from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise InputError(f"{file} is not a state dict. Save a plain dict from names to tensors.")
    return [StoredTensor(source, file, key, tuple(value.shape), value.dtype) for key, value in state.items()]
