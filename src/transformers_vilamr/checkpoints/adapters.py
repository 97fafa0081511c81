"""The final save, and saving an adapter so that the folder loads by itself."""

import filecmp
import shutil
from collections.abc import Callable
from pathlib import Path

from peft import PeftModel, get_base_model_state_dict
from transformers import ProcessorMixin
from transformers.utils import CONFIG_NAME

from ..errors import InputError
from .loading import ADAPTER_FOLDER, BASE_FOLDER
from .merging import load_merged
from .saving import remove_model, staged

_TAG_OF_OUR_CARDS = b"- vilamr"  # This line of its metadata tells a card of ours from a user's README.


def _saved_base(model: PeftModel) -> str | None:
    """The name that loads the adapter's base. A model whose embeddings were resized after loading has none."""
    config = model.get_base_model().config
    if not (name := model.get_base_model().name_or_path):
        return None
    saved, _ = config.get_config_dict(name, revision=model.active_peft_config.revision or "main")
    return name if config.from_dict(saved).get_text_config().vocab_size == config.get_text_config().vocab_size else None


class AdapterSaver:
    """An adapter names its base. If others could not find that base, the merged model is saved as well."""

    def __init__(self, model: PeftModel, processor: ProcessorMixin, output_dir: Path) -> None:
        self.model = model
        self.processor = processor
        name = _saved_base(model)
        self.is_base_unsaved = not name
        self.is_base_local = not name or Path(name).is_dir()
        self.base_folder = Path(name or output_dir / BASE_FOLDER).resolve()  # Unused for a base on the Hub.
        self._is_base_in_output = self.base_folder == (output_dir / BASE_FOLDER).resolve()
        if self.is_base_local:
            self._name_base(self.base_folder)

    def must_merge(self, is_pushed: bool) -> bool:
        return self._is_base_in_output or (is_pushed and self.is_base_local)

    def check_destination(self, folder: Path, is_pushed: bool) -> None:
        if self.is_base_local and folder.resolve() == self.base_folder:
            raise InputError(f"'{folder}' holds the model that is being tuned. Choose another `output_dir`.")
        if not self.must_merge(is_pushed) and (folder / CONFIG_NAME).exists():
            raise InputError(
                f"'{folder}' holds a whole model, which would pass for the adapter's base. Choose another folder."
            )

    def write_base(self) -> None:
        """Give a model that was just grafted or assembled a place, which its checkpoints can name."""
        if not self.is_base_unsaved:
            return
        with staged(self.base_folder) as staging:
            self.model.get_base_model().save_pretrained(staging, state_dict=get_base_model_state_dict(self.model))
            self.processor.save_pretrained(staging)
            weights = [path.name for path in staging.glob("*.safetensors")]
            unchanged, _, _ = filecmp.cmpfiles(staging, self.base_folder, weights, shallow=False)
            if self.base_folder.exists() and unchanged != weights:
                # An earlier run's adapter would load on this other base without complaint. Its merged model stays.
                remove_model(self.base_folder.with_name(ADAPTER_FOLDER))
        self.is_base_unsaved = False

    def save_merged(self, folder: Path, staging: Path, save_adapter: Callable[[str], None]) -> None:
        """Merges a copy from disk, so that the model in training, which may be sharded or quantised, stays as it is."""
        base = (folder / BASE_FOLDER).resolve()
        if base != self.base_folder:
            subfolders = shutil.ignore_patterns(*(path.name for path in self.base_folder.iterdir() if path.is_dir()))
            shutil.copytree(self.base_folder, staging / BASE_FOLDER, ignore=subfolders)
        self._name_base(base)
        try:
            save_adapter(str(staging / ADAPTER_FOLDER))
        finally:
            self._name_base(self.base_folder)
        merged = load_merged(staging / ADAPTER_FOLDER)
        merged.generation_config = self.model.generation_config
        merged.save_pretrained(staging)
        self.processor.save_pretrained(staging)

    def _name_base(self, folder: Path) -> None:
        for config in self.model.peft_config.values():
            config.base_model_name_or_path = str(folder)


def save_final(
    folder: Path, save_as_trainer_does: Callable[[str], None], adapter: AdapterSaver | None, is_pushed: bool, card: str
) -> None:
    if adapter:
        adapter.check_destination(folder, is_pushed)
        adapter.write_base()
    with staged(folder) as staging:
        if adapter and adapter.must_merge(is_pushed):
            adapter.save_merged(folder, staging, save_as_trainer_does)
        else:
            save_as_trainer_does(str(staging))
        (staging / "README.md").write_text(card, encoding="utf-8")
        earlier_card = folder / "README.md"
        if earlier_card.exists() and _TAG_OF_OUR_CARDS not in earlier_card.read_bytes().splitlines():
            (staging / "README.md").unlink()  # The user's own README stays.
