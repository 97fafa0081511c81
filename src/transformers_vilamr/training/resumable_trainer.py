"""The part of `ViLaMRTrainer` that saves, pushes and resumes."""

import abc
import functools
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from trl import SFTTrainer

from . import resuming
from .saving import AdapterSaver, save_final


class ResumableTrainer(SFTTrainer, abc.ABC):
    """An `SFTTrainer` whose saves survive an interruption, and which resumes only its own run."""

    layout: dict[str, Any]  # What a resumed run must share with its checkpoint.
    dataset_name: str | None = None  # For the model card.
    _adapter_saver: AdapterSaver | None = None
    _is_saving_checkpoint = False

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = str(resuming.last_checkpoint(self.args.output_dir) or "")
            if not resume_from_checkpoint:
                raise ValueError(f"'{self.args.output_dir}' holds no checkpoint to resume from.")
        self.check_can_train(resume_from_checkpoint or None)
        self._write_base()
        return super().train(resume_from_checkpoint, **kwargs)

    def check_can_train(self, checkpoint: str | None) -> None:
        """Refuse, before anything is written, a checkpoint of another run or a folder that cannot take the result."""
        if checkpoint:
            resuming.check_layout(Path(checkpoint), self.layout)
        if self._adapter_saver:
            self._adapter_saver.check_destination(Path(self.args.output_dir), self._is_pushed)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its final checkpoint, `Trainer` would take one step too many.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)

    def _write_base(self) -> None:
        if self._adapter_saver and self.args.should_save:
            self._adapter_saver.check_destination(Path(self.args.output_dir), self._is_pushed)
            self._adapter_saver.write_base()

    @property
    def _is_pushed(self) -> bool:
        return self.hub_model_id is not None

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        self._is_saving_checkpoint = True
        try:
            with resuming.saving_checkpoint(checkpoint, self.accelerator, self.args.should_save):
                super()._save_checkpoint(model, trial)
        finally:
            self._is_saving_checkpoint = False

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # The state comes next, and marks every rank's files as written.

    def _save(self, output_dir: str | None = None, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        save_as_trainer_does = functools.partial(super()._save, state_dict=state_dict)
        if not self.args.should_save:
            save_as_trainer_does(str(folder))
        elif self._is_saving_checkpoint:
            # Never merged: resuming would load the whole model and skip the adapter.
            save_as_trainer_does(str(folder))
            resuming.save_layout(folder, self.layout)
        else:
            save_final(folder, save_as_trainer_does, self._adapter_saver, self._is_pushed, str(self._card(folder)))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        # An adapter whose base is on this disk is of no use on the Hub, and would later shadow the merged model.
        if not (self._adapter_saver and self._adapter_saver.must_merge(is_pushed=True)):
            super()._push_from_checkpoint(checkpoint_folder)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        self.dataset_name = dataset_name or self.dataset_name
        # TRL asks for one at each checkpoint, when the folder may still hold an earlier model.
        if self.is_world_process_zero() and (self._is_pushed or not self._is_saving_checkpoint):
            folder = Path(self.args.output_dir)
            self._card(folder, [tags] if isinstance(tags, str) else tags).save(folder / "README.md")

    @abc.abstractmethod
    def _card(self, folder: Path, tags: list[str] | None = None) -> ModelCard: ...
