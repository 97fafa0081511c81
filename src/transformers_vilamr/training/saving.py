"""Saving an adapter so that the folder loads by itself."""

import shutil
from collections.abc import Callable
from pathlib import Path

from peft import PeftModel, get_base_model_state_dict
from peft.utils import CONFIG_NAME as ADAPTER_CONFIG_NAME
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS_NAME
from transformers import ProcessorMixin
from transformers.utils import CONFIG_NAME

from ..building.loading import ADAPTER_FOLDER, BASE_FOLDER
from ..building.merge import load_merged


def remove_adapter_files(folder: Path) -> None:
    """`from_pretrained` would apply an adapter that an earlier save left beside a whole model."""
    for name in (ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME):
        (folder / name).unlink(missing_ok=True)


class AdapterSaver:
    """An adapter names its base. If others could not find that base, the merged model is saved as well."""

    def __init__(self, model: PeftModel, processor: ProcessorMixin, output_dir: Path) -> None:
        self.model = model
        self.processor = processor
        name = model.get_base_model().name_or_path
        self.is_base_unsaved = not name
        self.local_base = Path(name).resolve() if name and Path(name).is_dir() else None
        if self.is_base_unsaved:
            self.local_base = (output_dir / BASE_FOLDER).resolve()
        if self.local_base:
            self._name_base(self.local_base)
        self._has_written_base = False

    def must_merge(self, is_pushed: bool) -> bool:
        return self.is_base_unsaved or (is_pushed and self.local_base is not None)

    def check_destination(self, folder: Path, is_pushed: bool) -> None:
        if folder.resolve() == self.local_base:
            raise ValueError(f"'{folder}' holds the model that is being tuned. Choose another `output_dir`.")
        if not self.must_merge(is_pushed) and (folder / CONFIG_NAME).exists():
            raise ValueError(
                f"'{folder}' holds a whole model, which would pass for the adapter's base. Choose another folder."
            )

    def write_base(self) -> None:
        """Give a model that was just grafted or assembled a place, which its checkpoints can name."""
        if self.is_base_unsaved and not self._has_written_base:
            weights = get_base_model_state_dict(self.model)
            self.model.get_base_model().save_pretrained(self.local_base, state_dict=weights)
            self.processor.save_pretrained(self.local_base)
            self._has_written_base = True

    def save_merged(self, folder: Path, save_adapter: Callable[[str], None]) -> None:
        """Merges a copy from disk, so that the model in training, which may be sharded or quantised, stays as it is."""
        assert self.local_base is not None
        self.write_base()
        base = (folder / BASE_FOLDER).resolve()
        if base != self.local_base:
            others = shutil.ignore_patterns(*(path.name for path in self.local_base.iterdir() if path.is_dir()))
            shutil.copytree(self.local_base, base, ignore=others, dirs_exist_ok=True)
        self._name_base(base)
        try:
            save_adapter(str(folder / ADAPTER_FOLDER))
        finally:
            self._name_base(self.local_base)
        merged = load_merged(folder / ADAPTER_FOLDER)
        merged.generation_config = self.model.generation_config
        merged.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        remove_adapter_files(folder)

    def _name_base(self, folder: Path) -> None:
        for config in self.model.peft_config.values():
            config.base_model_name_or_path = str(folder)
