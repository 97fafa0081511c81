"""The final save, and saving an adapter so that the folder loads by itself."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from peft import PeftModel, get_base_model_state_dict
from peft.utils import CONFIG_NAME as ADAPTER_CONFIG_NAME
from transformers import ProcessorMixin
from transformers.utils import CONFIG_NAME

from ..errors import InputError
from ..model.adapter_base import BASE_RECORD, recorded_base_digest, saved_weights_digest
from ..runs.folder import locked
from ..runs.writing import write_json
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

    def __init__(self, model: PeftModel, processor: ProcessorMixin, output_dir: Path, base_digest: str | None) -> None:
        """`base_digest` is that of the base's files, if the caller has it already."""
        self.model = model
        self.processor = processor
        name = _saved_base(model)
        self.is_base_unsaved = not name
        self.is_base_local = not name or Path(name).is_dir()
        self.base_digest = base_digest or (name and saved_weights_digest(name, model.active_peft_config.revision))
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

    def write_base(self, resumed: Path | None = None) -> None:
        """Give a model that was just grafted or assembled a place, which its checkpoints can name."""
        if self.is_base_unsaved:
            stored = saved_weights_digest(self.base_folder) if self.base_folder.is_dir() else None
            with staged(self.base_folder) as staging:
                self.model.get_base_model().save_pretrained(staging, state_dict=get_base_model_state_dict(self.model))
                self.processor.save_pretrained(staging)
                self.base_digest = saved_weights_digest(staging)
                self._check_base_of(resumed, stored)
                if stored not in (None, self.base_digest):
                    # An earlier run's adapter has no use on this other base. Its merged model stays.
                    remove_model(self.base_folder.with_name(ADAPTER_FOLDER))
            self.is_base_unsaved = False
        self._check_base_of(resumed, None)

    def record_base(self, adapter: Path) -> None:
        if self.base_digest:
            write_json(adapter / BASE_RECORD, {"weights_digest": self.base_digest})

    def _check_base_of(self, checkpoint: Path | None, stored: str | None) -> None:
        """A checkpoint of the first release records no digest, and was tuned on the base that its run `stored`."""
        if checkpoint and (recorded_base_digest(checkpoint) or stored) not in (None, self.base_digest):
            raise InputError(
                f"'{checkpoint}' was tuned on a base with other weights. To resume, load the model that it names in "
                "its adapter_config.json, as it was then. A run that built its model has stored it in `base/`."
            )

    def save_merged(self, folder: Path, staging: Path, save_adapter: Callable[[str], None], is_pushed: bool) -> None:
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
        self.record_base(staging / ADAPTER_FOLDER)
        merged = load_merged(staging / ADAPTER_FOLDER)
        merged.generation_config = self.model.generation_config
        merged.save_pretrained(staging)
        self.processor.save_pretrained(staging)
        (staging / ADAPTER_FOLDER / "README.md").unlink(missing_ok=True)  # PEFT's card is blank but for a local path.
        if is_pushed:  # The base's path on this disk is private, and of no use on the Hub.
            config = staging / ADAPTER_FOLDER / ADAPTER_CONFIG_NAME
            write_json(config, json.loads(config.read_bytes()) | {"base_model_name_or_path": f"../{BASE_FOLDER}"})

    def _name_base(self, folder: Path) -> None:
        for config in self.model.peft_config.values():
            config.base_model_name_or_path = str(folder)


def save_final(
    folder: Path, save_as_trainer_does: Callable[[str], None], adapter: AdapterSaver | None, is_pushed: bool, card: str
) -> None:
    with locked(folder), staged(folder) as staging:
        if adapter:
            adapter.check_destination(folder, is_pushed)
            adapter.write_base()
        if adapter and adapter.must_merge(is_pushed):
            adapter.save_merged(folder, staging, save_as_trainer_does, is_pushed)
        else:
            save_as_trainer_does(str(staging))
            if adapter:
                adapter.record_base(staging)
        (staging / "README.md").write_text(card, encoding="utf-8")
        earlier_card = folder / "README.md"
        if earlier_card.exists() and _TAG_OF_OUR_CARDS not in earlier_card.read_bytes().splitlines():
            (staging / "README.md").unlink()  # The user's own README stays.
